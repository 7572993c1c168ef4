"""An image as the package sees it: channel-first values on a grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import ImageMetaKey
from torch import Tensor

from monai_deformaug.spatial.grid import Grid, homogeneous
from monai_deformaug.spatial.precision import cached_constant
from monai_deformaug.spatial.resampling import require_size

PICTURE_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp")
_IDENTITY = torch.eye(4, dtype=torch.float64)


@dataclass(frozen=True)
class Image:
    """
    Attributes:
        values: a plain tensor ``(C, *grid.shape)``.
        name: what to call the image in a message.
        has_affine: False if it came without one, so that the grid's spacing means nothing.
        source: the file that it was loaded from, if its metadata says so.
        unit_mm: the affine's unit of length as the file states it; None if its pixels have no known size.
    """

    values: Tensor
    grid: Grid
    name: str = "the image"
    has_affine: bool = True
    source: str | None = None
    unit_mm: float | None = 1.0

    @classmethod
    def of(cls, data: Any, name: str) -> Image:
        """From a channel-first array or tensor."""
        values = as_tensor(data.as_subclass(Tensor) if isinstance(data, Tensor) else data, name)
        values = values.detach() if values.requires_grad else values
        if values.ndim not in (3, 4) or values.numel() == 0:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but needs (C, H, W) or (C, H, W, D). "
                "Put channels first, for example with EnsureChannelFirstd, and leave out any batch axis."
            )
        shape = tuple(values.shape[1:])
        require_size(shape, name)
        if not isinstance(data, MetaTensor):
            return cls(values, _unit_grid(shape), name, has_affine=False)
        meta = data.meta
        affine = tuple(map(tuple, meta.get("affine", _IDENTITY).tolist()))  # the property builds a default first
        grid = _grid_of(shape, affine, "original_affine" in meta, name)
        return cls(values, grid or _unit_grid(shape), name, grid is not None, meta.get(ImageMetaKey.FILENAME_OR_OBJ))

    @classmethod
    def stack(cls, images: Sequence[Image]) -> Image:
        """The channels of several images on one grid."""
        first, *others = images
        if not others:
            return first
        for other in others:
            other.require_grid_of(first)
        values = torch.cat([image.values.to(first.values.device, torch.float32) for image in images])
        return replace(cls.outline(images), values=values)

    @classmethod
    def outline(cls, images: Sequence[Image]) -> Image:
        """The shape, grid and name of their `stack`, at no cost. Its values mean nothing."""
        first, *others = images
        if not others:
            return first
        values = first.values[:1].expand(sum(len(image.values) for image in images), *first.shape)
        return replace(first, values=values, name=" with ".join(image.name for image in images))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def is_picture(self) -> bool:
        return len(self.shape) == 2 and str(self.source).lower().endswith(PICTURE_SUFFIXES)

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Image:
        return replace(self, values=self.values.to(device, dtype))

    def require_grid_of(self, other: Image) -> None:
        self.require_grid(other.grid, other.name, other.has_affine)

    def require_grid(self, grid: Grid, owner: str, has_affine: bool = True) -> None:
        fix = "Put them on one grid first, for example with ResampleToMatchd."
        if self.shape != grid.shape:
            raise ValueError(f"{self.name} has shape {self.shape} but {owner} has {grid.shape}. {fix}")
        if not (self.has_affine and has_affine) or self.grid.key == grid.key:
            return
        difference = torch.linalg.solve(grid.affine, self.grid.affine) - torch.eye(grid.ndim + 1)
        voxels = float((difference.abs() @ torch.tensor([*self.shape, 1], dtype=torch.float64)).max())
        if voxels > 0.25:
            raise ValueError(f"The affines of {self.name} and {owner} differ by up to {voxels:.1f} voxels. {fix}")


def as_tensor(data: Any, name: str) -> Tensor:
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        return torch.from_numpy(np.require(data, data.dtype.newbyteorder("="), ["C", "W"]))
    if isinstance(data, Tensor) and not (data if type(data) is Tensor else data.as_subclass(Tensor)).is_complex():
        return data
    found = f"has dtype {data.dtype}" if hasattr(data, "dtype") else f"is a {type(data).__name__}"
    raise TypeError(f"{name} {found}, but must be a tensor or array of real numbers. Load or convert it first.")


def complete_slice_affine(affine: Tensor, shape: Sequence[int]) -> Tensor:
    """Give a single slice whose 4x4 ``affine`` has a thickness of 0 its unit normal. Other affines are unchanged."""
    sizes = (*shape, 1)[:3] if affine.shape == (4, 4) else ()
    axes = [axis for axis, size in enumerate(sizes) if size == 1 and not affine[:-1, axis].any()]
    if len(axes) != 1:
        return affine
    (axis,), affine = axes, affine.clone()
    normal = torch.linalg.cross(affine[:3, (axis + 1) % 3], affine[:3, (axis + 2) % 3])
    affine[:3, axis] = torch.nn.functional.normalize(normal, dim=0)
    return affine


@cached_constant
def _unit_grid(shape: tuple[int, ...]) -> Grid:
    return Grid(shape)


@cached_constant
def _grid_of(shape: tuple[int, ...], rows: tuple[tuple[float, ...], ...], is_loaded: bool, name: str) -> Grid | None:
    affine, ndim = torch.tensor(rows, dtype=torch.float64), len(shape)
    # MONAI gives an identity affine to any plain tensor that passes through a transform.
    if not is_loaded and torch.equal(affine, torch.eye(len(affine), dtype=torch.float64)):
        return None
    if len(affine) <= ndim:
        affine = homogeneous(
            torch.block_diag(affine[:-1, :-1], torch.ones(1, 1)), torch.cat([affine[:-1, -1], torch.zeros(1)])
        )
    affine = complete_slice_affine(affine, shape)
    axes, origin = affine[:-1, :ndim], affine[:-1, -1]
    if not affine.isfinite().all() or torch.linalg.matrix_rank(axes) < ndim:
        raise ValueError(f"{name} has a singular or non-finite affine, {affine.tolist()}. Mend its header.")
    if len(axes) > ndim:
        # A slice in 3D space: turn it flat onto the nearest plane of the world.
        normal = int(torch.linalg.cross(axes[:, 0], axes[:, 1]).abs().argmax())
        plane = [row for row in range(3) if row != normal]
        basis, triangle = torch.linalg.qr(axes)
        left, _, right = torch.linalg.svd(basis[plane])
        axes, origin = left @ right @ triangle, origin[plane]
    return Grid(shape, homogeneous(axes, origin))
