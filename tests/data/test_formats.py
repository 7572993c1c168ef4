"""Every format gives what NIfTI gives, and outputs keep their input's."""

import json

import nibabel
import numpy as np
import PIL.Image
import pytest
import torch
from monai.data import MetaTensor

from monai_deformaug import Deformation, Grid
from monai_deformaug.apps.cli.main import main
from monai_deformaug.data import formats
from monai_deformaug.data.images import Image
from monai_deformaug.data.reading import Reader
from monai_deformaug.registration.reduction import reduced
from tests.support import dice, smooth_field, write_nifti

sitk = pytest.importorskip("SimpleITK")
OBLIQUE = torch.from_numpy(nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1, -0.1), [30, -20, 7]))


def run(*arguments):
    return main(list(map(str, arguments)))


def oblique(tensor, dtype):
    return MetaTensor(tensor.as_tensor().to(dtype), affine=OBLIQUE @ tensor.affine)


def write_dicom(image, folder):
    folder.mkdir()
    writer, direction = sitk.ImageFileWriter(), np.reshape(image.GetDirection(), (3, 3))
    writer.KeepOriginalImageUIDOn()
    for number in range(image.GetDepth()):
        tags = {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|0013": str(number), "0010|0010": "Secret"}
        tags["0020|0032"] = "\\".join(f"{x:.6f}" for x in image.TransformIndexToPhysicalPoint((0, 0, number)))
        tags["0020|0037"] = "\\".join(f"{x:.8f}" for x in direction[:, :2].T.flat)
        plane = image[:, :, number]
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"slice{-number % 7}{number}.dcm"))
        writer.Execute(plane)


def test_volumes_in_every_format_give_the_same_sample(spaces, populations, tmp_path):
    pytest.importorskip("itk")
    case, results = populations[3][-1], {}
    spaces("lddmm", 3).save(tmp_path / "space.pt")
    image = sitk.ReadImage(write_nifti(oblique(2000 * case["image"] - 1000, torch.int16), tmp_path / "a.nii"))
    for suffix, written in {".nii.gz": ".nii.gz", ".nrrd": ".nrrd", ".mhd": ".mha", "": ".nii.gz"}.items():
        (folder := tmp_path / f"in{suffix}").mkdir()
        sitk.WriteImage(image, folder / f"scan{suffix}") if suffix else write_dicom(image, folder / "scan")
        assert run("augment", folder, tmp_path / "space.pt", folder / "out", "--copies", 1, "--unlabelled", "keep") == 0
        path = folder / "out" / "imagesTr" / f"scan_aug1{written}"
        results[suffix] = sample = sitk.ReadImage(path)
        assert sample.GetPixelID() == image.GetPixelID()
        for fact in ("GetOrigin", "GetSpacing", "GetDirection"):
            assert getattr(sample, fact)() == pytest.approx(getattr(image, fact)(), abs=1e-3)
    first, *others = map(sitk.GetArrayFromImage, results.values())
    assert (
        max(np.abs(other - first).mean() for other in others) < 1 < np.abs(first - sitk.GetArrayFromImage(image)).mean()
    )


@pytest.mark.parametrize(("suffix", "dtype"), [(".png", np.uint8), (".tif", np.uint16)])
def test_a_folder_of_pictures_goes_through_every_command(populations, tmp_path, suffix, dtype):
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder).mkdir()
    for number, case in enumerate(populations[2][:4]):
        pixels = (0.8 * np.iinfo(dtype).max * case["image"][0].numpy().T).astype(dtype)
        PIL.Image.fromarray(pixels).save(tmp_path / "imagesTr" / f"{number}{suffix}")
        if number:
            PIL.Image.fromarray(case["label"][0].numpy().T).save(tmp_path / "labelsTr" / f"{number}.png")
    space = tmp_path / "space.pt"
    assert run("fit", tmp_path, space, "--steps", 2) == run("label", tmp_path, space, tmp_path / "made") == 0
    made = np.array(PIL.Image.open(tmp_path / "made" / f"0_model_labelled{suffix}"))
    assert dice(made.T, populations[2][0]["label"][0]) > 80
    assert run("augment", tmp_path, space, tmp_path / "out", "--copies", 1, "--unlabelled", "skip") == 0
    sample = np.array(PIL.Image.open(tmp_path / "out" / "imagesTr" / f"3_aug1{suffix}"))
    assert (sample.dtype, sample.shape) == (dtype, pixels.shape) and sample.mean() == pytest.approx(
        pixels.mean(), rel=0.3
    )


def test_a_missing_reader_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "scan.nrrd").touch()
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"scan\.nrrd.*monai-deformaug\[itk\]"):
        Reader(None, "image")(tmp_path / "scan.nrrd", "scan")


def test_a_ct_scanners_padding_counts_as_air(case):
    ct = (2000 * case["image"].as_tensor() - 1080).clamp(min=-1000)
    ct[:, :6, :6] = ct[:, -6:, -6:] = -1000
    corners = ct.clone()
    corners[:, :6, :6] = corners[:, -6:, -6:] = -3024
    plain, padded = (reduced(Image(values, Grid((48, 56))), 10**4)[0].values for values in (ct, corners))
    assert (plain - padded).abs().mean() < 0.002


def test_itk_reproduces_a_saved_field_between_oblique_grids(populations, ndim, tmp_path):
    image = populations[ndim][-1]["image"]
    turn = OBLIQUE if ndim == 3 else torch.from_numpy(nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2)))
    moving = MetaTensor(image.as_tensor(), affine=turn @ image.affine)
    source = Image.of(moving, "moving").grid
    fixed = Grid([size - 3 for size in source.shape], source.affine @ torch.tensor([0.9] * ndim + [1]).double().diag())
    deformation = Deformation(smooth_field([6] * ndim, 2, sigma=1) + 1.5, fixed, source)
    deformation.save(tmp_path / "field.nii.gz")
    field = sitk.ReadImage(tmp_path / "field.nii.gz", sitk.sitkVectorFloat64)
    reference, transform = sitk.VectorIndexSelectionCast(field, 0), sitk.DisplacementFieldTransform(sitk.Image(field))
    theirs = sitk.Resample(
        sitk.ReadImage(write_nifti(moving, tmp_path / "m.nii")),
        reference,
        transform,
        useNearestNeighborExtrapolator=True,
    )
    ours = deformation.warp(moving)[0]
    assert np.abs(sitk.GetArrayFromImage(theirs).T - ours.numpy()).max() < 1e-3
    torch.testing.assert_close(
        Deformation.load(tmp_path / "field.nii.gz", tmp_path / "m.nii").warp(moving)[0], ours, atol=1e-3, rtol=0
    )
    with pytest.raises(ValueError, match=r"m\.nii.*but a displacement field has"):
        Deformation.load(tmp_path / "m.nii")


def test_register_writes_the_field_and_the_moved_files(space, populations, tmp_path):
    space.save(tmp_path / "space.pt")
    moving, fixed = populations[2][-2:]
    files = [
        write_nifti(values, tmp_path / f"{n}.nii")
        for n, values in enumerate([moving["image"], fixed["image"], moving["label"]])
    ]
    command = ["register", tmp_path / "space.pt", *files[:2], tmp_path / "warp.nii.gz", "--label", files[2]]
    assert run(*command) == 0 and run(*command) == 1
    moved = nibabel.load(tmp_path / "warp_label.nii.gz").get_fdata()
    assert dice(moved, fixed["label"][0]) > max(85, dice(moving["label"], fixed["label"]))
    assert dice(Deformation.load(tmp_path / "warp.nii.gz").warp(moving["label"], "label")[0], moved) > 99


@pytest.mark.parametrize("own_folds", [False, True])
def test_an_nnunet_data_set_comes_out_whole_with_folds_that_do_not_leak(space, populations, tmp_path, own_folds):
    source, originals = tmp_path / "Dataset001_A", [f"la_{number}" for number in range(6)]
    for name, case in zip(originals, populations[2]):
        write_nifti(case["image"], source / "imagesTr" / f"{name}_0000.nii")
        write_nifti(case["label"], source / "labelsTr" / f"{name}.nii")
    for number in (6, 7):
        write_nifti(populations[2][number]["image"], tmp_path / "more" / f"new_{number}.nii.gz")
    description = {"channel_names": {"0": "MR"}, "labels": {"background": 0}, "numTraining": 6, "file_ending": ".nii"}
    (source / "dataset.json").write_text(json.dumps(description))
    if own_folds:
        (source / "splits_final.json").write_text(json.dumps([{"train": originals[:4], "val": originals[5:]}]))
    space.save(model := tmp_path / "space.pt")
    assert run("label", source, model, tmp_path / "B", "--unlabelled", tmp_path / "more", "--keep", 0.5) == 0
    again = ["label", source, model, tmp_path / "B", "--unlabelled", tmp_path / "more", "--keep", 0.5]
    assert run(*again) == 0
    (made,) = (tmp_path / "B").glob("labelsTr/*model_labelled*")
    corrected = write_nifti(populations[2][7]["label"], made).read_bytes()
    assert run(*again) == 1 and made.read_bytes() == corrected
    final = tmp_path / "C"
    assert run("augment", tmp_path / "B", model, final, "--copies", 2) == 0
    names = {path.stem for path in final.glob("labelsTr/*")}
    assert len(names) == 21 and {path.name for path in final.glob("imagesTr/*")} == {f"{n}_0000.nii" for n in names}
    assert json.loads((final / "dataset.json").read_text()) == description | {"numTraining": 21}
    assert (final / "labelsTr" / "la_2.nii").read_bytes() == (source / "labelsTr" / "la_2.nii").read_bytes()
    folds = json.loads((final / "splits_final.json").read_text())
    assert sorted(name for fold in folds for name in fold["val"]) == originals[5 * own_folds :]
    for fold in folds:
        barred = fold["val"] + originals[4:5] * own_folds
        assert set(fold["train"]) == {name for name in names if not name.startswith(tuple(barred))}
