import gzip
import re
from functools import partial

import nibabel
import numpy as np
import pytest
from monai.data import Dataset
from monai.transforms import LoadImaged

from monai_deformaug import DeformationSpace
from monai_deformaug.bundles import Plan
from monai_deformaug.data.reading import Reader
from tests.support import flip_a_bit, real_data, write_decathlon


def write(path, values, image_class=nibabel.Nifti1Image, **header):
    image = image_class(values, np.diag([-2.0, 3, 4, 1]), **header)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("plain.nii", "f4", {}),
        ("UPPER CASE é.NII.GZ", "u2", {}),
        ("big_endian.nii", ">i2", {"header": nibabel.Nifti1Header(endianness=">")}),
        ("second.nii", "f8", {"image_class": nibabel.Nifti2Image}),
        ("pair.hdr", "i1", {"image_class": nibabel.Nifti1Pair}),
    ],
)
def test_files_as_tools_save_them(tmp_path, name, dtype, options):
    values = np.arange(120).reshape(4, 5, 6)
    image = Reader(None, "image")(write(tmp_path / name, values.astype(dtype), **options), "scan")
    np.testing.assert_array_equal(image.values[0], values)
    assert image.grid.spacing_mm == (2, 3, 4)


@pytest.mark.parametrize("dtype", ["c8", [("R", "u1"), ("G", "u1"), ("B", "u1")]], ids=["complex", "RGB"])
def test_files_that_are_not_real_numbers_are_refused(tmp_path, dtype):
    with pytest.raises(ValueError, match=r"Could not read.*odd\.nii"):
        Reader(None, "image")(write(tmp_path / "odd.nii", np.zeros((4, 5, 6), dtype)), "scan")


def test_a_coronal_slice_keeps_its_spacing(tmp_path):
    affine = np.array([[2.0, 0, 0, 0], [0, 0, 5, 0], [0, 3, 0, 0], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(np.ones((9, 9), "f4"), affine), tmp_path / "slice.nii")
    np.testing.assert_allclose(
        Reader(None, "image")(tmp_path / "slice.nii", "scan").grid.axes, [[2, 0], [0, 3]], atol=1e-9
    )


def test_public_samples_read_as_nibabel_reads_them():
    paths = [p for p in real_data("nifti_samples").rglob("*") if p.suffix in (".nii", ".gz", ".hdr")]
    for path in (p for p in paths if not p.name.startswith(("rgb", "complex", "functional"))):
        expected = nibabel.load(path).get_fdata()
        values = Reader(None, "image")(path, "scan").values
        np.testing.assert_allclose(values.movedim(0, -1).reshape(expected.shape), expected, rtol=1e-6)
    assert len(paths) > 15


@pytest.mark.parametrize("route", ["folder", "own loader", "dataset", "bundle"])
def test_a_flipped_bit_is_an_error_that_names_the_file(populations, tmp_path, route):
    files = [{"image": path} for path in sorted(write_decathlon(populations[2][:3], tmp_path).glob("imagesTr/*"))]
    flip_a_bit(files[1]["image"])
    fit, load = partial(DeformationSpace.fit, steps=1, progress=False), LoadImaged("image", ensure_channel_first=True)
    with pytest.raises((ValueError, RuntimeError)) as raised:
        {
            "folder": lambda: fit(tmp_path),
            "own loader": lambda: fit(files, transform=load),
            "dataset": lambda: fit(Dataset(files, load)),
            "bundle": lambda: Plan((4, 4), (16, 16), 1, 4).preprocessing()(files[1]),
        }[route]()
    assert re.search(r"case_2\.nii\.gz.*CRC", f"{raised.value} {raised.value.__cause__}")


@pytest.mark.parametrize("name", ["small.nii", "small.nii.gz"])
@pytest.mark.parametrize(("size", "message"), [(800, r"claims \(800, 800, 800\) voxels"), (30_000, "the limit is")])
def test_a_header_that_claims_more_than_its_file_holds_is_refused_unread(tmp_path, monkeypatch, name, size, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape((size,) * 3)
    content = header.binaryblock + bytes(1000)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    monkeypatch.delattr(nibabel.arrayproxy.ArrayProxy, "__array__")
    with pytest.raises(ValueError, match=rf"small\.nii.*{message}"):
        Reader(None, "image")(tmp_path / name, "scan")


def test_the_first_axis_of_an_array_is_its_channels_whatever_its_size():
    read = Reader(None, "image")
    assert read(np.ones((12, 20, 20)), "scan").shape == (20, 20)
    with pytest.raises(ValueError, match=r"first axis counts as channels.*array\[None\]"):
        read(np.ones((17, 20, 20)), "scan")


@pytest.mark.parametrize("slices", [1, 12, 17])
def test_a_volume_that_a_transform_loads_without_a_channel_stays_a_volume(tmp_path, slices):
    path = write(tmp_path / "scan.nii", np.ones((slices, 20, 20), "f4"))
    assert Reader(LoadImaged("image"), "image")(path, "scan").shape == (slices, 20, 20)
