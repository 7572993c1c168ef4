"""One Gauss-Newton step of affine alignment for a batch of poses. It never synchronises with the host."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from monai_deformaug.registration.likeness import INDEPENDENT_SAMPLES
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.jacobian import determinant
from monai_deformaug.spatial.precision import cached_constant
from monai_deformaug.utils.cuda_graphs import CudaGraphCache

# By the number of free axes.
STRAIN_SIGMA = {2: 0.1, 3: 0.06}
_TILT_SIGMA = 0.12
_MAX_LINEAR_STEP = 0.3

# The step depends only on the number of poses and channels, so all aligners share its graphs.
_graphs = CudaGraphCache()


class PoseModel(NamedTuple):
    """
    Attributes:
        is_free: for each axis, whether a pose may move along it.
        is_sized: False if a scan's spacing is only a guess, so that its scale is no strain.
    """

    is_free: tuple[bool, ...]
    is_sized: bool

    def compute_scales(self, linears: Tensor) -> Tensor:
        """Compute the isotropic scale ``(P,)`` of matrices ``(P, ndim, ndim)`` that does not count as strain."""
        if self.is_sized:
            return linears.new_ones(len(linears))
        return determinant(linears.permute(2, 1, 0).unbind()).abs() ** (1 / sum(self.is_free))

    def remove_scales(self, linears: Tensor) -> Tensor:
        if self.is_sized:
            return linears
        return linears / self.compute_scales(linears)[:, None, None] ** per_component(self.is_free, linears, 0)

    def build_damping(self, max_translation_mm: float) -> Tensor:
        """Build the diagonal quadratic form that keeps a flattened step short, and at 0 along a fixed axis."""
        row = [_MAX_LINEAR_STEP**-2] * len(self.is_free) + [max_translation_mm**-2]
        values = [value if is_free else 1e12 for is_free in self.is_free for value in row]
        return torch.tensor(values, dtype=torch.float64).diag()


def step_poses(
    model: PoseModel,
    poses: Tensor,
    moments: Tensor,
    visible_fractions: Tensor,
    header_rotation: Tensor,
    damping: Tensor,
    probes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Regress the scan on the mean image's responses, and correct the poses by the inverse of the result.

    Args:
        model: the degrees of freedom.
        poses: ``(P, ndim + 1, ndim + 1)``. All tensors are float64, on one device.
        moments: ``(P, K, K)``, the weighted products of the scan, the mean image, its response to each affine
            parameter, and an intensity offset for each channel.
        visible_fractions: ``(P,)``, of the mean image's weight.
        header_rotation: the rotation that the scan's header suggests.
        damping: from `PoseModel.build_damping`.
        probes: homogeneous points ``(ndim + 1, N)``, scaled so that a step has converged if none moves by 1.

    Returns:
        The updated poses, the poses to evaluate next, and whether the step has converged. After convergence the poses
        to evaluate stay the same, so further steps repeat this one.
    """
    inputs = poses, moments, visible_fractions, header_rotation, damping, probes
    return _graphs.run(model, partial(_step_poses, model), *inputs)


def compute_covariance(moments: Tensor, ndim: int) -> tuple[Tensor, Tensor]:
    """Eliminate the intensity offsets from ``moments``. Also return the correlation ``(P,)`` of scan and mean image."""
    count = 2 + ndim * (ndim + 1)
    cross = moments[:, :count, count:]
    covariance = moments[:, :count, :count] - cross @ cross.mT / moments[:, -1:, -1:].clamp(min=1e-12)
    return covariance, covariance[:, 0, 1] / (covariance[:, 0, 0] * covariance[:, 1, 1]).clamp(min=1e-24).sqrt()


def compute_strain(linears: Tensor) -> Tensor:
    return (linears.mT @ linears - _get_identity(linears.shape[-1], linears.device)) / 2


def solve_by_elimination(matrices: Tensor, right_sides: Tensor) -> Tensor:
    """Solve a batch of small systems that need no pivoting. Unlike ``torch.linalg``, it can always be captured."""
    augmented, size = torch.cat([matrices, right_sides], dim=2), matrices.shape[1]
    for index in range(size):
        row = augmented[:, index, None] / augmented[:, index, index, None, None]
        augmented = torch.addcmul(augmented, augmented[:, :, index, None], row, value=-1)
        augmented[:, index, None] = row
    return augmented[:, :, size:]


def _step_poses(
    model: PoseModel,
    poses: Tensor,
    moments: Tensor,
    visible_fractions: Tensor,
    header_rotation: Tensor,
    damping: Tensor,
    probes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    ndim, linears = len(model.is_free), poses[:, :-1, :-1]
    normal, gradient = _build_normal_equations(*compute_covariance(moments, ndim), visible_fractions)
    strain_prior, tilt_prior = _build_priors(model, poses.device)
    normal = normal + strain_prior + damping
    gradient = gradient + strain_prior @ _flatten_linear(compute_strain(model.remove_scales(linears)))
    if sum(model.is_free) == 3:  # A slab says little of its own tilt, so that is held to the header's.
        relative = header_rotation.T @ linears
        normal, gradient = normal + tilt_prior, gradient + tilt_prior @ _flatten_linear(relative - relative.mT) / 2
    solve = torch.linalg.solve if poses.is_cpu else solve_by_elimination
    half_step = pad(solve(normal, gradient).reshape(-1, ndim, ndim + 1) / 2, (0, 0, 0, 1))
    # The Cayley transform, like the exponential, keeps a rotation a rotation, and is ten times quicker.
    identity = _get_identity(ndim + 1, poses.device)
    updated = poses @ solve(identity + half_step, identity - half_step)
    has_converged = ((updated - poses) @ probes).abs().max() < 1
    return updated, torch.where(has_converged, poses, updated), has_converged


def _build_normal_equations(
    covariance: Tensor, correlation: Tensor, visible_fractions: Tensor
) -> tuple[Tensor, Tensor]:
    correlation = correlation.clamp(0.2, 0.999)[:, None, None]
    scan_variance, mean_variance = covariance[:, :1, :1].clamp(min=1e-12), covariance[:, 1:2, 1:2].clamp(min=1e-12)
    gain = correlation * (scan_variance / mean_variance).sqrt()
    precision = INDEPENDENT_SAMPLES * visible_fractions[:, None, None] / (scan_variance * (1 - correlation**2))
    products = precision * gain * (covariance[:, 2:] - covariance[:, 2:, 1:2] * covariance[:, 1:2] / mean_variance)
    return gain * products[..., 2:], products[..., :1]


def _flatten_linear(linears: Tensor) -> Tensor:
    return pad(linears, (0, 1)).flatten(1)[..., None]


@cached_constant
def _get_identity(size: int, device: torch.device) -> Tensor:
    return torch.eye(size, dtype=torch.float64, device=device)


@cached_constant
def _build_priors(model: PoseModel, device: torch.device) -> tuple[Tensor, Tensor]:
    """Build the quadratic forms of a flattened affine step's strain and rotation."""
    ndim, free = len(model.is_free), torch.tensor(model.is_free, dtype=torch.float64)
    steps = torch.eye(ndim * (ndim + 1), dtype=torch.float64).view(-1, ndim, ndim + 1)[..., :-1]
    strains = (steps + steps.mT) / 2
    if not model.is_sized:
        strains = strains - (strains * free.diag()).sum((1, 2), keepdim=True) * free.diag() / free.sum()
    strains = strains.flatten(1) / STRAIN_SIGMA[max(sum(model.is_free), 2)]
    rotations = (steps - steps.mT).flatten(1) / (2 * _TILT_SIGMA)
    return (strains @ strains.T).to(device), (rotations @ rotations.T / 2).to(device)
