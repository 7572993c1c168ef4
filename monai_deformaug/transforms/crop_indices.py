"""Keeps the indices that ``FgBgToIndicesd`` and ``ClassesToIndicesd`` stored true to the warped label."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.transforms.utils import map_binary_to_indices, map_classes_to_indices
from torch import Tensor

from monai_deformaug.data.images import as_tensor
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.transforms.keys import Resampling


def moved_crop_indices(
    data: Mapping[Hashable, Any], key: Hashable, warped: Tensor, deformation: Deformation, resampling: Resampling
) -> dict[Hashable, Any]:
    """New values for the entries of ``data`` that hold indices into ``data[key]``, under their default names."""
    label, moved = warped.as_subclass(Tensor), dict[Hashable, Any]()
    padding_mode = resampling.padding_mode if resampling.padding_mode in ("border", "reflection") else "zeros"

    def follow(old_sets: list[Any], new_sets: list[Tensor]) -> list[Any]:
        # Sets that were thinned or thresholded keep to the voxels that they held.
        if sum(map(len, old_sets)) < deformation.input_grid.numel:
            masks = deformation.warp(_masks(old_sets, deformation.input_grid.shape), "nearest", padding_mode)
            new_sets = [indices[mask.flatten()[indices]] for indices, mask in zip(new_sets, masks)]
        return [_in_form_of(old, new, label.shape[1:]) for old, new in zip(old_sets, new_sets)]

    names = [f"{key}_fg_indices", f"{key}_bg_indices"]
    if any(name in data for name in names):
        found = {name: indices for name, indices in zip(names, map_binary_to_indices(label)) if name in data}
        moved.update(zip(found, follow([data[name] for name in found], list(found.values()))))
    if (name := f"{key}_cls_indices") in data:
        moved[name] = follow(list(data[name]), map_classes_to_indices(label, len(data[name])))
    return moved


def _masks(index_sets: list[Any], shape: tuple[int, ...]) -> Tensor:
    masks = torch.zeros(len(index_sets), *shape, dtype=torch.bool)
    for mask, given in zip(masks, index_sets):
        indices = as_tensor(given, "The crop indices").as_subclass(Tensor).to("cpu", torch.int64)
        (mask.view(-1) if indices.ndim == 1 else mask)[tuple(torch.atleast_2d(indices.t()))] = True
    return masks


def _in_form_of(old: Any, flat: Tensor, shape: tuple[int, ...]) -> Any:
    """Flat or as rows of coordinates, and a tensor or an array."""
    new = flat if old.ndim == 1 else torch.stack(torch.unravel_index(flat, shape), dim=1)
    return new.to(old.device, old.dtype) if isinstance(old, Tensor) else new.numpy().astype(old.dtype)
