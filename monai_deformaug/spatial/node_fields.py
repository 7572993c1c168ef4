"""Batches of deformations ``x -> matrix @ x + field(x)`` as tensors on one device. No function here synchronises.

``fields`` is ``(B, ndim, *nodes)``, on nodes that span an output of ``shape`` from corner to corner. ``matrices`` is
``(B, ndim + 1, ndim + 1)``.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from monai_deformaug.spatial.grid import apply_affine, per_component, voxel_grid, voxel_indices
from monai_deformaug.spatial.jacobian import determinant
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.precision import multiply_matrices
from monai_deformaug.spatial.separable import resize

# Damping keeps the fixed-point iteration from oscillating where the map stretches.
_DAMPING = 0.7


def get_node_steps(fields: Tensor, shape: tuple[int, ...]) -> tuple[float, ...]:
    """Return the distance between nodes along each axis, in voxels of the output."""
    return voxel_grid(shape, fields.shape[2:]).spacing_mm


def compute_node_positions(fields: Tensor, matrices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the input positions that the nodes read, with at least two nodes along any axis of several voxels."""
    fields = resize(fields, [max(count, min(size, 2)) for count, size in zip(fields.shape[2:], shape)])
    return apply_affine(matrices, _get_node_voxels(fields, shape)).add_(fields)


def estimate_preimages(
    fields: Tensor, inverse_matrices: Tensor, shape: tuple[int, ...], points: Tensor, iteration_count: int
) -> Tensor:
    """Return the output positions that read the input ``points`` ``(B or 1, ndim, N)``, by fixed-point iteration."""
    steps = per_component(get_node_steps(fields, shape), fields, 1)
    inverse_matrices = inverse_matrices[:, :-1] / steps  # The iteration is in node coordinates.
    linear = inverse_matrices[..., :-1]
    nodes = start = multiply_matrices(linear, points) + inverse_matrices[..., -1:]
    for iteration in range(iteration_count):
        target = start - multiply_matrices(linear, sample_linear(fields, nodes, exact=True))
        nodes = nodes.lerp(target, _DAMPING) if iteration else target
    return nodes * steps


def rescale_fields(fields: Tensor, shape: tuple[int, ...], scales: Tensor, offsets: Tensor) -> Tensor:
    """Return the fields ``x -> field(scales * x + offsets)``. Both are ``(B, ndim)``, in voxels of the output."""
    spatial = (..., *[None] * len(shape))
    offsets = offsets / per_component(get_node_steps(fields, shape), fields, 0)
    return sample_linear(
        fields, torch.addcmul(offsets[spatial], scales[spatial], voxel_indices(fields.shape[2:], fields))
    )


def compute_min_jacobians(fields: Tensor, linears: Tensor, steps: Sequence[float], sign: float = 1) -> Tensor:
    """Return ``(B,)``: the minimum of ``sign * det(linear + D field)`` over every corner of every cell.

    Central differences skip a node, and so miss folds between neighbours. ``steps`` is the distance between nodes.
    """
    ndim, nodes = len(steps), [max(size, 2) for size in fields.shape[2:]]
    # With the nodes flattened, each operation is one long vector, and a corner is an offset into it.
    flat = fields.expand(-1, -1, *nodes).flatten(2)
    strides = [torch.Size(nodes[axis + 1 :]).numel() for axis in range(ndim)]
    cell_count, columns = flat.shape[2] - sum(strides), []
    for axis, (stride, step) in enumerate(zip(strides, steps)):
        edges = torch.add(linears[:, :, axis, None], flat[..., stride:] - flat[..., :-stride], alpha=1 / step)
        corner_shape = [1 if other == axis else 2 for other in range(ndim)]
        layout = (ndim, len(flat), *corner_shape, cell_count), (edges.stride(1), edges.stride(0), *strides, 1)
        # The corners along the last axis are taken in turn: as an axis of stride 1 they would become the inner loop.
        columns.append(edges.as_strided(*layout).expand(*[-1] * (ndim + 1), 2, -1).unbind(-2))
    if sign < 0:
        columns[:2] = columns[1], columns[0]
    first, second = (determinant(corner_columns).flatten(1, ndim - 1) for corner_columns in zip(*columns))
    minima = torch.minimum(first, second).amin(1).contiguous()
    # Cells that wrap around the end of a row do not exist.
    cells = minima.as_strided((len(flat), *[size - 1 for size in nodes]), (minima.stride(0), *strides))
    return cells.amin(tuple(range(1, ndim + 1)))


def _get_node_voxels(fields: Tensor, shape: tuple[int, ...]) -> Tensor:
    steps = per_component(get_node_steps(fields, shape), fields, len(shape))
    return (voxel_indices(fields.shape[2:], fields) * steps)[None]
