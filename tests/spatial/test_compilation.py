"""The torch resampler gives the same result under torch.compile."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_deformaug import Deformation, Grid
from monai_deformaug.spatial import compilation
from monai_deformaug.spatial.resampling import Interpolator, interpolate_all
from tests.support import smooth_field


@given(
    st.lists(st.integers(1, 7), min_size=2, max_size=3),
    st.sampled_from([0, 1, 3]),
    st.sampled_from(["border", "background", "zeros", "reflection"]),
    st.integers(0, 99),
)
def test_the_sum_of_taps_matches_inside_and_beyond_the_image(shape, order, padding, seed):
    generator = torch.Generator().manual_seed(seed)
    interpolator = Interpolator(torch.randn(2, 2, *shape, generator=generator), order, padding)
    points = 9 * torch.rand(2, len(shape), 50, generator=generator) - 1.5
    with mock.patch("torch.compiler.is_compiling", lambda: True):
        actual = interpolator(points)
    torch.testing.assert_close(actual, interpolator(points), atol=1e-4, rtol=0)


def raise_compile_error(graph, inputs):
    raise RuntimeError("no C++ compiler")


@pytest.mark.parametrize(("backend", "warning_count"), [("eager", 0), (raise_compile_error, 1)])
def test_it_traces_as_one_graph_and_a_compile_error_warns_once(backend, warning_count, monkeypatch, recwarn):
    image, deformation = (
        smooth_field((40, 30), 100, sigma=1, channels=1),
        Deformation(smooth_field((9, 7), 5), Grid((40, 30))),
    )
    arguments = [image, image.abs().byte()], [3, 0], ["background", "zeros"]
    expected, compiled = (
        deformation.warp_all(*arguments),
        torch.compile(interpolate_all, backend=backend, fullgraph=True),
    )
    monkeypatch.setenv(compilation.COMPILE_VARIABLE, "1")
    monkeypatch.setattr(compilation, "_has_failed", False)
    monkeypatch.setattr(compilation, "_get_compiled_function", lambda: compiled)
    for _ in range(2):
        torch.testing.assert_close(deformation.warp_all(*arguments), expected, atol=1e-3, rtol=0)
    assert sum("compiling failed" in str(warning.message) for warning in recwarn) == warning_count
