"""Folders as users have them."""

import json
import unicodedata
from pathlib import Path

import pytest

from monai_deformaug.data.folders import listed_cases


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def names(folder):
    def short(value):
        return list(map(short, value)) if isinstance(value, list) else Path(value).name

    return [[short(value) for value in case.values()] for case in listed_cases(folder)["training"]]


def test_names_match_whatever_their_case_accents_and_suffix(tmp_path):
    decomposed = unicodedata.normalize("NFD", "josé b.nii")
    touch(tmp_path, "ImagesTR/A.NII.GZ", "ImagesTR/._A.NII.GZ", "ImagesTR/José B.hdr", "ImagesTR/José B.img")
    touch(tmp_path, "ImagesTR/c.nii", "labelstr/a.nii", f"labelstr/{decomposed}")
    assert names(tmp_path) == [["A.NII.GZ", "a.nii"], ["José B.hdr", decomposed], ["c.nii"]]
    touch(tmp_path, "ImagesTR/c.nii.gz")
    with pytest.raises(ValueError, match="name the same case"):
        names(tmp_path)


@pytest.mark.parametrize(
    "datalist",
    [
        {"channel_names": {}},
        {"training": [{"image": f"./imagesTr/{n}.nii", "label": f"./labelsTr/{n}.nii"} for n in "ab"]},
    ],
)
def test_nnunet_channels_are_one_case(tmp_path, datalist):
    touch(tmp_path, *(f"imagesTr/{n}_000{c}.nii" for n in "ab" for c in "01"), "labelsTr/a.nii", "labelsTr/b.nii")
    (tmp_path / "dataset.json").write_text(json.dumps(datalist))
    assert names(tmp_path) == [[[f"{n}_0000.nii", f"{n}_0001.nii"], f"{n}.nii"] for n in "ab"]


def test_cases_that_are_numbered_from_zero_are_not_channels(tmp_path):
    touch(tmp_path, *(f"scan_000{number}.nii" for number in range(4)))
    assert len(names(tmp_path)) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_datalist_as_windows_editors_save_it(tmp_path, encoding):
    touch(tmp_path, "imagesTr/é.nii", "labelsTr/é.nii")
    cases = [{"image": ".\\ImagesTr\\É.nii", "label": "labelsTr\\é.nii"}, {"image": "imagesTr/._é.nii"}]
    text = json.dumps({"training": cases}, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    (tmp_path / "dataset.json").write_bytes(text.encode(encoding))
    assert all(Path(path).exists() for path in listed_cases(tmp_path)["training"][0].values())
    assert len(names(tmp_path)) == 1
    (tmp_path / "dataset.json").write_bytes(text.encode("cp1252"))
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        names(tmp_path)
