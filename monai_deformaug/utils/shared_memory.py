"""Memory that a process shares with its loader workers."""

from __future__ import annotations

from functools import cached_property
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import numpy as np


def is_starting_a_worker() -> bool:
    """Whether this thread is pickling for a spawned process, and not for a copy or a file."""
    return get_spawning_popen() is not None


class SharedArray:
    """Zeros at first. Forked and spawned workers see the same memory; any other copy gets its own.

    Unlike torch's shared memory, it starts no manager process and is not limited by the size of /dev/shm.
    """

    def __init__(self, size: int, dtype: str) -> None:
        self._size, self._dtype = size, dtype
        self._arena: Any = Arena(max(size * np.dtype(dtype).itemsize, 1))

    @cached_property
    def values(self) -> np.ndarray:
        return np.frombuffer(self._arena.buffer, self._dtype, self._size)

    def __getstate__(self) -> tuple[int, str, Any]:
        return self._size, self._dtype, self._arena if is_starting_a_worker() else self.values.copy()

    def __setstate__(self, state: tuple[int, str, Any]) -> None:
        self._size, self._dtype, self._arena = state
        if isinstance(self._arena, np.ndarray):
            SharedArray.__init__(self, *state[:2])
            self.values[:] = state[2]
