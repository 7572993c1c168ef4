"""Makes geometry independent of the caller's autocast, autograd and matrix-product precision settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

_AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def without_autocast() -> Iterator[None]:
    device_types = [name for name in _AUTOCAST_DEVICE_TYPES if torch.is_autocast_enabled(name)]
    for name in device_types:
        torch.set_autocast_enabled(name, False)
    try:
        yield
    finally:
        for name in device_types:
            torch.set_autocast_enabled(name, True)


@contextmanager
def with_gradients() -> Iterator[None]:
    """Turn autograd on, also under ``no_grad`` and ``inference_mode``."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def in_float64(values: Tensor) -> Tensor:
    """On the CPU, if the device has no such type, as Apple's GPUs do not."""
    try:
        return values.double()
    except TypeError:
        return values.cpu().double()


def has_reduced_precision(values: Tensor) -> bool:
    """Whether a matrix product of ``values`` may use TF32 or bfloat16, as ``set_float32_matmul_precision`` allows."""
    if values.dtype != torch.float32 or values.is_mps:
        return False
    backend: Any = torch.backends.mkldnn if values.is_cpu else torch.backends.cuda
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def multiply_matrices(first: Tensor, second: Tensor) -> Tensor:
    """Compute ``first @ second`` at the full precision of their dtype."""
    return (first.double() @ second.double()).float() if has_reduced_precision(first) else first @ second


def cached_constant[Builder: Callable[..., Any]](build: Builder) -> Builder:
    """Cache tensors that are valid in any later call, even if built under ``inference_mode`` or autocast."""
    return cast(Builder, lru_cache(maxsize=512)(torch.inference_mode(False)(without_autocast()(build))))
