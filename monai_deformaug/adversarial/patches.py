"""Chooses the patches on which the network is scored."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from monai_deformaug.spatial.warp_job import Box
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.voxel_sampling import sample_class_voxels

_CANDIDATE_COUNT = 2**13


def find_scored_voxels(label: Tensor, is_ignored: Callable[[float], bool]) -> np.ndarray:
    """Return flat indices of evenly spread foreground voxels that the loss sees, or else of any that it sees."""
    values = label.float()
    # The first channel of a one-hot label is background: it is on in most voxels.
    has_background = len(label) > 1 and float(values[0].mean()) > 0.5
    is_foreground = (values[int(has_background) :] != 0).any(0)
    # A value that marks voxels to ignore lies above or below all classes.
    lowest, highest = map(float, values.aminmax())
    priorities = 1 + is_foreground.char()
    for value in {value for value in (lowest, highest) if value < 0 or value == highest > 1}:
        if is_ignored(value):
            priorities *= (values != value).any(0)
    return sample_class_voxels(priorities, lambda _: _CANDIDATE_COUNT)[1][-1].cpu().numpy()


def choose_windows(
    voxels: np.ndarray, shape: Sequence[int], size: Sequence[int], count: int, generator: BatchGenerator
) -> list[Box]:
    """Return ``count`` boxes of ``size`` around random ones of the flat indices ``voxels``."""
    centres = np.stack(np.unravel_index(voxels[generator.draw_integers(len(voxels), count)[0]], shape), axis=1)
    sizes = np.minimum(size, shape)
    starts = (centres - sizes // 2).clip(0, np.array(shape) - sizes)
    return [tuple(map(slice, start.tolist(), (start + sizes).tolist())) for start in starts]
