import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.networks.blocks import Warp

from monai_deformaug import Deformation, Grid
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.grid import homogeneous
from tests.support import interior, smooth_field

SHAPE = (30, 34, 26)


@pytest.mark.filterwarnings("ignore:monai.networks.blocks.Warp")
def test_follows_the_convention_of_monai(ndim, device):
    field, image = smooth_field(SHAPE[:ndim], 4), smooth_field(SHAPE[:ndim], 1, seed=1, sigma=1, channels=2)
    actual = Deformation(field).warp(image.to(device))
    assert actual.device.type == device.type
    torch.testing.assert_close(actual.cpu(), Warp()(image[None], field[None])[0], atol=1e-4, rtol=0)


def test_a_coarse_field_warps_as_its_dense_displacement_over_several_slabs():
    shape = (101, 90, 70)
    coarse = Deformation(smooth_field((9, 8, 7), 6, sigma=1), Grid(shape))
    image = smooth_field(shape, 1, seed=2, channels=1)
    dense = Deformation(coarse.displacement)
    expected = Warp()(image[None], dense.field[None])[0]
    torch.testing.assert_close(coarse.warp(image), expected, atol=1e-4, rtol=0)


def test_jacobian_of_a_known_map(ndim):
    x = Grid(SHAPE[:ndim]).indices(torch.zeros(1))
    determinant = Deformation(0.004 * x**2).jacobian_determinant()
    torch.testing.assert_close(interior(determinant, ndim, 1), interior((1 + 0.008 * x).prod(0), ndim, 1))


def test_jacobian_is_a_ratio_of_volumes_in_mm():
    fine, flipped = Grid((20, 20)), Grid((10, 10), torch.diag(torch.tensor([-2.0, 2, 1])))
    same_world = Deformation(torch.zeros(2, 2, 2), fine, flipped, flipped.affine.inverse())
    torch.testing.assert_close(same_world.jacobian_determinant(), torch.ones(20, 20))
    assert same_world.smallest_jacobian() == pytest.approx(1)


def test_a_fold_between_neighbours_is_found(ndim):
    field = torch.zeros(ndim, *[9] * ndim)
    field[(0, *[4] * ndim)] = 1.5
    assert Deformation(field).jacobian_determinant().min() > 0
    assert Deformation(field).smallest_jacobian() == pytest.approx(-0.5)


@given(seed=st.integers(0, 999), ndim=st.sampled_from([2, 3]))
def test_inverse_undoes_a_strong_deformation(seed, ndim):
    forward = Deformation(exponential(smooth_field(SHAPE[:ndim], 6, seed)[None])[0])
    negated = Deformation(-forward.field).compose(forward).displacement
    inverse = forward.inverse()
    assert forward.compose(inverse).displacement.abs().max() < 0.005
    # The other way round reads the inverse between its nodes.
    error = interior(inverse.compose(forward).displacement, ndim, 7).norm(dim=0).mean()
    assert error < min(0.1, interior(negated, ndim, 7).norm(dim=0).mean() / 4)


def test_inverse_and_compose_between_different_grids(device):
    matrix = homogeneous(torch.tensor([[0, -0.5], [0.6, 0.1]]), torch.tensor([19.0, 1]))
    first = Deformation(smooth_field((12, 12), 1, sigma=2).to(device), Grid((36, 40)), Grid((20, 28)), matrix)
    second = Deformation(smooth_field((30, 30), 2, seed=1).to(device), input_grid=first.output_grid)
    inverse = first.inverse()
    assert (inverse.input_grid.shape, inverse.output_grid.shape) == ((36, 40), (20, 28))
    assert interior(first.compose(inverse).displacement, 2, 4).abs().max() < 0.01
    ramps = first.input_grid.indices(first.field)
    difference = first.compose(second).warp(ramps) - second.warp(first.warp(ramps))
    assert interior(difference, 2, 4).abs().max() < 0.05
    with pytest.raises(ValueError, match="check the order"):
        second.compose(first)


def test_inverting_a_fold_warns():
    with pytest.warns(UserWarning, match="folds"):
        Deformation(smooth_field((30, 30), 15, sigma=1.5)).inverse()


def test_autocast_does_not_reach_the_geometry():
    deformation, image = Deformation(smooth_field((9, 9), 5), Grid((300, 300))), torch.rand(1, 300, 300)
    with torch.autocast("cpu", torch.bfloat16):
        inside = deformation.warp(image)
    assert torch.equal(inside, deformation.warp(image))


def test_bad_arguments_are_named():
    deformation = Deformation(torch.zeros(2, 5, 6))
    with pytest.raises(ValueError, match=r"\(1, 6, 5\).*\(5, 6\)"):
        deformation.warp(torch.zeros(1, 6, 5))
    with pytest.raises(ValueError, match="Unknown mode 'biliner'"):
        deformation.warp(torch.zeros(1, 5, 6), "biliner")
    with pytest.raises(ValueError, match="field has shape"):
        Deformation(torch.zeros(5, 6, 2))


def test_the_inverse_of_a_very_coarse_field_is_as_close():
    deformation = Deformation(smooth_field((9, 9), 14, sigma=0.7), Grid((256, 256)))
    positions = deformation.input_grid.indices(deformation.field)
    assert (
        interior(deformation.inverse().warp(deformation.warp(positions)) - positions, 2, 30).norm(dim=0).mean() < 0.06
    )


@pytest.mark.parametrize("angle", [0.1, 2.0])
def test_a_warp_in_slabs_fills_what_one_in_a_single_piece_does(ndim, angle, monkeypatch):
    shape, matrix = (20, 24, 18)[:ndim], torch.eye(ndim + 1)
    matrix[:2, :2] = torch.tensor([[0.0, -angle], [angle, 0]]).matrix_exp()
    deformation = Deformation(smooth_field([5] * ndim, 3, sigma=1) + 10 * (angle > 1), Grid(shape), matrix=matrix)
    images = [torch.rand(2, *shape), torch.randint(1, 4, (1, *shape)).to(torch.uint16)]
    whole = deformation.warp_all(images, [1, 0], [-5, "zeros"])
    monkeypatch.setattr("monai_deformaug.spatial.torch_warp._CPU_SLAB_VOXELS", 50)
    torch.testing.assert_close(deformation.warp_all(images, [1, 0], [-5, "zeros"]), whole, atol=1e-4, rtol=0)
    assert 0.05 < (whole[0] == -5).float().mean() < 0.95


def test_a_float64_field_finds_the_preimages_of_float32_points():
    shift = Deformation(torch.full((2, 8, 8), 1.5, dtype=torch.float64))
    torch.testing.assert_close(shift.preimages(torch.tensor([[4.0], [5.0]])).float(), torch.tensor([[2.5], [3.5]]))
