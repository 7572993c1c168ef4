"""Reads images together with their labels, where they have any."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.data import Dataset
from torch import Tensor

from monai_deformaug.data.folders import listed_cases
from monai_deformaug.data.images import Image
from monai_deformaug.data.reading import Reader, pool_items


class CaseReader:
    """Gives each case a name, an ``"image"`` with the channels of all image keys, and perhaps a ``"label"``."""

    def __init__(
        self, transform: Callable[[Any], Any] | None, image_keys: Hashable | Sequence[Hashable], label_key: Hashable
    ) -> None:
        self.label_key, self.images = label_key, Reader(transform, image_keys)
        self._both = Reader(transform, [*self.images.image_keys, label_key])

    def __call__(self, items: Sequence[Any], index: int, with_label: bool = True) -> tuple[str, dict[Hashable, Tensor]]:
        item = self.images.item_of(items, index)
        described = self.images.describe(item, f"case {index + 1}")
        has_label = with_label and isinstance(item, Mapping) and self.label_key in item
        if isinstance(item, Mapping) and not has_label:
            item = {key: value for key, value in item.items() if key != self.label_key}
        tensors = (self._both if has_label else self.images).tensors(item, described)
        first = Image.of(tensors[0], described)
        for tensor in tensors[1:]:
            Image.of(tensor, "its label or another channel").require_grid_of(first)
        label: dict[Hashable, Tensor] = {"label": tensors.pop()} if has_label else {}
        image = tensors[0] if len(tensors) == 1 else torch.cat([tensor.float() for tensor in tensors])
        return Path(first.source).name if first.source else described, {"image": image, **label}

    def entry(self, items: Sequence[Any], index: int) -> dict[Hashable, Any]:
        """A case as the user listed it, before any loading, as a data dict without a label."""
        listed = items.data if isinstance(items, Dataset) and len(items.data) == len(items) else items
        item = listed[index]
        if not isinstance(item, Mapping):
            return {self.images.image_keys[0]: item}
        return {key: value for key, value in item.items() if key != self.label_key}


def listed_items(cases: Any, name: str) -> Sequence[Any]:
    """As `pool_items`, but a data set's folder gives its labels too."""
    items = listed_cases(Path(cases))["training"] if isinstance(cases, str | os.PathLike) else pool_items(cases)
    if len(items) == 0:
        raise ValueError(f"{name} holds no image. Give a folder of images, or a list of files or data dicts.")
    return items
