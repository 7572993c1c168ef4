"""The torch resampler: reads images of any dtype at voxel positions, with a spline of order 0, 1 or 3."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.spatial.dtypes import convert_dtype, get_compute_dtype, view_as_signed
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.lookup import Planes, cpu_parts, normalise_points, sample_linear, sample_normalised
from monai_deformaug.spatial.padding import resolve_padding
from monai_deformaug.spatial.splines import SPLINE_MARGIN, compute_spline_coefficients, spline_weights

_ORDERS = {"nearest": 0, "bilinear": 1, "trilinear": 1, "linear": 1, "bicubic": 3, "cubic": 3, 0: 0, 1: 1, 3: 3}
LABEL_MODE = "label"
# By spline order: in volumes up to this size, `Planes` saves too little to be worth its rounding.
_MAX_EXACT_VOXELS = {1: 2**17, 3: 2**15}
_MAX_FLOAT32_INTEGER = 2**24
_MAX_VOXELS = 2**31  # Flat indices are int32.


def spline_order(mode: Any) -> int:
    name = getattr(mode, "value", mode)
    if not isinstance(name, str | int) or name not in _ORDERS:
        raise ValueError(f"Unknown mode {mode!r}. Use 'nearest', 'bilinear', 'bicubic', or the spline order 0, 1 or 3.")
    return _ORDERS[name]


def require_size(shape: Sequence[int], name: str) -> None:
    if math.prod(shape) >= _MAX_VOXELS:
        raise ValueError(f"{name} has shape {tuple(shape)}, but the limit is 2**31 voxels. Crop or resample it.")


def coverage(points: Tensor, shape: tuple[int, ...], dim: int = 0) -> Tensor:
    """1 at points inside an image, falling to 0 one voxel outside. Components lie along ``dim``, which is kept."""
    half = per_component([(size - 1) / 2 for size in shape], points, points.ndim - dim - 1)
    return (half + 1 - (points - half).abs()).clamp(0, 1).prod(dim, keepdim=True)


def is_outside(points: Tensor, shape: Sequence[int]) -> Tensor:
    """Whether each of ``points`` ``(ndim, ...)`` is beyond the outer voxels' edges, half a voxel from their centres."""
    last = per_component([size - 1 for size in shape], points, points.ndim - 1)
    return ((points < -0.5) | (points > last + 0.5)).any(0)


def interpolate_all(
    interpolators: Sequence[Interpolator], points: Tensor, padded_axes: Sequence[int] | None = None
) -> list[Tensor]:
    """Read images of one shape at ``points`` ``(B, ndim, N)``, and return ``(B, C, N)`` for each.

    ``padded_axes`` promises that along all other axes no point lies beyond the outer voxels' centres.
    """
    shape = interpolators[0].shape
    shared = _SharedPoints(points, shape, range(len(shape)) if padded_axes is None else padded_axes)
    return [interpolator.interpolate(shared) for interpolator in interpolators]


class _SharedPoints:
    """Voxel ``positions``, and what several images need of them. Each is computed when it is first needed."""

    def __init__(self, positions: Tensor, shape: tuple[int, ...], padded_axes: Sequence[int]) -> None:
        self.positions, self.shape, self.padded_axes = positions, shape, padded_axes
        self._normalised: Tensor | None = None
        self._outside: Tensor | None = None

    def get_normalised(self) -> Tensor:
        if self._normalised is None:
            self._normalised = normalise_points(self.positions, self.shape)
        return self._normalised

    def get_outside_mask(self) -> Tensor:
        """Return ``(B, 1, N)``: whether each point is beyond the outer voxels' edges."""
        if self._outside is None:
            if self._normalised is None:
                components = [self.positions[:, axis].detach() for axis in self.padded_axes]
                distances = normalise_points(components, [self.shape[axis] for axis in self.padded_axes]).abs_()
            else:
                distances = self._normalised.detach().abs()
            # Comparing into a float and then casting is vectorised on a CPU; comparing into a bool is not.
            self._outside = reduce(Tensor.clamp_min_, distances.unbind(1)).gt_(1).bool()[:, None]
        return self._outside

    def clamp(self, positions: Tensor) -> Tensor:
        """Move a copy of the positions into the image, in place."""
        for axis in self.padded_axes:
            positions[:, axis].clamp_(0, self.shape[axis] - 1)
        return positions


class Interpolator:
    """Images ``(B, C, *shape)`` of any dtype, prepared for reading at many sets of points ``(B, ndim, ...)``.

    ``padding_mode`` is whatever `resolve_padding` takes.
    """

    def __init__(self, images: Tensor, mode: Any = "bilinear", padding_mode: Any = "border") -> None:
        self.dtype, self.shape = images.dtype, tuple(images.shape[2:])
        require_size(self.shape, "The image")
        self.is_label_mode = mode == LABEL_MODE
        self.order = 0 if self.is_label_mode else spline_order(mode)
        padding = resolve_padding(images, padding_mode, self.order == 0)
        self.fill = None if isinstance(padding, str) else padding[..., None]
        self.padding_mode = padding if isinstance(padding, str) else "border"
        self.not_finite: Tensor | None = None
        if self.order == 0:
            self.values = view_as_signed(images.contiguous())
            return
        self.exact = math.prod(self.shape) <= _MAX_EXACT_VOXELS[self.order]
        self.values = images.to(get_compute_dtype(images.dtype)).contiguous()
        if self.order == 3:
            self._prefilter()

    def __call__(self, points: Tensor) -> Tensor:
        (values,) = interpolate_all([self], points.flatten(2))
        return values.view(*values.shape[:2], *points.shape[2:])

    def interpolate(self, points: _SharedPoints) -> Tensor:
        if self.padding_mode == "reflection" and points.padded_axes:
            last = self._get_last_index(points.positions)
            reflected = last - (points.positions.remainder(2 * last.clamp(min=1)) - last).abs()
            points = _SharedPoints(reflected, self.shape, points.padded_axes)
        if self.is_label_mode:
            values = self._select_majority(points.clamp(points.positions.clone()))
        elif self.order == 0 and self._can_use_grid_sample(points.positions):
            values = sample_normalised(self.values.float(), points.get_normalised(), "nearest")
            values = values.flatten(2).to(self.values.dtype)
        elif self.order == 0:
            values = self._gather(points.clamp(points.positions.round()))
        else:
            values = self._interpolate_spline(points)
            if self.padding_mode == "zeros" and points.padded_axes:
                values = values * coverage(points.positions.to(values.dtype), self.shape, dim=1)
            values = values if values.dtype == self.dtype else view_as_signed(convert_dtype(values, self.dtype))
        if self.fill is not None and points.padded_axes:
            if values.is_cpu and values.dtype == torch.int8:  # Ten times as fast as `where`, and exact as it wraps.
                values = values + (self.fill - values).mul_(points.get_outside_mask().view(torch.int8))
            else:
                values = torch.where(points.get_outside_mask(), self.fill, values)
        return values if values.dtype == self.dtype else values.view(self.dtype)

    def _can_use_grid_sample(self, positions: Tensor) -> bool:
        """On a CPU it is the fastest 2D gather, for values that a float32 holds exactly."""
        is_exact = get_compute_dtype(self.dtype) == positions.dtype == torch.float32
        is_small = math.prod(self.shape) <= 2 * positions.shape[2]  # The image is converted for each slab.
        return len(self.shape) == 2 and positions.is_cpu and is_exact and is_small and not torch.compiler.is_compiling()

    def _get_last_index(self, like: Tensor) -> Tensor:
        return per_component([size - 1 for size in self.shape], like, 1)

    def _interpolate_spline(self, points: _SharedPoints) -> Tensor:
        positions, is_compiling = points.positions.to(self.values.dtype), torch.compiler.is_compiling()
        if self.order == 1 and not is_compiling:
            if len(self.shape) == 2 and positions is points.positions and not positions.requires_grad:
                return sample_normalised(self.values, points.get_normalised()).flatten(2)
            return sample_linear(self.values, positions, exact=self.exact)
        positions = points.clamp(positions.clone())
        values = self._sum_taps(positions) if is_compiling else self._interpolate_cubic(positions)
        if self.not_finite is None:
            return values
        return values.masked_fill(sample_linear(self.not_finite, positions, exact=True) > 0, torch.nan)

    def _gather(self, indices: Tensor) -> Tensor:
        """Read whole-numbered ``indices`` inside the image, without converting any value to a float."""
        indices = indices if math.prod(self.shape) < _MAX_FLOAT32_INTEGER else indices.to(torch.int32)
        flat, *others = indices.unbind(1)
        for index, size in zip(others, self.shape[1:]):
            flat = torch.add(index, flat, alpha=size)
        rows = flat.long().view(len(flat), 1, cpu_parts(flat), -1)
        values = self.values.flatten(2)[:, :, None].expand(-1, -1, rows.shape[2], -1)
        return values.gather(3, rows.expand(-1, values.shape[1], -1, -1)).flatten(2)

    def _select_majority(self, points: Tensor) -> Tensor:
        """Of the values at a cell's corners, the one with the most linear weight. Channels are chosen together."""
        cell, offsets = points.floor(), list(itertools.product((0, 1), repeat=points.shape[1]))
        indices = (
            torch.minimum(cell + per_component(offset, cell, 1), self._get_last_index(cell)) for offset in offsets
        )
        corners = torch.stack([self._gather(index) for index in indices])
        result = corners[0].clone()
        items, voxels = (corners[1:] != result).any(2).any(0).nonzero(as_tuple=True)
        corners, fraction = corners.transpose(2, 3)[:, items, voxels], (points - cell)[items, :, voxels]
        corner_offsets = per_component(sum(offsets, ()), fraction, 0).view(len(offsets), 1, -1)
        weights = (1 - (corner_offsets - fraction).abs()).prod(2)
        support = torch.stack([(weights * (corners == corner).all(2)).sum(0) for corner in corners], dim=1)
        result[items, :, voxels] = corners.gather(0, support.argmax(1)[None, :, None].expand_as(corners[:1]))[0]
        return result

    def _prefilter(self) -> None:
        if not self.values.sum().isfinite():
            # The prefilter reaches every voxel, so non-finite ones are replaced here and marked again afterwards.
            invalid = ~self.values.isfinite()
            self.not_finite = invalid.to(self.values.dtype)
            mean = self.values.masked_fill(invalid, torch.nan).nanmean().nan_to_num()
            self.values = torch.where(invalid, mean, self.values)
        self.values = compute_spline_coefficients(self.values, len(self.shape))

    def _interpolate_cubic(self, points: Tensor) -> Tensor:
        """A cubic B-spline. Its weights are positive, so each pair of taps is one linear interpolation."""
        shifted = points + SPLINE_MARGIN
        planes = None if self.exact else Planes.around(self.values, shifted[:, 0], 4)
        paired = (shifted if planes is None else shifted[:, 1:]).transpose(0, 1)
        cell = paired.floor()
        first, second, _, fourth = spline_weights(paired - cell)
        lower = first + second
        weights = (lower, 1 - lower)
        taps = (torch.addcdiv(cell - 1, second, lower), torch.addcdiv(cell + 1, fourth, weights[1]))
        sums = [shifted.new_zeros(())] * 4
        for sides in itertools.product((0, 1), repeat=len(paired)):
            positions = [taps[side][axis] for axis, side in enumerate(sides)]
            weight = reduce(torch.mul, (weights[side][axis] for axis, side in enumerate(sides)))[:, None]
            if planes:
                terms, weight = planes(*positions), weight.reshape_as(planes.fraction)
            else:
                terms = [sample_linear(self.values, torch.stack(positions, 1), exact=True)]
            sums = [torch.addcmul(total, term, weight) for total, term in zip(sums, terms)]
        values = reduce(torch.add, map(torch.mul, sums, spline_weights(planes.fraction))) if planes else sums[0]
        return values.flatten(2)

    def _sum_taps(self, points: Tensor) -> Tensor:
        """The spline as a sum of gathers, which ``torch.compile`` fuses; it cannot fuse ``grid_sample``."""
        values, cell = self.values.flatten(2), points.floor()
        weights = spline_weights(points - cell) if self.order == 3 else (1 - (points - cell), points - cell)
        first_tap = cell.int() + (SPLINE_MARGIN - 1 if self.order == 3 else 0)

        def sum_axis(axis: int, offset: Any) -> Any:
            if axis == points.shape[1]:
                return values.gather(2, offset.long().expand(-1, values.shape[1], -1))
            size, first = self.values.shape[axis + 2], first_tap[:, axis, None]
            offsets = [offset * size + (first + tap).clamp(0, size - 1) for tap in range(len(weights))]
            return sum(sum_axis(axis + 1, tap) * weight[:, axis, None] for tap, weight in zip(offsets, weights))

        return sum_axis(0, 0)
