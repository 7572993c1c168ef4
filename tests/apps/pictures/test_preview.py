import numpy as np
import PIL.Image
import pytest
from monai.transforms import LoadImage, Orientationd

from monai_deformaug import RandStatDeformd, preview
from tests.support import KEYS


def titles(figure):
    return [axes.get_title() for axes in figure.axes if axes.get_visible() and axes.get_title()]


@pytest.mark.parametrize(("plane", "axes"), [("axial", (0, 1)), ("coronal", (0, 2)), ("sagittal", (1, 2))])
def test_the_picture_is_upright_and_in_proportion_however_the_scan_is_stored(spaces, populations, plane, axes):
    case = populations[3][-1]
    stored = Orientationd(KEYS, "IPL")(case)
    first, second = (preview(spaces("lddmm", 3), c["image"], c["label"], plane=plane).axes[0] for c in (case, stored))
    shown = second.images[0].get_array()
    normal = 3 - sum(axes)
    assert any(np.array_equal(shown, cut.T) for cut in case["image"][0].movedim(normal, 0).numpy())
    across, up = case["image"].pixdim[list(axes)]
    assert first.get_aspect() == second.get_aspect() == pytest.approx(float(up / across))
    assert not second.yaxis_inverted() and second.collections


def test_a_png_is_shown_as_a_viewer_shows_it(space, case, tmp_path):
    rows = (200 * case["image"][0].T).byte().numpy()
    PIL.Image.fromarray(rows).save(tmp_path / "scan.png")
    image = LoadImage(ensure_channel_first=True)(tmp_path / "scan.png")
    image.affine = case["image"].affine
    axes = preview(space, image).axes[0]
    assert not axes.yaxis_inverted() and np.array_equal(axes.images[0].get_array(), rows[::-1])


def test_a_space_shows_its_modes_and_a_template_itself(space, template, case):
    assert sum(title.startswith("mode") for title in titles(preview(space, case["image"]))) == 4
    figure = preview(template, case["image"], case["label"])
    assert "template" in titles(figure) and figure._repr_png_().startswith(b"\x89PNG")


def test_the_samples_are_those_of_the_given_transform_with_its_appearance(space, case):
    transform = RandStatDeformd(["img", "seg"], space, 0.1, appearance=1)
    shown = preview(space, case["image"], case["label"], method=transform, seed=3).axes[1].images[0].get_array()
    expected = RandStatDeformd(KEYS, space, 1, appearance=1).set_random_state(3)(case)["image"]
    np.testing.assert_array_equal(shown, expected[0].numpy().T)
    assert transform.prob == 0.1 and not transform.counts
