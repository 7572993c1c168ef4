"""Chooses patches of deformed images as MONAI's random croppers would, without computing those images."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import transforms
from monai.utils import ensure_tuple_rep, fall_back_tuple
from torch import Tensor

from monai_deformaug.data.images import as_tensor
from monai_deformaug.spatial.node_fields import estimate_preimages
from monai_deformaug.spatial.precision import in_float64
from monai_deformaug.spatial.warp_job import Box
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.sampler import Parameters
from monai_deformaug.transforms.voxel_sampling import (
    convert_to_coordinates,
    get_stratified_fractions,
    sample_class_voxels,
)
from monai_deformaug.utils.devices import copy_to_device

Cropper = Any

_BY_POSITION = (transforms.RandSpatialCropd, transforms.RandScaleCropd, transforms.RandSpatialCropSamplesd)
_BY_CONTENT = (transforms.RandCropByPosNegLabeld, transforms.RandCropByLabelClassesd, transforms.RandWeightedCropd)
_TOTAL_CANDIDATES, _MIN_CANDIDATES_PER_CLASS = 2**16, 2**11
_ITERATION_COUNT = 12


class Candidates(NamedTuple):
    """Flat voxel ``indices`` ``(classes, count)`` on a device, and the probability of each class on the host."""

    indices: Tensor
    probabilities: np.ndarray


class PatchSampler:
    """A cropper that goes by content has its centres drawn in the input and then moved by the deformation.

    Attributes:
        index_keys: the keys of indices that the cropper would take from a data dict.
        patch_count: how many patches one sample gives.
        returns_list: whether the cropper returns a list of data dicts, and not one.
    """

    def __init__(self, crop: Cropper) -> None:
        if not isinstance(crop, _BY_POSITION + _BY_CONTENT):
            names = ", ".join(kind.__name__ for kind in _BY_POSITION + _BY_CONTENT)
            raise TypeError(f"crop is {crop!r}, but must be one of {names}. Put any other after this transform.")
        self.crop, self.returns_list = crop, hasattr(crop.cropper, "num_samples")
        self.patch_count = crop.cropper.num_samples if self.returns_list else 1
        options = ("fg_indices_key", "bg_indices_key", "indices_key")
        self.index_keys = [getattr(crop, name) for name in options if hasattr(crop, name)]
        self.guide_key = getattr(crop, "w_key", None) or getattr(crop, "label_key", None)

    def get_guides(self, data: Mapping[Hashable, Any]) -> tuple[bool, list[Tensor]]:
        """Return whether ``data`` has precomputed indices, and the plain tensors that decide the centres."""
        if self.guide_key is None:
            return False, []
        if self.guide_key not in data:
            raise KeyError(f"crop places its patches by {self.guide_key!r}, but the data has only {list(data)}.")
        guides = [data.get(key) for key in self.index_keys]
        has_indices = bool(guides) and all(indices is not None for indices in guides)
        if not has_indices:
            image_key = getattr(self.crop, "image_key", None)
            guides = [data[self.guide_key], *([data[image_key]] if image_key in data else [])]
        elif isinstance(self.crop, transforms.RandCropByLabelClassesd):
            guides = list(guides[0])  # type: ignore[arg-type]
        return has_indices, [
            g if type(g) is Tensor else as_tensor(g, "The guide of crop").as_subclass(Tensor) for g in guides
        ]

    def get_settings(self) -> Hashable:
        """Return what `find_candidates` depends on, apart from its arguments."""
        names = ("spatial_size", "pos_ratio", "ratios", "num_classes", "image_threshold", "max_samples_per_class")
        return repr([getattr(self.crop.cropper, name, None) for name in names])

    def find_candidates(self, has_indices: bool, guides: Sequence[Tensor], device: torch.device) -> Candidates:
        """Return evenly spread voxels of each class that the cropper draws centres from, on ``device``."""
        cropper = self.crop.cropper
        if isinstance(self.crop, transforms.RandWeightedCropd):
            indices = _sample_weighted_voxels(guides[0][0], cropper.spatial_size)
            return Candidates(copy_to_device(indices[None], device), np.ones(1))
        groups = _thin_indices(guides) if has_indices else self._find_class_voxels(*guides)
        is_binary = isinstance(self.crop, transforms.RandCropByPosNegLabeld)
        ratios = [cropper.pos_ratio, 1 - cropper.pos_ratio] if is_binary else cropper.ratios
        ratios = np.ones(len(groups)) if ratios is None else np.array(ratios, np.float64).ravel()
        if len(ratios) != len(groups) or (ratios < 0).any():
            raise ValueError(f"crop has the ratios {ratios.tolist()}, but needs {len(groups)} that are not negative.")
        is_present = np.array([group is not None for group in groups])
        if ratios[~is_present].any() and getattr(cropper, "warn", True):
            names = ["foreground", "background"] if is_binary else [f"class {index}" for index in range(len(groups))]
            absent = [name for name, group, ratio in zip(names, groups, ratios) if group is None and ratio]
            warnings.warn(f"crop finds no voxel of {', '.join(absent)}, so no patch is centred there.", stacklevel=2)
        ratios = np.ones(1) if is_binary and is_present.sum() == 1 else ratios[is_present]
        if not ratios.any():
            raise ValueError("crop finds no voxel of a class with a positive ratio to centre a patch on.")
        indices = torch.stack([group for group in groups if group is not None]).int()
        return Candidates(copy_to_device(indices, device), ratios / ratios.sum())

    def choose_boxes(
        self,
        generator: BatchGenerator,
        candidates: Candidates | None,
        shapes: tuple[tuple[int, ...], tuple[int, ...]],
        parameters: Parameters | None,
    ) -> list[tuple[Box, ...]]:
        """Return the boxes of each draw. ``shapes`` are the output's and the input's; ``parameters`` move centres."""
        shape = np.array(shapes[0])
        if candidates is None:
            starts, sizes = self._choose_by_position(generator, shapes[0])
        else:
            sizes = np.array(fall_back_tuple(self.crop.cropper.spatial_size, shapes[0]))
            if (sizes > shape).any() and not getattr(self.crop.cropper, "allow_smaller", True):
                raise ValueError(
                    f"crop has the spatial_size {tuple(sizes.tolist())}, which is larger than the image size "
                    f"{shapes[0]}. Pad the image first, or give the cropper allow_smaller=True."
                )
            sizes = np.minimum(sizes, shape)
            centres = self._choose_centres(generator, candidates, shapes, parameters)
            starts = (centres - sizes // 2).clip(0, shape - sizes)
        ends = zip(starts.tolist(), (starts + sizes).tolist())
        return [tuple(tuple(map(slice, *box)) for box in zip(*draw_ends)) for draw_ends in ends]

    def _choose_centres(
        self,
        generator: BatchGenerator,
        candidates: Candidates,
        shapes: tuple[tuple[int, ...], tuple[int, ...]],
        parameters: Parameters | None,
    ) -> np.ndarray:
        """Return ``(draws, patches, ndim)`` voxels of the output."""
        indices, probabilities = candidates
        classes = probabilities.cumsum()[:-1].searchsorted(generator.draw_uniform(self.patch_count), side="right")
        selection = classes * indices.shape[1] + generator.draw_integers(indices.shape[1], self.patch_count)
        centres = convert_to_coordinates(indices.flatten()[copy_to_device(selection, indices.device)], shapes[1], 1)
        if parameters is not None:
            fields, matrices = parameters
            inverses = copy_to_device(torch.linalg.inv(matrices), fields.device, fields.dtype)
            centres = copy_to_device(centres, fields.device)
            centres = estimate_preimages(fields, inverses, shapes[0], centres, _ITERATION_COUNT)
        return centres.cpu().numpy().round().astype(np.int64).transpose(0, 2, 1)

    def _choose_by_position(self, generator: BatchGenerator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        cropper = self.crop.cropper.cropper if self.returns_list else self.crop.cropper
        if isinstance(cropper, transforms.RandScaleCrop):
            scales = (ensure_tuple_rep(s, len(shape)) for s in (cropper.roi_scale, cropper.max_roi_scale or 1))
            limits: list[Any] = [[math.ceil(s * size) for s, size in zip(scale, shape)] for scale in scales]
        else:
            limits = [cropper.roi_size, shape if cropper.max_roi_size is None else cropper.max_roi_size]
        sizes, max_sizes = (np.array(fall_back_tuple(size, shape)) for size in limits)
        size_fractions, start_fractions = generator.draw_uniform(2, self.patch_count, len(shape)).swapaxes(0, 1)
        if cropper.random_size:
            if (sizes > max_sizes).any():
                raise ValueError(f"crop's minimum size {sizes.tolist()} exceeds its maximum, {max_sizes.tolist()}.")
            sizes = sizes + (size_fractions * (max_sizes - sizes + 1)).astype(np.int64)
        sizes = np.broadcast_to(np.minimum(sizes, shape), start_fractions.shape)
        if cropper.random_center:
            return (start_fractions * (shape - sizes + 1)).astype(np.int64), sizes
        return np.array(shape) // 2 - sizes // 2, sizes

    def _find_class_voxels(self, label: Tensor, image: Tensor | None = None) -> list[Tensor | None]:
        """Return candidates for each of the cropper's classes, or None for one that is absent."""
        cropper = self.crop.cropper
        is_allowed = None if image is None else (image > cropper.image_threshold).any(0).to(label.device)
        # Each map is searched once for the values in its list.
        maps: list[tuple[Tensor, Sequence[int]]]
        if isinstance(self.crop, transforms.RandCropByPosNegLabeld):
            is_foreground = label[1:].bool().any(0) if len(label) > 1 else label[0].bool()
            classes = is_foreground.view(torch.int8)
            maps = [(classes if is_allowed is None else classes - (~(is_allowed | is_foreground)).char(), [1, 0])]
        elif len(label) > 1:
            maps = [(channel.bool() if is_allowed is None else channel.bool() & is_allowed, [1]) for channel in label]
        elif cropper.num_classes is None:
            raise ValueError("crop needs num_classes for a label that is not one-hot.")
        else:
            classes = label[0] if is_allowed is None else label[0].float().masked_fill(~is_allowed, -1)
            maps = [(classes, range(cropper.num_classes))]
        count = _get_candidate_count(sum(len(values) for _, values in maps))
        count, groups = min(count, getattr(cropper, "max_samples_per_class", None) or count), list[Tensor | None]()
        for classes, class_values in maps:
            values, indices = sample_class_voxels(classes, lambda _: count)
            groups += map(dict(zip(values.tolist(), indices)).get, class_values)
        return groups


def _get_candidate_count(class_count: int) -> int:
    return max(_TOTAL_CANDIDATES // class_count, _MIN_CANDIDATES_PER_CLASS)


def _thin_indices(groups: Sequence[Tensor]) -> list[Tensor | None]:
    fractions = get_stratified_fractions(_get_candidate_count(len(groups)))
    return [
        group[copy_to_device((fractions * len(group)).astype(np.int64), group.device)] if len(group) else None
        for group in groups
    ]


def _sample_weighted_voxels(weights: Tensor, spatial_size: Any) -> Tensor:
    """As in MONAI: only where a whole patch fits, and uniformly if the weights have no positive finite sum."""
    shape, patch_shape = weights.shape, fall_back_tuple(spatial_size, weights.shape)
    starts = [min(length, size) // 2 for length, size in zip(patch_shape, shape)]
    valid = weights[*(slice(a, a + max(size - length, 1)) for a, length, size in zip(starts, patch_shape, shape))]
    flat = in_float64(valid.flatten())
    # Integers, because CUDA has no deterministic cumulative sum of floats.
    flat = flat - flat.min().clamp(max=0)
    sums = (flat * (2**52 / flat.sum())).nan_to_num(0, 0, 0).long().cumsum(0)
    sums = sums if sums[-1] > 0 else torch.arange(1, len(sums) + 1, device=sums.device)
    fractions = copy_to_device(get_stratified_fractions(_TOTAL_CANDIDATES // 2), sums.device)
    indices = torch.searchsorted(sums, (fractions * sums[-1]).long(), right=True)
    flat_indices = torch.zeros_like(indices)
    for coordinate, start, size in zip(convert_to_coordinates(indices, valid.shape, 0).long(), starts, shape):
        flat_indices = flat_indices * size + coordinate + start
    return flat_indices.int()
