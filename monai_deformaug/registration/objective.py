"""What each model's registration minimises."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.registration.losses import correlation, local_correlation
from monai_deformaug.spatial.flows import DisplacementFlow, Flow, GeodesicFlow, StationaryFlow
from monai_deformaug.spatial.grid import Grid, per_component
from monai_deformaug.spatial.kernels import MultiGaussianKernel
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.separable import resize

# The weight of each model's regulariser, calibrated on validation pairs.
REGULARISATION = {"lddmm": 0.013, "displacement": 0.3, "svf": 0.2}
_WINDOW_SIGMAS = (2.0, 6.0)


def default_kernel(grid: Grid) -> MultiGaussianKernel:
    """Equally weighted Gaussians that double in width, from three voxels or a fortieth of the box to a fifth of it."""
    narrowest = max(3 * min(grid.spacing_mm), max(grid.extent_mm) / 40)
    widths = [narrowest * 2**level for level in range(8) if level < 2 or narrowest * 2**level < max(grid.extent_mm) / 5]
    return MultiGaussianKernel(widths, [1.0] * len(widths))


@dataclass
class Objective:
    """Compares aligned images ``(B, C + 1, *grid.shape)`` under fields on a lattice of half their size."""

    model: str
    grid: Grid
    kernel: MultiGaussianKernel
    regularisation: float

    def __post_init__(self) -> None:
        lattice = self.grid.resized([(size + 1) // 2 for size in self.grid.shape])
        self.flow: Flow
        if self.model == "lddmm":
            self.flow = GeodesicFlow(lattice, self.kernel)
        else:
            self.flow = StationaryFlow(lattice) if self.model == "svf" else DisplacementFlow(lattice)

    def field_unit(self, like: Tensor) -> Tensor:
        """For each component, a field that moves points by about one node; none along a flat axis."""
        size = min(self.flow.spacing_mm) * (2 if self.model == "lddmm" else 1)
        return per_component([size * (length > 1) for length in self.grid.shape], like, self.grid.ndim)

    def warp(self, images: Tensor, displacement_mm: Tensor) -> Tensor:
        voxels = displacement_mm / per_component(self.grid.spacing_mm, displacement_mm, self.grid.ndim)
        return sample_linear(images, resize(voxels, self.grid.shape) + self.grid.indices(images))

    def similarity(self, moving: Tensor, fixed: Tensor, displacement_mm: Tensor) -> Tensor:
        if self.model != "displacement":
            return self.local_similarity(moving, fixed, displacement_mm)
        return correlation(self.warp(moving[:, :-1], displacement_mm), fixed[:, :-1], fixed[:, -1:] * moving[:, -1:])

    def local_similarity(self, moving: Tensor, fixed: Tensor, displacement_mm: Tensor) -> Tensor:
        warped, mask = self.warp(moving[:, :-1], displacement_mm), fixed[:, -1:] * moving[:, -1:]
        return local_correlation(warped, fixed[:, :-1], mask, _WINDOW_SIGMAS)

    def loss(
        self, moving: Tensor, fixed: Tensor, fields: Tensor, linearised: bool = False, max_step_count: int | None = None
    ) -> Tensor:
        displacement = self.flow.linearise(fields) if linearised else self.flow.integrate(fields, None, max_step_count)
        mismatch = 1 - self.similarity(moving, fixed, displacement).mean()
        return torch.add(mismatch, self.flow.roughness(fields), alpha=self.regularisation)

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "grid": self.grid.state(),
            "kernel": {"sigmas_mm": list(self.kernel.sigmas_mm), "weights": list(self.kernel.weights)},
            "regularisation": self.regularisation,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Objective:
        kernel = MultiGaussianKernel(state["kernel"]["sigmas_mm"], state["kernel"]["weights"])
        return cls(state["model"], Grid.from_state(state["grid"]), kernel, state["regularisation"])
