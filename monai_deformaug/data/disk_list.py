"""Keeps a pool out of memory while a model is fitted."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

from monai_deformaug.data.files import writing_to


class DiskList[Item](Sequence[Item]):
    """An append-only list in a nameless temporary file, which disappears with it even if the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._offsets: list[int] = []
        weakref.finalize(self, self._file.close)

    def append(self, item: Item) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        remaining = memoryview(pickle.dumps(item))
        with writing_to(tempfile.gettempdir(), "Free some space there, or set TMPDIR to another folder."):
            while remaining:
                remaining = remaining[self._file.write(remaining) :]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)
