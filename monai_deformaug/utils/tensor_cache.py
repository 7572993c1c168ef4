"""Caches small values that are derived from a tensor, until it is freed or modified in place."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

_MAX_ENTRIES_PER_STORAGE = 1024
_entries_by_storage_id: dict[int, dict[Hashable, Any]] = {}


def get_tensor_entries(tensor: Tensor) -> dict[Hashable, Any]:
    """Return the mutable cache of this view of a storage. A modification through NumPy is not detected."""
    if tensor.is_inference():  # It has no version counter.
        return {}
    storage = tensor.untyped_storage()
    views = _entries_by_storage_id.get(id(storage))
    if views is None:
        views = _entries_by_storage_id[id(storage)] = {}
        weakref.finalize(storage, _entries_by_storage_id.pop, id(storage), None)
    key = tensor._version, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    if key not in views and len(views) >= _MAX_ENTRIES_PER_STORAGE:
        views.clear()
    return views.setdefault(key, {})


def get_or_compute[Value](entries: dict[Hashable, Any], key: Hashable, compute: Callable[[], Value]) -> Value:
    if (value := entries.get(key)) is None:
        value = entries[key] = compute()
    return value
