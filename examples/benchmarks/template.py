"""How sharp a PADDITTemplate is, how well its chains mix and its labels agree, and how its samples behave.

python examples/benchmarks/template.py FOLDER --save template.pt --picture template.png
"""

import argparse
import json
import statistics
import time
from dataclasses import asdict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from measures import KEYS, load, mean_dice, score_samples

from monai_deformaug import PADDITd, PADDITTemplate, decathlon_split

VARIANTS = {"negative time": {"time": (-1, 1)}, "tempered": {"temperature": 100}, "transport": {"transport": True}}


def read_cases(folder):
    """A Decathlon-layout folder's training cases, or else NAME_T1, NAME_FLAIR and NAME_lesions files."""
    labels = sorted(folder.glob("*_lesions.nii.gz"))
    if not labels:
        return decathlon_split(folder)["training"]
    return [{"image": [str(p).replace("_lesions.", f"_{c}.") for c in ("T1", "FLAIR")], "label": p} for p in labels]


def sharpness(image):
    """The root mean square gradient, away from the rim that few subjects cover."""
    inner = image.as_tensor()[(slice(None), *[slice(size // 8, size - size // 8) for size in image.shape[1:]])]
    return float(torch.stack(torch.gradient(inner, dim=tuple(range(1, inner.ndim)))).square().mean().sqrt())


def agreement(template, cases, **options):
    """The mean Dice of each label on the template against their majority vote."""
    labels = torch.stack([template.register(c["image"], **options).warp(c["label"], "nearest") for c in cases]).long()
    vote = labels.mode(0).values
    return round(statistics.mean(mean_dice(label, vote) for label in labels), 2)


def save_picture(template, path):
    figure, ndim = Figure(figsize=(10, 7), layout="constrained"), template.image.ndim - 1
    rows = figure.subplots(2, 3 if ndim == 3 else 1, squeeze=False)
    for row, image, title in zip(rows, (template.mean_image, template.image), ("pose-aligned mean", "template")):
        for axis, axes in enumerate(row):
            plane = image[0].select(axis, image.shape[axis + 1] // 2) if ndim == 3 else image[0]
            axes.imshow(plane.T, "gray", origin="lower", vmin=template.image[0].min(), vmax=template.image[0].max())
            axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--subjects", type=int, default=30)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--save", type=Path, help="keep the template in this file, or use the one that is there")
    parser.add_argument("--picture", type=Path, help="draw the template beside the pose-aligned mean")
    arguments = parser.parse_args()

    files, results = read_cases(arguments.folder)[: arguments.subjects], {"folder": arguments.folder.name}
    if arguments.save and arguments.save.exists():
        template = PADDITTemplate.load(arguments.save)
    else:
        start = time.perf_counter()
        template = PADDITTemplate.fit(files, seed=0)
        results["fit_seconds"] = round(time.perf_counter() - start)
        if arguments.save:
            template.save(arguments.save)
    if arguments.picture:
        save_picture(template, arguments.picture)
    cases = [load(case) for case in files]
    results |= {
        "subjects": len(template),
        "sharpness_over_mean": round(sharpness(template.image) / sharpness(template.mean_image), 2),
        "agreement": {"pose": agreement(template, cases, pose_only=True), "template": agreement(template, cases)},
        "chains": {name: round(value, 3) for name, value in asdict(template.report).items()},
        "paper": score_samples(PADDITd(KEYS, template, 1, mode="nearest"), cases, arguments.samples),
    }
    for name, options in VARIANTS.items():
        results[name] = score_samples(PADDITd(KEYS, template, 1, mode="nearest", **options), cases, 100)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
