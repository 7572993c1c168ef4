"""What a space keeps of its pool in place of the scans: a sharp atlas, and each member's field to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from monai_deformaug.registration.atlas import Packed, unpacked
from monai_deformaug.registration.averaging import anonymous_mean, filled
from monai_deformaug.registration.brightness import regional_brightness
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.spatial.separable import blur
from monai_deformaug.utils.batching import split_into_batches
from monai_deformaug.utils.process_group import ProcessGroup

_ROUNDS = 2
_MAX_IMAGES = 48


@torch.no_grad()
def sharp_atlas(predictor: Predictor, pool: Packed, mean: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the pool after registration, and the spread of its regional brightness on the flow's lattice."""
    objective, lattice = predictor.objective, predictor.objective.flow.grid
    chosen = torch.linspace(0, len(pool) - 1, min(len(pool), _MAX_IMAGES)).round().long().tolist()

    batches = split_into_batches(chosen, objective.grid.numel, mean.device)

    def images() -> Iterator[Tensor]:
        return (unpacked(pool, indices, mean.device) for indices in batches)

    def registered(fields: list[Tensor]) -> Iterator[Tensor]:
        # Less their mean, so that the atlas has the pool's mean shape and does not drift.
        drift = torch.cat(fields).mean(0)
        for batch, batch_fields in zip(images(), fields):
            yield from objective.warp(batch, objective.flow.integrate(batch_fields - drift))

    sharp = mean
    for _ in range(_ROUNDS):
        fields = [predict_atlas_fields(predictor, batch, sharp) for batch in images()]
        sharp = anonymous_mean(registered(fields))
    return filled(sharp[:-1], sharp[-1:] * mean[-1:]), brightness_spread(registered(fields), sharp, lattice.shape)


def brightness_spread(images: Iterator[Tensor], atlas: Tensor, shape: tuple[int, ...]) -> Tensor:
    differences = torch.stack([regional_brightness(image, atlas, shape) for image in images])
    return differences.square().mean(0).sqrt()


@torch.no_grad()
def member_fields(predictor: Predictor, pool: Packed, sharp: Tensor, group: ProcessGroup) -> Tensor:
    def predict_batch(indices: Sequence[int]) -> Tensor:
        return predict_atlas_fields(predictor, unpacked(pool, indices, sharp.device), sharp).cpu()

    batches = split_into_batches(range(len(pool)), predictor.objective.grid.numel, sharp.device)
    return torch.cat(list(group.map(predict_batch, batches)))


@torch.no_grad()
def predict_atlas_fields(predictor: Predictor, images: Tensor, sharp: Tensor) -> Tensor:
    """Predict the fields that pull a batch of aligned images onto the atlas. They fade out where either has no view."""
    sharp = sharp.to(images).expand_as(images)
    fields = predictor.predict(images, sharp)
    shared = blur(images[:, -1:] * sharp[:, -1:], [2.0] * (fields.ndim - 2), fields.shape[2:])
    return fields * (2 * shared).clamp(max=1)
