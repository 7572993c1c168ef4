"""Generic semi-supervised baselines, which know nothing of anatomy. They get as many patches a step as any arm.

Each warms up on the labelled cases. After that a running mean of the weights labels two patches of the pool.
"""

import random

import numpy as np
import torch
from intensity import with_random_intensities
from scipy import ndimage

from monai_deformaug.pseudo_labels.teacher import Teacher

IGNORED = -1
_WARM_UP, _STRONG = 0.25, 1.6


def with_teacher(run, labelled, unlabelled, mix):
    teacher = Teacher(run.network)
    for step, (image, label) in enumerate(labelled):
        teacher.follow(step / run.arguments.steps)
        if step < _WARM_UP * run.arguments.steps:
            yield with_random_intensities(image), label
        else:
            weak = next(unlabelled)[0][:2]
            yield mix(image[:2], label[:2], weak, *teacher(weak).softmax(1).cpu().max(1, keepdim=True))


def box_in(images, side):
    mask = torch.zeros(images.shape[2:], dtype=torch.bool)
    starts = [random.randint(0, size - round(side * size)) for size in mask.shape]
    mask[tuple(slice(start, start + round(side * size)) for start, size in zip(starts, mask.shape))] = True
    return mask


def unimatch(run, labelled, unlabelled, least_confidence=0.95):
    """In the manner of UniMatch (Yang et al., CVPR 2023): strong views with CutMix, and only confident voxels."""

    def mix(image, label, weak, confidence, guess):
        strong = with_random_intensities(weak, _STRONG)
        guess = guess.masked_fill(confidence < least_confidence, IGNORED)
        box = box_in(weak, random.uniform(0.02, 0.4) ** (1 / run.ndim)) & (random.random() < 0.5)
        strong, guess = (torch.where(box, values.flip(0), values) for values in (strong, guess))
        return torch.cat([with_random_intensities(image), strong]), torch.cat([label, guess])

    return with_teacher(run, labelled, unlabelled, mix)


def bcp(run, labelled, unlabelled):
    """In the manner of BCP (Bai et al., CVPR 2023): boxes pasted both ways, and each class's largest part."""

    def mix(image, label, weak, _, guess):
        guess, box = torch.stack([largest_parts(one[0])[None] for one in guess]).to(label), box_in(weak, 2 / 3)
        images, labels = (
            torch.cat([torch.where(box, true, other), torch.where(box, other, true)])
            for true, other in ((image, weak), (label, guess))
        )
        return with_random_intensities(images), labels

    return with_teacher(run, labelled, unlabelled, mix)


def largest_parts(guess):
    for value in guess[guess > 0].unique():
        parts = ndimage.label((guess == value).numpy())[0]
        guess[torch.from_numpy((parts > 0) & (parts != 1 + np.bincount(parts.ravel())[1:].argmax()))] = 0
    return guess
