import math

import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from tests.support import KEYS, quick_fit, with_values


def test_each_case_gets_its_pose_coverage_and_status(space, case):
    turned = {"image": MetaTensor(mt.Rotate(math.radians(25))(case["image"]).as_tensor(), case["image"].affine)}
    half = mt.SpatialCropd(KEYS, roi_start=(0, 0), roi_end=(26, 56))(case)
    found = space.check([case, turned, half, with_values(case, image=torch.rand(1, 48, 56))])
    whole, turned, half, noise = found.cases
    assert [row.status for row in found.cases] == ["good"] * 3 + ["outlier"]
    assert turned.turn_degrees == pytest.approx(25, abs=whole.turn_degrees + 2) and whole.turn_degrees < 8
    assert half.coverage == pytest.approx(26 / 48 * whole.coverage, abs=0.1)
    assert whole.after_registration > whole.after_pose > 2 * noise.after_registration
    assert whole.least_kept > 0.9 and turned.least_kept is None and whole.move > 0
    assert "25% of the images could not be aligned" in found.verdict and str(found).endswith(found.verdict)
    assert found.picture.axes[0].texts[0].get_text().startswith("case 4: outlier")


def test_fit_warns_of_a_pool_with_nothing_in_common(space):
    assert space.report.verdict.startswith("Good")
    with pytest.warns(UserWarning, match="Poor: these images have little in common"):
        quick_fit(list(torch.rand(8, 1, 48, 56)))


def test_a_name_is_never_read_as_mathematics(space, case):
    case["image"].meta["filename_or_obj"] = r"$\broken$.nii"
    assert space.check([case]).picture.png().startswith(b"\x89PNG")
