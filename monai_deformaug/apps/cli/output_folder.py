"""The folder that ``augment`` writes to. Its manifest lists only samples that are whole, also after a kill."""

from __future__ import annotations

import json
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from monai.utils import ensure_tuple

from monai_deformaug.data.files import write_file, writing_to
from monai_deformaug.data.folders import DataDict, dataset_description, stem_of

Entry = dict[str, Any]

_SECONDS_BETWEEN_MANIFESTS = 2


class OutputFolder:
    """A sample's entry has its ``"files"``, below the folder, and all else that the sample depends on."""

    def __init__(self, root: Path) -> None:
        self.root, self._manifest, self._staging = root, root / "manifest.json", root / ".partial"
        self._journal = self._staging / "planned.json"
        self._entries: dict[str, Entry] = {}
        self._saved_at = time.monotonic()

    @classmethod
    @contextmanager
    def open(cls, root: Path) -> Iterator[OutputFolder]:
        """For this process alone."""
        with writing_to(root), suppress(Timeout):
            root.mkdir(parents=True, exist_ok=True)
            lock = FileLock(root / ".lock", timeout=0)
            lock.acquire()
        if not lock.is_locked:
            raise FileExistsError(f"Another run is writing to '{root}'. Wait for it to end, or give another folder.")
        try:
            folder = cls(root)
            folder._read_manifest()
            folder._clean_up()
            try:
                yield folder
            finally:
                folder._finish()
        finally:
            with suppress(OSError):
                (root / ".lock").unlink()
            lock.release()

    def plan(self, entries: Mapping[str, Entry], overwrite: bool) -> set[str]:
        """Make room for these samples, and return the names of those that are still to be written."""
        files = self._files_by_sample()
        in_the_way = [file for name in entries if self._entries.get(name) != entries[name] for file in files[name]]
        if in_the_way and not overwrite:
            raise FileExistsError(
                f"'{in_the_way[0]}' exists, and is from other files or settings. Pass --overwrite, or another folder."
            )
        self._entries = {name: entry for name, entry in self._entries.items() if self._is_whole(entry)}
        planned = {name for name in entries if self._entries.get(name) != entries[name]}
        write_file(self._journal, json.dumps(sorted(planned)).encode())
        self._entries = {name: entry for name, entry in self._entries.items() if name not in planned}
        self._save_manifest()
        for file in (file for name in planned for file in files[name]):
            file.unlink()
        return planned

    def add(self, name: str, entry: Entry, contents: Mapping[str, bytes]) -> None:
        for file, content in contents.items():
            write_file(self._staging / file, content)
        # Labels first, since trainers list the images.
        for file in sorted(contents, reverse=True):
            with writing_to(self.root / file):
                (self.root / file).parent.mkdir(exist_ok=True)
                shutil.move(self._staging / file, self.root / file)
        self._entries[name] = entry
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_MANIFESTS:
            self._save_manifest()

    def _read_manifest(self) -> None:
        try:
            samples = json.loads(self._manifest.read_bytes())["samples"] if self._manifest.exists() else {}
            self._entries = {name: entry | {"files": dict(entry["files"])} for name, entry in samples.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"'{self._manifest}' is not a manifest of samples. Move it, or give another folder."
            ) from error

    def _save_manifest(self) -> None:
        write_file(self._manifest, json.dumps({"samples": self._entries}, indent=1, sort_keys=True).encode())
        self._saved_at = time.monotonic()

    def _finish(self) -> None:
        if self._journal.exists():
            try:
                self._save_manifest()
            finally:
                self._read_manifest()  # on a full disk, an earlier one
                self._clean_up()

    def _clean_up(self) -> None:
        """Remove what a run began but did not put in the manifest."""
        if self._journal.exists():
            files = self._files_by_sample()
            for name in set(json.loads(self._journal.read_bytes())) - set(self._entries):
                for file in files[name]:
                    file.unlink()
        for file in (
            file for folder in ("", "imagesTr", "labelsTr") for file in (self.root / folder).glob(".*.partial")
        ):
            file.unlink()
        shutil.rmtree(self._staging, ignore_errors=True)

    def _is_whole(self, entry: Entry) -> bool:
        return all((self.root / file).exists() for file in entry["files"])

    def _files_by_sample(self) -> dict[str, list[Path]]:
        """Whatever a trainer would take for part of each sample, such as the label or channels of an earlier run."""
        files = defaultdict(list)
        for file in (*sorted(self.root.glob("imagesTr/*")), *sorted(self.root.glob("labelsTr/*"))):
            files[re.sub(r"_\d{4}$", "", stem_of(file))].append(file)
        return files


def require_apart(output: Path, folder: Path, cases: Sequence[DataDict]) -> None:
    """``folder`` is the one that the cases were listed from."""
    homes = {Path(ensure_tuple(case["image"])[0]).parent.resolve() for case in cases}
    if (output / "imagesTr").resolve() in homes or (
        output.resolve() == folder.resolve() and dataset_description(folder)
    ):
        raise ValueError(f"'{output}' holds the originals, which must stay as they are. Give a new folder.")
