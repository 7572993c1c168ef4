"""A population of chest-like images with a labelled heart, in 2D or 3D."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_deformaug.data import nifti
from monai_deformaug.data.files import PathLike, write_file
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.grid import per_component, voxel_indices
from monai_deformaug.spatial.separable import blur

NUM_CLASSES = 4
_FIELD_OF_VIEW_MM = 256
_NUM_SHAPE_MODES = 8

# Centre, radii (both in half-widths of the image), brightness and label. Later organs cover earlier ones.
_ORGANS = (
    ((0.0, 0.0, 0.0), (0.74, 0.86, 0.9), 0.45, 0),  # body
    ((-0.05, 0.46, 0.1), (0.48, 0.26, 0.6), 0.08, 0),  # lungs
    ((-0.05, -0.5, 0.1), (0.44, 0.2, 0.6), 0.08, 0),
    ((0.54, 0.0, 0.0), (0.12, 0.14, 0.8), 0.65, 0),  # spine
    ((0.3, 0.24, 0.0), (0.1, 0.1, 0.8), 0.9, 0),  # aorta
    ((0.22, -0.2, -0.2), (0.12, 0.16, 0.4), 0.85, 0),  # atrium
    ((-0.24, -0.14, 0.0), (0.27, 0.24, 0.4), 0.85, 1),  # right ventricle
    ((-0.12, 0.13, 0.0), (0.28, 0.28, 0.45), 0.3, 2),  # myocardium
    ((-0.12, 0.13, 0.0), (0.18, 0.18, 0.32), 0.9, 3),  # left ventricle
)


def make_phantoms(count: int, shape: Sequence[int] = (64, 64), seed: int = 0) -> list[dict[str, MetaTensor]]:
    """Data dicts with an ``"image"`` and a ``"label"``. Every seed draws from the same population."""
    ndim, generator = len(shape), torch.Generator().manual_seed(seed)
    population = torch.Generator().manual_seed(2020)
    modes = torch.stack([_smooth_noise(ndim, shape, 0.13, population) for _ in range(_NUM_SHAPE_MODES)])
    half = per_component([(size - 1) / 2 for size in shape], modes, ndim)
    affine = torch.diag(torch.tensor([_FIELD_OF_VIEW_MM / size for size in shape] + [1.0] * (4 - ndim)))
    cases = []
    for _ in range(count):
        velocity = torch.tensordot(torch.randn(_NUM_SHAPE_MODES, generator=generator), modes, dims=1)
        moves = exponential(0.06 / math.sqrt(_NUM_SHAPE_MODES) * half * velocity[None])[0]
        shift = 0.02 * torch.randn(half.shape, generator=generator)
        image, label = _paint((voxel_indices(shape, moves) + moves) / half - 1 + shift)
        image = image * (1 + 0.05 * _smooth_noise(1, shape, 0.3, generator))
        image = (image + 0.04 * torch.randn(image.shape, generator=generator)).abs()
        cases.append({"image": MetaTensor(image, affine=affine), "label": MetaTensor(label, affine=affine)})
    return cases


def write_phantoms(folder: PathLike, count: int = 30) -> Path:
    """A small 2D data set in the Decathlon layout. Files that exist are kept."""
    for number, case in enumerate(make_phantoms(count), start=1):
        for key, values in case.items():
            path = Path(folder, f"{key}sTr", f"case_{number}{nifti.WRITTEN_SUFFIX}")
            if not path.exists():
                write_file(path, nifti.encode(values.numpy(), values.affine.numpy(), path.name))
    return Path(folder)


def _smooth_noise(channels: int, shape: Sequence[int], width: float, generator: torch.Generator) -> Tensor:
    # Made on a larger box and cropped, because blurring leaves more variance near a border.
    noise = blur(torch.randn(channels, *[48] * len(shape), generator=generator), [24 * width] * len(shape))
    inner = noise[(slice(None), *[slice(12, 36)] * len(shape))]
    return blur(inner / inner.square().mean().sqrt(), [0] * len(shape), shape)


def _paint(points: Tensor) -> tuple[Tensor, Tensor]:
    ndim = len(points)
    image, label = torch.zeros_like(points[:1]), torch.zeros_like(points[:1], dtype=torch.uint8)
    for centre, radii, brightness, value in _ORGANS:
        offsets = (points - per_component(centre[:ndim], points, ndim)) / per_component(radii[:ndim], points, ndim)
        depth_voxels = (1 - offsets.square().sum(0, keepdim=True).sqrt()) * min(radii) * max(points.shape) / 2
        image = image.lerp(torch.tensor(brightness), torch.sigmoid(3 * depth_voxels))
        label[depth_voxels > 0] = value
    return image, label
