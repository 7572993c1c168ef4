"""Short summaries of long vectors that keep the angles between them."""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.spatial.precision import multiply_matrices

_LENGTH = 48


def sketch(rows: Tensor) -> Tensor:
    """Each row times a fixed matrix of random signs, as a unit vector. A hash gives the signs, for all time."""
    count = rows.shape[1] * _LENGTH
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"sketch").digest(count // 8), np.uint8))
    signs = 2 * torch.from_numpy(bits).view(-1, _LENGTH).to(rows) - 1
    return torch.nn.functional.normalize(multiply_matrices(rows, signs), dim=1)
