"""Decides which keys are images and how each key is resampled."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from monai_deformaug.spatial.padding import validate_padding_mode
from monai_deformaug.spatial.resampling import LABEL_MODE, spline_order
from monai_deformaug.transforms.labels import holds_shares, looks_like_classes, sums_to_one

Keys = Hashable | Sequence[Hashable]
Modes = str | int | Sequence[str | int] | None
PaddingModes = str | float | Sequence[str | float]

_MODE_NAMES = {0: "nearest", 1: "bilinear", 3: "bicubic"}


class Resampling(NamedTuple):
    """What the user asked for one key."""

    mode: str
    padding_mode: str | float
    is_image: bool

    @classmethod
    def checked(cls, mode: Any, padding_mode: Any, is_image: bool) -> Resampling:
        return cls(_MODE_NAMES[spline_order(mode)], validate_padding_mode(padding_mode), is_image)

    def for_values(self, values: Tensor) -> tuple[str, Any]:
        """The mode and padding that do what was asked and keep a label valid."""
        mode: str = self.mode
        padding: Any = self.padding_mode
        if self.is_image:
            return mode, padding
        if mode != "nearest":
            can_be_soft = len(values) > 1 and values.is_floating_point()
            if not can_be_soft and looks_like_classes(values):
                mode = LABEL_MODE
            elif holds_shares(values):
                mode = "bilinear"  # a cubic would overshoot 0 and 1
        if padding == "background":
            padding = "zeros"
        if padding in ("zeros", 0) and sums_to_one(values):
            padding = (1, *[0] * (len(values) - 1))  # background, where all zeros would be no class
        return mode, padding


@dataclass(frozen=True)
class Roles:
    image_keys: tuple[Hashable, ...]
    label_key: Hashable | None
    resampling: dict[Hashable, Resampling]

    @classmethod
    def assign(
        cls, keys: Any, image_keys: Any, label_key: Hashable | None, mode: Any, padding_mode: Any, image_mode: str
    ) -> Roles:
        ordered, names = not isinstance(keys, set | frozenset), _as_tuple(keys)
        if len(set(names)) != len(names):
            raise ValueError(f"keys is {list(names)}, which names a key twice. List each once.")
        if isinstance(image_keys, set | frozenset) and len(image_keys) > 1:
            raise ValueError("image_keys is a set, which gives the channels no order. Pass a list.")
        images = _default_images(names, label_key, ordered) if image_keys is None else _as_tuple(image_keys)
        others = [key for key in names if key not in images]
        if label_key is None and others:
            label_key = "label" if "label" in others else others[0] if len(others) == 1 else None
        if not images or not set(images) <= set(names):
            raise ValueError(f"image_keys is {list(images)}, but must name at least one of the keys {list(names)}.")
        if label_key is not None and label_key not in others:
            raise ValueError(f"label_key is {label_key!r}, but must be one of the keys that are not images: {others}.")

        def one_each(name: str, value: Any, for_others: Any) -> list[Any]:
            if not isinstance(value, list | tuple):
                return [value if key in images else for_others for key in names]
            if not ordered and len(names) > 1:
                raise ValueError(f"keys is a set, which has no order to match {name}={value!r} with. Pass a list.")
            if len(value) != len(names):
                raise ValueError(f"{name} has {len(value)} value(s) for the keys {list(names)}. Give one, or one each.")
            return list(value)

        # A lone mode or fill value is meant for the images: in a label it would invent classes.
        modes = one_each("mode", image_mode if mode is None else mode, "nearest")
        paddings = one_each("padding_mode", padding_mode, padding_mode if isinstance(padding_mode, str) else "zeros")
        resampling = {key: Resampling.checked(m, p, key in images) for key, m, p in zip(names, modes, paddings)}
        return cls(images, label_key, resampling)


def _as_tuple(keys: Any) -> tuple[Hashable, ...]:
    return tuple(keys) if isinstance(keys, list | tuple | set | frozenset) else (keys,)


def _default_images(names: Sequence[Hashable], label_key: Hashable | None, ordered: bool) -> tuple[Hashable, ...]:
    candidates = [key for key in names if key != ("label" if label_key is None else label_key)]
    if "image" in candidates:
        return ("image",)
    if len(names) <= 2 and (len(candidates) == 1 or (candidates and ordered)):
        return (candidates[0],)
    raise ValueError(
        f"Cannot tell which of the keys {list(names)} are images. Pass image_keys: those are registered and "
        "interpolated, and every other key is looked up nearest-neighbour."
    )
