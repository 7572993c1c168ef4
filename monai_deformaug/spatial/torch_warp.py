"""Runs a `WarpJob` through the torch resampler, one slab of the output at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_deformaug.spatial.compilation import interpolate_compiled, is_compile_enabled
from monai_deformaug.spatial.precision import cached_constant, without_autocast
from monai_deformaug.spatial.resampling import Interpolator, interpolate_all
from monai_deformaug.spatial.separable import along_axes, linear_matrix
from monai_deformaug.spatial.warp_job import Box, Source, WarpJob, get_box_shape, get_node_box
from monai_deformaug.utils.devices import copy_to_device

# The temporaries of a slab should fit the caches of one or two cores, whereas a GPU needs few launches.
_CPU_SLAB_VOXELS = 2**17
_GPU_SLAB_VOXELS = 2**25


def warp_box(job: WarpJob, box: Box, device: torch.device) -> list[Tensor]:
    """Return one box ``(C, *box shape)`` of each source. Only the region that it reads is converted or transferred."""
    assert job.positions is not None
    sources, positions, padded_axes = job.sources, job.positions, None
    if job.get_bounds is not None:
        region, padded_axes = job.get_region(box)
        sources = [source._replace(values=source.values[:, *region]) for source in sources]
        positions = positions - copy_to_device(
            torch.tensor([axis.start for axis in region]).view(-1, *[1] * len(box)), positions.device, positions.dtype
        )
    interpolators = [_create_interpolator([source], device) for source in sources]
    return [batch[0] for batch in _resample(interpolators, positions[None], job.output_shape, box, padded_axes)]


def warp_batch(jobs: Sequence[WarpJob], device: torch.device) -> list[Tensor]:
    """Return a batch ``(B, C, *shape)`` for each source, of whole-image jobs that have equal shapes and modes."""
    positions = torch.stack([job.positions for job in jobs])  # type: ignore[misc]
    interpolators = [_create_interpolator(sources, device) for sources in zip(*(job.sources for job in jobs))]
    return _resample(interpolators, positions, jobs[0].output_shape, jobs[0].boxes[0], None)


def _create_interpolator(sources: Sequence[Source], device: torch.device) -> Interpolator:
    values, mode, padding = sources[0]
    batch = values[None] if len(sources) == 1 else torch.stack([source.values for source in sources])
    if not isinstance(padding, str):
        fills = padding if len(sources) == 1 else torch.cat([source.padding for source in sources])  # type: ignore[misc]
        padding = copy_to_device(fills, device)
    return Interpolator(copy_to_device(batch, device), mode, padding)


@without_autocast()
def _resample(
    interpolators: Sequence[Interpolator],
    positions: Tensor,
    shape: Sequence[int],
    box: Box,
    padded_axes: Sequence[int] | None,
) -> list[Tensor]:
    box_shape = get_box_shape(box)
    nodes, matrices, lower, upper, weights = _get_upsampling(
        positions.shape[2:],
        tuple(shape),
        tuple((axis.start, axis.stop) for axis in box),
        positions.dtype,
        positions.device,
    )
    # The planes of nodes are upsampled once. Each slab then interpolates between two of them.
    planes = along_axes(positions[:, :, *nodes], matrices).flatten(3)
    needs_gradient = positions.requires_grad or any(item.values.requires_grad for item in interpolators)
    is_compiled = is_compile_enabled() and not needs_gradient

    def resample_slab(lower: Tensor, upper: Tensor, weights: Tensor) -> list[Tensor]:
        points = planes.index_select(2, lower).lerp_(planes.index_select(2, upper), weights).flatten(2)
        if is_compiled:
            return interpolate_compiled(interpolators, points)
        return interpolate_all(interpolators, points, padded_axes)

    max_voxels = _CPU_SLAB_VOXELS * min(torch.get_num_threads(), 2) if positions.is_cpu else _GPU_SLAB_VOXELS
    slab_count = min(max(round(positions.shape[0] * math.prod(box_shape) / max_voxels), 1), box_shape[0])
    if slab_count == 1:
        return [values.view(*values.shape[:2], *box_shape) for values in resample_slab(lower, upper, weights)]
    outputs = [item.values.new_empty(*item.values.shape[:2], *box_shape, dtype=item.dtype) for item in interpolators]
    height = 2 * math.ceil(box_shape[0] / slab_count / 2)  # Even, so that two threads can share a slab.
    for rows in (slice(start, start + height) for start in range(0, box_shape[0], height)):
        for output, values in zip(outputs, resample_slab(lower[rows], upper[rows], weights[rows])):
            output[:, :, rows] = values.unflatten(2, (-1, *box_shape[1:]))
    return outputs


@cached_constant
def _get_upsampling(
    node_shape: tuple[int, ...],
    shape: tuple[int, ...],
    ends: tuple[tuple[int, int], ...],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Box, list[Tensor], Tensor, Tensor, Tensor]:
    """Return the nodes around a box, the matrices that upsample all axes but the first, and that axis's taps."""
    box = tuple(slice(*pair) for pair in ends)
    nodes = get_node_box(box, shape, node_shape)
    matrices = [linear_matrix(a, b, dtype, device)[rows, n] for a, b, rows, n in zip(node_shape, shape, box, nodes)]
    lower, upper, weights = (taps[box[0]] for taps in _get_linear_taps(node_shape[0], shape[0], dtype, device))
    return nodes, matrices[1:], lower - nodes[0].start, upper - nodes[0].start, weights


@cached_constant
def _get_linear_taps(node_count: int, size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """For each voxel along an axis: the nodes below and above it, and the weight ``(size, 1)`` of the upper one."""
    positions = torch.arange(size, dtype=torch.float64) * ((node_count - 1) / max(size - 1, 1))
    lower, upper = positions.floor(), positions.ceil().clamp(max=node_count - 1)
    return lower.to(device, torch.int64), upper.to(device, torch.int64), (positions - lower)[:, None].to(device, dtype)
