"""Smooth Gaussian random fields."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from monai_deformaug.spatial.grid import Grid
from monai_deformaug.spatial.precision import cached_constant
from monai_deformaug.spatial.separable import along_axes
from monai_deformaug.utils.devices import CPU

# Components of less than this share of the largest amplitude are dropped, which saves most of the random numbers.
_MIN_AMPLITUDE = 0.01


def create_smooth_noise(draw_white_noise: Callable[[list[int]], Tensor], grid: Grid, width: float) -> Tensor:
    """Return fields ``(..., *grid.shape)`` of unit variance everywhere.

    Args:
        draw_white_noise: returns standard normal values ``(..., *shape)`` for a shape.
        grid: where the fields are sampled.
        width: the standard deviation of their Gaussian blur, as a fraction of the grid's typical extent.
    """
    axes = [(size, width * grid.typical_extent_mm / step) for size, step in zip(grid.shape, grid.spacing_mm)]
    white = draw_white_noise([_get_basis(*axis, torch.float32, CPU).shape[1] for axis in axes])
    return along_axes(white, [_get_basis(*axis, white.dtype, white.device) for axis in axes])


@cached_constant
def _get_basis(size: int, sigma: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The principal components of Gaussians that lie ``sigma`` apart and extend beyond both ends."""
    distances = torch.arange(size, dtype=torch.float64)[:, None] / sigma - torch.arange(-2, size / sigma + 2)
    vectors, amplitudes, _ = torch.linalg.svd(torch.exp(-(distances**2) / 2), full_matrices=False)
    basis = (vectors * amplitudes * vectors[0].sign())[:, amplitudes > _MIN_AMPLITUDE * amplitudes[0]]
    return (basis / basis.norm(dim=1, keepdim=True)).to(device, dtype)
