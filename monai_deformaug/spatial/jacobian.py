"""Derivatives of fields and the determinants of maps."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def central_differences(values: Tensor, ndim: int) -> list[Tensor]:
    """The derivative per voxel along each of the last ``ndim`` axes: one-sided at the ends, and zero on a flat axis."""
    return [
        torch.gradient(values, dim=axis)[0] if values.shape[axis] > 1 else torch.zeros_like(values)
        for axis in range(-ndim, 0)
    ]


def rises(image: Tensor, axis: int, out: Tensor) -> Tensor:
    """Each voxel's next neighbour minus its last, where the border repeats: twice the image's derivative."""
    lines, result = image.movedim(axis, 0), out.movedim(axis, 0)
    last = len(lines) - 1
    torch.sub(lines[2:], lines[:-2], out=result[1:-1])
    result[0], result[last] = lines[min(1, last)] - lines[0], lines[last] - lines[max(last - 1, 0)]
    return out


def determinant(columns: Sequence[Tensor]) -> Tensor:
    """The determinant at each voxel, from two or three columns ``(ndim, ...)``. Far faster than a batched LU."""
    if len(columns) == 2:
        return _cross(columns[0], columns[1], 0, 1)
    a, b, c = columns
    return (a[0] * _cross(b, c, 1, 2)).addcmul_(a[1], _cross(b, c, 2, 0)).addcmul_(a[2], _cross(b, c, 0, 1))


def _cross(a: Tensor, b: Tensor, first: int, second: int) -> Tensor:
    return (a[first] * b[second]).addcmul_(a[second], b[first], value=-1)
