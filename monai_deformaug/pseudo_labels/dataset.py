"""The labelled cases, and the part of the pool whose model-made labels can be trusted."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.data import Dataset, MetaTensor
from monai.transforms import apply_transform
from torch import Tensor, nn

from monai_deformaug.data.cases import CaseReader, listed_items
from monai_deformaug.data.files import PathLike
from monai_deformaug.pseudo_labels.relabelling import QUANTILES, Relabelling
from monai_deformaug.pseudo_labels.sources import Sources
from monai_deformaug.pseudo_labels.store import LabelStore
from monai_deformaug.pseudo_labels.teacher import Teacher
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.utils.arguments import checked_number
from monai_deformaug.utils.pickling import ByValue


class SelfLabelledDataset(Dataset):
    """Trains on the unlabelled pool too. The network labels it, and registration says which labels to believe.

    Call `step` during training. Until ``start`` every item is a labelled case. After that, ``pool_share`` of the items
    come from the trusted part of the pool. The length never changes. Each item also has ``"model_labelled"`` and
    ``"trust"``.

    Args:
        labelled: data dicts with an image and a label. They are preprocessed once, and kept in memory.
        unlabelled: a folder, or a sequence of paths, arrays or data dicts. Any labels in it are ignored. Each is read
            when it is needed, so pass a ``CacheDataset`` to keep them in memory.
        space: a fitted `DeformationSpace`, or the path of a saved one.
        network: the module that you train. A private running mean of its weights does the labelling, on its device.
        inferer: runs it on a whole image, as ``inferer(images, network)``. Needed if it trains on patches.
        preprocess: the deterministic transforms.
        transform: the random ones, such as `RandStatDeformd`, a crop and changes of intensity.
        start: the progress at which the pool is first labelled. It is labelled five times in all.
        pool_share: the share of the items that then come from the pool.
        image_key, label_key: their names in the data dicts.
    """

    def __init__(
        self,
        labelled: Sequence[Mapping[Any, Any]],
        unlabelled: Any,
        space: DeformationSpace | PathLike,
        network: nn.Module,
        *,
        inferer: Callable[..., Any] | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        start: float = 0.3,
        pool_share: float = 0.75,
        image_key: Hashable = "image",
        label_key: Hashable = "label",
    ) -> None:
        self.start = checked_number("start", start, 0, 0.95)
        self.pool_share = checked_number("pool_share", pool_share, 0.05, 0.95)
        self.image_key, self.label_key, self._read = image_key, label_key, CaseReader(preprocess, image_key, label_key)
        items, self.pool = listed_items(labelled, "labelled"), listed_items(unlabelled, "unlabelled")
        named = [self._read(items, index) for index in range(len(items))]
        sources = Sources(DeformationSpace.resolve(space, "space"), named)
        super().__init__([case for _, case in named], transform)
        self._classes, self._store = sources.classes, LabelStore()
        self._own_relabelling = Relabelling(sources, Teacher(network, inferer), self._store, len(self.pool))
        self._relabelling.publish()

    @property
    def trusted(self) -> dict[int, float]:
        """The pool cases that are trained on now, by their place in ``unlabelled``, with their trust; best first."""
        return dict(self._store["trusted"])

    @property
    def labelling_seconds(self) -> float:
        return self._relabelling.seconds

    def step(self, progress: float) -> None:
        """Say how far training has come, from 0 to 1, at every step or every epoch. It relabels when that is due."""
        self._relabelling.step(checked_number("progress", progress, 0, 1), self.start, self._pool_image)

    def attach(self, engine: Any) -> None:
        """Have an ignite engine call `step` before each iteration. It also serves as one of a trainer's handlers."""
        from ignite.engine import Events  # an optional dependency

        def step(engine: Any) -> None:
            state = engine.state
            self.step(min((state.iteration - 1) / (state.max_epochs * state.epoch_length), 1))

        engine.add_event_handler(Events.ITERATION_STARTED, step)

    def state_dict(self) -> dict[str, Any]:
        """The running mean of the weights. The labels follow from it at the next `step`."""
        return self._relabelling.teacher.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._relabelling.teacher.restore(dict(state))
        self._relabelling.round = 0

    def __len__(self) -> int:
        return math.ceil(max(len(self.pool) / self.pool_share, len(self.data) / (1 - self.pool_share)) - 1e-9)

    def _transform(self, index: int) -> Any:
        index, trusted = range(len(self))[index], self._store["trusted"]
        before, after = (math.floor(place * self.pool_share + 1e-9) for place in (index, index + 1))
        if trusted and after > before:
            place, trust = trusted[before % len(trusted)]
            image = copy.deepcopy(self._pool_image(place))
            label, is_made = self._label_for(image, place), True
        else:
            case = copy.deepcopy(self.data[(index - before if trusted else index) % len(self.data)])
            image, label, trust, is_made = case["image"], case["label"], 1.0, False
        item = {self.image_key: image, self.label_key: label, "model_labelled": is_made, "trust": trust}
        return apply_transform(self.transform, item) if self.transform is not None else item

    @property
    def _relabelling(self) -> Relabelling:
        if self._own_relabelling is None:
            raise RuntimeError("This is a copy of a SelfLabelledDataset. Build and step it in the process that trains.")
        return self._own_relabelling

    def _pool_image(self, place: int) -> Tensor:
        return self._read(self.pool, place, with_label=False)[1]["image"]

    def _label_for(self, image: Tensor, place: int) -> Tensor:
        numbers = self._store[f"labels {place}"][int(torch.randint(len(QUANTILES), ()))]
        label = self._classes.label_of(torch.from_numpy(numbers).to(image.device))
        return MetaTensor(label).copy_meta_from(image) if isinstance(image, MetaTensor) else label

    def __getstate__(self) -> tuple[dict[str, Any], ByValue]:
        attributes = self.__dict__ | {"_own_relabelling": None}  # a worker needs no network
        return attributes, ByValue({name: attributes.pop(name) for name in ("data", "pool", "_classes")})

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self.__dict__.update(state[0], **state[1])
