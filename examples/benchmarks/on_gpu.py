"""Runs the test suite on a GPU, and then the speed benchmark there.

python examples/benchmarks/on_gpu.py
"""

import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PARTS = ["patches", "whole_images", "first_calls", "batch_step", "register"]

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    print(torch.cuda.get_device_name(), flush=True)
    commands = [["-m", "pytest", "-q", "-n", "4"], ["examples/benchmarks/speed", "--parts", *PARTS]]
    sys.exit(max(subprocess.run([sys.executable, *command], cwd=ROOT).returncode for command in commands))
