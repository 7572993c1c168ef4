"""Pipelines shaped like MONAI's tutorials, on small phantoms, with one of our transforms as the only added line."""

import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor, ThreadDataLoader, set_track_meta
from monai.losses import DiceLoss
from monai.networks.nets import UNet

from monai_deformaug import DeformationSpace, RandAdvEigDeformd
from monai_deformaug.data.phantoms import make_phantoms
from tests.support import KEYS, write_nifti

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def write_cases(folder, convert):
    files = []
    for number in range(6):
        (case,) = make_phantoms(1, (30 + 2 * number, 32, 20 + 3 * number), seed=number)
        converted = zip(KEYS, convert(case["image"].as_tensor(), case["label"].as_tensor()))
        affine = case["image"].affine
        files.append(
            {key: str(write_nifti(MetaTensor(v, affine), folder / f"{key}{number}.nii")) for key, v in converted}
        )
    return files


def ct_preprocessing():
    return [
        mt.LoadImaged(KEYS),
        mt.EnsureChannelFirstd(KEYS),
        mt.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_smaller=True),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (6, 6, 8), mode=("bilinear", "nearest")),
    ]


def as_ct(image, label):
    return torch.where(image < 0.15, -1000, 240 * image - 60).short(), (label == 3).byte()


def train(network, loss, loader):
    """Two epochs; returns the last batch."""
    optimiser = torch.optim.Adam(network.parameters())
    for batch in (batch for _ in range(2) for batch in loader):
        optimiser.zero_grad()
        value = loss(network(batch["image"]), batch["label"])
        value.backward()
        optimiser.step()
        assert value.isfinite()
    return batch


def added_line(files, preprocessing, network, loss):
    space = DeformationSpace.fit(files, transform=preprocessing, steps=30, max_voxels=8000, progress=False)
    return RandAdvEigDeformd(KEYS, space, network, loss, prob=1, roi_size=16)


def outcomes(batch):
    records = (record for history in batch["image"].applied_operations for record in history)
    return {record["extra_info"]["outcome"] for record in records if "Deform" in record["class"]}


def test_spleen(tmp_path):
    files, network = write_cases(tmp_path, as_ct), UNet(3, 1, 2, (4, 8), (2,), norm="batch")
    loss = DiceLoss(to_onehot_y=True, softmax=True)
    deform = added_line(files, ct_preprocessing(), network, loss)
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", (16, 16, 16), num_samples=4, image_key="image")
    dataset = CacheDataset(files[:4], mt.Compose([*ct_preprocessing(), deform, crop]), progress=False)
    batch = train(network, loss, DataLoader(dataset, batch_size=2, shuffle=True, num_workers=4))
    assert batch["image"].shape == (8, 1, 16, 16, 16) and outcomes(batch) == {"deformed"}


def convert_to_regions(label):
    """At module level, since forkserver and spawn pickle the pipeline."""
    return torch.stack([label >= 2, label >= 1, label == 3]).float()


def test_brats(tmp_path):
    def four_contrasts(image, label):
        return torch.cat([900 * image, 500 - 400 * image, 300 * image.sqrt(), 700 * image**2]), label

    files, network = write_cases(tmp_path, four_contrasts), UNet(3, 4, 3, (4, 8), (2,))
    loss = DiceLoss(sigmoid=True, squared_pred=True)
    preprocessing = [
        mt.LoadImaged(KEYS),
        mt.EnsureChannelFirstd("image"),
        mt.Lambdad("label", convert_to_regions),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, (8, 8, 8), mode=("bilinear", "nearest")),
    ]
    deform = added_line(files, preprocessing, network, loss)
    rest = [
        mt.RandSpatialCropd(KEYS, 24),
        mt.RandFlipd(KEYS, 0.5, 0),
        mt.NormalizeIntensityd("image", channel_wise=True),
    ]
    batch = train(network, loss, DataLoader(Dataset(files[:3], mt.Compose([*preprocessing, deform, *rest])), 2))
    core, whole, enhancing = batch["label"][0]
    assert outcomes(batch) == {"deformed"} and enhancing.any() and (enhancing <= core).all() and (core <= whole).all()


def test_fast_training(tmp_path, device):
    files, network = write_cases(tmp_path, as_ct), UNet(3, 1, 2, (4, 8), (2,)).to(device)
    loss = DiceLoss(to_onehot_y=True, softmax=True)
    preprocessing = [
        *ct_preprocessing(),
        mt.FgBgToIndicesd("label", image_key="image"),
        mt.EnsureTyped(KEYS, device=device, track_meta=False),
    ]
    deform = added_line(files, preprocessing, network, loss)
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", (16, 16, 16), pos=1, neg=0, num_samples=4, **indices)
    dataset = CacheDataset(files[:4], mt.Compose([*preprocessing, deform, crop]), copy_cache=False, progress=False)
    set_track_meta(False)
    try:
        batch = train(network, loss, ThreadDataLoader(dataset, num_workers=0, batch_size=2))
    finally:
        set_track_meta(True)
    assert deform.counts["deformed"] == 8 and batch["label"][:, 0, 8, 8, 8].all()
