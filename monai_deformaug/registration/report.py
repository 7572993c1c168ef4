"""How well a pool registers, in figures and in words."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from monai_deformaug.registration.atlas import Packed
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.training import random_pairs, unpacked_pairs
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.node_fields import compute_min_jacobians
from monai_deformaug.spatial.separable import resize
from monai_deformaug.utils.batching import split_into_batches
from monai_deformaug.utils.serialization import save_as

_NUM_PAIRS = 32
# Local correlations after registration, and shares of the pool, that part the three verdicts.
_POOR, _GOOD = 0.28, 0.5
_FEW_MISALIGNED, _MANY_MISALIGNED = 0.15, 0.4


@dataclass(frozen=True)
class RegistrationReport:
    """Means over random pairs of the pool. Similarity is the model's own correlation, at most 1.

    Attributes:
        local_correlation: after registration, measured alike for all models; None in files before format 3.
        misaligned_share: of the pool's images, those that are outliers or resemble the atlas far less than the rest.
    """

    similarity_after_pose: float = save_as("similarity_after_pose")
    similarity: float = save_as("similarity")
    displacement_mm: float = save_as("displacement_mm")
    folded_share: float = save_as("folded_share")
    local_correlation: float | None = save_as("local_correlation", None)
    misaligned_share: float = save_as("misaligned_share", 0.0)

    @classmethod
    @torch.no_grad()
    def measure(cls, predictor: Predictor, pool: Packed, misaligned_share: float) -> RegistrationReport:
        objective, generator = predictor.objective, torch.Generator().manual_seed(0)
        pairs = torch.cat([random_pairs(len(pool), 1, generator) for _ in range(_NUM_PAIRS)], dim=1)
        rows, ndim = [], objective.grid.ndim
        for indices in split_into_batches(range(_NUM_PAIRS), objective.grid.numel, predictor.device):
            moving, fixed = unpacked_pairs(pool, pairs[:, list(indices)], predictor.device)
            moves, shared = objective.flow.integrate(predictor(moving, fixed)), moving[:, -1] * fixed[:, -1]
            lengths = resize(moves.norm(dim=1), objective.grid.shape)
            overlap = shared.flatten(1).sum(1) + 1e-6  # two halves may share nothing
            in_nodes = moves / per_component(objective.flow.spacing_mm, moves, ndim)
            identity = torch.eye(ndim, device=moves.device)[None]
            columns = [
                overlap,
                objective.similarity(moving, fixed, torch.zeros_like(moves)),
                objective.similarity(moving, fixed, moves),
                (lengths * shared).flatten(1).sum(1) / overlap,
                objective.local_similarity(moving, fixed, moves),
                (compute_min_jacobians(in_nodes, identity, [1.0] * ndim) <= 0).float(),
            ]
            rows.append(torch.stack(columns, dim=1))
        table = torch.cat(rows).cpu().double()
        before, after, length_mm, local, folded = (table[:, 0] @ table[:, 1:] / table[:, 0].sum()).tolist()
        return cls(before, after, length_mm, folded, local, misaligned_share)

    @property
    def agreement(self) -> float:
        return self.similarity if self.local_correlation is None else self.local_correlation

    @property
    def verdict(self) -> str:
        return verdict_on(self.agreement, self.misaligned_share)

    def __str__(self) -> str:
        return (
            f"Pairs of the pool correlate at {self.similarity_after_pose:.2f} after pose alignment and at "
            f"{self.similarity:.2f} after registration, which moves points by {self.displacement_mm:.1f} mm on "
            f"average and folds in {self.folded_share:.0%} of pairs.\n{self.verdict}"
        )


def verdict_on(agreement: float, misaligned_share: float) -> str:
    """A few plain sentences, of which the first word is Good, Fair or Poor."""
    misaligned = f" {misaligned_share:.0%} of the images could not be aligned well." * (misaligned_share > 0)
    if agreement < _POOR or misaligned_share > _MANY_MISALIGNED:
        return (
            f"Poor: these images have little in common, so samples learn little from them.{misaligned} "
            "Check that they show one anatomy in one contrast, or fit a model to each kind."
        )
    if agreement < _GOOD or misaligned_share > _FEW_MISALIGNED:
        return f"Fair: these images match only roughly.{misaligned} Look at some samples before you train."
    return f"Good: these images register well.{misaligned}"
