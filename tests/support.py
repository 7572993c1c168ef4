"""Builders and measures that several test modules share."""

import gzip
import os
from pathlib import Path

import nibabel
import pytest
import torch
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from torch import nn

import monai_deformaug
from monai_deformaug import DeformationSpace, recorded_deformation
from monai_deformaug.spatial.resampling import Interpolator
from monai_deformaug.spatial.separable import blur

KEYS = ["image", "label"]
ADVERSARIAL = ["RandAdvEigDeform", "RandAdvAffine"]
NAMES = ["RandStatDeform", "RandEigDeform", "PADDIT", "RandBrainstorm", *ADVERSARIAL]
MODELS = ["lddmm", "svf", "displacement"]
SHAPES = {2: (48, 56), 3: (24, 28, 20)}
ROOT = Path(__file__).parents[1]
LOSS = DiceCELoss(to_onehot_y=True, softmax=True)


def real_data(name):
    """A data set under MONAI_DEFORMAUG_DATA; the test is skipped without it."""
    folder = Path(os.environ.get("MONAI_DEFORMAUG_DATA", "absent"), name)
    if not folder.is_dir():
        pytest.skip(f"MONAI_DEFORMAUG_DATA has no {name}")
    return folder


def quick_fit(images, **options):
    return DeformationSpace.fit(images, **{"steps": 2, "seed": 0, "progress": False, "device": "cpu"} | options)


def reader(image, *options):
    """A function from points to one image's values."""
    return lambda points: Interpolator(image[None], *options)(points[None])[0]


def images_of(cases):
    return [case["image"] for case in cases]


def smooth_field(shape, peak, seed=0, sigma=4.0, channels=None, dtype=torch.float32):
    noise = torch.randn(channels or len(shape), *shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    field = blur(noise, [sigma] * len(shape))
    return field * peak / field.norm(dim=0).max()


def interior(values, ndim, margin):
    return values[(..., *[slice(margin, -margin)] * ndim)]


def dice(first, second):
    first, second = torch.as_tensor(first).cpu(), torch.as_tensor(second).cpu()
    masks = [(first == value, second == value) for value in second.unique().tolist() if value]
    return 100 * sum(float(2 * (a & b).sum() / (a.sum() + b.sum())) for a, b in masks) / len(masks)


def small_network(ndim=2, seed=0, channels=1, norm=False):
    """Smooth, so that finite differences of it converge."""
    conv, batch_norm = (nn.Conv2d, nn.BatchNorm2d) if ndim == 2 else (nn.Conv3d, nn.BatchNorm3d)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        middle = [batch_norm(8), nn.Dropout(0.2)] if norm else []
        return nn.Sequential(conv(channels, 8, 3, padding=1), *middle, nn.Tanh(), conv(8, 4, 3, padding=1))


@torch.no_grad()
def loss_of(network, image, label):
    return float(LOSS(network(image[None]), label[None]))


def any_label_loss(output, label):
    return (output[:, :1] - label[:, :1].to(output.dtype).clamp(0, 1)).square().mean()


def transform_named(name, model, keys=KEYS, seed=0, still=False, form="d", **options):
    """Any public transform, always applied. With ``still`` it has no strength."""
    specification = model.specification
    if name == "PADDIT":
        own = {"template": model, "time": 0 if still else (1, 2)}
    elif name == "RandAdvAffine":
        own = {"num_steps": 0 if still else 4, "step_size": 1}
    else:
        own = {"space": model} | ({"r": 0 if still else 3} if "Eig" in name else {"strength": 0 if still else 1})
    if name in ADVERSARIAL:
        own |= {
            "network": small_network(specification.ndim, channels=specification.num_channels),
            "loss": any_label_loss,
        }
    transform_class = getattr(monai_deformaug, name + form)
    return transform_class(*([keys] if form else []), **{"prob": 1.0} | own | options).set_random_state(seed)


def details_of(sample):
    return sample["image"].applied_operations[-1]["extra_info"]


def deformation_of(sample):
    return recorded_deformation(sample["image"].applied_operations[-1])


def mean_move(transform, case, count=12):
    """In voxels, over the middle of the image."""
    transform.set_random_state(0)
    moves = [deformation_of(transform(case)).displacement for _ in range(count)]
    return float(torch.stack([interior(u, len(u), min(u.shape[1:]) // 5).norm(dim=0).mean() for u in moves]).mean())


def write_nifti(tensor, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(
        nibabel.Nifti1Image(tensor.as_tensor().movedim(0, -1).squeeze(-1).numpy(), tensor.affine.numpy()), path
    )
    return path


def write_decathlon(cases, folder):
    for index, case in enumerate(cases):
        write_nifti(case["image"], folder / "imagesTr" / f"case_{index + 1}.nii.gz")
        write_nifti(case["label"], folder / "labelsTr" / f"case_{index + 1}.nii.gz")
    return folder


def with_values(case, **values):
    return case | {
        key: MetaTensor(torch.as_tensor(value), affine=case["image"].affine) for key, value in values.items()
    }


def flip_a_bit(path):
    """In a voxel of a ``.nii.gz``, such that it still decompresses."""
    stored = bytearray(gzip.compress(gzip.decompress(path.read_bytes()), compresslevel=0))
    stored[len(stored) // 2] ^= 1
    path.write_bytes(stored)
    return path
