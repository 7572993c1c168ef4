"""Decides which samples are deformed, and with what seed."""

from __future__ import annotations

import itertools
import os
from typing import Any, NamedTuple

import numpy as np
from monai.transforms import RandomizableTransform
from torch.utils.data import get_worker_info

from monai_deformaug.utils.arguments import checked_number
from monai_deformaug.utils.process_group import process_rank

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_streams_in_this_worker = itertools.count()


class Decision(NamedTuple):
    """The seed of one sample's draw and patches, and whether it is deformed or skipped."""

    seed: int
    is_applied: bool


class SeededTransform(RandomizableTransform):
    """Gives every rank, loader worker and epoch its own repeatable seeds, whichever loader runs it."""

    def __init__(self, prob: float) -> None:
        RandomizableTransform.__init__(self, checked_number("prob", prob, 0, 1))
        self._rank, self._seeded_in = 0, -1

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Any:
        self._seeded_in = os.getpid()
        return super().set_random_state(seed, state)

    def randomize(self, data: Any = None) -> Decision:
        """Decide the next sample."""
        worker = get_worker_info()
        if worker is not None and self._seeded_in != os.getpid():
            # MONAI's loader would have seeded us from the worker's seed. Torch's hands every worker the same state.
            entropy = np.random.SeedSequence([worker.seed, next(_streams_in_this_worker)])
            self.set_random_state(int(entropy.generate_state(1)[0]))
        # Ranks are often all given one seed, so each shifts its numbers by a different amount.
        shift = process_rank(self._rank) * _GOLDEN_RATIO % 1
        chance, fraction = self.R.random_sample(2).tolist()
        self._do_transform = is_applied = (chance + shift) % 1 < self.prob
        return Decision(int(fraction * 2**53) ^ int(shift * 2**32), is_applied)

    def __getstate__(self) -> dict[str, Any]:
        # MONAI's _tracing is local to a thread, and a spawned worker is in no process group.
        state = {name: value for name, value in self.__dict__.items() if name != "_tracing"}
        return state | {"_rank": process_rank(self._rank)}
