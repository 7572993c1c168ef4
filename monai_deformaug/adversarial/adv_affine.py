"""AdvAffine: gradient ascent of the network's loss over affine maps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor, nn

from monai_deformaug.adversarial.probe import Adversary, Loss
from monai_deformaug.adversarial.refresh import Adversarial
from monai_deformaug.spatial.grid import homogeneous
from monai_deformaug.spatial.node_fields import compute_node_positions
from monai_deformaug.spatial.precision import cached_constant, multiply_matrices
from monai_deformaug.spatial.warp_job import Source, WarpJob, get_whole_box
from monai_deformaug.spatial.warping import warp_jobs
from monai_deformaug.transforms.array import RandDeform
from monai_deformaug.transforms.base import Device
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.keys import Keys, Modes, PaddingModes
from monai_deformaug.transforms.patches import Cropper
from monai_deformaug.transforms.sampler import BatchSampler, Case, Parameters, Proposal
from monai_deformaug.utils.arguments import checked_integer, checked_number
from monai_deformaug.utils.devices import copy_to_device

__all__ = ["RandAdvAffine", "RandAdvAffineD", "RandAdvAffineDict", "RandAdvAffined"]

_TAYLOR_ORDER, _SQUARING_COUNT = 4, 3


class AdvAffineSampler(BatchSampler):
    needs_label = True

    def __init__(self, num_steps: int, step_size: float, adversary: Adversary) -> None:
        self.num_steps = checked_integer("num_steps", num_steps, 0)
        self.step_size, self.adversary = checked_number("step_size", step_size), adversary

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        return self.sample_for_cases([case], [generator])[0]

    def sample_for_cases(self, cases: Sequence[Case], generators: Sequence[BatchGenerator]) -> list[Proposal]:
        if self.step_size == 0 or self.num_steps == 0:
            return [Proposal()] * len(cases)
        probe, device, shapes = (
            self.adversary.create_probe(cases, generators),
            cases[0].device,
            [c.grid.shape for c in cases],
        )
        all_modes, ndim = list(map(_get_modes, shapes)), cases[0].grid.ndim
        modes = copy_to_device(torch.stack(all_modes), device, torch.float32)
        zeros = modes.new_zeros(1, ndim, *[2] * ndim)
        # The displacement of each mode at the corners of the image.
        all_fields = [compute_node_positions(zeros, m, shape) for m, shape in zip(modes, shapes)]

        def compute_steps(directions: Tensor) -> Tensor:
            directions = self.step_size * directions / directions.norm(dim=1, keepdim=True)
            return _compute_matrix_exponentials((directions[..., None, None] * modes).sum(1))

        # Without a random first step, a case would get the same sample until the network changed.
        noise = np.concatenate([g.draw_normal(len(m)) * m.any((1, 2)).numpy() for g, m in zip(generators, all_modes)])
        matrices = compute_steps(copy_to_device(noise, device, torch.float32))
        is_stuck = torch.zeros(len(cases), dtype=torch.bool, device=device)
        for _ in range(self.num_steps):
            jobs = [
                WarpJob(
                    [Source(image, 1, "border")],
                    compute_node_positions(zeros, m, shape)[0],
                    shape,
                    [get_whole_box(shape)],
                )
                for image, m, shape in zip(probe.images, matrices.split(1), shapes)
            ]
            warped = [outputs[0][0] for outputs in warp_jobs(jobs, device)]
            gradients = torch.stack(probe.compute_derivatives(warped, all_fields))
            steps = compute_steps((gradients / gradients.abs().amax(1, keepdim=True)).float())
            is_stuck |= ~steps.isfinite().flatten(1).all(1)
            matrices = torch.where(is_stuck[:, None, None], matrices, multiply_matrices(matrices, steps))
        identity, details = torch.eye(ndim + 1, dtype=torch.float64), [{"weight_version": probe.version}]

        def compute_parameters(matrix: Tensor, rows: np.ndarray, strengths: np.ndarray) -> Parameters:
            return zeros.repeat(len(rows), *[1] * (ndim + 1)), identity.lerp(
                matrix, torch.from_numpy(strengths).view(-1, 1, 1)
            )

        return [
            Proposal(partial(compute_parameters, matrix), details, [fallback])
            for matrix, fallback in zip(matrices.cpu().double(), is_stuck.tolist())
        ]


def _compute_matrix_exponentials(matrices: Tensor) -> Tensor:
    """By a Taylor series with scaling and squaring, since ``torch.linalg.matrix_exp`` synchronises."""
    identity, scaled = torch.eye(matrices.shape[-1], device=matrices.device), matrices / 2**_SQUARING_COUNT
    # The identity is left out until the end, which keeps the precision of small steps.
    result = scaled / _TAYLOR_ORDER
    for order in reversed(range(1, _TAYLOR_ORDER)):
        result = (scaled + multiply_matrices(scaled, result)) / order
    for _ in range(_SQUARING_COUNT):
        result = 2 * result + multiply_matrices(result, result)
    return identity + result


@cached_constant
def _get_modes(shape: tuple[int, ...]) -> Tensor:
    """Return affine velocities in voxels that are orthogonal in the unit box, and move the image by 1% of its extent.

    Those that involve an axis of one voxel are zero.
    """
    ndim, sizes = len(shape), torch.tensor(shape, dtype=torch.float64)
    slopes = torch.diag(((sizes**2 - 1) / 12).rsqrt().nan_to_num(posinf=0))
    # Each row is an affine function of the voxel index: the constant 1, or a standardised coordinate.
    functions = homogeneous(slopes, -slopes @ (sizes - 1) / 2)
    directions = torch.eye(ndim, ndim + 1, dtype=torch.float64) * (sizes * (sizes > 1) / 100)[:, None]
    return (directions[:, None, :, None] * functions[None, :, None, :]).flatten(0, 1)


class RandAdvAffined(Adversarial, RandDeformd):
    """Climbs the network's loss over affine maps. It needs no fitted model, so patches will do.

    Args:
        keys: everything to deform. All must share one grid.
        network: the module that you train. The transform follows its weights, and runs only a private copy.
        loss: your training loss, called as ``loss(network(image), label)`` on a batch of one.
        prob: the chance of deforming a sample.
        roi_size: the size of the patches that the network trains on; by default it is given the whole image.
        num_steps: how many steps to climb, after a first one in a random direction.
        step_size: how far each step moves the image, as a root mean square, in percent of its extent along each axis.
        num_patches: how many patches of ``roi_size`` to score. They lie on foreground that the loss does not ignore.
        output_transform: takes the network's output to what ``loss`` expects, such as the first of a tuple.
        frozen: keep the weights as they are now, for a fixed teacher.
        mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device: as in `RandDeformd`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        network: nn.Module,
        loss: Loss,
        prob: float = 0.5,
        roi_size: int | Sequence[int] | None = None,
        *,
        num_steps: int = 20,
        step_size: float = 0.25,
        num_patches: int = 4,
        output_transform: Callable[[Any], Any] | None = None,
        frozen: bool = False,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        image_keys: Keys | None = None,
        label_key: Hashable | None = None,
        allow_missing_keys: bool = False,
        crop: Cropper | None = None,
        device: Device = None,
    ) -> None:
        adversary = Adversary(network, loss, roi_size, num_patches, output_transform, frozen)
        sampler = AdvAffineSampler(num_steps, step_size, adversary)
        super().__init__(
            keys, sampler, prob, mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device
        )


class RandAdvAffine(Adversarial, RandDeform):
    """`RandAdvAffined` for arrays: call it with an image and its label.

    Args:
        network, loss, prob, roi_size, num_steps, step_size, num_patches, output_transform, frozen, mode, padding_mode,
            device: as in `RandAdvAffined`.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Loss,
        prob: float = 0.5,
        roi_size: int | Sequence[int] | None = None,
        *,
        num_steps: int = 20,
        step_size: float = 0.25,
        num_patches: int = 4,
        output_transform: Callable[[Any], Any] | None = None,
        frozen: bool = False,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        device: Device = None,
    ) -> None:
        adversary = Adversary(network, loss, roi_size, num_patches, output_transform, frozen)
        sampler = AdvAffineSampler(num_steps, step_size, adversary)
        super().__init__(sampler, prob, mode, padding_mode, device)


RandAdvAffineD = RandAdvAffineDict = RandAdvAffined
