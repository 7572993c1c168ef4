import gzip
import json
import shutil

import nibabel
import numpy as np
import pytest
import torch

from monai_deformaug import RandStatDeformd
from monai_deformaug.apps.cli.output_folder import OutputFolder
from tests.support import KEYS, flip_a_bit, write_nifti


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sample_is_what_the_transform_gives_with_the_manifests_seed(run, data, saved, space, populations, tmp_path):
    assert run("augment", data, saved, tmp_path / "out", "--copies", 2) is None
    samples = json.loads((tmp_path / "out" / "manifest.json").read_text())["samples"]
    assert len({sample["seed"] for sample in samples.values()}) == 6
    expected = RandStatDeformd(KEYS, space, 1).set_random_state(samples["case_2_aug1"]["seed"])(populations[2][1])
    for key in KEYS:
        written = nibabel.load(tmp_path / "out" / f"{key}sTr" / "case_2_aug1.nii.gz")
        np.testing.assert_allclose(written.get_fdata(), expected[key][0], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "image_class", "dtype"),
    [
        ("scaled.nii", nibabel.Nifti1Image, "i2"),
        ("BIG é.NII.GZ", nibabel.Nifti1Image, ">f4"),
        ("second.nii", nibabel.Nifti2Image, "f8"),
        ("pair.hdr", nibabel.Nifti1Pair, "u2"),
        ("analyze.hdr", nibabel.AnalyzeImage, "f4"),
    ],
)
def test_geometry_dtype_and_scaling_carry_over(run, spaces, populations, tmp_path, name, image_class, dtype):
    image = populations[3][-1]["image"]
    header = image_class.header_class(endianness=">" if ">" in dtype else "<")
    header.set_data_dtype(dtype)
    turn = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.05), [3, -20, 7])
    (tmp_path / "in").mkdir()
    nibabel.save(image_class(900 * image[0].numpy() - 100, turn @ image.affine.numpy(), header), tmp_path / "in" / name)
    spaces("lddmm", 3).save(tmp_path / "space.pt")
    assert (
        run("augment", tmp_path / "in", tmp_path / "space.pt", tmp_path, "--copies", 1, "--unlabelled", "keep") is None
    )
    source, result = nibabel.load(tmp_path / "in" / name), nibabel.load(next((tmp_path / "imagesTr").iterdir()))
    assert result.shape == source.shape and result.get_data_dtype().name == source.get_data_dtype().name
    np.testing.assert_allclose(result.affine, source.affine, atol=1e-4)
    before, after = source.get_fdata(), result.get_fdata()
    assert before.min() - 0.1 <= after.min() and after.max() <= before.max() + 0.1
    assert after.std() == pytest.approx(before.std(), rel=0.25) and np.abs(after - before).mean() > 1


def test_nnunet_channels_share_one_deformation(run, populations, tmp_path):
    for number, case in enumerate(populations[2][:3]):
        for channel in range(2):
            write_nifti((1 + channel) * case["image"], tmp_path / "imagesTr" / f"la_{number:03}_{channel:04}.nii.gz")
        write_nifti(case["label"], tmp_path / "labelsTr" / f"la_{number:03}.nii.gz")
    assert run("fit", tmp_path, tmp_path / "space.pt", "--steps", 1) is None
    assert run("augment", tmp_path, tmp_path / "space.pt", tmp_path / "out", "--copies", 1) is None
    first, second = (
        nibabel.load(tmp_path / "out" / "imagesTr" / f"la_001_aug1_000{n}.nii.gz").get_fdata() for n in "01"
    )
    np.testing.assert_allclose(2 * first, second, atol=1e-5)
    assert (tmp_path / "out" / "labelsTr" / "la_001_aug1.nii.gz").exists()


def listed_files(folder):
    return {
        file
        for sample in json.loads((folder / "manifest.json").read_text())["samples"].values()
        for file in sample["files"]
    }


def written_files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.glob("*Tr/*")}


@pytest.mark.parametrize("killed", [False, True], ids=["interrupted", "killed"])
def test_a_stopped_run_leaves_a_true_manifest_and_resumes_to_the_same_files(run, data, saved, tmp_path, killed):
    run("augment", data, saved, tmp_path / "whole", "--copies", 2)
    output, move, moves = tmp_path / "resumed", shutil.move, []

    def stoppable(*arguments):
        moves.append(arguments)
        if len(moves) == 6:
            raise KeyboardInterrupt
        move(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "move", stoppable)
        if killed:
            patch.setattr(OutputFolder, "_finish", lambda _: None)
        assert "interrupted" in run("augment", data, saved, output, "--copies", 2)
    assert listed_files(output) <= written_files(output) and (output / ".partial").exists() == killed
    assert killed or len(listed_files(output)) == len(written_files(output)) == 4
    (output / "imagesTr" / ".0123.partial").touch()
    assert run("augment", data, saved, output, "--copies", 2) is None
    assert contents(output) == contents(tmp_path / "whole")
    assert sorted(path.name for path in output.iterdir()) == ["imagesTr", "labelsTr", "manifest.json"]


def test_a_second_run_on_a_folder_in_use_is_refused(run, data, saved, tmp_path):
    with OutputFolder.open(tmp_path / "out"):
        assert "Another run is writing" in run("augment", data, saved, tmp_path / "out", "--seed", 1, "--overwrite")
    assert not written_files(tmp_path / "out")
    assert run("augment", data, saved, tmp_path / "out", "--copies", 1) is None


def test_overwriting_with_images_alone_leaves_no_stale_label(run, data, saved, tmp_path):
    run("augment", data, saved, tmp_path / "out", "--copies", 2)
    arguments = (
        "augment",
        data / "imagesTr",
        saved,
        tmp_path / "out",
        "--copies",
        1,
        "--unlabelled",
        "keep",
        "--seed",
        1,
    )
    assert run(*arguments, "--overwrite") is None
    assert {path.name[7:11] for path in (tmp_path / "out" / "labelsTr").iterdir()} == {"aug2"}
    assert listed_files(tmp_path / "out") == written_files(tmp_path / "out")


def test_no_free_text_of_a_header_is_copied(run, data, saved, tmp_path):
    for path in data.glob("*/*"):
        image = nibabel.load(path)
        image = nibabel.Nifti1Image(np.asarray(image.dataobj), None, image.header)
        for field in ("descrip", "db_name", "aux_file", "intent_name", "data_type"):
            image.header[field] = b"Surname"
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Surname"))
        image.header.set_xyzt_units("mm")
        nibabel.save(image, path)
    assert run("augment", data, saved, tmp_path / "out", "--copies", 1) is None
    outputs = list((tmp_path / "out").glob("*/*"))
    assert len(outputs) == 6 and not any(b"Surname" in gzip.decompress(path.read_bytes()) for path in outputs)
    assert nibabel.load(outputs[0]).header.get_xyzt_units()[0] == "mm"


@pytest.mark.parametrize("folder", ["imagesTr", "labelsTr"])
def test_a_damaged_source_is_named(run, data, saved, tmp_path, folder):
    path = flip_a_bit(data / folder / "case_2.nii.gz")
    assert f"Could not read '{path}'" in run("augment", data, saved, tmp_path / "out", "--copies", 1)
    assert listed_files(tmp_path / "out") == written_files(tmp_path / "out")


def test_nothing_is_overwritten_unasked(run, data, saved, populations, tmp_path):
    arguments = "augment", data, saved, tmp_path / "out", "--copies", 1
    run(*arguments)
    before = contents(tmp_path / "out")
    assert "holds the originals" in run("augment", data, saved, data)
    assert "Pass --overwrite" in run(*arguments, "--seed", 1)
    write_nifti(populations[2][5]["label"], data / "labelsTr" / "case_3.nii.gz")
    assert "case_3_aug1.nii.gz' exists" in run(*arguments)
    assert contents(tmp_path / "out") == before
    assert run(*arguments, "--overwrite") is None
    assert {name for name, value in contents(tmp_path / "out").items() if value != before[name]} == {
        "manifest.json",
        "labelsTr/case_3_aug1.nii.gz",
    }


def test_a_missing_label_and_an_outlier_are_named(run, data, saved, case, tmp_path):
    (data / "labelsTr" / "case_2.nii.gz").unlink()
    assert "case_2.nii.gz' has no label" in run("augment", data, saved, tmp_path / "out")
    write_nifti(torch.ones_like(case["image"]), data / "imagesTr" / "case_1.nii.gz")
    assert run("augment", data, saved, tmp_path / "mild", "--unlabelled", "skip", "--copies", 1) is None
    assert len(listed_files(tmp_path / "mild")) == 4
    options = "--unlabelled", "skip", "--method", "eig"
    assert "case_1.nii.gz': no likeness" in run("augment", data, saved, tmp_path / "out", *options)
    assert {path.name[:6] for path in (tmp_path / "out").glob("*/*")} == {"case_3"}
    assert listed_files(tmp_path / "out") == written_files(tmp_path / "out")
    assert "cannot use a DeformationSpace" in run("augment", data, saved, tmp_path / "out", "--method", "paddit")
