"""Compares augmentations for few-shot segmentation on a Decathlon-layout folder.

python examples/benchmarks/accuracy FOLDER OUTPUT --arms none random stat --seeds 0 1 2

Every fitted model and score is kept in OUTPUT, so the command resumes where it stopped. The table and
the plot cover all that OUTPUT holds for these labels, steps and split.
"""

import argparse
from pathlib import Path

from arms import ARMS
from experiment import Experiment
from report import write_report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--arms", nargs="*", default=list(ARMS), choices=list(ARMS), metavar="ARM", help=" ".join(ARMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each draws the labelled cases anew")
    parser.add_argument("--labels", type=int, default=4, help="how many training cases keep their label")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--split", default="validation", choices=["validation", "test"], help="the cases to score")
    parser.add_argument(
        "--random",
        type=float,
        nargs=4,
        default=[0.15, 0.1, 1.5, 0.8],
        metavar=("RADIANS", "SCALE", "VOXELS", "PROB"),
        help="the random arm's largest turn, change of size and root mean square elastic move, and its chance",
    )
    parser.add_argument("--baseline", default="random", choices=["random", "nnunet"], help="the better on validation")
    parser.add_argument("--coarser", type=float, default=1, help="multiplies the spacing that the network works at")
    parser.add_argument("--patch", type=int, nargs="+", help="the size of the patches; by default the bundles' own")
    parser.add_argument("--space", type=Path, help="a space that was fitted to the training images")
    arguments = parser.parse_args()

    experiment = Experiment(arguments)
    for seed in arguments.seeds:
        for arm in arguments.arms:
            print(f"{arm}, seed {seed}: Dice {experiment.score(arm, seed):.2f}", flush=True)
    print(write_report(experiment.folder, experiment.run_name(arguments.baseline), arguments.folder.name))


if __name__ == "__main__":
    main()
