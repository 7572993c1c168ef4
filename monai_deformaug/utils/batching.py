"""Chooses batch sizes by device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_MAX_BATCH_VOXELS = 2**21


def split_into_batches[Item](items: Sequence[Item], voxel_count: int, device: torch.device) -> list[Sequence[Item]]:
    """Split images of ``voxel_count`` voxels each: singly for a CPU's cache, or many to a launch on an accelerator."""
    size = 1 if device.type == "cpu" else max(_MAX_BATCH_VOXELS // voxel_count, 1)
    return [items[start : start + size] for start in range(0, len(items), size)]
