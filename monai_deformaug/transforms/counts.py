"""Counts what happened to samples, in all threads and loader workers."""

from __future__ import annotations

import threading
from collections import Counter

from monai_deformaug.utils.shared_memory import SharedArray

EVENTS = ("deformed", "skipped", "outlier", "shrunk", "fallback")
_NUM_ROWS = 251


class SharedCounts:
    """Each thread of the system adds to the row of its id, so there is no lock for a killed worker to keep."""

    def __init__(self) -> None:
        self._table = SharedArray(_NUM_ROWS * len(EVENTS), "int64")

    def add(self, event: str) -> None:
        self._table.values[threading.get_native_id() % _NUM_ROWS * len(EVENTS) + EVENTS.index(event)] += 1

    def totals(self) -> Counter[str]:
        return +Counter(dict(zip(EVENTS, self._table.values.reshape(_NUM_ROWS, -1).sum(0).tolist())))
