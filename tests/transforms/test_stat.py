import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as mt
from monai.data import MetaTensor

from monai_deformaug import Grid, RandStatDeformd
from monai_deformaug.spatial.noise import create_smooth_noise
from monai_deformaug.spatial.poses import from_logarithm, to_logarithms
from monai_deformaug.spatial.separable import blur
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.utils.devices import CPU
from tests.support import KEYS, deformation_of, details_of, images_of, mean_move, quick_fit


def turns(space, case):
    transform = RandStatDeformd(KEYS, space, 1).set_random_state(0)
    matrices = torch.stack([deformation_of(transform(case)).matrix for _ in range(60)])
    return torch.atan2(matrices[:, 1, 0] - matrices[:, 0, 1], matrices[:, 0, 0] + matrices[:, 1, 1])


@given(st.integers(2, 3), st.integers(0, 999))
def test_a_pose_survives_its_logarithm(ndim, seed):
    logarithm = 0.5 * torch.randn(ndim, ndim, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    torch.testing.assert_close(to_logarithms(from_logarithm(logarithm)), logarithm)


def test_noise_has_unit_variance_up_to_the_border_and_its_width_in_mm():
    grid = Grid.centred((40, 20), (1.0, 2.0))
    noise = create_smooth_noise(partial(BatchGenerator(0).draw_white_noise, 4000, device=CPU), grid, 0.1)[0]
    assert (noise.var(0) - 1).abs().max() < 0.1
    eight_mm_apart = (noise[:, 8:] * noise[:, :-8]).mean(), (noise[..., 4:] * noise[..., :-4]).mean()
    assert list(map(float, eight_mm_apart)) == pytest.approx([math.exp(-1)] * 2, abs=0.03)


def test_samples_turn_as_the_pool_does(space, populations, case):
    images = images_of(populations[2][:12])
    turned = [MetaTensor(mt.Rotate(0.6)(image).as_tensor(), image.affine) for image in images[8:]]
    assert turns(space, case).abs().max() < 0.3
    assert 0.15 < (turns(quick_fit(images[:8] + turned), case).abs() > 0.35).float().mean() < 0.55


@pytest.mark.parametrize(("ndim", "least", "most"), [(2, 0.5, 1.5), (3, 0.08, 0.3)])
def test_a_pool_that_aligns_poorly_gets_random_turns_but_volumes_only_mild_ones(spaces, populations, ndim, least, most):
    doubtful = copy.copy(spaces("lddmm", ndim))
    doubtful.report = replace(doubtful.report, misaligned_share=0.3)
    assert least < turns(doubtful, populations[ndim][-1]).std() < most


def test_the_strength_comes_from_the_pool(space, populations, case):
    image, noise = case["image"], torch.randn(6, *case["image"].shape, generator=torch.Generator().manual_seed(0))
    alike = quick_fit([image + 0.01 * part for part in noise], steps=30)
    small, usual = (mean_move(RandStatDeformd(KEYS, fitted, 1, pose=False), case) for fitted in (alike, space))
    assert small < 0.25 * usual
    assert mean_move(RandStatDeformd(KEYS, space, 1, pose=False, strength=0.5), case) == pytest.approx(
        usual / 2, rel=0.1
    )


def test_no_sample_folds(spaces, populations, model, ndim):
    transform = RandStatDeformd(KEYS, spaces(model, ndim), 1, strength=4).set_random_state(0)
    samples = (transform(populations[ndim][-1]) for _ in range(8))
    assert all(deformation_of(sample).jacobian_determinant().min() > 0 for sample in samples)


def test_a_single_slice_stays_in_its_plane(populations):
    cases = [
        {key: MetaTensor(value.as_tensor()[..., None], value.affine) for key, value in c.items()}
        for c in populations[2][:5]
    ]
    moves = deformation_of(RandStatDeformd(KEYS, quick_fit(images_of(cases), steps=30), 1)(cases[0])).displacement
    assert moves[2].abs().max() < 1e-3 < moves[:2].abs().mean()


def test_thick_slices_are_not_tilted(spaces, populations):
    case, transform = populations[3][-1], RandStatDeformd(KEYS, spaces("lddmm", 3), 1).set_random_state(0)
    stack = mt.Spacingd(KEYS, (4, 4, 16), mode=["bilinear", "nearest"])(case)
    tilts = [max(deformation_of(transform(data)).matrix[2, :2].abs().max() for _ in range(5)) for data in (case, stack)]
    assert tilts[1] < 0.1 * tilts[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_appearance_moves_regional_brightness_towards_the_pools(space, case, dtype):
    ramp = torch.linspace(-0.15, 0.15, 56)
    shaded = case | {"image": (1000 * (case["image"] + ramp)).to(dtype)}
    transform = RandStatDeformd(KEYS, space, 1, strength=1e-6, appearance=1).set_random_state(0)
    for sample in (transform(shaded) for _ in range(3)):
        change = (sample["image"] - shaded["image"]).as_tensor() / (1000 * details_of(sample)["appearance"])
        assert torch.cosine_similarity(blur(change, [4, 4]).mean((0, 1)), -ramp, 0) > 0.9
        assert sample["image"].dtype == dtype and torch.equal(sample["label"], case["label"])
