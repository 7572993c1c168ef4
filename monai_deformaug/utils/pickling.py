"""Pickles tensors by value for a loader worker, with one file descriptor in total."""

from __future__ import annotations

import copy
import os
import pickle
import tempfile
import weakref
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any

_PIPE_BYTES = 2**14


class ByValue(dict[Any, Any]):
    """A dict that unpickles as a plain one, with copies of its tensors.

    multiprocessing would pass each tensor as a file descriptor, of which forkserver allows about 250.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        payload, popen = pickle.dumps(dict(self)), get_spawning_popen()
        if popen is None or os.name != "posix" or len(payload) < _PIPE_BYTES:
            return pickle.loads, (payload,)
        # A full pipe would block the parent until this worker has imported torch, so workers would start in turn.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(popen, file.close)
        file.write(payload)
        file.seek(0)
        return _load_from_descriptor, (reduction.DupFd(file.fileno()),)


def _load_from_descriptor(handle: Any) -> Any:
    with open(handle.detach(), "r+b") as file:
        value = pickle.load(file)
        file.truncate(0)
    return value
