"""Hands the pool's labels from the training process to loader workers, however those were started."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import Any

from monai_deformaug.data.files import writing_to


class LabelStore:
    """Compressed values in a private temporary folder, which goes when the store of the first process does."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="monai_deformaug_"))
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def __contains__(self, name: str) -> bool:
        return (self._folder / name).exists()

    def __getitem__(self, name: str) -> Any:
        return pickle.loads(zlib.decompress((self._folder / name).read_bytes()))

    def __setitem__(self, name: str, value: Any) -> None:
        """Renamed into place, so that a worker never reads half a value."""
        with writing_to(self._folder.parent, "Free some space there, or set TMPDIR to another folder."):
            partial = self._folder / f"partial {os.getpid()}"
            partial.write_bytes(zlib.compress(pickle.dumps(value), 1))
            partial.replace(self._folder / name)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
