"""Device validation, and host-to-device transfers that do not block the host."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def validate_device(device: torch.device | str | int) -> torch.device:
    """Return ``device`` with its index resolved, so that it equals the ``device`` of a tensor on it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device {device!r} cannot be used here ({error}). Use 'cpu', or leave it out.") from error


def copy_to_device(values: Tensor | np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return ``values`` on ``device``. An upload is asynchronous; a copy to the host is complete on return."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if not tensor.is_cpu or device == CPU:
        return tensor.to(device, dtype)
    if device.type == "cuda":  # A copy from pageable memory can block until the stream is idle.
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A CUDA graph cannot contain an upload: its replay would read freed host memory.")
        tensor = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, pin_memory=True).copy_(tensor)
    elif dtype is not None:
        tensor = tensor.to(dtype)
    return tensor.to(device, non_blocking=device.type != "mps")  # MPS does not keep the source alive.
