"""The MONAI layer around the three stages: it validates inputs, counts outcomes and writes metadata."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform
from monai.utils import TraceKeys
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.spatial.grid import Grid
from monai_deformaug.spatial.warp_job import Box, Source
from monai_deformaug.transforms.application import Application, apply_deformations, create_source
from monai_deformaug.transforms.coordinates import holds_coordinates, require_voxels_of, warp_coordinates
from monai_deformaug.transforms.counts import SharedCounts
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.drawing import Drawer, DrawRequest
from monai_deformaug.transforms.keys import Resampling, Roles
from monai_deformaug.transforms.labels import looks_like_a_label
from monai_deformaug.transforms.records import Recorder, undone
from monai_deformaug.transforms.sampler import BatchSampler
from monai_deformaug.transforms.seeding import Decision, SeededTransform
from monai_deformaug.utils.devices import copy_to_device, validate_device
from monai_deformaug.utils.shared_memory import is_starting_a_worker

Device = torch.device | str | None


class Inputs(NamedTuple):
    """One sample's ``tensors`` by key as they were given, and as ``images`` those that are not points or boxes."""

    tensors: Mapping[Hashable, Tensor]
    images: Mapping[Hashable, Image]

    @classmethod
    def from_tensors(cls, tensors: Mapping[Hashable, Tensor], shape: tuple[int, ...] | None, first: Hashable) -> Inputs:
        """Check that the images share one grid. Its ``shape`` is by default that of the key ``first``."""
        images = {} if shape is not None else {first: Image.of(tensors[first], repr(first))}
        shape = images[first].shape if shape is None else shape
        for key, tensor in tensors.items():
            if key not in images and not holds_coordinates(tensor, shape):
                images[key] = image = Image.of(tensor, repr(key))
                if (reference := next(iter(images.values()))) is not image:
                    image.require_grid_of(reference)
        return cls(tensors, images)

    def select(self, keys: Sequence[Hashable]) -> Inputs:
        tensors = {key: self.tensors[key] for key in keys}
        return Inputs(tensors, {key: self.images[key] for key in keys if key in self.images})


class RandDeformBase(SeededTransform, InvertibleTransform):
    """What the dictionary form and the array form share."""

    def __init__(self, sampler: BatchSampler, roles: Roles, prob: float, device: Device) -> None:
        super().__init__(prob)
        if sampler.needs_label and roles.label_key is None:
            raise ValueError(f"{self._name} needs a label for its loss. Add it to keys, and set label_key.")
        self.drawer, self.roles = Drawer(self._name, sampler), roles
        self.device = None if device is None else validate_device(device)
        self._counts, self._reported = SharedCounts(), set[str]()
        self._parent_id: int | None = None  # In a loader worker, the id of the transform that this is a copy of.

    @property
    def sampler(self) -> BatchSampler:
        return self.drawer.sampler

    @property
    def counts(self) -> Counter[str]:
        """How many samples were ``"deformed"``, ``"skipped"`` or an ``"outlier"``, loader workers' included.

        ``"shrunk"`` counts the draws that were weakened, to avoid a fold or to keep the label in view, and
        ``"fallback"`` those of a simpler rule.
        """
        return self._counts.totals()

    @property
    def _name(self) -> str:
        return type(self).__name__

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Any:
        self.drawer.reset()
        return super().set_random_state(seed, state)

    def read_inputs(self, tensors: Mapping[Hashable, Tensor]) -> Inputs:
        """Validate what a draw needs. This runs for skipped samples too, so that a mistake shows on the first."""
        roles, sampler = self.roles, self.sampler
        for key in (*roles.image_keys, *([roles.label_key] if sampler.needs_label else [])):
            if key not in tensors:
                raise KeyError(f"{self._name} needs {key!r} to draw, but got only {list(tensors)}. Pass it too.")
        first = roles.image_keys[0]
        inputs = Inputs.from_tensors(tensors, None, first)
        for key in tensors.keys() - inputs.images.keys():
            require_voxels_of(tensors[first], tensors[key], repr(key))
            if sampler.needs_label and key == roles.label_key:
                raise ValueError(f"{self._name} needs a label image for its loss, but {key!r} holds points.")
        if sampler.model is not None:
            self._refuse_random_patch(tensors[first], repr(first))
            sampler.model.specification.located(Image.outline([inputs.images[key] for key in roles.image_keys]))
        return inputs

    def create_request(self, inputs: Inputs, decision: Decision, device: torch.device | None = None) -> DrawRequest:
        channels = tuple([inputs.images[key] for key in self.roles.image_keys])
        label, device = inputs.images.get(self.roles.label_key), device or self.device or channels[0].values.device
        return DrawRequest(channels, None if label is None else label.values, *decision, device)

    def draw_requests(self, requests: Sequence[DrawRequest]) -> list[Draw]:
        draws = self.drawer.draw(requests)
        for request, draw in zip(requests, draws):
            outcome = draw.details["outcome"]
            if outcome == "outlier":
                self._report_outlier(request.channels[0])
            if draw.details.get("strength", 1) < 1:
                self._counts.add("shrunk")
            if draw.fallback:
                self._counts.add("fallback")
            self._counts.add(outcome)
        return draws

    def create_recorder(self) -> Recorder:
        if not self.tracing:
            return Recorder(None)
        # MONAI matches records by id, and a worker's samples are inverted by the transform in the parent process.
        return Recorder(self.get_transform_info() | {TraceKeys.ID: self._parent_id or id(self)})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_parent_id": (self._parent_id or id(self)) if is_starting_a_worker() else None
        }

    def _read_for_draw(self, draw: Draw, tensors: Mapping[Hashable, Tensor]) -> Inputs:
        """Validate data that an existing draw is applied to."""
        if not isinstance(draw, Draw):
            raise TypeError(f"draw is a {type(draw).__name__}, but must be a Draw. Call apply(draw, data).")
        inputs = Inputs.from_tensors(tensors, draw.shape or (), None)
        for image in inputs.images.values():
            if draw.deformation is not None:
                image.require_grid(draw.grid or draw.deformation.input_grid, "the draw's image", draw.grid is not None)
            elif draw.patches and draw.shape:
                image.require_grid(Grid(draw.shape), "the draw's image", has_affine=False)
        return inputs

    def _apply(
        self, draw: Draw, inputs: Inputs, resampling: Mapping[Hashable, Resampling], boxes: Sequence[Box] | None = None
    ) -> list[dict[Hashable, Tensor]]:
        """Return the outputs by key for each of ``boxes``, or for the whole image."""
        samples: list[dict[Hashable, Tensor]] = [{} for _ in range(len(boxes) if boxes else 1)]
        by_device: dict[torch.device, dict[Hashable, Source]] = {}
        for key, image in inputs.images.items():
            device = self.device or image.values.device
            by_device.setdefault(device, {})[key] = create_source(image.values, resampling[key], draw, device)
        for device, sources in by_device.items():
            (outputs,) = apply_deformations([Application(sources, draw, boxes)], self.roles.image_keys, device)
            for sample, values in zip(samples, outputs):
                sample.update(zip(sources, values))
        for key in inputs.tensors.keys() - inputs.images.keys():
            for sample, points in zip(samples, warp_coordinates(inputs.tensors[key], draw, boxes)):
                sample[key] = copy_to_device(points, self.device or points.device)
        self.create_recorder().attach_metadata(samples, draw, inputs.tensors, inputs.images, resampling, boxes)
        return samples

    def _invert(self, data: Any, name: str) -> Tensor:
        if not isinstance(data, MetaTensor):
            raise TypeError(f"{name} is a {type(data).__name__}, which has no record to invert. Keep it a MetaTensor.")
        own_copy = MetaTensor(data.as_tensor()).copy_meta_from(data)
        own_copy.applied_operations = [
            record | {TraceKeys.ID: id(self)} if record.get(TraceKeys.ID, 0) == self._parent_id else record
            for record in own_copy.applied_operations
        ]
        return undone(own_copy, self.pop_transform(own_copy))

    def _refuse_random_patch(self, tensor: Tensor, name: str) -> None:
        for operation in getattr(tensor, "applied_operations", ()):
            earlier = str(operation.get(TraceKeys.CLASS_NAME))
            is_ours = "box" in operation.get(TraceKeys.EXTRA_INFO, ())
            if is_ours or (earlier.startswith("Rand") and "Crop" in earlier):
                raise ValueError(
                    f"{name} is a patch from {earlier}, but {self._name} needs the whole anatomy. "
                    "Place it before the random crop, straight after the deterministic preprocessing."
                )

    def _report_outlier(self, image: Image) -> None:
        case = f"'{image.source}'" if image.source else image.name
        if (case not in self._reported or image.values.is_cpu) and looks_like_a_label(image.values):
            raise ValueError(
                f"{self._name} takes {image.name} for the image, but it holds a label. Give one transform the keys of "
                "both the image and its label, and name the image in image_keys."
            )
        if case not in self._reported:
            self._reported.add(case)
            warnings.warn(
                f"{case} does not resemble the pool, so {self._name} cannot give it the pool's shapes. "
                "If counts['outlier'] keeps growing, give fit the same preprocessing as this pipeline.",
                stacklevel=2,
            )


def validate_sampler(sampler: BatchSampler) -> BatchSampler:
    if not isinstance(sampler, BatchSampler):
        raise TypeError(f"sampler is {sampler!r}, but must be an instance of a subclass of Sampler.")
    return sampler
