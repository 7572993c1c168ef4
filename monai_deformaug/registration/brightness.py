"""Compares the intensities of aligned images, whose last channel is their field of view."""

from __future__ import annotations

import torch
from torch import Tensor

from monai_deformaug.spatial.separable import blur

# Wide enough that edges, which no label follows, do not show.
_BLUR_VOXELS = 3.0


def intensity_moments(aligned: Tensor) -> Tensor:
    """The mean and standard deviation ``(2, B, C)`` of each channel inside each image's field of view."""
    values, mask = aligned[:, :-1].flatten(2), aligned[:, -1:].flatten(2)
    weights = mask / mask.sum(2, keepdim=True).clamp(min=1)
    mean = (values * weights).sum(2, keepdim=True)
    return torch.stack([mean[..., 0], (((values - mean).square() * weights).sum(2) + 1e-8).sqrt()])


def regional_brightness(image: Tensor, reference: Tensor, shape: tuple[int, ...]) -> Tensor:
    """How much brighter an image is than a reference, in standard deviations, blurred and resized to ``shape``."""
    pair = torch.stack([image, reference])
    pair[:, -1] = pair[:, -1].prod(0)
    mean, spread = intensity_moments(pair)[(..., *[None] * len(shape))]
    scores = (pair[:, :-1] - mean) / spread.clamp(min=0.01) * pair[:, -1:]
    return blur(scores[0] - scores[1], [_BLUR_VOXELS] * len(shape), shape)
