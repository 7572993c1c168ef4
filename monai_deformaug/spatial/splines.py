"""Cubic B-splines that pass through an image's values."""

from __future__ import annotations

import torch
from torch import Tensor

from monai_deformaug.spatial.precision import cached_constant, without_autocast
from monai_deformaug.spatial.separable import along_axes
from monai_deformaug.utils.devices import copy_to_device

SPLINE_MARGIN = 2


def spline_weights(t: Tensor) -> tuple[Tensor, ...]:
    """Of the four taps around a point that lies ``t`` beyond the second."""
    rest = 1 - t
    first, fourth = rest.pow(3) / 6, t.pow(3) / 6
    return first, (rest - 2 * first).add(fourth), (t - 2 * fourth).add(first), fourth


@without_autocast()
def compute_spline_coefficients(values: Tensor, ndim: int) -> Tensor:
    """Prefilter the last ``ndim`` axes. Each gains `SPLINE_MARGIN` coefficients at both ends."""
    return along_axes(values, [_get_prefilter(size, values.dtype, values.device) for size in values.shape[-ndim:]])


@cached_constant
def _get_prefilter(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes samples to the coefficients of the spline through them, mirrored for a margin beyond each end."""
    positions = torch.arange(-SPLINE_MARGIN, size + SPLINE_MARGIN)
    mirrored = (size - 1) - (positions.remainder(max(2 * (size - 1), 1)) - (size - 1)).abs()
    extend = torch.eye(size, dtype=torch.float64)[mirrored]
    evaluate = (extend[1:-3] + 4 * extend[2:-2] + extend[3:-1]) / 6
    matrix = extend @ torch.linalg.inv(evaluate)
    return copy_to_device(matrix.masked_fill(matrix.abs() < 1e-17, 0), device, dtype)
