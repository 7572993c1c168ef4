"""Registers one image to another: by way of the atlas, and then directly and in more detail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.registration.atlas import AlignedImage, Atlas, resampled
from monai_deformaug.registration.detail import follow_forces, lattice_of, refine
from monai_deformaug.registration.reduction import budget_spacing
from monai_deformaug.registration.specification import InputSpecification
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.flows import Flow
from monai_deformaug.spatial.grid import Grid
from monai_deformaug.utils.cuda_graphs import CudaGraphCache

_DETAIL_OVER_ATLAS = 8
_WHOLE_SHARE = 0.75


class Side(NamedTuple):
    aligned: AlignedImage
    values: Tensor


def register_pair(
    pair: Sequence[Side],
    specification: InputSpecification,
    atlas: Atlas,
    flow: Flow,
    predict: Callable[[Tensor, Tensor], Tensor],
    detail: bool,
    refine_steps: int,
    graphs: CudaGraphCache,
) -> Deformation:
    """``pair`` is the moving image and the fixed one."""
    aligned, device = [side.aligned for side in pair], pair[0].values.device
    budget = _DETAIL_OVER_ATLAS * specification.max_voxels

    @cache
    def copy(number: int) -> Image:
        return specification.reduce(Image(pair[number].values, aligned[number].placement.grid), budget)[0].to(device)

    # A part of the anatomy, or an unusual image, may find its place better in the other image than in the atlas.
    weak, strong = sorted((0, 1), key=lambda number: (aligned[number].well_aligned, aligned[number].match.covered))
    if not aligned[weak].well_aligned or aligned[weak].match.covered < _WHOLE_SHARE * aligned[strong].match.covered:
        pose = atlas.pose_against(copy(weak), aligned[weak], aligned[strong])
        placement = replace(aligned[weak].placement, pose=pose)
        aligned[weak] = replace(aligned[weak], values=resampled(copy(weak), pose, atlas.grid), placement=placement)

    moves, lattice = flow.integrate(predict(aligned[0].values.to(device), aligned[1].values)[None]), flow.grid
    if detail or refine_steps:
        grid = _finer(atlas.grid, copy(1), aligned[1], budget) if detail else atlas.grid
        moving, fixed = (resampled(copy(n), aligned[n].placement.pose, grid)[None] for n in (0, 1))
        if detail:
            run_demons = partial(follow_forces, grid=grid, coarsest=atlas.grid)
            moves = graphs.run(grid.key, run_demons, moving, fixed, moves)
        if refine_steps:
            moves = refine(moving, fixed, grid, moves, refine_steps)
        lattice = lattice_of(grid)
    return aligned[1].placement.pull(moves[0], lattice, aligned[0].placement, detail=2)


def _finer(grid: Grid, copy: Image, aligned: AlignedImage, max_voxels: int) -> Grid:
    """The same box, with the copy's own spacing as far as ``max_voxels`` allows."""
    native = (torch.linalg.solve(aligned.placement.pose, copy.grid.affine)[:-1, :-1]).norm(dim=1).tolist()
    sizes = [
        max(size, round(length / step)) if size > 1 else 1
        for size, length, step in zip(grid.shape, grid.extent_mm, native)
    ]
    fine = grid.resized(sizes)
    factors = [new / old for new, old in zip(budget_spacing(fine, max_voxels), fine.spacing_mm)]
    # Resized in one step, so that equal shapes have bitwise equal spacings and share cached matrices and graphs.
    return grid.resized(fine.coarser_shape(factors))
