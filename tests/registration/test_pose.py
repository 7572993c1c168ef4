import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from torch.nn.functional import pad

from monai_deformaug import Deformation, Grid
from monai_deformaug.data.images import Image
from monai_deformaug.data.phantoms import make_phantoms
from monai_deformaug.registration.pose_step import solve_by_elimination
from monai_deformaug.registration.reduction import budget_spacing, reduced
from monai_deformaug.spatial.grid import apply_affine, homogeneous
from tests.support import interior, quick_fit, smooth_field


@pytest.mark.parametrize("degrees", [0, 20])
def test_a_planted_pose_is_recovered(spaces, populations, ndim, degrees):
    atlas, image = spaces("svf", ndim).atlas, populations[ndim][-1]["image"]
    grid = Grid(image.shape[1:], image.affine[[*range(ndim), 3]][:, [*range(ndim), 3]])
    linear, angle = torch.eye(ndim, dtype=torch.float64), math.radians(degrees)
    linear[:2, :2] = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    planted = homogeneous(linear, grid.centre_mm - linear @ grid.centre_mm + 12)
    in_voxels = grid.affine.inverse() @ planted @ grid.affine
    moved = Deformation(torch.zeros(ndim, *[2] * ndim), grid, grid, in_voxels).warp(image, 3)
    before, after = (
        atlas.align(reduced(Image(x, grid), 10**6)[0], grid, grid).placement.pose for x in (image.as_tensor(), moved)
    )
    points = interior(apply_affine(atlas.grid.affine, atlas.grid.indices(before)), ndim, min(grid.shape) // 4)
    error_mm = (apply_affine(planted @ after, points) - apply_affine(before, points)).norm(dim=0).mean()
    assert error_mm < 0.4 * min(grid.spacing_mm)


@given(amounts=st.lists(st.integers(0, 9), min_size=4, max_size=4), fill=st.sampled_from([-1024.0, 0.0]))
def test_padding_and_intensity_scale_do_not_change_a_scan(amounts, fill):
    image = torch.rand(1, 20, 24, generator=torch.Generator().manual_seed(0))
    plain = reduced(Image(image, Grid((20, 24))), 1000)[0]
    padded = pad(1e6 * image + 5, amounts, value=fill)
    scan = reduced(Image(padded, Grid(padded.shape[1:])), 1000)[0]
    torch.testing.assert_close(scan.values, plain.values)
    assert scan.grid.affine[:2, 2].tolist() == [amounts[2], amounts[0]]


def test_a_thick_axis_keeps_its_slices():
    spacing = budget_spacing(Grid.centred((200, 200, 10), (1, 1, 10)), 25_000)
    assert spacing == pytest.approx([4, 4, 10])


@pytest.mark.parametrize("origin_mm", [0.0, 0.1, -73.3])
def test_every_slice_of_a_thin_atlas_has_a_view(origin_mm):
    """The origin changes only the rounding, as the thread count does."""
    images = [case["image"] for case in make_phantoms(4, (40, 40))]
    affine = images[0].affine.clone()
    affine[2, 3] = origin_mm
    space = quick_fit([MetaTensor(image.as_tensor()[..., None].expand(-1, -1, -1, 3), affine) for image in images])
    assert len(space) == 4 and space.atlas.mean[-1, 8:-8, 8:-8].all()


def test_reduction_in_blocks_equals_the_dense_one():
    image = Image(smooth_field((110, 72, 70), 900, channels=2) + 3000, Grid((110, 72, 70)))
    (dense, dense_window), (blocked, window) = (reduced(image, 20_000, in_blocks) for in_blocks in (False, True))
    torch.testing.assert_close((blocked.values, window), (dense.values, dense_window))


def test_elimination_solves_a_damped_system():
    factors = torch.randn(5, 12, 13, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrices, right_sides = factors @ factors.mT + torch.tensor([0.0] * 8 + [1e12] * 4).diag(), factors[..., :2]
    torch.testing.assert_close(solve_by_elimination(matrices, right_sides), torch.linalg.solve(matrices, right_sides))
