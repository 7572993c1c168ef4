"""What the benchmarks measure on labels and on samples."""

import statistics
import time

import torch
from monai.data import MetaTensor
from monai.transforms import LoadImaged

from monai_deformaug import DeformationSpace, recorded_deformation

KEYS = ["image", "label"]
load = LoadImaged(KEYS, ensure_channel_first=True)


def saved_space(pool, path, **options):
    """The space at ``path``, which is fitted first if it is not there."""
    if path and path.exists():
        return DeformationSpace.load(path)
    start = time.perf_counter()
    space = DeformationSpace.fit(pool, seed=0, **options)
    print(f"The fit took {time.perf_counter() - start:.0f} s.")
    if path:
        space.save(path)
    return space


def cut(case, start, end):
    """A box of the case. Its origin is forgotten, since scans seldom share one."""
    affine = case["image"].affine.clone()
    affine[:-1, -1] = 0
    box = (slice(None), *map(slice, start, end))
    meta = {"original_affine": affine}
    return {key: MetaTensor(case[key].as_tensor()[box].clone(), affine=affine, meta=meta) for key in KEYS}


def mean_dice(first, second):
    """The mean over the structures that either label holds, in percent."""
    first, second = (label.as_subclass(torch.Tensor).long().flatten() for label in (first, second))
    size = int(max(first.max(), second.max())) + 1
    overlaps = torch.bincount(first[first == second], minlength=size)[1:]
    totals = (torch.bincount(first, minlength=size) + torch.bincount(second, minlength=size))[1:]
    return 100 * float((2 * overlaps / totals)[totals > 0].mean())


def score_samples(transform, cases, count):
    """Folds are counted on the dense Jacobian of what was emitted, not by the transform's own check."""
    transform.set_random_state(0)
    folded, moves = 0, []
    for index in range(count):
        image = transform(cases[index % len(cases)])["image"]
        deformation = recorded_deformation(image.applied_operations[-1])
        if deformation is not None:
            folded += bool(deformation.jacobian_determinant().min() <= 0)
            spacing = image.affine[:3, : image.ndim - 1].norm(dim=0).float()
            moves.append(float((deformation.displacement.movedim(0, -1) * spacing).norm(dim=-1).mean()))
    return {"mean_mm": round(statistics.mean(moves), 2), "folded": folded, **transform.counts}
