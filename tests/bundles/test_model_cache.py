from pathlib import Path

import pytest
from monai.data import Dataset, NibabelReader
from monai.transforms import LoadImage, LoadImaged, NormalizeIntensity, NormalizeIntensityd, ScaleIntensity

from monai_deformaug import DeformationSpace, fit_once
from tests.support import write_decathlon, write_nifti


def test_a_fit_is_reused_until_the_data_or_a_setting_changes(populations, tmp_path, monkeypatch):
    files = [write_nifti(case["image"], tmp_path / f"{n}.nii") for n, case in enumerate(populations[2][:3])]
    original, fits = DeformationSpace.fit, []
    monkeypatch.setattr(
        DeformationSpace, "fit", lambda *given, **options: fits.append(1) or original(*given, **options)
    )

    def fits_after(transform=NormalizeIntensity, steps=1):
        assert len(fit_once("space", files, tmp_path / "models", transform(), {"steps": steps, "progress": False})) == 3
        return len(fits)

    assert [fits_after(), fits_after(), fits_after(steps=2), fits_after(ScaleIntensity), fits_after()] == [
        1,
        1,
        2,
        3,
        3,
    ]
    write_nifti(populations[2][5]["image"], files[2])
    assert fits_after() == 4 == len(list((tmp_path / "models").iterdir()))


@pytest.mark.parametrize("form", ["folder", "dicts", "other key", "arrays", "generator", "dataset", "slice folders"])
def test_it_takes_whatever_fit_takes(populations, tmp_path, form):
    def arguments(cases):
        folder = write_decathlon(cases, tmp_path / "data")
        files, options = sorted((folder / "imagesTr").iterdir()), {"steps": 1, "progress": False}
        series = [write_nifti(case["image"], tmp_path / str(n) / "slice.nii").parent for n, case in enumerate(cases)]
        images, transform = {
            "folder": (str(folder), None),
            "dicts": ([{"image": file, "site": "north"} for file in files], NormalizeIntensityd("image")),
            "other key": ([{"img": file} for file in files], LoadImaged("img")),
            "arrays": ([case["image"].numpy() for case in cases], None),
            "generator": ((case["image"] for case in cases), None),
            "dataset": (Dataset(files, LoadImage(ensure_channel_first=True)), None),
            "slice folders": (series, LoadImage(SeriesReader(), ensure_channel_first=True)),
        }[form]
        return images, tmp_path / "models", transform, options | ({"image_keys": "img"} if form == "other key" else {})

    saved = []
    for cases in (populations[2][:3], populations[2][:3], [*populations[2][:2], populations[2][3]]):
        assert len(fit_once("space", *arguments(cases))) == 3
        saved.append(len(list((tmp_path / "models").iterdir())))
    assert saved == [1, 1, 2]


class SeriesReader(NibabelReader):
    """Reads a folder as one image, as MONAI's DICOM readers do."""

    def read(self, data, **options):
        return super().read([Path(folder, "slice.nii") for folder in data], **options)
