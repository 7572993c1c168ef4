"""A least-recently-used cache with a limit in bytes."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from monai_deformaug.utils.shared_log import SharedLog


class BoundedCache:
    """Evicts the least recently used values once they exceed ``max_bytes``, summed over all devices.

    It is thread-safe, and pickles empty. A value has ``nbytes``, or is a tuple of which some items do. Except on
    Windows, a value that one loader worker computes is available to the other workers too.
    """

    def __init__(self, max_bytes: int, log: SharedLog | None = None) -> None:
        self.max_bytes, self.nbytes = max_bytes, 0
        self._values: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.Lock()
        self._log = log or (SharedLog() if os.name == "posix" else None)

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value], shared: bool = True) -> Value:
        """Return the cached value of ``key``, or cache ``compute()``. ``shared=False`` keeps it in this process."""
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return value
        log = self._log if shared else None
        value = log.get(key) if log else None
        if value is None:
            value = compute()
            if log:
                log.put(key, value, self.max_bytes)
        nbytes = _count_bytes(value)
        with self._lock:
            if nbytes <= self.max_bytes:  # A larger value would evict all others, and then itself.
                self.nbytes += nbytes - _count_bytes(self._values.pop(key, None))
                self._values[key] = value
            while self.nbytes > self.max_bytes:
                self.nbytes -= _count_bytes(self._values.popitem(last=False)[1])
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self.nbytes -= _count_bytes(self._values.pop(key, None))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.max_bytes, self._log)


def _count_bytes(value: Any) -> int:
    return sum(map(_count_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
