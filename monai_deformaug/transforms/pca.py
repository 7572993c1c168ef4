"""Principal components of a few long vectors, from their Gram matrix, and steps of a given length along them.

Every function takes any leading batch dimensions.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# Float32 inputs leave relative errors of about 1e-7 in the Gram matrix.
_MIN_RELATIVE_EIGENVALUE = 1e-6


class Modes(NamedTuple):
    """Mode ``i`` is ``weights[i] @ vectors``. It has unit norm, and the vectors have ``variances[i]`` along it.

    A mode without variance has a variance and weights of exactly 0.
    """

    weights: Tensor
    variances: Tensor


def compute_principal_modes(gram: Tensor, mode_count: int, centre: bool = True) -> Modes:
    """Return the leading modes on the host, about the vectors' mean or, without ``centre``, about zero."""
    gram, count = gram.to("cpu", torch.float64), gram.shape[-1]
    projection = torch.eye(count, dtype=torch.float64) - centre / count
    values, vectors = torch.linalg.eigh(projection @ gram @ projection)
    values, vectors = values.flip(-1)[..., :mode_count], vectors.flip(-1)[..., :mode_count].mT
    has_variance = values > _MIN_RELATIVE_EIGENVALUE * gram.diagonal(0, -2, -1).mean(-1, keepdim=True)
    # An eigenvector's sign is arbitrary; fixing it makes a seed mean the same with every LAPACK.
    vectors = vectors * vectors.gather(-1, vectors.abs().argmax(-1, keepdim=True)).sign()
    scales = torch.where(has_variance, values.rsqrt(), 0)
    return Modes(vectors @ projection * scales[..., None], torch.where(has_variance, values / count, 0))


def scale_to_ellipsoid(direction: Tensor, variances: Tensor, radius: Tensor | float) -> Tensor:
    """Return the multiple of ``direction`` that lies ``radius`` standard deviations out (AdvEigAug, Eq. 9).

    Modes without variance are left out. If that leaves no direction, the result is 0.
    """
    direction = direction * (variances > 0)
    direction = direction / direction.abs().amax(-1, keepdim=True)
    length = (direction.square() / variances).nansum(-1, keepdim=True).sqrt()
    return (radius * direction / length).nan_to_num(0)


def maximise_on_ellipsoid(gradient: Tensor, variances: Tensor, radius: Tensor | float) -> Tensor:
    """Return the point ``radius`` standard deviations out where a linear function with this gradient is highest."""
    return scale_to_ellipsoid(variances * gradient, variances, radius)
