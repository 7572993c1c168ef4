"""Solves ``linear @ x + field(x) = target`` point by point."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from monai_deformaug.spatial.grid import apply_linear
from monai_deformaug.spatial.jacobian import determinant

_TOLERANCE_VOXELS = 2e-3
_PROBE_VOXELS = 0.05
_MAX_ITERATIONS = 60


def solve_for_points(linear: Tensor, field_at: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
    """Newton's method with a step length for each of the points ``(ndim, N)``.

    Fixed-point iteration would be simpler, but diverges wherever the map more than doubles a length.
    """

    def residual(points: Tensor, wanted: Tensor) -> Tensor:
        return apply_linear(linear, points) + field_at(points) - wanted

    solution = apply_linear(torch.linalg.inv(linear), targets)
    errors = residual(solution, targets)
    step_lengths = torch.ones_like(solution[0])
    for iteration in range(_MAX_ITERATIONS):
        (active,) = (errors.abs().amax(0) > _TOLERANCE_VOXELS).nonzero(as_tuple=True)
        if len(active) == 0:
            return solution
        points, error, wanted, length = solution[:, active], errors[:, active], targets[:, active], step_lengths[active]
        # Probing each side in turn frees points that sit on a kink between cells.
        probe = _PROBE_VOXELS * (-1) ** iteration
        nudges = probe * torch.eye(len(points), dtype=points.dtype, device=points.device)[..., None]
        columns = [(residual(points + nudge, wanted) - error) / probe for nudge in nudges]
        trial = points - length * _cramer(columns, error)
        trial_error = residual(trial, wanted)
        better = trial_error.square().sum(0) < error.square().sum(0)
        solution[:, active] = torch.where(better, trial, points)
        errors[:, active] = torch.where(better, trial_error, error)
        step_lengths[active] = torch.where(better, 2 * length, length / 2).clamp(max=1)
    unsolved = int((errors.abs().amax(0) > 0.1).sum())
    if unsolved:
        warnings.warn(
            f"The deformation folds: it has no inverse at {unsolved} of {errors.shape[1]} points.", stacklevel=3
        )
    return solution


def _cramer(columns: list[Tensor], right_side: Tensor) -> Tensor:
    replaced = [determinant([*columns[:axis], right_side, *columns[axis + 1 :]]) for axis in range(len(columns))]
    return (torch.stack(replaced) / determinant(columns)).nan_to_num(0, 0, 0)
