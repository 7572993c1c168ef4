"""The fused kernel is tested without a GPU in two ways: in Triton's interpreter, and by compiling it for one."""

import os
import subprocess
import sys

import pytest
import torch

from monai_deformaug.spatial.kernel_warp import BLOCK_SIZE, Variant, get_kernel_constants
from tests.support import ROOT

triton = pytest.importorskip("triton")


def test_the_kernel_matches_the_torch_resampler():
    """In a process of its own, since Triton reads TRITON_INTERPRET when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/spatial/kernel_properties.py"]
    environment = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8", timeout=500)
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.parametrize(
    ("variant", "needs_int64_offsets"),
    [
        (Variant(3, ((torch.float32, 1, "fill"), (torch.int8, 0, "fill"))), False),
        (Variant(3, ((torch.int16, 3, "zeros"),)), True),
        (Variant(2, ((torch.bfloat16, 3, "reflection"), (torch.int64, 1, "border"), (torch.bool, 1, "fill"))), False),
    ],
)
def test_the_kernel_compiles_for_hopper(variant, needs_int64_offsets, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from monai_deformaug.spatial.triton_kernel import warp_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    table, *names = warp_kernel.arg_names
    constants = dict(zip(names, (*get_kernel_constants(variant, needs_int64_offsets), BLOCK_SIZE), strict=True))
    source = ASTSource(warp_kernel, {table: "*i64"} | dict.fromkeys(names, "constexpr"), constants)
    ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"enable_fp_fusion": True}).asm["ptx"]
    assert ".target sm_90" in ptx and "st.global" in ptx
