"""PADDIT's population template, and the posterior deformation of each subject to it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from monai.data import MetaTensor, to_affine_nd
from torch import Tensor

from monai_deformaug.data import nifti
from monai_deformaug.data.files import PathLike, write_file
from monai_deformaug.data.reading import Reader
from monai_deformaug.paddit.bank import Bank, find, signature
from monai_deformaug.paddit.chains import ChainReport, ChainRun
from monai_deformaug.paddit.em import TemplateEM
from monai_deformaug.paddit.posterior import Posterior, basis_for, observed
from monai_deformaug.paddit.wendland import default_spacing_mm
from monai_deformaug.registration.atlas import AlignedImage, Atlas
from monai_deformaug.registration.fit import Fit, checked_device, checked_seed
from monai_deformaug.registration.fitted_model import FittedModel
from monai_deformaug.registration.objective import REGULARISATION, Objective, default_kernel
from monai_deformaug.registration.placement import Placement
from monai_deformaug.registration.pool import Pool
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.specification import InputSpecification
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.precision import with_gradients, without_autocast
from monai_deformaug.utils.arguments import checked_integer, checked_number
from monai_deformaug.utils.serialization import convert_from_state, convert_to_state, save_as

DEFAULT_STEPS = 8
_PREDICTOR_STEPS_PER_ITERATION = 75
_DRAWS_PER_ITERATION = 30


@dataclass(frozen=True)
class Intensities:
    """Both ``(2, C)``: the aligned pool's mean and spread, and the user's intensities that its 0 and 1 stand for."""

    moments: Tensor = save_as("moments")
    window: Tensor = save_as("window")


class PADDITTemplate(FittedModel):
    """A Bayesian template and a bank of posterior draws for each of its subjects. Make one with `fit` or `load`.

    Attributes:
        report: how well the Markov chains mixed.
    """

    _DEVICE_ATTRIBUTES = (*FittedModel._DEVICE_ATTRIBUTES, "posterior", "bank")

    def __init__(
        self,
        specification: InputSpecification,
        atlas: Atlas,
        predictor: Predictor,
        posterior: Posterior,
        intensities: Intensities,
        bank: Bank,
        report: ChainReport,
    ) -> None:
        super().__init__(specification, atlas, predictor)
        self.posterior, self.bank, self.report, self._intensities = posterior, bank, report, intensities

    @classmethod
    @with_gradients()
    @without_autocast()
    def fit(
        cls,
        images: Any,
        *,
        transform: Callable[[Any], Any] | None = None,
        steps: int | None = None,
        checkpoint: PathLike | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
        image_keys: Hashable | Sequence[Hashable] = "image",
        max_voxels: int | None = None,
        control_spacing_mm: float | None = None,
        predictor_steps: int | None = None,
        num_draws: int | None = None,
        progress: bool = True,
        distributed: bool = False,
    ) -> PADDITTemplate:
        """Estimate the template and sigma by Monte Carlo EM, and then sample each subject's deformation.

        Takes the arguments of `DeformationSpace.fit`, and:

        Args:
            steps: the number of EM iterations; 8 by default. The two lengths below follow it.
            control_spacing_mm: the distance between the velocity's control points; by default from the images' extent.
            predictor_steps: how long to train the velocity predictor; by default 75 for each iteration, up to 600.
            num_draws: the length of each subject's final chain; by default 30 for each iteration, up to 240.
        """
        steps = DEFAULT_STEPS if steps is None else checked_integer("steps", steps, 1)
        predictor_steps = _length("predictor_steps", predictor_steps, 1, _PREDICTOR_STEPS_PER_ITERATION, steps)
        num_draws = _length("num_draws", num_draws, 8, _DRAWS_PER_ITERATION, steps)
        if control_spacing_mm is not None:
            control_spacing_mm = checked_number("control_spacing_mm", control_spacing_mm, 1e-6)
        lengths = {"steps": steps, "predictor_steps": predictor_steps, "num_draws": num_draws}
        settings = {"model": "paddit", "control_spacing_mm": control_spacing_mm} | lengths
        device, seed = checked_device(device), checked_seed(seed)

        pool = Pool.read(images, Reader(transform, image_keys), max_voxels, 3, progress)
        fit = Fit(pool, settings, checkpoint, device, seed, progress, distributed)
        atlas = fit.atlas()
        objective = Objective("svf", atlas.grid, default_kernel(atlas.grid), REGULARISATION["svf"])
        basis = basis_for(objective.flow.grid, control_spacing_mm or default_spacing_mm(atlas.grid), device)
        pool_in_atlas = fit.align(atlas)
        aligned = pool_in_atlas.images
        predictor = fit.train(objective, aligned, predictor_steps)
        em = TemplateEM(predictor, basis, aligned, atlas.mean, fit.seed, fit.group)
        fit.checkpoint.drive("em", em, em.steps_for(steps), "Estimating the template", "sigma")
        chains = ChainRun(em, num_draws)
        fit.checkpoint.drive("chains", chains, len(aligned), "Sampling deformations", "acceptance")

        posterior, report = em.posterior.to(torch.device("cpu")), ChainReport.of(chains)
        fit.tell(report)
        fit.judge(predictor, pool_in_atlas)
        signatures = [signature(s, em.posterior.template) for batch in em.batches() for s in em.subjects(batch)]
        bank = Bank(chains.collected("draws"), chains.collected("step_size"), torch.stack(signatures))
        intensities = Intensities(em.moments.cpu(), pool.window)
        return cls(pool.specification, atlas, predictor, posterior, intensities, bank, report)

    @property
    def image(self) -> MetaTensor:
        """The template ``(C, *shape)`` with its affine, in the intensities of a typical image of the pool."""
        return self._as_image(self.posterior.template)

    @property
    def mean_image(self) -> MetaTensor:
        """The pool's mean after pose alignment alone, on the template's grid."""
        return self._as_image(self.atlas.mean)

    @property
    def sigma(self) -> Tensor:
        """The standard deviation ``(C,)`` of what deformation leaves unexplained, in the intensities of `image`."""
        return self.posterior.sigma * self._intensities.window.diff(dim=0)[0].to(self.device)

    def __len__(self) -> int:
        return len(self.bank.draws)

    def __repr__(self) -> str:
        return f"PADDITTemplate(subjects={len(self)}, atlas={self.posterior.grid})"

    def save_image(self, path: PathLike) -> None:
        """Write `image` as a ``.nii`` or ``.nii.gz`` file."""
        image = self.image
        write_file(path, nifti.encode(image.cpu().numpy(), image.affine.numpy(), str(path)))

    @torch.no_grad()
    @without_autocast()
    def register(
        self,
        moving: Any,
        *,
        pose_only: bool = False,
        transform: Callable[[Any], Any] | None = None,
        image_keys: Hashable | Sequence[Hashable] = "image",
    ) -> Deformation:
        """The deformation, pose included, that warps ``moving`` onto the template: the mean of its posterior."""
        image = self.align(Reader(transform, image_keys)(moving, "moving"))
        weights = self.draws_of(image)[0].mean(0, keepdim=True)
        velocity = self.get_replica(image.device).posterior.basis.velocity(weights * (not pose_only))
        template = Placement(
            self.posterior.grid, self.posterior.grid, torch.eye(self.flow.grid.ndim + 1, dtype=torch.float64)
        )
        return template.pull(self.flow.integrate(velocity)[0], self.flow.grid, image.placement, detail=2)

    def draws_of(self, image: AlignedImage) -> tuple[Tensor, int | None]:
        """A subject's stored draws and its place in the bank; for a new image, the predictor's one estimate."""

        @without_autocast()
        def found() -> tuple[Tensor, int | None]:
            (values,), replica = self.observed(image), self.get_replica(image.device)
            template = replica.posterior.template
            index = find(self.bank.signatures, signature(values, template))
            if index is None:
                return replica.posterior.basis.project(self._predict(values, template)[None]), None
            return replica.bank.draws[index].clone(), index

        return self.get_or_compute(image, "draws", found)

    def observed(self, image: AlignedImage) -> Tensor:
        """A subject as the posterior sees it, in a batch of one."""
        return observed(image.values[None], self._intensities.moments)

    def _as_image(self, values: Tensor) -> MetaTensor:
        low, high = (per_component(end, values, values.ndim - 1) for end in self._intensities.window)
        return MetaTensor(low + (high - low) * values[:-1], affine=to_affine_nd(3, self.posterior.grid.affine))

    def _state(self) -> dict[str, Any]:
        return {
            "posterior": self.posterior.state(),
            "control_spacing_mm": self.posterior.basis.spacing_mm,
            "intensities": convert_to_state(self._intensities),
            "bank": convert_to_state(self.bank),
            "report": convert_to_state(self.report),
        }

    @classmethod
    def _from_state(
        cls, state: dict[str, Any], specification: InputSpecification, atlas: Atlas, predictor: Predictor
    ) -> PADDITTemplate:
        basis = basis_for(predictor.objective.flow.grid, state["control_spacing_mm"])
        posterior = Posterior.from_state(state["posterior"], atlas.grid, basis)
        intensities, bank = (
            convert_from_state(Intensities, state["intensities"]),
            convert_from_state(Bank, state["bank"]),
        )
        return cls(
            specification,
            atlas,
            predictor,
            posterior,
            intensities,
            bank,
            convert_from_state(ChainReport, state["report"]),
        )


def _length(name: str, given: int | None, minimum: int, per_iteration: int, iterations: int) -> int:
    return per_iteration * min(iterations, DEFAULT_STEPS) if given is None else checked_integer(name, given, minimum)
