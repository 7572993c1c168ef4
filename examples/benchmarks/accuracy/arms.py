"""Each arm of the comparison: a function from a run to its endless batches of images and labels."""

import itertools
import random
from functools import partial

import torch
from intensity import with_random_intensities
from monai import transforms
from semi_supervised import bcp, unimatch
from spatial import KEYS, SPATIAL

from monai_deformaug import SelfLabelledDataset
from monai_deformaug.pseudo_labels.vetting import Reliability

BATCH_SIZE = 4


def patch_maker(spatial, run):
    """A function from a case to one patch, and the augmentation's call before each step. None is the baseline."""
    built = SPATIAL[spatial or run.arguments.baseline](run)
    augment, before_step = built if isinstance(built, tuple) else (built, lambda step: None)
    crop = run.plan.cropping().set_random_state(run.seed)
    if hasattr(augment, "set_random_state"):
        augment.set_random_state(run.seed)
    if getattr(augment, "patches", None):
        return transforms.Compose([lambda case: augment(case)[0], run.plan.padding()]), before_step
    return lambda case: crop(augment(case))[0], before_step


def shuffled_for_ever(count):
    return itertools.chain.from_iterable(random.sample(range(count), count) for _ in itertools.count())


def stacked(patches):
    return [torch.stack([patch[key].as_subclass(torch.Tensor) for patch in patches]) for key in KEYS]


def labelled_patches(spatial, run, cases):
    (patch_of, before_step), order = patch_maker(spatial, run), shuffled_for_ever(len(cases))
    for step in itertools.count():
        before_step(step)
        yield stacked([patch_of(cases[next(order)]) for _ in range(BATCH_SIZE)])


def supervised(spatial, run, all_labels=False):
    for image, label in labelled_patches(spatial, run, run.pool if all_labels else run.cases):
        yield with_random_intensities(image), label


def self_labelled(spatial, run, vetting=True):
    images, patch_of = [case["image"] for case in run.unlabelled], patch_maker(spatial, run)[0]
    dataset = SelfLabelledDataset(
        run.cases, images, run.space(), run.network, inferer=run.plan.inferer(), transform=patch_of
    )
    if not vetting:  # the network's confidence alone then ranks the pool
        sources = dataset._relabelling.sources
        sources.reliability = Reliability(*(0 * part for part in vars(sources.reliability).values()))
        dataset._relabelling._can_help = lambda: True
        dataset._relabelling._unlearned_classes = lambda: torch.zeros(len(sources.classes), dtype=torch.bool)
    order = shuffled_for_ever(len(dataset))
    for step in itertools.count():
        dataset.step(step / run.arguments.steps)
        run.facts["labelling_seconds"] = dataset.labelling_seconds
        run.facts["registering_seconds"] = dataset._relabelling.registering_seconds
        image, label = stacked([dataset[next(order)] for _ in range(BATCH_SIZE)])
        yield with_random_intensities(image), label


def generic(method, run):
    """With the baseline's warps. A blank label makes the cropper cut the pool's images anywhere."""
    blank = [case | {"label": 0 * case["label"] + 1} for case in run.unlabelled]
    return method(run, labelled_patches(None, run, run.cases), labelled_patches(None, run, blank))


ARMS = {name: partial(supervised, name) for name in SPATIAL} | {
    "all-labels": partial(supervised, None, all_labels=True),
    "unimatch": partial(generic, unimatch),
    "unimatch-lenient": partial(generic, partial(unimatch, least_confidence=0.7)),
    "bcp": partial(generic, bcp),
    "pool": partial(self_labelled, "stat"),
    "pool-random-warps": partial(self_labelled, None),
    "pool-unvetted": partial(self_labelled, "stat", vetting=False),
}
USES_BASELINE = {"all-labels", "unimatch", "unimatch-lenient", "bcp", "pool-random-warps"}
