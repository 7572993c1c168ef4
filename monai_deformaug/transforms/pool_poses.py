"""Draws poses such as the pool's images have in their own arrays. The matrices are tiny, so NumPy is quicker."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.registration.atlas import AlignedImage, Atlas
from monai_deformaug.registration.placement import shallow_axes
from monai_deformaug.registration.pose import snapped_rotation
from monai_deformaug.spatial.grid import homogeneous
from monai_deformaug.spatial.poses import from_logarithm, robust_deviations, to_logarithms
from monai_deformaug.transforms.generator import BatchGenerator

# Each of the pool's poses is blurred by this share of their spread, and by a floor on every matrix entry.
_BANDWIDTH, _LEAST_SPREAD = 0.5, 0.03
# Only the images that align well lend their poses. As the share of the others rises through this range, those poses are
# ever more the ordinary ones alone, so random turns, zooms and shifts of up to these standard deviations are added.
_MISALIGNED_RANGE = (0.05, 0.25)
_TURN_OF_SLICES, _TURN_OF_VOLUMES = 1.2, 0.12
_ZOOM_OF_PICTURES, _ZOOM_OF_SIZED_SCANS = 0.15, 0.08
_SHIFT = 0.04
# A stretch that fits a body's outline would squash its organs, so the way between two poses is cut short.
_MOST_LOG_ZOOM, _MOST_LOG_STRETCH = 0.25, 0.08
_MOST_SHIFT = 0.08
_MOST_ANISOTROPY = 3


class OwnPose(NamedTuple):
    """
    Attributes:
        logarithm, turn: of the image's relative pose; the first is None if that is only a guess.
        free: in the world's order of axes, 0 where a tilt would blend thick slices or leave a slab.
        upright: the pose that lines the atlas up with the middle of the image's content, so that a slab turns about
            its own middle and not about the atlas's.
    """

    relative: np.ndarray
    logarithm: np.ndarray | None
    turn: np.ndarray
    free: np.ndarray
    extent_mm: np.ndarray
    upright: np.ndarray

    @classmethod
    def of(cls, image: AlignedImage) -> OwnPose:
        grid, logarithm = image.placement.standard, to_logarithms(image.relative_pose[:-1, :-1])
        is_fine = np.array(grid.spacing_mm) < _MOST_ANISOTROPY * min(grid.spacing_mm)
        order = (snapped_rotation(grid).T @ grid.axes).abs().argmax(1).numpy()
        return cls(
            image.relative_pose.numpy(),
            logarithm.numpy() if image.well_aligned else None,
            torch.linalg.matrix_exp((logarithm - logarithm.T) / 2).numpy(),
            (is_fine & ~np.array(shallow_axes(grid)))[order].astype(float),
            np.array(grid.extent_mm)[order],
            (image.placement.pose @ torch.linalg.inv(image.relative_pose)).numpy(),
        )


class PoolPoses:
    def __init__(self, relative_poses: Tensor | None, atlas: Atlas, misaligned_share: float) -> None:
        ndim, doubt = atlas.grid.ndim, np.interp(misaligned_share, _MISALIGNED_RANGE, (0, 1))
        poses = torch.eye(ndim + 1, dtype=torch.float64)[None] if relative_poses is None else relative_poses
        logarithms = to_logarithms(poses[:, :-1, :-1])
        self._logarithms = None if relative_poses is None else logarithms.numpy()
        self._shifts = robust_deviations(poses[:, :-1, -1]).numpy()
        turn = doubt * (_TURN_OF_SLICES if atlas.aligner.is_planar else _TURN_OF_VOLUMES)
        zoom = doubt * (_ZOOM_OF_SIZED_SCANS if atlas.is_sized else _ZOOM_OF_PICTURES)
        self._shift, self._most_zoom = doubt * _SHIFT, _MOST_LOG_ZOOM + zoom
        entries = np.eye(ndim**2).reshape(-1, ndim, ndim)
        self._deviations = np.concatenate(
            [
                _BANDWIDTH * robust_deviations(logarithms).numpy() / math.sqrt(len(poses)),
                _LEAST_SPREAD * entries,
                turn * (entries - entries.swapaxes(1, 2)) / math.sqrt(2),
                zoom * np.eye(ndim)[None],
            ]
        )

    def sample_poses(self, own: OwnPose, generator: BatchGenerator) -> Callable[[np.ndarray, np.ndarray], Tensor]:
        """Return new poses for an image, as a function of row indices and of how far to go towards each."""
        noise, shift_noise = np.split(
            generator.draw_normal(len(self._deviations) + len(own.free)), [len(self._deviations)], 1
        )
        donors = generator.draw_integers(len(self._shifts))
        changes, shifts = np.einsum("bk,kij->bij", noise, self._deviations), self._shift * shift_noise
        if self._logarithms is not None and own.logarithm is not None:
            changes += self._logarithms[donors] - own.logarithm
            shifts += (self._shifts[donors] / own.extent_mm).clip(-_MOST_SHIFT, _MOST_SHIFT)
        changes = self._tempered(own.turn @ changes @ own.turn.T * own.free[:, None] * own.free, own.free)
        shifts *= own.free * own.extent_mm

        def compute_poses(rows: np.ndarray, strengths: np.ndarray) -> Tensor:
            linears = from_logarithm(torch.from_numpy(strengths[:, None, None] * changes[rows]))
            steps = homogeneous(linears, torch.from_numpy(strengths[:, None] * shifts[rows]))
            return torch.from_numpy(own.upright @ steps.numpy() @ own.relative)

        return compute_poses

    def _tempered(self, changes: np.ndarray, free: np.ndarray) -> np.ndarray:
        zooms = changes.trace(axis1=1, axis2=2)[:, None, None] / max(free.sum(), 1)
        turns = (changes - changes.swapaxes(1, 2)) / 2
        stretches = changes - turns - zooms * np.diag(free)
        shares = 1 / np.hypot(1, np.abs(np.linalg.eigvalsh(stretches)).max(1) / _MOST_LOG_STRETCH)
        return turns + shares[:, None, None] * stretches + zooms.clip(-self._most_zoom, self._most_zoom) * np.diag(free)
