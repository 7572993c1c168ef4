"""Stage 2 of a sample: no deformation folds, and labelled structures stay in view."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.spatial.grid import Grid
from monai_deformaug.spatial.node_fields import compute_min_jacobians, get_node_steps, rescale_fields
from monai_deformaug.transforms.landmarks import Landmarks
from monai_deformaug.transforms.sampler import Parameters
from monai_deformaug.utils.devices import CPU, copy_to_device

# In 3D the determinant can dip between a cell's corners, so they must exceed zero by a margin.
_MIN_JACOBIAN = 0.02
_STRENGTHS = 0.8 ** np.arange(25)
_MAX_STRENGTHS_PER_ROUND = 8


def enforce_constraints(
    compute_parameters: Callable[[np.ndarray, np.ndarray], Parameters],
    count: int,
    grids: tuple[Grid, Grid],
    landmarks: Landmarks | None,
    name: str,
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return the fields, matrices and strengths of the strongest valid version of each of ``count`` draws.

    Each round reads one small table back to the host, and only the draws that failed enter the next. ``grids`` are the
    output and input grids, and ``name`` is for errors.
    """
    pending, strengths = np.arange(count), np.ones(count)
    fields, matrices, is_valid = _adjust_and_check(*compute_parameters(pending, strengths), grids, landmarks, name)
    pending, level = pending[~is_valid], 1
    while len(pending):
        # A round costs an accelerator the same whatever its size, so it tries several strengths at once.
        level_count = 1 if fields.is_cpu else min(max(count, 8) // len(pending), _MAX_STRENGTHS_PER_ROUND)
        candidates = _STRENGTHS[level : level + level_count]
        if not len(candidates):
            raise ValueError(
                f"{name} drew a deformation that folds or leaves the view even at {_STRENGTHS[-1]:.1%} of its size."
            )
        parameters = compute_parameters(pending.repeat(len(candidates)), np.tile(candidates, len(pending)))
        new_fields, new_matrices, is_valid = _adjust_and_check(*parameters, grids, landmarks, name)
        is_valid = is_valid.reshape(len(pending), -1)
        best = np.arange(len(pending)) * len(candidates) + is_valid.argmax(1)
        target_rows, source_rows = copy_to_device(np.stack([pending, best]), fields.device)
        new_fields = new_fields.index_select(0, source_rows)
        fields = new_fields if len(pending) == count else fields.index_copy_(0, target_rows, new_fields)
        matrices[pending], strengths[pending] = new_matrices[best], candidates[is_valid.argmax(1)]
        pending, level = pending[~is_valid.any(1)], level + level_count
    return fields, matrices, strengths


def create_not_finite_error(name: str) -> ValueError:
    return ValueError(f"{name} drew values that are not finite. Check its arguments, and load or fit its model again.")


def _adjust_and_check(
    fields: Tensor, matrices: Tensor, grids: tuple[Grid, Grid], landmarks: Landmarks | None, name: str
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Shift and widen the views that need it, and return the result with a host mask of the valid rows."""
    shape, volume_ratio = grids[0].shape, grids[1].voxel_volume / grids[0].voxel_volume
    linears, columns = copy_to_device(matrices[:, :-1, :-1], fields.device, fields.dtype), []
    if landmarks is not None and fields.is_cpu and landmarks.to(CPU).are_surely_in_view(fields, matrices, shape):
        landmarks = None
    if landmarks is not None:
        scales, offsets, is_changed, is_feasible = landmarks.compute_view_changes(fields, matrices, shape)
        if not fields.is_cpu:
            is_changed = is_changed.view(-1, *[1] * (fields.ndim - 1))
            fields = torch.where(is_changed, rescale_fields(fields, shape, scales, offsets), fields)
        elif len(rows := is_changed.nonzero()[:, 0]):  # Selecting rows is free on a CPU.
            fields = fields.index_copy_(0, rows, rescale_fields(fields[rows], shape, scales[rows], offsets[rows]))
        linears, columns = linears * scales[:, None], [is_feasible[:, None].to(scales), scales, offsets]
    jacobians = compute_min_jacobians(fields, linears, get_node_steps(fields, shape), volume_ratio)
    table = torch.cat([jacobians[:, None], *columns], dim=1).cpu().numpy().astype(np.float64)
    if not np.isfinite(table[:, 0]).all():
        raise create_not_finite_error(name)
    is_valid, result = table[:, 0] * abs(volume_ratio) > _MIN_JACOBIAN, matrices.numpy().copy()
    if landmarks is not None:
        scale_table, offset_table = np.split(table[:, None, 2:], 2, axis=2)
        result[..., -1] += (result[..., :-1] * offset_table).sum(2)
        result[..., :-1] *= scale_table
        is_valid &= table[:, 1] > 0
    return fields, torch.from_numpy(result), is_valid
