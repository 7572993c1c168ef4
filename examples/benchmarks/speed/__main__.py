"""Times the product beside its peers, through the calls that users make, and prints Markdown tables.

python examples/benchmarks/speed --models FOLDER

TorchIO 2, batchaug, batchgeneratorsv2 and mriaug are timed too where they are installed.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch
from parts import PARTS
from subjects import Models


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", type=Path, help="keep the briefly fitted models in this folder for the next run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__} on {arguments.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        models = Models(arguments.models or Path(scratch), arguments.device)
        for part in arguments.parts:
            header, *rows = PARTS[part](models, arguments.device)
            lines = [header, ["---"] * len(header), *rows]
            print(f"\n{part}", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


if __name__ == "__main__":
    main()
