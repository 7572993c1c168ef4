"""crop= gives what cropping the deformed image gives, and reads only what the patches need."""

import pytest
import torch
from monai import transforms as mt
from monai.data import DataLoader, Dataset, MetaTensor
from scipy.stats import ks_2samp
from torch.utils._python_dispatch import TorchDispatchMode

from monai_deformaug import RandStatDeformd
from tests.support import KEYS, deformation_of, details_of, interior

CROPPERS = {
    "one": lambda size: mt.RandSpatialCropd(KEYS, size),
    "random size": lambda size: mt.RandScaleCropd(KEYS, 0.3, random_size=True),
    "samples": lambda size: mt.RandSpatialCropSamplesd(KEYS, size, 3),
    "pos and neg": lambda size: mt.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=3, image_key="image"),
    "classes": lambda size: mt.RandCropByLabelClassesd(KEYS, "label", size, num_classes=4, num_samples=3),
    "weighted": lambda size: mt.RandWeightedCropd(KEYS, "label", (size, size), 3),
}


def listed(sample):
    return sample if isinstance(sample, list) else [sample]


def box_of(patch):
    return tuple(slice(*ends) for ends in details_of(patch)["box"])


def assert_is_part_of(patch, whole, atol=2e-4):
    expected = mt.SpatialCropd(KEYS, roi_slices=box_of(patch))(whole)
    torch.testing.assert_close(patch["image"].as_tensor(), expected["image"].as_tensor(), atol=atol, rtol=0)
    assert (patch["label"] != expected["label"]).sum() <= 1  # a tie may round either way
    torch.testing.assert_close(patch["label"].affine, expected["label"].affine)


def test_every_transform_cuts_its_patches_from_the_sample_that_it_would_give(make, populations, ndim):
    case = populations[ndim][-1]
    for patch in make(ndim=ndim, crop=CROPPERS["samples"](12))(case):
        assert_is_part_of(patch, make(ndim=ndim)(case))


@pytest.mark.parametrize("prob", [0, 1])
@pytest.mark.parametrize("cropper", CROPPERS)
def test_every_cropper_gives_its_own_kind_of_result(space, case, cropper, prob):
    whole = RandStatDeformd(KEYS, space, prob).set_random_state(0)(case | {"age": 3})
    sample = RandStatDeformd(KEYS, space, prob, crop=CROPPERS[cropper](16)).set_random_state(0)(case | {"age": 3})
    expected = CROPPERS[cropper](16)(whole)
    assert type(sample) is type(expected) and len(listed(sample)) == len(listed(expected))
    for patch, other in zip(listed(sample), listed(expected)):
        assert_is_part_of(patch, whole)
        assert patch.keys() == other.keys() and (cropper == "random size" or patch["image"].shape == (1, 16, 16))
        assert patch["image"].meta.get("patch_index") == other["image"].meta.get("patch_index")


@pytest.mark.parametrize("padding_mode", ["background", "border", "zeros", "reflection", 7])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_modes_paddings_and_appearance_are_those_of_the_whole(space, case, mode, padding_mode):
    options = {"mode": [mode] * 2, "padding_mode": padding_mode, "strength": 3, "appearance": 1}
    whole = RandStatDeformd(KEYS, space, 1, **options).set_random_state(1)(case)
    crop = mt.RandSpatialCropSamplesd(KEYS, (20, 44), 8)
    for patch in RandStatDeformd(KEYS, space, 1, crop=crop, **options).set_random_state(1)(case):
        assert_is_part_of(patch, whole, atol=5e-4)


@pytest.mark.parametrize("precomputed", [False, True])
def test_the_class_balance_is_the_croppers(space, case, precomputed):
    case = mt.ClassesToIndicesd("label", num_classes=4)(case) if precomputed else case
    crop = mt.RandCropByLabelClassesd(KEYS, "label", 1, [1, 0, 0, 3], 4, 60, indices_key="label_cls_indices")
    transform = RandStatDeformd(KEYS, space, 1, strength=2, crop=crop).set_random_state(0)
    patches = [patch for _ in range(4) for patch in transform(case)]
    assert sum(int(patch["label"]) == 3 for patch in patches) / 240 == pytest.approx(0.75, abs=0.1)
    assert "label_cls_indices" not in patches[0]


def test_a_patch_one_slice_deep_has_context_from_its_neighbours(spaces, populations):
    case, crop = populations[3][-1], mt.RandCropByPosNegLabeld(KEYS, "label", (16, 16, 1), neg=0, num_samples=4)
    whole = RandStatDeformd(KEYS, spaces("lddmm", 3), 1).set_random_state(0)(case)
    for patch in RandStatDeformd(KEYS, spaces("lddmm", 3), 1, crop=crop).set_random_state(0)(case):
        assert_is_part_of(patch, whole)
        assert patch["label"].shape == (1, 16, 16, 1) and patch["label"].any()


@pytest.mark.parametrize("prob", [0, 1])
def test_a_patch_goes_back_to_where_it_came_from(space, case, prob):
    pipeline = mt.Compose([RandStatDeformd(KEYS, space, prob, crop=CROPPERS["one"](30))]).set_random_state(0)
    positions = torch.stack(torch.meshgrid(torch.arange(48.0), torch.arange(56.0), indexing="ij"))
    patch = pipeline(case)
    carried = deformation_of(patch).warp(positions) if prob else positions[(..., *box_of(patch))]
    patch["pred"] = MetaTensor(torch.cat([carried, torch.ones_like(carried[:1])]))
    restored = mt.Invertd("pred", pipeline, "image", nearest_interp=False)(patch)["pred"]
    is_seen = interior(restored[2] > 0.999, 2, 3)
    assert 400 < is_seen.sum() < 1400 and interior(restored[:2] - positions, 2, 3)[:, is_seen].abs().mean() < 0.1
    torch.testing.assert_close(restored.affine, case["image"].affine)


class Reads(TorchDispatchMode):
    """The most values of the watched tensors that any one operation takes."""

    def __init__(self, watched):
        super().__init__()
        self.storages, self.most = {tensor.untyped_storage().data_ptr() for tensor in watched}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for tensor in (value for value in args if isinstance(value, torch.Tensor) and not function.is_view):
            if tensor.untyped_storage().data_ptr() in self.storages:
                self.most = max(self.most, tensor.numel())
        return function(*args, **kwargs or {})


def test_a_warm_call_reads_only_around_its_patches_until_the_image_is_edited(space, case):
    case = mt.Resized(KEYS, (300, 350), mode=["bilinear", "nearest"])(case)
    transform = RandStatDeformd(KEYS, space, 1, crop=CROPPERS["pos and neg"](32)).set_random_state(0)
    transform(case)
    with Reads(case.values()) as reads:
        transform(case)
        assert 0 < reads.most < 300 * 350 / 10
        case["image"][0, 0, 0] += 1
        transform(case)
        assert reads.most >= 300 * 350


def test_keys_that_only_one_of_the_two_has_are_treated_as_compose_would(space, case):
    case |= {"whole": case["image"].clone(), "still": case["image"].clone()}
    crop = mt.RandSpatialCropd([*KEYS, "still"], 16)
    patch = RandStatDeformd([*KEYS, "whole"], space, 1, crop=crop).set_random_state(0)(case)
    assert torch.equal(patch["still"], case["image"][(..., *box_of(patch))])
    assert patch["whole"].shape == case["image"].shape and not torch.equal(patch["whole"], case["image"])


@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader])
def test_workers_cut_different_patches(space, case, loader_class):
    dataset = Dataset([case] * 8, RandStatDeformd(KEYS, space, 0, crop=CROPPERS["one"](8)))
    assert len({float(batch["image"].sum()) for batch in loader_class(dataset, num_workers=2)}) > 6


def test_another_kind_of_crop_and_a_second_deformation_of_a_patch_are_refused(space, case):
    with pytest.raises(TypeError, match=r"crop is .*CenterSpatialCropd.*RandCropByPosNegLabeld"):
        RandStatDeformd(KEYS, space, crop=mt.CenterSpatialCropd(KEYS, 8))
    with pytest.raises(ValueError, match="needs the whole anatomy"):
        RandStatDeformd(KEYS, space)(RandStatDeformd(KEYS, space, crop=CROPPERS["one"](16))(case))


@pytest.mark.parametrize("precomputed", [False, True])
def test_an_empty_label_gives_background_patches_and_a_warning(space, case, precomputed):
    case = case | {"label": torch.zeros_like(case["label"])}
    case = mt.FgBgToIndicesd("label")(case) if precomputed else case
    keys = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 15 + precomputed, 1, 0, 3, **keys)
    with pytest.warns(UserWarning, match="no voxel of foreground"):
        patches = RandStatDeformd(KEYS, space, 1, crop=crop)(case)
    assert len({box_of(patch)[0].start for patch in patches}) > 1


@pytest.mark.parametrize(
    "create_crop",
    [
        lambda: mt.RandSpatialCropd(KEYS, (9, 70)),
        lambda: mt.RandSpatialCropd(KEYS, (5, -1), (12, -1), random_center=False, random_size=True),
        lambda: mt.RandScaleCropd(KEYS, 0.8, 0.9, random_size=True),
        lambda: mt.RandCropByPosNegLabeld(KEYS, "label", (15, 40), 1, 2, image_key="image", image_threshold=0.3),
        lambda: mt.RandCropByLabelClassesd(KEYS, "label", 9, [1, 2, 0, 1], 4),
        lambda: mt.RandWeightedCropd(KEYS, "image", (12, 21)),
    ],
)
def test_boxes_are_distributed_as_those_of_monais_cropper(space, case, create_crop):
    def sample_boxes(transform):
        patches = [listed(transform(case))[0]["label"] for _ in range(250)]
        return torch.tensor([[*patch.affine[:2, -1].tolist(), *patch.shape[1:]] for patch in patches]).T

    ours = RandStatDeformd(KEYS, space, 0, crop=create_crop()).set_random_state(0)
    for actual, expected in zip(sample_boxes(ours), sample_boxes(create_crop().set_random_state(0))):
        assert ks_2samp(actual, expected, method="asymp").pvalue > 0.001
