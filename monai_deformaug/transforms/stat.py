"""Our own sampler: a pose of the pool, a local mixture of its shapes, and noise of the size that it shows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor

from monai_deformaug.data.files import PathLike
from monai_deformaug.registration.atlas import AlignedImage
from monai_deformaug.registration.placement import taper_across_slab
from monai_deformaug.registration.pose import thin_axes
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.noise import create_smooth_noise
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.spatial.separable import blur
from monai_deformaug.transforms.appearance import sample_bias_fields
from monai_deformaug.transforms.array import RandDeform
from monai_deformaug.transforms.base import Device
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.keys import Keys, Modes, PaddingModes
from monai_deformaug.transforms.patches import Cropper
from monai_deformaug.transforms.pool_poses import OwnPose, PoolPoses
from monai_deformaug.transforms.sampler import Case, Parameters, Proposal, convert_to_rows, scale_rows
from monai_deformaug.transforms.space_sampler import SpaceSampler
from monai_deformaug.utils.arguments import checked_number
from monai_deformaug.utils.devices import copy_to_device

__all__ = ["RandStatDeform", "RandStatDeformD", "RandStatDeformDict", "RandStatDeformd"]

# Chosen on training and validation cases of the data sets in the manual. Widths are shares of the atlas's extent.
_NUM_TARGETS = 8
_MIXTURE_WIDTH = 0.1
_NOISE_WIDTH = 0.06
_NOISE_SIZE = 1.5
# As the pool's agreement falls through this range, its fields fit more speckle than anatomy and lose their detail.
_AGREEMENT_RANGE = (0.5, 0.33)
_MOST_BLUR, _MOST_WIDENING = 0.1, 2.0
_NUM_SQUARINGS = 2
_COARSENING = 1.5
_OUTLIER_NODES, _OUTLIER_WIDTH, _OUTLIER_SIZE = 12, 0.2, 0.02


class StatSampler(SpaceSampler):
    can_prefetch = True

    @without_autocast()
    def __init__(self, space: DeformationSpace | PathLike, strength: float, pose: bool, appearance: float) -> None:
        super().__init__(space)
        self.strength, self.appearance = (
            checked_number("strength", strength, 0, 4),
            checked_number("appearance", appearance, 0, 2),
        )
        grid = self.space.flow.grid
        poses, misaligned = self.space.population.relative_poses, self.space.report.misaligned_share
        self.poses = PoolPoses(poses, self.space.atlas, misaligned) if pose else None
        self._deep = (~thin_axes(self.space.atlas.grid)).tolist()
        doubt = float(np.interp(-self.space.report.agreement, np.negative(_AGREEMENT_RANGE), (0, 1)))
        self._blur = [doubt * _MOST_BLUR * grid.typical_extent_mm / step for step in grid.spacing_mm]
        self._widening = 1 + doubt * _MOST_WIDENING
        self.lattice = grid.coarsened(
            [_COARSENING * self._widening * min(grid.spacing_mm) / s for s in grid.spacing_mm]
        )
        if pose and poses is None:
            warnings.warn("This space was saved without its pool's poses. Fit it again to draw them.", stacklevel=5)

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        if self.strength == 0:
            return Proposal()
        image, targets = case.aligned, generator.draw_subsets(len(self.space), min(_NUM_TARGETS, len(self.space)))
        node_mm = per_component(self.lattice.spacing_mm, image.values, self.lattice.ndim)
        velocities = self._sample_velocities(image, targets, generator).div_(node_mm)
        compute_poses = self._sample_poses(image, generator)

        def compute_parameters(rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            strengths = self.strength * strengths
            displacements_mm = exponential(scale_rows(velocities, rows, strengths), _NUM_SQUARINGS).mul_(node_mm)
            return image.placement.convert_displacements(displacements_mm, self.lattice, compute_poses(rows, strengths))

        if not self.appearance:
            return Proposal(compute_parameters, convert_to_rows(targets=targets))
        weights = generator.draw_uniform(bounds=(0, self.appearance))
        bias_fields = scale_rows(sample_bias_fields(self.space, case, generator), np.arange(len(weights)), weights)
        return Proposal(compute_parameters, convert_to_rows(targets=targets, appearance=weights), None, bias_fields)

    def sample_for_outlier(self, case: Case, generator: BatchGenerator) -> Proposal:
        """A mild, smooth random warp and a change of pose, which need no similarity to the pool."""
        if self.strength == 0:
            return Proposal()
        placement, ndim = case.aligned.placement, case.grid.ndim
        nodes = placement.standard.resized([min(size, _OUTLIER_NODES) for size in case.grid.shape])
        noise = create_smooth_noise(
            partial(generator.draw_white_noise, ndim, device=case.device), nodes, _OUTLIER_WIDTH
        )
        noise *= per_component([_OUTLIER_SIZE * (size - 1) for size in case.grid.shape], noise, ndim)
        fields, compute_poses = (
            taper_across_slab(noise, placement.standard),
            self._sample_poses(case.aligned, generator),
        )

        def compute_parameters(rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            poses, matrices = compute_poses(rows, self.strength * strengths), torch.eye(ndim + 1, dtype=torch.float64)
            if poses is not None:
                matrices = placement.from_atlas @ replace(placement, pose=poses).to_atlas
            return scale_rows(fields, rows, self.strength * strengths), matrices.expand(len(rows), -1, -1)

        return Proposal(compute_parameters)

    def _sample_poses(
        self, image: AlignedImage, generator: BatchGenerator
    ) -> Callable[[np.ndarray, np.ndarray], Tensor | None]:
        if self.poses is None:
            return lambda rows, strengths: None
        return self.poses.sample_poses(self.space.get_or_compute(image, "pose", partial(OwnPose.of, image)), generator)

    def _sample_velocities(self, image: AlignedImage, targets: np.ndarray, generator: BatchGenerator) -> Tensor:
        """At each point a Gaussian with the observed fields' mean and covariance; distant points draw independently."""
        lattice, target_count = self.lattice, targets.shape[1]

        def sample_noise(channel_count: int, width: float) -> Tensor:
            draw_white_noise = partial(generator.draw_white_noise, channel_count, device=image.device)
            return create_smooth_noise(draw_white_noise, lattice, self._widening * width)

        weights = sample_noise(target_count, _MIXTURE_WIDTH)
        weights = weights.sub_(weights.mean(1, keepdim=True)).div_(math.sqrt(target_count - 1)).add_(1 / target_count)
        max_size_mm = _NOISE_SIZE * self.space.report.displacement_mm / math.sqrt(lattice.ndim)
        sizes_mm = copy_to_device(max_size_mm * generator.draw_uniform(1) * self._deep, image.device, weights.dtype)
        own, table, indices = self.get_target_fields(image, targets, "velocities", self._convert_to_velocities)
        # The weights sum to 1, so the image's own field is added once.
        velocities = torch.addcmul(own, sample_noise(lattice.ndim, _NOISE_WIDTH), sizes_mm[..., *[None] * lattice.ndim])
        for column, weight in zip(indices.unbind(1), weights.split(1, 1)):
            velocities.addcmul_(table.index_select(0, column), weight, value=-1)
        return velocities

    def _convert_to_velocities(self, fields: Tensor) -> Tensor:
        return blur(self.space.flow.linearise(fields), self._blur, self.lattice.shape)


class RandStatDeformd(RandDeformd):
    """Gives a sample a pose and a shape such as the pool shows. This is the transform to add first.

    Args:
        keys: everything to deform. All must share one grid.
        space: a fitted `DeformationSpace`, or the path of a saved one.
        prob: the chance of deforming a sample.
        strength: multiplies the whole deformation; up to 4.
        pose: whether to turn, scale, shear and shift as the pool's images do.
        appearance: above 0, also move the image's regional brightness up to this share of the way to the pool's.
        mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device: as in `RandDeformd`.
    """

    method_name = "stat"

    def __init__(
        self,
        keys: KeysCollection,
        space: DeformationSpace | PathLike,
        prob: float = 0.75,
        *,
        strength: float = 1.0,
        pose: bool = True,
        appearance: float = 0.0,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        image_keys: Keys | None = None,
        label_key: Hashable | None = None,
        allow_missing_keys: bool = False,
        crop: Cropper | None = None,
        device: Device = None,
    ) -> None:
        sampler = StatSampler(space, strength, pose, appearance)
        super().__init__(
            keys, sampler, prob, mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device
        )


class RandStatDeform(RandDeform):
    """`RandStatDeformd` for arrays: call it with an image, or with an image and its label.

    Args:
        space, prob, strength, pose, appearance, mode, padding_mode, device: as in `RandStatDeformd`.
    """

    def __init__(
        self,
        space: DeformationSpace | PathLike,
        prob: float = 0.75,
        *,
        strength: float = 1.0,
        pose: bool = True,
        appearance: float = 0.0,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        device: Device = None,
    ) -> None:
        sampler = StatSampler(space, strength, pose, appearance)
        super().__init__(sampler, prob, mode, padding_mode, device)


RandStatDeformD = RandStatDeformDict = RandStatDeformd
