"""Carries fields between the atlas and the grids of images aligned in it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import Grid, apply_affine, apply_linear, per_component, voxel_grid
from monai_deformaug.spatial.lookup import sample_linear

_SHALLOW = 3


@dataclass(frozen=True)
class Placement:
    """
    Attributes:
        grid: an image's own grid.
        standard: the same voxels in the pool's units.
        pose: the matrix from atlas space to the world of ``standard``; for `pull_batch` it may be a batch of them.
    """

    grid: Grid
    standard: Grid
    pose: Tensor

    @cached_property
    def to_atlas(self) -> Tensor:
        """From the image's voxels to the atlas's mm."""
        return torch.linalg.solve(self.pose, self.standard.affine.expand_as(self.pose))

    @cached_property
    def from_atlas(self) -> Tensor:
        return self.standard.inverse_affine @ self.pose

    def nodes(self, spacing_mm: float) -> Grid:
        """A coarse grid in the image's voxels, from corner to corner."""
        return voxel_grid(self.grid.shape, self.grid.coarser_shape([spacing_mm / s for s in self.standard.spacing_mm]))

    def pull(
        self, displacement_mm: Tensor, lattice: Grid, moving: Placement | None = None, detail: int = 1
    ) -> Deformation:
        """A displacement on the atlas's ``lattice``, as a deformation onto this grid from ``moving`` or from itself.

        Beyond the atlas the displacement continues as it is at the border. The result has ``detail`` nodes for each
        step of the lattice.
        """
        fields, matrices = self.pull_batch(displacement_mm[None], lattice, moving, detail)
        return Deformation(fields[0], self.grid, (moving or self).grid, matrices[0])

    def pull_batch(
        self, displacements_mm: Tensor, lattice: Grid, moving: Placement | None = None, detail: int = 1
    ) -> tuple[Tensor, Tensor]:
        """`pull` for a batch. Return the fields on the device of ``displacements_mm``, and the matrices on the host."""
        count, from_atlas = len(displacements_mm), (moving or self).from_atlas
        nodes = self.nodes(min(lattice.spacing_mm) / detail)
        to_lattice = (lattice.inverse_affine @ self.to_atlas @ nodes.affine).view(-1, *from_atlas.shape)
        points = apply_affine(to_lattice, nodes.indices(displacements_mm)[None])
        # With one pose, the displacements are channels of one image and share its index computations.
        displacements_mm = displacements_mm.reshape(len(points), -1, *lattice.shape)
        values = sample_linear(displacements_mm, points).reshape(count, lattice.ndim, *nodes.shape)
        matrices = torch.eye(len(from_atlas), dtype=torch.float64) if moving is None else from_atlas @ self.to_atlas
        return apply_linear(from_atlas[None, :-1, :-1], values), matrices.expand(count, -1, -1)

    def convert_displacements(
        self, displacements_mm: Tensor, lattice: Grid, poses: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the fields and matrices that deform this image by displacements on the atlas's ``lattice``.

        With ``poses``, the results lie in those poses instead of the image's own.
        """
        output, moving = (self, None) if poses is None else (replace(self, pose=poses), self)
        fields, matrices = output.pull_batch(displacements_mm, lattice, moving)
        return taper_across_slab(fields, self.standard), matrices


def shallow_axes(grid: Grid) -> list[bool]:
    """Across a slab, and along an axis of one voxel."""
    lengths = [length * (size > 1) for length, size in zip(grid.extent_mm, grid.shape)]
    return [_SHALLOW * length < max(lengths) for length in lengths]


def taper_across_slab(fields: Tensor, grid: Grid) -> Tensor:
    """Taper displacements across a slab, in place, towards its faces, where they would bring in slices of padding."""
    for axis in (axis for axis, is_shallow in enumerate(shallow_axes(grid)) if is_shallow):
        depths = 1 - np.abs(np.linspace(-1, 1, fields.shape[axis + 2]))
        fields[:, axis] *= per_component((1.5 * depths).clip(max=1).tolist(), fields, grid.ndim - axis - 1)
    return fields
