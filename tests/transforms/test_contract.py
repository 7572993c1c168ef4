"""What every public transform owes a MONAI pipeline."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import (
    CacheDataset,
    DataLoader,
    MetaTensor,
    PersistentDataset,
    TestTimeAugmentation,
    decollate_batch,
    list_data_collate,
    set_track_meta,
)

import monai_deformaug
from tests.support import ADVERSARIAL, KEYS, NAMES, deformation_of, details_of, interior, with_values, write_nifti

TestTimeAugmentation.__test__ = False


def test_every_public_transform_is_covered_and_has_its_aliases():
    classes = {name: getattr(monai_deformaug, name) for name in monai_deformaug.__all__}
    public = {name for name, item in classes.items() if isinstance(item, type) and issubclass(item, mt.Transform)}
    assert public - {"RandDeform", "RandDeformd"} == {name + form for name in NAMES for form in ("", "d", "D", "Dict")}
    assert all(classes[name + "d"] is classes[name + "D"] is classes[name + "Dict"] for name in NAMES)


def test_keeps_shape_metadata_and_other_keys_and_leaves_the_input_alone(make, populations, ndim, device):
    case = {key: value.clone().to(device) for key, value in populations[ndim][-1].items()} | {"age": 40}
    case["image"].meta["note"] = "kept"
    case["image"].requires_grad_()
    before = {key: case[key].detach().clone() for key in KEYS}
    sample = make(ndim=ndim)(case)
    assert sample["age"] == 40 and sample["image"].meta["note"] == "kept"
    for key in KEYS:
        assert (sample[key].shape, sample[key].dtype, sample[key].device) == (
            case[key].shape,
            case[key].dtype,
            case[key].device,
        )
        assert torch.equal(sample[key].affine, case[key].affine) and not sample[key].requires_grad
        assert not torch.equal(sample[key], case[key])
        assert torch.equal(case[key], before[key]) and case[key].applied_operations == []
    assert torch.equal(sample["label"], deformation_of(sample).warp(case["label"], "nearest", "zeros"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.int32, torch.int64, torch.float32])
def test_labels_keep_their_dtype_and_values(make, case, dtype):
    value = {torch.bool: 1, torch.uint8: 255, torch.uint16: 65535, torch.float32: 7}.get(dtype, 2**24 + 1)
    label = make()(with_values(case, label=((case["label"] > 0) * value).to(dtype)))["label"]
    assert label.dtype == dtype
    assert label.long().unique().tolist() == [0, value]


@pytest.mark.parametrize("dtype", [torch.int16, torch.float16, torch.bfloat16, torch.float64])
def test_images_keep_their_dtype_under_autocast(make, case, dtype):
    case = with_values(case, image=(1000 * case["image"]).to(dtype))
    with torch.autocast("cpu", torch.bfloat16):
        sample = make(mode=["bilinear", "nearest"])(case)
    exact = deformation_of(sample).warp(case["image"].double(), padding_mode="background")
    assert sample["image"].dtype == dtype
    assert (sample["image"] - exact).abs().max() <= (4.01 if dtype == torch.bfloat16 else 0.51)
    assert torch.equal(deformation_of(sample).field, deformation_of(make()(case)).field)


def test_no_strength_and_no_chance_return_the_input(make, case):
    for transform in (make(prob=0), make(still=True)):
        sample = transform(case)
        assert all(torch.equal(sample[key], case[key]) for key in KEYS)
        assert torch.equal(transform.inverse(sample)["image"], case["image"])


def test_the_same_anatomy_deforms_the_same_way_in_mm(make, name, case, needs_model):
    reoriented = mt.Compose([mt.Orientationd(KEYS, "PL", labels=None), mt.Spacingd(KEYS, (2.0, 3.0), mode=[3, 0])])
    oblique = {key: value.clone() for key, value in case.items()}
    for value in oblique.values():
        value.affine = torch.tensor(mt.create_rotate(3, (0, 0, 0.3))).double() @ value.affine

    def moves_mm(data):
        # A network sees voxels, so only what is drawn without it can be compared.
        transform = make(**{"rule": "search", "num_candidates": 1} if name in ADVERSARIAL else {})
        voxels = deformation_of(transform(data)).displacement
        return MetaTensor(
            torch.einsum("ij,j...->i...", data["image"].affine[:2, :2].float(), voxels), data["image"].affine
        )

    expected = moves_mm(case)
    resampled = mt.ResampleToMatch()(moves_mm(reoriented(case)), expected)
    assert interior(resampled - expected, 2, 8).norm() < 0.3 * interior(expected, 2, 8).norm()
    assert (moves_mm(oblique).norm(dim=0) - expected.norm(dim=0)).norm() < 0.05 * expected.norm()


def test_raw_ct_gets_no_invented_background(make, case):
    image = make(mode=["bilinear", "nearest"])(with_values(case, image=2000 * case["image"] - 3000))["image"]
    assert details_of({"image": image})["outcome"] == "deformed"
    assert image.max() <= 2000 * case["image"].max() - 3000 + 0.01


def test_a_nan_voxel_stays_local(make, case):
    case["image"][0, 24, 30] = torch.nan
    sample = make()(case)
    assert 1 <= sample["image"].isnan().sum() <= 16
    assert deformation_of(sample).field.isfinite().all() and not details_of(sample)["fallback"]


def test_an_empty_label_gives_a_valid_sample(make, case):
    sample = make()(with_values(case, label=0 * case["label"]))
    assert sample["image"].isfinite().all() and not sample["label"].any()


@pytest.mark.parametrize("kind", ["constant", "noise", "patch"])
def test_an_outlier_is_counted_warned_of_once_and_at_most_mildly_warped(make, name, case, kind, needs_model):
    if kind == "patch":
        case = mt.SpatialCropd(KEYS, roi_start=(14, 20), roi_end=(28, 34))(case)
    else:
        noise = torch.rand(case["image"].shape, generator=torch.Generator().manual_seed(0))
        case = with_values(case, image=5 + noise * (kind == "noise"))
    transform = make()
    with pytest.warns(UserWarning, match="does not resemble the pool") as caught:
        samples = [transform(case) for _ in range(2)]
    for sample in samples:
        if name == "RandStatDeform":
            assert 0.005 < deformation_of(sample).displacement.abs().mean() / case["image"].shape[1] < 0.05
        else:
            assert torch.equal(sample["image"], case["image"])
    assert len(caught) == 1 and transform.counts["outlier"] == 2


def test_after_a_random_crop_is_an_error_but_after_a_foreground_crop_is_not(make, case, needs_model):
    with pytest.raises(ValueError, match="before the random crop"):
        make(prob=0)(mt.RandCropByPosNegLabeld(KEYS, "label", (16, 16))(case)[0])
    cropped = mt.CropForegroundd(KEYS, "image", lambda x: x > 0.3)(case)
    assert details_of(make()(cropped))["outcome"] == "deformed"


def test_mismatched_inputs_are_named(make, case, populations):
    with pytest.raises(ValueError, match=r"'label' has shape \(40, 56\) but 'image' has \(48, 56\)"):
        make()(case | {"label": case["label"][:, :40]})
    with pytest.raises(ValueError, match="affines of 'label' and 'image'"):
        make()(mt.Flipd("label", 0)(case))
    with pytest.raises(ValueError, match=r"'image'.*3D.*2D|network fails on an input of shape"):
        make()(populations[3][0])
    with pytest.raises(TypeError, match="'image' is a str"):
        make()(case | {"image": "scan.nii.gz"})


def test_an_image_past_the_size_limit_is_refused_before_it_is_read(make):
    huge = torch.zeros(()).expand(1, 2**20, 2**20)  # reading it would need terabytes
    with pytest.raises(ValueError, match=r"'image' has shape.*the limit is 2\*\*31 voxels"):
        make()(dict.fromkeys(KEYS, huge))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "biliner"}, "Unknown mode 'biliner'"),
        ({"mode": 2}, "Unknown mode 2"),
        ({"padding_mode": "edge"}, "Unknown padding_mode"),
        ({"mode": [1, 0, 0]}, "mode has 3 value"),
        ({"keys": set(KEYS), "mode": [1, 0]}, "keys is a set"),
        ({"keys": ["t1", "t2", "seg"]}, "Pass image_keys"),
        ({"image_keys": "t1"}, "image_keys is"),
        ({"label_key": "seg"}, "label_key is"),
    ],
)
def test_bad_arguments_fail_in_the_constructor(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_other_key_names_and_missing_keys(make, case):
    expected = make()(case)
    renamed = make(["img", "seg"])({"img": case["image"], "seg": case["label"]})
    assert torch.equal(renamed["img"], expected["image"]) and torch.equal(renamed["seg"], expected["label"])
    assert torch.equal(make(["label", "mask", "image"], allow_missing_keys=True)(case)["image"], expected["image"])
    with pytest.raises(KeyError, match="mask"):
        make([*KEYS, "mask"])(case)


def test_the_array_twin_agrees(make, case):
    twin, expected = make(form=""), make()(case)
    image, label = twin(case["image"], case["label"])
    assert torch.equal(image, expected["image"]) and torch.equal(label, expected["label"])
    assert torch.equal(twin(case["image"], case["label"], randomize=False)[0], image)
    assert (twin.inverse(image) - case["image"]).abs().mean() < (image - case["image"]).abs().mean()


def test_randomness_is_private_and_repeatable(make, case):
    transform = make()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    first, *others = (transform(case)["image"] for _ in range(4))
    transform.randomize(None)
    # Two draws from a pool of twelve can have the same targets by chance.
    assert sum(not torch.equal(first, other) for other in others) >= 2
    assert torch.equal(transform.set_random_state(0)(case)["image"], first)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all() and random.getstate() == states[2]


def test_caching_stops_before_us(make, case):
    dataset = CacheDataset([case], mt.Compose([mt.ScaleIntensityd("image"), make()]), progress=False, copy_cache=False)
    assert not torch.equal(dataset[0]["image"], dataset[0]["image"])
    assert len(dataset[0]["image"].applied_operations) == 1


def test_a_persistent_cache_hit_equals_a_miss(make, case, tmp_path):
    files = {key: str(write_nifti(case[key], tmp_path / f"{key}.nii")) for key in KEYS}
    pipeline = mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), make()])
    dataset, samples = PersistentDataset([files], pipeline, tmp_path / "cache"), []
    for _ in range(2):
        pipeline.set_random_state(0)
        samples.append(dataset[0]["image"].as_tensor())
    torch.testing.assert_close(*samples, atol=1e-3, rtol=0)


def test_plain_tensors_and_arrays_use_the_pools_spacing(make, case):
    expected = make()(case)["image"].as_tensor()
    torch.testing.assert_close(
        make()({key: case[key].numpy() for key in KEYS})["image"].as_tensor(), expected, atol=1e-3, rtol=0
    )
    set_track_meta(False)
    try:
        image = make()({key: case[key].as_tensor() for key in KEYS})["image"]
    finally:
        set_track_meta(True)
    assert type(image) is torch.Tensor
    torch.testing.assert_close(image, expected, atol=1e-3, rtol=0)


def test_applied_and_skipped_samples_collate_and_invert(make, case):
    transform = make(prob=0.5)
    samples = decollate_batch(list_data_collate([transform(case) for _ in range(8)]))
    assert {details_of(sample)["outcome"] for sample in samples} == {"deformed", "skipped"}
    for sample in samples:
        restored = transform.inverse(sample)
        assert (restored["label"] == case["label"]).float().mean() > 0.98
        assert restored["image"].applied_operations == [] and len(sample["image"].applied_operations) == 1


def test_invertd_returns_a_prediction_within_a_tenth_of_a_voxel(make, populations, ndim):
    case, pipeline = (
        populations[ndim][-1],
        mt.Compose([make(ndim=ndim, mode=["bilinear", "nearest"])]).set_random_state(0),
    )
    sample = decollate_batch(next(iter(DataLoader([pipeline(case)]))))[0]
    deformation = deformation_of(sample)
    positions = deformation.input_grid.indices(deformation.field)
    sample["prediction"] = MetaTensor(deformation.warp(positions))
    restored = mt.Invertd("prediction", pipeline, "image", nearest_interp=False)(sample)["prediction"]
    assert interior(restored - positions, ndim, 4).norm(dim=0).mean() < 0.1
    assert interior(sample["prediction"] - positions, ndim, 4).norm(dim=0).mean() > 0.2


def test_test_time_augmentation(make, name, case):
    if name in ADVERSARIAL:
        with pytest.raises(ValueError, match="needs a label"):
            make("image")
        return
    pipeline = mt.Compose([make("image")])
    _, mean, spread, _ = TestTimeAugmentation(pipeline, 2, 0, lambda x: x, orig_key="image", progress=False)(
        {"image": case["image"]}, 4
    )
    assert spread.max() > 0 and (mean - case["image"]).abs().mean() < 0.04


def test_pending_lazy_operations_are_applied_first(make, case):
    lazy = mt.Flipd(KEYS, 0, lazy=True)(copy.deepcopy(case))
    torch.testing.assert_close(make()(lazy)["image"].as_tensor(), make()(mt.Flipd(KEYS, 0)(case))["image"].as_tensor())
    assert len(lazy["image"].pending_operations) == 1


def test_copies_draw_the_same_and_share_the_model(make, case):
    transform = make()
    deep, pickled = copy.deepcopy(transform), pickle.loads(pickle.dumps(transform))
    shared = [t.sampler.model or t.sampler.adversary.network for t in (deep, transform)]
    assert shared[0] is shared[1]
    expected = transform(case)["image"]
    assert torch.equal(deep(case)["image"], expected) and torch.equal(pickled(case)["image"], expected)
    used = pickle.loads(pickle.dumps(transform))
    assert torch.equal(used(case)["image"], transform(case)["image"])
    assert [t.counts["deformed"] for t in (deep, used, transform)] == [1, 2, 2]


def test_threads_can_share_one_instance(make, case):
    transform = make(prob=0.6)
    with ThreadPoolExecutor(4) as executor:
        samples = list(executor.map(transform, [case] * 16))
    for sample in samples:
        deformation = deformation_of(sample)
        assert torch.equal(
            sample["label"], deformation.warp(case["label"], 0, "zeros") if deformation else case["label"]
        )
