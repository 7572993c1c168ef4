"""The dictionary form of every method."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, SpatialCrop
from monai.utils import ImageMetaKey
from torch import Tensor

from monai_deformaug.transforms.base import Device, Inputs, RandDeformBase, validate_sampler
from monai_deformaug.transforms.crop_indices import moved_crop_indices
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.drawing import DrawRequest
from monai_deformaug.transforms.keys import Keys, Modes, PaddingModes, Roles
from monai_deformaug.transforms.patches import Cropper, PatchSampler
from monai_deformaug.transforms.records import received
from monai_deformaug.transforms.sampler import BatchSampler, Case
from monai_deformaug.transforms.seeding import Decision


class RandDeformd(RandDeformBase, MapTransform):
    """Deforms data dicts as any `Sampler` chooses. Every dictionary transform of this package is one of these.

    Args:
        keys: everything to deform: images and labels on one grid, and points or boxes in its voxels.
        sampler: the method.
        prob: the chance of deforming a sample.
        mode: ``"nearest"``, ``"bilinear"`` or ``"bicubic"``. One value is for the images, and other keys are then
            looked up nearest-neighbour. A list has one value for each key. A label never gains classes.
        padding_mode: what lies beyond the image. ``"background"`` fills images with the median of their border, and
            other keys with zeros. Or ``"border"``, ``"zeros"``, ``"reflection"`` or a number to fill with; one value,
            or one for each key. A single number is for the images, and other keys then get zeros.
        image_keys: the keys to register; by default ``"image"``, or the first of at most two keys.
        label_key: by default ``"label"``, or the only other key.
        allow_missing_keys: let keys other than the images be absent.
        crop: one of MONAI's random croppers, such as ``RandCropByPosNegLabeld``. The result is that of
            ``Compose([transform, crop])``, but only the patches are resampled, which is far quicker.
        device: where to resample and leave the result; by default the device of the data. With ``crop``, only the
            regions that the patches read are transferred.
    """

    method_name: ClassVar[str | None] = None
    """Set by a transform that needs only keys and a fitted model, to offer it to `preview` and the command line."""

    def __init__(
        self,
        keys: KeysCollection,
        sampler: BatchSampler,
        prob: float = 0.5,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        image_keys: Keys | None = None,
        label_key: Hashable | None = None,
        allow_missing_keys: bool = False,
        crop: Cropper | None = None,
        device: Device = None,
    ) -> None:
        roles = Roles.assign(keys, image_keys, label_key, mode, padding_mode, validate_sampler(sampler).image_mode)
        MapTransform.__init__(self, list(roles.resampling), allow_missing_keys)
        RandDeformBase.__init__(self, sampler, roles, prob, device)
        if crop is not None:
            self.drawer.patches = patches = PatchSampler(crop)
            self.drawer.moves_centres = patches.guide_key in self.keys

    @property
    def patches(self) -> PatchSampler | None:
        return self.drawer.patches

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        if not (tensors := self.get_tensors(data)):
            return dict(data)
        inputs = self.read_inputs(tensors)
        (draw,) = self.draw_requests([self.create_next_request(inputs, data)])
        return self._apply_to_data(draw, data, inputs)

    def draw(self, data: Mapping[Hashable, Any]) -> Draw:
        """Choose the next sample's deformation, or with chance ``1 - prob`` none, and resample nothing."""
        return self.draw_requests([self.create_next_request(self.read_inputs(self.get_tensors(data)), data)])[0]

    def apply(self, draw: Draw, data: Mapping[Hashable, Any]) -> Any:
        """Deform those of ``keys`` that ``data`` has. They must be on the grid that ``draw`` was made for.

        The result is a data dict, or a list of them where ``crop`` makes several patches.
        """
        tensors = {key: received(data[key], repr(key)) for key in self.keys if key in data}
        if not tensors:
            raise KeyError(f"The data has the keys {list(data)}, but {self._name} deforms {list(self.keys)}.")
        return self._apply_to_data(draw, data, self._read_for_draw(draw, tensors))

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self._invert(data[key], repr(key)) for key in self.key_iterator(data)}}

    def get_case(self, data: Mapping[Hashable, Any]) -> Case:
        """Return a data dict as the sampler gets it."""
        return self.drawer.create_case(self.create_request(self.read_inputs(self.get_tensors(data)), Decision(0, True)))

    def get_tensors(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Tensor]:
        return {key: received(data[key], repr(key)) for key in self.key_iterator(data)}

    def create_next_request(
        self, inputs: Inputs, data: Mapping[Hashable, Any], device: torch.device | None = None
    ) -> DrawRequest:
        request = self.create_request(inputs, self.randomize(), device)
        if self.patches is None or self.patches.guide_key is None:
            return request
        plain = {key: image.values for key, image in inputs.images.items()}
        return request._replace(guides=self.patches.get_guides({**data, **plain}))

    def _apply_to_data(self, draw: Draw, data: Mapping[Hashable, Any], inputs: Inputs) -> Any:
        patches = self.patches
        if patches is None or draw.patches is None:
            return self._apply_to_whole(draw, data, inputs)
        # No cropper takes points or boxes, but they are of use only in each patch's own voxels.
        cropped_keys = [key for key in inputs.tensors if key in patches.crop.keys or key not in inputs.images]
        samples = self._apply(draw, inputs.select(cropped_keys), self.roles.resampling, draw.patches)
        others = {key: value for key, value in data.items() if key not in (*patches.index_keys, *cropped_keys)}
        if whole_keys := [key for key in inputs.tensors if key not in cropped_keys]:
            others = self._apply_to_whole(draw, others, inputs.select(whole_keys))
        undeformed = {key: others.pop(key) for key in patches.crop.keys if key in others}
        for index, (sample, box) in enumerate(zip(samples, draw.patches)):
            sample.update({key: SpatialCrop(roi_slices=box)(values) for key, values in undeformed.items()})
            for patch in sample.values() if patches.returns_list else ():
                if isinstance(patch, MetaTensor):
                    patch.meta[ImageMetaKey.PATCH_INDEX] = index
        if others:  # Later transforms write their history into each patch's data, so patches share none.
            samples = [copy.deepcopy(others) | sample for sample in samples]
        return samples if patches.returns_list else samples[0]

    def _apply_to_whole(self, draw: Draw, data: Mapping[Hashable, Any], inputs: Inputs) -> dict[Hashable, Any]:
        (outputs,) = self._apply(draw, inputs, self.roles.resampling)
        result = {**data, **outputs}
        if draw.deformation is not None and len(result) > len(outputs):
            for key, output in outputs.items():
                result |= moved_crop_indices(data, key, output, draw.deformation, self.roles.resampling[key])
        return result
