"""Decides when the pool is labelled anew during training, labels it, and picks the cases to train on."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.pseudo_labels.sources import Sources
from monai_deformaug.pseudo_labels.store import LabelStore
from monai_deformaug.pseudo_labels.teacher import Teacher, prediction_for
from monai_deformaug.pseudo_labels.vetting import reliance_on_votes, unlearned_classes, vetted
from monai_deformaug.pseudo_labels.votes import Votes
from monai_deformaug.utils.process_group import process_count, process_rank

NUM_ROUNDS = 5
# A class that is still not learned after these rounds no longer holds up the others.
_PATIENT_ROUNDS = 3
_FIRST_SHARE, _LAST_SHARE = 0.5, 0.9
_LEAST_TRUST = 0.05
_TIME_SHARE, _LEAST_SECONDS = 0.12, 20.0
_NUM_PROBES = 4
_SHARPENING = 2
QUANTILES = (0.15, 0.38, 0.62, 0.85)


class Relabelling:
    """Lives in the training process. Workers see only what it puts in the ``store``.

    Attributes:
        trust: of each pool case that has been labelled.
        seconds: spent on labelling so far.
        registering_seconds: the part of that which is spent only once on each case.
    """

    def __init__(self, sources: Sources, teacher: Teacher, store: LabelStore, pool_size: int) -> None:
        self.sources, self.teacher, self.store, self.pool_size = sources, teacher, store, pool_size
        self.trust, self.round, self.seconds = dict[int, float](), 0, 0.0
        self.registering_seconds = 0.0
        self._began: float | None = None

    def step(self, progress: float, start: float, image_at: Callable[[int], Tensor]) -> None:
        self._began = self._began or time.monotonic()
        self.teacher.follow(progress)
        due = min(max(math.floor((progress - start) / (1 - start) * NUM_ROUNDS + 1e-9) + 1, 0), NUM_ROUNDS)
        if due == self.round:
            return
        if due < self.round:  # training has begun again
            self.trust.clear()
        began, self.round = time.monotonic(), due
        if due and self._can_help():
            self._label_pool(image_at, began, trained_seconds=began - self._began - self.seconds)
        self.publish()
        self.seconds += time.monotonic() - began

    def own_cases(self) -> Sequence[int]:
        """Each rank labels a share of the pool and trains on that, so none waits for another's labels."""
        count = process_count()
        return range(self.pool_size)[process_rank() :: count] if self.pool_size >= 4 * count else range(self.pool_size)

    def publish(self) -> None:
        share = np.interp(self.round, (1, NUM_ROUNDS), (_FIRST_SHARE, _LAST_SHARE))
        ranked = sorted(self.trust, key=lambda index: -self.trust[index])[: math.ceil(share * len(self.trust))]
        self.store["trusted"] = [(index, self.trust[index]) for index in ranked if self.trust[index] >= _LEAST_TRUST]

    def _label_pool(self, image_at: Callable[[int], Tensor], began: float, trained_seconds: float) -> None:
        reliability, unlearned = self.sources.reliability, self._unlearned_classes()
        if (unlearned & (reliability.dice == 0)).any():
            self.trust.clear()  # nothing could label that class, so the pool would teach that it does not exist
            return
        # A large pool is worked through over several rounds, the longest unseen first.
        allowed, own = max(_TIME_SHARE * trained_seconds - self.seconds, _LEAST_SECONDS), self.own_cases()
        probes = own[:: math.ceil(len(own) / _NUM_PROBES)]
        reliance = reliance_on_votes((self._opinions(n, image_at(n)) for n in probes), reliability)
        for index in [*(index for index in own if index not in self.trust), *self.trust]:
            probabilities, trust = vetted(*self._opinions(index, image_at(index)), reliability, reliance, unlearned)
            self.store[f"labels {index}"] = quantile_labels(probabilities).cpu().numpy()
            self.trust.pop(index, None)
            self.trust[index] = trust
            if time.monotonic() - began > allowed:
                break

    def _unlearned_classes(self) -> Tensor:
        sources = self.sources
        if self.round > _PATIENT_ROUNDS:
            return torch.zeros(len(sources.classes), dtype=torch.bool)
        return unlearned_classes(
            sources.numbers, lambda n: self._scores(sources.images[n].values), len(sources.classes)
        )

    def _scores(self, image: Tensor) -> Tensor:
        return self.sources.classes.scores_of(prediction_for(image, self.teacher))

    def _can_help(self) -> bool:
        if not self.sources.reliability.dice.any():
            warnings.warn(
                "Registration cannot place any of the labelled structures, so it cannot tell good predictions from "
                "bad ones. Training goes on with the labelled cases alone.",
                stacklevel=4,
            )
        return bool(self.sources.reliability.dice.any())

    def _opinions(self, index: int, image: Tensor) -> tuple[Tensor, Votes]:
        """The network's scores, and the votes, which are registered only once."""
        image = image.to(self.teacher.device)
        if f"votes {index}" not in self.store:
            began = time.monotonic()
            self.store[f"votes {index}"] = self.sources.votes_on(Image.of(image, f"unlabelled[{index}]")).to("cpu")
            self.registering_seconds += time.monotonic() - began
        return self._scores(image), self.store[f"votes {index}"].to(image.device)


def quantile_labels(probabilities: Tensor) -> Tensor:
    """Valid labels whose mean is about the sharpened probabilities: a soft target that any loss can take."""
    sums = probabilities.pow(_SHARPENING).cumsum_(0)
    return torch.stack([(sums < quantile * sums[-1]).sum(0, dtype=torch.uint8) for quantile in QUANTILES])
