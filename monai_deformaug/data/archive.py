"""The saved-file format: one versioned dictionary of tensors and plain values."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from monai_deformaug.data.files import PathLike, write_file
from monai_deformaug.data.migrations import VERSION, migrated

FORMAT = "monai_deformaug"


def save_tensors(path: PathLike, content: Any) -> None:
    # Through memory, because torch reports a full disk as a wrong position in its archive.
    torch.save(content, buffer := io.BytesIO())
    write_file(path, buffer.getbuffer())


def load_tensors(path: PathLike, kind: str) -> Any:
    """Read a file of ``torch.save`` without running any of its code. Torch itself ignores the checksums in it."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file '{path}'. Check the path, or save a {kind} there first.")
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for entry in archive.infolist():
                    if entry.CRC:  # torch can be told to write none
                        archive.read(entry)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(f"'{path}' is truncated, damaged or not a saved {kind}. {_fix(kind)}") from error


def save_state(path: PathLike, kind: str, state: dict[str, Any]) -> None:
    save_tensors(path, {"format": FORMAT, "version": VERSION, "kind": kind, "state": state})


def load_state[Loaded](path: PathLike, builders: Mapping[str, Callable[[dict[str, Any]], Loaded]]) -> Loaded:
    """The object that a file holds, made by the builder of its kind."""
    kind = " or ".join(builders)
    content = load_tensors(path, kind)
    if not isinstance(content, dict) or content.get("format") != FORMAT or not isinstance(content.get("version"), int):
        raise ValueError(f"'{path}' was not written by monai_deformaug. Give the file of a saved {kind}.")
    if content["version"] > VERSION:
        raise ValueError(
            f"'{path}' has format version {content['version']}, newer than the {VERSION} that this release reads. "
            "Upgrade monai-deformaug."
        )
    if content.get("kind") not in builders:
        raise ValueError(f"'{path}' holds a {content.get('kind')}. Give the file of a saved {kind}.")
    try:
        return builders[content["kind"]](migrated(content["state"], content["kind"], content["version"]))
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"'{path}' is damaged ({error!r}). {_fix(kind)}") from error


def _fix(kind: str) -> str:
    return f"Copy it again from its source, or make a new {kind}."
