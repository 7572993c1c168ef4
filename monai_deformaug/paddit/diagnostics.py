"""Convergence of chains. Draws lie along the first axis, and each other entry is judged on its own."""

from __future__ import annotations

import torch
from torch import Tensor

from monai_deformaug.spatial.precision import in_float64


def split_r_hat(draws: Tensor) -> Tensor:
    """Compares a chain's two halves: 1 when they agree, and infinite for a chain that never moved."""
    _, within, total = _variances(draws)
    return (total / within).sqrt().nan_to_num(torch.inf, torch.inf)


def effective_sample_size(draws: Tensor) -> Tensor:
    """How many independent draws would estimate the mean as well, by Geyer's initial monotone sequence."""
    halves, within, total = _variances(draws)
    length = halves.shape[1]
    spectrum = torch.fft.rfft(halves - halves.mean(1, keepdim=True), 2 * length, dim=1).abs().square()
    autocovariance = torch.fft.irfft(spectrum, dim=1)[:, : length - length % 2].mean(0) / (length - 1)
    correlation = 1 - (within - autocovariance) / total
    pairs = (correlation[0::2] + correlation[1::2]).cummin(0).values.clamp(min=0)
    time = (2 * pairs.sum(0) - 1).clamp(min=1 / torch.tensor(2.0 * length).log10().item())
    return (2 * length / time).nan_to_num(1.0)


def _variances(draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    length = len(draws) // 2
    halves = in_float64(torch.stack([draws[:length], draws[-length:]]))
    within = halves.var(1).mean(0)
    return halves, within, within * (length - 1) / length + halves.mean(1).var(0)
