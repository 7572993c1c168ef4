"""What a model expects of an image."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from monai_deformaug.data.images import Image
from monai_deformaug.registration.reduction import reduced
from monai_deformaug.spatial.grid import Grid, homogeneous
from monai_deformaug.spatial.precision import cached_constant
from monai_deformaug.utils.serialization import save_as

_SLICE_THICKNESS = 4


@dataclass(frozen=True)
class InputSpecification:
    """
    Attributes:
        max_voxels: about how large the atlas may be.
        spline_order: how images are resampled into atlas space.
        axes: the voxel axes in mm that the whole pool shared, if it did. They stand in for a missing affine.
        size_mm: the longest side of a typical image of the pool, once that has been read.
        is_sized: False for a pool of pictures, such as PNG files, whose pixels have no known size.
    """

    ndim: int = save_as("ndim")
    num_channels: int = save_as("num_channels")
    max_voxels: int = save_as("max_voxels")
    spline_order: int = save_as("spline_order")
    axes: list[list[float]] | None = save_as("axes", None)
    size_mm: float | None = save_as("size_mm", None)
    is_sized: bool = save_as("is_sized", True)

    def check(self, image: Image, reference: str = "the model's pool") -> None:
        if len(image.shape) != self.ndim or image.values.shape[0] != self.num_channels:
            raise ValueError(
                f"{image.name} has shape {tuple(image.values.shape)}, so it is {len(image.shape)}D with "
                f"{len(image.values)} channel(s), but {reference} is {self.ndim}D with {self.num_channels}. "
                "Give every image the same preprocessing, with channels first."
            )

    def located(self, image: Image) -> Image:
        """The image, checked, with the pool's axes if it has no affine."""
        self.check(image)
        if image.has_affine:
            return image
        if self.axes is None:
            raise ValueError(
                f"{image.name} has no affine, and the model's pool had several spacings or orientations, so none can "
                "be assumed. Keep it a MetaTensor: a PersistentDataset drops the affine from its cache unless it has "
                "track_meta=True and weights_only=False (then delete its cache_dir). Or add Orientationd and Spacingd "
                "both to the pipeline and to fit."
            )
        return replace(image, grid=_grid_along(image.shape, tuple(map(tuple, self.axes))))

    def standard_grid(self, grid: Grid) -> Grid:
        """The same voxels in the pool's units, and with no meaningless thickness on an axis of one voxel."""
        factor = 1.0 if self.size_mm is None else self.size_mm / longest_side(grid)
        if self.is_sized:
            factor = 1000.0 ** round(math.log(factor, 1000))  # microns or metres, whatever the header says
        return rescaled(grid, factor)

    def reduce(self, image: Image, max_voxels: int | None = None) -> tuple[Image, Grid]:
        """Registration's own copy of an image, in the pool's units, and the whole image's grid in those."""
        standard = self.standard_grid(image.grid)
        return reduced(replace(image, grid=standard), max_voxels or self.copy_voxels, in_blocks=True)[0], standard

    @property
    def copy_voxels(self) -> int:
        """Finer than the atlas, since alignment resamples a copy once more."""
        return 2 * self.max_voxels


@cached_constant
def _grid_along(shape: tuple[int, ...], axes: tuple[tuple[float, ...], ...]) -> Grid:
    return Grid(shape, homogeneous(torch.tensor(axes, dtype=torch.float64), torch.zeros(len(shape))))


def longest_side(grid: Grid) -> float:
    return max(length * (size > 1) for length, size in zip(grid.extent_mm, grid.shape)) or 1.0


def rescaled(grid: Grid, factor: float) -> Grid:
    """A single slice becomes thicker than its pixels, so that no finest spacing is taken from its thickness."""
    if factor == 1 and min(grid.shape) > 1:
        return grid
    coarsest = max((step for step, size in zip(grid.spacing_mm, grid.shape) if size > 1), default=1.0)
    steps = [1.0 if size > 1 else _SLICE_THICKNESS * coarsest / step for step, size in zip(grid.spacing_mm, grid.shape)]
    return Grid(
        grid.shape, homogeneous(factor * grid.axes * grid.axes.new_tensor(steps), factor * grid.affine[:-1, -1])
    )
