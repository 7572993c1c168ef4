"""Stage 1 of a sample: what a method of augmentation implements, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.registration.atlas import AlignedImage
from monai_deformaug.registration.fitted_model import FittedModel
from monai_deformaug.spatial.grid import Grid
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.utils.devices import CPU, copy_to_device

# Fields (B, ndim, *nodes) in voxels on a device, and float64 matrices (B, ndim + 1, ndim + 1) on the host.
Parameters = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Case:
    """One training sample, as plain tensors.

    Attributes:
        channels: the image under each image key.
        label: None if the data has none.
        device: where the sample will be resampled.
    """

    channels: tuple[Image, ...]
    label: Tensor | None
    grid: Grid
    device: torch.device = CPU
    _aligned: AlignedImage | None = None

    @cached_property
    def image(self) -> Tensor:
        """The channels of all image keys, ``(C, *grid.shape)``."""
        return Image.stack(self.channels).values

    @property
    def aligned(self) -> AlignedImage:
        """The image in the atlas space of the sampler's model."""
        if self._aligned is None:
            raise AttributeError("This case is not aligned, because its sampler has no model. Set sampler.model.")
        return self._aligned

    @property
    def is_outlier(self) -> bool:
        return self._aligned is not None and not self._aligned.inlier


class Proposal(NamedTuple):
    """A batch of draws for one case, before their constraints are enforced.

    Attributes:
        compute_parameters: takes row indices and, for each, a strength up to 1. None leaves the geometry as it is.
        details: for each row, plain values for its record.
        fallbacks: for each row, whether a simpler rule replaced the method's own.
        bias_fields: ``(B, C, *nodes)``; see `Draw`.
        grids: the output and input grids, if they are not the case's.
    """

    compute_parameters: Callable[[np.ndarray, np.ndarray], Parameters] | None = None
    details: Sequence[Mapping[str, Any]] | None = None
    fallbacks: Sequence[bool] | None = None
    bias_fields: Tensor | None = None
    grids: tuple[Grid, Grid] | None = None


class BatchSampler(ABC):
    """One method of augmentation: it proposes deformations, and a transform does all the rest.

    Threads share a sampler, so it keeps what belongs to one call in local variables.

    Attributes:
        model: the fitted model that it draws from, if any. Cases then come aligned, and outliers go elsewhere.
        needs_label: whether it reads ``case.label``.
        image_mode: how images are interpolated unless the transform is given a ``mode``.
        can_prefetch: whether its draws depend on nothing but the case, so that they can be made ahead. Otherwise every
            generator has a count of 1.
    """

    model: FittedModel | None = None
    needs_label = False
    image_mode = "bilinear"
    can_prefetch = False

    @abstractmethod
    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        """Propose ``generator.count`` independent deformations of ``case.grid``, on ``case.device``."""

    def sample_for_outlier(self, case: Case, generator: BatchGenerator) -> Proposal:
        """`sample_parameters` for a case that does not resemble the model's pool. By default it is left as it is."""
        return Proposal()

    def sample_for_cases(self, cases: Sequence[Case], generators: Sequence[BatchGenerator]) -> list[Proposal]:
        """`sample_parameters` for each case of a training batch. A method may share work between them."""
        return list(map(self.sample_parameters, cases, generators))


class Sampler(BatchSampler):
    """A method of your own: it chooses one deformation at a time, and a transform does all the rest.

    Threads share a sampler, so keep what belongs to one draw in local variables.

    Attributes:
        model: the fitted model that it draws from, if any. Cases then come aligned, on the model's device.
        needs_label: whether `draw` reads ``case.label``.
        image_mode: how images are interpolated unless the transform is given a ``mode``.
    """

    @abstractmethod
    def draw(self, case: Case, generator: torch.Generator) -> Draw:
        """Choose a deformation of ``case.grid``. Take all random numbers from ``generator``, which is on the CPU."""

    def draw_for_outlier(self, case: Case, generator: torch.Generator) -> Draw:
        """For a case that does not resemble the model's pool. By default it is left as it is."""
        return Draw()

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        return self._convert_to_proposal(self.draw(case, torch.Generator().manual_seed(generator.seed)))

    def sample_for_outlier(self, case: Case, generator: BatchGenerator) -> Proposal:
        return self._convert_to_proposal(self.draw_for_outlier(case, torch.Generator().manual_seed(generator.seed)))

    def _convert_to_proposal(self, draw: Draw) -> Proposal:
        if not isinstance(draw, Draw):
            raise TypeError(f"{type(self).__name__}.draw returned {draw!r}, but must return a Draw.")
        bias_fields, deformation = None if draw.bias_field is None else draw.bias_field[None], draw.deformation
        if deformation is None:
            return Proposal(None, [draw.details], [draw.fallback], bias_fields)
        shrink = draw.at_strength or deformation.scaled

        def compute_parameters(rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            scaled = [deformation if strength == 1 else shrink(strength) for strength in strengths.tolist()]
            return torch.stack([item.field.float() for item in scaled]), torch.stack([item.matrix for item in scaled])

        grids = deformation.output_grid, deformation.input_grid
        return Proposal(compute_parameters, [draw.details], [draw.fallback], bias_fields, grids)


def convert_to_rows(**columns: np.ndarray | Tensor) -> list[dict[str, Any]]:
    """Return the ``details`` of a `Proposal`, from one host array per name."""
    return [dict(zip(columns, row)) for row in zip(*(column.tolist() for column in columns.values()))]


def scale_rows(values: Tensor, rows: np.ndarray, factors: np.ndarray) -> Tensor:
    """Return a new tensor of these ``rows`` of ``values``, each multiplied by its factor."""
    scales = copy_to_device(factors, values.device, values.dtype).view(-1, *[1] * (values.ndim - 1))
    return values.index_select(0, copy_to_device(rows, values.device)).mul_(scales)
