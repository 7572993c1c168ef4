"""What the methods that draw from a `DeformationSpace` share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.data.files import PathLike
from monai_deformaug.registration.atlas import AlignedImage
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.precision import multiply_matrices
from monai_deformaug.transforms.sampler import BatchSampler, Parameters
from monai_deformaug.utils.devices import copy_to_device

# Members are converted this many at a time, which bounds the temporaries.
_CHUNK_SIZE = 64
# Relative to the narrowest Gaussian of the kernel, and to the lattice of the model.
_NODE_SPACING_IN_SIGMAS, _MAX_COARSENING = 1.0, 1.5


class TargetFields(NamedTuple):
    """The fields from one image to pool images, as ``own - table[indices]``. ``indices`` has the targets' shape."""

    own: Tensor
    table: Tensor
    indices: Tensor


class SpaceSampler(BatchSampler):
    """
    Attributes:
        lattice: the nodes in atlas space on which samples are integrated.
    """

    def __init__(self, space: DeformationSpace | PathLike) -> None:
        self.model = self.space = DeformationSpace.resolve(space, "space")
        self.lattice = grid = self.space.flow.grid
        if self.space.model == "lddmm":  # Its velocities are band-limited, so fewer nodes resolve them.
            node_mm = _NODE_SPACING_IN_SIGMAS * min(self.space.objective.kernel.sigmas_mm)
            self.lattice = grid.coarsened([min(max(node_mm / step, 1), _MAX_COARSENING) for step in grid.spacing_mm])

    def integrate(self, image: AlignedImage, fields: Tensor) -> Parameters:
        """Return the deformations of ``image`` by a batch of fields of the space's model."""
        return image.placement.convert_displacements(
            self.space.flow.integrate(fields, self.lattice.shape), self.lattice
        )

    def get_target_fields(
        self, image: AlignedImage, targets: np.ndarray, name: Hashable, convert: Callable[[Tensor], Tensor]
    ) -> TargetFields:
        """Return the linear function ``convert`` of the space's `fields` to ``targets``. ``name`` identifies it."""
        space, device = self.space, image.device
        if space.pairwise:
            unique, indices = np.unique(targets, return_inverse=True)
            table = -convert(space.fields(image, unique.tolist()))
            return TargetFields(table.new_zeros(()), table, copy_to_device(indices.reshape(targets.shape), device))

        def convert_members() -> Tensor:
            members = space.get_replica(device).population.fields
            assert members is not None
            return torch.cat([convert(chunk) for chunk in members.split(_CHUNK_SIZE)])

        own = space.get_or_compute(image, name, lambda: convert(space.field_to_atlas(image)[None])[0])
        table = space.cache.get_or_compute((name, device, torch.get_num_threads()), convert_members)
        return TargetFields(own, table, copy_to_device(targets, device))

    def mix_fields(self, image: AlignedImage, targets: np.ndarray, weights: Tensor) -> Tensor:
        """Return the sums of the fields to ``targets`` ``(B, T)`` with the host ``weights`` ``(B, T)``."""
        unique, columns = np.unique(targets, return_inverse=True)
        matrix = weights.new_zeros(len(weights), len(unique))
        matrix.scatter_add_(1, torch.from_numpy(columns.reshape(targets.shape)), weights)
        fields = self.space.fields(image, unique.tolist())
        mixed = multiply_matrices(copy_to_device(matrix, fields.device, fields.dtype), fields.flatten(1))
        return mixed.view(-1, *fields.shape[1:])
