"""The smoothing kernel that turns momentum into velocity."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class MultiGaussianKernel:
    """A weighted sum of unit-mass Gaussians, isotropic in mm. The weights are scaled to sum to one."""

    sigmas_mm: Sequence[float]
    weights: Sequence[float]

    def __post_init__(self) -> None:
        numbers = (*self.sigmas_mm, *self.weights)
        if not numbers or len(self.sigmas_mm) != len(self.weights) or not all(0 < n < math.inf for n in numbers):
            raise ValueError(
                f"A kernel needs one positive weight for each positive width, but got sigmas_mm={self.sigmas_mm} "
                f"and weights={self.weights}."
            )
        object.__setattr__(self, "sigmas_mm", tuple(float(sigma) for sigma in self.sigmas_mm))
        object.__setattr__(self, "weights", tuple(float(weight) for weight in self.weights))

    def spectrum(self, shape: Sequence[int], spacing_mm: Sequence[float]) -> Tensor:
        """The analytic Fourier transform, in FFT order. Unlike that of a truncated kernel it is never negative."""
        frequencies = [torch.fft.fftfreq(size, step, dtype=torch.float64) for size, step in zip(shape, spacing_mm)]
        squared = torch.stack(torch.meshgrid(frequencies, indexing="ij")).square().sum(0)
        terms = [w * torch.exp(-2 * math.pi**2 * sigma**2 * squared) for sigma, w in zip(self.sigmas_mm, self.weights)]
        return torch.stack(terms).sum(0) / sum(self.weights)
