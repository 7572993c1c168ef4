"""The AdvEigAug paper's offline and online schedules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monai_deformaug.adversarial.adv_eig import AdvEigSampler, RandAdvEigDeformd
from monai_deformaug.adversarial.replay import ReplaySampler
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.utils.arguments import checked_choice, checked_integer

_PAPER_EPOCHS = 2000
# The epoch at which each sample joins.
_PAPER_STARTS = {"offline": (700,) * 5, "online": (700, 850, 1000, 1150, 1300)}


class AdvEigSchedule:
    """Trains on the originals alone, and then also on five stored adversarial samples of each.

    The samples are found here, on the network's device. From construction on, ``transform`` only replays them, so its
    ``prob`` no longer counts and loader workers never see the network. With k samples stored, each has weight 1/k
    against its original's 1. They are drawn in that proportion, so the loss needs no weights.

    Args:
        transform: the `RandAdvEigDeformd` in your pipeline. Build the schedule before any worker starts.
        cases: the training cases as they reach that transform: a Dataset or a list of data dicts.
        kind: ``"offline"`` adds all five samples after 35% of training. ``"online"`` adds one then, and one more after
            each further 7.5%.
        epochs: the length of training.
    """

    def __init__(
        self, transform: RandAdvEigDeformd, cases: Sequence[Mapping[Any, Any]], kind: str = "online", epochs: int = 2000
    ) -> None:
        if not isinstance(transform, RandAdvEigDeformd) or not isinstance(transform.sampler, AdvEigSampler):
            raise TypeError(f"transform is {transform!r}, but must be a RandAdvEigDeformd that has no schedule yet.")
        if len(cases) == 0:
            raise ValueError("cases is empty. Give the training cases, after the deterministic preprocessing.")
        starts, epochs = (
            _PAPER_STARTS[checked_choice("kind", kind, _PAPER_STARTS)],
            checked_integer("epochs", epochs, 1),
        )
        self.starts = [start * epochs // _PAPER_EPOCHS for start in starts]
        self.transform, self.cases, sampler, roles = transform, cases, transform.sampler, transform.roles
        self._search = RandDeformd(
            transform.keys, sampler, 1, None, "border", roles.image_keys, roles.label_key, True, device=transform.device
        )
        aligned = [self._search.get_case(self._data(index)).aligned for index in range(len(cases))]
        self._replay = ReplaySampler(sampler.space, aligned, len(starts), sampler.num_targets)
        sampler.adversary.network.keep_from_workers()
        transform.drawer.sampler, transform.prob = self._replay, 1.0

    @property
    def weights(self) -> list[float]:
        """The present weight of a case's original, and then of each of its samples."""
        return self._replay.weights

    def step(self, epoch: int) -> None:
        """Call before each epoch, counting from 0."""
        stored, due = int(self._replay.count), sum(start <= epoch for start in self.starts)
        if due <= stored:
            return
        self._search.set_random_state(state=self.transform.R)
        for index in range(len(self.cases)):
            data = self._data(index)
            for sample in range(stored, due):
                details = self._search.draw(data).details
                if "shares" in details:
                    self._replay.targets[index, sample] = torch.tensor(details["targets"])
                    self._replay.shares[index, sample] = torch.tensor(details["shares"], dtype=torch.float64)
        self._replay.count.fill_(due)

    def attach(self, engine: Any) -> None:
        """Step at the start of each of an ignite engine's epochs."""
        from ignite.engine import Events  # an optional dependency

        engine.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self, engine: Any) -> None:
        self.step(engine.state.epoch - 1)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self._replay, name).clone() for name in ("targets", "shares", "count")}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        if state["targets"].shape != self._replay.targets.shape:
            raise ValueError("The saved schedule has another number of cases or targets. Restore those, or start anew.")
        for name in self.state_dict():
            getattr(self._replay, name).copy_(state[name])

    def _data(self, index: int) -> Mapping[Any, Any]:
        data = self.cases[index]
        if not isinstance(data, Mapping):
            raise TypeError(
                f"cases[{index}] is a {type(data).__name__}, but must be one data dict. "
                "Give a dataset with only the deterministic preprocessing."
            )
        return data
