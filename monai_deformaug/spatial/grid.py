"""A voxel grid and its place in the world."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.spatial.precision import cached_constant
from monai_deformaug.utils.devices import copy_to_device

_SHARED_VOXELS = 2**16


class Grid:
    """A shape and the affine that takes voxel indices to mm.

    The affine is a float64 CPU matrix of size ``len(shape) + 1``; the default is 1 mm voxels from the origin.
    """

    def __init__(self, shape: Sequence[int], affine: Any = None) -> None:
        self.shape = tuple(int(size) for size in shape)
        size = len(self.shape) + 1
        self.affine = torch.as_tensor(torch.eye(size) if affine is None else affine).to("cpu", torch.float64)
        if self.affine.shape != (size, size):
            raise ValueError(
                f"A grid of shape {self.shape} needs a {size}x{size} affine, but got {tuple(self.affine.shape)}."
            )

    @classmethod
    def centred(cls, shape: Sequence[int], spacing_mm: Sequence[float]) -> Grid:
        """A grid along the world's axes, with its middle at the origin."""
        spacing = torch.tensor(spacing_mm, dtype=torch.float64)
        return cls(shape, homogeneous(torch.diag(spacing), -spacing * (torch.tensor(shape) - 1) / 2))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def key(self) -> tuple[tuple[int, ...], bytes]:
        """A hashable value that is equal for equal grids."""
        return self.shape, self.affine.numpy().tobytes()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> Tensor:
        """Column ``i`` is one step along array axis ``i``, in mm."""
        return self.affine[:-1, :-1]

    @cached_property
    def spacing_mm(self) -> tuple[float, ...]:
        return tuple(self.axes.norm(dim=0).tolist())

    @cached_property
    def inverse_affine(self) -> Tensor:
        return torch.linalg.inv(self.affine)

    @cached_property
    def voxel_volume(self) -> float:
        """Negative if the axes are left-handed."""
        return float(torch.linalg.det(self.axes))

    @property
    def extent_mm(self) -> tuple[float, ...]:
        return tuple(size * step for size, step in zip(self.shape, self.spacing_mm))

    @cached_property
    def typical_extent_mm(self) -> float:
        """The geometric mean, over the axes of more than one voxel."""
        lengths = [length for length, size in zip(self.extent_mm, self.shape) if size > 1]
        return math.prod(lengths) ** (1 / max(len(lengths), 1))

    @property
    def centre_mm(self) -> Tensor:
        return apply_affine(self.affine, (torch.tensor(self.shape, dtype=torch.float64) - 1) / 2)

    def resized(self, shape: Sequence[int]) -> Grid:
        """The grid with this shape whose corner voxels lie on ours."""
        steps = [(old - 1) / (new - 1) if min(old, new) > 1 else 1.0 for old, new in zip(self.shape, shape)]
        return Grid(shape, self.affine * torch.tensor([*steps, 1.0], dtype=torch.float64))

    def coarsened(self, factors: Sequence[float]) -> Grid:
        """The same corners, with voxels up to ``factors`` times as long. No axis gains voxels."""
        return self.resized(self.coarser_shape(factors))

    def coarser_shape(self, factors: Sequence[float]) -> tuple[int, ...]:
        return tuple(min(n, math.ceil((n - 1) / f - 1e-4) + 1) for n, f in zip(self.shape, factors))

    def cropped(self, box: Sequence[slice]) -> Grid:
        return Grid([axis.stop - axis.start for axis in box], self.affine @ shift_to(box))

    def indices(self, like: Tensor) -> Tensor:
        """Every voxel's index, ``(ndim, *shape)``, with the dtype and device of ``like``. Treat it as read-only."""
        return voxel_indices(self.shape, like)

    def state(self) -> dict[str, Any]:
        """The constructor's arguments, as plain values."""
        return {"shape": list(self.shape), "affine": self.affine.tolist()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Grid:
        return cls(state["shape"], torch.tensor(state["affine"], dtype=torch.float64))

    def __reduce__(self) -> tuple[Any, ...]:
        # As an array: multiprocessing would pass a tensor as a file descriptor.
        return type(self), (self.shape, self.affine.numpy())

    def __repr__(self) -> str:
        return f"Grid(shape={self.shape}, spacing_mm={tuple(round(step, 4) for step in self.spacing_mm)})"


@cached_constant
def voxel_grid(shape: tuple[int, ...], nodes: tuple[int, ...]) -> Grid:
    """Nodes that span ``shape`` from corner to corner, with its voxels for their world."""
    return Grid(shape).resized(nodes)


def voxel_indices(shape: Sequence[int], like: Tensor) -> Tensor:
    """Do not change the result in place: small ones are shared."""
    build = _shared_indices if math.prod(shape) <= _SHARED_VOXELS else _indices
    return build(tuple(shape), like.dtype, like.device)


def _indices(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.stack(torch.meshgrid([torch.arange(n, dtype=dtype, device=device) for n in shape], indexing="ij"))


_shared_indices = lru_cache(maxsize=16)(torch.inference_mode(False)(_indices))


def shift_to(box: Sequence[slice]) -> Tensor:
    """From the voxels of a box to those of the whole."""
    return homogeneous(torch.eye(len(box), dtype=torch.float64), torch.tensor([axis.start for axis in box]))


def homogeneous(linear: Tensor, shift: Tensor) -> Tensor:
    """The affine matrices ``x -> linear @ x + shift``, over any leading dimensions."""
    ndim = shift.shape[-1]
    matrix = linear.new_zeros(*shift.shape[:-1], ndim + 1, ndim + 1)
    matrix[..., :-1, :-1], matrix[..., :-1, -1], matrix[..., -1, -1] = linear, shift, 1
    return matrix


def per_component(values: Sequence[float] | Tensor, like: Tensor, trailing: int) -> Tensor:
    """One value for each vector component, shaped to broadcast over ``trailing`` later dimensions."""
    if isinstance(values, Tensor):
        return copy_to_device(values, like.device, like.dtype).reshape(-1, *[1] * trailing)
    return _constant(tuple(values), trailing, like.dtype, like.device)


@cached_constant
def _constant(values: tuple[float, ...], trailing: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Cached, since even three numbers cost a transfer."""
    return copy_to_device(torch.tensor(values, dtype=dtype), device).view(-1, *[1] * trailing)


def apply_linear(linear: Tensor, vectors: Tensor) -> Tensor:
    """Multiply vectors ``(ndim, ...)`` by a matrix, or a batch of them by a batch of matrices.

    Summed by hand, because autocast and TF32 would round a matrix product to a tenth of a voxel.
    """
    (first, *columns), (leading, *components) = _columns(linear, vectors), vectors.split(1, linear.ndim - 2)
    result = first * leading
    for column, component in zip(columns, components):
        result = torch.addcmul(result, column, component)
    return result


def apply_affine(matrix: Tensor, points: Tensor) -> Tensor:
    """Move points ``(ndim, ...)`` by a homogeneous matrix, or a batch of them by a batch of matrices."""
    *columns, result = _columns(matrix[..., :-1, :], points)
    for column, component in zip(columns, points.split(1, matrix.ndim - 2)):
        result = torch.addcmul(result, column, component)
    return result


def _columns(matrix: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
    matrix = copy_to_device(matrix, vectors.device, vectors.dtype)
    return matrix[(..., *[None] * (vectors.ndim - matrix.ndim + 1), slice(None))].unbind(-1)
