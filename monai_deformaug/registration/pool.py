"""Streams a user's images from disk into reduced copies."""

from __future__ import annotations

import hashlib
import os
import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.data import formats
from monai_deformaug.data.disk_list import DiskList
from monai_deformaug.data.images import Image
from monai_deformaug.data.reading import Reader, pool_items
from monai_deformaug.registration.atlas import packed
from monai_deformaug.registration.reduction import reduced
from monai_deformaug.registration.specification import InputSpecification, longest_side, rescaled
from monai_deformaug.utils.arguments import checked_integer
from monai_deformaug.utils.progress import ProgressBar

MIN_POOL_SIZE = 3
DEFAULT_MAX_VOXELS = {2: 160**2, 3: 2**17}
_MIN_LENGTH = 8


@dataclass(frozen=True)
class Pool:
    """
    Attributes:
        images: the reduced copies, on disk.
        window: the median of the intensities ``(2, C)`` that their 0 and 1 stand for.
        digest: identifies their content.
    """

    images: DiskList[Image]
    specification: InputSpecification
    window: Tensor
    digest: str

    @classmethod
    def read(cls, images: Any, reader: Reader, max_voxels: int | None, spline_order: int, progress: bool) -> Pool:
        """Only one full-size image is in memory at a time."""
        if max_voxels is not None:
            max_voxels = checked_integer("max_voxels", max_voxels, 256)
        items = checked_pool(images)
        copies: DiskList[Image] = DiskList()
        windows, grids, units, digest = [], [], [], hashlib.sha256()
        for index in ProgressBar(range(len(items)), "Reading images", disable=not progress):
            image = reader(reader.item_of(items, index), f"images[{index}]")
            if index == 0:
                budget, first = max_voxels or DEFAULT_MAX_VOXELS[max(sum(n > 1 for n in image.shape), 2)], image.name
                specification = InputSpecification(image.grid.ndim, len(image.values), budget, spline_order)
            specification.check(image, first)
            copy, window = reduced(replace(image, grid=rescaled(image.grid, 1)), specification.copy_voxels)
            _require_content(copy, image)
            copies.append(copy.to("cpu", torch.float16))
            windows.append(window.cpu())
            grids.append(image.grid)
            units.append(image.unit_mm)
            digest.update(repr(image.grid.state()).encode() + packed(copy.values).contiguous().numpy().tobytes())
            del image

        size_mm = statistics.median_low(longest_side(grid) * (unit or 1) for grid, unit in zip(grids, units))
        # Volumes with voxels of 1 are mostly true millimetres, and pictures never are.
        is_sized = specification.ndim == 3 or any(units)
        specification = replace(specification, size_mm=size_mm, is_sized=is_sized)
        standard, images = list(map(specification.standard_grid, grids)), DiskList[Image]()
        for copy, old, new in zip(copies, grids, standard):
            images.append(replace(copy, grid=rescaled(copy.grid, longest_side(new) / longest_side(old))))
        all_axes = [grid.axes if is_sized else grid.axes / grid.spacing_mm[0] for grid in standard]
        specification = replace(specification, axes=_shared(all_axes))
        return cls(images, specification, torch.stack(windows).median(0).values, digest.hexdigest())


def checked_pool(images: Any) -> Any:
    items = pool_items(images)
    if len(items) < MIN_POOL_SIZE:
        source = f"'{images}'" if isinstance(images, str | os.PathLike) else "images"
        raise ValueError(
            f"{source} holds {len(items)} image(s), but a pool needs at least {MIN_POOL_SIZE}, and 20 or more work "
            f"best. Add images; they need no labels. In a folder, {formats.NAMES} count."
        )
    return items


def _shared(all_axes: list[Tensor]) -> list[list[float]] | None:
    tolerance = 0.01 * float(all_axes[0].norm(dim=0).min())
    alike = all(torch.allclose(axes, all_axes[0], rtol=0.01, atol=tolerance) for axes in all_axes)
    return all_axes[0].tolist() if alike else None


def _require_content(copy: Image, image: Image) -> None:
    if not copy.values.any():
        raise ValueError(f"{image.name} is constant or has no finite voxel, so it shows no anatomy. Remove it.")
    if sum(size >= _MIN_LENGTH for size in copy.shape) < 2:
        raise ValueError(
            f"{image.name} has shape {image.shape}, but needs content of at least {_MIN_LENGTH} voxels along two axes. "
            "Remove it, or check that its channels come first."
        )
