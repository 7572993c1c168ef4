"""The Wendland fields of a large control grid, in memory and time that grow only as the grid does."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from monai_deformaug.paddit.wendland import RADIUS_IN_SPACINGS, coarse_lattice, control_grid, wendland
from monai_deformaug.spatial.grid import Grid, per_component
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.spatial.separable import along_axes

_PROJECTION_STEPS = 12


class SpectralWendlandBasis:
    """As `WendlandBasis`, but on a control grid that is padded by the kernel's radius and then taken as periodic.

    There the kernel matrix is diagonal in the Hartley basis, so weights are that basis's coefficients over the root of
    the ``spectrum``. At the control points the fields have exactly the prior of the dense basis. Between them they are
    interpolated by the same waves, which the kernel's own interpolation is close to.
    """

    @torch.inference_mode(False)
    def __init__(self, lattice: Grid, spacing_mm: float, device: torch.device | None = None) -> None:
        self.lattice, self.spacing_mm, self.controls = lattice, spacing_mm, control_grid(lattice, spacing_mm)
        # Odd, since the highest wave of an even period has no values between its samples.
        self.periods = [size + math.ceil(RADIUS_IN_SPACINGS) | 1 if size > 1 else 1 for size in self.controls.shape]
        self.size = lattice.ndim * math.prod(self.periods)
        steps = Grid(self.periods).indices(lattice.affine)
        wrapped = torch.minimum(steps, per_component(self.periods, steps, lattice.ndim) - steps)
        self.spectrum = torch.fft.fftn(wendland(wrapped.norm(dim=0) / RADIUS_IN_SPACINGS)).real.float().to(device)
        self.hartley = [_waves(torch.arange(period), period).to(device) for period in self.periods]
        self.positions = [
            (torch.arange(size) - (size - 1) / 2) * step / spacing_mm + (controls - 1) / 2
            for size, step, controls in zip(lattice.shape, lattice.spacing_mm, self.controls.shape)
        ]
        self._to_lattice = [_waves(*along).to(device) for along in zip(self.positions, self.periods)]

    @cached_property
    def coarse(self) -> SpectralWendlandBasis:
        return type(self)(coarse_lattice(self.lattice, self.spacing_mm), self.spacing_mm, self.spectrum.device)

    def on_grid(self, weights: Tensor) -> Tensor:
        return weights.unflatten(-1, (self.lattice.ndim, *self.periods))

    @without_autocast()
    def velocity(self, weights: Tensor) -> Tensor:
        values = along_axes(self.on_grid(weights) * self.spectrum.sqrt(), self._to_lattice)
        return values * per_component([size > 1 for size in self.lattice.shape], values, self.lattice.ndim)

    def coefficients(self, weights: Tensor) -> Tensor:
        matrices = [matrix[:size] for matrix, size in zip(self.hartley, self.controls.shape)]
        return along_axes(self.on_grid(weights) * self.spectrum.rsqrt(), matrices).flatten(-len(matrices))

    def project(self, fields: Tensor) -> Tensor:
        """Least squares with a little of the prior, by preconditioned conjugate gradients."""
        density = self.lattice.numel / self.controls.numel

        def gathered(values: Tensor) -> Tensor:
            return (along_axes(values, [matrix.T for matrix in self._to_lattice]) * self.spectrum.sqrt()).flatten(1)

        scale = (density * (self.spectrum + 1e-2)).expand(self.lattice.ndim, *self.periods).flatten()
        residual = gathered(fields.to(self.spectrum))
        weights, direction = torch.zeros_like(residual), residual / scale
        size = (residual * direction).sum(1, keepdim=True)
        for _ in range(_PROJECTION_STEPS):
            pushed = gathered(self.velocity(direction)) + 1e-2 * density * direction
            step = size / (direction * pushed).sum(1, keepdim=True).clamp(min=1e-30)
            weights, residual, old = weights + step * direction, residual - step * pushed, size
            size = (residual.square() / scale).sum(1, keepdim=True)
            direction = residual / scale + size / old.clamp(min=1e-30) * direction
        return weights.to(fields)


def _waves(positions: Tensor, period: int) -> Tensor:
    """Each of the orthonormal Hartley waves, in a column, at these positions."""
    angles = 2 * math.pi * positions.double()[:, None] * torch.fft.fftfreq(period, dtype=torch.float64)
    return ((angles.cos() + angles.sin()) / math.sqrt(period)).float()
