"""Padding modes: what an image contains beyond its border."""

from __future__ import annotations

import itertools
import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.spatial.dtypes import convert_dtype, view_as_signed
from monai_deformaug.spatial.precision import cached_constant

# "border", "reflection", "zeros" (blended with the image), or fill values (1 or B, C) in `view_as_signed` form.
Padding = str | Tensor

_PADDING_MODES = ("background", "border", "zeros", "reflection")
_VOXELS_PER_FACE = 32


def validate_padding_mode(padding_mode: Any) -> str | float:
    name = getattr(padding_mode, "value", padding_mode)
    if isinstance(name, Real) and math.isfinite(name):
        return float(name)
    if name not in _PADDING_MODES:
        raise ValueError(
            f"Unknown padding_mode {padding_mode!r}. Use 'background', 'border', 'zeros', 'reflection' or a number."
        )
    return name


def resolve_padding(images: Tensor, padding_mode: Any, is_discrete: bool) -> Padding:
    """Convert a padding mode, or a tuple of one fill value per channel, for ``images`` ``(B, C, *shape)``.

    A fill begins at the outer voxels' edges and is never blended, so an image and its label lose the same voxels.
    ``is_discrete`` says that the interpolation copies values, so that ``"zeros"`` is such a fill too.
    """
    if isinstance(padding_mode, Tensor):
        return padding_mode
    mode = padding_mode if isinstance(padding_mode, tuple) else validate_padding_mode(padding_mode)
    if mode == "background":
        return _compute_border_median(images)
    if isinstance(mode, str) and not (mode == "zeros" and is_discrete):
        return mode
    return _create_fill(0 if isinstance(mode, str) else mode, images.shape[1], images.dtype, images.device)


@cached_constant
def _create_fill(
    fill: float | tuple[float, ...], channel_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    requested = torch.tensor(fill, dtype=torch.float64).view(1, -1).expand(1, channel_count).contiguous()
    stored = convert_dtype(requested, dtype)
    if not dtype.is_floating_point and not torch.equal(stored.double(), requested):
        raise ValueError(f"padding_mode is {fill}, which {dtype} cannot hold. Change it, or convert the data.")
    return view_as_signed(stored).to(device)


def _compute_border_median(images: Tensor) -> Tensor:
    """Return ``(B, C)``: air in a CT, zero around a skull-stripped brain, and tissue in a tight crop.

    It sorts, because ``median`` has no deterministic CUDA kernel.
    """
    indices = _get_border_indices(images.shape[2:], images.device)
    middle = indices[0].shape[0] // 2
    voxels: tuple[Any, ...]
    if images.is_cpu and images.dtype == torch.float32:  # On so few values NumPy takes a quarter of the time.
        voxels = (..., *[index.numpy() for index in indices])
        array = np.partition(images.detach().numpy()[voxels], middle)[..., middle]
        return torch.from_numpy(np.where(np.isfinite(array), array, 0))
    voxels = (..., *indices)
    border = view_as_signed(images.detach())[voxels]
    keys = border if images.is_floating_point() else border.view(images.dtype).float()
    medians = border.gather(2, keys.argsort(2)[..., middle, None])[..., 0]
    return medians.nan_to_num(0, 0, 0) if images.is_floating_point() else medians


@cached_constant
def _get_border_indices(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Equally many on each face, since a slab's large faces are cuts. An axis of one voxel has no faces."""
    faces = []
    for axis, end in itertools.product(range(len(shape)), (0, 1)):
        if shape[axis] > 1 or max(shape) == 1:
            positions = torch.quasirandom.SobolEngine(len(shape)).draw(_VOXELS_PER_FACE)
            positions[:, axis] = end
            faces.append((positions * (torch.tensor(shape) - 1)).round().long())
    return tuple(torch.cat(faces).T.contiguous().to(device))
