"""A deformation that knows its grids.

It pulls: ``output(x) = input(x + u(x))``, where ``x + u(x)`` is a voxel index of the input.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from monai_deformaug.spatial.grid import Grid, apply_affine, per_component, shift_to, voxel_grid
from monai_deformaug.spatial.inversion import solve_for_points
from monai_deformaug.spatial.jacobian import central_differences, determinant
from monai_deformaug.spatial.lookup import sample_field
from monai_deformaug.spatial.node_fields import compute_min_jacobians, compute_node_positions
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.spatial.separable import resize, resized_part
from monai_deformaug.spatial.warp_job import Box, Source, WarpJob, get_node_box, get_whole_box
from monai_deformaug.spatial.warping import warp_jobs
from monai_deformaug.utils.devices import copy_to_device

_INVERSE_ERROR_VOXELS = 0.04
_NUM_PROBES = 512


class Deformation:
    """The map ``x -> matrix @ x + field(x)`` from voxels of the output to voxels of the input.

    Args:
        field: ``(ndim, *nodes)``, in input voxels, with component ``i`` along array axis ``i``. The nodes span the
            output grid from corner to corner and are interpolated linearly, so a smooth field can stay coarse.
        output_grid: the grid of warped images. By default the nodes themselves, 1 mm apart.
        input_grid: the grid of the images to warp. By default the output grid.
        matrix: a homogeneous matrix for the affine part. By default the identity.
    """

    # `get_node_positions` on one device, if it was computed with the rest of a batch.
    node_positions: Tensor | None = None

    def __init__(
        self,
        field: Any,
        output_grid: Grid | None = None,
        input_grid: Grid | None = None,
        matrix: Tensor | None = None,
    ) -> None:
        field = _plain(field)
        if field.ndim not in (3, 4) or len(field) != field.ndim - 1:
            raise ValueError(f"field has shape {tuple(field.shape)}, but needs (2, H, W) or (3, H, W, D).")
        self.field: Tensor = field if field.dtype == torch.float64 else field.float()
        self.output_grid = output_grid or Grid(field.shape[1:])
        self.input_grid = input_grid or self.output_grid
        self.matrix = torch.eye(len(field) + 1, dtype=torch.float64) if matrix is None else matrix.double().cpu()
        if not len(field) == self.output_grid.ndim == self.input_grid.ndim:
            raise ValueError(f"field is {len(field)}D, but its grids are {self.output_grid} and {self.input_grid}.")

    @classmethod
    def from_batch(
        cls, fields: np.ndarray, matrices: np.ndarray, positions: Tensor, output_grid: Grid, input_grid: Grid
    ) -> list[Deformation]:
        """Split a validated batch. Fields and matrices are on the host, and the node ``positions`` on any device."""
        deformations = [cls.__new__(cls) for _ in range(len(fields))]
        for deformation, field, matrix, node_positions in zip(deformations, fields, matrices, positions.unbind()):
            # Unlike a view of a tensor, one of an array pickles without the rest of the batch.
            deformation.field, deformation.matrix = torch.from_numpy(field), torch.from_numpy(matrix)
            deformation.output_grid, deformation.input_grid = output_grid, input_grid
            deformation.node_positions = node_positions
        return deformations

    @property
    @without_autocast()
    def displacement(self) -> Tensor:
        """``u`` at every output voxel: ``(ndim, *output_grid.shape)``, in voxels."""
        affine_part = self.matrix - torch.eye(len(self.matrix))
        return resize(self.field, self.output_grid.shape) + apply_affine(
            affine_part, self.output_grid.indices(self.field)
        )

    @property
    def change_of_grid(self) -> Tensor | None:
        """From the output's voxels to the input's voxels at the same place; None if the affines are equal."""
        into, onto = self.input_grid.affine, self.output_grid.affine
        return None if into is onto or torch.equal(into, onto) else torch.linalg.solve(into, onto)

    def to(self, device: torch.device | str) -> Deformation:
        field = self.field.to(device)
        return self if field is self.field else Deformation(field, self.output_grid, self.input_grid, self.matrix)

    def scaled(self, share: float) -> Deformation:
        """This share of the way from the map that leaves anatomy where it is in the world."""
        still = torch.linalg.solve(self.input_grid.affine, self.output_grid.affine)
        return Deformation(share * self.field, self.output_grid, self.input_grid, still.lerp(self.matrix, share))

    def map_points(self, points: Tensor) -> Tensor:
        """The input positions that output positions ``(ndim, ...)`` read from."""
        points = points.to(self.field)
        return apply_affine(self.matrix, points) + self._field_at(points)

    def warp(self, image: Any, mode: Any = "bilinear", padding_mode: Any = "border") -> Tensor:
        """Resample ``image`` ``(..., *input_grid.shape)`` onto the output grid, as a plain tensor of the same dtype.

        ``mode`` is ``"nearest"``, ``"bilinear"`` or ``"bicubic"``, or the spline order 0, 1 or 3. ``"label"`` gives
        each voxel the class with the most linear weight, so outlines are smoother than with ``"nearest"``.
        ``padding_mode`` is ``"border"``, ``"zeros"``, ``"reflection"``, a number to fill with, or ``"background"``,
        which fills with the median of the image's border.
        """
        return self.warp_all([image], [mode], [padding_mode])[0]

    def warp_all(self, images: Sequence[Any], modes: Sequence[Any], padding_modes: Sequence[Any]) -> list[Tensor]:
        """`warp` for several images on one device, which share the computation of each voxel's position."""
        images, ndim = [self._validate_shape(_plain(image)) for image in images], self.input_grid.ndim
        stacks, device = [image.reshape(-1, *self.input_grid.shape) for image in images], images[0].device
        sources = [Source.from_modes(*arguments) for arguments in zip(stacks, modes, padding_modes, strict=True)]
        outputs = warp_jobs([self.create_job(sources, None, device)], device)[0][0]
        return [output.view(*image.shape[:-ndim], *output.shape[1:]) for image, output in zip(images, outputs)]

    def create_job(self, sources: Sequence[Source], boxes: Sequence[Box] | None, device: torch.device) -> WarpJob:
        """Describe the resampling of ``sources`` on ``device``, in ``boxes`` of the output or by default all of it."""
        self._validate_shape(sources[0].values)
        shape, positions = self.output_grid.shape, self.get_node_positions(device)
        if boxes is None:
            return WarpJob(sources, positions, shape, [get_whole_box(shape)])
        return WarpJob(sources, positions, shape, boxes, self._compute_bounds)

    def get_node_positions(self, device: torch.device) -> Tensor:
        """Return `compute_node_positions` of this deformation, on ``device``."""
        if self.node_positions is not None and self.node_positions.device == device:
            return self.node_positions
        with without_autocast():
            fields = copy_to_device(self.field, device)[None]
            return compute_node_positions(fields, self.matrix[None], self.output_grid.shape)[0]

    def preimages(self, points: Tensor) -> Tensor:
        """The output positions that read from input positions ``(ndim, N)``."""
        points = points.to(self.field)
        return solve_for_points(
            self.matrix[:-1, :-1], self._field_at, points - per_component(self.matrix[:-1, -1], points, 1)
        )

    def cropped(self, box: Box) -> Deformation:
        """The same map, onto a box of the output."""
        field = resized_part(self.field, self.output_grid.shape, box)
        return Deformation(field, self.output_grid.cropped(box), self.input_grid, self.matrix @ shift_to(box))

    def inverse(self) -> Deformation:
        """The true inverse, which warps images from the output grid back to the input grid."""
        # The inverse has kinks between our nodes, so it gets twice as many, and more until it is close between them.
        steps = (self.matrix[:-1, :-1] * torch.tensor(self._node_steps)).norm(dim=1) / 2
        sizes = per_component([size - 1 for size in self.input_grid.shape], self.field, 1)
        probes = sizes * SobolEngine(len(sizes)).draw(_NUM_PROBES).T.to(sizes)
        while True:
            inverse = self._inverse_on(Grid(self.input_grid.shape).coarsened(steps.tolist()))
            error = (self.map_points(inverse.map_points(probes)) - probes).norm(dim=0).mean()
            if not error > _INVERSE_ERROR_VOXELS or steps.max() <= 1:
                return inverse
            steps = steps * min(0.7, float(0.8 * _INVERSE_ERROR_VOXELS / error) ** 0.5)

    def compose(self, other: Deformation) -> Deformation:
        """This deformation and then ``other``: ``a.compose(b).warp(x)`` is ``b.warp(a.warp(x))``, resampled once."""
        if other.input_grid.shape != self.output_grid.shape:
            raise ValueError(
                f"The first deformation makes images of shape {self.output_grid.shape}, but the second takes "
                f"{other.input_grid.shape}. a.compose(b) warps by a first; check the order."
            )
        indices = other.output_grid.indices(self.field)
        matrix = self.matrix @ other.matrix
        field = self.map_points(indices + other.displacement.to(indices)) - apply_affine(matrix, indices)
        return Deformation(field, other.output_grid, self.input_grid, matrix)

    @without_autocast()
    def jacobian_determinant(self) -> Tensor:
        """The input volume that each output voxel reads, over its own, both in mm. Zero or less is a fold."""
        ndim = self.output_grid.ndim
        derivatives = central_differences(resize(self.field, self.output_grid.shape), ndim)
        columns = [d + per_component(self.matrix[:-1, axis], d, ndim) for axis, d in enumerate(derivatives)]
        return determinant(columns) * self._voxel_volume_ratio

    def smallest_jacobian(self) -> float:
        """The least determinant at any cell's corner: a stricter test for folds, and quick on a coarse field."""
        sign = math.copysign(1, self._voxel_volume_ratio)
        linears = copy_to_device(self.matrix[None, :-1, :-1], self.field.device, self.field.dtype)
        minimum = compute_min_jacobians(self.field[None], linears, self._node_steps, sign)
        return float(minimum) * abs(self._voxel_volume_ratio)

    def save(self, path: str | os.PathLike) -> None:
        """Write an ITK and ANTs displacement field, as a ``.nii`` or ``.nii.gz`` file on the output grid."""
        from monai_deformaug.data.fields import save_field  # files are built on geometry

        save_field(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike, moving: Any = None) -> Deformation:
        """Read such a field. It does not say which grid it reads from, so give that, as an image, a path or a `Grid`.

        By default it reads from its own grid.
        """
        from monai_deformaug.data.fields import load_field

        return load_field(path, moving)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"node_positions": None}

    def __repr__(self) -> str:
        return f"Deformation(input_grid={self.input_grid}, output_grid={self.output_grid})"

    @property
    def _voxel_volume_ratio(self) -> float:
        return self.input_grid.voxel_volume / self.output_grid.voxel_volume

    @property
    def _node_steps(self) -> tuple[float, ...]:
        return voxel_grid(self.output_grid.shape, self.field.shape[1:]).spacing_mm

    @torch.no_grad()
    def _inverse_on(self, nodes: Grid) -> Deformation:
        matrix = torch.linalg.inv(self.matrix)
        points = apply_affine(nodes.affine, nodes.indices(self.field)).flatten(1)
        field = self.preimages(points) - apply_affine(matrix, points)
        return Deformation(field.view(-1, *nodes.shape), self.input_grid, self.output_grid, matrix)

    def _compute_bounds(self, box: Box) -> list[tuple[float, float]]:
        """Bound the input positions that ``box`` reads. No displacement exceeds that of the nodes around it."""
        nodes = get_node_box(box, self.output_grid.shape, self.field.shape[1:])
        field, bounds = self.field.detach().cpu().numpy()[:, *nodes].reshape(len(box), -1), []
        for (*row, shift), low, high in zip(self.matrix.tolist(), field.min(1).tolist(), field.max(1).tolist()):
            terms = [(weight * axis.start, weight * (axis.stop - 1)) for weight, axis in zip(row, box)]
            bounds.append((shift + low + sum(map(min, terms)), shift + high + sum(map(max, terms))))
        return bounds

    def _field_at(self, points: Tensor) -> Tensor:
        return sample_field(self.field, points / per_component(self._node_steps, points, points.ndim - 1))

    def _validate_shape(self, image: Tensor) -> Tensor:
        if image.shape[-self.input_grid.ndim :] != self.input_grid.shape:
            raise ValueError(
                f"The image has shape {tuple(image.shape)}, but this deformation takes images whose last axes are "
                f"{self.input_grid.shape}. Warp the moving image, or use inverse() for the fixed one."
            )
        return image


def _plain(values: Any) -> Tensor:
    """Drop any subclass, whose metadata would describe the wrong grid and slow every operation."""
    return values.as_subclass(Tensor) if isinstance(values, Tensor) else torch.from_numpy(values.copy())
