"""Phantoms of any size, and models fitted to them."""

from functools import cache

import torch
from monai.data import MetaTensor
from torch.nn.functional import interpolate

from monai_deformaug import DeformationSpace, PADDITTemplate
from monai_deformaug.data.phantoms import make_phantoms

KEYS = ["image", "label"]


@cache
def _small(ndim, seed):
    return make_phantoms(1, [48] * 3 if ndim == 3 else [160] * 2, seed)[0]


def phantom(shape, seed, channels=1, device="cpu"):
    """A float32 image and a uint8 label, enlarged from a small phantom because that is quick."""
    small, ndim = _small(len(shape), seed), len(shape)
    image = interpolate(small["image"].as_tensor()[None], shape, mode="trilinear" if ndim == 3 else "bilinear")[0]
    label = interpolate(small["label"].as_tensor()[None], shape)[0]
    image = torch.cat([image ** (1 + channel / 2) for channel in range(channels)])
    affine = torch.diag(torch.tensor([256 / size for size in shape] + [1.0] * (4 - ndim)))
    return {key: MetaTensor(values.to(device), affine=affine) for key, values in zip(KEYS, (image, label))}


class Pool:
    """Makes each image when it is asked for, as reading files would."""

    def __init__(self, count, shape, channels=1):
        self.count, self.shape, self.channels = count, shape, channels
        for index in range(count):
            _small(len(shape), 100 + index)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return phantom(self.shape, 100 + index, self.channels)["image"]


class Models:
    """Briefly fitted, at the default atlas size. Each call loads a model anew, so that its cache is empty."""

    def __init__(self, folder, device):
        self.folder, self.options = folder, {"device": device, "seed": 0, "progress": False}

    def __call__(self, model, ndim=3, channels=1):
        path = self.folder / f"{model}-{ndim}d-{channels}.pt"
        if not path.exists():
            shape = (64, 64, 64) if ndim == 3 else (256, 256)
            if model == "template":
                PADDITTemplate.fit(Pool(4, shape, channels), steps=1, num_draws=8, **self.options).save(path)
            else:
                DeformationSpace.fit(Pool(12, shape, channels), model=model, steps=60, **self.options).save(path)
        return (PADDITTemplate if model == "template" else DeformationSpace).load(path)
