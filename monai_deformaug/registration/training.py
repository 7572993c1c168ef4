"""Trains a predictor on random pairs of the pool."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.registration.atlas import Packed, unpacked
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.utils.cuda_graphs import CudaGraphCache
from monai_deformaug.utils.process_group import ALONE, ProcessGroup

_LEARNING_RATE = 1e-3
_WARM_UP_STEPS = 20
_STEPS_BETWEEN_CHECKS = 50
_LOSS_TOLERANCE = 0.01
# Early fields are small enough for the linearised flow, which halves the cost of a step.
_LINEARISED_SHARE = 0.6
_SPARE_TIME_STEPS = 1


class Trainer:
    """The state of a training run on a packed pool, which stays where it is.

    Adam now and then throws a predictor so far that it never recovers. So the loss on a few fixed pairs is checked at
    intervals, and a run that has lost half of its gain goes back to the last good weights at half the learning rate.

    An accelerator synchronises only at these checks. Between them, the flow's number of time steps has a fixed limit,
    which a check raises if a field needed more.
    """

    def __init__(self, predictor: Predictor, pool: Packed, seed: int, group: ProcessGroup = ALONE) -> None:
        self.predictor, self.pool, self.group, self.steps_done = predictor, pool, group, 0
        self.generator = torch.Generator().manual_seed(seed)
        self.optimiser = torch.optim.Adam(predictor.parameters(), betas=(0.9, 0.99), fused=True)
        self.learning_rate, self._good = _LEARNING_RATE, copy.deepcopy(self._parameters())
        self._graphs, self._max_step_count = CudaGraphCache(), 0
        self._peaks = torch.zeros(2, device=predictor.device)  # The largest gradient norm and time step count so far.
        self._checked_losses = [self._loss_on_fixed_pairs(linearised=True)]

    def step(self, total_steps: int) -> Tensor:
        """Take the next of ``total_steps`` steps, and return its loss."""
        elapsed = self.steps_done / total_steps
        linearised = elapsed < _LINEARISED_SHARE
        schedule = min((self.steps_done + 1) / _WARM_UP_STEPS, 1, 2 * (1 - elapsed))
        self.optimiser.param_groups[0]["lr"] = self.learning_rate * schedule
        moving, fixed = self._draw_pairs(4 if self.predictor.objective.grid.ndim == 2 else 2, self.generator)
        max_step_count = None if linearised or moving.is_cpu else self._get_max_step_count(moving, fixed)
        compute = partial(self._compute_gradients, linearised, max_step_count)
        loss, step_count, *gradients = self._graphs.run((linearised, max_step_count), compute, moving, fixed)
        self.group.average(gradients)
        for parameter, gradient in zip(self.predictor.parameters(), gradients, strict=True):
            parameter.grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(self.predictor.parameters(), 1.0)
        self._peaks = torch.maximum(self._peaks, torch.stack([norm, step_count]))
        # As with GradScaler, fused Adam then skips the step. The weights stay finite until a check raises.
        self.optimiser.found_inf = 1 - norm.isfinite().float()  # type: ignore[attr-defined]
        self.optimiser.step()
        self.steps_done += 1
        if self.steps_done % _STEPS_BETWEEN_CHECKS == 0 or self.steps_done == total_steps:
            if (needed_step_count := self._read_peaks()) > self._max_step_count:
                self._set_max_step_count(needed_step_count)
            self._keep_or_go_back(self._loss_on_fixed_pairs(linearised))
        return loss

    def state(self) -> dict[str, Any]:
        self._read_peaks()  # A failed run raises before it is saved.
        return {
            "parameters": self._parameters(),
            "good": self._good,
            "checked_losses": self._checked_losses,
            "learning_rate": self.learning_rate,
            "generator": self.generator.get_state(),
            "steps_done": self.steps_done,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._load(state["parameters"])
        self._good, self._checked_losses = state["good"], state["checked_losses"]
        self.learning_rate, self.steps_done = state["learning_rate"], state["steps_done"]
        self.generator.set_state(state["generator"])

    def _draw_pairs(self, pair_count: int, generator: torch.Generator) -> list[Tensor]:
        """Return this rank's moving and fixed images. Every rank gets equally many."""
        pairs = random_pairs(len(self.pool), pair_count + -pair_count % self.group.size, generator)
        return unpacked_pairs(self.pool, pairs[:, self.group.rank :: self.group.size], self.predictor.device)

    @torch.enable_grad()
    def _compute_gradients(
        self, linearised: bool, max_step_count: int | None, moving: Tensor, fixed: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the loss, the time step count that the fields needed if it is limited, and each gradient."""
        objective, fields = self.predictor.objective, self.predictor(moving, fixed)
        loss = objective.loss(moving, fixed, fields, linearised, max_step_count)
        self.optimiser.zero_grad()
        loss.backward()  # Unlike autograd.grad, it gives each gradient its parameter's strides, as fused Adam requires.
        step_count = objective.flow.count_steps(fields).max() if max_step_count else loss.new_zeros(())
        gradients = [parameter.grad for parameter in self.predictor.parameters() if parameter.grad is not None]
        return loss.detach(), step_count, *gradients

    @torch.no_grad()
    def _get_max_step_count(self, moving: Tensor, fixed: Tensor) -> int:
        if not self._max_step_count:
            self._set_max_step_count(
                int(self.predictor.objective.flow.count_steps(self.predictor(moving, fixed)).max())
            )
        return self._max_step_count

    def _set_max_step_count(self, needed_step_count: int) -> None:
        self._max_step_count = needed_step_count + _SPARE_TIME_STEPS
        self._graphs.clear()

    def _read_peaks(self) -> int:
        """Return the largest time step count so far, and raise if a gradient was not finite."""
        norm, step_count = self._peaks.tolist()
        if not math.isfinite(norm):
            raise RuntimeError(
                f"The predictor's gradient norm was non-finite ({norm}) by step {self.steps_done}. "
                "Raise regularisation, or use the default kernel."
            )
        return int(step_count)

    @torch.no_grad()
    def _loss_on_fixed_pairs(self, linearised: bool) -> float:
        moving, fixed = self._draw_pairs(4, torch.Generator().manual_seed(0))
        loss = self.predictor.objective.loss(moving, fixed, self.predictor(moving, fixed), linearised)
        self.group.average([loss])
        return float(loss)

    def _keep_or_go_back(self, loss: float) -> None:
        if loss < (self._checked_losses[0] + min(self._checked_losses)) / 2 + _LOSS_TOLERANCE:
            self._checked_losses.append(loss)
            self._good = copy.deepcopy(self._parameters())
        else:
            self._load(copy.deepcopy(self._good))
            self.learning_rate /= 2

    def _parameters(self) -> dict[str, Any]:
        return {"weights": self.predictor.state_dict(), "optimiser": self.optimiser.state_dict()}

    def _load(self, parameters: dict[str, Any]) -> None:
        self.predictor.load_state_dict(parameters["weights"])
        self.optimiser.load_state_dict(parameters["optimiser"])


def random_pairs(pool_size: int, count: int, generator: torch.Generator) -> Tensor:
    first = torch.randint(pool_size, (count,), generator=generator)
    return torch.stack([first, (first + torch.randint(1, pool_size, (count,), generator=generator)) % pool_size])


def unpacked_pairs(pool: Packed, pairs: Tensor, device: torch.device) -> list[Tensor]:
    return [unpacked(pool, indices, device) for indices in pairs.tolist()]
