"""Conversions between the dtype of an image and the dtype in which it is interpolated."""

from __future__ import annotations

import torch
from torch import Tensor

SIGNED_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 if it holds every value of ``dtype``, and float64 otherwise."""
    return torch.float64 if dtype != torch.float32 and dtype.itemsize >= 4 else torch.float32


def convert_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round and saturate, where a cast would truncate and wrap."""
    if dtype == torch.bool:
        return values > 0.5
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        values = values.round().clamp(float(limits.min), float(limits.max))
    return values.to(dtype)


def view_as_signed(values: Tensor) -> Tensor:
    """View integers as signed ones of the same width, because wide unsigned dtypes lack most operators."""
    return values if values.is_floating_point() else values.view(SIGNED_DTYPES[values.dtype.itemsize])
