"""Runs `WarpJob`s through the fused Triton kernel, after checking it against the torch resampler."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.spatial.dtypes import SIGNED_DTYPES, convert_dtype, get_compute_dtype
from monai_deformaug.spatial.resampling import LABEL_MODE
from monai_deformaug.spatial.splines import SPLINE_MARGIN, compute_spline_coefficients
from monai_deformaug.spatial.torch_warp import warp_box
from monai_deformaug.spatial.warp_job import Box, Source, WarpJob, get_box_shape, get_whole_box
from monai_deformaug.utils.devices import CPU, copy_to_device
from monai_deformaug.utils.tensor_cache import get_or_compute, get_tensor_entries

BLOCK_SIZE = 256
_MAX_ROWS = 2**16 - 1  # CUDA's limit on the second axis of a launch grid.
_REGION_SIZE_MULTIPLE = 8  # Each size needs its own prefilter matrix.
_failed_devices: set[torch.device] = set()


class Variant(NamedTuple):
    """What the kernel is compiled for: the dimension, and the dtype, spline order and padding of each key."""

    ndim: int
    keys: tuple[tuple[torch.dtype, int, str], ...]


def is_kernel_available(device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton()


def select_variant(job: WarpJob, device: torch.device) -> Variant | None:
    """Return the variant of the kernel that computes ``job``, or None if it needs the torch resampler."""
    positions, keys = job.positions, []
    if not is_kernel_available(device) or positions is None:
        return None
    if positions.dtype != torch.float32 or positions.requires_grad:
        return None
    for values, mode, padding in job.sources:
        if mode == LABEL_MODE or values.requires_grad:
            return None
        if mode == 3 and (values.dtype == torch.bool or not _is_finite(values)):
            return None
        # Nearest-neighbour interpolation copies bits, so dtypes of one width share a variant.
        dtype = SIGNED_DTYPES[values.dtype.itemsize] if mode == 0 else values.dtype
        keys.append((dtype, int(mode), padding if isinstance(padding, str) else "fill"))
    variant = Variant(len(job.output_shape), tuple(keys))
    return variant if device not in _failed_devices and _verify_variant(variant, device) else None


def warp_with_kernel(
    variant: Variant, jobs: Sequence[WarpJob], outputs: Sequence[Sequence[Sequence[Tensor]]], device: torch.device
) -> None:
    """Fill the contiguous ``outputs[job][box][source]`` with one launch."""
    rows, max_voxel_count, max_offset = [], 0, 0
    ones, zeros = (1,) * (3 - variant.ndim), (0,) * (3 - variant.ndim)
    referenced = []  # The table holds only addresses, so their tensors must live until the launch.
    for job, job_outputs in zip(jobs, outputs):
        assert job.positions is not None
        positions, (origins, shape, regions) = job.positions.contiguous(), _prepare_regions(job, device)
        header = [positions.data_ptr(), *ones, *positions.shape[1:], *ones, *job.output_shape]
        fills = [None if isinstance(s.padding, str) else copy_to_device(s.padding, device) for s in job.sources]
        referenced.append((positions, regions, fills))
        columns = []
        for values, fill in zip(regions, fills):
            *region_stride, channel_stride = values.stride()[: -variant.ndim]
            strides = values.stride()[-variant.ndim :]
            tail = [0 if fill is None else fill.data_ptr(), values.shape[-variant.ndim - 1], channel_stride]
            region_bytes = sum(region_stride) * values.element_size() * (len(origins) > 1)
            columns.append((values.data_ptr(), region_bytes, [*tail, *zeros, *strides]))
            max_offset = max(max_offset, sum([(size + 1) * stride for size, stride in zip(shape, strides)]))
        for index, (box, box_outputs) in enumerate(zip(job.boxes, job_outputs)):
            box_shape, origin = get_box_shape(box), origins[index if len(origins) > 1 else 0]
            row = [*header, *zeros, *[axis.start for axis in box], *ones, *box_shape, *zeros, *origin, *ones, *shape]
            for (address, region_bytes, tail), output in zip(columns, box_outputs):
                row += address + index * region_bytes, output.data_ptr(), *tail
            rows.append(row)
            max_voxel_count = max(max_voxel_count, math.prod(box_shape))
    for start in range(0, len(rows), _MAX_ROWS):
        table = copy_to_device(np.array(rows[start : start + _MAX_ROWS], np.int64), device)
        launch_kernel(table, max_voxel_count, get_kernel_constants(variant, max_offset >= 2**31))


def launch_kernel(table: Tensor, max_voxel_count: int, constants: tuple[Any, ...]) -> None:
    launch = _import_kernel()[-(-max_voxel_count // BLOCK_SIZE), len(table)]
    with torch.cuda.device(table.device.index if table.is_cuda else -1):
        launch(table, *constants, BLOCK_SIZE, enable_fp_fusion=True)


@cache
def get_kernel_constants(variant: Variant, needs_int64_offsets: bool) -> tuple[Any, ...]:
    """Return the compile-time arguments of the kernel, except for the block size."""
    import triton.language as tl

    def convert(dtype: torch.dtype) -> Any:
        return tl.uint8 if dtype == torch.bool else getattr(tl, str(dtype).removeprefix("torch."))

    dtypes, orders, paddings = zip(*variant.keys)
    per_key = map(convert, dtypes), (convert(get_compute_dtype(dtype)) for dtype in dtypes), orders, paddings
    offset_dtype = tl.int64 if needs_int64_offsets else tl.int32
    return variant.ndim, offset_dtype, *(tuple(map(tl.constexpr, values)) for values in per_key)


def _prepare_regions(job: WarpJob, device: torch.device) -> tuple[list[list[int]], Sequence[int], list[Tensor]]:
    """Return the origins and the shape of the regions that the kernel reads, and their values for each source.

    There is one region, or one per box along a leading axis. They are smaller than the image only if it has to be
    transferred or prefiltered.
    """
    shape = job.sources[0].values.shape[1:]
    if all(source.mode != 3 and source.values.device == device for source in job.sources):
        return [[0] * len(shape)], shape, [source.values for source in job.sources]
    regions, prepared = _merge_regions([job.get_region(box)[0] for box in job.boxes], shape), []
    for values, mode, _ in job.sources:
        views = [values[:, *region] for region in regions]
        batch = copy_to_device(torch.stack(views) if len(views) > 1 else views[0], device)
        if mode == 3:
            coefficients = compute_spline_coefficients(batch.to(get_compute_dtype(batch.dtype)), len(shape))
            batch = coefficients[*[slice(None)] * (batch.ndim - len(shape)), *[slice(SPLINE_MARGIN, None)] * len(shape)]
        prepared.append(batch)
    return [[axis.start for axis in region] for region in regions], get_box_shape(regions[0]), prepared


def _merge_regions(regions: Sequence[Box], shape: Sequence[int]) -> list[Box]:
    """Return the bounding box of ``regions``, or each of them if that has fewer voxels, enlarged to one shape."""
    union = tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*regions))
    sizes = [max(axis) for axis in zip(*map(get_box_shape, regions))]
    if math.prod(get_box_shape(union)) <= len(regions) * math.prod(sizes):
        regions, sizes = [union], list(get_box_shape(union))
    sizes = [min(size + -size % _REGION_SIZE_MULTIPLE, end) for size, end in zip(sizes, shape)]
    starts = ([min(axis.start, end - size) for axis, size, end in zip(region, sizes, shape)] for region in regions)
    return [tuple(slice(start, start + size) for start, size in zip(origin, sizes)) for origin in starts]


def _is_finite(values: Tensor) -> bool:
    """The prefilter would spread a NaN over the image, and only the torch resampler prevents that."""
    if not values.is_floating_point():
        return True
    return get_or_compute(get_tensor_entries(values), "is_finite", lambda: math.isfinite(values.abs().amax()))


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def _import_kernel() -> Any:
    from monai_deformaug.spatial.triton_kernel import warp_kernel

    return warp_kernel


@cache
def _verify_variant(variant: Variant, device: torch.device) -> bool:
    """Compare the kernel with the torch resampler on a tiny input. After a failure, ``device`` uses the latter."""
    job = _create_test_job(variant)
    expected = warp_box(job, job.boxes[0], CPU)
    try:
        outputs = [torch.empty_like(values, device=device) for values in expected]
        warp_with_kernel(variant, [job._replace(positions=job.positions.to(device))], [[outputs]], device)  # type: ignore[union-attr]
        for output, reference, (dtype, order, _) in zip(outputs, expected, variant.keys):
            tolerance = 0 if order == 0 else 0.01 if dtype in (torch.float32, torch.float64) else 1
            torch.testing.assert_close(output.cpu().double(), reference.double(), atol=tolerance, rtol=0)
    except Exception as error:
        _failed_devices.add(device)
        warnings.warn(f"The Triton kernel failed on {device}, so the torch resampler is used: {error}", stacklevel=2)
        return False
    return True


def _create_test_job(variant: Variant) -> WarpJob:
    generator, shape, output_shape = torch.Generator().manual_seed(0), (4, 5, 6)[-variant.ndim :], (3,) * variant.ndim
    sources = []
    for dtype, order, padding in variant.keys:
        values = convert_dtype(100 * torch.rand(2, *shape, generator=generator) - 20, dtype)
        sources.append(Source.from_modes(values, order, 1 if padding == "fill" else padding))
    # Every position is a multiple of 1/8 plus 1/16, so no rounding is a tie.
    positions = torch.randint(-1, 6, (variant.ndim, *[2] * variant.ndim), generator=generator).float() + 1 / 16
    return WarpJob(sources, positions, output_shape, [get_whole_box(output_shape)])
