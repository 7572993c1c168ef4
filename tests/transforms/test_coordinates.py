"""Points and boxes go where the image takes them."""

import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from monai_deformaug import RandStatDeformd
from tests.support import KEYS, deformation_of

ALL = [*KEYS, "points", "boxes"]


def test_a_landmark_lands_within_a_tenth_of_a_voxel_of_where_the_image_took_it(make, populations, ndim):
    """An image of the voxels' own positions shows, once warped, where each voxel of the sample came from."""
    case = populations[ndim][-1]
    shape = torch.tensor(case["image"].shape[1:])
    positions = torch.stack(torch.meshgrid([torch.arange(float(size)) for size in shape], indexing="ij"))
    transform = make([*KEYS, "positions", "points"], ndim, mode=[1, 0, 1, 0], allow_missing_keys=True)
    draw, voxels = transform.draw(case), (shape * (0.35 + 0.3 * torch.rand(6, ndim))).long()
    warped = transform.apply(draw, {"positions": positions + 0.25})["positions"].as_tensor() - 0.25
    landmarks = warped[(slice(None), *voxels.T)].T[None]
    landed = transform.apply(draw, {"points": landmarks})["points"]
    assert (landed - voxels).abs().max() < 0.1 < (landmarks - voxels).abs().max()


def test_a_box_holds_what_was_in_it_and_little_more(space, case):
    label = torch.zeros_like(case["label"])
    label[0, 12:30, 20:41] = 1
    transform = RandStatDeformd([*KEYS, "boxes"], space, 1, strength=2).set_random_state(0)
    for sample in (transform(case | {"label": label, "boxes": torch.tensor([[12, 20, 30, 41]])}) for _ in range(5)):
        voxels = sample["label"][0].nonzero()
        margins = torch.cat([voxels.amin(0) - sample["boxes"][0, :2], sample["boxes"][0, 2:] - voxels.amax(0) - 1])
        assert margins.min() > -0.6 and margins.max() < 2  # a sharp corner can pass between voxel centres


@pytest.mark.parametrize("prob", [0, 1])
def test_they_follow_a_patch_and_come_back(space, case, prob):
    given = {"points": torch.tensor([[[20.0, 30.0], [torch.nan, torch.nan]]]), "boxes": torch.zeros(0, 4)}
    transform = RandStatDeformd(ALL, space, prob, crop=mt.RandSpatialCropd(KEYS, 30)).set_random_state(0)
    patch = transform(case | given)
    point = patch["points"][0, :1].as_tensor().T
    start = torch.tensor([start for start, _ in patch["image"].applied_operations[-1]["extra_info"]["box"]])
    source = deformation_of(patch).map_points(point.clamp(0, 29)) if prob else point + start[:, None]
    assert source.flatten().tolist() == pytest.approx([20, 30], abs=0.1) and patch["boxes"].shape == (0, 4)
    torch.testing.assert_close(
        transform.inverse(patch)["points"].as_tensor(), given["points"], atol=0.01, rtol=0, equal_nan=True
    )


def test_points_in_other_voxels_are_refused(space, case):
    points = MetaTensor(torch.ones(1, 2, 2), affine=torch.tensor([2.0, 2, 2, 1]).diag())
    with pytest.raises(ValueError, match=r"'points' has another affine.*ApplyTransformToPointsd"):
        RandStatDeformd(["image", "points"], space)(case | {"points": points})
