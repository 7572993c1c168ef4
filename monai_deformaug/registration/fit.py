"""One fit in progress."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monai_deformaug.data.disk_list import DiskList
from monai_deformaug.data.files import PathLike
from monai_deformaug.data.images import Image
from monai_deformaug.registration.atlas import AlignedImage, Atlas, Packed, make_resident, packed
from monai_deformaug.registration.checkpoints import Checkpoint
from monai_deformaug.registration.groupwise import fit_atlas
from monai_deformaug.registration.objective import Objective
from monai_deformaug.registration.pool import MIN_POOL_SIZE, Pool
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.report import RegistrationReport
from monai_deformaug.registration.training import Trainer
from monai_deformaug.utils.arguments import checked_integer
from monai_deformaug.utils.devices import validate_device
from monai_deformaug.utils.process_group import ALONE, ProcessGroup
from monai_deformaug.utils.progress import ProgressBar

_WHOLE_SHARE = 0.75


class AlignedPool(NamedTuple):
    """
    Attributes:
        images: packed, and without the outliers. They are on the accelerator, unless they are too many.
        relative_poses: of the images that are well aligned and show most of the atlas.
    """

    images: Packed
    relative_poses: Tensor
    misaligned_share: float


class Fit:
    """A pool, and the ranks, seed and checkpoint that fit a model to it.

    ``settings`` holds all else that decides the result. Ranks share work, and a checkpoint resumes, only where the
    pool and the settings are the same.
    """

    def __init__(
        self,
        pool: Pool,
        settings: dict[str, Any],
        checkpoint: PathLike | None,
        device: torch.device,
        seed: int | None,
        progress: bool,
        distributed: bool,
    ) -> None:
        identity = settings | {"images": pool.digest, "max_voxels": pool.specification.max_voxels, "seed": repr(seed)}
        self.pool, self.device, self.group = pool, device, ProcessGroup.join(identity) if distributed else ALONE
        # Without a seed, follow set_determinism but draw nothing from the global stream.
        self.seed = self.group.lead(lambda: torch.initial_seed() if seed is None else seed)
        self.progress = progress and self.group.rank == 0
        self.checkpoint = Checkpoint(checkpoint, identity, self.group, self.progress)

    def atlas(self) -> Atlas:
        return fit_atlas(self.pool.images, self.pool.specification, self.device, self.group, self.progress)

    def align(self, atlas: Atlas) -> AlignedPool:
        kept: DiskList[Tensor] = DiskList()
        relative_poses, coverages, outliers = [], [], []

        def aligned_and_packed(image: Image) -> tuple[AlignedImage, str]:
            aligned = atlas.align(image, image.grid, image.grid, self.pool.specification.spline_order)
            return replace(aligned, values=packed(aligned.values)), image.name

        results = self.group.map(aligned_and_packed, self.pool.images)
        for aligned, name in ProgressBar(results, "Aligning images", len(self.pool.images), disable=not self.progress):
            if aligned.inlier:
                kept.append(aligned.values)
            else:
                outliers.append(name)
            if aligned.well_aligned:
                relative_poses.append(aligned.relative_pose)
                coverages.append(aligned.match.covered)
        message = f"{', '.join(outliers)} could not be aligned with the rest of the pool"
        if len(kept) < MIN_POOL_SIZE or not relative_poses:
            raise ValueError(f"{message}, which leaves too few images. Give images of one anatomy and contrast.")
        if outliers:
            warnings.warn(f"{message}, and will not be used.", stacklevel=5)
        # Where a half or a slab lies is its field of view, and no pose.
        is_whole = torch.tensor(coverages) >= _WHOLE_SHARE * torch.tensor(coverages).quantile(0.9)
        misaligned_fraction = 1 - len(coverages) / len(self.pool.images)
        return AlignedPool(make_resident(kept, self.device), torch.stack(relative_poses)[is_whole], misaligned_fraction)

    def judge(self, predictor: Predictor, pool: AlignedPool) -> RegistrationReport:
        report = RegistrationReport.measure(predictor, pool.images, pool.misaligned_share)
        self.tell(report)
        if not self.progress and self.group.rank == 0 and report.verdict.startswith("Poor"):
            warnings.warn(report.verdict, stacklevel=5)
        return report

    def train(self, objective: Objective, aligned: Packed, steps: int) -> Predictor:
        predictor = Predictor.untrained(objective, self.pool.specification.num_channels, self.seed).to(self.device)
        trainer = Trainer(predictor, aligned, self.seed, self.group)
        self.checkpoint.drive("predictor", trainer, steps, "Training the predictor")
        return predictor

    def tell(self, report: object) -> None:
        if self.progress:
            ProgressBar.write(str(report))


def checked_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return validate_device(device)


def checked_seed(seed: int | None) -> int | None:
    return None if seed is None else checked_integer("seed", seed, 0)
