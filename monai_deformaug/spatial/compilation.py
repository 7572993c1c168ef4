"""Optionally runs the torch resampler under ``torch.compile``. It is opt-in, because compiling takes half a minute."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.spatial.resampling import Interpolator, interpolate_all

COMPILE_VARIABLE = "MONAI_DEFORMAUG_COMPILE"
_MAX_COMPILED_VARIANTS = 64
_has_failed = False


def is_compile_enabled() -> bool:
    return os.environ.get(COMPILE_VARIABLE) == "1" and not _has_failed


def interpolate_compiled(interpolators: Sequence[Interpolator], points: Tensor) -> list[Tensor]:
    """Run `interpolate_all`, compiled if possible. A compile error warns once and disables compilation."""
    global _has_failed
    # The label mode has data-dependent shapes.
    if is_compile_enabled() and not any(i.is_label_mode or i.not_finite is not None for i in interpolators):
        try:
            return _get_compiled_function()(interpolators, points)
        except Exception as error:
            _has_failed = True
            warnings.warn(f"{COMPILE_VARIABLE} is set, but compiling failed, so it is ignored: {error}", stacklevel=2)
    return interpolate_all(interpolators, points)


@cache
def _get_compiled_function() -> Callable[..., list[Tensor]]:
    # Loader workers may not start processes of their own, and every index is clamped.
    options: dict[str, Any] = {"compile_threads": 1, "assert_indirect_indexing": False}
    compiled = torch.compile(interpolate_all, dynamic=True, fullgraph=True, options=options)
    return torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_VARIANTS)(compiled)
