"""Chooses HMC's step size and path length. Only for warm-up: a chain that keeps adapting samples the wrong density."""

from __future__ import annotations

import math

from torch import Tensor

TARGET_ACCEPTANCE = 0.7
_MAX_LEAPFROG_STEPS = 16


def first_step_size(dimensions: int) -> float:
    """About right for a Gaussian whose precision is the mass."""
    return dimensions**-0.25


def tuned_step_size(step_size: Tensor, acceptance: Tensor, transitions_done: int) -> Tensor:
    """A Robbins-Monro step in the logarithm, towards the target acceptance. The result is on ``step_size``'s device."""
    return step_size * ((acceptance.to(step_size) - TARGET_ACCEPTANCE) * (transitions_done + 3) ** -0.6).exp()


def num_leapfrog_steps(step_size: Tensor) -> int:
    """A quarter of a period, after which a Gaussian has forgotten where it began, within a bounded cost."""
    return min(math.ceil(math.pi / 2 / float(step_size.mean())), _MAX_LEAPFROG_STEPS)
