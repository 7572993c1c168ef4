"""Stored samples of a few known cases, in shared memory, so that workers can repeat what the main process drew."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.paddit.bank import find, signature
from monai_deformaug.registration.atlas import AlignedImage
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.sampler import Case, Parameters, Proposal
from monai_deformaug.transforms.space_sampler import SpaceSampler


class ReplaySampler(SpaceSampler):
    """Picks a case's original or one of its stored samples, each as often as its weight says.

    Attributes:
        targets, shares: ``(cases, capacity, targets)``; each sample is this mixture of its case's observed fields.
        count: how many samples of each case are stored.
    """

    def __init__(self, space: DeformationSpace, subjects: list[AlignedImage], capacity: int, num_targets: int) -> None:
        super().__init__(space)
        self.signatures = torch.stack([self._signature(subject) for subject in subjects])
        self.targets = torch.zeros(len(subjects), capacity, num_targets, dtype=torch.int64).share_memory_()
        self.shares = torch.zeros(self.targets.shape, dtype=torch.float64).share_memory_()
        self.count = torch.zeros((), dtype=torch.int64).share_memory_()

    @property
    def weights(self) -> list[float]:
        """The original's, and then each sample's."""
        count = int(self.count)
        return [1.0] + [1 / count for _ in range(count)]

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        # Bits would not do: a worker's single thread can round the preprocessing differently.
        index = find(self.signatures, self._signature(case.aligned))
        if index is None:
            raise ValueError(
                "AdvEigSchedule met an image that is not among its cases. Give it every training case, after the same "
                "deterministic preprocessing, and put no random transform before the adversarial one."
            )
        weights = self.weights
        sample = int(np.cumsum(weights[:-1]).searchsorted(generator.draw_uniform()[0] * sum(weights), side="right"))
        details = [{"sample": sample, "weight": weights[sample]}]
        targets, shares = self.targets[index, sample - 1].numpy(), self.shares[index, sample - 1]
        if sample == 0 or not shares.any():
            return Proposal(None, details)

        def compute_parameters(rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            scaled = torch.from_numpy(strengths)[:, None] * shares
            return self.integrate(case.aligned, self.mix_fields(case.aligned, np.tile(targets, (len(rows), 1)), scaled))

        return Proposal(compute_parameters, details)

    def _signature(self, image: AlignedImage) -> Tensor:
        mean = self.space.get_replica(image.device).atlas.mean
        return self.space.get_or_compute(image, "signature", lambda: signature(image.values, mean).cpu())
