import numpy as np
import pytest
import torch

from monai_deformaug.registration.losses import correlation, local_correlation
from tests.support import smooth_field

FIRST, SECOND = (0.5 + smooth_field((40, 40), 0.5, seed, sigma=1, channels=1)[None] for seed in (0, 1))
ALL = torch.ones_like(FIRST)


def test_correlation_is_pearsons_inside_the_mask():
    mask = ALL.clone()
    mask[..., 25:] = 0
    expected = np.corrcoef(FIRST[..., :25].flatten(), (FIRST + SECOND)[..., :25].flatten())[0, 1]
    assert float(correlation(FIRST, FIRST + SECOND, mask)) == pytest.approx(expected, abs=1e-4)


def test_local_correlation_ignores_shading_but_not_content():
    shaded = FIRST * torch.linspace(0.6, 1.4, 40) + torch.linspace(0, 1, 40)[:, None]
    assert local_correlation(FIRST, shaded, ALL, [2]) > 0.8 > correlation(FIRST, shaded, ALL)
    assert abs(local_correlation(FIRST, SECOND, ALL, [2])) < 0.2


def test_flat_regions_and_borders_invent_no_correlation():
    assert abs(local_correlation(ALL, 0.9 * ALL, ALL, [2, 6])) < 0.01
