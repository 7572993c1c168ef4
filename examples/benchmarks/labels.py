"""How good label_pool's labels are without a network, and how well its trust ranks them.

python examples/benchmarks/labels.py FOLDER --save space.pt
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from measures import load, mean_dice, saved_space
from scipy.stats import spearmanr

from monai_deformaug import decathlon_split, label_pool
from monai_deformaug.bundles import draw_cases


def majority_vote(space, labelled, image):
    carried = [space.register(case["image"], image).warp(case["label"], "nearest", "zeros") for case in labelled]
    return torch.stack(carried).mode(0).values


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--labels", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each draws the labelled cases anew")
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--save", type=Path, help="keep the space in this file, or use the one that is there")
    arguments = parser.parse_args()

    split = decathlon_split(arguments.folder)
    space, rows = saved_space(split["training"], arguments.save), []
    truths = {case["image"]: load(case) for case in split[arguments.split]}
    for seed in arguments.seeds:
        labelled = list(map(load, draw_cases(split["training"], arguments.labels, seed)))
        with tempfile.TemporaryDirectory() as folder:
            made = label_pool(space, labelled, list(truths), folder, progress=False)
            fused = [mean_dice(load(case)["label"], truths[case["image"]]["label"]) for case in made]
        voted = [mean_dice(majority_vote(space, labelled, case["image"]), case["label"]) for case in truths.values()]
        rank_correlation = spearmanr([case["trust"] for case in made], fused).statistic
        rows.append((statistics.mean(voted), statistics.mean(fused), rank_correlation))
    means = (round(statistics.mean(column), 2) for column in zip(*rows))
    print(json.dumps({"folder": arguments.folder.name} | dict(zip(["majority", "label_pool", "spearman"], means))))


if __name__ == "__main__":
    main()
