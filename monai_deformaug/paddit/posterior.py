"""PADDIT's model: each subject is the template, deformed by a stationary velocity, plus Gaussian noise."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.paddit.hmc import Hamiltonian
from monai_deformaug.paddit.local_mass import LocalMass
from monai_deformaug.paddit.mass import DenseMass, Mass
from monai_deformaug.paddit.spectral_wendland import SpectralWendlandBasis
from monai_deformaug.paddit.wendland import WendlandBasis, control_grid
from monai_deformaug.registration.brightness import intensity_moments
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.grid import Grid, per_component, voxel_indices
from monai_deformaug.spatial.jacobian import central_differences
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.precision import in_float64, without_autocast
from monai_deformaug.spatial.separable import along_axes, resize_adjoint, resize_matrices
from monai_deformaug.utils.cuda_graphs import CudaGraphCache
from monai_deformaug.utils.devices import copy_to_device

# The likelihood scores every second voxel along each axis: neighbours were interpolated from the same noise.
STRIDE = 2
_NUM_SQUARINGS = 2
# Up to here the dense basis and its exact mass matrix fit in about 3 GB.
DENSE_COEFFICIENTS = 12_000

Basis = WendlandBasis | SpectralWendlandBasis


def basis_for(lattice: Grid, spacing_mm: float, device: torch.device | None = None) -> Basis:
    is_small = lattice.ndim * control_grid(lattice, spacing_mm).numel <= DENSE_COEFFICIENTS
    return (WendlandBasis if is_small else SpectralWendlandBasis)(lattice, spacing_mm, device)


@dataclass(frozen=True)
class Posterior:
    """The density of a subject's velocity ``v``, given that ``subject ∘ Exp(v)`` is about the template.

    Attributes:
        template: ``(C + 1, *shape)``; the last channel is the share of subjects that cover each voxel.
        sigma: the noise's standard deviation in each channel.
        velocity_scale_mm: the prior's standard deviation of each component at a control point, ``1 / sqrt(λ)``.
        evidence: the likelihood's weight; see `evidence_of`.
    """

    grid: Grid
    basis: Basis
    template: Tensor
    sigma: Tensor
    velocity_scale_mm: float
    evidence: float = 1.0

    def residuals(self, subjects: Tensor, weights: Tensor, stride: int = 1) -> Tensor:
        """``I - T ∘ Exp(-v)`` on every ``stride``-th voxel of each subject, and zero outside its field of view."""
        grid, lattice = self.grid, self.basis.coarse.lattice
        scored = subjects[(slice(None), slice(None), *[slice(None, None, stride)] * grid.ndim)]
        node_mm, voxel_mm = (per_component(g.spacing_mm, weights, grid.ndim) for g in (lattice, grid))
        moves = exponential(self.basis.coarse.velocity(weights) / -node_mm, _NUM_SQUARINGS) * (node_mm / voxel_mm)
        matrices = [matrix[::stride] for matrix in resize_matrices(lattice.shape, grid.shape, moves)]
        points = along_axes(moves, matrices) + stride * voxel_indices([len(matrix) for matrix in matrices], moves)
        expected = sample_linear(self.template[:-1].expand(len(weights), *self.template[:-1].shape), points)
        return (scored[:, :-1] - expected) * scored[:, -1:]

    def energy(self, subjects: Tensor, weights: Tensor) -> Tensor:
        prior = in_float64(weights).square().sum(1) / (2 * self.velocity_scale_mm**2)
        return prior + self.evidence * noise_energy(self.residuals(subjects, weights, STRIDE), self.sigma)

    def to(self, device: torch.device) -> Posterior:
        basis = (
            self.basis
            if device == self.template.device
            else basis_for(self.basis.lattice, self.basis.spacing_mm, device)
        )
        return replace(self, basis=basis, template=self.template.to(device), sigma=self.sigma.to(device))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "mass"}

    def state(self) -> dict[str, Any]:
        return {
            "template": self.template.cpu(),
            "sigma": self.sigma.cpu(),
            "velocity_scale_mm": self.velocity_scale_mm,
            "evidence": self.evidence,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], grid: Grid, basis: Basis) -> Posterior:
        return cls(grid, basis, state["template"], state["sigma"], state["velocity_scale_mm"], state["evidence"])

    def hamiltonian(self, subjects: Tensor) -> Hamiltonian:
        return Hamiltonian(self.energy, self.mass, (subjects,), self._graphs)

    @cached_property
    def _graphs(self) -> CudaGraphCache:
        return CudaGraphCache()

    @cached_property
    def mass(self) -> Mass:
        return self.mass_at(1.0)

    @without_autocast()
    def mass_at(self, temperature: float) -> Mass:
        """The energy's Gauss-Newton curvature at the template, with the likelihood divided by ``temperature``.

        The kernels are far wider than subjects' displacements, so this one matrix suits them all.
        """
        grid, basis, prior = self.grid, self.basis.coarse, self.velocity_scale_mm**-2
        slopes = torch.stack(central_differences(self.template[:-1], grid.ndim))
        slopes = slopes / per_component(grid.spacing_mm, slopes, grid.ndim + 1)
        slopes = slopes / per_component(self.sigma, slopes, grid.ndim)
        tensors = resize_adjoint((slopes[:, None] * slopes[None]).sum(2) * self.template[-1], basis.lattice.shape)
        tensors *= self.evidence / (temperature * math.prod(min(size, STRIDE) for size in grid.shape))
        if isinstance(basis, SpectralWendlandBasis):
            return LocalMass(basis, tensors.diagonal().movedim(-1, 0), prior)
        matrix = basis.quadratic_form(tensors)
        # The second term outweighs rounding, which could make a very sharp posterior indefinite.
        matrix.diagonal().add_(prior + 1e-6 * matrix.diagonal().max())
        return DenseMass(matrix)


def noise_energy(residuals: Tensor, sigma: Tensor) -> Tensor:
    """Summed in float64: a Metropolis test needs differences of about 1 between totals of millions."""
    return (in_float64(residuals.square()).flatten(2).sum(2) / (2 * in_float64(sigma) ** 2)).sum(1)


def observed(aligned: Tensor, moments: Tensor) -> Tensor:
    """Aligned images with a mask of zeros and ones, and with the pool's intensity ``moments`` ``(2, C)``.

    The model has no gain or offset of its own, and would explain them by deformation.
    """
    spatial = (..., *[None] * (aligned.ndim - 2))
    mean, spread = intensity_moments(aligned)[spatial]
    target_mean, target_spread = copy_to_device(moments, aligned.device, aligned.dtype)[spatial]
    values = (aligned[:, :-1] - mean) * (target_spread / spread) + target_mean
    return torch.cat([values, (aligned[:, -1:] > 0.75).to(values)], dim=1)


def evidence_of(neighbour_correlations: Tensor) -> float:
    """How much each scored voxel counts, at most 1, from the residual's correlation at one voxel along each axis.

    Residuals that are white noise under a Gaussian blur hold one independent value in every ``√(2π)`` standard
    deviations of that blur. Counting more would let the images overrule any prior, and the velocities fold.
    """
    blur_voxels = (-4 * neighbour_correlations.clamp(1e-6, 0.999).log()).rsqrt()
    return float((STRIDE / (math.sqrt(2 * math.pi) * blur_voxels)).clamp(max=1).prod())
