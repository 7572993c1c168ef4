"""Hands cached values from one loader worker to the others, and to those of later epochs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import struct
import tempfile
import weakref
import zlib
from collections.abc import Hashable
from multiprocessing import reduction
from typing import Any

from monai_deformaug.utils.shared_memory import is_starting_a_worker

_HEADER = struct.Struct("<16sQI")  # the key's digest, and the value's length and checksum


class SharedLog:
    """An append-only file without a name, so nothing is left behind even if the processes are killed.

    The system makes each append whole, so no process holds a lock that it could die with. Only workers write: a
    program without any keeps everything in memory.
    """

    def __init__(self, handle: Any = None) -> None:
        self._creator = os.getpid() if handle is None else None
        self._descriptor = _nameless_file() if handle is None else handle.detach()
        weakref.finalize(self, os.close, self._descriptor)
        self._places: dict[bytes, tuple[int, int, int]] = {}
        self._scanned = 0

    def get(self, key: Hashable) -> Any:
        self._scan()
        place = self._places.get(_digest(key))
        if place is None:
            return None
        start, length, checksum = place
        payload = os.pread(self._descriptor, length, start)
        return pickle.loads(payload) if zlib.crc32(payload) == checksum else None  # a full disk cuts values short

    def put(self, key: Hashable, value: Any, max_bytes: int) -> None:
        if os.getpid() == self._creator:
            return
        payload = pickle.dumps(value)
        if os.fstat(self._descriptor).st_size + len(payload) <= max_bytes:
            with contextlib.suppress(OSError):
                os.write(self._descriptor, _HEADER.pack(_digest(key), len(payload), zlib.crc32(payload)) + payload)

    def _scan(self) -> None:
        position, size = self._scanned, os.fstat(self._descriptor).st_size
        while position + _HEADER.size <= size:
            digest, length, checksum = _HEADER.unpack(os.pread(self._descriptor, _HEADER.size, position))
            if position + _HEADER.size + length > size:
                break
            self._places[digest] = position + _HEADER.size, length, checksum
            position = self._scanned = position + _HEADER.size + length

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (reduction.DupFd(self._descriptor),) if is_starting_a_worker() else ()


def _nameless_file() -> int:
    descriptor, path = tempfile.mkstemp()
    try:
        return os.open(path, os.O_RDWR | os.O_APPEND)
    finally:
        os.unlink(path)
        os.close(descriptor)


def _digest(key: Hashable) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
