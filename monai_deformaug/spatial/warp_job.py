"""The input of both resamplers, and the regions of its images that patches read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from monai_deformaug.spatial.padding import Padding, resolve_padding
from monai_deformaug.spatial.resampling import LABEL_MODE, spline_order

Box = tuple[slice, ...]

# Beyond this many voxels, the influence of a voxel through the cubic prefilter is under 3e-5.
_CUBIC_RADIUS = 9


class Source(NamedTuple):
    """An image ``(C, *shape)`` and how to resample it. ``mode`` is a spline order or `LABEL_MODE`."""

    values: Tensor
    mode: int | str
    padding: Padding

    @classmethod
    def from_modes(cls, values: Tensor, mode: Any, padding_mode: Any) -> Source:
        return cls(values, *resolve_modes(values[None], mode, padding_mode))


def resolve_modes(images: Tensor, mode: Any, padding_mode: Any) -> tuple[int | str, Padding]:
    """Return the ``mode`` and ``padding`` of a `Source`, for a batch of ``images``."""
    mode = mode if mode == LABEL_MODE else spline_order(mode)
    return mode, resolve_padding(images, padding_mode, mode in (0, LABEL_MODE))


class WarpJob(NamedTuple):
    """One sample: images on one grid, a deformation, and the boxes of the output to compute.

    Attributes:
        positions: ``(ndim, *nodes)``, the input voxel positions that the output's nodes read. The nodes span the output
            from corner to corner. None copies the boxes unchanged.
        output_shape: of the whole output.
        get_bounds: returns the lowest and highest input position per axis that a box reads, without synchronisation.
            It is None if the only box is the whole output.
    """

    sources: Sequence[Source]
    positions: Tensor | None
    output_shape: tuple[int, ...]
    boxes: Sequence[Box]
    get_bounds: Callable[[Box], Sequence[tuple[float, float]]] | None = None

    def get_region(self, box: Box) -> tuple[Box, list[int]]:
        """Return the region of the input that ``box`` reads, and the axes along which it may read beyond the input."""
        shape = self.sources[0].values.shape[1:]
        if self.get_bounds is None:
            return get_whole_box(shape), list(range(len(shape)))
        radius = _CUBIC_RADIUS if any(source.mode == 3 for source in self.sources) else 1
        reflects = any(isinstance(source.padding, str) and source.padding == "reflection" for source in self.sources)
        bounds, region = self.get_bounds(box), []
        for (low, high), size in zip(bounds, shape):
            if reflects:
                low, high = min(low, 2 * (size - 1) - high), max(high, -low)
            start = min(max(math.floor(low) - radius, 0), size - 1)
            region.append(slice(start, max(min(math.ceil(high) + radius + 1, size), start + 1)))
        is_inside = [low > 0.01 and high < size - 1.01 for (low, high), size in zip(bounds, shape)]
        return tuple(region), [axis for axis in range(len(shape)) if not is_inside[axis]]


def get_whole_box(shape: Sequence[int]) -> Box:
    return tuple([slice(0, size) for size in shape])


def get_box_shape(box: Box) -> tuple[int, ...]:
    return tuple([axis.stop - axis.start for axis in box])


def get_node_box(box: Box, shape: Sequence[int], node_shape: Sequence[int]) -> Box:
    """Return the nodes around ``box``, of nodes that span ``shape`` from corner to corner."""
    steps = [(node_count - 1) / max(size - 1, 1) for size, node_count in zip(shape, node_shape)]
    return tuple(
        slice(math.floor(axis.start * step), min(math.ceil((axis.stop - 1) * step) + 1, node_count))
        for axis, step, node_count in zip(box, steps, node_shape)
    )
