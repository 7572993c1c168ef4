"""Runs the device tests in their own processes, since the stand-in for a GPU cannot be unregistered."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT


@pytest.mark.skipif(
    torch.__version__ < "2.13" and not torch.cuda.is_available(), reason="the stand-in needs torch 2.13"
)
@pytest.mark.parametrize("module", ["on_a_device", "fitting_on_a_device"])
def test_everything_works_on_a_device_that_keeps_cudas_rules(spaces, templates, tmp_path, module):
    for ndim in (2, 3):
        spaces("lddmm", ndim).save(tmp_path / f"space_{ndim}d.pt")
        templates(ndim).save(tmp_path / f"template_{ndim}d.pt")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/devices/{module}.py"]
    environment = os.environ | {
        "FITTED_MODELS": str(tmp_path),
        "TRITON_INTERPRET": str(int(not torch.cuda.is_available())),
    }
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8", timeout=400)
    assert result.returncode == 0, result.stdout[-6000:]
