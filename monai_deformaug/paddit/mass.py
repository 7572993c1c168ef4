"""Mass matrices for HMC."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from monai_deformaug.spatial.precision import multiply_matrices
from monai_deformaug.utils.devices import copy_to_device


class Mass(ABC):
    """A positive definite matrix ``M`` of ``size`` rows. HMC mixes best when it is the target's precision."""

    size: int
    like: Tensor

    @abstractmethod
    def colour(self, white: Tensor) -> Tensor:
        """Takes rows of unit covariance to rows of covariance ``M⁻¹``."""

    @abstractmethod
    def whiten(self, gradient: Tensor) -> Tensor:
        """The transpose of `colour`."""

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Rows from ``N(0, M⁻¹)``."""
        white = torch.randn(count, self.size, generator=generator)
        return self.colour(copy_to_device(white, self.like.device, self.like.dtype))


class DenseMass(Mass):
    def __init__(self, matrix: Tensor) -> None:
        self.size, self.like = len(matrix), matrix.new_empty(0)
        identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        self._inverse_factor = torch.linalg.solve_triangular(torch.linalg.cholesky(matrix), identity, upper=False)

    def colour(self, white: Tensor) -> Tensor:
        return multiply_matrices(white, self._inverse_factor)

    def whiten(self, gradient: Tensor) -> Tensor:
        return multiply_matrices(gradient, self._inverse_factor.T)
