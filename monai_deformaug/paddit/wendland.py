"""Velocity fields spanned by Wendland kernels on a grid of control points."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from monai_deformaug.spatial.grid import Grid, apply_affine, per_component
from monai_deformaug.spatial.precision import in_float64, multiply_matrices, without_autocast

# Narrower kernels print the control grid into the field.
RADIUS_IN_SPACINGS = 3.5
MAX_COEFFICIENTS = 1_000_000
_NODES_PER_SPACING = 1.5


def wendland(distance: Tensor) -> Tensor:
    """The C² function that is 1 at distance 0 and vanishes from 1 on; positive definite up to 3D."""
    return (1 - distance).clamp(min=0) ** 4 * (4 * distance + 1)


def default_spacing_mm(atlas: Grid) -> float:
    """About 600 cells in the atlas, but none under four voxels across."""
    lengths = [length for length, size in zip(atlas.extent_mm, atlas.shape) if size > 1]
    return max((math.prod(lengths) / 600) ** (1 / len(lengths)), 4 * min(atlas.spacing_mm))


def control_grid(lattice: Grid, spacing_mm: float) -> Grid:
    """The fewest points at this spacing that cover a centred lattice."""
    lengths = [(size - 1) * step for size, step in zip(lattice.shape, lattice.spacing_mm)]
    grid = Grid.centred([math.ceil(length / spacing_mm - 1e-6) + 1 for length in lengths], [spacing_mm] * lattice.ndim)
    if grid.ndim * grid.numel > MAX_COEFFICIENTS:
        raise ValueError(
            f"control_spacing_mm is {spacing_mm:g}, which gives {grid.ndim * grid.numel:,} coefficients a subject, "
            f"but the limit is {MAX_COEFFICIENTS:,}. Raise it, or leave it out."
        )
    return grid


def coarse_lattice(lattice: Grid, spacing_mm: float) -> Grid:
    """The fewest nodes that still resolve the fields."""
    return lattice.coarsened([spacing_mm / (_NODES_PER_SPACING * step) for step in lattice.spacing_mm])


class WendlandBasis:
    """Fields ``v(x) = sum_j K(x, x_j) a_j`` on a lattice, in mm.

    They are held as weights ``w = Lᵀ a``, where ``K = L Lᵀ``, so that the RKHS norm ``aᵀ K a`` is just ``|w|²``.
    Weights are ``(B, ndim * control points)``.
    """

    @torch.inference_mode(False)
    @without_autocast()
    def __init__(self, lattice: Grid, spacing_mm: float, device: torch.device | None = None) -> None:
        self.lattice, self.spacing_mm, self.controls = lattice, spacing_mm, control_grid(lattice, spacing_mm)
        self.size = lattice.ndim * self.controls.numel
        identity = torch.eye(self.controls.numel, dtype=torch.float64)
        factor = torch.linalg.cholesky(self.kernel(self.controls))
        inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
        functions = (inverse_factor @ self.kernel(lattice)).float()
        self._functions, float64_device = functions.to(device), in_float64(functions[:0].to(device)).device
        gram = multiply_matrices(functions, functions.T).double()
        # A little of the prior keeps what the lattice cannot see from growing.
        gram.diagonal().add_(1e-3 * lattice.numel / self.controls.numel)
        self._inverse_gram = torch.cholesky_inverse(torch.linalg.cholesky(gram)).to(float64_device)
        self._to_coefficients = inverse_factor.to(float64_device)
        # Nothing can move along an axis of one voxel.
        self._movable = per_component([size > 1 for size in lattice.shape], self._functions, 1)

    @cached_property
    def coarse(self) -> WendlandBasis:
        return WendlandBasis(coarse_lattice(self.lattice, self.spacing_mm), self.spacing_mm, self._functions.device)

    def kernel(self, grid: Grid) -> Tensor:
        """``K`` between each control point and each voxel of ``grid``."""
        first, second = (apply_affine(g.affine, g.indices(g.affine)).flatten(1).T for g in (self.controls, grid))
        return wendland(torch.cdist(first, second) / (RADIUS_IN_SPACINGS * self.spacing_mm))

    @without_autocast()
    def velocity(self, weights: Tensor) -> Tensor:
        rows = weights.reshape(-1, self.controls.numel)  # one matrix product, where a batched one is ten times slower
        values = multiply_matrices(rows, self._functions.to(weights)).view(len(weights), self.lattice.ndim, -1)
        return (values * self._movable.to(weights)).unflatten(-1, self.lattice.shape)

    def coefficients(self, weights: Tensor) -> Tensor:
        """The vectors ``a``, ``(..., ndim, control points)``."""
        return in_float64(weights).unflatten(-1, (self.lattice.ndim, -1)) @ self._to_coefficients

    def project(self, fields: Tensor) -> Tensor:
        """The weights that best reproduce fields ``(B, ndim, *lattice)``."""
        products = in_float64(multiply_matrices(fields.flatten(2), self._functions.to(fields).T))
        return (products @ self._inverse_gram).flatten(1).to(fields.dtype).to(fields.device)

    def quadratic_form(self, tensors: Tensor) -> Tensor:
        """The matrix, on weights, of ``sum_x v(x)ᵀ S(x) v(x)`` for symmetric ``S`` ``(ndim, ndim, *lattice)``."""
        ndim, functions = self.lattice.ndim, self._functions.to(tensors)
        blocks = {
            (i, j): multiply_matrices(functions * tensors[i, j].flatten(), functions.T)
            for i in range(ndim)
            for j in range(i + 1)
        }
        return torch.cat([torch.cat([blocks[max(i, j), min(i, j)] for j in range(ndim)], 1) for i in range(ndim)])
