"""Registration's own copy of an image: cropped, small, finite and of unit range."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from monai_deformaug.data.images import Image
from monai_deformaug.spatial.grid import Grid, apply_affine, homogeneous, per_component
from monai_deformaug.spatial.precision import in_float64, multiply_matrices
from monai_deformaug.spatial.separable import downsample

_BACKGROUND_MARGIN = 0.06
_GRAZING = 0.35
_AIR_HU, _BELOW_AIR_HU = -1000, -1200
_QUANTILE_SAMPLES = 8000
_MIN_BLOCKED_VOXELS, _BLOCK_ROW_COUNT = 2**20, 6


def reduced(image: Image, max_voxels: int, in_blocks: bool = False) -> tuple[Image, Tensor]:
    """Return a copy with values in [0, 1] in the same world, and the intensities ``(2, C)`` that became 0 and 1.

    Both are on the image's device. The crop decides the copy's shape, so an accelerator synchronises up to four times.
    ``in_blocks`` is faster for a large image on a CPU, but rounds differently, which would change a pool's digest.
    """
    values, grid = _crop_padding(_replace_invalid_values(image.values.float().contiguous()), image.grid)
    coarse = grid.coarsened([step / own for step, own in zip(budget_spacing(grid, max_voxels), grid.spacing_mm)])
    offset = _get_corner(values, 0)  # Subtracted so that a constant blurs to exactly 0.
    if coarse.shape == grid.shape:
        values = values - offset
    elif in_blocks and values.is_cpu and values.numel() >= _MIN_BLOCKED_VOXELS and coarse.shape[0] < grid.shape[0]:
        values = _downsample_in_blocks(values, offset, coarse.shape)
    else:
        values = downsample(values - offset, coarse.shape)
    values, window = _unit_range(values)
    return replace(image, values=values, grid=coarse), window + offset.flatten()


def budget_spacing(grid: Grid, max_voxels: int) -> list[float]:
    """The most isotropic spacing that covers the grid in about ``max_voxels`` and is no finer than its own."""
    steps, extents = grid.spacing_mm, grid.extent_mm
    finest_first = sorted(range(grid.ndim), key=lambda axis: steps[axis])
    for count in range(grid.ndim, 0, -1):
        kept = math.prod(grid.shape[axis] for axis in finest_first[count:])
        isotropic = (math.prod(extents[axis] for axis in finest_first[:count]) * kept / max_voxels) ** (1 / count)
        if isotropic >= steps[finest_first[count - 1]]:
            break
    return [max(step, isotropic) for step in steps]


def _downsample_in_blocks(values: Tensor, offset: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Downsample ``values - offset``. The first axis's matrix is banded, so blocks of its rows can skip the zeros."""
    blocks = []
    for rows in downsample(torch.eye(values.shape[1]), shape[:1]).T.split(_BLOCK_ROW_COUNT):
        first, last = rows.any(0).nonzero()[[0, -1], 0].tolist()
        slab = (values[:, first : last + 1] - offset).flatten(2)
        blocks.append(multiply_matrices(rows[:, first : last + 1].expand(len(slab), -1, -1), slab))
    return downsample(torch.cat(blocks, dim=1).unflatten(2, values.shape[2:]), shape[1:])


def _replace_invalid_values(values: Tensor) -> Tensor:
    """Replace non-finite values by the channel's minimum, and a CT scanner's padding by air."""
    is_finite, has_padding = torch.stack([values.sum().isfinite(), _has_scanner_padding(values)]).tolist()
    if not is_finite:
        mask = values.isfinite()
        minimum = values.masked_fill(~mask, torch.inf).amin(tuple(range(1, values.ndim)), keepdim=True)
        values = torch.where(mask, values, minimum.nan_to_num(posinf=0))
        has_padding = bool(_has_scanner_padding(values))
    return values.clamp(min=_AIR_HU) if has_padding else values


def _has_scanner_padding(values: Tensor) -> Tensor:
    """A CT scanner fills the corners beyond its circle with a value far below air, whose edge would outweigh all."""
    sample = values.flatten()[:: values.numel() // _QUANTILE_SAMPLES | 1].contiguous()
    minimum = sample.min()
    has_low_values = minimum < _BELOW_AIR_HU
    if values.is_cpu and not has_low_values:
        return has_low_values
    air_fraction = ((sample - _AIR_HU).abs() < 60).float().mean()
    below_air_fraction = ((sample > minimum) & (sample < _BELOW_AIR_HU)).float().mean()
    return has_low_values & (air_fraction > 0.02) & (below_air_fraction < 0.02)


def _crop_padding(values: Tensor, grid: Grid) -> tuple[Tensor, Grid]:
    """Crop a constant surround, so that the result is the same however the image was padded."""
    fills = torch.stack([_get_corner(values, 0), _get_corner(values, -1)])
    *fractions, corners_differ = torch.cat(
        [_compute_face_content(values, fills).flatten(), (fills[0] != fills[1]).any().float()[None]]
    ).tolist()
    candidates = [(fills[0], fractions[: 2 * grid.ndim]), (fills[1], fractions[2 * grid.ndim :])][
        : 1 + int(corners_differ)
    ]
    whole = tuple(slice(0, size) for size in grid.shape)
    boxes = [whole if all(fractions) else _find_bounding_box(values, fill) for fill, fractions in candidates]
    box, (fill, fractions) = min(zip(boxes, candidates), key=lambda pair: values[0][pair[0]].numel())
    if box != whole:
        values = values[(slice(None), *box)]
        fractions = _compute_face_content(values, fill[None]).flatten().tolist()
    # Anatomy that only grazes a face of the box ends there, as a stripped brain does, and beyond it is real background.
    # At a face that it fills, the field of view has cut it.
    margins = [
        [round(_BACKGROUND_MARGIN * size) * (fraction < _GRAZING) for fraction in fractions[2 * axis : 2 * axis + 2]]
        for axis, size in enumerate(values.shape[1:])
    ]
    if any(map(any, margins)):
        values = pad(values - fill, [margin for ends in reversed(margins) for margin in ends]).add_(fill)
    start = torch.tensor([axis.start - ends[0] for axis, ends in zip(box, margins)], dtype=torch.float64)
    return values, Grid(values.shape[1:], homogeneous(grid.axes, apply_affine(grid.affine, start)))


def _get_corner(values: Tensor, index: int) -> Tensor:
    """Return the first or last voxel, shaped to broadcast."""
    return values.flatten(1)[:, index].view(-1, *[1] * (values.ndim - 1))


def _compute_face_content(values: Tensor, fills: Tensor) -> Tensor:
    """Compute the fraction ``(len(fills), 2 * ndim)`` of each axis's first and last face that differs from a fill."""
    faces = (values.narrow(axis, end, 1).contiguous() for axis in range(1, values.ndim) for end in (0, -1))
    return torch.stack([_differs_from(face, fills, 1).flatten(1).float().mean(1) for face in faces], dim=1)


def _differs_from(values: Tensor, fill: Tensor, channel_dim: int) -> Tensor:
    mask = values != fill
    return mask.squeeze(channel_dim) if len(values) == 1 else mask.any(channel_dim)


def _find_bounding_box(values: Tensor, fill: Tensor) -> tuple[slice, ...]:
    content, axes = _differs_from(values, fill, 0).view(torch.uint8), range(values.ndim - 1)
    profiles = torch.cat([content.amax([other for other in axes if other != axis]) for axis in axes]).cpu()
    indices = [profile.nonzero()[:, 0].tolist() for profile in profiles.split(list(content.shape))]
    return tuple(slice(used[0], used[-1] + 1) if used else slice(0, size) for used, size in zip(indices, content.shape))


def _unit_range(values: Tensor) -> tuple[Tensor, Tensor]:
    flat = values.flatten(1)
    # Sorting is the slowest step here, so large images are thinned first.
    thinned = flat[:, :: flat.shape[1] // _QUANTILE_SAMPLES | 1]
    thinned = thinned.to(in_float64(flat[:0]).device)  # torch.quantile needs float64 for its ranks.
    low, high = torch.quantile(thinned, per_component([0.005, 0.995], thinned, 0), dim=1, keepdim=True).to(flat)
    sparse = high <= low
    low, high = torch.where(sparse, flat.amin(1, True), low), torch.where(sparse, flat.amax(1, True), high)
    return ((flat - low) / (high - low).clamp(min=1e-30)).clamp(0, 1).view_as(values), torch.cat([low, high], dim=1).T
