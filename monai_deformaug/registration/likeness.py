"""What pose alignment compares, and how it weighs likeness against the size of the shared view."""

from __future__ import annotations

import torch
from torch import Tensor

from monai_deformaug.spatial.grid import Grid
from monai_deformaug.spatial.separable import blur

# How much evidence an image counts for against a prior; neighbouring voxels are far from independent.
INDEPENDENT_SAMPLES = 100
_WIDE_OVER_NARROW = {2: 6, 3: 4}
_CONTRAST_FLOOR = 0.06


def band_pass(
    values: Tensor, grid: Grid, sigma_mm: float, support: Tensor | None = None, onto: Grid | None = None
) -> tuple[Tensor, Grid]:
    """Without noise and bias field, which say nothing of a pose; by default on the coarsest grid that suffices."""
    onto = onto or grid.coarsened([sigma_mm / step for step in grid.spacing_mm])

    def blurred(width_mm: float) -> Tensor:
        sigmas = [width_mm / step for step in grid.spacing_mm]
        if support is None:
            return blur(values, sigmas, onto.shape)
        sums = blur(torch.cat([values * support, support]), sigmas, onto.shape)
        return sums[:-1] / sums[-1:].clamp(min=1e-4)

    rank = max(sum(size > 1 for size in grid.shape), 2)
    wide_mm = _WIDE_OVER_NARROW[rank] * sigma_mm
    detail = blurred(sigma_mm) - blurred(wide_mm)
    if rank == 2:
        return detail, onto
    # Evened out, or the body's outline, which is the same at every height, would outweigh the organs.
    energy = blur(detail.square(), [wide_mm / step for step in onto.spacing_mm])
    return detail * (energy + _CONTRAST_FLOOR**2).rsqrt(), onto


def shared_view(of_atlas: Tensor, of_scan: Tensor, is_sized: bool) -> Tensor:
    """1 if either view holds the other, so a slab loses nothing by being a slab.

    A scan of unknown size could shrink into any smooth corner, so it has to cover the atlas.
    """
    return (torch.maximum(of_atlas, of_scan) if is_sized else of_atlas**2).clamp(0, 1)


def evidence(correlation: Tensor, shared: Tensor) -> Tensor:
    """Twice the log likelihood ratio of a linear relation against none."""
    return (-INDEPENDENT_SAMPLES * shared * torch.log(1 - correlation.clamp(0, 0.995) ** 2)).nan_to_num(0)
