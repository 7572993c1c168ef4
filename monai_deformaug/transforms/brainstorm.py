"""Brainstorm's spatial half: the deformation that registers the sample to one random image of the pool."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor

from monai_deformaug.data.files import PathLike
from monai_deformaug.registration.atlas import AlignedImage
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.transforms.array import RandDeform
from monai_deformaug.transforms.base import Device
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.keys import Keys, Modes, PaddingModes
from monai_deformaug.transforms.patches import Cropper
from monai_deformaug.transforms.sampler import Case, Parameters, Proposal, convert_to_rows
from monai_deformaug.transforms.space_sampler import SpaceSampler
from monai_deformaug.utils.arguments import checked_number

__all__ = ["RandBrainstorm", "RandBrainstormD", "RandBrainstormDict", "RandBrainstormd"]


# The deformations to this many consecutive targets are computed and cached together. The groups are fixed, so that no
# result depends on what else has been drawn.
_GROUP_SIZE = {"cpu": 1, "accelerator": 128}


class BrainstormSampler(SpaceSampler):
    can_prefetch = True

    def __init__(self, space: DeformationSpace | PathLike, strength: float) -> None:
        super().__init__(space)
        self.strength = checked_number("strength", strength)
        self.lattice = self.space.flow.grid  # Its deformations are cached, so a coarser lattice would save little.

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        if self.strength == 0:
            return Proposal()
        image, targets = case.aligned, generator.draw_integers(len(self.space))

        def compute_parameters(rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            if (strengths < 1).any():
                weights = torch.from_numpy(self.strength * strengths[:, None])
                return self.integrate(image, self.mix_fields(image, targets[rows, None], weights))
            identity = torch.eye(case.grid.ndim + 1, dtype=torch.float64)
            return self._get_fields(image, targets[rows]), identity.expand(len(rows), -1, -1)

        return Proposal(compute_parameters, convert_to_rows(target=targets))

    def _get_fields(self, image: AlignedImage, targets: np.ndarray) -> Tensor:
        """Return the fields at full strength, from the cache."""
        size = _GROUP_SIZE["cpu" if image.values.is_cpu or self.space.pairwise else "accelerator"]

        @cache
        def get_group(start: int) -> tuple[Tensor, ...]:
            members = range(len(self.space))[start : start + size]

            def compute_fields() -> Tensor:
                return self.integrate(image, self.strength * self.space.fields(image, members))[0]

            return self.space.get_or_compute(image, ("brainstorm", self.strength, start), compute_fields).unbind()

        return torch.stack([get_group(target - target % size)[target % size] for target in targets.tolist()])


class RandBrainstormd(RandDeformd):
    """Gives a sample the shape of one random image of the pool (Zhao et al., CVPR 2019, without its appearance model).

    Args:
        keys: everything to deform. All must share one grid.
        space: a fitted `DeformationSpace`, or the path of a saved one.
        prob: the chance of deforming a sample.
        strength: multiplies the observed field.
        mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device: as in `RandDeformd`.
    """

    method_name = "brainstorm"

    def __init__(
        self,
        keys: KeysCollection,
        space: DeformationSpace | PathLike,
        prob: float = 0.5,
        *,
        strength: float = 1.0,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        image_keys: Keys | None = None,
        label_key: Hashable | None = None,
        allow_missing_keys: bool = False,
        crop: Cropper | None = None,
        device: Device = None,
    ) -> None:
        sampler = BrainstormSampler(space, strength)
        super().__init__(
            keys, sampler, prob, mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device
        )


class RandBrainstorm(RandDeform):
    """`RandBrainstormd` for arrays: call it with an image, or with an image and its label.

    Args:
        space, prob, strength, mode, padding_mode, device: as in `RandBrainstormd`.
    """

    def __init__(
        self,
        space: DeformationSpace | PathLike,
        prob: float = 0.5,
        *,
        strength: float = 1.0,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        device: Device = None,
    ) -> None:
        sampler = BrainstormSampler(space, strength)
        super().__init__(sampler, prob, mode, padding_mode, device)


RandBrainstormD = RandBrainstormDict = RandBrainstormd
