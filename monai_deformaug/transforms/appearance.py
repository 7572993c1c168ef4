"""Gives an image a regional brightness such as the pool's images have."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from monai_deformaug.registration.brightness import regional_brightness
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.grid import apply_affine
from monai_deformaug.spatial.lookup import sample_field
from monai_deformaug.spatial.noise import create_smooth_noise
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.labels import sample_of
from monai_deformaug.transforms.sampler import Case
from monai_deformaug.utils.devices import copy_to_device

_NOISE_WIDTH = 0.05


def sample_bias_fields(space: DeformationSpace, case: Case, generator: BatchGenerator) -> Tensor:
    """Return ``(B, C, *nodes)`` to add to the image: its difference to the atlas, plus noise of the pool's spread."""
    image, lattice, population = case.aligned, space.flow.grid, space.get_replica(case.device).population

    def compute_excess() -> Tensor:
        # The negated field is only nearly the inverse, which the blur hides.
        displacement = space.flow.integrate(-space.field_to_atlas(image)[None])
        atlas = space.objective.warp(population.sharp[None], displacement)[0]
        return regional_brightness(image.values, atlas, lattice.shape)

    def compute_deviations() -> Tensor:
        deviations = [channel[channel.isfinite()].std() for channel in sample_of(case.image)]
        return copy_to_device(torch.stack(deviations).nan_to_num(), case.device).view(-1, *[1] * lattice.ndim)

    excess = space.get_or_compute(image, "brightness", compute_excess)
    draw_white_noise = partial(generator.draw_white_noise, len(excess), device=case.device)
    changes = population.brightness_spread * create_smooth_noise(draw_white_noise, lattice, _NOISE_WIDTH) - excess
    nodes = image.placement.nodes(min(lattice.spacing_mm))
    points = apply_affine(lattice.inverse_affine @ image.placement.to_atlas @ nodes.affine, nodes.indices(changes))
    values = sample_field(changes.flatten(0, 1), points, "zeros").unflatten(0, changes.shape[:2])
    return values * space.get_or_compute(image, "deviations", compute_deviations)
