"""Deforms a whole training batch in one pass, on the device where the network trains."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import ImageMetaKey
from torch import Tensor

from monai_deformaug.spatial.warp_job import Box
from monai_deformaug.transforms.application import Application, apply_to_batch, create_batch_sources, create_source
from monai_deformaug.transforms.base import Inputs
from monai_deformaug.transforms.collation import Batch, collate_values, get_item, get_item_count, repeat_items
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.records import change_affine, describe_draw, get_grid_changes
from monai_deformaug.utils.devices import validate_device


class DeformBatch:
    """Deforms all items of a batch at once, on the training device. Each gets the sample that ``transform`` would give.

    A batch is a dict of collated tensors, or a list of data dicts. Its items are whole images. They may differ in shape
    if ``transform`` has a ``crop``; the result is then one batch of all the patches, item by item. Call it in a plain
    loop, or pass it to a MONAI trainer as ``prepare_batch``.
    """

    def __init__(self, transform: RandDeformd) -> None:
        if not isinstance(transform, RandDeformd):
            raise TypeError(f"transform is {transform!r}, but must be one of our dictionary transforms.")
        if transform.patches is not None and set(transform.patches.crop.keys) != set(transform.keys):
            raise ValueError(
                f"transform has the keys {list(transform.keys)} and its crop has {list(transform.patches.crop.keys)}, "
                "but DeformBatch needs the same in both."
            )
        self.transform = transform

    def __call__(
        self, batch: Batch, device: Any = None, non_blocking: bool = False, **to_options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the deformed image channels, and the label."""
        deformed, roles = self.apply(batch, device, non_blocking, **to_options), self.transform.roles
        images = [deformed[key] for key in roles.image_keys]
        return images[0] if len(images) == 1 else torch.cat(images, dim=1), deformed.get(roles.label_key)

    def apply(
        self, batch: Batch, device: Any = None, non_blocking: bool = False, **to_options: Any
    ) -> dict[Hashable, Any]:
        """Return a new batch on ``device``, with every key of the transform deformed and recorded.

        By default the device is the transform's, or else the batch's. ``to_options`` are passed to ``Tensor.to``.
        """
        transform, columns = self.transform, _convert_to_columns(batch)
        keys, patches = list(transform.key_iterator(columns)), transform.patches
        count = get_item_count(columns, keys)
        guide_keys = [] if patches is None else [patches.guide_key, getattr(patches.crop, "image_key", None)]
        index_keys = [] if patches is None else patches.index_keys
        read_keys = [key for key in columns if key in (*keys, *guide_keys, *index_keys)]
        items = [{key: get_item(columns[key], index) for key in read_keys} for index in range(count)]
        inputs = [transform.read_inputs(transform.get_tensors(item)) for item in items]
        if missing := [key for key in keys if any(key not in item.images for item in inputs)]:
            raise ValueError(f"{missing} hold points or boxes, but DeformBatch takes only images.")
        device = transform.device if device is None else validate_device(device)
        device = device or inputs[0].images[keys[0]].values.device
        draws = transform.draw_requests([transform.create_next_request(*pair, device) for pair in zip(inputs, items)])

        sources = {}
        for key in keys:
            tensors, resampling = [item.images[key].values for item in inputs], transform.roles.resampling[key]
            if patches is None and isinstance(columns[key], Tensor):
                # One transfer for all items. A copy to the host must block, since it is read at once.
                values = columns[key].as_subclass(Tensor).detach()
                values = values.to(device, non_blocking=non_blocking and device.type != "cpu")
                sources[key] = create_batch_sources(values, resampling, tensors[0])
            else:
                sources[key] = [create_source(item, resampling, draw, device) for item, draw in zip(tensors, draws)]
        rows = zip(draws, *sources.values())
        applications = [Application(dict(zip(keys, row)), draw, draw.patches) for draw, *row in rows]
        outputs = apply_to_batch(applications, transform.roles.image_keys, device)

        patch_count = 1 if patches is None else patches.patch_count
        others = {key: values for key, values in columns.items() if key not in (*keys, *index_keys)}
        if not isinstance(batch, Mapping):
            others = {key: collate_values(values) for key, values in others.items()}
        result = {key: repeat_items(values, count, patch_count) for key, values in others.items()}
        for key, values in zip(keys, outputs):
            result[key] = self._attach_metadata(values.to(**to_options), key, columns[key], inputs, draws)
        return result

    def _attach_metadata(
        self, values: Tensor, key: Hashable, column: Any, inputs: Sequence[Inputs], draws: Sequence[Draw]
    ) -> Tensor:
        originals: list[Any] = [item.tensors[key] for item in inputs]
        if not all(isinstance(original, MetaTensor) for original in originals):
            return values
        recorder, resampling = self.transform.create_recorder(), self.transform.roles.resampling[key]
        affines, histories = [], []
        for original, item, draw in zip(originals, inputs, draws):
            boxes: Sequence[Box] | None = draw.patches
            changes, image = get_grid_changes(draw, boxes), item.images[key]
            affines.append(change_affine(original, np.eye(len(image.shape) + 1)[None] if changes is None else changes))
            for description in describe_draw(draw, image, boxes):
                histories.append(
                    original.applied_operations + recorder.create_records(description, image.shape, resampling)
                )
        patch_count = len(values) // len(draws)
        if isinstance(column, MetaTensor) and column.is_batch:
            meta = column.meta
        else:
            names = [name for name in originals[0].meta if all(name in item.meta for item in originals)]
            meta = {name: collate_values([item.meta[name] for item in originals]) for name in names}
        output = values.as_subclass(MetaTensor).copy_meta_from(originals[0], copy_attr=False)
        output.meta = repeat_items(meta, len(draws), patch_count) | {
            "affine": torch.from_numpy(np.concatenate(affines))
        }
        if self.transform.patches is not None and self.transform.patches.returns_list:
            output.meta[ImageMetaKey.PATCH_INDEX] = torch.arange(patch_count).repeat(len(draws))
        output.applied_operations, output.is_batch = histories, True
        output.clear_pending_operations()
        return output


def _convert_to_columns(batch: Batch) -> Mapping[Hashable, Any]:
    if isinstance(batch, Mapping):
        return batch
    if not isinstance(batch, list | tuple) or not batch or not all(isinstance(item, Mapping) for item in batch):
        raise TypeError(
            f"The batch is a {type(batch).__name__}, but must be a dict, as MONAI's DataLoader gives, "
            "or a non-empty list of data dicts."
        )
    if any(item.keys() != batch[0].keys() for item in batch):
        raise ValueError(f"The items of the batch have the keys {[list(item) for item in batch]}, which differ.")
    return {key: [item[key] for item in batch] for key in batch[0]}
