"""The array form of every method."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from monai.config import NdarrayOrTensor
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.transforms.base import Device, RandDeformBase, validate_sampler
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.keys import Modes, PaddingModes, Resampling, Roles
from monai_deformaug.transforms.labels import looks_like_a_label, looks_like_classes, sample_of
from monai_deformaug.transforms.records import received
from monai_deformaug.transforms.sampler import BatchSampler
from monai_deformaug.transforms.seeding import Decision
from monai_deformaug.utils.tensor_cache import get_or_compute, get_tensor_entries

_PAIR_THEM = (
    "Its deformation depends on the image, so separate calls cannot agree, as ArrayDataset and ImageDataset need. Call "
    "t(image, label), or t(image) and then t(label, randomize=False), or use the dictionary transform with a Dataset."
)
# The transform that last drew straight after being seeded, with that seed and a sample of its input.
_last_seeded = threading.local()


class RandDeform(RandDeformBase):
    """Deforms an image, or an image and its label, as any `Sampler` chooses.

    Args:
        sampler: the method.
        prob: the chance of deforming a sample.
        mode, padding_mode, device: as in `RandDeformd`, for the image and the label.
    """

    def __init__(
        self,
        sampler: BatchSampler,
        prob: float = 0.5,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        device: Device = None,
    ) -> None:
        roles = Roles.assign(["image", "label"], None, None, mode, padding_mode, validate_sampler(sampler).image_mode)
        super().__init__(sampler, roles, prob, device)
        # By thread: the last decision, or the draw once it has been made.
        self._last: dict[int, Decision | Draw] = {}
        self._just_seeded, self._seeds_mirrored = False, set[int]()

    def __call__(
        self,
        img: NdarrayOrTensor,
        label: NdarrayOrTensor | None = None,
        randomize: bool = True,
        *,
        mode: str | int | None = None,
        padding_mode: str | float | None = None,
    ) -> Any:
        """The deformed image, or image and label. With ``randomize=False`` the last deformation is applied again.

        ``mode`` and ``padding_mode`` replace the constructor's for ``img`` in this call.
        """
        tensors, last = _tensors(img, label), self._last.get(threading.get_ident())
        if randomize:
            last = self.draw(*tensors.values())
        elif not isinstance(last, Draw):
            last = self._draw_from(tensors, last or Decision(0, False))
        return self.apply(last, *tensors.values(), mode=mode, padding_mode=padding_mode)

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Any:
        self._just_seeded = True
        return super().set_random_state(seed, state)

    def randomize(self, data: Any = None) -> Decision:
        decision = self._last[threading.get_ident()] = super().randomize(data)
        return decision

    def draw(self, img: NdarrayOrTensor, label: NdarrayOrTensor | None = None) -> Draw:
        """Choose the next sample's deformation, or with chance ``1 - prob`` none, and resample nothing."""
        return self._draw_from(_tensors(img, label), self.randomize())

    def apply(
        self,
        draw: Draw,
        img: NdarrayOrTensor,
        label: NdarrayOrTensor | None = None,
        *,
        mode: str | int | None = None,
        padding_mode: str | float | None = None,
    ) -> Any:
        """Deform data on the grid that ``draw`` was made for. A label that comes alone is resampled as a label."""
        tensors, resampling = _tensors(img, label), dict(self.roles.resampling)
        if label is None and _inspect_once(looks_like_classes, Image.of(tensors["image"], "'image'").values):
            tensors = {"label": tensors["image"]}
        first = next(iter(tensors))
        own = resampling[first]
        resampling[first] = Resampling.checked(
            own.mode if mode is None else mode, own.padding_mode if padding_mode is None else padding_mode, own.is_image
        )
        (outputs,) = self._apply(draw, self._read_for_draw(draw, tensors), resampling)
        return outputs[first] if label is None else (outputs["image"], outputs["label"])

    def inverse(self, data: Any) -> Tensor:
        return self._invert(data, "The image")

    def _draw_from(self, tensors: dict[Hashable, Tensor], decision: Decision) -> Draw:
        if self.sampler.model is not None and len(tensors) == 1:
            self._refuse_companion(Image.of(tensors["image"], "'image'").values, decision)
        request = self.create_request(self.read_inputs(tensors), decision)
        draw = self._last[threading.get_ident()] = self.draw_requests([request])[0]
        return draw

    def _refuse_companion(self, values: Tensor, decision: Decision) -> None:
        """Refuse a lone input that is meant to follow an image from another call, by way of an equal seed."""
        if _inspect_once(looks_like_a_label, values):
            raise ValueError(f"{self._name} was asked to draw for a label without its image. {_PAIR_THEM}")
        just_seeded, self._just_seeded = self._just_seeded, False
        if not just_seeded or not decision.is_applied:
            return
        call, sample = (decision.seed, values.shape[1:]), sample_of(values).nan_to_num().cpu()
        other, other_call, other_sample = getattr(_last_seeded, "value", (id(self), call, sample))
        _last_seeded.value = id(self), call, sample
        if other != id(self) and other_call == call and not torch.equal(other_sample, sample):
            self._seeds_mirrored.add(decision.seed)
        # Once may be chance, as when all of a program's transforms start from one seed.
        if len(self._seeds_mirrored) > 1:
            raise ValueError(f"{self._name} keeps being seeded to match a transform of an image or label. {_PAIR_THEM}")


def _inspect_once(predicate: Callable[[Tensor], bool], values: Tensor) -> bool:
    """On an accelerator the answer is cached, since computing it synchronises."""
    return get_or_compute({} if values.is_cpu else get_tensor_entries(values), predicate, lambda: predicate(values))


def _tensors(img: NdarrayOrTensor, label: NdarrayOrTensor | None) -> dict[Hashable, Tensor]:
    given = {"image": img} if label is None else {"image": img, "label": label}
    return {key: received(value, repr(key)) for key, value in given.items()}
