"""Writes files whole or not at all, and tells them apart by content."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from monai_deformaug.data.nifti import files_of

PathLike = str | os.PathLike


@contextmanager
def writing_to(
    place: PathLike, fix: str = "Check that its disk has room and that you may write there."
) -> Iterator[None]:
    """The system's error for a full disk names no file, so name it."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Could not write to '{place}': {error.strerror or error}. {fix}") from error


def write_file(path: PathLike, content: bytes | memoryview) -> None:
    """Write beside ``path`` and then rename, so that an interruption leaves any old file whole."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"'{path}' is a folder. Give the name of a file.")
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"
    partial = target.with_name(f"{prefix}.{uuid.uuid4().hex}.partial")
    with writing_to(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # another writer has just replaced the target, and swept ours away
                os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    for left_by_a_kill in target.parent.glob(f"{prefix}.*.partial"):
        with suppress(OSError):
            left_by_a_kill.unlink()


def digest_of(paths: Iterable[PathLike]) -> str:
    """Of the bytes of these files, of the voxels that lie beside a header, and of every file in a folder."""
    digest = hashlib.sha256()
    for path in map(Path, paths):
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else _with_voxels(path):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _with_voxels(path: Path) -> list[Path]:
    if path.suffix.lower() not in (".mhd", ".nhdr"):
        return files_of(path)
    return sorted(other for other in path.parent.iterdir() if other.name.startswith(f"{path.stem}."))
