"""A single slice whose NIfTI header has a thickness of 0 works like any other."""

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from monai_deformaug import DeformationSpace, RandStatDeformd
from monai_deformaug.apps.cli.main import main
from monai_deformaug.data.images import Image
from tests.support import KEYS, dice


def write_slice(tensor, path, shape_suffix, thickness_mm):
    tilt = 0.1 * len(shape_suffix)  # MONAI's reader discards the sform of a tilted file with two axes.
    rotation = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, tilt, -tilt), [30, -20, 7])
    values, affine = tensor.numpy()[0], rotation @ tensor.affine.numpy() @ np.diag([1, 1, thickness_mm, 1])
    image = nibabel.Nifti1Image(values.reshape(*values.shape, *shape_suffix), None)
    image.header.set_sform(affine, 1)
    image.header["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.mark.parametrize("shape_suffix", [(), (1,)], ids=["2D", "3D"])
def test_commands_and_transforms_work(populations, tmp_path, shape_suffix):
    directory, model, cases = tmp_path / "data", tmp_path / "space.pt", populations[2][:4]
    images = [write_slice(c["image"], directory / f"imagesTr/{n}.nii", shape_suffix, 0) for n, c in enumerate(cases)]
    labels = [
        write_slice(c["label"], directory / f"labelsTr/{n}.nii", shape_suffix, 0) for n, c in enumerate(cases[:3])
    ]
    run_command("fit", directory, model, "--steps", 5)
    run_command("augment", directory, model, tmp_path / "copies", "--copies", 1, "--unlabelled", "skip")
    assert np.array_equal(
        nibabel.load(tmp_path / "copies/imagesTr/0_aug1.nii.gz").affine, nibabel.load(images[0]).affine
    )
    run_command("label", directory, model, tmp_path / "labels")
    (propagated,) = map(nibabel.load, (tmp_path / "labels").rglob("*.nii.gz"))
    assert dice(propagated.get_fdata().reshape(cases[3]["label"].shape), cases[3]["label"]) > 60
    np.testing.assert_allclose(propagated.affine[:, [0, 1, 3]], nibabel.load(images[3]).affine[:, [0, 1, 3]], atol=1e-4)
    run_command("register", model, *images[:2], tmp_path / "field.nii.gz")
    run_command("preview", model, images[0], "--output", tmp_path / "preview.png")

    space, load = DeformationSpace.load(model), mt.LoadImaged(KEYS, ensure_channel_first=True)
    thick_files = {key: write_slice(cases[0][key], tmp_path / f"{key}.nii", shape_suffix, 1) for key in KEYS}
    transform = RandStatDeformd(KEYS, space, 1)
    expected, sample = (
        transform.set_random_state(0)(load(files)) for files in (thick_files, dict(zip(KEYS, (images[0], labels[0]))))
    )
    assert transform.counts == {"deformed": 2}
    torch.testing.assert_close(sample["image"].as_tensor(), expected["image"].as_tensor(), atol=1e-3, rtol=0)
    assert dice(transform.inverse(sample)["label"].view(cases[0]["label"].shape), cases[0]["label"]) > 85


def test_a_thickness_of_0_is_an_error_for_several_slices():
    with pytest.raises(ValueError, match="singular"):
        Image.of(MetaTensor(torch.ones(1, 8, 8, 2), torch.diag(torch.tensor([1.0, 1, 0, 1]))), "image")
