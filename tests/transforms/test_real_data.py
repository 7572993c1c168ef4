"""The contract, for every public transform, on real scans and on files as other tools save them."""

from functools import cache

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from monai_deformaug import DeformationSpace, PADDITTemplate, decathlon_split
from monai_deformaug.data.reading import Reader
from tests.support import KEYS, deformation_of, details_of, real_data, transform_named

pytestmark = pytest.mark.filterwarnings("ignore:.*(could not be aligned|does not resemble)")


def fit(is_template, images):
    options = {"seed": 0, "progress": False, "max_voxels": 20_000}
    if is_template:
        return PADDITTemplate.fit(images, steps=1, num_draws=8, **options)
    return DeformationSpace.fit(images, steps=80, **options)


@cache
def scans(data_set, is_template):
    files = [
        case for cases in decathlon_split(real_data(data_set)).values() for case in cases if "Ts" not in case["image"]
    ]
    cases = [mt.LoadImaged(KEYS, ensure_channel_first=True, dtype=None)(case) for case in files[:6]]
    return cases, fit(is_template, [case["image"] for case in cases])


def assert_contract(transform, case):
    sample = transform(case)
    for key in KEYS:
        assert (sample[key].shape, sample[key].dtype) == (case[key].shape, case[key].dtype)
        assert torch.equal(sample[key].affine, case[key].affine)
    assert set(sample["label"].long().unique().tolist()) <= set(case["label"].long().unique().tolist())
    assert sample["image"].double().isnan().sum() <= 27 * case["image"].double().isnan().sum()
    deformation = deformation_of(sample)
    if deformation is None:
        assert torch.equal(sample["label"], case["label"])
        return sample
    assert deformation.jacobian_determinant().min() > 0
    positions = deformation.input_grid.indices(deformation.field)
    carried = MetaTensor(deformation.warp(positions)).copy_meta_from(sample["image"])
    restored = transform.inverse({"image": carried, "label": sample["label"]})["image"]
    middle = (slice(None), *(slice(size // 3, size - size // 3) for size in positions.shape[1:]))
    assert (restored - positions)[middle].norm(dim=0).mean() < 0.1
    return sample


@pytest.mark.parametrize("data_set", ["cardiac_3d", "brain_2mm"])
def test_real_scans(name, data_set):
    cases, model = scans(data_set, name == "PADDIT")
    transform = transform_named(name, model, mode=["bilinear", "nearest"])
    outcomes = [details_of(assert_contract(transform, case))["outcome"] for case in cases[:3]]
    assert outcomes == ["deformed"] * 3


@cache
def odd_files(is_template):
    """Each file with a model of its own mirror image and crops, since the files share no anatomy."""
    paths = sorted(p for p in real_data("nifti_samples").rglob("*") if p.suffix in (".nii", ".gz", ".hdr"))
    found, models = [], {}
    for path in (p for p in paths if not p.name.startswith(("rgb", "complex", "functional"))):
        stored = np.asarray(nibabel.load(path).dataobj).dtype.name
        image = mt.LoadImage("NibabelReader", ensure_channel_first=True)(path).to(getattr(torch, stored))
        kind = image.ndim, len(image)
        large = sorted(image.shape[1:])[-2] >= 12 and len(image[:1].double().unique()) > 20
        if large and (kind, image.shape) not in models:
            values = Reader(None, "image")(path, "scan")
            pool = [MetaTensor(values.values.float().roll(n, 1), affine=image.affine) for n in range(3)]
            models[kind, image.shape] = fit(is_template, pool)
        found.append((image, kind))
    by_kind = {kind: model for (kind, _), model in models.items()}
    return [(image, models.get((kind, image.shape), by_kind[kind])) for image, kind in found if kind in by_kind]


def test_files_as_other_tools_save_them(name):
    outcomes = []
    for image, model in odd_files(name == "PADDIT"):
        label = MetaTensor((image[:1].double() > image.double().nanmedian()).byte(), affine=image.affine)
        transform = transform_named(name, model, mode=["bilinear", "nearest"])
        try:
            outcomes.append(details_of(assert_contract(transform, {"image": image, "label": label}))["outcome"])
        except ValueError as error:  # some of the files are tiny arrays of a few whole numbers
            assert "holds a label" in str(error) and len(image.double().unique()) <= 32
            outcomes.append("refused")
    assert len(outcomes) > 12 and outcomes.count("deformed") > 2
