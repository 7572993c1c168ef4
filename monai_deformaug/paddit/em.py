"""Monte Carlo EM for PADDIT's template and noise level (Eqs. 7 to 9), a few subjects at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.paddit.posterior import Basis, Posterior, evidence_of, observed
from monai_deformaug.paddit.tuning import first_step_size, num_leapfrog_steps, tuned_step_size
from monai_deformaug.registration.atlas import Packed, unpacked
from monai_deformaug.registration.averaging import LEAST_VIEWS
from monai_deformaug.registration.brightness import intensity_moments
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.spatial.grid import Grid, per_component
from monai_deformaug.spatial.jacobian import central_differences, determinant
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.resampling import Interpolator
from monai_deformaug.spatial.separable import resize
from monai_deformaug.utils.batching import split_into_batches
from monai_deformaug.utils.process_group import ALONE, ProcessGroup

_PREDICTOR_ROUNDS = 3
_MODE_ROUNDS = 3
_MODE_EVALUATIONS = 12
_TRANSITIONS_PER_ITERATION = 4
# Aligned intensities are stored in steps of 1/255, so no noise is known to be smaller.
_LEAST_SIGMA = 1 / 255


class TemplateEM:
    """The state of the estimation: the posterior, and each subject's chain and step size.

    Its first steps move to the mode; ``steps_for`` counts them in.
    """

    def __init__(
        self,
        predictor: Predictor,
        basis: Basis,
        pool: Packed,
        mean: Tensor,
        seed: int,
        group: ProcessGroup = ALONE,
    ) -> None:
        self.predictor, self.pool, self.group, self.steps_done = predictor, pool, group, 0
        self.generator = torch.Generator().manual_seed(seed)
        self.weights = mean.new_zeros(len(pool), basis.size)
        self.step_sizes = torch.full((len(pool),), first_step_size(basis.size), dtype=torch.float64)
        self.posterior = Posterior(predictor.objective.grid, basis, mean, mean.new_ones(len(mean) - 1), 1.0)
        each = [intensity_moments(unpacked(pool, [index], mean.device)) for index in range(len(pool))]
        self.moments = torch.cat(each, dim=1).mean(1)

    @staticmethod
    def steps_for(iterations: int) -> int:
        return 1 + _MODE_ROUNDS + iterations

    def batches(self, first: int = 0) -> list[slice]:
        size = min(16 if self.weights.is_cpu else 32, math.ceil(len(self.pool) / self.group.size))
        return [slice(start, start + size) for start in range(first, len(self.pool), size)]

    def subjects(self, batch: slice) -> Tensor:
        return observed(unpacked(self.pool, range(len(self.pool))[batch], self.weights.device), self.moments)

    @torch.no_grad()
    def step(self, total_steps: int) -> float:
        """Take the next step, and return the mean sigma."""
        if self.steps_done == 0:
            self._start_from_predictor()
        elif self.steps_done <= _MODE_ROUNDS:
            self._update(self._modes)
            self._centre_and_maximise()
        else:
            self._update(partial(self._draws, self.steps_done - _MODE_ROUNDS - 1, self.group.own(self.generator)))
            self._maximise()
        self.steps_done += 1
        return float(self.posterior.sigma.mean())

    def state(self) -> dict[str, Any]:
        return {
            "posterior": self.posterior.state(),
            "weights": self.weights,
            "step_sizes": self.step_sizes,
            "generator": self.generator.get_state(),
            "steps_done": self.steps_done,
        }

    def restore(self, state: dict[str, Any]) -> None:
        device = self.weights.device
        tensors = {name: state["posterior"][name].to(device) for name in ("template", "sigma")}
        self.posterior = Posterior.from_state(state["posterior"] | tensors, self.posterior.grid, self.posterior.basis)
        self.weights = state["weights"].to(device)
        self.step_sizes, self.steps_done = state["step_sizes"], state["steps_done"]
        self.generator.set_state(state["generator"])

    def _update(self, work: Callable[[slice], tuple[Tensor, Tensor]]) -> None:
        """Give every batch the weights and step sizes that ``work`` finds for it."""
        found = self.group.map(lambda batch: [part.cpu() for part in work(batch)], self.batches())
        weights, self.step_sizes = (torch.cat(parts) for parts in zip(*found))
        self.weights = weights.to(self.weights)

    def _start_from_predictor(self) -> None:
        for _ in range(_PREDICTOR_ROUNDS):
            self._update(self._predicted)
            self._centre_and_maximise()
        basis = self.posterior.basis
        squares = sum(float(basis.velocity(self.weights[batch]).square().sum()) for batch in self.batches())
        scale = math.sqrt(squares / (len(self.pool) * basis.lattice.ndim * basis.lattice.numel))
        least = 0.1 * min(self.predictor.objective.grid.spacing_mm)
        self.posterior = replace(self.posterior, velocity_scale_mm=max(scale, least))

    def _predicted(self, batch: slice) -> tuple[Tensor, Tensor]:
        subjects = self.subjects(batch)
        fields = self.predictor(subjects, self.posterior.template.expand_as(subjects))
        return self.posterior.basis.project(fields), self.step_sizes[batch]

    def _modes(self, batch: slice) -> tuple[Tensor, Tensor]:
        hamiltonian = self.posterior.hamiltonian(self.subjects(batch))
        return hamiltonian.minimise(self.weights[batch], _MODE_EVALUATIONS), self.step_sizes[batch]

    def _draws(self, iteration: int, generator: torch.Generator, batch: slice) -> tuple[Tensor, Tensor]:
        """The E-step. A subject's draws differ by a fraction of a voxel, so the last is average enough."""
        hamiltonian, weights = self.posterior.hamiltonian(self.subjects(batch)), self.weights[batch]
        if iteration == 0:
            # In thousands of dimensions no draw lies near the mode, and every proposal from it is rejected.
            weights = weights + hamiltonian.mass.noise(len(weights), generator)
        state, sizes = hamiltonian.at(weights), self.step_sizes[batch]
        for draw in range(_TRANSITIONS_PER_ITERATION):
            state, outcome = hamiltonian.transition(state, sizes, num_leapfrog_steps(sizes), generator)
            sizes = tuned_step_size(sizes, outcome.acceptance, iteration * _TRANSITIONS_PER_ITERATION + draw)
        return state.position, sizes

    def _centre_and_maximise(self) -> None:
        """The template is the shape from which the subjects differ by nothing on average."""
        self.weights -= self.weights.mean(0)
        self._maximise()

    def _maximise(self) -> None:
        """The M-step. The noise is measured against the old template, so that one pass serves both."""
        old = self.posterior.template
        sums = reduce(lambda a, b: list(map(torch.add, a, b)), self.group.map(self._sums, self.batches()))
        total, squares, products, voxels = (part.to(old.device) for part in sums)
        total, views = total[:-1], total[-1:]
        # Where few subjects have a view the old template stays, since their mean would show them.
        values = torch.where(views >= LEAST_VIEWS, total[:-1] / total[-1:].clamp(min=1e-3), old[:-1])
        self.posterior = replace(
            self.posterior,
            template=torch.cat([values, (total[-1:] / len(self.pool)).clamp(max=1)]),
            sigma=(squares / voxels).sqrt().clamp(min=_LEAST_SIGMA),
            evidence=evidence_of(products / squares.sum().clamp(min=1e-20)),
        )

    def _sums(self, batch: slice) -> list[Tensor]:
        """Eq. 9's terms, the residuals' squares, their products with each axis's neighbours, and the voxels seen."""
        subjects, weights, grid = self.subjects(batch), self.weights[batch], self.posterior.grid
        residuals = self.posterior.residuals(subjects, weights)
        lines = [residuals.movedim(axis, 0) for axis in range(-grid.ndim, 0)]
        moves = self.predictor.objective.flow.integrate(self.posterior.basis.velocity(weights))
        chunks = [
            slice(rows[0], rows[-1] + 1) for rows in split_into_batches(range(len(moves)), grid.numel, moves.device)
        ]
        sums = (
            reduce(torch.add, (_sum_on_template(subjects[chunk], moves[chunk], grid) for chunk in chunks)),
            residuals.square().flatten(2).sum((0, 2)),
            torch.stack([(line[1:] * line[:-1]).sum() for line in lines]),
            subjects[:, -1].sum(),
        )
        return [part.cpu() for part in sums]


def _sum_on_template(subjects: Tensor, displacements_mm: Tensor, grid: Grid) -> Tensor:
    """Sum the numerator and denominator of Eq. 9 over a batch of draws, and count the views of each voxel."""
    voxels = displacements_mm / per_component(grid.spacing_mm, displacements_mm, grid.ndim)
    points = resize(voxels, grid.shape) + grid.indices(voxels)
    values, mask = Interpolator(subjects[:, :-1], 3)(points), sample_linear(subjects[:, -1:], points, "zeros")
    columns = central_differences(points.transpose(0, 1), grid.ndim)
    for axis in (axis for axis, size in enumerate(grid.shape) if size == 1):
        columns[axis][axis] = 1
    weights = mask * determinant(columns).clamp(min=0)[:, None]
    return torch.cat([values * weights, weights, (mask > 0.5).to(weights)], dim=1).sum(0)
