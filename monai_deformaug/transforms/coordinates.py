"""Moves points and boxes with the image that they lie in.

Points are ``(C, N, ndim)`` or ``(N, ndim)``, in voxels, with the first voxel's centre at 0. Boxes are ``(N, 2 * ndim)``
in MONAI's standard mode, lowest corner first, with the first voxel reaching from 0 to 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from monai.data import to_affine_nd
from torch import Tensor

from monai_deformaug.spatial.grid import apply_affine, voxel_grid
from monai_deformaug.spatial.warp_job import Box
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.utils.devices import copy_to_device

Move = Callable[[Tensor], Tensor]

_POINTS_PER_EDGE = 9


def holds_coordinates(values: Tensor, image_shape: tuple[int, ...]) -> bool:
    """``image_shape`` is without channels."""
    shape, ndim = tuple(values.as_subclass(Tensor).shape), len(image_shape)
    if not ndim or shape[-ndim:] == image_shape:
        return False
    return (len(shape) in (2, 3) and shape[-1] == ndim) or (len(shape) == 2 and shape[-1] == 2 * ndim)


def require_voxels_of(image: Tensor, coordinates: Tensor, name: str) -> None:
    """Coordinates that carry an affine say which voxels they are in. The identity says nothing."""
    own, wanted = (getattr(tensor, "affine", None) for tensor in (coordinates, image))
    if own is None or wanted is None or torch.equal(own, torch.eye(len(own)).to(own)):
        return
    if not torch.allclose(to_affine_nd(3, own), to_affine_nd(3, wanted), atol=1e-3):
        raise ValueError(
            f"{name} has another affine than the image, but must be in its voxels. "
            "Take it there first, with ApplyTransformToPointsd and the image as refer_keys."
        )


def warp_coordinates(coordinates: Tensor, draw: Draw, boxes: Sequence[Box] | None) -> list[Tensor]:
    """Return points or boxes where ``draw`` moves them, in the voxels of each of ``boxes`` or of the whole output."""
    ndim, deformation = len(draw.shape or ()), draw.deformation
    warped = moved(
        coordinates, (lambda points: points) if deformation is None else deformation.to("cpu").preimages, ndim
    )
    if boxes is None:
        return [warped]
    starts = torch.tensor([[axis.start for axis in box] * (warped.shape[-1] // ndim) for box in boxes])
    return [warped - start for start in copy_to_device(starts, warped.device, warped.dtype)]


def moved(coordinates: Tensor, move: Move, ndim: int) -> Tensor:
    """``move`` takes voxel positions ``(ndim, N)``. A box becomes the smallest that holds what was in it."""
    values = coordinates.as_subclass(Tensor).detach().to("cpu", torch.float64)
    is_box = values.shape[-1] == 2 * ndim
    if is_box:
        shares = voxel_grid((2,) * ndim, (_POINTS_PER_EDGE,) * ndim)
        steps = apply_affine(shares.affine, shares.indices(values)).flatten(1).T
        steps = steps[((steps < 1e-6) | (steps > 1 - 1e-6)).any(1)]
        values = torch.lerp(values[:, None, :ndim], values[:, None, ndim:], steps) - 0.5
    points = values.reshape(-1, ndim).T.clone()
    is_known = points.isfinite().all(0)  # NaN marks a landmark that is absent
    points[:, is_known] = move(points[:, is_known]).to(points) if is_known.any() else points[:, is_known]
    values = points.T.reshape(values.shape)
    values = torch.cat([values.amin(1), values.amax(1)], dim=1) + 0.5 if is_box else values
    return values.to(coordinates.dtype if coordinates.is_floating_point() else torch.float32).to(coordinates.device)
