"""Which of MONAI's readers and writers serves each kind of file."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import ITKWriter, MetaTensor, PILWriter
from monai.transforms import LoadImage

from monai_deformaug.data import nifti
from monai_deformaug.data.images import PICTURE_SUFFIXES, complete_slice_affine

# What each is written as: a header and its voxels become one file.
_ITK_SUFFIXES = {".nrrd": ".nrrd", ".nhdr": ".nrrd", ".mha": ".mha", ".mhd": ".mha"}
_LOSSLESS_PICTURES = (".png", ".tif", ".tiff", ".bmp")
SUFFIXES = (*nifti.SUFFIXES, *_ITK_SUFFIXES, *_LOSSLESS_PICTURES, ".jpg", ".jpeg", ".dcm")
NAMES = "NIfTI, NRRD, MetaImage, PNG, TIFF and JPEG files and folders of DICOM slices"


def is_dicom(path: Path) -> bool:
    """By its mark, since scanners often give the files no suffix."""
    if not path.is_file() or path.name.startswith(".") or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or path.suffix.lower() == ".dcm"


def is_dicom_series(path: Path) -> bool:
    return path.is_dir() and any(map(is_dicom, sorted(path.iterdir())))


def load(paths: Sequence[Path], channel_first: bool = True, keep_dtype: bool = False) -> MetaTensor:
    """One image, from its file or from a file for each channel."""
    reader = _reader_for(paths[0])
    if reader == "ITKReader" and not find_spec("itk"):
        raise ModuleNotFoundError("its format needs ITK, which pip install 'monai-deformaug[itk]' adds")
    for folder in filter(Path.is_dir, paths):
        _require_one_series(folder)
    return _loader(reader, channel_first, keep_dtype)(list(paths) if len(paths) > 1 else paths[0])


def written_suffix(source: str | Path) -> str:
    """The source's own format where that can be written exactly, and NIfTI otherwise."""
    suffix = "" if Path(source).is_dir() else Path(source).suffix.lower()
    return suffix if suffix in _LOSSLESS_PICTURES else _ITK_SUFFIXES.get(suffix, nifti.WRITTEN_SUFFIX)


def encode(values: np.ndarray, affine: np.ndarray, suffix: str, description: str = "") -> bytes:
    """A file for values ``(C, *shape)``. Nothing but the geometry comes from any source's header."""
    affine = complete_slice_affine(torch.tensor(affine), values.shape[1:]).numpy()
    if suffix.startswith(".nii"):
        return nifti.encode(values, affine, suffix, description)
    if suffix in PICTURE_SUFFIXES and values.ndim == 3:
        writer: Any = PILWriter(values.dtype, scale=None)
        writer.set_data_array(values, channel_dim=0)
    else:
        writer = ITKWriter(values.dtype)
        writer.set_data_array(values, channel_dim=0)
        writer.set_metadata({"affine": affine}, resample=False)
    with tempfile.TemporaryDirectory() as folder:
        writer.write(
            str(path := Path(folder, f"image{suffix}")), **({"compression": True} if suffix in _ITK_SUFFIXES else {})
        )
        return path.read_bytes()


def encode_whole_numbers(values: np.ndarray, affine: np.ndarray, suffix: str, description: str = "") -> bytes:
    dtype = next(kind for kind in (np.uint8, np.uint16, np.int32) if (values.astype(kind) == values).all())
    return encode(values.astype(dtype), affine, suffix, description)


class StoredImage:
    """A file's own numbers ``(C, *shape)``, to write others with its geometry and dtype."""

    def __init__(self, path: str, shape: tuple[int, ...]) -> None:
        self._nifti = nifti.StoredVoxels(path, shape) if nifti.is_nifti(Path(path)) else None
        if self._nifti is None:
            image = load([Path(path)], keep_dtype=True)
            self.values, self._affine = image.numpy(), image.affine.numpy()
            if self.values.dtype in (np.int32, np.int64):  # MONAI widens unsigned numbers as it makes a tensor
                reader = _loader(_reader_for(Path(path)), True, True).readers[0]
                self.values = self.values.astype(reader.get_data(reader.read(path))[0].dtype.name)
        else:
            self.values = self._nifti.values

    def encode(self, values: np.ndarray, suffix: str) -> bytes:
        return encode(values, self._affine, suffix) if self._nifti is None else self._nifti.encode(values, suffix)


def _reader_for(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in (".tif", ".tiff"):
        import PIL.Image  # only to count its pages, since PILReader would take the first for the whole

        with PIL.Image.open(path) as picture:
            return "PILReader" if getattr(picture, "n_frames", 1) == 1 else "ITKReader"
    if suffix in PICTURE_SUFFIXES:
        return "PILReader"
    if suffix in (".npy", ".npz"):
        return "NumpyReader"
    return "ITKReader" if suffix in _ITK_SUFFIXES or path.is_dir() or is_dicom(path) else "NibabelReader"


@cache
def _loader(reader: str, channel_first: bool, keep_dtype: bool) -> LoadImage:
    loader = LoadImage(reader, ensure_channel_first=channel_first, dtype=None if keep_dtype else np.float32)
    del loader.readers[:-1]  # or a damaged file would be tried with every other reader, and its error lost
    return loader


def _require_one_series(folder: Path) -> None:
    """ITK would take the first of several in silence."""
    import itk

    names = itk.GDCMSeriesFileNames.New()
    names.SetUseSeriesDetails(True)
    names.SetDirectory(str(folder))
    if (count := len(names.GetSeriesUIDs())) != 1:
        raise ValueError(f"it holds {count} DICOM series, but needs exactly one; give each scan its own folder")
