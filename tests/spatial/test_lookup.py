"""The quick look-up of volumes gives the plain one's result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from monai_deformaug.spatial.grid import voxel_indices
from monai_deformaug.spatial.lookup import Planes, sample_linear
from monai_deformaug.spatial.resampling import Interpolator
from tests.support import reader, smooth_field


@given(st.tuples(*[st.integers(1, 9)] * 3), st.integers(1, 3), st.integers(0, 99))
def test_values_and_gradients_match_also_outside_the_volume(shape, batch, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(batch, 2, *shape, generator=generator).requires_grad_()
    points = (12 * torch.rand(batch, 3, 20, generator=generator) - 2).requires_grad_()
    quick, plain = (sample_linear(images, points, exact=exact) for exact in (False, True))
    torch.testing.assert_close(quick, plain, atol=2e-4, rtol=0)
    gradients = (torch.autograd.grad(values.square().sum(), [images, points]) for values in (quick, plain))
    torch.testing.assert_close(*gradients, atol=3e-3, rtol=0)


@pytest.mark.parametrize("order", [1, 3])
def test_a_large_volume_matches_scipy(order):
    shape = (60, 64, 40)
    image = smooth_field(shape, 1, sigma=1.0, channels=2)
    points = (voxel_indices(shape, image) + smooth_field(shape, 5, seed=1))[:, 6:-6, 6:-6, 6:-6]
    read = reader(image, order)
    assert (
        not Interpolator(image[None], order).exact
        and Planes.around(image[None], points[:1].flatten(1), order + 1) is not None
    )
    expected = [torch.from_numpy(map_coordinates(c.numpy(), points.numpy(), order=order, mode="mirror")) for c in image]
    torch.testing.assert_close(read(points), torch.stack(expected), atol=3e-4, rtol=0)


def test_points_move_by_under_the_stated_limit_and_nothing_leaks_from_the_opposite_face():
    shape = (128, 256, 4)
    rows = voxel_indices(shape, torch.zeros(()))[1:2]
    points = torch.rand(1, 3, 50_000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[127], [280], [3]])
    assert (sample_linear(rows[None], points)[0, 0] - points[0, 1].clamp(max=255)).abs().max() < 1 / 80
    rows[:, :, 0] = torch.nan
    assert sample_linear(rows[None], points)[0, 0][points[0, 1] > 1.01].isfinite().all()


def test_a_nan_point_leaves_the_gradients_of_the_others_intact():
    images = torch.arange(12.0).view(1, 1, 3, 4).requires_grad_()
    points = torch.tensor([[[0.5, torch.nan], [1.5, 1.0]]], requires_grad=True)
    sample_linear(images, points).sum().backward()
    torch.testing.assert_close(points.grad[0, :, 0], torch.tensor([4.0, 1.0]))
