"""A segmentation network that trains in minutes on a CPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from einops.layers.torch import Rearrange
from monai.networks.nets import SegResNet
from torch import nn


def compact_network(roi_size: Sequence[int], in_channels: int, out_channels: int) -> nn.Module:
    """MONAI's SegResNet on an image whose cells of two voxels an axis are folded into channels.

    Nothing is lost by folding, and no convolution runs at full size. Each size must be a multiple of 16.
    """
    ndim, levels = len(roi_size), 3 if max(roi_size) < 64 else 4
    cell = {f"c{axis}": 2 for axis in range(ndim)}
    fine = "b c " + " ".join(f"(x{axis} c{axis})" for axis in range(ndim))
    folded = f"b (c {' '.join(cell)}) " + " ".join(f"x{axis}" for axis in range(ndim))
    body = SegResNet(
        ndim,
        init_filters=16,
        in_channels=in_channels * 2**ndim,
        out_channels=out_channels * 2**ndim,
        norm="batch",
        blocks_down=[1] * levels,
        blocks_up=[1] * (levels - 1),
    ).to(memory_format=torch.channels_last if ndim == 2 else torch.channels_last_3d)
    return nn.Sequential(Rearrange(f"{fine} -> {folded}", **cell), body, Rearrange(f"{folded} -> {fine}", **cell))
