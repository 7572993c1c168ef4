"""Selects evenly spread voxels of each class of a label, on its device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.spatial.dtypes import view_as_signed
from monai_deformaug.utils.devices import copy_to_device


def get_stratified_fractions(count: int) -> np.ndarray:
    """Return one value in each of ``count`` equal intervals of [0, 1). Equal steps could alias with image rows."""
    steps = np.arange(count)
    return (steps + steps * 0.6180339887 % 1) / count


def sample_class_voxels(classes: Tensor, get_count: Callable[[int], int]) -> tuple[Tensor, Tensor]:
    """Return the distinct values of ``classes`` as float32, ascending, and flat voxel indices ``(values, count)``.

    ``get_count`` takes the number of distinct values. The work is on runs of equal voxels, which are far fewer than
    the voxels.
    """
    flat = classes.flatten()
    bits = view_as_signed(flat.view(torch.int16) if flat.dtype == torch.bfloat16 else flat)
    if bits.is_cpu:  # NumPy's comparison and search are ten times as fast as torch's.
        changes = torch.from_numpy(np.flatnonzero(bits.numpy()[1:] != bits.numpy()[:-1]))
    else:
        changes = (bits[1:] != bits[:-1]).nonzero()[:, 0]
    edges = torch.cat([changes.new_zeros(1), changes + 1, changes.new_full((1,), len(flat))])
    run_values, order = bits[edges[:-1]].view(flat.dtype).float().nan_to_num(0).sort(stable=True)
    starts, lengths = edges[:-1][order], edges.diff()[order]
    values, run_counts = run_values.unique_consecutive(return_counts=True)
    run_ends = lengths.cumsum(0)
    class_ends = run_ends[run_counts.cumsum(0) - 1].cpu().numpy()
    sizes = np.diff(class_ends, prepend=0)[:, None]
    ranks = class_ends[:, None] - sizes + (get_stratified_fractions(get_count(len(values))) * sizes).astype(np.int64)
    device_ranks = copy_to_device(ranks, flat.device)
    runs = torch.searchsorted(run_ends, device_ranks, right=True)
    return values, (starts + lengths - run_ends)[runs] + device_ranks


def convert_to_coordinates(indices: Tensor, shape: tuple[int, ...], dim: int) -> Tensor:
    """Convert flat voxel indices to float32 coordinates, stacked along the new axis ``dim``."""
    coordinates = []
    for size in reversed(shape[1:]):
        quotients = indices // size
        coordinates.append(indices.sub(quotients, alpha=size))
        indices = quotients
    return torch.stack([indices, *reversed(coordinates)], dim).float()
