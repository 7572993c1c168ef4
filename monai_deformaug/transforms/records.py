"""A sample's metadata: its affine, and the entry in ``applied_operations`` from which it can be inverted."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms.lazy.functional import apply_pending
from monai.utils import TraceKeys
from torch import Tensor

from monai_deformaug.data.images import Image, as_tensor
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import Grid, apply_affine, shift_to
from monai_deformaug.spatial.warp_job import Box
from monai_deformaug.transforms.coordinates import holds_coordinates, moved
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.keys import Resampling

_IDENTITY = torch.eye(4, dtype=torch.float64)
_IDENTITIES = [np.eye(size)[None] for size in range(6)]


def received(data: Any, name: str) -> Tensor:
    """A tensor with no pending lazy operations. The caller's keeps its own."""
    if not isinstance(data, MetaTensor):
        return as_tensor(data, name)
    return apply_pending(MetaTensor(data.as_tensor()).copy_meta_from(data))[0] if data.pending_operations else data


class Recorder(NamedTuple):
    """Writes metadata. ``transform_info`` is MONAI's part of a record, or None if the transform is not tracing."""

    transform_info: dict[str, Any] | None

    def attach_metadata(
        self,
        samples: Sequence[dict[Hashable, Tensor]],
        draw: Draw,
        originals: Mapping[Hashable, Tensor],
        images: Mapping[Hashable, Image],
        resampling: Mapping[Hashable, Resampling],
        boxes: Sequence[Box] | None,
    ) -> None:
        """Replace the plain tensors in ``samples``, one dict per box, by ``MetaTensor``s with affines and records."""
        if not get_track_meta():
            return
        changes = get_grid_changes(draw, boxes)
        descriptions = describe_draw(draw, next(iter(images.values()), None), boxes)
        for key, original in originals.items():
            shape = images[key].shape if key in images else draw.shape
            affines = None if changes is None else change_affine(original, changes)
            for index, (sample, description) in enumerate(zip(samples, descriptions)):
                sample[key] = output = _copy_metadata(sample[key], original)
                if affines is not None:
                    output.meta["affine"] = torch.from_numpy(affines[index])
                output.applied_operations.extend(self.create_records(description, shape, resampling[key]))

    def create_records(
        self, description: dict[str, Any], shape: tuple[int, ...] | None, resampling: Resampling
    ) -> list[dict[str, Any]]:
        """Return what to append to one output's ``applied_operations``."""
        if self.transform_info is None:
            return []
        options = {"mode": resampling.mode, "padding_mode": resampling.padding_mode, "is_image": resampling.is_image}
        record = {
            TraceKeys.DO_TRANSFORM: "field" in description or "box" in description,
            TraceKeys.ORIG_SIZE: shape,
            TraceKeys.EXTRA_INFO: description | options,
        }
        return [self.transform_info | record]


def get_grid_changes(draw: Draw, boxes: Sequence[Box] | None) -> np.ndarray | None:
    """Return a matrix from each output's voxels to the input's at the same world position; None for the identity."""
    change = None if draw.deformation is None else draw.deformation.change_of_grid
    if boxes is None:
        return None if change is None else change.numpy()[None]
    shifts = _IDENTITIES[len(boxes[0]) + 1].repeat(len(boxes), 0)
    shifts[:, :-1, -1] = [[axis.start for axis in box] for box in boxes]
    return shifts if change is None else change.numpy() @ shifts


def change_affine(original: Tensor, changes: np.ndarray) -> np.ndarray:
    """Return the affine of ``original`` times each of ``changes``, which may have another dimension."""
    affine = torch.as_tensor(getattr(original, "meta", {}).get("affine", _IDENTITY)).numpy(force=True)
    if changes.shape[-1] != len(affine):
        ndim, embedded = min(changes.shape[-1], len(affine)) - 1, _IDENTITIES[len(affine)].repeat(len(changes), 0)
        embedded[:, :ndim, :ndim], embedded[:, :ndim, -1] = changes[:, :ndim, :ndim], changes[:, :ndim, -1]
        changes = embedded
    return affine @ changes


def describe_draw(draw: Draw, image: Image | None, boxes: Sequence[Box] | None) -> list[dict[str, Any]]:
    """Return what every key's record holds, for each box. The field stays coarse, since records travel in batches."""
    deformation, description = draw.deformation, dict(draw.details)
    if deformation is not None:
        grid, change = image.grid if image and image.has_affine else deformation.input_grid, deformation.change_of_grid
        affine = grid.affine.numpy()
        description |= {
            "field": deformation.field.numpy(force=True),
            "matrix": deformation.matrix.numpy(),
            "input_affine": affine.copy(),
            "output_affine": affine.copy() if change is None else affine @ change.numpy(),
            "output_shape": deformation.output_grid.shape,
        }
    if boxes is None:
        return [description]
    return [description | {"box": [(axis.start, axis.stop) for axis in box]} for box in boxes]


def _copy_metadata(values: Tensor, original: Tensor) -> MetaTensor:
    if not isinstance(original, MetaTensor):
        return MetaTensor(values)
    # MONAI's constructor and its deep copy of attributes would each take as long as a warp on a GPU.
    output = values.as_subclass(MetaTensor)
    output.__dict__ = {name: v.copy() if type(v) in (dict, list) else v for name, v in vars(original).items()}
    return output


def _with_changed_grid(values: Tensor, original: Tensor, change: Tensor | None) -> Tensor:
    """Return ``values`` with a copy of the original's metadata, whose affine ``change`` takes to their grid."""
    if not get_track_meta():
        return values
    output = _copy_metadata(values, original)
    if change is not None:
        output.meta["affine"] = torch.from_numpy(change_affine(original, change.numpy()[None])[0])
    return output


def recorded_deformation(record: Mapping[str, Any]) -> Deformation | None:
    """The deformation in one of our entries of ``applied_operations``, on the sample's own grids.

    It is None if the sample was at most cropped.
    """
    whole, box = _whole_deformation(record), _box_of(record)
    return whole if whole is None or box is None else whole.cropped(box)


def undone(data: MetaTensor, record: Mapping[str, Any]) -> Tensor:
    """As with MONAI's croppers, what lay beyond a patch comes back as zeros."""
    deformation, box, details = _whole_deformation(record), _box_of(record), record[TraceKeys.EXTRA_INFO]
    shape = tuple(map(int, record[TraceKeys.ORIG_SIZE])) if deformation is None else deformation.output_grid.shape
    if holds_coordinates(data, shape if box is None else tuple(axis.stop - axis.start for axis in box)):
        return _coordinates_undone(data, deformation, box, len(shape))
    if box is not None:
        whole = data.as_tensor().new_zeros(len(data), *shape)
        whole[(..., *box)] = data.as_tensor()
        data = _with_changed_grid(whole, data, torch.linalg.inv(shift_to(box)))
    if deformation is None:
        return data
    # A fill suits the key that it was given for, but not the prediction that is inverted in its place.
    padding_mode = details["padding_mode"] if details["padding_mode"] in ("zeros", "reflection") else "border"
    resampling = Resampling.checked(details["mode"], padding_mode, bool(details["is_image"]))
    inverse, values = deformation.to(data.device).inverse(), data.as_subclass(Tensor)
    return _with_changed_grid(inverse.warp(values, *resampling.for_values(values)), data, inverse.change_of_grid)


def _coordinates_undone(data: MetaTensor, deformation: Deformation | None, box: Box | None, ndim: int) -> Tensor:
    shift = shift_to(box or [slice(0, 1)] * ndim)

    def move(points: Tensor) -> Tensor:
        points = apply_affine(shift, points)
        return points if deformation is None else deformation.map_points(points)

    return _with_changed_grid(moved(data, move, ndim), data, torch.linalg.inv(shift))


def _box_of(record: Mapping[str, Any]) -> Box | None:
    ends = record[TraceKeys.EXTRA_INFO].get("box")
    return None if ends is None else tuple(slice(int(start), int(stop)) for start, stop in ends)


def _whole_deformation(record: Mapping[str, Any]) -> Deformation | None:
    details = record[TraceKeys.EXTRA_INFO]
    if "field" not in details:
        return None
    input_grid = Grid(record[TraceKeys.ORIG_SIZE], details["input_affine"])
    output_grid = Grid(details["output_shape"], details["output_affine"])
    return Deformation(details["field"], output_grid, input_grid, torch.as_tensor(details["matrix"]))
