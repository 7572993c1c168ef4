import pytest
import torch

from monai_deformaug import Grid
from monai_deformaug.paddit.spectral_wendland import SpectralWendlandBasis
from monai_deformaug.paddit.wendland import WendlandBasis, wendland
from tests.support import interior, smooth_field


@pytest.fixture
def basis(ndim):
    return WendlandBasis(Grid.centred([19] * ndim, [2.0] * ndim), 4.0)


def random_weights(basis):
    return torch.randn(1, basis.size, generator=torch.Generator().manual_seed(0))


def test_the_kernel_is_wendlands_and_positive_definite(basis):
    assert wendland(torch.tensor([0, 0.5, 1, 2])).tolist() == [1, 3 / 16, 0, 0]
    assert torch.linalg.eigvalsh(basis.kernel(basis.controls)).min() > 1e-3


def test_constant_coefficients_give_under_one_percent_of_ripple(basis, ndim):
    field = interior(basis.kernel(basis.lattice).sum(0).view(basis.lattice.shape), ndim, 7)
    assert (field.max() - field.min()) / field.mean() < 0.01


def test_weights_hold_the_kernel_sum_and_its_norm(basis):
    weights = random_weights(basis)
    coefficients = basis.coefficients(weights)
    expected = (coefficients @ basis.kernel(basis.lattice)).float()
    torch.testing.assert_close(basis.velocity(weights).flatten(2), expected, atol=1e-4, rtol=0)
    energy = (coefficients @ basis.kernel(basis.controls) * coefficients).sum()
    assert float(energy) == pytest.approx(float(weights.square().sum()), rel=1e-5)


@pytest.mark.parametrize("basis_class", [WendlandBasis, SpectralWendlandBasis])
def test_projection_reproduces_a_smooth_field(basis_class, ndim):
    basis = basis_class(Grid.centred([19] * ndim, [2.0] * ndim), 4.0)
    field = smooth_field(basis.lattice.shape, 2, sigma=3)[None]
    assert (basis.velocity(basis.project(field)) - field).norm() < 0.05 * field.norm()


def test_the_quadratic_form_is_the_sum_over_the_lattice(basis):
    slopes, weights = smooth_field(basis.lattice.shape, 1), random_weights(basis)
    expected = (basis.velocity(weights)[0] * slopes).sum(0).square().sum()
    actual = weights @ basis.quadratic_form(slopes[:, None] * slopes[None]) @ weights.T
    assert float(actual) == pytest.approx(float(expected), rel=1e-3)


def test_too_many_control_points_are_refused():
    with pytest.raises(ValueError, match=r"control_spacing_mm is 1,.*limit is 1,000,000"):
        WendlandBasis(Grid.centred([50] * 3, [2.0] * 3), 1.0)
