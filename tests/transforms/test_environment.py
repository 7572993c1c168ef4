"""Transforms under process-wide settings, shared caches and each way of starting loader workers."""

import multiprocessing.context
from multiprocessing.reduction import ForkingPickler
from unittest.mock import Mock

import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset, decollate_batch
from monai.networks.nets import UNet

import monai_deformaug as md
from tests.registration.test_precision import use_medium_precision
from tests.support import ADVERSARIAL, KEYS, LOSS, deformation_of, transform_named, with_values


def test_geometry_does_not_depend_on_the_matmul_precision(make, name, populations, ndim):
    case, options = populations[ndim][-1], {"ndim": ndim, "mode": ["bicubic", "nearest"]}
    if name in ADVERSARIAL:  # A constant network leaves only the geometry to differ.
        options["loss"] = lambda output, label: 0 * output.sum()
    expected = make(**options)(case)
    with use_medium_precision():
        sample = make(**options)(case)
    assert (deformation_of(sample).displacement - deformation_of(expected).displacement).abs().max() < 1e-3
    assert (sample["image"] - expected["image"]).abs().max() < 1e-3
    assert (sample["label"] != expected["label"]).sum() <= 2


def test_a_model_that_was_loaded_under_autocast_gives_the_same_samples(name, space, template, case, tmp_path):
    model = template if name == "PADDIT" else space
    model.save(tmp_path / "model.pt")
    case = mt.Resized(KEYS, (47, 53), mode=["bilinear", "nearest"])(case)  # No constant is cached for this shape.
    options = {"temperature": 2} if name == "PADDIT" else {}
    with torch.autocast("cpu"):
        transform = transform_named(name, type(model).load(tmp_path / "model.pt"), **options)
        first = transform(case)
    reference = transform_named(name, model, **options)
    for sample in (first, transform(case)):
        assert torch.equal(sample["image"], reference(case)["image"])


def test_a_skipped_sample_does_not_alias_the_cache(make, case):
    def zero_in_place(sample):
        for key in KEYS:
            sample[key].zero_()
        return sample

    dataset = CacheDataset([case], mt.Compose([make(prob=0), zero_in_place]), progress=False, copy_cache=False)
    assert not dataset[0]["image"].any() and case["image"].any() and case["label"].any()


@pytest.mark.parametrize("is_ours_first", [False, True])
def test_a_random_intensity_transform_before_ours_gets_one_warning(space, case, is_ours_first, tmp_path, recwarn):
    space.save(tmp_path / "space.pt")
    transforms = [mt.RandGaussianNoised("image", 1, std=0.01), md.RandStatDeformd(KEYS, tmp_path / "space.pt", 1)]
    pipeline = mt.Compose(transforms[::-1] if is_ours_first else transforms)
    for _ in range(8):
        pipeline(case)
    assert sum("Move random intensity transforms after" in str(item.message) for item in recwarn) == (not is_ours_first)


def test_different_images_with_empty_labels_get_no_such_warning(space, populations, recwarn):
    transform = md.RandStatDeformd(KEYS, space, 1)
    for case in populations[2][:6]:
        transform(with_values(case, label=0 * case["label"]))
    assert not [item for item in recwarn if "intensity" in str(item.message)]


def test_a_transform_passes_few_file_descriptors_to_a_worker(make, name, case):
    options = {"temperature": 2} if name == "PADDIT" else {}
    if name in ADVERSARIAL:
        options = {"network": UNet(2, 1, 4, (4, 8, 8, 8), (2, 2, 2), num_res_units=2, norm="batch"), "loss": LOSS}
    transform, descriptors = make(crop=mt.RandCropByPosNegLabeld(KEYS, "label", 16), **options), []
    transform(case)
    multiprocessing.context.set_spawning_popen(Mock(duplicate_for_child=descriptors.append, DupFd=str))
    try:
        payload = ForkingPickler.dumps(transform)
    finally:
        multiprocessing.context.set_spawning_popen(None)
    assert 1 <= len(descriptors) <= 6
    assert len(payload) < 2**16  # More would fill the pipe, and workers would start in turn.


class RoundTrip:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, case):
        sample = self.transform(case)
        return sample | {"restored": self.transform.inverse(sample)["label"]}


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_samples_can_be_inverted_in_a_worker_and_after_it(space, case, context):
    transform = md.RandStatDeformd(KEYS, space, 1)
    (batch,) = DataLoader(Dataset([case], RoundTrip(transform)), num_workers=1, multiprocessing_context=context)
    (sample,) = decollate_batch(batch)
    assert torch.equal(transform.inverse(sample)["label"], sample["restored"])
    assert (sample["restored"] != case["label"]).sum() < (sample["label"] != case["label"]).sum() / 2
    with pytest.raises(RuntimeError, match="most recently applied"):
        md.RandStatDeformd(KEYS, space, 1).inverse(sample)
