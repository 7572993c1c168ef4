"""Affine alignment of one scan to a mean image: a search over turns, sizes and shifts, and then Gauss-Newton.

A pose is a homogeneous matrix from the mean image's world to the scan's, in mm.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from monai_deformaug.data.images import Image
from monai_deformaug.registration.likeness import band_pass, evidence, shared_view
from monai_deformaug.registration.pose_step import (
    STRAIN_SIGMA,
    PoseModel,
    compute_covariance,
    compute_strain,
    step_poses,
)
from monai_deformaug.registration.reduction import budget_spacing
from monai_deformaug.registration.translation import TranslationSearch
from monai_deformaug.spatial.grid import Grid, apply_affine, homogeneous
from monai_deformaug.spatial.jacobian import central_differences
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.precision import in_float64, multiply_matrices
from monai_deformaug.spatial.resampling import coverage
from monai_deformaug.spatial.separable import blur
from monai_deformaug.utils.devices import copy_to_device

# By the number of axes that a pose is free in: the points of the search, and then the points, iterations and
# surviving poses of each level.
_SEARCH_POINTS = {2: 700, 3: 8000}
_LEVELS = {2: ((1024, 6, 2), (4096, 8, 1)), 3: ((2000, 4, 2), (10000, 6, 1))}
_NUM_STARTS = 10
# As shares of a level's blur: poses this close would end as one, and a step this short is the last.
_SAME_POSE, _LAST_STEP = 0.5, 0.1
# For scans of unknown size, by whether every turn is tried too.
_SIZES = {False: tuple(2 ** (step / 4) for step in range(-6, 4)), True: (0.6, 0.8, 1.0, 1.25, 1.6)}
_SIZE_SIGMA = 0.6
_OFF_CENTRE_SIGMA = 0.06
_TURN_SIGMA = {False: 0.3, True: 0.7}


class Match(NamedTuple):
    """
    Attributes:
        likeness: the correlation with the mean image where both have a view.
        shared: how much of the smaller view that is.
        covered: how much of the mean image that is.
    """

    pose: Tensor
    likeness: float
    shared: float
    covered: float

    @property
    def score(self) -> float:
        return self.likeness * self.shared**0.5


class PoseAligner:
    """Aligns scans to ``mean``, whose last channel is 1 where it has a view.

    ``emphasis`` ``(1, *shape)`` says how much each voxel counts. Without ``is_sized`` a scan's spacing is only a guess.
    """

    def __init__(self, mean: Tensor, emphasis: Tensor, grid: Grid, is_sized: bool = True) -> None:
        self.is_sized, self._free = is_sized, (~thin_axes(grid)).nonzero()[:, 0].tolist()
        rank = max(len(self._free), 2)
        self._model = PoseModel(tuple(axis in self._free for axis in range(grid.ndim)), is_sized)
        self._levels = [(_Level(mean, emphasis, grid, n, self._model), steps, kept) for n, steps, kept in _LEVELS[rank]]
        coarse, sigma_mm = _coarse_grid(grid, _SEARCH_POINTS[rank])
        shape = [size if axis in self._free else 1 for axis, size in enumerate(coarse.shape)]
        # Across a thin atlas there is nothing to search, so its middle stands for it.
        middle = [slice(None) if new > 1 else slice(old // 2, old // 2 + 1) for old, new in zip(coarse.shape, shape)]
        terms = [part[(slice(None), *middle)] for part in _on_grid(mean, emphasis, grid, coarse, sigma_mm)]
        self._search = TranslationSearch(terms[0], terms[1], terms[2], Grid.centred(shape, coarse.spacing_mm), sigma_mm)

    @property
    def is_planar(self) -> bool:
        return len(self._free) == 2

    def __call__(self, scan: Image, any_turn: bool = False) -> Match:
        """With ``any_turn``, a slice may lie at any angle. Otherwise its header is about right."""
        poses = self._starts(scan, any_turn)
        for level, iterations, survivors in self._levels:
            poses, likeness, shared, covered = level.improve(scan, poses, iterations)
            costs = self._penalty(scan.grid, poses, any_turn) - evidence(likeness, shared)
            best = costs.nan_to_num(math.inf).argsort(stable=True)[:survivors]
            poses = poses[best]
            poses = poses[:1] if level.distance(poses[:1], poses) < _SAME_POSE else poses
        return Match(poses[0], *(float(figure[best[0]]) for figure in (likeness, shared, covered)))

    def score(self, scan: Image, pose: Tensor) -> float:
        return Match(pose, *map(float, self._levels[-1][0].improve(scan, pose[None], 0)[1:])).score

    def _starts(self, scan: Image, any_turn: bool) -> Tensor:
        """World origins rarely agree between scans, so they count for nothing."""
        upright = snapped_rotation(scan.grid)
        eye = torch.eye(len(upright), dtype=torch.float64)
        if self.is_planar:
            steps = range(-8, 8) if any_turn else range(-1, 2)
            linears = torch.stack([upright @ _turn(eye, self._free, step * math.pi / 8) for step in steps])
        else:
            linears = upright[None] if torch.allclose(upright, eye, atol=0.1) else torch.stack([upright, eye])
        in_plane = eye[self._free].sum(0)
        sized = [linears * size**in_plane for size in ((1,) if self.is_sized else _SIZES[any_turn])]
        count = 1 if any_turn and self.is_planar else 3
        poses, scores = self._search(scan, sized, count, self.is_sized)
        poses = poses[(self._penalty(scan.grid, poses, any_turn) - scores).argsort(stable=True)]
        if self.is_planar:
            return poses[:_NUM_STARTS]
        centre = scan.grid.centre_mm
        turns = [_turn(eye, plane, angle) for plane in itertools.combinations(self._free, 2) for angle in (-0.35, 0.35)]
        return torch.cat([poses, *(homogeneous(turn, centre - turn @ centre) @ poses[:1] for turn in turns)])

    def _penalty(self, grid: Grid, poses: Tensor, any_turn: bool) -> Tensor:
        linears = poses[:, :-1, :-1]
        sizes, shapes, eye = (
            self._model.compute_scales(linears),
            self._model.remove_scales(linears),
            torch.eye(grid.ndim),
        )
        turns = [(shapes - rest).square().sum((1, 2)) / 2 for rest in (snapped_rotation(grid), eye)]
        strain = compute_strain(shapes).square().sum((1, 2)) / STRAIN_SIGMA[max(len(self._free), 2)] ** 2
        penalty = strain + torch.minimum(*turns) / _TURN_SIGMA[any_turn] ** 2
        if self.is_sized:
            return penalty
        # With its size free, a scan could match almost anywhere, but pictures are framed around their subject.
        off_centre = (poses[:, :-1, -1] - grid.centre_mm).norm(dim=1) / max(grid.extent_mm)
        return penalty + (sizes.log() / _SIZE_SIGMA) ** 2 + (off_centre / _OFF_CENTRE_SIGMA) ** 2


def snapped_rotation(grid: Grid) -> Tensor:
    """The rotation that takes the world's axes to the nearest of the grid's own."""
    left, _, right = torch.linalg.svd(grid.axes / torch.tensor(grid.spacing_mm))
    directions = left @ right
    axes = range(grid.ndim)
    order = max(itertools.permutations(axes), key=lambda order: float(directions[axes, order].abs().sum()))
    rotation = directions[:, order]
    return rotation * rotation.diagonal().sign()


class _Level:
    """The mean image at one resolution, with its response to each affine parameter."""

    def __init__(self, mean: Tensor, emphasis: Tensor, grid: Grid, num_points: int, model: PoseModel) -> None:
        coarse, self.sigma_mm = _coarse_grid(grid, num_points)
        image, support, weights = _on_grid(mean, emphasis, grid, coarse, self.sigma_mm)
        points = apply_affine(copy_to_device(coarse.affine, image.device, image.dtype), coarse.indices(image))
        self.points = pad(points.flatten(1), (0, 0, 0, 1), value=1)
        self.model, self.cell_volume = model, math.prod(grid.extent_mm) / coarse.numel
        self.support, self.weights = support.flatten(1), weights.flatten(1)
        gradient = torch.stack([d / step for d, step in zip(central_differences(image, grid.ndim), coarse.spacing_mm)])
        responses = (gradient.flatten(2)[:, None] * self.points[:, None]).flatten(0, 1)
        # Rows: the image, the responses, and an intensity offset for each channel.
        offsets = torch.eye(len(image), dtype=image.dtype, device=image.device)[..., None].expand(-1, -1, coarse.numel)
        self.basis = torch.cat([image.flatten(1)[None], responses, offsets])
        corners = grid.resized([2] * grid.ndim)
        self._corners = corners.affine @ pad(corners.indices(grid.affine).flatten(1), (0, 0, 0, 1), value=1)
        self._total_weight = self.weights.sum()
        # The poses are float64, so they stay on the host if the device has no such type.
        self._damping = copy_to_device(model.build_damping(4 * self.sigma_mm), in_float64(self._total_weight).device)

    def improve(self, scan: Image, poses: Tensor, iterations: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the poses, and for each the figures of a `Match`, on the host. Only that transfer synchronises."""
        scale = float(self.model.compute_scales(poses[:1, :-1, :-1]))
        features, grid = band_pass(scan.values, scan.grid, scale * self.sigma_mm)
        constants = grid.inverse_affine[:-1], snapped_rotation(scan.grid)
        probes = self._corners / (_LAST_STEP * scale * self.sigma_mm)
        poses, probes, to_voxels, rotation = (
            copy_to_device(x, self._damping.device) for x in (poses, probes, *constants)
        )
        updated = poses
        for remaining_count in reversed(range(iterations + 1)):
            moments, visible, inside = self._compute_moments(features, to_voxels @ poses)
            if not remaining_count:
                break
            updated, poses, has_converged = step_poses(
                self.model, poses, moments, visible, rotation, self._damping, probes
            )
            if has_converged.is_cpu and has_converged:
                break
        overlap = (inside * self.support).sum((1, 2))
        overlaps = in_float64(torch.stack([overlap, overlap / self.support.sum()], dim=1))
        columns = torch.cat([updated.flatten(1), moments.flatten(1), visible[:, None], overlaps], dim=1).cpu()
        poses = columns[:, : poses[0].numel()].reshape(poses.shape)
        moments, (visible, overlap, covered) = columns[:, poses[0].numel() : -3].view(moments.shape), columns[:, -3:].T
        of_scan = overlap * self.cell_volume * torch.linalg.det(poses).abs() / math.prod(scan.grid.extent_mm)
        correlation = compute_covariance(moments, grid.ndim)[1]
        return poses, correlation, shared_view(visible, of_scan, self.model.is_sized), covered

    def _compute_moments(self, features: Tensor, to_voxels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ``moments`` and ``visible_fractions`` of `step_poses`, and the scan's coverage of each point."""
        points = multiply_matrices(copy_to_device(to_voxels, features.device, features.dtype), self.points)
        inside = coverage(points, features.shape[1:], dim=1)
        weights = inside * self.weights
        visible = weights.sum((1, 2)) / self._total_weight
        values = sample_linear(features.expand(len(points), *features.shape), points)
        rows = torch.cat([values[:, None], self.basis.expand(len(points), -1, -1, -1)], dim=1)
        rows = rows.mul_(weights.sqrt_()[:, None]).flatten(2)
        return in_float64(multiply_matrices(rows, rows.mT)), in_float64(visible), inside

    def distance(self, first: Tensor, second: Tensor) -> float:
        """How far apart, at most, two batches of poses put the corners of the atlas, as a share of the blur."""
        return float(((first - second) @ self._corners).abs().max()) / self.sigma_mm


def thin_axes(grid: Grid) -> Tensor:
    """Along these the slightest tilt or slide would take a scan out of the atlas, so poses keep to the slab."""
    extent = torch.tensor(grid.extent_mm) * (torch.tensor(grid.shape) > 1)
    return extent < extent.max() / 8


def _coarse_grid(grid: Grid, num_points: int) -> tuple[Grid, float]:
    """A grid of about this many points, counted in the plane if the atlas is thin, and the blur that suits it."""
    thick = [1 if is_thin else size for size, is_thin in zip(grid.shape, thin_axes(grid))]
    spacing = budget_spacing(Grid.centred(thick, grid.spacing_mm), num_points)
    return grid.coarsened([new / old for new, old in zip(spacing, grid.spacing_mm)]), 0.5 * min(spacing)


def _on_grid(mean: Tensor, emphasis: Tensor, grid: Grid, coarse: Grid, sigma_mm: float) -> tuple[Tensor, ...]:
    """The mean image's features, support and weights."""
    support, weights = blur(torch.stack([mean[-1:], mean[-1:] * emphasis]), [0] * grid.ndim, coarse.shape)
    return band_pass(mean[:-1], grid, sigma_mm, mean[-1:], coarse)[0], support, weights


def _turn(eye: Tensor, plane: Sequence[int], angle: float) -> Tensor:
    (a, b), rows = plane, eye.tolist()
    rows[a][a] = rows[b][b] = math.cos(angle)
    rows[a][b], rows[b][a] = -math.sin(angle), math.sin(angle)
    return eye.new_tensor(rows)
