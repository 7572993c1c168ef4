"""How well and how fast a DeformationSpace registers a Decathlon-layout folder, and how its samples behave.

python examples/benchmarks/registration.py FOLDER --model lddmm --save space.pt
"""

import argparse
import json
import re
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from measures import KEYS, load, mean_dice, saved_space, score_samples

from monai_deformaug import RandEigDeformd, decathlon_split


def consecutive_pairs(cases, cases_per_scan):
    """Each case with the next, unless their file numbers say that they were cut from one scan."""
    scans = [(int(re.findall(r"\d+", Path(case["image"]).name)[0]) - 1) // cases_per_scan for case in cases]
    return [(load(cases[i]), load(cases[i + 1])) for i in range(len(cases) - 1) if scans[i] != scans[i + 1]]


def by_ants(moving, fixed):
    """The moving label on the fixed grid by ANTs SyN, and the seconds that the registration took."""
    import ants

    def converted(tensor):
        axes = tensor.affine[: tensor.ndim - 1, : tensor.ndim - 1]
        spacing = axes.norm(dim=0)
        return ants.from_numpy(tensor[0].numpy(), spacing=spacing.tolist(), direction=(axes / spacing).numpy())

    target, start = converted(fixed["image"]), time.perf_counter()
    found = ants.registration(target, converted(moving["image"]), "SyN", reg_iterations=(40, 20, 10))
    seconds = time.perf_counter() - start
    label = ants.apply_transforms(target, converted(moving["label"]), found["fwdtransforms"], "nearestNeighbor")
    return torch.from_numpy(label.numpy()), seconds


def by_space(space, moving, fixed, **options):
    start = time.perf_counter()
    deformation = space.register(moving["image"], fixed["image"], **options)
    seconds = time.perf_counter() - start
    return deformation.warp(moving["label"], "nearest"), seconds


def score_registration(register, pairs, **options):
    labels, seconds = zip(*(register(*pair, **options) for pair in pairs))
    dice = statistics.mean(mean_dice(label, fixed["label"]) for label, (_, fixed) in zip(labels, pairs))
    return {"dice": round(dice, 2), "seconds": round(statistics.mean(seconds), 4)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model", default="lddmm")
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--cases-per-scan", type=int, default=1, help="2 for the Decathlon's hippocampus")
    parser.add_argument("--pairs", type=int, help="score only the first pairs")
    parser.add_argument("--ants", action="store_true", help="run ANTs SyN too; needs antspyx")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--save", type=Path, help="keep the space in this file, or use the one that is there")
    arguments = parser.parse_args()

    split, results = decathlon_split(arguments.folder), {"folder": Path(arguments.folder).name}
    space = saved_space(split["training"], arguments.save, model=arguments.model)
    pairs = consecutive_pairs(split[arguments.split], arguments.cases_per_scan)[: arguments.pairs]
    ours, limit = partial(by_space, space), space.cache_bytes
    space.cache_bytes = 0  # so that both images are posed for every pair
    sources = [load(case) for case in split[arguments.split][:10]]
    results |= {
        "model": space.model,
        "pool": len(space),
        "pairs": len(pairs),
        "predictor_alone": score_registration(ours, pairs, detail=False),
        "default": score_registration(ours, pairs),
        "refined": score_registration(ours, pairs, refine_steps=30),
    }
    if arguments.ants:
        results["ants_syn"] = score_registration(by_ants, pairs)
    space.cache_bytes = limit
    results["samples"] = {
        f"r={r}": score_samples(RandEigDeformd(KEYS, space, 1, r=r, mode="nearest"), sources, count)
        for r, count in ((1, 50), (2, 50), (3, arguments.samples))
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
