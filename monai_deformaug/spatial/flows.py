"""The three deformation models behind one interface. Fields are ``(B, ndim, *grid.shape)``, in mm."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_deformaug.spatial.band import Band
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.grid import Grid, per_component
from monai_deformaug.spatial.kernels import MultiGaussianKernel
from monai_deformaug.spatial.separable import resize
from monai_deformaug.spatial.shooting import Shooting


class Flow(ABC):
    """Turns fields on an axis-aligned grid into displacements on it."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.spacing_mm = grid.spacing_mm

    @abstractmethod
    def integrate(
        self, fields: Tensor, shape: Sequence[int] | None = None, max_step_count: int | None = None
    ) -> Tensor:
        """Compute the displacement in mm. Each row is independent of the others.

        Args:
            fields: ``(B, ndim, *grid.shape)``.
            shape: a coarser corner-to-corner lattice to integrate on and return; ``grid.shape`` by default.
            max_step_count: an upper limit on `count_steps`. With it, an accelerator never synchronises.
        """

    def count_steps(self, fields: Tensor) -> Tensor:
        """Compute the number of adaptive time steps ``(B,)`` of each row; 1 for a flow that has none."""
        return fields.new_ones(len(fields))

    @abstractmethod
    def roughness(self, fields: Tensor) -> Tensor:
        """The regulariser, as a mean over the batch and the grid. It does not depend on the unit of length."""

    def linearise(self, fields: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """The derivative of `integrate` at zero, applied to ``fields``."""
        return resize(fields, shape or self.grid.shape)

    def whiten(self, fields: Tensor) -> Tensor:
        """The metric: a row for each field, such that the rows' plain inner products are the fields'."""
        return fields.flatten(1)

    def _slopes(self, fields: Tensor) -> list[Tensor]:
        return [fields.diff(dim=axis + 2) / step for axis, step in enumerate(self.spacing_mm)]


class DisplacementFlow(Flow):
    """The field is the displacement, regularised by its bending energy. It can fold."""

    def integrate(
        self, fields: Tensor, shape: Sequence[int] | None = None, max_step_count: int | None = None
    ) -> Tensor:
        return resize(fields, shape or self.grid.shape)

    def roughness(self, fields: Tensor) -> Tensor:
        hessian = [second for first in self._slopes(fields) for second in self._slopes(first)]
        return _mean_squared_norm(hessian) * min(self.spacing_mm) ** 2


class StationaryFlow(Flow):
    """The field is a velocity that is constant in time, regularised by its gradient."""

    def integrate(
        self, fields: Tensor, shape: Sequence[int] | None = None, max_step_count: int | None = None
    ) -> Tensor:
        lattice = self.grid if shape is None else self.grid.resized(shape)
        spacing = per_component(lattice.spacing_mm, fields, lattice.ndim)
        return exponential(resize(fields, lattice.shape) / spacing) * spacing

    def roughness(self, fields: Tensor) -> Tensor:
        return _mean_squared_norm(self._slopes(fields))


class GeodesicFlow(Flow):
    """The field is the initial momentum of an LDDMM geodesic, regularised by ``<m, Km>``."""

    def __init__(self, grid: Grid, kernel: MultiGaussianKernel) -> None:
        super().__init__(grid)
        self.shooting = Shooting(Band.for_kernel(grid.shape, self.spacing_mm, kernel), kernel)

    def integrate(
        self, fields: Tensor, shape: Sequence[int] | None = None, max_step_count: int | None = None
    ) -> Tensor:
        return self.shooting(fields, shape=shape, max_step_count=max_step_count)

    def count_steps(self, fields: Tensor) -> Tensor:
        return self.shooting.count_steps(fields)

    def roughness(self, fields: Tensor) -> Tensor:
        return (fields * self.shooting.velocity(fields)).sum(1).mean() / min(self.spacing_mm) ** 2

    def linearise(self, fields: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        return -self.shooting.velocity(fields, shape)

    def whiten(self, fields: Tensor) -> Tensor:
        return self.shooting.band.whiten(fields, self.shooting.kernel).flatten(1)


def _mean_squared_norm(derivatives: list[Tensor]) -> Tensor:
    return torch.stack([d.square().sum(1).mean() for d in derivatives if d.numel()]).sum()
