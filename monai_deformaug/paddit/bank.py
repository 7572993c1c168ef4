"""The stored posterior draws of a template's subjects, and how a subject is recognised again."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monai_deformaug.data.sketch import sketch
from monai_deformaug.spatial.separable import downsample
from monai_deformaug.utils.serialization import save_as

_THUMBNAIL_SIZE = {2: 32, 3: 10}
_SAME_SUBJECT = 0.95


@dataclass(frozen=True)
class Bank:
    """
    Attributes:
        draws: ``(subjects, draws, weights)``.
        step_sizes: each chain's tuned step, with which it can go on.
        signatures: one row for each subject, from `signature`.
    """

    draws: Tensor = save_as("draws")
    step_sizes: Tensor = save_as("step_sizes")
    signatures: Tensor = save_as("signatures")

    def to(self, device: torch.device) -> Bank:
        """Move the draws. The rest is read on the host."""
        return replace(self, draws=self.draws.to(device))


def find(signatures: Tensor, wanted: Tensor) -> int | None:
    """The row of the subject with this signature.

    Unlike a file name or a hash, it survives a change of intensity scale, orientation, padding or machine.
    """
    similarity, index = (signatures * wanted.cpu()).sum(1).max(0)
    return int(index) if similarity > _SAME_SUBJECT else None


def signature(subject: Tensor, template: Tensor) -> Tensor:
    """What sets an aligned subject apart from the template, as a unit vector too short to rebuild an image from."""
    shape = [min(size, _THUMBNAIL_SIZE[subject.ndim - 1]) for size in subject.shape[1:]]
    difference = downsample((subject[:-1] - template[:-1].to(subject)) * subject[-1:], shape)
    return sketch(difference.flatten()[None].cpu())[0]
