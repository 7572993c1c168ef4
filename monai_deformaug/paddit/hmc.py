"""Hamiltonian Monte Carlo for a batch of independent chains. Positions are ``(chains, dimensions)``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from monai_deformaug.paddit.mass import Mass
from monai_deformaug.spatial.precision import in_float64, without_autocast
from monai_deformaug.utils.cuda_graphs import CudaGraphCache
from monai_deformaug.utils.devices import copy_to_device

_DIVERGENT_ERROR = 1000
_STEP_JITTER = 0.15


class State(NamedTuple):
    """``energy`` is the negative log density, in float64."""

    position: Tensor
    energy: Tensor
    gradient: Tensor


class Outcome(NamedTuple):
    """One value for each chain, on the device of the energy."""

    acceptance: Tensor
    energy_error: Tensor
    diverged: Tensor


@dataclass(frozen=True)
class Hamiltonian:
    """A differentiable energy and a mass. Impulses are whitened by the mass. Only `minimise` synchronises.

    Attributes:
        energy: called as ``energy(*observations, position)``; it returns one value for each chain.
        graphs: caches the evaluation of ``energy``, so only Hamiltonians with the same function may share it.
    """

    energy: Callable[..., Tensor]
    mass: Mass
    observations: tuple[Tensor, ...] = ()
    graphs: CudaGraphCache = field(default_factory=CudaGraphCache)

    @without_autocast()
    def at(self, position: Tensor) -> State:
        position = position.detach()
        return State(position, *self.graphs.run(None, self._compute_energy_and_gradient, position, *self.observations))

    @torch.enable_grad()
    def _compute_energy_and_gradient(self, position: Tensor, *observations: Tensor) -> tuple[Tensor, Tensor]:
        position = position.detach().requires_grad_()
        energy = self.energy(*observations, position)
        return in_float64(energy.detach()), torch.autograd.grad(energy.sum(), position)[0]

    @without_autocast()
    def leapfrog(self, state: State, impulse: Tensor, step_size: Tensor, num_steps: int) -> tuple[State, Tensor]:
        step = copy_to_device(step_size, impulse.device, impulse.dtype)[:, None]
        for number in range(num_steps):
            impulse = impulse - (step if number else step / 2) * self.mass.whiten(state.gradient)
            state = self.at(state.position + step * self.mass.colour(impulse))
        return state, impulse - step / 2 * self.mass.whiten(state.gradient)

    def transition(
        self, state: State, step_size: Tensor, num_steps: int, generator: torch.Generator
    ) -> tuple[State, Outcome]:
        """One proposal and Metropolis test for each chain. An energy that is not finite is a rejection.

        ``step_size`` and ``generator`` are on the host.
        """
        position = state.position
        impulse = copy_to_device(torch.randn(position.shape, generator=generator), position.device, position.dtype)
        jitter, threshold = torch.rand(2, len(impulse), generator=generator, dtype=torch.float64)
        # Varying the step keeps a trajectory from always ending where it began.
        proposal, final = self.leapfrog(state, impulse, step_size * (1 + _STEP_JITTER * (2 * jitter - 1)), num_steps)
        error = proposal.energy - state.energy + _kinetic(final) - _kinetic(impulse)
        error = torch.where(error.isfinite(), error, torch.inf)
        acceptance = torch.exp(-error).clamp(max=1)
        is_accepted = copy_to_device(threshold, acceptance.device) < acceptance
        accepted = [is_accepted.to(new.device).view(-1, *[1] * (new.ndim - 1)) for new in proposal]
        kept = map(torch.where, accepted, proposal, state)
        return State(*kept), Outcome(acceptance, error, error > _DIVERGENT_ERROR)

    def minimise(self, position: Tensor, num_evaluations: int) -> Tensor:
        """Move towards each chain's mode, by L-BFGS with the mass as its first guess of the curvature."""
        move = torch.zeros_like(position, requires_grad=True)
        optimiser = torch.optim.LBFGS([move], 1, num_evaluations, num_evaluations, line_search_fn="strong_wolfe")

        def total_energy() -> Tensor:
            state = self.at(position + self.mass.colour(move.detach()))
            move.grad = self.mass.whiten(state.gradient)
            return state.energy.sum()

        optimiser.step(total_energy)
        return position + self.mass.colour(move.detach())


def _kinetic(impulse: Tensor) -> Tensor:
    return in_float64(impulse).square().sum(1) / 2
