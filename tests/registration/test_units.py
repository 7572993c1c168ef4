"""Units, resizing and the thickness of a single slice do not change a sample."""

import re

import PIL.Image
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor, PersistentDataset

from monai_deformaug import RandStatDeformd
from tests.support import KEYS, images_of, mean_move, quick_fit, write_nifti


def scaled(case, factors, flat=False):
    affine = case["image"].affine @ torch.tensor([*factors, 1.0]).double().diag()
    return {key: MetaTensor(x.as_tensor()[..., None] if flat else x.as_tensor(), affine) for key, x in case.items()}


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_metres_and_microns_give_the_same_sample(space, case, unit):
    clean, other = (RandStatDeformd(KEYS, space, 1).set_random_state(0)(c) for c in (case, scaled(case, [unit] * 3)))
    torch.testing.assert_close(other["image"].as_tensor(), clean["image"].as_tensor(), atol=0.01, rtol=0)
    assert torch.equal(other["image"].affine, scaled(case, [unit] * 3)["image"].affine)


def test_a_pool_may_mix_units(populations):
    cases = populations[2][:6]
    clean = quick_fit(images_of(cases))
    mixed = quick_fit(images_of([*cases[:4], scaled(cases[4], [1e3] * 3), scaled(cases[5], [1e-3] * 3)]))
    torch.testing.assert_close(mixed.atlas.mean, clean.atlas.mean, atol=0.01, rtol=0)


@pytest.mark.parametrize("thickness", [0.1, 10])
def test_a_slice_with_a_third_axis_deforms_as_much_as_one_without(populations, thickness):
    plain = populations[2][:6]
    flat = [scaled(case, [1, 1, thickness], flat=True) for case in plain]
    moves = []
    for cases in (plain, flat):
        transform = RandStatDeformd(KEYS, quick_fit(images_of(cases), steps=30), 1).set_random_state(0)
        moves.append(sum(transform.draw(cases[0]).deformation.displacement.norm(dim=0).mean() for _ in range(30)))
    assert moves[1] == pytest.approx(moves[0], rel=0.25)


def test_the_size_that_a_picture_was_saved_at_does_not_matter(populations, tmp_path):
    def paths(sizes):
        for number, (case, size) in enumerate(zip(populations[2], sizes)):
            pixels = (200 * mt.Resize(size, mode="bilinear")(case["image"])[0]).byte().numpy()
            PIL.Image.fromarray(pixels).save(tmp_path / f"{number}_{size}.png")
            yield {"image": tmp_path / f"{number}_{size}.png"}

    preprocess = mt.Compose([mt.LoadImaged("image", ensure_channel_first=True), mt.Resized("image", (48, 48))])
    sizes = [(side, side) for side in (64, 256, 96, 180, 64, 128)]
    transform = RandStatDeformd("image", quick_fit(list(paths(sizes)), transform=preprocess, steps=30), 1)
    small, large = (mean_move(transform, preprocess(next(paths([size])))) for size in [(64, 64), (256, 256)])
    assert small == pytest.approx(large, rel=0.15) and transform.counts["outlier"] == 0


def test_the_error_for_a_persistent_dataset_names_settings_that_work(populations, tmp_path):
    cases = [scaled(case, [1 + index / 10, 1, 1]) for index, case in enumerate(populations[2][:3])]
    files = [{"image": write_nifti(case["image"], tmp_path / f"{index}.nii")} for index, case in enumerate(cases)]
    transform = RandStatDeformd("image", quick_fit(files), 1)

    def read_twice(name, **options):
        pipeline = [mt.LoadImaged("image", ensure_channel_first=True), transform]
        dataset = PersistentDataset(files, pipeline, tmp_path / name, **options)
        return [dataset[1]["image"] for _ in range(2)]

    with pytest.raises(RuntimeError) as error:
        read_twice("default")
    assert re.search("PersistentDataset.*track_meta=True and weights_only=False", str(error.value.__cause__))
    uncached, cached = read_twice("tracked", track_meta=True, weights_only=False)
    assert torch.equal(cached.affine, uncached.affine) and transform.counts["deformed"] == 3
