"""Draws that are made ahead in batches. A field is so small that many cost little more than one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.utils.cache import BoundedCache

_MAX_STREAMS = 4096
# A batch should fit a CPU's cache. It starts at one draw and doubles, so an image that is seldom seen wastes little.
_CPU_MAX_COUNT, _CPU_BATCH_BYTES, _CPU_TOTAL_BYTES = 64, 2**22, 2**26
# On an accelerator, a batch costs the same launches whatever its size.
_DEVICE_MAX_COUNT, _DEVICE_BATCH_BYTES = 256, 2**26


class _Batch(NamedTuple):
    """Identifies a batch of draws, which can be made again from these values if the cache lacks it."""

    seed: int
    start: int
    size: int


class PrefetchQueue:
    """Hands out each draw of each image once. The batches are kept in the model's cache, and count to its limit."""

    def __init__(self) -> None:
        self._streams: dict[Hashable, tuple[_Batch, int, int]] = {}  # The batch, its next row and its bytes per draw.
        self._lock, self._token = threading.Lock(), object()

    def take(
        self,
        key: Hashable,
        seed: int,
        create_draws: Callable[[BatchGenerator], tuple[Draw, ...]],
        cache: BoundedCache,
        device: torch.device,
        estimated_bytes: int,
    ) -> Draw:
        """Return the next draw for ``key``. ``seed`` and the ``estimated_bytes`` of a draw only start a new key."""
        with self._lock:
            if key not in self._streams and len(self._streams) >= _MAX_STREAMS:
                self.clear(cache)
            batch, row, draw_bytes = self._streams.get(key) or (_Batch(seed, 0, 0), 0, estimated_bytes)
            if row == batch.size:
                size = self._choose_size(batch.size, draw_bytes, cache, device)
                batch, row = _Batch(batch.seed, batch.start + batch.size, size), 0
            self._streams[key] = batch, row + 1, draw_bytes
        cache_key = self._token, key, batch
        draws = cache.get_or_compute(cache_key, lambda: create_draws(BatchGenerator(*batch)), shared=False)
        if row == batch.size - 1:
            cache.discard(cache_key)
            with self._lock:
                if key in self._streams:
                    self._streams[key] = *self._streams[key][:2], draws[row].nbytes
        return draws[row]

    def clear(self, cache: BoundedCache) -> None:
        streams, self._streams = self._streams, {}
        for key, (batch, _, _) in list(streams.items()):
            cache.discard((self._token, key, batch))

    def _choose_size(self, last_size: int, draw_bytes: int, cache: BoundedCache, device: torch.device) -> int:
        stream_count = len(self._streams) + 1
        if device.type == "cpu":  # The size decides the last bits of a sample, so it ignores the cache's limit.
            max_count = min(2 * last_size, _CPU_MAX_COUNT)
            max_bytes = min(_CPU_BATCH_BYTES, _CPU_TOTAL_BYTES // stream_count)
        else:
            # During the first epoch the number of images is not known yet, so a first batch takes a smaller share.
            max_count, share = _DEVICE_MAX_COUNT, (2 if last_size else 12) * stream_count
            max_bytes = min(_DEVICE_BATCH_BYTES, cache.max_bytes // share)
        return max(min(max_count, max_bytes // max(draw_bytes, 1)), 1)

    def __getstate__(self) -> dict[str, Any]:
        return {"streams": dict(self._streams)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PrefetchQueue.__init__(self)
        self._streams = state["streams"]
