"""One random choice, ready to apply."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import Grid
from monai_deformaug.spatial.warp_job import Box

_OVERHEAD_BYTES = 2048  # The Python objects of a draw.


@dataclass(frozen=True)
class Draw:
    """What a sampler chose. A transform's ``draw`` returns one, and its ``apply`` takes one.

    Attributes:
        deformation: None leaves the data as it is. Its output grid may differ from its input grid.
        details: plain values for the sample's record. The transform adds ``outcome``, ``strength`` and ``fallback``.
        bias_field: ``(C, *nodes)``, on the input grid; it is added to the image channels and moves with them.
        fallback: whether the method's own rule had no answer, so that a simpler one was used.
        at_strength: the deformation with its parameters multiplied by a number up to 1, for when it has to be shrunk.
            By default the displacement itself is scaled.
        grid: the grid of the image that it was drawn for, if that had an affine. The transform sets it.
        shape: that image's shape, which the transform sets too.
        patches: the boxes of the deformed image that a transform with ``crop`` chose.
    """

    deformation: Deformation | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    bias_field: Tensor | None = None
    fallback: bool = False
    at_strength: Callable[[float], Deformation] | None = None
    grid: Grid | None = None
    shape: tuple[int, ...] | None = None
    patches: tuple[Box, ...] | None = None

    @property
    def nbytes(self) -> int:
        deformation = self.deformation
        tensors = [self.bias_field, *([deformation.field, deformation.node_positions] if deformation else [])]
        return _OVERHEAD_BYTES + sum(tensor.nbytes for tensor in tensors if tensor is not None)
