"""What both fitted models do: align a new image, remember it, and live in a file."""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from monai_deformaug.data.archive import load_state, save_state
from monai_deformaug.data.files import PathLike
from monai_deformaug.data.images import Image
from monai_deformaug.registration.atlas import AlignedImage, Atlas
from monai_deformaug.registration.content_key import get_content_keys
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.specification import InputSpecification
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import Grid
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.utils.arguments import checked_integer
from monai_deformaug.utils.cache import BoundedCache
from monai_deformaug.utils.devices import CPU, validate_device
from monai_deformaug.utils.pickling import ByValue
from monai_deformaug.utils.serialization import convert_from_state, convert_to_state

DEFAULT_CACHE_BYTES = 2**30


class FittedModel(ABC):
    """The base of `DeformationSpace` and `PADDITTemplate`.

    A model keeps a replica of its tensors on each device that has needed them, and always one on the CPU, so a forked
    loader worker never touches an accelerator. All replicas share one cache.

    Attributes:
        flow: turns the model's fields into displacements, both on its lattice ``flow.grid`` in atlas space.
        device: where its public tensors are. `to` changes it.
    """

    # Each has a method `to(device)`.
    _DEVICE_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("atlas", "predictor")

    def __init__(self, specification: InputSpecification, atlas: Atlas, predictor: Predictor) -> None:
        self.specification, self.atlas, self.device = specification, atlas.to(CPU), CPU
        self.predictor = predictor.cpu().requires_grad_(False)
        self.predictor.zero_grad()
        self.predictor.graphs.clear()
        self.objective, self.flow = predictor.objective, predictor.objective.flow
        self.cache = BoundedCache(DEFAULT_CACHE_BYTES)
        self._replicas: dict[torch.device, dict[str, Any]] = {}

    def to(self, device: torch.device | str) -> Self:
        """Move the model to ``device`` in place, and return it.

        ``register`` and label propagation then run there, also for images on the CPU. A transform needs no such call:
        it uses the model on the device of its data.
        """
        vars(self).update(vars(self.get_replica(validate_device(device))))
        return self

    def get_replica(self, device: torch.device) -> Self:
        """Return this model with its tensors on ``device``. They are copied there once."""
        if device == self.device:
            return self
        self._replicas.setdefault(self.device, {name: getattr(self, name) for name in self._DEVICE_ATTRIBUTES})
        if device not in self._replicas:
            with torch.inference_mode(False), without_autocast():
                self._replicas[device] = {
                    name: (copy.deepcopy(value) if isinstance(value, nn.Module) else value).to(device)
                    for name, value in self._replicas[CPU].items()
                }
        replica = object.__new__(type(self))
        vars(replica).update(vars(self), **self._replicas[device], device=device)
        return replica

    def select_device(self, values: Tensor) -> torch.device:
        """Return where to register an image with these values: on the model's accelerator, or else where they are."""
        return values.device if self.device == CPU else self.device

    def save(self, path: PathLike) -> None:
        """Write one file that stands alone. It holds none of the pool's scans, unless it is a pairwise space."""
        model = self.get_replica(CPU)
        shared = {
            "specification": convert_to_state(model.specification),
            "atlas": model.atlas.state(),
            "predictor": model.predictor.state(),
        }
        save_state(path, type(self).__name__, shared | model._state())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a saved model. No code in the file runs."""
        return load_one_of(path, cls)

    @classmethod
    def resolve(cls, given: Self | PathLike, name: str) -> Self:
        """The argument ``name``, which is a model or the path of a saved one."""
        if isinstance(given, str | os.PathLike):
            return cls.load(given)
        if not isinstance(given, cls):
            raise TypeError(
                f"{name} is a {type(given).__name__}, but must be a fitted {cls.__name__} or the path of a saved one."
            )
        return given

    @property
    def cache_bytes(self) -> int:
        """The limit on what each process caches for this model, summed over the host and all devices."""
        return self.cache.max_bytes

    @cache_bytes.setter
    def cache_bytes(self, limit: int) -> None:
        self.cache.max_bytes = checked_integer("cache_bytes", limit, 0)

    def align(
        self, *channels: Image, device: torch.device | None = None, content_keys: Sequence[str] | None = None
    ) -> AlignedImage:
        """Return an image in atlas space. It is aligned once, and recognised by its content after that.

        Args:
            channels: images on one grid, whose channels are registered together.
            device: where to align it and keep the result; by default `select_device`.
            content_keys: `get_content_keys` of the channels, if the caller has them.
        """
        outline = self.specification.located(Image.outline(channels))
        device = device or self.select_device(outline.values)
        content_keys = content_keys or get_content_keys([image.values for image in channels])
        # The device and the thread count decide the last bits of the result.
        key = *content_keys, outline.grid.key, device, torch.get_num_threads()

        @without_autocast()
        def compute_alignment() -> AlignedImage:
            image = replace(outline, values=Image.stack(channels).values.to(device))
            reduced, standard = self.specification.reduce(image)
            atlas = self.get_replica(device).atlas
            return replace(atlas.align(reduced, image.grid, standard, self.specification.spline_order), key=key)

        return self.cache.get_or_compute(key, compute_alignment)

    def get_or_compute[Value](self, image: AlignedImage, name: Hashable, compute: Callable[[], Value]) -> Value:
        """Cache ``compute()``, which must depend only on this model, ``image`` and ``name``."""
        return self.cache.get_or_compute((image.key, name), compute)

    def deformation(
        self, image: AlignedImage, displacement_mm: Tensor, pose: Tensor | None = None, lattice: Grid | None = None
    ) -> Deformation:
        """A displacement in atlas space, on ``lattice`` or ``flow.grid``, as a deformation of the image's own grid.

        With ``pose``, the result lies in that pose instead of the image's own.
        """
        poses = None if pose is None else pose[None]
        fields, matrices = image.placement.convert_displacements(
            displacement_mm[None], lattice or self.flow.grid, poses
        )
        return Deformation(fields[0], image.placement.grid, matrix=matrices[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing in a fitted model changes, and copies should share its cache

    def __getstate__(self) -> tuple[ByValue, BoundedCache]:
        return ByValue(vars(self.get_replica(CPU)), _replicas={}, cache=None), self.cache

    def __setstate__(self, state: tuple[dict[str, Any], BoundedCache]) -> None:
        vars(self).update(state[0], cache=state[1])

    @without_autocast()
    def _predict(self, moving: Tensor, fixed: Tensor) -> Tensor:
        """The field of one pair. In a batch, its last bits would depend on the other pairs."""
        return self.get_replica(moving.device).predictor.predict(moving[None], fixed[None].to(moving.device))[0]

    @abstractmethod
    def _state(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def _from_state(
        cls, state: dict[str, Any], specification: InputSpecification, atlas: Atlas, predictor: Predictor
    ) -> Self: ...


@torch.inference_mode(False)
@without_autocast()
def load_one_of[Model: FittedModel](path: PathLike, *classes: type[Model]) -> Model:
    def builder(model_class: type[Model]) -> Callable[[dict[str, Any]], Model]:
        return lambda state: model_class._from_state(
            _finite(state),
            convert_from_state(InputSpecification, state["specification"]),
            Atlas.from_state(state["atlas"]),
            Predictor.from_state(state["predictor"]),
        )

    return load_state(path, {model_class.__name__: builder(model_class) for model_class in classes})


def _finite(state: dict[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        if isinstance(value, dict):
            _finite(value)
        elif isinstance(value, Tensor) and value.is_floating_point() and not value.isfinite().all():
            raise RuntimeError(f"{name} is not finite")
    return state
