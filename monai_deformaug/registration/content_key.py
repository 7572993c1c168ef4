"""Identifies a tensor by its content."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from monai_deformaug.utils.tensor_cache import get_tensor_entries

_COLUMN_COUNT = 1021  # A prime, so that the columns do not line up with those of an image.


def get_content_keys(tensors: Sequence[Tensor], by_identity: bool = False) -> list[str]:
    """Return a digest of each tensor's values, shape, dtype and memory layout.

    On an accelerator, and with ``by_identity``, a tensor that has been seen before is not read again. The new tensors
    on an accelerator cost one synchronisation in total.
    """
    caches = [get_tensor_entries(tensor) if by_identity or not tensor.is_cpu else {} for tensor in tensors]
    on_devices: dict[torch.device, list[tuple[Tensor, dict[Hashable, Any]]]] = {}
    for tensor, cache in zip(tensors, caches):
        if "content_key" in cache:
            continue
        if tensor.is_cpu:
            cache["content_key"] = _compute_digest(tensor, _view_as_bytes(tensor).numpy())
        else:
            on_devices.setdefault(tensor.device, []).append((tensor, cache))
    for group in on_devices.values():
        checksums = [_compute_checksums(_view_as_bytes(tensor)) for tensor, _ in group]
        parts = torch.cat(checksums).cpu().split([len(part) for part in checksums])
        for (tensor, cache), part in zip(group, parts):
            cache["content_key"] = _compute_digest(tensor, part.numpy())
    return [cache["content_key"] for cache in caches]


def _compute_digest(tensor: Tensor, data: np.ndarray) -> str:
    return f"{xxhash.xxh3_128_hexdigest(data.data)} {tuple(tensor.shape)} {tensor.dtype} {_get_axis_order(tensor)}"


def _get_axis_order(tensor: Tensor) -> list[int]:
    """Return the axes by descending stride; an empty list for a contiguous tensor."""
    return [] if tensor.is_contiguous() else sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _view_as_bytes(tensor: Tensor) -> Tensor:
    """In the order of memory, since volumes from NIfTI files are column-major and transposing them is slow."""
    order = _get_axis_order(tensor)
    return (tensor.permute(order).contiguous() if order else tensor).detach().view(-1).view(torch.uint8)


def _compute_checksums(data: Tensor) -> Tensor:
    """Reduce bytes on their device: view them as a table of integers, and keep its exact row and column sums.

    Any edit changes those unless it cancels in both.
    """
    if data.storage_offset() % 4:
        data = data.clone()
    table, remainder = data.tensor_split([len(data) - len(data) % (4 * _COLUMN_COUNT)])
    table = table.view(torch.int32).view(-1, _COLUMN_COUNT)
    return torch.cat([*(table.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)), remainder])
