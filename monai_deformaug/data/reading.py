"""Reads whatever a user calls an image or a pool, through the user's own preprocessing."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from monai.data import Dataset, MetaTensor
from monai.transforms import (
    Compose,
    EnsureChannelFirst,
    EnsureChannelFirstd,
    LoadImage,
    LoadImaged,
    MapTransform,
    RandomizableTrait,
)
from monai.utils import TraceKeys, ensure_tuple
from torch import Tensor

from monai_deformaug.data import formats, nifti
from monai_deformaug.data.folders import listed_cases
from monai_deformaug.data.images import Image, as_tensor

MAX_CHANNELS = 16


class Reader:
    """Reads paths, arrays and data dicts through ``transform``, and loads files where that does not."""

    def __init__(self, transform: Callable[[Any], Any] | None, image_keys: Hashable | Sequence[Hashable]) -> None:
        self.image_keys = ensure_tuple(image_keys)
        steps = [] if transform is None else ensure_tuple(transform)
        if not all(callable(step) for step in steps):
            raise TypeError(f"transform is {transform!r}, but must be a MONAI transform or another callable.")
        self.steps = [_lenient(step) for step in Compose(steps).flatten().transforms]
        self.transform, self._verified = Compose(self.steps) if steps else None, set[Path]()
        for step in self.steps:
            if isinstance(step, RandomizableTrait):
                raise ValueError(f"transform holds {type(step).__name__}. Give only the deterministic preprocessing.")
        self.keys_read = {*self.image_keys, *(key for step in self.steps for key in getattr(step, "keys", ()))}

    def __call__(self, item: Any, name: str) -> Image:
        name = self.describe(item, name)
        tensors = self.tensors(item, name)
        image = Image.stack([Image.of(tensor, name) for tensor in tensors])
        return replace(image, unit_mm=_unit_mm(tensors[0], image))

    def tensors(self, item: Any, name: str) -> list[Tensor]:
        """One for each image key, with channels first and with its metadata."""
        with _reading(name, "Mend or remove it, or check that transform suits it."):
            data = self._preprocess(item)
        parts = [data[key] for key in self.image_keys] if isinstance(data, Mapping) else [data]
        return [_channel_first(as_tensor(part, name), name) for part in parts]

    def item_of(self, items: Sequence[Any], index: int) -> Any:
        """``items[index]``. A Dataset loads its files at this point, so they are verified first."""
        listed = items.data if isinstance(items, Dataset) and isinstance(items.data, list | tuple) else ()
        entry = listed[index] if len(listed) == len(items) else None
        with _reading(self.describe(entry, f"images[{index}]"), "Mend or remove it."):
            for value in [entry.get(key) for key in self.image_keys] if isinstance(entry, Mapping) else [entry]:
                self._verify(filter(os.path.exists, paths_in(value)))
            return items[index]

    def _verify(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._verified:
                verify_file(path)
                self._verified.add(path)

    def _has(self, *classes: type) -> bool:
        return any(isinstance(step, classes) for step in self.steps)

    def _load(self, value: Any) -> Any:
        paths = [path.expanduser() for path in paths_in(value)]
        self._verify(paths)
        if not paths or self._has(LoadImage, LoadImaged):
            return value
        return formats.load(paths, channel_first=not self._has(EnsureChannelFirst, EnsureChannelFirstd))

    def _preprocess(self, item: Any) -> Any:
        takes_dicts = self._has(MapTransform)
        if takes_dicts and not isinstance(item, Mapping):
            item = dict(zip(self.image_keys, [item]))
        if isinstance(item, Mapping):
            missing = [key for key in self.image_keys if key not in item]
            if missing and not takes_dicts:
                raise KeyError(f"it has the keys {list(item)} but not {missing}; set image_keys")
            item = {key: self._load(value) if key in self.keys_read else value for key, value in item.items()}
        else:
            item = self._load(item)
        if self.transform is None:
            return item
        data = self.transform(item)
        if isinstance(data, Mapping) and not all(key in data for key in self.image_keys):
            raise KeyError(f"after transform it has the keys {list(data)}, not {list(self.image_keys)}; set image_keys")
        return data

    def describe(self, item: Any, fallback: str) -> str:
        paths = paths_in(item.get(self.image_keys[0]) if isinstance(item, Mapping) else item)
        return f"'{paths[0]}'" if paths else fallback


class LoadFilesd(MapTransform):
    """Loads whatever a folder may hold, with channels first, and refuses damaged files."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        files = [key for key in self.key_iterator(data) if paths_in(data[key])]
        return {**data, **{key: Reader(None, key).tensors(data, f"'{paths_in(data[key])[0]}'")[0] for key in files}}


def read_case(case: Mapping[str, Any], transform: Callable[[Any], Any] | None) -> dict[Hashable, Any]:
    """The entries of a data dict as tensors on one grid. Errors name the files."""
    data: dict[Hashable, Any] = {}
    images = []
    for key in case:
        reader = Reader(transform, key)
        name = reader.describe(case, key)
        (data[key],) = reader.tensors(case, name)
        images.append(Image.of(data[key], name))
        images[-1].require_grid_of(images[0])
    return data


def pool_items(images: Any) -> Sequence[Any]:
    """What ``fit`` takes as ``images``, as something that has a length and can be indexed."""
    if isinstance(images, str | os.PathLike):
        return [case["image"] for case in listed_cases(Path(images))["training"]]
    if isinstance(images, Mapping) or not (hasattr(images, "__iter__") or hasattr(images, "__getitem__")):
        raise TypeError(f"images is a {type(images).__name__}, but must be a folder, a list of images or a Dataset.")
    return images if hasattr(images, "__getitem__") and hasattr(images, "__len__") else list(images)


def paths_in(value: Any) -> list[Path]:
    """The paths that a value consists of; none if it is anything else."""
    names = value if isinstance(value, list | tuple) else [value]
    return list(map(Path, names)) if all(isinstance(name, str | os.PathLike) for name in names) else []


def verify_file(path: Path) -> None:
    path = path.expanduser()
    path.stat()
    if nifti.is_nifti(path):
        nifti.verify(path)


def _lenient(step: Any) -> Any:
    """The pool has no labels, though the user's preprocessing may mention them."""
    if isinstance(step, MapTransform):
        step = copy.copy(step)
        step.allow_missing_keys = True
    return step


@contextmanager
def _reading(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"Could not read {name}: {_root_cause(error)} {fix}") from error


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if str(error).startswith("LoadImage cannot find a suitable reader"):
        return "it is damaged, or no installed reader knows its format."
    if isinstance(error, ModuleNotFoundError):
        return f"{error}."
    return f"{type(error).__name__}: {str(error).rstrip('.')}."


def _unit_mm(tensor: Tensor, image: Image) -> float | None:
    """None if the image began with pixels of size 1, which is what a picture gets, whatever resizing made of that."""
    if not (isinstance(tensor, MetaTensor) and image.has_affine):
        return None
    meta, history, ndim = tensor.meta, tensor.applied_operations, image.grid.ndim
    if "original_affine" in meta:
        steps = torch.as_tensor(meta["original_affine"])[:-1, :ndim].norm(dim=0)
        is_sized = not bool((steps == 1).all())
    else:
        first_size = history[0].get(TraceKeys.ORIG_SIZE) if history else None
        was_unit = first_size is not None and tuple(map(round, image.grid.extent_mm)) == tuple(first_size)
        is_sized = "spatial_shape" not in meta and not was_unit
    return nifti.unit_mm(meta) if is_sized else None


def _channel_first(tensor: Tensor, name: str) -> Tensor:
    """The first axis is the channels, unless there are only two axes or the tensor has exactly its file's shape."""
    file_shape = tensor.meta.get("spatial_shape", ()) if isinstance(tensor, MetaTensor) else ()
    if tensor.ndim == 2 or tuple(tensor.shape) == tuple(map(int, file_shape)):
        return tensor[None]
    if tensor.ndim > 2 and len(tensor) > MAX_CHANNELS:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}. Its first axis counts as channels, of which the limit is "
            f"{MAX_CHANNELS}. Put a channel axis first, with array[None] or EnsureChannelFirstd, or select channels."
        )
    return tensor
