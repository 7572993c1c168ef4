"""AdvEigAug: EigAug in the direction that the segmentation network finds hardest."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from torch import Tensor, nn

from monai_deformaug.adversarial.probe import Adversary, Loss, Probe
from monai_deformaug.adversarial.refresh import Adversarial
from monai_deformaug.data.files import PathLike
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.warp_job import Source
from monai_deformaug.spatial.warping import warp_jobs
from monai_deformaug.transforms.array import RandDeform
from monai_deformaug.transforms.base import Device
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.eig import Basis, EigSampler
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.keys import Keys, Modes, PaddingModes
from monai_deformaug.transforms.patches import Cropper
from monai_deformaug.transforms.pca import maximise_on_ellipsoid, scale_to_ellipsoid
from monai_deformaug.transforms.sampler import Case, Proposal
from monai_deformaug.utils.arguments import checked_choice, checked_integer

__all__ = ["RandAdvEigDeform", "RandAdvEigDeformD", "RandAdvEigDeformDict", "RandAdvEigDeformd"]

_GRADIENT_RULES = {"paper": scale_to_ellipsoid, "steepest": maximise_on_ellipsoid}


class AdvEigSampler(EigSampler):
    needs_label, can_prefetch = True, False

    def __init__(
        self,
        space: DeformationSpace | PathLike,
        r: float | Sequence[float],
        num_targets: int,
        num_modes: int,
        centre: bool,
        rule: str,
        num_candidates: int,
        adversary: Adversary,
    ) -> None:
        super().__init__(space, r, num_targets, num_modes, centre)
        self.rule = checked_choice("rule", rule, [*_GRADIENT_RULES, "search"])
        self.num_candidates, self.adversary = checked_integer("num_candidates", num_candidates, 1), adversary
        adversary.patch_size(self.space.specification.ndim)

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        return self.sample_for_cases([case], [generator])[0]

    def sample_for_cases(self, cases: Sequence[Case], generators: Sequence[BatchGenerator]) -> list[Proposal]:
        if self.r[1] == 0:
            return [Proposal()] * len(cases)
        radii, bases = zip(*map(self.sample_basis, cases, generators))
        probe = self.adversary.create_probe(cases, generators)

        def sample_points() -> Tensor:
            return torch.cat(list(map(Basis.sample_points, bases, radii, generators)))

        random_points = sample_points()
        if self.rule == "search":
            candidates = torch.stack([random_points, *(sample_points() for _ in range(self.num_candidates - 1))])
            losses = torch.stack([self._compute_losses(cases, bases, probe, points) for points in candidates]).cpu()
            points, is_valid = candidates[losses.argmax(0), range(len(cases))], losses.isfinite().all(0)
        else:
            gradients = self.compute_gradients(cases, bases, probe)
            variances = torch.cat([basis.modes.variances for basis in bases])
            points = _GRADIENT_RULES[self.rule](gradients, variances, torch.cat(radii))
            is_valid = gradients.isfinite().all(1) & gradients.any(1)
        points = torch.where(is_valid[:, None], points, random_points)
        proposals = map(self.create_proposal, cases, bases, radii, points.split(1))
        return [
            proposal._replace(
                details=[{**(proposal.details or [{}])[0], "weight_version": probe.version}],
                fallbacks=[fallback or not proposal.details],
            )
            for proposal, fallback in zip(proposals, (~is_valid).tolist())
        ]

    def compute_gradients(self, cases: Sequence[Case], bases: Sequence[Basis], probe: Probe) -> Tensor:
        """Return the derivatives ``(cases, modes)`` of the loss by the coefficients, on the host (Eq. 8).

        They are taken at zero, where the flow is linear.
        """
        flow, all_fields = self.space.flow, []
        for case, (targets, modes) in zip(cases, bases):
            mode_fields = self.mix_fields(case.aligned, targets.repeat(self.num_modes, 0), modes.weights[0])
            displacements_mm = flow.linearise(mode_fields, self.lattice.shape)
            all_fields.append(case.aligned.placement.convert_displacements(displacements_mm, self.lattice)[0])
        return torch.stack(probe.compute_derivatives(probe.images, all_fields)).cpu().double()

    def _compute_losses(self, cases: Sequence[Case], bases: Sequence[Basis], probe: Probe, points: Tensor) -> Tensor:
        """Return the loss of each case's deformed image against its deformed label."""
        jobs = []
        for case, basis, point, image, label in zip(cases, bases, points.split(1), probe.images, probe.labels):
            fields, _ = self.integrate(
                case.aligned, self.mix_fields(case.aligned, basis.targets, basis.get_weights(point))
            )
            sources = [Source.from_modes(image, 1, "background"), Source.from_modes(label, 0, "zeros")]
            jobs.append(Deformation(fields[0], case.grid).create_job(sources, None, case.device))
        return probe.compute_losses(*zip(*(outputs[0] for outputs in warp_jobs(jobs, cases[0].device))))


class RandAdvEigDeformd(Adversarial, RandDeformd):
    """AdvEigAug (Olut et al., ECCV 2020): `RandEigDeformd`, in the direction that raises the network's loss.

    Args:
        keys: everything to deform. All must share one grid.
        space: a fitted `DeformationSpace`, or the path of a saved one.
        network: the module that you train. The transform follows its weights, and runs only a private copy.
        loss: your training loss, called as ``loss(network(image), label)`` on a batch of one.
        prob: the chance of deforming a sample.
        roi_size: the size of the patches that the network trains on; by default it is given the whole image.
        r, num_targets, num_modes, centre: as in `RandEigDeformd`.
        rule: ``"paper"`` scales the loss's gradient to radius r (Eq. 9). ``"steepest"`` takes the point at that radius
            where the linearised loss is highest. Both score the warped image against the unwarped label.
            ``"search"`` scores random candidates as the pairs that would be trained on, and keeps the hardest.
        num_candidates: how many candidates ``"search"`` tries.
        num_patches: how many patches of ``roi_size`` to score. They lie on foreground that the loss does not ignore.
        output_transform: takes the network's output to what ``loss`` expects, such as the first of a tuple.
        frozen: keep the weights as they are now, for a fixed teacher.
        mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device: as in `RandDeformd`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        space: DeformationSpace | PathLike,
        network: nn.Module,
        loss: Loss,
        prob: float = 0.5,
        roi_size: int | Sequence[int] | None = None,
        *,
        r: float | Sequence[float] = (1.5, 3.0),
        num_targets: int = 10,
        num_modes: int = 2,
        centre: bool = True,
        rule: str = "paper",
        num_candidates: int = 8,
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
        sampler = AdvEigSampler(space, r, num_targets, num_modes, centre, rule, num_candidates, adversary)
        super().__init__(
            keys, sampler, prob, mode, padding_mode, image_keys, label_key, allow_missing_keys, crop, device
        )


class RandAdvEigDeform(Adversarial, RandDeform):
    """`RandAdvEigDeformd` for arrays: call it with an image and its label.

    Args:
        space, network, loss, prob, roi_size, r, num_targets, num_modes, centre, rule, num_candidates, num_patches,
            output_transform, frozen, mode, padding_mode, device: as in `RandAdvEigDeformd`.
    """

    def __init__(
        self,
        space: DeformationSpace | PathLike,
        network: nn.Module,
        loss: Loss,
        prob: float = 0.5,
        roi_size: int | Sequence[int] | None = None,
        *,
        r: float | Sequence[float] = (1.5, 3.0),
        num_targets: int = 10,
        num_modes: int = 2,
        centre: bool = True,
        rule: str = "paper",
        num_candidates: int = 8,
        num_patches: int = 4,
        output_transform: Callable[[Any], Any] | None = None,
        frozen: bool = False,
        mode: Modes = None,
        padding_mode: PaddingModes = "background",
        device: Device = None,
    ) -> None:
        adversary = Adversary(network, loss, roi_size, num_patches, output_transform, frozen)
        sampler = AdvEigSampler(space, r, num_targets, num_modes, centre, rule, num_candidates, adversary)
        super().__init__(sampler, prob, mode, padding_mode, device)


RandAdvEigDeformD = RandAdvEigDeformDict = RandAdvEigDeformd
