import pytest
import torch
from monai import transforms as mt
from monai.data import DataLoader, decollate_batch, list_data_collate

from monai_deformaug import DeformBatch, RandAdvEigDeformd, RandEigDeformd
from tests.support import ADVERSARIAL, KEYS, LOSS, details_of, small_network, transform_named, write_nifti


def assert_same_sample(actual, expected, is_exact):
    """A network rounds a batch differently from a single image."""
    tolerance = 0 if is_exact else 0.02 if actual["image"].is_cuda else 2e-3
    torch.testing.assert_close(actual["image"].as_tensor(), expected["image"].as_tensor(), atol=tolerance, rtol=0)
    assert (actual["label"] != expected["label"]).sum() <= (0 if is_exact else 3)


def test_the_batch_step_matches_the_per_sample_transform(name, spaces, templates, populations, ndim, device):
    model = templates(ndim) if name == "PADDIT" else spaces("lddmm", ndim)
    cases = [mt.Flipd(KEYS, 0)(case) if n % 2 else case for n, case in enumerate(populations[ndim][-4:])]
    single, batched = (transform_named(name, model, prob=0.7) for _ in range(2))
    batch = list_data_collate([case | {"age": 40} for case in cases])
    result = DeformBatch(batched).apply(batch, device)
    assert result["age"] is batch["age"] and len(batch["image"].applied_operations[1]) == 1
    for case, sample in zip(cases, decollate_batch(result), strict=True):
        expected = single({key: case[key].to(device) for key in KEYS})
        for actual, reference in ((sample, expected), (batched.inverse(sample), single.inverse(expected))):
            assert_same_sample(actual, reference, is_exact=name not in ADVERSARIAL)
            assert torch.equal(actual["image"].affine, case["image"].affine)
    assert batched.counts["deformed"] > 0


def test_plain_batches_work(space, populations):
    batch = {key: torch.stack([case[key].as_tensor() for case in populations[2][:3]]) for key in KEYS}
    image, label = DeformBatch(RandEigDeformd(KEYS, space, 1))(batch)
    assert type(image) is torch.Tensor and label.dtype == batch["label"].dtype
    assert (image != batch["image"]).flatten(1).any(1).all()


def test_it_serves_as_prepare_batch(space, populations, device):
    pytest.importorskip("ignite")
    from monai.engines import SupervisedTrainer

    network, transform = small_network().to(device), RandEigDeformd(KEYS, space, 1)
    loader, optimiser = DataLoader(populations[2][:4], batch_size=2), torch.optim.Adam(network.parameters())
    trainer = SupervisedTrainer(device, 2, loader, network, optimiser, LOSS, prepare_batch=DeformBatch(transform))
    trainer.run()
    assert transform.counts["deformed"] == 8
    assert not torch.equal(trainer.state.output[-1]["label"].cpu(), populations[2][3]["label"])


def test_patches_and_single_samples_are_refused(space, case):
    step = DeformBatch(RandEigDeformd(KEYS, space))
    with pytest.raises(ValueError, match="before the random crop"):
        step(list_data_collate([mt.RandSpatialCropSamplesd(KEYS, 16, 2)(case)]))
    with pytest.raises(ValueError, match=r"'image' has shape \(1, 48, 56\), but DeformBatch needs"):
        step(case)


def create_crop():
    return mt.RandCropByPosNegLabeld(KEYS, "label", 16, num_samples=3)


@pytest.mark.parametrize("is_collated", [False, True], ids=["different shapes", "collated"])
def test_a_crop_gives_one_batch_of_the_patches_of_every_item(name, spaces, templates, populations, is_collated, device):
    cases = [case | {"age": 40 + index, "name": f"case {index}"} for index, case in enumerate(populations[2][-4:])]
    if not is_collated:
        cases = [mt.SpatialPadd(KEYS, (48 + 3 * index, 58 - index))(case) for index, case in enumerate(cases)]
    options = {"prob": 0.7, "device": device} | ({"roi_size": 16} if name in ADVERSARIAL else {})
    model = templates(2) if name == "PADDIT" else spaces()
    single, batched = (transform_named(name, model, crop=create_crop(), **options) for _ in range(2))
    result = DeformBatch(batched).apply(list_data_collate(cases) if is_collated else cases)
    assert result["image"].shape == (12, 1, 16, 16) and result["image"].device.type == device.type
    for patch, expected in zip(decollate_batch(result), [p for case in cases for p in single(case)], strict=True):
        assert_same_sample(patch, expected, is_exact=name not in ADVERSARIAL)
        assert (patch["age"], patch["name"]) == (expected["age"], expected["name"])
        assert patch["label"].meta["patch_index"] == expected["label"].meta["patch_index"]
        assert details_of(patch)["box"] == details_of(expected)["box"]
        torch.testing.assert_close(patch["label"].affine, expected["label"].affine)
        torch.testing.assert_close(batched.inverse(patch)["label"].affine, single.inverse(expected)["label"].affine)


def test_loaded_files_of_different_shapes_keep_their_metadata(space, populations, tmp_path):
    cases = [mt.SpatialPadd(KEYS, (48 + index, 56))(case) for index, case in enumerate(populations[2][:3])]
    load = mt.LoadImaged(KEYS, ensure_channel_first=True)
    cases = [load({key: write_nifti(c[key], tmp_path / f"{key}{n}.nii") for key in KEYS}) for n, c in enumerate(cases)]
    patches = decollate_batch(DeformBatch(RandEigDeformd(KEYS, space, 1, crop=create_crop())).apply(cases))
    assert [patch["label"].meta["filename_or_obj"][-10:] for patch in patches[2:4]] == ["label0.nii", "label1.nii"]
    assert patches[-1]["image"].meta["spatial_shape"].tolist() == [50, 56]
    with pytest.raises(ValueError, match=r"'image' has the shapes.*a crop of a fixed size"):
        DeformBatch(RandEigDeformd(KEYS, space))(cases)


@pytest.mark.parametrize("roi_size", [None, 16])
def test_an_adversary_probes_the_whole_batch_in_one_forward_and_backward_pass(space, populations, roi_size):
    network, batch_sizes = small_network(), []

    def record_passes(module, inputs, output):
        batch_sizes.append(len(output))
        output.register_hook(lambda gradient: batch_sizes.append(len(gradient))) if output.requires_grad else None

    network.register_forward_hook(record_passes)
    cases = [mt.SpatialPadd(KEYS, (48 + index, 56))(case) for index, case in enumerate(populations[2][:3])]
    step = DeformBatch(RandAdvEigDeformd(KEYS, space, network, LOSS, 1, roi_size, crop=create_crop()))
    step(cases)
    batch_sizes.clear()
    step(cases)
    assert batch_sizes == [3 if roi_size is None else 12] * 2 and "fallback" not in step.transform.counts
