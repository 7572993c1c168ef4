"""A mass matrix for large control grids, which follows how stiff the posterior is at each place and frequency."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from monai_deformaug.paddit.mass import Mass
from monai_deformaug.paddit.spectral_wendland import SpectralWendlandBasis
from monai_deformaug.spatial.separable import along_axes

_LEVEL_RATIO, _MOST_LEVELS = 6, 7
_BLUR_SPACINGS = 0.8


class LocalMass(Mass):
    """Were the likelihood equally stiff everywhere, the curvature would be diagonal in the weights.

    So this takes that diagonal for a few levels of stiffness, and blends between them from place to place. It is only
    near the true curvature, which costs some mixing and no correctness. ``stiffness`` is ``(ndim, *basis.lattice)``.
    """

    def __init__(self, basis: SpectralWendlandBasis, stiffness: Tensor, prior_precision: float) -> None:
        self._basis, self.size, self.like = basis, basis.size, stiffness.new_empty(0)
        gathering = [_gathering(*along).to(stiffness) for along in zip(basis.positions, basis.periods)]
        least = prior_precision / float(basis.spectrum.max())
        logs = (along_axes(stiffness, gathering) / least).log1p()
        top = max(float(logs.max()), 1e-3)
        count = min(math.ceil(top / math.log(_LEVEL_RATIO)) + 1, _MOST_LEVELS)
        levels = torch.linspace(0, top, count).to(logs).view(-1, *[1] * logs.ndim)
        self._shares = (1 - (logs - levels).abs() * (count - 1) / top).clamp(min=0)
        self._gains = (prior_precision + least * levels.expm1() * basis.spectrum).rsqrt()

    def colour(self, white: Tensor) -> Tensor:
        by_level = along_axes(self._basis.on_grid(white)[:, None] * self._gains, self._basis.hartley)
        return along_axes((by_level * self._shares).sum(1), self._basis.hartley).flatten(1)

    def whiten(self, gradient: Tensor) -> Tensor:
        by_level = along_axes(self._basis.on_grid(gradient), self._basis.hartley)[:, None] * self._shares
        return (along_axes(by_level, self._basis.hartley) * self._gains).sum(1).flatten(1)


def _gathering(positions: Tensor, period: int) -> Tensor:
    """Spreads each node's value over the control points near it."""
    distances = (torch.arange(period)[:, None] - positions + period / 2) % period - period / 2
    weights = torch.exp(-((distances / _BLUR_SPACINGS) ** 2) / 2) * (distances.abs() < 4)
    return weights / weights.sum(0)
