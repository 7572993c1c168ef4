"""Points in each labelled structure, by which the view check finds structures that would leave the image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.node_fields import estimate_preimages
from monai_deformaug.transforms.labels import looks_like_classes
from monai_deformaug.transforms.voxel_sampling import convert_to_coordinates, sample_class_voxels
from monai_deformaug.utils.devices import copy_to_device

_TOTAL_POINTS, _MIN_POINTS_PER_STRUCTURE, _MAX_POINTS_PER_STRUCTURE = 4096, 32, 128
# By dimension. In a slice a small loss is a long cut, so structures keep this fraction of the image from its edge, if
# they did before.
_MAX_LOSS, _MARGIN = {2: 0.0, 3: 0.08}, {2: 0.035, 3: 0.0}
_MAX_ZOOM = 1.12
_ITERATION_COUNT = 5


@dataclass(frozen=True)
class Landmarks:
    """
    Attributes:
        points: ``(ndim, structures, points)``, voxels spread evenly through each structure.
        margins: ``(2, ndim, structures, 1)``, how far from the first and the last face of each axis they must stay. It
            is ``-inf`` for a face that cuts the structure already, through which it may leave further.
    """

    points: Tensor
    margins: Tensor

    @classmethod
    def from_label(cls, label: Tensor) -> Landmarks:
        shape, has_class_indices = tuple(label.shape[1:]), len(label) == 1 and looks_like_classes(label)

        def get_count(value_count: int) -> int:
            structure_count = max(value_count - 1, 1) if has_class_indices else len(label)
            return min(max(_TOTAL_POINTS // structure_count, _MIN_POINTS_PER_STRUCTURE), _MAX_POINTS_PER_STRUCTURE)

        all_indices, all_cuts = [], []
        for channel in label:
            classes = channel if has_class_indices else channel.float() > 0.5
            values, indices = sample_class_voxels(classes, get_count)
            faces = [classes.select(axis, end).float().unique() for end in (0, -1) for axis in range(len(shape))]
            is_cut = torch.stack([(values[:, None] == face).any(1) for face in faces])
            (kept,) = ((values != 0) & ~is_cut.all(0)).nonzero(as_tuple=True)
            all_indices.append(indices[kept])
            all_cuts.append(is_cut[:, kept])
        points = convert_to_coordinates(torch.cat(all_indices), shape, 0)
        last = per_component([size - 1 for size in shape], points, 1)
        margins = (torch.stack([points.amin(2), last - points.amax(2)]) / 2).minimum(_MARGIN[len(shape)] * last)
        return cls(points, margins.masked_fill(torch.cat(all_cuts, 1).view_as(margins), -torch.inf)[..., None])

    @property
    def nbytes(self) -> int:
        return self.points.nbytes + self.margins.nbytes

    @property
    def is_empty(self) -> bool:
        return self.points.numel() == 0

    def to(self, device: torch.device) -> Landmarks:
        return Landmarks(copy_to_device(self.points, device), copy_to_device(self.margins, device))

    def locate(self, fields: Tensor, matrices: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return ``(B, *points.shape)``: about where each deformation moves the points. ``matrices`` is on the host."""
        inverses = copy_to_device(torch.linalg.inv_ex(matrices).inverse, fields.device, fields.dtype)
        points = copy_to_device(self.points, fields.device).flatten(1)[None]
        return estimate_preimages(fields, inverses, shape, points, _ITERATION_COUNT).unflatten(2, self.points.shape[1:])

    def are_surely_in_view(self, fields: Tensor, matrices: Tensor, shape: tuple[int, ...]) -> bool:
        """Test host tensors by bounds on the fields, which takes a fraction of the time of `locate`."""
        inverses, values = (
            torch.linalg.inv_ex(matrices).inverse.numpy()[:, :-1],
            fields.numpy().reshape(*fields.shape[:2], -1),
        )
        low, high = values.min(2, keepdims=True), values.max(2, keepdims=True)
        points = self.points.numpy().reshape(len(shape), -1) - (low + high) / 2
        centres = (inverses[..., :-1] @ points + inverses[..., -1:]).reshape(-1, *self.points.shape)
        radii, margins = (abs(inverses[..., :-1]) @ (high - low) / 2)[..., None], self.margins.numpy()
        last = np.array(shape)[:, None, None] - 1
        return bool(((centres - radii >= margins[0]) & (centres + radii <= last - margins[1])).all())

    def compute_view_changes(self, fields: Tensor, matrices: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Find the change of view ``x -> scales * x + offsets`` that keeps every structure in the output.

        Returns:
            ``scales`` and ``offsets`` ``(B, ndim)``, and the masks ``(B,)`` of the rows that need a change and of those
            for which it is small enough.
        """
        positions, last = self.locate(fields, matrices, shape), per_component([size - 1 for size in shape], fields, 0)
        overshoot = torch.stack([-positions, positions - last[:, None, None]], dim=1)
        overshoot += copy_to_device(self.margins, fields.device)
        loss = overshoot.amax((1, 2)).gt_(0).mean(2).amax(1)
        is_changed = loss > _MAX_LOSS[len(shape)]
        before, after = overshoot.amax((3, 4)).masked_fill_(~is_changed[:, None, None], -torch.inf).unbind(1)
        widening = ((before + after).clamp(min=0) / last.clamp(min=1)).amax(1, keepdim=True)
        # All axes widen alike, so that shapes are kept, except one across a slab that cuts every structure.
        widenings = widening * (torch.maximum(before, after) > -torch.inf)
        margins = widenings * (last / 2)
        offsets = (after - margins).clamp_(min=0) - (before - margins).clamp_(min=0) - margins
        return 1 + widenings, offsets, is_changed, widening[:, 0] <= _MAX_ZOOM - 1
