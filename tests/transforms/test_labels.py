"""A label stays valid under every mode and padding, and crop indices stay true to it."""

import pytest
import torch
from monai import transforms as mt

from monai_deformaug import Deformation, Draw, RandStatDeformd
from monai_deformaug.data.reading import Reader
from monai_deformaug.spatial.separable import blur
from monai_deformaug.transforms.labels import looks_like_classes
from tests.support import KEYS, deformation_of, real_data, smooth_field, with_values

MODES = pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
PADDINGS = pytest.mark.parametrize("padding_mode", ["background", "border", "zeros", "reflection"])


@pytest.fixture
def shifted(space):
    """Applies a bend, and a shift that brings much padding into view."""
    draw = Draw(Deformation(smooth_field((48, 56), 3) + torch.tensor([20.3, -9.6]).view(2, 1, 1)))
    return lambda case, **options: RandStatDeformd(KEYS, space, **options).apply(draw, case)


@pytest.mark.parametrize("mode", ["bilinear", 3])
def test_a_lone_mode_is_for_the_images(make, case, mode):
    sample = make(mode=mode)(case)
    assert torch.equal(sample["image"], deformation_of(sample).warp(case["image"], mode, "background"))
    assert torch.equal(sample["label"], deformation_of(sample).warp(case["label"], "nearest"))


@MODES
@PADDINGS
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_classes_gain_no_values_also_when_inverted(space, case, mode, padding_mode, dtype):
    transform = RandStatDeformd(KEYS, space, 1, mode=[mode] * 2, padding_mode=padding_mode).set_random_state(0)
    sample = transform(with_values(case, label=(10 * case["label"]).to(dtype)))
    for label in (sample["label"], transform.inverse(sample)["label"]):
        assert label.dtype == dtype and label.unique().tolist() == [0, 10, 20, 30]


@MODES
@PADDINGS
@pytest.mark.parametrize("kind", ["integer", "float", "soft"])
def test_every_voxel_of_a_one_hot_or_soft_label_keeps_one_whole_class(shifted, case, mode, padding_mode, kind):
    one_hot = mt.AsDiscrete(to_onehot=4)(case["label"]).as_tensor()
    label = {"integer": one_hot.byte(), "float": one_hot, "soft": blur(one_hot, [0.5, 0.5]).clamp(0, 1)}[kind]
    warped = shifted(with_values(case, label=label), mode=[mode] * 2, padding_mode=padding_mode)["label"]
    assert warped.min() >= 0 and (warped.sum(0) - 1).abs().max() < 1e-5


def test_a_map_that_is_no_label_is_interpolated_as_asked(shifted, case):
    sample = shifted(with_values(case, label=(900 * case["image"]).short()), mode=[3, 3])
    assert torch.equal(sample["label"], deformation_of(sample).warp((900 * case["image"]).short(), 3, "zeros"))


def test_smooth_labels_are_the_class_with_the_most_linear_weight(populations, ndim):
    label = populations[ndim][0]["label"].as_tensor()
    deformation = Deformation(smooth_field(label.shape[1:], 3))
    weights = deformation.warp(mt.AsDiscrete(to_onehot=4)(label).double())
    chosen = deformation.warp(label, "label")
    torch.testing.assert_close(weights.gather(0, chosen.long())[0], weights.amax(0), atol=1e-5, rtol=0)
    assert not torch.equal(chosen, deformation.warp(label, "nearest"))


@MODES
def test_each_key_can_have_a_constant_fill(shifted, case, mode):
    sample = shifted(case, mode=[mode] * 2, padding_mode=[-1000, 255])
    assert sample["image"][0, -10:].eq(-1000).all() and sample["label"][0, -10:].eq(255).all()
    assert sample["image"][0, :20, 16:].min() > -1 and sample["label"].unique().tolist() == [0, 1, 2, 3, 255]
    assert not shifted(case, padding_mode=-1000)["label"][0, -10:].any()
    with pytest.raises(ValueError, match=r"-1\.0, which torch\.uint8 cannot hold"):
        shifted(case, padding_mode=[0, -1])


@PADDINGS
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_crop_indices_follow_the_label_and_its_padding(shifted, case, mode, padding_mode):
    case["label"][:, -6:] = 1
    index = mt.Compose([mt.FgBgToIndicesd("label"), mt.ClassesToIndicesd("label", num_classes=4)])
    sample = shifted(index(case), mode=[1, mode], padding_mode=["border", padding_mode])
    expected = index({"label": sample["label"]})
    for key in ("label_fg_indices", "label_bg_indices"):
        assert sample[key].tolist() == expected[key].tolist()
    assert list(map(list, sample["label_cls_indices"])) == list(map(list, expected["label_cls_indices"]))


@PADDINGS
def test_background_indices_that_were_thresholded_stay_on_the_body(shifted, case, padding_mode):
    index = mt.FgBgToIndicesd("label", image_key="image", image_threshold=0.2)
    sample = shifted(index(case), mode="nearest", padding_mode=padding_mode)
    assert sample["label_bg_indices"].tolist() == index(sample)["label_bg_indices"].tolist()


def test_many_classes_are_told_from_images_of_whole_numbers(case):
    smooth = mt.Resize((400, 400), mode="bilinear")(255 * blur(case["image"].as_tensor(), [4, 4])).round()
    parcels = mt.Resize((200, 200), mode="nearest")(torch.randperm(144, generator=torch.Generator()).view(1, 12, 12))
    assert looks_like_classes(parcels) and looks_like_classes(case["label"].float())
    assert not any(map(looks_like_classes, (smooth, (255 * case["image"]).round(), case["image"])))


@pytest.mark.parametrize("data_set", ["brain_2mm", "hippocampus", "cardiac_3d", "fetal_head", "abdomen_t2"])
def test_real_labels_are_told_from_real_images(data_set):
    for folder in ("imagesTr", "labelsTr"):
        for path in sorted((real_data(data_set) / folder).iterdir())[:5]:
            assert looks_like_classes(Reader(None, "image")(path, "scan").values) == (folder == "labelsTr"), path
