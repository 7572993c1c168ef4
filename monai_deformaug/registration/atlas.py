"""The common space that a pool's scans are aligned in, which keeps pose out of the statistics."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.registration.placement import Placement
from monai_deformaug.registration.pose import Match, PoseAligner, snapped_rotation
from monai_deformaug.spatial.grid import Grid, apply_affine, homogeneous, per_component
from monai_deformaug.spatial.resampling import Interpolator, coverage
from monai_deformaug.utils.devices import copy_to_device
from monai_deformaug.utils.serialization import convert_from_state, convert_to_state, save_as

Packed = Tensor | Sequence[Tensor]

_MAX_RESIDENT_POOL_BYTES = 2**29
_LEAST_EMPHASIS = 0.02
# Of the atlas along each axis. A smaller patch resembles some part of any image.
_LEAST_SIDE = 0.3
# As shares of the pool's typical score, and as a gain in score.
_WELL_ALIGNED, _CONVINCING, _CLEAR_GAIN = 0.75, 0.85, 0.12


@dataclass(frozen=True)
class AlignedImage:
    """An image in atlas space.

    Attributes:
        values: ``(C + 1, *atlas.grid.shape)``; the last channel is 1 inside the image's field of view.
        placement: the image's own grid, and its pose.
        relative_pose: the pose as the image's own array shows it: along its nearest axes, and from the middle of its
            content.
        match: how much it resembles the atlas, and how much of it it covers.
        inlier: whether the image looks like the pool at all.
        well_aligned: whether it does so about as much as the pool's images do, so that its pose can be believed.
        key: identifies the image to a model's cache.
    """

    values: Tensor
    placement: Placement
    relative_pose: Tensor
    match: Match
    inlier: bool
    well_aligned: bool
    key: Hashable = None

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


@dataclass(frozen=True)
class Atlas:
    """
    Attributes:
        grid: small, centred and along the world's axes.
        mean: the pool's mean ``(C + 1, *grid.shape)``. Its last channel is 1 where enough of the pool has a view.
        focus_mm: ``(2, ndim)``, the middle and the width of the region that scans are centred on. It counts most.
        any_turn: whether the pool's slices lie at all angles, so that their headers are not to be trusted.
        is_sized: whether their spacing is.
        typical_score, least_score: the `Match.score` of a typical image of the pool, and below which one is an outlier.
    """

    grid: Grid = save_as("grid")
    mean: Tensor = save_as("mean")
    focus_mm: Tensor = save_as("focus_mm")
    any_turn: bool = save_as("any_turn", False)
    is_sized: bool = save_as("is_sized", True)
    typical_score: float = save_as("typical_score", 0.0)
    least_score: float = save_as("least_score", 0.0)

    @cached_property
    def aligner(self) -> PoseAligner:
        middle, width = (per_component(row, self.mean, self.grid.ndim) for row in self.focus_mm)
        distances = (apply_affine(self.grid.affine, self.grid.indices(self.mean)) - middle) / width
        emphasis = torch.exp(-distances.square().sum(0, keepdim=True) / 2) + _LEAST_EMPHASIS
        return PoseAligner(self.mean, emphasis, self.grid, self.is_sized)

    def match(self, scan: Image) -> Match:
        match = self.aligner(scan, self.any_turn)
        if self.any_turn or not self.aligner.is_planar or match.score > _CONVINCING * self.typical_score:
            return match
        turned = self.aligner(scan, any_turn=True)
        return turned if turned.score > max(_CONVINCING * self.typical_score, match.score + _CLEAR_GAIN) else match

    def align(self, scan: Image, own: Grid, standard: Grid, order: int = 1) -> AlignedImage:
        """Pose ``scan``, a reduced copy of an image with these grids, and resample it with a spline of this order."""
        scan = scan.to(self.mean.device)
        match = self.match(scan)
        values = resampled(scan, match.pose, self.grid, order)
        values[-1] *= self.mean[-1] > 0
        is_large = match.covered > _LEAST_SIDE ** (2 if self.aligner.is_planar else 3)
        inlier = is_large and match.score > max(self.least_score, 0)
        return AlignedImage(
            values,
            Placement(own, standard, match.pose),
            torch.linalg.solve(upright_pose(scan.grid), match.pose),
            match,
            inlier,
            well_aligned=inlier and match.score > _WELL_ALIGNED * self.typical_score,
        )

    def pose_against(self, scan: Image, own: AlignedImage, other: AlignedImage) -> Tensor:
        """The pose of ``scan``, which ``own`` was aligned from, or a clearly better one against the other image."""
        pair = replace(self, mean=other.values.to(scan.values.device), typical_score=0.0)
        direct, pose = pair.match(scan), own.placement.pose
        return direct.pose if direct.score > pair.aligner.score(scan, pose) + _CLEAR_GAIN else pose

    def to(self, device: torch.device) -> Atlas:
        return replace(self, mean=self.mean.to(device))

    def state(self) -> dict[str, Any]:
        return convert_to_state(self) | {"grid": self.grid.state(), "mean": self.mean.cpu()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Atlas:
        return convert_from_state(cls, state | {"grid": Grid.from_state(state["grid"])})


def packed(values: Tensor) -> Tensor:
    """Aligned values as bytes on the CPU, whose rounding is far below a scan's noise."""
    return (values * 255).round().to("cpu", torch.uint8)


def make_resident(pool: Packed, device: torch.device) -> Packed:
    """Return a packed pool as one tensor on an accelerator if it is small enough, and otherwise unchanged."""
    if device.type == "cpu" or len(pool) * pool[0].nbytes > _MAX_RESIDENT_POOL_BYTES:
        return pool
    return torch.stack([copy_to_device(image, device) for image in pool])


def unpacked(pool: Packed, indices: Iterable[int], device: torch.device) -> Tensor:
    return copy_to_device(torch.stack([pool[index] for index in indices]), device) / 255


def upright_pose(grid: Grid) -> Tensor:
    """The pose that only lines the atlas up with a scan's axes and middle."""
    return homogeneous(snapped_rotation(grid), grid.centre_mm)


def resampled(scan: Image, pose: Tensor, grid: Grid, order: int = 1) -> Tensor:
    """The scan on a grid in atlas space, with its field of view as a last channel."""
    points = apply_affine(torch.linalg.inv(scan.grid.affine) @ pose @ grid.affine, grid.indices(scan.values))
    return torch.cat(
        [Interpolator(scan.values[None], order)(points[None])[0].clamp(0, 1), coverage(points, scan.shape)]
    )
