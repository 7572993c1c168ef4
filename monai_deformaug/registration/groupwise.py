"""Finds the atlas of a pool whose scans may each show only a part of the anatomy."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.registration.atlas import Atlas, resampled, upright_pose
from monai_deformaug.registration.averaging import LEAST_VIEWS, anonymous_mean
from monai_deformaug.registration.pose import Match, snapped_rotation
from monai_deformaug.registration.reduction import budget_spacing
from monai_deformaug.registration.specification import InputSpecification
from monai_deformaug.spatial.grid import Grid, apply_affine, homogeneous
from monai_deformaug.spatial.poses import from_logarithm, to_logarithms, turn_of
from monai_deformaug.utils.process_group import ProcessGroup
from monai_deformaug.utils.progress import ProgressBar

_MAX_SCANS, _TRIAL_SCANS = 48, 20
_TRIAL_ROUNDS, _ROUNDS = 2, 3
_NUM_REFERENCES = 2
_WORKING_VOXELS = {2: 96**2, 3: 2**15}
_LARGE_SHARE = 0.7
# The atlas reaches as far as this share of the scans does.
_EDGE_SHARE = 0.2
_FOCUS_WIDTH = 0.2
_FAR_TURN, _TURNED_SHARE = 0.8, 0.08


def fit_atlas(
    pool: Sequence[Image], specification: InputSpecification, device: torch.device, group: ProcessGroup, progress: bool
) -> Atlas:
    """Alternate between aligning the scans to their mean and averaging them again, from the best of a few starts."""
    scans = [pool[index].to(device) for index in _evenly(len(pool), _MAX_SCANS)]
    volumes = torch.tensor([torch.linalg.det(scan.grid.axes).abs() * scan.grid.numel for scan in scans])
    order = volumes.argsort(descending=True, stable=True).tolist()
    large = [index for index in order if volumes[index] >= _LARGE_SHARE * volumes.quantile(0.9)]
    # The centred mean suits scans that show the same view, and one scan suits those that do not.
    starts = [large, *([large[index]] for index in _evenly(len(large), _NUM_REFERENCES + 1)[:_NUM_REFERENCES])]
    tried = {*_evenly(len(scans), _TRIAL_SCANS), *(start[0] for start in starts)}
    with ProgressBar(
        desc="Finding a common pose", total=len(starts) * _TRIAL_ROUNDS + _ROUNDS, disable=not progress
    ) as bar:
        trials = []
        for start in starts:
            state = _Alignment(scans, {index: upright_pose(scans[index].grid) for index in start}, specification, group)
            for _ in range(_TRIAL_ROUNDS):
                state = state.improved(sorted(tried))
                bar.update()
            trials.append(state)
        state = max(trials, key=lambda trial: statistics.mean(match.score for match in trial.matches))
        for _ in range(_ROUNDS):
            state = state.improved(range(len(scans)), may_turn=True)
            bar.update()
    return state.atlas()


@dataclass(frozen=True)
class _Alignment:
    """``poses`` has the scans that make up the mean, and ``matches`` says how all those that were last tried fared."""

    scans: list[Image]
    poses: dict[int, Tensor]
    specification: InputSpecification
    group: ProcessGroup
    matches: Sequence[Match] = ()
    any_turn: bool = False

    def improved(self, indices: Sequence[int], may_turn: bool = False) -> _Alignment:
        """Align each scan to the mean of the others, since it would cling to a mean that included it."""
        budget = min(self.specification.max_voxels, _WORKING_VOXELS[max(sum(n > 1 for n in self.scans[0].shape), 2)])
        grid, poses = self._layout(min(2, max(1, len(self.poses) - 2)), budget)
        parts = {index: _weighted(resampled(self.scans[index], pose, grid)) for index, pose in poses.items()}
        total, focus = torch.stack(list(parts.values())).sum(0), self._focus(poses)
        typical = self._typical_score if may_turn else 0.0

        def matched(index: int) -> Match:
            others = total - parts[index] if index in parts and len(parts) > 1 else total
            views = others[-1:].clamp(min=0)
            mean = torch.cat([others[:-1] / views.clamp(min=1e-3), (views / min(len(parts), 2)).clamp(max=1)])
            return Atlas(grid, mean, focus, self.any_turn, self.specification.is_sized, typical).match(
                self.scans[index]
            )

        matches = list(self.group.map(matched, indices))
        state = replace(self, matches=matches)
        found = {index: match.pose for index, match in zip(indices, matches) if match.score >= state._least_score}
        turned = sum(turn_of(linear) > _FAR_TURN for linear in self._relative(found))
        any_turn = self.any_turn or (may_turn and turned >= max(2, _TURNED_SHARE * len(matches)))
        return replace(state, poses=self._without_drift(found), any_turn=any_turn)

    def atlas(self) -> Atlas:
        grid, poses = self._layout(LEAST_VIEWS, self.specification.max_voxels)
        mean = anonymous_mean(resampled(self.scans[index], pose, grid) for index, pose in poses.items())
        if not mean[-1].any():
            raise ValueError(
                f"No part of the anatomy is shown by {LEAST_VIEWS} images of the pool. "
                "Give images of one anatomy and contrast, or more of them."
            )
        scores = self._typical_score, self._least_score
        return Atlas(grid, mean, self._focus(poses), self.any_turn, self.specification.is_sized, *scores)

    @property
    def _typical_score(self) -> float:
        return statistics.median(match.score for match in self.matches)

    @property
    def _least_score(self) -> float:
        """Well below the pool's poorer members, and four robust standard deviations below its median."""
        scores = torch.tensor([match.score for match in self.matches])
        spread = 1.48 * (scores - scores.median()).abs().median()
        return float(min(0.7 * scores.quantile(0.15), scores.median() - 4 * spread).clamp(min=0.25 * scores.median()))

    def _boxes(self, poses: dict[int, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Each scan's middle, extent and spacing along the axes of atlas space."""
        rows = []
        for index, pose in poses.items():
            grid, inverse = self.scans[index].grid, torch.linalg.inv(pose)
            axes = inverse[:-1, :-1] @ grid.axes
            extent = (axes * axes.new_tensor(grid.shape)).norm(dim=1)
            rows.append(
                [apply_affine(inverse, grid.centre_mm), extent, (snapped_rotation(grid).T @ grid.axes).abs().sum(1)]
            )
        middles, extents, spacings = map(torch.stack, zip(*rows))
        return middles, extents, spacings

    def _layout(self, least_views: int, max_voxels: int) -> tuple[Grid, dict[int, Tensor]]:
        """A centred grid over the union of the views, and the poses from it."""
        middles, extents, spacings = self._boxes(self.poses)
        rank = min(max(least_views, round(_EDGE_SHARE * len(middles))), len(middles))
        low, high = (middles - extents / 2).kthvalue(rank, 0).values, -(-middles - extents / 2).kthvalue(rank, 0).values
        if not self.specification.is_sized:  # there a scan that sticks out is more likely misplaced than a new view
            middle, half = middles.quantile(0.5, dim=0), extents.quantile(0.5, dim=0) / 2
            low, high = middle - half, middle + half
        native, is_flat = spacings.quantile(0.5, dim=0), (extents / spacings).median(0).values < 1.5
        extent = torch.where(is_flat, native, (high - low).maximum(native))
        spacing = budget_spacing(Grid.centred((extent / native).round().tolist(), native.tolist()), max_voxels)
        sizes = [length / step for length, step in zip(extent.tolist(), spacing)]
        # Even, because the predictor folds pairs of voxels into channels.
        grid = Grid.centred([1 if size < 1.5 else 2 * int(size / 2 + 0.75) for size in sizes], spacing)
        centring = homogeneous(torch.eye(grid.ndim, dtype=torch.float64), (low + high) / 2)
        return grid, {index: pose @ centring for index, pose in self.poses.items()}

    def _focus(self, poses: dict[int, Tensor]) -> Tensor:
        """Scans are centred on the anatomy of interest, and their rims differ most."""
        middles, extents, _ = self._boxes(poses)
        middle = middles.mean(0)
        own_width = _FOCUS_WIDTH * extents.quantile(0.5, dim=0)
        # Scans that show different parts widen it; the small offsets of those that show the same part do not.
        spread = ((middles - middle).square().mean(0) - (own_width / 2) ** 2).clamp(min=0) * self.specification.is_sized
        return torch.stack([middle, (own_width**2 + 3 * spread).sqrt()])

    def _relative(self, poses: dict[int, Tensor]) -> Tensor:
        return torch.stack([snapped_rotation(self.scans[n].grid).T @ pose[:-1, :-1] for n, pose in poses.items()])

    def _without_drift(self, poses: dict[int, Tensor]) -> dict[int, Tensor]:
        """Undo the turn and stretch that the poses share, so that the atlas keeps the pool's typical ones."""
        typical = from_logarithm(to_logarithms(self._relative(poses)).quantile(0.5, dim=0))
        undo = homogeneous(torch.linalg.inv(typical), torch.zeros(len(typical)))
        return {index: pose @ undo for index, pose in poses.items()}


def _evenly(count: int, most: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, most)).round().long().tolist()


def _weighted(image: Tensor) -> Tensor:
    return torch.cat([image[:-1] * image[-1:], image[-1:]])
