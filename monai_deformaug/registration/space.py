"""The deformations that a pool of unlabelled images shows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from monai_deformaug.data.files import PathLike
from monai_deformaug.data.images import Image
from monai_deformaug.data.reading import Reader
from monai_deformaug.registration.atlas import AlignedImage, Atlas, unpacked
from monai_deformaug.registration.fit import Fit, checked_device, checked_seed
from monai_deformaug.registration.fitted_model import FittedModel
from monai_deformaug.registration.members import brightness_spread, member_fields, predict_atlas_fields, sharp_atlas
from monai_deformaug.registration.objective import REGULARISATION, Objective, default_kernel
from monai_deformaug.registration.pairs import Side, register_pair
from monai_deformaug.registration.pool import Pool
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.report import RegistrationReport
from monai_deformaug.registration.specification import InputSpecification
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.kernels import MultiGaussianKernel
from monai_deformaug.spatial.precision import with_gradients, without_autocast
from monai_deformaug.utils.arguments import checked_choice, checked_integer, checked_number
from monai_deformaug.utils.cuda_graphs import CudaGraphCache
from monai_deformaug.utils.devices import copy_to_device
from monai_deformaug.utils.serialization import convert_from_state, convert_to_state, save_as

if TYPE_CHECKING:
    from monai_deformaug.apps.pictures.check import PoolCheck

DEFAULT_STEPS = 1200


@dataclass(frozen=True)
class Population:
    """What a space keeps of its pool. It has either ``fields`` or ``scans``.

    Attributes:
        sharp: the pool's mean after registration, ``(C + 1, *atlas shape)``.
        brightness_spread: how far regional brightness strays from it, on the flow's lattice.
        relative_poses: how the whole, well-aligned images lie in their own arrays; None if not recorded.
        fields: each member's field to ``sharp``.
        scans: the aligned scans as bytes, in a pairwise space.
    """

    sharp: Tensor = save_as("sharp")
    brightness_spread: Tensor = save_as("brightness_spread")
    relative_poses: Tensor | None = save_as("relative_poses")
    fields: Tensor | None = save_as("fields")
    scans: Tensor | None = save_as("scans")

    def to(self, device: torch.device) -> Population:
        """Move all but the poses, which are float64 matrices for the host."""
        fields, scans = (None if values is None else values.to(device) for values in (self.fields, self.scans))
        return Population(self.sharp.to(device), self.brightness_spread.to(device), self.relative_poses, fields, scans)


class DeformationSpace(FittedModel):
    """How the anatomy of a pool varies, and a network that registers any image to it. Make one with `fit` or `load`.

    Attributes:
        report: how well the pool registers, with a ``verdict`` in words.
    """

    _DEVICE_ATTRIBUTES = (*FittedModel._DEVICE_ATTRIBUTES, "population")

    def __init__(
        self,
        specification: InputSpecification,
        atlas: Atlas,
        predictor: Predictor,
        population: Population,
        report: RegistrationReport,
    ) -> None:
        super().__init__(specification, atlas, predictor)
        self.population, self.report, self._graphs = population, report, CudaGraphCache()

    @classmethod
    @with_gradients()
    @without_autocast()
    def fit(
        cls,
        images: Any,
        *,
        model: str = "lddmm",
        transform: Callable[[Any], Any] | None = None,
        steps: int | None = None,
        checkpoint: PathLike | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
        image_keys: Hashable | Sequence[Hashable] = "image",
        max_voxels: int | None = None,
        kernel: MultiGaussianKernel | None = None,
        regularisation: float | None = None,
        pairwise: bool = False,
        progress: bool = True,
        distributed: bool = False,
    ) -> DeformationSpace:
        """Learn how the pool deforms. No labels are used.

        Args:
            images: a folder, a MONAI Dataset, or a sequence of paths, channel-first arrays or data dicts.
            model: ``"lddmm"``, ``"displacement"`` or ``"svf"``.
            transform: the deterministic preprocessing that your training images get before they are deformed.
            steps: how long to train the predictor; 1,200 by default.
            checkpoint: a file that the fit saves itself to, and resumes from if it exists.
            device: where to train; a GPU by default, if there is one. The result is on the CPU.
            seed: makes the fit repeatable on a CPU.
            image_keys: the keys of data dicts whose channels are registered.
            max_voxels: about how large the copies that are registered may be; 131,072 in 3D and 25,600 in 2D.
            kernel: LDDMM's smoothing kernel; by default derived from the images' size.
            regularisation: the weight of smoothness against similarity; each model has its own default.
            pairwise: register each sample to each pool image, as the AdvEigAug paper does, and not through the atlas.
                First calls are slower, and the saved file then holds reduced copies of the pool's scans.
            progress: whether to show progress bars and the report.
            distributed: share the work between the ranks of torch.distributed, all of which must then call fit. If
                their images or settings differ, each fits alone.
        """
        model = checked_choice("model", model, REGULARISATION)
        steps = DEFAULT_STEPS if steps is None else checked_integer("steps", steps, 1)
        weight = REGULARISATION[model] if regularisation is None else checked_number("regularisation", regularisation)
        if kernel is not None and not (isinstance(kernel, MultiGaussianKernel) and model == "lddmm"):
            raise ValueError(f"kernel is {kernel!r}, but must be a MultiGaussianKernel, and needs model='lddmm'.")
        settings = {"model": model, "kernel": repr(kernel), "regularisation": weight, "steps": steps}
        device, seed = checked_device(device), checked_seed(seed)

        pool = Pool.read(images, Reader(transform, image_keys), max_voxels, 1, progress)
        fit = Fit(pool, settings, checkpoint, device, seed, progress, distributed)
        atlas = fit.atlas()
        aligned = fit.align(atlas)
        objective = Objective(model, atlas.grid, kernel or default_kernel(atlas.grid), weight)
        predictor = fit.train(objective, aligned.images, steps)
        sharp, spread = sharp_atlas(predictor, aligned.images, atlas.mean)
        fields = None if pairwise else member_fields(predictor, aligned.images, sharp, fit.group)
        scans = torch.stack(list(aligned.images)).cpu() if pairwise else None
        population = Population(sharp.cpu(), spread.cpu(), aligned.relative_poses, fields, scans)
        return cls(pool.specification, atlas, predictor, population, fit.judge(predictor, aligned))

    @property
    def pairwise(self) -> bool:
        return self.population.scans is not None

    @property
    def model(self) -> str:
        return self.objective.model

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"DeformationSpace(model={self.model!r}, images={len(self)}, atlas={self.atlas.grid})"

    def register(
        self,
        moving: Any,
        fixed: Any,
        *,
        refine_steps: int = 0,
        detail: bool = True,
        transform: Callable[[Any], Any] | None = None,
        image_keys: Hashable | Sequence[Hashable] = "image",
    ) -> Deformation:
        """The deformation, pose included, that warps ``moving`` onto ``fixed`` and its grid.

        Each image is a path, an array or a data dict, preprocessed as the pool was or else through ``transform``.
        With ``detail``, the predictor's estimate is continued down to the images' own resolution, or about eight times
        ``max_voxels``. ``refine_steps`` of gradient descent follow that; 30 is a good number.
        """
        refine_steps, read = checked_integer("refine_steps", refine_steps, 0), Reader(transform, image_keys)
        return self.register_images(read(moving, "moving"), read(fixed, "fixed"), detail, refine_steps)

    @without_autocast()
    def register_images(self, moving: Image, fixed: Image, detail: bool = True, refine_steps: int = 0) -> Deformation:
        """`register`, for images that have been read."""
        device = self.select_device(moving.values)
        images = [replace(image, values=image.values.to(device)) for image in (moving, fixed)]
        pair = [Side(self.align(image), image.values) for image in images]
        atlas = self.get_replica(device).atlas
        return register_pair(
            pair, self.specification, atlas, self.flow, self._predict, detail, refine_steps, self._graphs
        )

    def check(
        self,
        images: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        image_keys: Hashable | Sequence[Hashable] = "image",
        label_key: Hashable = "label",
    ) -> PoolCheck:
        """How well each image aligns and registers, and what samples do to it. Print the result, or save its picture.

        ``images`` and ``transform`` are as in `fit`. Labels are used where a data dict or a data set's folder has them.
        """
        from monai_deformaug.apps.pictures.check import check_pool  # it draws samples, which are built on models

        return check_pool(self, images, transform, image_keys, label_key)

    def field_to_atlas(self, image: AlignedImage) -> Tensor:
        @without_autocast()
        def predicted() -> Tensor:
            replica = self.get_replica(image.device)
            return predict_atlas_fields(replica.predictor, image.values[None], replica.population.sharp)[0]

        return self.get_or_compute(image, "field", predicted)

    @torch.no_grad()
    @without_autocast()
    def agreement(self, image: AlignedImage) -> tuple[float, float]:
        """The image's local correlation with the sharp atlas, after pose alignment and after registration."""
        moves, sharp = self.flow.integrate(self.field_to_atlas(image)[None]), self.population.sharp.to(image.values)
        scores = [self.objective.local_similarity(image.values[None], sharp[None], n * moves) for n in (0, 1)]
        return float(scores[0]), float(scores[1])

    def fields(self, image: AlignedImage, targets: Sequence[int]) -> Tensor:
        """The fields ``(targets, ndim, *flow.grid.shape)`` that give an image the shapes of these pool images."""
        members = self.get_replica(image.device)._members
        if not self.pairwise:  # to the atlas, and from there backwards along the member's own field
            return self.field_to_atlas(image) - members[copy_to_device(torch.tensor(targets), image.device)]

        def predicted(target: int) -> Tensor:
            return self._predict(image.values, unpacked(members, [target], image.device)[0])

        return torch.stack([self.get_or_compute(image, target, partial(predicted, target)) for target in targets])

    @property
    def _members(self) -> Tensor:
        members = self.population.scans if self.pairwise else self.population.fields
        assert members is not None
        return members

    def _state(self) -> dict[str, Any]:
        return {"population": convert_to_state(self.population), "report": convert_to_state(self.report)}

    @classmethod
    def _from_state(
        cls, state: dict[str, Any], specification: InputSpecification, atlas: Atlas, predictor: Predictor
    ) -> DeformationSpace:
        population = state["population"]
        if population["brightness_spread"] is None:  # an older file, which has the scans to measure it from
            scans = (scan / 255 for scan in population["scans"])
            population["brightness_spread"] = brightness_spread(scans, atlas.mean, predictor.objective.flow.grid.shape)
        return cls(
            specification,
            atlas,
            predictor,
            convert_from_state(Population, population),
            convert_from_state(RegistrationReport, state["report"]),
        )
