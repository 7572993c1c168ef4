"""Structures stay in view, and padding invents nothing."""

import pytest
from monai import transforms as mt

from monai_deformaug import RandStatDeformd
from monai_deformaug.spatial.resampling import is_outside
from tests.support import KEYS, deformation_of, with_values


def least_kept(deformation, label):
    """By the true inverse of every labelled voxel."""
    inverse, voxels = deformation.inverse(), [(label[0] == value).nonzero().T for value in (1, 2, 3)]
    return min(1 - is_outside(inverse.map_points(part), label.shape[1:]).float().mean() for part in voxels)


def test_structures_near_the_border_stay_in_view(space, case):
    start = (case["label"][0].nonzero().amin(0) - 1).tolist()
    crop = mt.SpatialCropd(KEYS, roi_start=start, roi_end=(48, 56))(case)

    def worst(keys):
        transform = RandStatDeformd(keys, space, 1, strength=3).set_random_state(0)
        return min(least_kept(transform.draw(crop).deformation, crop["label"].as_tensor()) for _ in range(25))

    assert worst("image") < 0.8 < worst(KEYS)


def test_padding_is_plain_background_and_has_no_label(make, name, case):
    if name == "RandAdvAffine":
        pytest.skip("its steps are too small to show any padding")
    image, label = 2000 * case["image"] - 1000, case["label"].clone()
    label[:, :, :5] = 1
    transform, seen = make(), 0
    for sample in (transform(with_values(case, image=image, label=label)) for _ in range(4)):
        deformation = deformation_of(sample)
        outside = is_outside(deformation.displacement + deformation.output_grid.indices(image), (48, 56))
        assert not sample["label"][0, outside].any() and len(sample["image"][0, outside].unique()) <= 1
        assert (sample["image"][0, outside] < -900).all()
        seen += outside.sum()
    assert seen > 0
