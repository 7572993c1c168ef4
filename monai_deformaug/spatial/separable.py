"""Linear operations that act on one axis at a time.

On coarse fields a small dense matrix for each axis is several times faster than convolution, ``interpolate`` or an
FFT, and it is the same code for 2D and 3D. It spreads NaN along whole rows, so it is not for raw images.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from monai_deformaug.spatial.precision import cached_constant, has_reduced_precision
from monai_deformaug.utils.devices import copy_to_device


def along_axis(values: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply every line along the negative ``axis`` by ``matrix``."""
    if has_reduced_precision(values):
        return along_axis(values.double(), matrix.double(), axis).float()
    if axis == -1:
        return values @ matrix.T
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    product = torch.bmm(matrix.expand(before.numel(), -1, -1), values.reshape(before.numel(), -1, after.numel()))
    return product.view(*before, -1, *after)


def along_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Apply one matrix to each of the last axes, the most shrinking first."""
    if has_reduced_precision(values):
        return along_axes(values.double(), [matrix.double() for matrix in matrices]).float()
    by_axis = enumerate(matrices, start=-len(matrices))
    for axis, matrix in sorted(by_axis, key=lambda item: item[1].shape[0] / item[1].shape[1]):
        values = along_axis(values, matrix, axis)
    return values


@cached_constant
def linear_matrix(old: int, new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Linear interpolation from ``old`` samples to ``new`` ones with the same two ends."""
    positions = torch.linspace(0, old - 1, new, dtype=torch.float64)
    return copy_to_device((1 - (positions[:, None] - torch.arange(old)).abs()).clamp(min=0), device, dtype)


@cached_constant
def gaussian_matrix(old: int, new: int, sigma: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Gaussian blur of ``sigma`` samples that invents no border, then linear interpolation to ``new`` samples."""
    positions = torch.arange(old, dtype=torch.float64)
    distances = (positions[:, None] - positions) / max(sigma, 1e-6)
    # Cut the tails, which would otherwise be slow denormal numbers.
    weights = torch.exp(-(distances**2) / 2) * (distances.abs() < 4)
    resizing = linear_matrix(old, new, torch.float64, torch.device("cpu"))
    return copy_to_device(resizing @ (weights / weights.sum(1, keepdim=True)), device, dtype)


def resize_matrices(old: Sequence[int], new: Sequence[int], like: Tensor) -> list[Tensor]:
    return [linear_matrix(a, b, like.dtype, like.device) for a, b in zip(old, new)]


def resize(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate the last axes linearly to ``shape``, corner to corner."""
    old = values.shape[-len(shape) :]
    return values if old == tuple(shape) else along_axes(values, resize_matrices(old, shape, values))


def resized_part(values: Tensor, shape: Sequence[int], box: Sequence[slice]) -> Tensor:
    """A box of what `resize` gives."""
    matrices = resize_matrices(values.shape[-len(shape) :], shape, values)
    return along_axes(values, [matrix[rows] for matrix, rows in zip(matrices, box)])


def resize_adjoint(values: Tensor, shape: Sequence[int]) -> Tensor:
    """The transpose of resizing from ``shape``: gathers each value onto the nodes that it came from."""
    return along_axes(values, [m.T for m in resize_matrices(shape, values.shape[-len(shape) :], values)])


def blur(values: Tensor, sigmas: Sequence[float], shape: Sequence[int] | None = None) -> Tensor:
    """Blur the last axes by ``sigmas`` voxels, and resize them to ``shape`` if given."""
    old = values.shape[-len(sigmas) :]
    sizes = zip(old, shape or old, sigmas)
    return along_axes(values, [gaussian_matrix(a, b, sigma, values.dtype, values.device) for a, b, sigma in sizes])


def downsample(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize to a smaller ``shape`` with just enough blur against aliasing."""
    ratios = [(old - 1) / max(new - 1, 1) for old, new in zip(values.shape[-len(shape) :], shape)]
    return blur(values, [0.4 * max(ratio**2 - 1, 0) ** 0.5 for ratio in ratios], shape)
