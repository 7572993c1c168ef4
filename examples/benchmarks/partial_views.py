"""Whether halves and slabs find their place, with a pool that mixes them with whole scans.

python examples/benchmarks/partial_views.py FOLDER --axes 0 1 2 --save space.pt

Each held-out scan is cut along each axis, and the parts are registered to the whole, where the truth is known. The
parts lose their place in the world, and get a bias field, a gamma curve and noise of their own.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
from measures import cut, load, saved_space

from monai_deformaug import RandStatDeformd, decathlon_split
from monai_deformaug.spatial.separable import resize

PARTS = [(0, 0.5), (0.5, 1), (0.3, 0.7)]


def part_of(case, axis, first, last):
    """The part, and the voxel that it starts at."""
    shape = case["image"].shape[1:]
    start, end = [0] * len(shape), list(shape)
    start[axis], end[axis] = round(first * shape[axis]), round(last * shape[axis])
    return cut(case, start, end), start


def rescanned(image):
    unit = (image - image.min()) / (image.max() - image.min())
    bias = resize(1 + 0.1 * torch.randn(1, *[3] * (image.ndim - 1)), image.shape[1:])
    return (unit * bias) ** float(0.8 + 0.45 * torch.rand(())) + 0.01 * torch.randn(image.shape) * (unit > 0)


def error_mm(deformation, part, start):
    """The mean over the part's labelled voxels, or over all if it has none."""
    label = part["label"].as_tensor()[0]
    voxels = (label if label.any() else label + 1).nonzero()[::7].T.float()
    errors = deformation.map_points(voxels) - voxels - torch.tensor(start)[:, None]
    return float((errors.T * part["image"].pixdim[: label.ndim]).norm(dim=1).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--axes", type=int, nargs="+", default=[0, 1, 2], help="the array axes to cut along")
    parser.add_argument("--split", default="test", choices=["training", "validation", "test"])
    parser.add_argument("--save", type=Path, help="keep the space in this file, or use the one that is there")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    split, cuts = decathlon_split(arguments.folder), [(axis, *part) for part in PARTS for axis in arguments.axes]
    pool = [load(case) for case in split["training"]]
    next_cut = itertools.cycle(cuts[::2] + cuts[1::2])
    pool = [case if number % 3 == 0 else part_of(case, *next(next_cut))[0] for number, case in enumerate(pool)]
    space = saved_space(pool, arguments.save)
    transform, errors = RandStatDeformd("image", space, prob=1), []
    for whole in map(load, split[arguments.split]):
        for part, start in (part_of(whole, *where) for where in cuts):
            part["image"] = rescanned(part["image"])
            errors.append(error_mm(space.register(whole["image"], part["image"]), part, start))
            transform.draw(part)
    errors = torch.tensor(errors)
    figures = {"parts": len(errors), "within_10_mm": int((errors < 10).sum()), "outliers": transform.counts["outlier"]}
    figures |= {"median_mm": round(float(errors.median()), 2), "worst_mm": round(float(errors.max()), 1)}
    print(json.dumps({"folder": arguments.folder.name, "axes": arguments.axes} | figures))


if __name__ == "__main__":
    main()
