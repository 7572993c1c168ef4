"""Time stepping, apart from any equation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor


def iterate_midpoints(
    compute_rate: Callable[[Tensor], Tensor], state: Tensor, step_sizes: Sequence[Tensor]
) -> Iterator[Tensor]:
    """Yield the solution of ``state' = compute_rate(state)`` at the midpoint of each time step.

    This is the second-order leapfrog method, with two evaluations a step. It is stable for oscillations of up to 2
    radians a step. ``step_sizes`` broadcast against ``state``, and must be equal except for trailing zeros.
    """
    quarter = torch.addcmul(state, compute_rate(state), step_sizes[0], value=0.25)
    midpoint = torch.addcmul(state, compute_rate(quarter), step_sizes[0], value=0.5)
    yield midpoint
    for step_size in step_sizes[1:]:
        state = torch.addcmul(state, compute_rate(midpoint), step_size)
        midpoint = torch.addcmul(midpoint, compute_rate(state), step_size)
        yield midpoint
