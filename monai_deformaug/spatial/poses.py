"""Matrices that turn and stretch, in coordinates where they can be averaged and scaled."""

from __future__ import annotations

import torch
from torch import Tensor


def to_logarithms(matrices: Tensor) -> Tensor:
    """For ``R @ S``, a rotation after a symmetric stretch: ``log R + log S``, its skew and its symmetric part."""
    left, stretches, right = torch.linalg.svd(matrices)
    turns, planes = torch.linalg.eig(left @ right)
    rotation = ((planes * turns.log()[..., None, :]) @ torch.linalg.inv(planes)).real
    return rotation + (right.mT * stretches.log()[..., None, :]) @ right


def from_logarithm(logarithm: Tensor) -> Tensor:
    rotation, stretch = torch.linalg.matrix_exp(torch.stack([logarithm - logarithm.mT, logarithm + logarithm.mT]) / 2)
    return rotation @ stretch


def robust_deviations(values: Tensor) -> Tensor:
    """From the median over the first axis, cut at three robust standard deviations."""
    deviations = values - values.median(0).values
    limit = 3 * 1.48 * deviations.abs().median(0).values
    return deviations.clamp(-limit, limit)


def turn_of(linear: Tensor) -> float:
    """The angle of the rotation in a linear map, in radians."""
    logarithm = to_logarithms(linear)
    return float((logarithm - logarithm.T).norm()) / 8**0.5
