"""The fused resampling kernel. It needs Triton, so only `kernel_warp` imports it, and only when it launches.

One launch computes every patch of every key. Its only run-time argument is a table of int64 with one row per patch:

    0       address of the float32 node positions (ndim, *nodes)
    1-3     node counts
    4-6     shape of the whole output
    7-9     first voxel of the patch
    10-12   shape of the patch
    13-15   first voxel of the source region, which is subtracted from the positions
    16-18   shape of the source region
    then for each key: the addresses of its source, its output and its fill values, its channel count, and its strides
    along the channels and the three axes.

A 2D image has a leading axis of size 1.
"""

import triton
import triton.language as tl

HEADER_WIDTH = tl.constexpr(19)
KEY_WIDTH = tl.constexpr(8)


@triton.jit
def _round_half_to_even(values: tl.tensor) -> tl.tensor:
    lower = tl.floor(values)
    fraction = values - lower
    is_odd = lower != 2 * tl.floor(lower * 0.5)
    return tl.where((fraction > 0.5) | ((fraction == 0.5) & is_odd), lower + 1, lower)


@triton.jit
def _move_inside(position: tl.tensor, size: tl.tensor, REFLECT: tl.constexpr) -> tl.tensor:
    last = (size - 1).to(tl.float32)
    if REFLECT:
        period = 2 * tl.maximum(last, 1.0)
        position = last - tl.abs(position - period * tl.floor(position / period) - last)
    position = tl.where(position > 0, position, 0.0)  # NaN becomes 0, so that every index is in range.
    return tl.minimum(position, last)


@triton.jit
def _get_tap(
    position: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    TAP: tl.constexpr,
    ORDER: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """Return the offset and the weight of one tap along one axis, for a position inside the image."""
    cell = _round_half_to_even(position) if ORDER == 0 else tl.floor(position)
    index = tl.minimum(cell.to(tl.int32), size - 1)
    fraction = (position - cell).to(COMPUTE)
    if ORDER == 3:  # The coefficients have a margin, so no tap is clamped.
        index += TAP - 1
        distance = fraction if TAP % 2 == 1 else 1 - fraction
        if TAP == 0 or TAP == 3:
            weight = distance * distance * distance / 6
        else:
            weight = (4 - 3 * distance * distance * (2 - distance)) / 6
    elif TAP == 1:
        index = tl.minimum(index + 1, size - 1)
        weight = fraction
    else:
        weight = 1 - fraction
    return index * stride, weight


@triton.jit
def _interpolate(
    pointer: tl.tensor,
    position: tl.tuple,
    size: tl.tuple,
    stride: tl.tuple,
    NDIM: tl.constexpr,
    ORDER: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tensor:
    """Evaluate a spline of order 1 or 3. ``position``, ``size`` and ``stride`` have one entry per axis."""
    total = tl.zeros(position[2].shape, COMPUTE)
    for i in tl.static_range(ORDER + 1 if NDIM == 3 else 1):
        offset_0, weight_0 = _get_tap(position[0], size[0], stride[0], i, ORDER, COMPUTE)
        plane = tl.zeros(position[2].shape, COMPUTE)
        for j in tl.static_range(ORDER + 1):
            offset_1, weight_1 = _get_tap(position[1], size[1], stride[1], j, ORDER, COMPUTE)
            row = tl.zeros(position[2].shape, COMPUTE)
            for k in tl.static_range(ORDER + 1):
                offset_2, weight_2 = _get_tap(position[2], size[2], stride[2], k, ORDER, COMPUTE)
                offset = offset_0 + offset_1 + offset_2 if NDIM == 3 else offset_1 + offset_2
                row += weight_2 * tl.load(pointer + offset).to(COMPUTE)
            plane += weight_1 * row
        total += weight_0 * plane if NDIM == 3 else plane
    return total


@triton.jit
def _load_triple(pointer: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return tl.load(pointer).to(DTYPE), tl.load(pointer + 1).to(DTYPE), tl.load(pointer + 2).to(DTYPE)


@triton.jit
def _convert_to_nodes(voxel: tl.tensor, size: tl.tensor, node_count: tl.tensor) -> tl.tensor:
    return voxel.to(tl.float32) * ((node_count - 1).to(tl.float32) / tl.maximum(size - 1, 1).to(tl.float32))


@triton.jit
def _compute_positions(row: tl.tensor, index: tl.tensor, patch_shape: tl.tuple, NDIM: tl.constexpr) -> tl.tuple:
    """Return the positions in the source region that the voxels of a patch with these flat indices read."""
    node_counts, shape = _load_triple(row + 1, tl.int32), _load_triple(row + 4, tl.int32)
    start, origin = _load_triple(row + 7, tl.int32), _load_triple(row + 13, tl.float32)
    line = index // patch_shape[2]
    node = (
        _convert_to_nodes(start[0] + line // patch_shape[1], shape[0], node_counts[0]),
        _convert_to_nodes(start[1] + line % patch_shape[1], shape[1], node_counts[1]),
        _convert_to_nodes(start[2] + index % patch_shape[2], shape[2], node_counts[2]),
    )
    strides = node_counts[1] * node_counts[2], node_counts[2], 1
    component_stride = (node_counts[0] * strides[0]).to(tl.int64)
    pointer = tl.load(row).to(tl.pointer_type(tl.float32))
    if NDIM == 3:
        position_0 = _interpolate(pointer, node, node_counts, strides, NDIM, 1, tl.float32) - origin[0]
        pointer += component_stride
    else:
        position_0 = tl.zeros(index.shape, tl.float32)
    position_1 = _interpolate(pointer, node, node_counts, strides, NDIM, 1, tl.float32) - origin[1]
    position_2 = _interpolate(pointer + component_stride, node, node_counts, strides, NDIM, 1, tl.float32) - origin[2]
    return position_0, position_1, position_2


@triton.jit
def _resample_key(
    columns: tl.tensor,
    position: tl.tuple,
    size: tl.tuple,
    index: tl.tensor,
    voxel_count: tl.tensor,
    NDIM: tl.constexpr,
    OFFSET: tl.constexpr,
    DTYPE: tl.constexpr,
    COMPUTE: tl.constexpr,
    ORDER: tl.constexpr,
    PADDING: tl.constexpr,
) -> None:
    source = tl.load(columns).to(tl.pointer_type(COMPUTE if ORDER == 3 else DTYPE))
    output = tl.load(columns + 1).to(tl.pointer_type(DTYPE))
    fill = tl.load(columns + 2).to(tl.pointer_type(DTYPE))
    channel_stride, stride = tl.load(columns + 4), _load_triple(columns + 5, OFFSET)
    inside = (
        _move_inside(position[0], size[0], PADDING == "reflection"),
        _move_inside(position[1], size[1], PADDING == "reflection"),
        _move_inside(position[2], size[2], PADDING == "reflection"),
    )
    excess = tl.abs(position[0] - inside[0]), tl.abs(position[1] - inside[1]), tl.abs(position[2] - inside[2])
    channel, channel_count = 0, tl.load(columns + 3)
    while channel < channel_count:
        pointer = source + channel * channel_stride
        if ORDER == 0:
            for axis in tl.static_range(3 - NDIM, 3):
                pointer += _get_tap(inside[axis], size[axis], stride[axis], 0, 0, tl.float32)[0]
            values = tl.load(pointer)
        else:
            values = _interpolate(pointer, inside, size, stride, NDIM, ORDER, COMPUTE)
            if PADDING == "zeros":
                for axis in tl.static_range(3 - NDIM, 3):
                    values *= tl.maximum(1 - excess[axis].to(COMPUTE), 0.0)
            if output.dtype.element_ty.is_int():
                low = tl.full((), output.dtype.element_ty.get_int_min_value(), COMPUTE)
                high = tl.full((), output.dtype.element_ty.get_int_max_value(), COMPUTE)
                values = tl.minimum(tl.maximum(_round_half_to_even(values), low), high)
            values = values.to(DTYPE)
        if PADDING == "fill":
            is_outside = tl.maximum(tl.maximum(excess[0], excess[1]), excess[2]) > 0.5
            values = tl.where(is_outside, tl.load(fill + channel), values)
        tl.store(output + channel * voxel_count.to(tl.int64) + index, values, index < voxel_count)
        channel += 1


@triton.jit
def warp_kernel(
    table: tl.tensor,
    NDIM: tl.constexpr,
    OFFSET: tl.constexpr,
    DTYPES: tl.constexpr,
    COMPUTE_DTYPES: tl.constexpr,
    ORDERS: tl.constexpr,
    PADDINGS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Resample ``BLOCK`` voxels of one patch. The plural arguments have one entry per key.

    ``OFFSET`` is the integer type of offsets within one channel of a source. A padding is ``"border"``,
    ``"reflection"``, ``"zeros"`` or ``"fill"``.
    """
    row = table + tl.program_id(1) * (HEADER_WIDTH + KEY_WIDTH * len(ORDERS))
    patch_shape = _load_triple(row + 10, tl.int32)
    voxel_count = patch_shape[0] * patch_shape[1] * patch_shape[2]
    if tl.program_id(0) * BLOCK < voxel_count:
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        position = _compute_positions(row, tl.minimum(index, voxel_count - 1), patch_shape, NDIM)
        size = _load_triple(row + 16, tl.int32)
        for key in tl.static_range(len(ORDERS)):
            columns = row + HEADER_WIDTH + KEY_WIDTH * key
            _resample_key(
                columns,
                position,
                size,
                index,
                voxel_count,
                NDIM,
                OFFSET,
                DTYPES[key],
                COMPUTE_DTYPES[key],
                ORDERS[key],
                PADDINGS[key],
            )
