"""The cases that a bundle trains, scores and infers on."""

from __future__ import annotations

import random
from collections.abc import Sequence
from pathlib import Path

from monai_deformaug.data.files import PathLike
from monai_deformaug.data.folders import DataDict, decathlon_split, paired_cases
from monai_deformaug.data.phantoms import write_phantoms
from monai_deformaug.utils.arguments import checked_integer


def split_of(dataset_dir: PathLike | None, bundle_root: PathLike) -> dict[str, list[DataDict]]:
    """`decathlon_split` of the folder or, without one, of phantoms that are written into the bundle."""
    return decathlon_split(write_phantoms(Path(bundle_root, "phantoms")) if dataset_dir is None else str(dataset_dir))


def draw_cases(cases: Sequence[DataDict], count: int | None, seed: int) -> list[DataDict]:
    """``count`` of the cases that have a label, at random, or all of them."""
    labelled = [case for case in cases if "label" in case]
    if len(labelled) < (1 if count is None else checked_integer("labels", count, 1)):
        raise ValueError(f"Only {len(labelled)} training cases have a label. Label more, or ask for fewer labels.")
    return labelled if count is None else random.Random(seed).sample(labelled, count)


def other_images(pool: Sequence[DataDict], labelled: Sequence[DataDict]) -> list[DataDict]:
    """The images of the pool whose labels are not trained on."""
    others = [{"image": case["image"]} for case in pool if case not in labelled]
    if not others:
        raise ValueError("Every training case is among the labelled ones. Add images without labels, or use 'stat'.")
    return others


def template_subjects(labelled: Sequence[DataDict], pool: Sequence[DataDict], count: int = 30) -> list[DataDict]:
    """The labelled cases, whose own posterior PADDIT draws from, and others of the pool up to ``count``."""
    unique = list({str(case["image"]): case for case in [*labelled, *pool]}.values())
    return unique[: max(count, len(labelled))]


def images_to_segment(
    images_dir: PathLike | None, dataset_dir: PathLike | None, bundle_root: PathLike
) -> list[DataDict]:
    """A folder's images or, without one, the data set's test cases."""
    cases = split_of(dataset_dir, bundle_root)["test"] if images_dir is None else paired_cases(Path(str(images_dir)))
    if not cases:
        raise ValueError(f"'{images_dir or dataset_dir}' has no image to segment. Set images_dir to a folder of scans.")
    return [{"image": case["image"]} for case in cases]
