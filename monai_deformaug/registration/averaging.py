"""Averages aligned images so that no one of them shows in the result."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from monai_deformaug.spatial.separable import blur

LEAST_VIEWS = 3
# Not 0.5: an atlas has an even number of slices, so for stacks of an odd number its outer slices lie exactly half a
# voxel outside every scan. Rounding would then decide for each voxel whether it has a view.
_MIN_COVERAGE = 0.4


def anonymous_mean(images: Iterable[Tensor]) -> Tensor:
    """The mean ``(C + 1, *shape)`` of images whose last channel is their field of view.

    Each voxel's highest and lowest values are dropped, so what one person alone has leaves no trace. Where fewer than
    three images have a view, the result has none, and holds only a blur of the rest.
    """
    total: Tensor | None = None
    for image in images:
        inside = image[-1:] > _MIN_COVERAGE
        values = image[:-1] * inside
        if total is None:
            total, count = torch.zeros_like(values), torch.zeros_like(image[-1:])
            lowest, highest = torch.ones_like(values), torch.zeros_like(values)
        total, count = total + values, count + inside
        lowest, highest = torch.where(inside, lowest.minimum(values), lowest), highest.maximum(values)
    assert total is not None
    support = (count >= LEAST_VIEWS).to(total)
    return filled((total - lowest - highest) / (count - 2).clamp(min=1), support)


def filled(values: Tensor, support: Tensor) -> Tensor:
    """Values and their support as one image, continued smoothly where the support is 0."""
    sums = blur(torch.cat([values * support, support]), [3.0] * (values.ndim - 1))
    overall = (values * support).flatten(1).sum(1) / support.sum().clamp(min=1)
    nearby = (sums[:-1] + 1e-3 * overall.view(-1, *[1] * (values.ndim - 1))) / (sums[-1:] + 1e-3)
    return torch.cat([torch.where(support > 0, values, nearby), support])
