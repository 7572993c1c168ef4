"""Whether RandStatDeformd's default samples stay sane, on whole images and on tight crops of them.

python examples/benchmarks/samples.py FOLDER --save space.pt
"""

import argparse
import json
import math
from pathlib import Path

import torch
from measures import KEYS, cut, load, saved_space
from scipy import ndimage

from monai_deformaug import RandStatDeformd, decathlon_split

MARGIN_SHARE = 0.05


def tight_crop(case):
    """To the labelled structures and a twentieth of the image around them."""
    label = case["label"].as_tensor()[0]
    voxels, shape = label.nonzero(), torch.tensor(label.shape)
    margin = (MARGIN_SHARE * shape).ceil().long()
    return cut(case, (voxels.amin(0) - margin).clamp(min=0).tolist(), (voxels.amax(0) + 1 + margin).tolist())


def clear_volumes(label):
    """The volume of each class that touches no face of the image, and 0 for the rest."""
    volumes = label.flatten().bincount().float()
    faces = torch.cat([label.select(axis, end).flatten() for axis in range(label.ndim) for end in (0, -1)])
    volumes[faces.unique()], volumes[0] = 0, 0
    return volumes


def faults_of(deformation, label, sample, volumes):
    """By the dense maps, not by the transform's own checks. A structure's loss is counted in its own voxels."""
    shape = torch.tensor(label.shape)[:, None]
    voxels = (volumes > 0)[label].nonzero().T
    places = deformation.inverse().map_points(voxels)
    gone = ((places < -0.5) | (places > shape - 0.5)).any(0)
    losses = label[tuple(voxels)][gone].bincount(minlength=len(volumes)) / volumes.clamp(min=1)
    sources = deformation.map_points(sample.nonzero().T)
    from_padding = ((sources < -0.5) | (sources > shape - 0.5)).any(0).float().mean().nan_to_num()
    return float(losses.max()), float(from_padding), float(deformation.jacobian_determinant().min())


def roundness(label, spacing):
    """4 pi area / perimeter^2 of all structures together, after a blur of two pixels that hides their staircase."""
    mask = torch.from_numpy(ndimage.gaussian_filter(ndimage.binary_fill_holes(label.numpy() > 0).astype(float), 2))
    area, perimeter = mask.sum(), torch.hypot(*torch.gradient(mask, spacing=spacing)).sum()
    return float(4 * math.pi * area / perimeter**2) / math.prod(spacing)


def score(transform, cases, count):
    transform.set_random_state(0)
    labels = [case["label"].as_tensor()[0].long() for case in cases]
    volumes, rows, shapes = list(map(clear_volumes, labels)), [], []
    for index in (number % len(cases) for number in range(count)):
        draw = transform.draw(cases[index])
        sample = transform.apply(draw, {"label": cases[index]["label"]})["label"].as_tensor()[0]
        rows.append(faults_of(draw.deformation, labels[index], sample, volumes[index]))
        if sample.ndim == 2:
            shapes.append(roundness(sample, cases[index]["image"].pixdim[:2].tolist()))
    loss, from_padding, jacobian = torch.tensor(rows).T
    figures = {"worst_loss": float(loss.max()), "worst_from_padding": float(from_padding.max())}
    figures |= {"lost_a_fifth": int((loss > 0.2).sum()), "folded": int((jacobian <= 0).sum())}
    if shapes:
        real = [roundness(label, case["image"].pixdim[:2].tolist()) for label, case in zip(labels, cases)]
        figures["roundness_in_range"] = sum(min(real) <= shape <= max(real) for shape in shapes) / count
    return {name: round(figure, 3) for name, figure in figures.items()} | transform.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--save", type=Path, help="keep the space in this file, or use the one that is there")
    arguments = parser.parse_args()

    split = decathlon_split(arguments.folder)
    files = split["training"] if len(split["training"]) >= 8 else [case for part in split.values() for case in part]
    space, cases = saved_space(files, arguments.save), [load(case) for case in files[:60]]
    for name, views in (("whole", cases), ("cropped", list(map(tight_crop, cases)))):
        figures = score(RandStatDeformd(KEYS, space, prob=1), views, arguments.samples)
        print(json.dumps({"folder": arguments.folder.name, "view": name} | figures), flush=True)


if __name__ == "__main__":
    main()
