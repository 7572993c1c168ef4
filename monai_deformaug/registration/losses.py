"""How well two batches of images ``(B, C, *shape)`` of unit range agree. Each returns one value a pair, at most 1."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from monai_deformaug.spatial.separable import blur

# Added to local variances: far above float32's error on a unit range, and it mutes flat, noisy regions.
VARIANCE_FLOOR = 3e-4


def correlation(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
    """Normalised cross-correlation inside ``mask``."""
    first, second = first - _mean(first, mask), second - _mean(second, mask)
    spread = (_mean(first**2, mask) * _mean(second**2, mask) + 1e-10).sqrt()
    return (_mean(first * second, mask) / spread).flatten(1).mean(1)


def local_correlation(first: Tensor, second: Tensor, mask: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Normalised cross-correlation in Gaussian windows of each of ``sigmas`` voxels, averaged inside ``mask``."""
    products = torch.stack([first, second, first * first, second * second, first * second])
    scores = []
    for sigma in sigmas:
        # Neighbouring windows are nearly the same, so only about one in every sigma is taken.
        centres = [max(1, round(size / max(sigma, 2))) for size in first.shape[2:]]
        widths = [sigma] * len(centres)
        a, b, aa, bb, ab = blur(products, widths, centres)
        local = (ab - a * b) * ((aa - a * a + VARIANCE_FLOOR) * (bb - b * b + VARIANCE_FLOOR)).rsqrt()
        scores.append(_mean(local, blur(mask, widths, centres)).flatten(1).mean(1))
    return torch.stack(scores).mean(0)


def local_contrast(images: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Zero mean and unit variance in every neighbourhood."""
    centred = images - blur(images, sigmas)
    return centred * (blur(centred.square(), sigmas) + VARIANCE_FLOOR).rsqrt()


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    axes = tuple(range(2, values.ndim))
    return (values * weights).sum(axes, keepdim=True) / weights.sum(axes, keepdim=True).clamp(min=1e-6)
