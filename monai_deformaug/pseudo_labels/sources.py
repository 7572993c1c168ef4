"""The labelled cases, whose labels registration carries onto other images."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.pseudo_labels.classes import Classes
from monai_deformaug.pseudo_labels.vetting import Reliability
from monai_deformaug.pseudo_labels.votes import NO_VIEW, Votes
from monai_deformaug.registration.losses import correlation, local_contrast
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.spatial.separable import blur

MOST_VOTERS = 5
# In voxels of the finest axis.
_CONTRAST_SIGMA, _WINDOW_SIGMA = 4.0, 1.5
# A source's weight falls with these powers of its mismatch: around a voxel, and around all structures.
_LOCAL_POWER, _OVERALL_POWER, _MISMATCH_FLOOR = 2, 4, 0.1


class Sources:
    """``cases`` are named data dicts with a preprocessed ``"image"`` and ``"label"``."""

    def __init__(self, space: DeformationSpace, cases: Iterable[tuple[str, Mapping[Any, Tensor]]]) -> None:
        self.space, self.images, labels = space, list[Image](), []
        for name, case in cases:
            if "label" not in case:
                raise ValueError(f"{name} is among the labelled cases, but has no label. Give data dicts with both.")
            self.images.append(space.specification.located(Image.of(case["image"], name)))
            labels.append(case["label"].as_subclass(Tensor))
        self.classes = Classes(labels)
        self.numbers = [self.classes.numbers_of(label) for label in labels]
        self._cache_key = object()

    @cached_property
    def reliability(self) -> Reliability:
        """Measured by carrying the others' labels onto each labelled case."""
        if len(self.images) == 1:
            return Reliability.assumed(self.numbers[0], len(self.classes))
        tried = range(min(len(self.images), MOST_VOTERS + 1))
        trials = ((self.numbers[index], self.votes_on(self.images[index], without=index)) for index in tried)
        return Reliability.measured(trials, len(self.classes))

    @torch.no_grad()
    @without_autocast()
    def votes_on(self, image: Image, without: int | None = None) -> Votes:
        """Propagate the labels on the space's accelerator, if it has one. The result is on the image's device."""
        result_device, device = image.values.device, self.space.select_device(image.values)
        image = replace(self.space.specification.located(image), values=image.values.to(device))
        grid = self.space.specification.standard_grid(image.grid)
        per_voxel = [min(grid.spacing_mm) / step for step in grid.spacing_mm]
        nodes = grid.coarsened([_WINDOW_SIGMA * share for share in per_voxel]).shape
        target, carried, mismatches = _contrast(image.values, per_voxel), [], []
        for index in self._voters(image, without):
            source, numbers = self._get_source(index, device)
            deformation = self.space.register_images(source, image)
            warped, numbers = deformation.warp_all([source.values.float(), numbers], [1, "label"], ["border", NO_VIEW])
            squares = (_contrast(warped, per_voxel) - target).square().mean(0)
            mismatches.append(blur(squares, [_WINDOW_SIGMA * share for share in per_voxel], nodes))
            carried.append(numbers)
        numbers, local = torch.stack(carried), torch.stack(mismatches) + _MISMATCH_FLOOR
        near = blur(((numbers > 0) & (numbers != NO_VIEW)).any(0).float(), [3 * n for n in per_voxel], nodes) + 1e-6
        overall = (local * near).flatten(1).sum(1) / near.sum()
        weights = local**-_LOCAL_POWER * overall.view(-1, *[1] * len(nodes)) ** -_OVERALL_POWER
        # Two unrelated images of unit contrast differ by 2.
        return Votes(numbers, weights, float((1 - overall / 2).clamp(min=0).mean())).to(result_device)

    def _get_source(self, index: int, device: torch.device) -> tuple[Image, Tensor]:
        """Return a labelled image and its class indices on ``device``. The space's cache bounds the copies."""
        image, numbers = self.images[index], self.numbers[index]
        if image.values.device == numbers.device == device:
            return image, numbers
        values, numbers = self.space.cache.get_or_compute(
            (self._cache_key, index, device), lambda: (image.values.to(device), numbers.to(device)), shared=False
        )
        return replace(image, values=values), numbers

    def _voters(self, image: Image, without: int | None) -> list[int]:
        """All of a few sources, or those of many that look most like the image."""
        indices = [index for index in range(len(self.images)) if index != without]
        if len(indices) <= MOST_VOTERS:
            return indices
        target, scores = self.space.align(image).values[None], []
        for index in indices:
            source = self.space.align(self._get_source(index, target.device)[0]).values[None]
            scores.append(correlation(target[:, :-1], source[:, :-1], target[:, -1:] * source[:, -1:]))
        score_by_index = dict(zip(indices, torch.cat(scores).tolist()))
        return sorted(indices, key=score_by_index.__getitem__, reverse=True)[:MOST_VOTERS]


def _contrast(values: Tensor, per_voxel: list[float]) -> Tensor:
    values = values.float().nan_to_num(0, 0, 0)
    spread, mean = torch.std_mean(values, tuple(range(1, values.ndim)), keepdim=True)
    return local_contrast((values - mean) / (4 * spread + 1e-30), [_CONTRAST_SIGMA * share for share in per_voxel])
