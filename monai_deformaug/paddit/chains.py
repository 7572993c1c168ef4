"""Samples each subject's posterior under the final template, keeps some draws and judges the chains."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.paddit.diagnostics import effective_sample_size, split_r_hat
from monai_deformaug.paddit.em import TemplateEM
from monai_deformaug.paddit.tuning import num_leapfrog_steps, tuned_step_size
from monai_deformaug.utils.serialization import save_as

BANK_SIZE = 16
_MOST_WATCHED = 4000
# Tuning goes on from the EM's, with a gain as small as after this many transitions.
_TUNING_HEAD_START = 30


class ChainRun:
    """A step is one subject's chain: a warm-up a fifth as long as ``num_draws``, and the draws. They run in batches."""

    def __init__(self, em: TemplateEM, num_draws: int) -> None:
        self.em, self.num_draws = em, num_draws
        self.results: list[dict[str, Tensor]] = []

    @property
    def steps_done(self) -> int:
        return sum(len(result["draws"]) for result in self.results)

    def collected(self, name: str) -> Tensor:
        return torch.cat([result[name] for result in self.results])

    def step(self, total_steps: int) -> float:
        group = self.em.group
        batches = self.em.batches(self.steps_done)[: group.size]
        self.results += group.map(partial(self._run, group.own(self.em.generator)), batches)
        return float(self.results[-1]["acceptance"].mean())

    def _run(self, generator: torch.Generator, batch: slice) -> dict[str, Tensor]:
        em = self.em
        hamiltonian = em.posterior.hamiltonian(em.subjects(batch))
        state, sizes = hamiltonian.at(em.weights[batch]), em.step_sizes[batch]
        for number in range(self.num_draws // 5):
            state, outcome = hamiltonian.transition(state, sizes, num_leapfrog_steps(sizes), generator)
            sizes = tuned_step_size(sizes, outcome.acceptance, _TUNING_HEAD_START + number)
        history, draws = [], []
        kept = torch.linspace(self.num_draws - 1, 0, min(BANK_SIZE, self.num_draws)).long().tolist()
        for number in range(self.num_draws):
            state, outcome = hamiltonian.transition(state, sizes, num_leapfrog_steps(sizes), generator)
            every = em.posterior.basis.coefficients(state.position).flatten(1)
            watched = every[:, :: math.ceil(every.shape[1] / _MOST_WATCHED)].clone()
            history.append((watched, state.energy, outcome.acceptance, outcome.diverged))
            draws += [state.position] * (number in kept)
        coefficients, energies, acceptance, diverged = (torch.stack(column) for column in zip(*history))
        results = {
            "draws": torch.stack(draws, dim=1),
            "step_size": sizes,
            "acceptance": acceptance.mean(0),
            "divergences": diverged.sum(0),
            "energy_r_hat": split_r_hat(energies),
            "energy_ess": effective_sample_size(energies),
            "coefficient_r_hat": split_r_hat(coefficients).float(),
            "coefficient_ess": effective_sample_size(coefficients).float(),
        }
        return {name: values.cpu() for name, values in results.items()}

    def state(self) -> dict[str, Any]:
        return {"results": self.results, "generator": self.em.generator.get_state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.results = state["results"]
        self.em.generator.set_state(state["generator"])


@dataclass(frozen=True)
class ChainReport:
    """How well the chains mixed, one for each subject. R-hat compares a chain's two halves."""

    num_draws: int = save_as("num_draws")
    acceptance: float = save_as("acceptance")
    divergences: int = save_as("divergences")
    energy_r_hat_median: float = save_as("energy_r_hat_median")
    energy_r_hat_max: float = save_as("energy_r_hat_max")
    energy_ess_median: float = save_as("energy_ess_median")
    coefficient_r_hat_median: float = save_as("coefficient_r_hat_median")
    coefficient_r_hat_max: float = save_as("coefficient_r_hat_max")
    coefficient_ess_median: float = save_as("coefficient_ess_median")
    coefficient_ess_min: float = save_as("coefficient_ess_min")
    spread_over_mean: float = save_as("spread_over_mean")

    @classmethod
    def of(cls, run: ChainRun) -> ChainReport:
        energy, r_hat, ess = map(run.collected, ("energy_r_hat", "coefficient_r_hat", "coefficient_ess"))
        velocities = (
            run.em.posterior.basis.velocity(draws.to(run.em.weights)).cpu() for draws in run.collected("draws")
        )
        spreads = torch.stack([v.var(0).sum().sqrt() / v.mean(0).norm() for v in velocities])
        figures = (energy.median(), energy.max(), run.collected("energy_ess").median(), r_hat.median(), r_hat.max())
        return cls(
            run.num_draws,
            float(run.collected("acceptance").mean()),
            int(run.collected("divergences").sum()),
            *map(float, (*figures, ess.median(), ess.min(), spreads.median())),
        )

    def __str__(self) -> str:
        return (
            f"HMC accepted {self.acceptance:.0%} of {self.num_draws} proposals a subject, with {self.divergences} "
            f"divergences. R-hat of the energy: median {self.energy_r_hat_median:.2f}, worst "
            f"{self.energy_r_hat_max:.2f}. Coefficients: R-hat median {self.coefficient_r_hat_median:.2f}, worst "
            f"{self.coefficient_r_hat_max:.2f}; effective sample size median {self.coefficient_ess_median:.0f}, "
            f"worst {self.coefficient_ess_min:.0f}."
        )
