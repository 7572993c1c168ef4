"""The low frequencies of a padded box, held as samples on the coarsest periodic grid that resolves them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from monai_deformaug.spatial.kernels import MultiGaussianKernel
from monai_deformaug.spatial.precision import cached_constant
from monai_deformaug.spatial.separable import along_axes, along_axis


@dataclass(frozen=True)
class Band:
    """Fields of ``shape`` and ``spacing_mm``, followed by ``padding`` empty voxels, cut to ``modes`` an axis."""

    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    padding: tuple[int, ...]
    modes: tuple[int, ...]

    @classmethod
    def for_kernel(
        cls, shape: tuple[int, ...], spacing_mm: tuple[float, ...], kernel: MultiGaussianKernel, cutoff: float = 0.05
    ) -> Band:
        """Keep frequencies until the narrowest Gaussian falls to ``cutoff``, and pad by twice the widest."""
        highest = math.sqrt(-math.log(cutoff) / 2) / (math.pi * min(kernel.sigmas_mm))
        padding = [math.ceil(2 * max(kernel.sigmas_mm) / step) * (size > 1) for size, step in zip(shape, spacing_mm)]
        periods = [size + extra for size, extra in zip(shape, padding)]
        # An odd count has no Nyquist mode, whose derivative is undefined.
        modes = [2 * min(round(highest * n * step), (n - 1) // 2) + 1 for n, step in zip(periods, spacing_mm)]
        return cls(shape, spacing_mm, tuple(padding), tuple(modes))

    @property
    def step_mm(self) -> tuple[float, ...]:
        axes = zip(self.shape, self.padding, self.spacing_mm, self.modes)
        return tuple((size + extra) * step / modes for size, extra, step, modes in axes)

    def get_lattice_geometry(self, shape: tuple[int, ...]) -> tuple[list[int], list[float]]:
        """For a corner-to-corner lattice, return the node count of half the padding and the spacing along each axis."""
        ratios = _get_spacing_ratios(self.shape, shape)
        margins = [math.ceil(extra // 2 / ratio) for extra, ratio in zip(self.padding, ratios)]
        return margins, [step * ratio for step, ratio in zip(self.spacing_mm, ratios)]

    def restrict(self, field: Tensor) -> Tensor:
        """Pad with zeros, drop the high frequencies and sample on the band's grid."""
        return along_axes(field, _operators(self, field.dtype, field.device).restrict)

    def prolong(self, samples: Tensor, shape: tuple[int, ...] | None = None, with_margins: bool = False) -> Tensor:
        """Evaluate the Fourier series on a corner-to-corner lattice, by default the original voxels.

        ``with_margins`` extends the lattice on each side by the margins of `get_lattice_geometry`.
        """
        matrices = _build_prolongation(self, shape or self.shape, with_margins, samples.dtype, samples.device)
        return along_axes(samples, matrices)

    def differentiate(self, samples: Tensor, axis: int) -> Tensor:
        """Compute the exact derivative per mm of samples in the band layout."""
        matrix = _operators(self, samples.dtype, samples.device).derivative[axis]
        return along_axis(samples, matrix, self._get_layout_axis(axis))

    def whiten(self, field: Tensor, kernel: MultiGaussianKernel) -> Tensor:
        """Few numbers whose plain inner products are the fields' ``<m, Km>``, summed over the original voxels."""
        voxels_per_sample = math.prod(a / b for a, b in zip(self.step_mm, self.spacing_mm))
        spectrum = _spectrum(self, kernel, field.dtype, field.device) * voxels_per_sample
        return along_axes(field, _operators(self, field.dtype, field.device).analyse) * spectrum.sqrt()

    def smooth(self, samples: Tensor, kernel: MultiGaussianKernel) -> Tensor:
        """Convolve samples in the band layout with the kernel.

        Its spectrum is even along each axis, so the real Hartley basis diagonalises it.
        """
        spectrum = _spectrum(self, kernel, samples.dtype, samples.device).unsqueeze(-2)
        return self._transform_hartley(self._transform_hartley(samples) * spectrum)

    def _transform_hartley(self, samples: Tensor) -> Tensor:
        for axis, matrix in enumerate(_operators(self, samples.dtype, samples.device).hartley):
            samples = along_axis(samples, matrix, self._get_layout_axis(axis))
        return samples

    def _get_layout_axis(self, axis: int) -> int:
        return -1 if axis == len(self.shape) - 1 else axis - len(self.shape) - 1


def convert_to_band_layout(samples: Tensor) -> Tensor:
    """Reorder ``(B, ndim, *modes)`` to ``(ndim, *modes[:-1], B, modes[-1])``, where each axis takes large GEMMs."""
    return samples.movedim(0, -2).contiguous()


def convert_from_band_layout(samples: Tensor) -> Tensor:
    return samples.movedim(-2, 0).contiguous()


@dataclass
class _Operators:
    restrict: list[Tensor]
    derivative: list[Tensor]
    hartley: list[Tensor]
    analyse: list[Tensor]


@cached_constant
def _operators(band: Band, dtype: torch.dtype, device: torch.device) -> _Operators:
    operators = _Operators([], [], [], [])
    for size, extra, step, modes in zip(band.shape, band.padding, band.spacing_mm, band.modes):
        period, (waves, phases) = size + extra, _get_waves_and_phases(modes)
        restrict = _compute_dirichlet_kernel(modes, torch.arange(size, dtype=torch.float64) / period) / period
        slope = (phases.cos() * waves) @ phases.sin().T / (modes * period * step)
        hartley = (phases.cos() + phases.sin()) / math.sqrt(modes)
        operators.restrict.append(restrict.to(device, dtype))
        operators.derivative.append((slope - slope.T).to(device, dtype))
        operators.hartley.append(hartley.to(device, dtype))
        operators.analyse.append((hartley @ restrict).to(device, dtype))
    return operators


@cached_constant
def _build_prolongation(
    band: Band, shape: tuple[int, ...], with_margins: bool, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    margins, matrices = band.get_lattice_geometry(shape)[0] if with_margins else [0] * len(shape), []
    for axis, (margin, ratio) in enumerate(zip(margins, _get_spacing_ratios(band.shape, shape))):
        positions = torch.arange(-margin, shape[axis] + margin, dtype=torch.float64) * ratio
        kernel = _compute_dirichlet_kernel(band.modes[axis], positions / (band.shape[axis] + band.padding[axis]))
        matrices.append((kernel.T / band.modes[axis]).contiguous().to(device, dtype))
    return matrices


def _get_spacing_ratios(old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> list[float]:
    return [(old - 1) / (new - 1) if min(old, new) > 1 else 1.0 for old, new in zip(old_shape, new_shape)]


def _get_waves_and_phases(mode_count: int) -> tuple[Tensor, Tensor]:
    """Return the angular frequencies per period, and the phase of each (column) at each sample (row)."""
    waves = 2 * math.pi * torch.fft.fftfreq(mode_count, 1 / mode_count, dtype=torch.float64)
    return waves, torch.arange(mode_count, dtype=torch.float64)[:, None] / mode_count * waves


def _compute_dirichlet_kernel(mode_count: int, positions: Tensor) -> Tensor:
    """Between each sample (row) and each of ``positions`` (column), which are fractions of the period."""
    waves, phases = _get_waves_and_phases(mode_count)
    return phases.cos() @ (waves[:, None] * positions).cos() + phases.sin() @ (waves[:, None] * positions).sin()


@cached_constant
def _spectrum(band: Band, kernel: MultiGaussianKernel, dtype: torch.dtype, device: torch.device) -> Tensor:
    return kernel.spectrum(band.modes, band.step_mm).to(device, dtype)
