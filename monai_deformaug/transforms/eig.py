"""EigAug: a step of r standard deviations along the leading modes of a fresh sample of deformations."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor

from monai_deformaug.data.files import PathLike
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.precision import in_float64
from monai_deformaug.transforms import pca
from monai_deformaug.transforms.array import RandDeform
from monai_deformaug.transforms.base import Device
from monai_deformaug.transforms.constraints import create_not_finite_error
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.keys import Keys, Modes, PaddingModes
from monai_deformaug.transforms.patches import Cropper
from monai_deformaug.transforms.sampler import Case, Parameters, Proposal, convert_to_rows
from monai_deformaug.transforms.space_sampler import SpaceSampler
from monai_deformaug.utils.arguments import checked_integer, checked_range

__all__ = ["RandEigDeform", "RandEigDeformD", "RandEigDeformDict", "RandEigDeformd"]


# Gram matrices are computed from this many values at a time, which bounds the temporaries.
_CHUNK_NUMEL = {"cpu": 2**18, "accelerator": 2**24}


class Basis(NamedTuple):
    """For each draw of a batch, the ``targets`` ``(B, T)`` of its PCA and the modes of their fields, on the host."""

    targets: np.ndarray
    modes: pca.Modes

    def sample_points(self, radii: Tensor, generator: BatchGenerator) -> Tensor:
        """Return coefficients ``(B, modes)`` in random directions, at ``radii`` ``(B, 1)`` standard deviations."""
        directions = torch.from_numpy(generator.draw_normal(self.modes.variances.shape[1]))
        return pca.scale_to_ellipsoid(directions, self.modes.variances, radii)

    def get_weights(self, coefficients: Tensor) -> Tensor:
        """Return the weight ``(B, T)`` of each target's field in the sums of modes with these ``coefficients``."""
        return (coefficients[..., None] * self.modes.weights).sum(1)


class EigSampler(SpaceSampler):
    can_prefetch = True

    def __init__(
        self,
        space: DeformationSpace | PathLike,
        r: float | Sequence[float],
        num_targets: int,
        num_modes: int,
        centre: bool,
    ) -> None:
        super().__init__(space)
        self.r, self.centre = checked_range("r", r), bool(centre)
        self.num_targets = min(checked_integer("num_targets", num_targets, 2), len(self.space))
        self.num_modes = checked_integer("num_modes", num_modes, 1)
        if self.num_modes > self.num_targets - self.centre:
            raise ValueError(
                f"num_modes is {num_modes}, but {self.num_targets} targets span only {self.num_targets - self.centre} "
                "modes. Lower num_modes, or raise num_targets and the size of the pool."
            )

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        if self.r[1] == 0:
            return Proposal()
        radii, basis = self.sample_basis(case, generator)
        return self.create_proposal(case, basis, radii, basis.sample_points(radii, generator))

    def sample_basis(self, case: Case, generator: BatchGenerator) -> tuple[Tensor, Basis]:
        """Return random radii ``(B, 1)``, and the basis of random targets."""
        radii = torch.from_numpy(generator.draw_uniform(1, bounds=self.r))
        return radii, self.compute_basis(case, generator.draw_subsets(len(self.space), self.num_targets))

    def compute_basis(self, case: Case, targets: np.ndarray) -> Basis:
        own, table, indices = self.get_target_fields(case.aligned, targets, "whitened", self.space.flow.whiten)
        grams = []
        chunk_size = _CHUNK_NUMEL["cpu" if indices.is_cpu else "accelerator"] // (targets.shape[1] * table.shape[1])
        for chunk in indices.split(max(chunk_size, 1)):
            rows = in_float64(table.index_select(0, chunk.flatten()).sub_(own)).unflatten(0, chunk.shape)
            grams.append(rows @ rows.mT)
        gram = torch.cat(grams).cpu()
        if not gram.isfinite().all():
            raise create_not_finite_error("The space")
        return Basis(targets, pca.compute_principal_modes(gram, self.num_modes, self.centre))

    def create_proposal(self, case: Case, basis: Basis, radii: Tensor, coefficients: Tensor) -> Proposal:
        fallbacks, weights = (~basis.modes.variances.any(1)).tolist(), basis.get_weights(coefficients)
        if all(fallbacks):
            return Proposal(fallbacks=fallbacks)

        def compute_parameters(rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            scaled = torch.from_numpy(weights.numpy()[rows] * strengths[:, None])
            return self.integrate(case.aligned, self.mix_fields(case.aligned, basis.targets[rows], scaled))

        details = convert_to_rows(r=radii[:, 0], targets=basis.targets, coefficients=coefficients, shares=weights)
        return Proposal(compute_parameters, details, fallbacks)


class RandEigDeformd(RandDeformd):
    """EigAug: deforms a sample along the main ways in which it differs from a few random images of the pool.

    Args:
        keys: everything to deform. All must share one grid.
        space: a fitted `DeformationSpace`, or the path of a saved one.
        prob: the chance of deforming a sample.
        r: how many standard deviations to move: a number, or a range to draw it from.
        num_targets: how many pool images each sample's PCA is built from; all of a smaller pool.
        num_modes: how many leading modes to move along.
        centre: take the modes about the fields' mean, which is then discarded. Otherwise take them about the
            identity, so that the first points towards the population's mean shape.
        mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device: as in `RandDeformd`.
    """

    method_name = "eig"

    def __init__(
        self,
        keys: KeysCollection,
        space: DeformationSpace | PathLike,
        prob: float = 0.5,
        *,
        r: float | Sequence[float] = (1.5, 3.0),
        num_targets: int = 10,
        num_modes: int = 2,
        centre: bool = True,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        image_keys: Keys | None = None,
        label_key: Hashable | None = None,
        allow_missing_keys: bool = False,
        crop: Cropper | None = None,
        device: Device = None,
    ) -> None:
        sampler = EigSampler(space, r, num_targets, num_modes, centre)
        super().__init__(
            keys, sampler, prob, mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device
        )


class RandEigDeform(RandDeform):
    """`RandEigDeformd` for arrays: call it with an image, or with an image and its label.

    Args:
        space, prob, r, num_targets, num_modes, centre, mode, padding_mode, device: as in `RandEigDeformd`.
    """

    def __init__(
        self,
        space: DeformationSpace | PathLike,
        prob: float = 0.5,
        *,
        r: float | Sequence[float] = (1.5, 3.0),
        num_targets: int = 10,
        num_modes: int = 2,
        centre: bool = True,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        device: Device = None,
    ) -> None:
        sampler = EigSampler(space, r, num_targets, num_modes, centre)
        super().__init__(sampler, prob, mode, padding_mode, device)


RandEigDeformD = RandEigDeformDict = RandEigDeformd
