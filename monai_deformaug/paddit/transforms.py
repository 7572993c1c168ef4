"""PADDIT: a posterior draw of a subject's velocity towards the template, integrated to a random time."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor
from torch.utils.data import get_worker_info

from monai_deformaug.data.files import PathLike
from monai_deformaug.paddit.mass import Mass
from monai_deformaug.paddit.template import PADDITTemplate
from monai_deformaug.paddit.tuning import num_leapfrog_steps
from monai_deformaug.registration.atlas import AlignedImage
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.precision import with_gradients, without_autocast
from monai_deformaug.spatial.separable import resize
from monai_deformaug.transforms.array import RandDeform
from monai_deformaug.transforms.base import Device
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.keys import Keys, Modes, PaddingModes
from monai_deformaug.transforms.patches import Cropper
from monai_deformaug.transforms.sampler import BatchSampler, Case, Parameters, Proposal, convert_to_rows, scale_rows
from monai_deformaug.utils.arguments import checked_number, checked_range
from monai_deformaug.utils.devices import CPU, copy_to_device
from monai_deformaug.utils.pickling import ByValue

__all__ = ["PADDIT", "PADDITD", "PADDITDict", "PADDITd"]

_TRANSITIONS_PER_DRAW = 2
# Samples are integrated on this many nodes per control spacing, with this many squarings up to time 1.
_NODES_PER_SPACING, _SQUARING_COUNT = 2, 2
_NOISE_WINDOW_SIZE = 4096


class PADDITSampler(BatchSampler):
    image_mode = "bicubic"

    def __init__(
        self,
        template: PADDITTemplate | PathLike,
        time: float | Sequence[float],
        transport: bool,
        temperature: float,
        fresh: bool,
    ) -> None:
        self.model = self.template = PADDITTemplate.resolve(template, "template")
        self.time = checked_range("time", time, -4, 4)
        self.transport, self.fresh = bool(transport), bool(fresh)
        self.temperature, self.can_prefetch = checked_number("temperature", temperature, 1), not fresh
        if self.temperature > 1 and fresh:
            raise ValueError("fresh=True continues the untempered chains, so it cannot have a temperature. Drop one.")
        grid, max_step_mm = self.template.flow.grid, self.template.posterior.basis.spacing_mm / _NODES_PER_SPACING
        self.lattice = grid.coarsened([max(max_step_mm / step, 1) for step in grid.spacing_mm])
        self._squaring_count = _SQUARING_COUNT + math.ceil(math.log2(max(1, *map(abs, self.time))))
        self._masses: dict[torch.device, Mass] = {}
        self._chains: dict[int, Tensor] = {}
        if self.temperature > 1:
            self._get_tempered_mass(CPU)  # Once, before any worker forks.

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        if self.time == (0, 0):
            return Proposal()
        image, times = case.aligned, generator.draw_uniform(bounds=self.time)
        draws, subject = self.template.draws_of(image)
        columns = {"time": times, "subject": np.full(len(times), -1 if subject is None else subject)}
        if self.fresh and subject is not None:
            inwards = self._compute_velocities(self._continue_chain(image, subject, generator))
        elif self.temperature > 1:
            inwards = self._sample_tempered(draws.mean(0), generator)
        else:  # Expanding the weights reads a far larger matrix, so that is done once for each subject.
            stored = self.template.get_or_compute(image, "velocities", lambda: self._compute_velocities(draws))
            inwards = stored.index_select(0, copy_to_device(generator.draw_integers(len(draws)), image.device))
        outwards = None
        if self.transport:
            columns["other_subject"], outwards = self._sample_other_subjects(subject, generator, image.device)
        node_mm = per_component(self.lattice.spacing_mm, inwards, self.lattice.ndim)

        def compute_parameters(rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            """``Exp(t v)``, or with transport ``Exp(t v) ∘ Exp(-t w)``."""
            displacements = exponential(scale_rows(inwards, rows, strengths * times[rows]), self._squaring_count)
            if outwards is not None:
                first = exponential(scale_rows(outwards, rows, -strengths * times[rows]), self._squaring_count)
                displacements = first + sample_linear(displacements, first + self.lattice.indices(first))
            return image.placement.convert_displacements(displacements.mul_(node_mm), self.lattice)

        return Proposal(compute_parameters, convert_to_rows(**columns))

    def _compute_velocities(self, weights: Tensor) -> Tensor:
        """Return the velocities of a batch of weights on `lattice`, in units of its nodes."""
        velocities = self.template.get_replica(weights.device).posterior.basis.velocity(weights)
        return resize(velocities, self.lattice.shape) / per_component(
            self.lattice.spacing_mm, weights, self.lattice.ndim
        )

    def _sample_other_subjects(
        self, subject: int | None, generator: BatchGenerator, device: torch.device
    ) -> tuple[np.ndarray, Tensor]:
        others = generator.draw_integers(len(self.template) - (subject is not None))
        if subject is not None:
            others += others >= subject
        draws = self.template.get_replica(device).bank.draws
        if self.temperature > 1:
            return others, self._sample_tempered(draws[copy_to_device(others, device)].mean(1), generator)

        @cache
        def get_velocities(other: int) -> tuple[Tensor, ...]:
            key = "velocities", other, device, torch.get_num_threads()
            return self.template.cache.get_or_compute(key, lambda: self._compute_velocities(draws[other])).unbind()

        pairs = zip(others.tolist(), generator.draw_integers(draws.shape[1]).tolist())
        return others, torch.stack([get_velocities(other)[index] for other, index in pairs])

    def _sample_tempered(self, means: Tensor, generator: BatchGenerator) -> Tensor:
        mass = self._get_tempered_mass(means.device)
        # The noise table is shorter than the largest basis, so long rows are joined from several windows.
        white = generator.draw_white_noise(
            math.ceil(mass.size / _NOISE_WINDOW_SIZE), [_NOISE_WINDOW_SIZE], means.device
        )
        return self._compute_velocities(means + mass.colour(white.flatten(1)[:, : mass.size]))

    def _get_tempered_mass(self, device: torch.device) -> Mass:
        if device not in self._masses:
            with torch.inference_mode(False), without_autocast():
                self._masses[device] = self.template.get_replica(device).posterior.mass_at(self.temperature)
        return self._masses[device]

    @with_gradients()
    def _continue_chain(self, image: AlignedImage, subject: int, generator: BatchGenerator) -> Tensor:
        if get_worker_info() is not None and multiprocessing.current_process().daemon:  # Not a thread worker.
            raise RuntimeError(
                "fresh=True continues Markov chains, which each loader worker would repeat and then lose. "
                "Use num_workers=0 or ThreadDataLoader, or leave fresh out to draw from the stored bank."
            )
        template, torch_generator = self.template.get_replica(image.device), generator.create_torch_generator()
        hamiltonian, step_size = (
            template.posterior.hamiltonian(template.observed(image)),
            template.bank.step_sizes[[subject]],
        )
        state = hamiltonian.at(self._chains.get(subject, template.bank.draws[subject, -1:]).to(image.device, copy=True))
        for _ in range(_TRANSITIONS_PER_DRAW):
            state, _ = hamiltonian.transition(state, step_size, num_leapfrog_steps(step_size), torch_generator)
        self._chains[subject] = state.position
        return state.position

    def __getstate__(self) -> dict[str, Any]:
        masses = {device: mass for device, mass in self._masses.items() if device == CPU}
        chains = {subject: position.cpu() for subject, position in self._chains.items()}
        return vars(self) | {"_masses": ByValue(masses), "_chains": ByValue(chains)}


class PADDITd(RandDeformd):
    """PADDIT (Orbes-Arteaga et al.): moves a sample towards the population's template, along a posterior draw.

    Images are interpolated cubically by default, as in the paper.

    Args:
        keys: everything to deform. All must share one grid.
        template: a fitted `PADDITTemplate`, or the path of a saved one.
        prob: the chance of deforming a sample; the paper trains on two warped copies for each original.
        time: how far to follow the velocity: a number, or a range to draw it from. At 1 the subject has the template's
            shape; below 0 it moves away from it.
        transport: go on from the template to the shape of another subject, drawn at random.
        temperature: above 1, draw about the posterior's mean from its Gaussian approximation with the likelihood
            divided by this number. The spread grows towards the prior's.
        fresh: continue the subject's Markov chain for each sample, as the paper's Algorithm 1 does, instead of drawing
            from the stored bank. It is far slower, and needs a loader without worker processes.
        mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device: as in `RandDeformd`.
    """

    method_name = "paddit"

    def __init__(
        self,
        keys: KeysCollection,
        template: PADDITTemplate | PathLike,
        prob: float = 2 / 3,
        *,
        time: float | Sequence[float] = (0.0, 1.0),
        transport: bool = False,
        temperature: float = 1.0,
        fresh: bool = False,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        image_keys: Keys | None = None,
        label_key: Hashable | None = None,
        allow_missing_keys: bool = False,
        crop: Cropper | None = None,
        device: Device = None,
    ) -> None:
        sampler = PADDITSampler(template, time, transport, temperature, fresh)
        super().__init__(
            keys, sampler, prob, mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device
        )


class PADDIT(RandDeform):
    """`PADDITd` for arrays: call it with an image, or with an image and its label.

    Args:
        template, prob, time, transport, temperature, fresh, mode, padding_mode, device: as in `PADDITd`.
    """

    def __init__(
        self,
        template: PADDITTemplate | PathLike,
        prob: float = 2 / 3,
        *,
        time: float | Sequence[float] = (0.0, 1.0),
        transport: bool = False,
        temperature: float = 1.0,
        fresh: bool = False,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        device: Device = None,
    ) -> None:
        sampler = PADDITSampler(template, time, transport, temperature, fresh)
        super().__init__(sampler, prob, mode, padding_mode, device)


PADDITD = PADDITDict = PADDITd
