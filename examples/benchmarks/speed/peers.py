"""Other libraries' deformations. Each takes a data dict, with linear images and nearest-neighbour labels."""

import random
from functools import partial
from importlib.util import find_spec

import torch
from monai import transforms
from subjects import KEYS

LINEAR, CUBIC = ["bilinear", "nearest"], [3, 0]
LAZY_MODES = {key: {"mode": mode} for key, mode in zip(KEYS, LINEAR)}
SMOOTH, DISTORTION = "MONAI `RandSmoothDeformd`", "MONAI `RandGridDistortiond`"


def elastic(ndim, device, mode=LINEAR):
    options = {"prob": 1, "mode": mode, "device": device, "padding_mode": "nearest" if mode is CUBIC else "border"}
    if ndim == 2:
        return transforms.Rand2DElasticd(KEYS, (32, 32), (1, 3), **options)
    return transforms.Rand3DElasticd(KEYS, (5, 7), (50, 150), **options)


def smooth(shape, device):
    field_mode = "trilinear" if len(shape) == 3 else "bilinear"
    return transforms.RandSmoothDeformd(
        KEYS, shape, [8] * len(shape), prob=1, def_range=0.05, grid_mode=LINEAR, field_mode=field_mode, device=device
    )


def whole_image_peers(shape, device):
    ndim, others = len(shape), {}
    turns = [0.2] * (3 if ndim == 3 else 1)
    peers = {
        SMOOTH: smooth(shape, device),
        DISTORTION: transforms.RandGridDistortiond(KEYS, prob=1, mode=LINEAR, device=device),
        "MONAI `RandAffined`": transforms.RandAffined(
            KEYS, shape, 1, turns, mode=LINEAR, cache_grid=True, device=device
        ),
    }
    for name, warp in create_batch_peers(ndim, device).items():
        others[name] = partial(warp_as_batch, warp)
    if find_spec("torchio"):
        others["TorchIO"] = torchio_warp(ndim)
    if device.type == "cpu" and find_spec("batchgeneratorsv2"):
        others["batchgeneratorsv2"] = batchgenerators_warp(shape)
    return peers | others


def create_batch_peers(ndim, device):
    """The peers that take a dict of plain float batches."""
    peers = {"mriaug": mriaug_warp} if ndim == 3 and find_spec("mriaug") else {}
    if ndim == 3 and device.type == "cuda" and find_spec("batchaug"):
        import batchaug

        options = {"prob": 1, "mode": dict(zip(KEYS, LINEAR))}
        peers["batchaug `Rand3DElasticd`"] = batchaug.Rand3DElasticd(KEYS, **options)
        peers["batchaug `RandAffined`"] = batchaug.RandAffined(KEYS, rotate_range=0.2, **options)
    return peers


def warp_as_batch(warp, case):
    return warp({key: case[key].as_tensor()[None].float() for key in KEYS})


def slice_and_warp_as_batch(warp, size, count, case):
    """Plain slices at random positions, which is cheaper than any of MONAI's croppers."""
    tensors = {key: case[key].as_tensor() for key in KEYS}
    starts = [[random.randint(0, length - size) for length in tensors["image"].shape[1:]] for _ in range(count)]
    boxes = [[slice(start, start + size) for start in origin] for origin in starts]
    return warp({key: torch.stack([values[:, *box] for box in boxes]).float() for key, values in tensors.items()})


def patch_peers(size, count, device):
    """Each gives patches from random positions. All but batchgeneratorsv2 and the lazy affine lack their context."""
    shape = [size] * 3
    crop = (
        transforms.RandSpatialCropd(KEYS, size) if count == 1 else transforms.RandSpatialCropSamplesd(KEYS, size, count)
    )
    affine = transforms.RandAffined(KEYS, prob=1, rotate_range=[0.2] * 3, mode=LINEAR, device=device)
    peers = {"MONAI lazy affine and crop": transforms.Compose([affine, crop], lazy=True, overrides=LAZY_MODES)}
    for name, warp in whole_image_peers(shape, device).items():
        peers[name] = transforms.Compose([crop, warp])
        if name == "batchgeneratorsv2":
            peers[name] = lambda case, warp=warp: [warp(case) for _ in range(count)]
    for name, warp in create_batch_peers(3, device).items():
        peers[name] = partial(slice_and_warp_as_batch, warp, size, count)
    return peers


def mriaug_warp(batch):
    """A rotation and a warp, with one random field for both keys."""
    from mriaug.core import affinewarp3d

    image = batch["image"]
    drawn = {"rotate": 0.2 * torch.rand(len(image), 3).to(image), "k": torch.randn(len(image), 3, 2, 2, 2).to(image)}
    return {key: affinewarp3d(batch[key], mode=mode, **drawn) for key, mode in zip(KEYS, LINEAR)}


def torchio_warp(ndim):
    import torchio

    warp = torchio.ElasticDeformation(max_displacement=(7.5, 7.5, 7.5 * (ndim == 3)))

    def deform(case):
        image, label = (torch.atleast_3d(case[key].as_tensor()[0])[None] for key in KEYS)
        subject = warp(torchio.Subject(image=torchio.ScalarImage(image), label=torchio.LabelMap(label)))
        return {key: subject[key].data for key in KEYS}

    return deform


def batchgenerators_warp(shape):
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    ranges = {"elastic_deform_scale": (0.1, 0.2), "elastic_deform_magnitude": (2, 6), "rotation": (-0.2, 0.2)}
    margin = [size // 2 for size in shape]
    warp = SpatialTransform(shape, margin, True, p_elastic_deform=1, p_rotation=1, mode_seg="nearest", **ranges)
    return lambda case: warp(image=case["image"].as_tensor(), segmentation=case["label"].as_tensor())
