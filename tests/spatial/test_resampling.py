import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from monai_deformaug.spatial.separable import resize, resize_adjoint
from tests.support import reader

shapes = st.lists(st.integers(1, 9), min_size=2, max_size=3)


def image_and_points(shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    image = torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    points = torch.rand(len(shape), 50, generator=generator, dtype=torch.float64) * 1.6 - 0.3
    return image, points * torch.tensor(shape)[:, None]


@pytest.mark.parametrize("order", [0, 1, 3])
@given(shape=shapes, seed=st.integers(0, 99))
def test_matches_scipy(order, shape, seed):
    image, points = image_and_points(shape, seed)
    clamped = np.clip(points.numpy(), 0, np.array(shape)[:, None] - 1)
    for padding, positions in (("reflection", points.numpy()), ("border", clamped)):
        expected = [map_coordinates(channel, positions, order=order, mode="mirror") for channel in image.numpy()]
        np.testing.assert_allclose(reader(image, order, padding)(points), expected, atol=1e-8)


@pytest.mark.parametrize("order", [0, 1])
def test_zero_padding_matches_scipy(order, ndim, device):
    image, points = image_and_points((7, 8, 5)[:ndim])
    expected = [map_coordinates(channel, points, order=order, mode="grid-constant") for channel in image.numpy()]
    actual = reader(image.to(device), order, "zeros")(points.to(device))
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-9)


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16, torch.int64, torch.float16, torch.float64])
def test_a_constant_keeps_its_value_and_dtype(order, dtype):
    values = reader(torch.full((1, 9, 9), 1000).to(dtype), order)(image_and_points((9, 9))[1].float())
    assert values.dtype == dtype
    torch.testing.assert_close(values.double(), torch.full((1, 50), 1000.0).double())


def test_cubic_overshoot_does_not_wrap_around():
    edge = torch.tensor([0, 0, 0, 255, 255, 255], dtype=torch.uint8).expand(1, 3, 6)
    assert reader(edge, 3)(torch.tensor([[1.0, 1.0], [1.6, 3.4]])).tolist() == [[0, 255]]


@pytest.mark.parametrize("order", [0, 1, 3])
def test_nan_stays_local(order):
    image = torch.ones(1, 20, 20)
    image[0, 10, 10] = torch.nan
    points = torch.stack(torch.meshgrid([torch.arange(20) + 0.3] * 2, indexing="ij"))
    values = reader(image, order)(points)
    assert 1 <= values.isnan().sum() <= 4
    assert values[~values.isnan()].sub(1).abs().max() < 1e-5


@given(old=shapes, seed=st.integers(0, 99))
def test_resize_matches_torch_and_has_its_adjoint(old, seed):
    new = [size + seed % 7 for size in old]
    coarse, fine = image_and_points(old, seed)[0], image_and_points(new, seed)[0]
    mode = "bilinear" if len(old) == 2 else "trilinear"
    expected = torch.nn.functional.interpolate(coarse[None], new, mode=mode, align_corners=True)[0]
    torch.testing.assert_close(resize(coarse, new), expected)
    torch.testing.assert_close((expected * fine).sum(), (coarse * resize_adjoint(fine, old)).sum())
