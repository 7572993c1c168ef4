"""Random numbers for a batch of draws, which depend neither on the batch size nor on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from monai_deformaug.spatial.precision import cached_constant
from monai_deformaug.utils.devices import copy_to_device

_NOISE_TABLE_SIZE = 2**19
_STREAM_LENGTH = 3**60  # Not a power of 2, at which distance the states of the generator are correlated.


class BatchGenerator:
    """Supplies rows ``start`` to ``start + count`` of the endless sequence of draws that ``seed`` defines.

    Each call of a method reads a stream of its own, so the calls must come in the same order for every batch.
    """

    def __init__(self, seed: int, start: int = 0, count: int = 1) -> None:
        self.seed, self.start, self.count = seed, start, count
        self._bits = np.random.PCG64(seed)

    def draw_uniform(self, *shape: int, bounds: Sequence[float] = (0.0, 1.0)) -> np.ndarray:
        """Return float64 values ``(count, *shape)``, on the host."""
        row_size = math.prod(shape)
        self._bits.advance(self.start * row_size)
        values = np.random.Generator(self._bits).uniform(bounds[0], bounds[1], (self.count, *shape))
        self._bits.advance(_STREAM_LENGTH - (self.start + self.count) * row_size)
        return values

    def draw_normal(self, *shape: int) -> np.ndarray:
        return ndtri(self.draw_uniform(*shape).clip(min=1e-300))

    def draw_integers(self, limit: int, *shape: int) -> np.ndarray:
        """Return values in ``range(limit)``."""
        return (self.draw_uniform(*shape) * limit).astype(np.int64)

    def draw_subsets(self, limit: int, size: int) -> np.ndarray:
        """Return ``(count, size)`` distinct values in ``range(limit)``, by Floyd's algorithm."""
        highest = np.arange(limit - size, limit)
        subsets = (self.draw_uniform(size) * (highest + 1)).astype(np.int64)
        for column in range(1, size):
            subsets[(subsets[:, :column] == subsets[:, column, None]).any(1), column] = highest[column]
        return subsets

    def draw_white_noise(self, channel_count: int, shape: Sequence[int], device: torch.device) -> Tensor:
        """Return float32 standard normal values ``(count, channel_count, *shape)``, on ``device``.

        Each channel is a window of a fixed table of normal values, at a random offset. So the host draws one number
        per channel, and every device gets the same noise.
        """
        size = math.prod(shape)
        offsets = copy_to_device(self.draw_integers(_NOISE_TABLE_SIZE - size, channel_count), device)
        return _get_noise_table(device).unfold(0, size, 1)[offsets].unflatten(2, tuple(shape))

    def create_torch_generator(self) -> torch.Generator:
        """Return a CPU generator for the first draw of the batch."""
        return torch.Generator().manual_seed(int(self.draw_integers(2**53)[0]))


@cached_constant
def _get_noise_table(device: torch.device) -> Tensor:
    return copy_to_device(np.random.default_rng(0).standard_normal(_NOISE_TABLE_SIZE, np.float32), device)
