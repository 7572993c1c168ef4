"""Continues a predicted registration from coarse to fine, down to the images' own resolution.

Images are ``(1, C + 1, *grid.shape)`` in atlas space. Displacements are ``(1, ndim, *nodes)`` in mm, on nodes that span
the grid.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monai_deformaug.registration.losses import local_contrast, local_correlation
from monai_deformaug.spatial.grid import Grid, per_component
from monai_deformaug.spatial.jacobian import central_differences
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.precision import with_gradients
from monai_deformaug.spatial.separable import blur, downsample, resize

# Lengths are in voxels of the finest axis.
_STEPS = 10
_CONTRAST_SIGMA, _FORCE_SIGMA, _FIELD_SIGMA = 1.5, 1.0, 0.6
_STEP_LENGTH, _RESIDUAL_DAMPING, _FLAT_DAMPING = 1.5, 0.15, 0.02
_REFINEMENT_WINDOWS, _REFINEMENT_ROUGHNESS, _REFINEMENT_STEP = (1.0, 3.0), 0.04, 0.5


def lattice_of(grid: Grid) -> Grid:
    return grid.coarsened([2 * min(grid.spacing_mm) / step for step in grid.spacing_mm])


@torch.no_grad()
def follow_forces(moving: Tensor, fixed: Tensor, displacement_mm: Tensor, grid: Grid, coarsest: Grid) -> Tensor:
    """Thirion's demons on local contrast: first on ``coarsest``, if that is much coarser, and then on ``grid``."""
    if coarsest.numel < grid.numel / 2:
        small_moving, small_fixed = (downsample(image, coarsest.shape) for image in (moving, fixed))
        displacement_mm = follow_forces(small_moving, small_fixed, displacement_mm, coarsest, coarsest)
    lattice, ndim = lattice_of(grid), grid.ndim
    unit = min(grid.spacing_mm)
    per_unit = [unit / step for step in grid.spacing_mm]
    voxels, nodes = (per_component([unit / step for step in g.spacing_mm], fixed, ndim) for g in (grid, lattice))
    source, target = (
        local_contrast(image[:, :-1], [_CONTRAST_SIGMA * n for n in per_unit]) for image in (moving, fixed)
    )
    field = resize(displacement_mm, lattice.shape) / unit
    identity, node_indices = grid.indices(fixed), lattice.indices(fixed)
    mask = fixed[:, -1:] * sample_linear(moving[:, -1:], resize(field * voxels, grid.shape) + identity)
    for step in range(_STEPS):
        warped = sample_linear(source, resize(field * voxels, grid.shape).add_(identity))
        slopes, residual = central_differences((warped + target).mul_(0.5), ndim), (target - warped).mul_(mask)
        slopes = [slope.mul_(scale) for slope, scale in zip(slopes, per_unit)]
        energy = sum((slope.square() for slope in slopes), _RESIDUAL_DAMPING * residual.square())
        terms = torch.stack([*(slope.mul_(residual) for slope in slopes), energy], dim=1).mean(2)
        width = _FORCE_SIGMA * max(1, 2.5 - 3 * step / _STEPS)  # wide at first, to carry whole structures
        sums = blur(terms, [width * n for n in per_unit], lattice.shape)
        change = _STEP_LENGTH * sums[:, :-1] / (sums[:, -1:] + _FLAT_DAMPING)
        # Composed, since added steps soon fold.
        field = change + sample_linear(field, torch.addcmul(node_indices, change, nodes))
        field = blur(field, [_FIELD_SIGMA * unit / step_mm for step_mm in lattice.spacing_mm])
    return field * unit


@with_gradients()
def refine(moving: Tensor, fixed: Tensor, grid: Grid, displacement_mm: Tensor, num_steps: int) -> Tensor:
    """Raise the pair's local correlation by gradient descent."""
    lattice, ndim = lattice_of(grid), grid.ndim
    moving, fixed = moving.clone(), fixed.clone()  # they may be inference tensors
    start = resize(displacement_mm, lattice.shape).clone()
    change = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.Adam([change], betas=(0.8, 0.99))
    unit = per_component([min(grid.spacing_mm) * (size > 1) for size in grid.shape], start, ndim)

    def current() -> Tensor:
        # Adam moves every node equally far, which is rough unless smoothed.
        return start + blur(change, [1.0] * ndim) * unit

    for step in range(num_steps):
        optimiser.param_groups[0]["lr"] = _REFINEMENT_STEP * (1 - step / num_steps)
        moves = current()
        points = resize(moves / per_component(grid.spacing_mm, moves, ndim), grid.shape) + grid.indices(moves)
        warped = sample_linear(moving, points)
        similarity = local_correlation(
            warped[:, :-1], fixed[:, :-1], warped[:, -1:].detach() * fixed[:, -1:], _REFINEMENT_WINDOWS
        )
        slopes = (moves.diff(dim=axis + 2) / step_mm for axis, step_mm in enumerate(lattice.spacing_mm))
        roughness = sum(slope.square().sum(1).mean() for slope in slopes if slope.numel())
        optimiser.zero_grad()
        (_REFINEMENT_ROUGHNESS * roughness - similarity.mean()).backward()
        optimiser.step()
    return current().detach()
