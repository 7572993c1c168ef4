"""The flow of a stationary velocity."""

from __future__ import annotations

import torch
from torch import Tensor

from monai_deformaug.spatial.grid import voxel_indices
from monai_deformaug.spatial.lookup import sample_linear


def exponential(velocity: Tensor, num_squarings: int = 4) -> Tensor:
    """The displacement of ``Exp(velocity)`` by scaling and squaring. Both are ``(B, ndim, *shape)``, in voxels.

    The first small step uses the midpoint rule, which costs one squaring and saves several.
    """
    identity = voxel_indices(velocity.shape[2:], velocity)
    small = velocity / 2**num_squarings
    displacement = sample_linear(small, torch.add(identity, small, alpha=0.5))
    for _ in range(num_squarings):
        displacement = displacement + sample_linear(displacement, identity + displacement)
    return displacement
