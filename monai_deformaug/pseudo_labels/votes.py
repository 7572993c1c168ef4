"""What several labels, carried onto one image, say about each of its voxels."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from monai_deformaug.spatial.separable import resize

NO_VIEW = 255


@dataclass(frozen=True)
class Votes:
    """
    Attributes:
        numbers: ``(sources, *shape)``, each source's class, or `NO_VIEW` beyond its field of view.
        weights: ``(sources, *nodes)``, higher where a source's image came to look more like this one.
        likeness: how much they did around the structures, from 0 to 1.
    """

    numbers: Tensor
    weights: Tensor
    likeness: float

    def to(self, device: torch.device | str) -> Votes:
        return Votes(self.numbers.to(device), self.weights.to(device), self.likeness)

    def winners(self) -> Tensor:
        """The class with the most weight, in memory that does not depend on the number of classes."""
        weights = self._dense_weights()
        support = torch.stack([(weights * (self.numbers == own)).sum(0) for own in self.numbers], dim=-1)
        winners = self.numbers.gather(0, support.argmax(-1)[None])[0]
        return winners.masked_fill(winners == NO_VIEW, 0)

    def shares(self, num_classes: int) -> Tensor:
        """``(classes, *shape)``, of equal votes. Where no source has a view, every class has all of them."""
        seen = self.numbers != NO_VIEW
        counts = torch.zeros(num_classes, *seen.shape[1:], device=seen.device)
        counts.scatter_add_(0, (self.numbers * seen).long(), seen.float())
        return (counts / seen.sum(0)).nan_to_num_(1)

    def seen(self) -> Tensor:
        return (self.numbers != NO_VIEW).any(0)

    def _dense_weights(self) -> Tensor:
        return resize(self.weights, self.numbers.shape[1:]) * (self.numbers != NO_VIEW)


def dice_by_class(first: Tensor, second: Tensor, num_classes: int) -> Tensor:
    """``(classes,)``, NaN for the background and for a class that neither has. `NO_VIEW` voxels do not count."""
    pairs = first.flatten().long() * 256 + second.flatten()
    table = torch.bincount(pairs, minlength=256**2).view(256, 256)[:num_classes, :num_classes].cpu()
    scores = 2 * table.diagonal() / (table.sum(0) + table.sum(1))
    scores[0] = torch.nan
    return scores
