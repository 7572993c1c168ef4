import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_deformaug.transforms.pca import compute_principal_modes, maximise_on_ellipsoid, scale_to_ellipsoid


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def analyse(vectors, count, centre=True):
    modes = compute_principal_modes(vectors @ vectors.T, count, centre)
    return modes.weights @ vectors, modes.variances


@given(seed=st.integers(0, 999), count=st.integers(4, 12), centre=st.booleans())
def test_agrees_with_an_svd(seed, count, centre):
    vectors = normal(count, 40, seed=seed) + 1
    fields, variances = analyse(vectors, 3, centre)
    _, singular, right = torch.linalg.svd(vectors - centre * vectors.mean(0), full_matrices=False)
    torch.testing.assert_close(variances, singular[:3] ** 2 / count)
    torch.testing.assert_close((fields @ right[:3].T).abs(), torch.eye(3).double())


def test_duplicating_every_field_changes_nothing():
    vectors = normal(6, 30)
    (once, variances), (twice, again) = analyse(vectors, 2), analyse(vectors.repeat(2, 1), 2)
    torch.testing.assert_close(variances, again)
    torch.testing.assert_close(once, twice)


def test_a_large_common_part_separates_the_two_readings():
    constant = torch.ones(200).double() / math.sqrt(200)
    vectors = 100 * constant + normal(10, 200)
    (centred, small), (uncentred, large) = analyse(vectors, 1), analyse(vectors, 1, centre=False)
    assert abs(centred[0] @ constant) < 0.3 and small[0] < 50
    assert abs(uncentred[0] @ constant) > 0.99 and large[0] == pytest.approx(100**2, rel=0.05)


@pytest.mark.parametrize(
    ("vectors", "mode_count"),
    [(normal(1, 20).repeat(5, 1), 0), (normal(5, 1) * normal(1, 20), 1), (torch.zeros(5, 20).double(), 0)],
)
def test_modes_without_variance_are_zero_and_get_no_step(vectors, mode_count):
    fields, variances = analyse(vectors, 2)
    assert variances.count_nonzero() == fields.any(1).sum() == mode_count
    assert scale_to_ellipsoid(normal(2), variances, 3).count_nonzero() == mode_count


@given(seed=st.integers(0, 999), radius=st.floats(0.1, 5), scale=st.sampled_from([1e-200, 1.0, 1e200]))
def test_both_rules_land_at_the_radius(seed, radius, scale):
    gradient, variances = scale * normal(3, seed=seed), normal(3, seed=seed + 1).exp()
    for rule in (scale_to_ellipsoid, maximise_on_ellipsoid):
        assert float((rule(gradient, variances, radius) ** 2 / variances).sum()) == pytest.approx(radius**2)


def test_only_the_steepest_rule_reaches_the_brute_force_maximum():
    gradient, variances = torch.tensor([1.0, 2.0]).double(), torch.tensor([9.0, 1.0]).double()
    angles = torch.linspace(0, 2 * math.pi, 10_000).double()
    best = float((2 * torch.stack([angles.cos(), angles.sin()], 1) * variances.sqrt() @ gradient).max())
    assert float(maximise_on_ellipsoid(gradient, variances, 2) @ gradient) == pytest.approx(best, rel=1e-5)
    assert float(scale_to_ellipsoid(gradient, variances, 2) @ gradient) < 0.8 * best
