"""Splits and repeats the items of a batch, without the cost of MONAI's own decollation of all metadata."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.data import MetaTensor, list_data_collate
from monai.utils import ImageMetaKey, TraceKeys
from torch import Tensor

Batch = Mapping[Hashable, Any] | Sequence[Mapping[Hashable, Any]]


def get_item_count(columns: Mapping[Hashable, Any], keys: Sequence[Hashable]) -> int:
    """Check that each of ``keys`` holds a collated tensor or a list, with equally many items."""
    for key in keys:
        values = columns[key]
        if not isinstance(values, list | tuple) and not (isinstance(values, Tensor) and values.ndim in (4, 5)):
            found = (
                f"has shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"is a {type(values).__name__}"
            )
            raise ValueError(
                f"{key!r} {found}, but DeformBatch needs a tensor (B, C, H, W) or (B, C, H, W, D), or a list of images."
            )
    counts = {key: len(columns[key]) for key in keys}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise ValueError(f"The batch has these numbers of items: {counts}. Every key needs the same, at least 1.")
    return counts[keys[0]]


def get_item(column: Any, index: int) -> Any:
    """Return one item. That of a collated ``MetaTensor`` has only the metadata that a transform reads."""
    if not isinstance(column, MetaTensor):
        return column[index]
    item = column.as_tensor()[index].as_subclass(MetaTensor).copy_meta_from(column, copy_attr=False)
    if column.is_batch:
        meta, history = column.meta, column.applied_operations[index]
        names = ("affine", "original_affine", ImageMetaKey.FILENAME_OR_OBJ)
        item.meta = {name: meta[name][index] for name in names if name in meta}
        item.applied_operations, item.is_batch = [] if history == TraceKeys.NONE else history, False
        item.clear_pending_operations()
    elif column.affine.ndim == 3:
        item.meta = column.meta | {"affine": column.affine[index]}
    return item


def collate_values(values: list[Any]) -> Any:
    """Collate as MONAI's loader does, except that arrays of different shapes, lists and other objects stay a list."""
    is_array = all(isinstance(value, Tensor | np.ndarray) for value in values)
    is_number = all(isinstance(value, int | float | np.number) for value in values)
    can_stack = is_array and len({(value.shape, value.dtype) for value in values}) == 1
    if can_stack and isinstance(values[0], np.ndarray) and values[0].dtype.kind not in "biuf":
        return [value.tolist() for value in values]
    return list_data_collate(values) if can_stack or is_number else values


def repeat_items(values: Any, item_count: int, repeat_count: int) -> Any:
    """Repeat each item of a collated value in place, as collating the patches of each item would."""
    if repeat_count == 1:
        return values
    if isinstance(values, Mapping):
        return {name: repeat_items(value, item_count, repeat_count) for name, value in values.items()}
    if isinstance(values, Tensor) and values.ndim and len(values) == item_count:
        return values.as_subclass(Tensor).repeat_interleave(repeat_count, 0)
    if not isinstance(values, list | tuple):
        return values
    # Torch's collation transposes lists: it gives one batch for each entry.
    if len(values) != item_count or all(isinstance(value, Tensor) and value.shape == (item_count,) for value in values):
        return [repeat_items(value, item_count, repeat_count) for value in values]
    return [value for value in values for _ in range(repeat_count)]
