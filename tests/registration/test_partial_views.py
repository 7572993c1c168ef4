"""Halves and slabs of CT-like phantoms find their place, with a pool that mixes them with whole scans."""

import pytest
import torch
from monai.data import MetaTensor

from monai_deformaug import RandStatDeformd
from monai_deformaug.data.phantoms import make_phantoms
from monai_deformaug.spatial.grid import voxel_indices
from tests.support import KEYS, images_of, quick_fit

SHAPE = (32, 32, 32)
PARTS = [(axis, *ends) for ends in [(0, 16), (16, 32), (10, 22)] for axis in (2, 0, 1)]


def part_of(case, axis, start, end):
    """In Hounsfield units, and with the origin of the whole scan, which is wrong for a part."""
    box = [slice(None)] * 4
    box[axis + 1] = slice(start, end)
    image, label = (MetaTensor(case[key].as_tensor()[tuple(box)], case[key].affine) for key in KEYS)
    return {"image": (2000 * image - 1000).round(), "label": label}


@pytest.fixture(scope="module")
def mixed():
    cases = make_phantoms(13, SHAPE)
    pool = [part_of(case, *where) for case, where in zip(cases, [(0, 0, 32)] * 3 + PARTS)]
    return quick_fit(images_of(pool), steps=20), cases[-1]


@pytest.mark.parametrize(("axis", "start", "end"), PARTS)
def test_a_part_registers_to_its_place_in_the_whole(mixed, axis, start, end):
    space, case = mixed
    part = part_of(case, axis, start, end)["image"]
    errors = space.register(case["image"], part).displacement
    errors[axis] -= start
    assert 8 * errors.norm(dim=0)[part[0] > -600].mean() < 5  # mm


@pytest.mark.parametrize(("axis", "start", "end"), PARTS[::2])
def test_a_field_of_view_is_never_taken_for_a_pose(mixed, axis, start, end):
    space, case = mixed
    part, transform = part_of(case, axis, start, end), RandStatDeformd(KEYS, space, 1).set_random_state(0)
    for deformation in (transform.draw(part).deformation for _ in range(10)):
        assert (deformation.matrix[:3, :3] - torch.eye(3)).abs().max() < 0.3
        assert deformation.displacement.norm(dim=0).mean() < 4
    assert transform.counts["deformed"] == 10


def test_the_atlas_covers_what_only_parts_show():
    cases = make_phantoms(12, (64, 64))
    parts = [case["image"][:, 22 * (number % 2) :][:, :42].as_tensor() for number, case in enumerate(cases)]
    atlas = quick_fit([MetaTensor(part, cases[0]["image"].affine) for part in parts]).atlas
    rows = voxel_indices(atlas.grid.shape, atlas.mean)[0][atlas.mean[-1] > 0]
    assert (rows.max() - rows.min()) * atlas.grid.spacing_mm[0] > 4 * 56
