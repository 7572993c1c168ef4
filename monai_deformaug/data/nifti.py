"""All that is particular to NIfTI and Analyze files."""

from __future__ import annotations

import gzip
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from monai.data import to_affine_nd

from monai_deformaug.spatial.resampling import require_size

SUFFIXES = (".nii", ".nii.gz", ".hdr")
WRITTEN_SUFFIX = ".nii.gz"
# The numbers that give voxels their place and meaning. Free text and extensions can name a patient.
_KEPT_FIELDS = (
    *("pixdim", "xyzt_units", "dim_info", "toffset", "intent_code", "cal_min", "cal_max", "qform_code", "sform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z"),
)


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((*SUFFIXES, ".hdr.gz", ".img", ".img.gz"))


def files_of(path: Path) -> list[Path]:
    """The file, and the voxels that lie beside it if it is a header."""
    voxels = path.with_suffix(".IMG" if path.suffix == ".HDR" else ".img")
    return [path, voxels] if path.suffix.lower() == ".hdr" else [path]


def verify(path: Path) -> None:
    """Refuse what nibabel would misread.

    It allocates whatever a header claims, and stops reading before gzip's checksum.
    """
    image: Any = nibabel.load(path)
    shape, dtype = image.shape, image.get_data_dtype()
    if dtype.kind == "c":
        raise ValueError("its voxels are complex; save their magnitude instead")
    require_size(shape[:3], "it")
    needed = image.dataobj.offset + math.prod(shape) * dtype.itemsize
    voxels = image.file_map["image"].filename
    with (gzip.open if voxels.lower().endswith(".gz") else open)(voxels, "rb") as file:
        held = file.seek(0, os.SEEK_END)  # in a compressed file this reads to the end, and so checks the checksum
    if held < needed:
        raise ValueError(f"its header claims {shape} voxels, which take {needed:,} bytes, but it holds only {held:,}")


def unit_mm(header: Mapping[str, Any]) -> float:
    """The unit of length that a header declares, or 1."""
    return {1: 1000.0, 3: 0.001}.get(int(header.get("xyzt_units", 0)) % 8, 1.0)


def require_name(name: str) -> None:
    if not name.lower().endswith((".nii", ".nii.gz")):
        raise ValueError(f"path is '{name}', but must end in .nii or .nii.gz.")


def encode(values: np.ndarray, affine: np.ndarray, name: str, description: str = "") -> bytes:
    """The file ``name`` for values ``(C, *shape)``, with an affine in mm."""
    require_name(name)
    # The first three axes are kept for space.
    stored = values[0] if len(values) == 1 else np.moveaxis(values, 0, -1).reshape(*(*values.shape[1:], 1)[:3], -1)
    image = nibabel.Nifti1Image(stored, to_affine_nd(3, affine), dtype=stored.dtype)
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description
    return bytes_of(image, name)


class StoredVoxels:
    """A file's own numbers ``(C, *shape)``, before scaling, so that a copy keeps its dtype and scaling exactly."""

    def __init__(self, path: str, shape: tuple[int, ...]) -> None:
        source: Any = nibabel.load(path)
        self._source = source
        self.values = np.moveaxis(np.asarray(source.dataobj.get_unscaled()).reshape(*shape, -1), -1, 0)

    def encode(self, values: np.ndarray, suffix: str) -> bytes:
        """Other values with the source's geometry. Always NIfTI-1 in one file, which every tool reads."""
        source, stored = self._source, np.moveaxis(values, 0, -1).reshape(self._source.shape)
        header = nibabel.Nifti1Header()
        header.set_data_dtype(stored.dtype)
        header.set_data_shape(stored.shape)
        has_forms = isinstance(source, nibabel.Nifti1Pair)
        for field in _KEPT_FIELDS if has_forms else ():
            header[field] = source.header[field]
        image = nibabel.Nifti1Image(stored, None if has_forms else source.affine, header)
        image.header.set_slope_inter(source.dataobj.slope, source.dataobj.inter)
        return bytes_of(image, suffix)


def bytes_of(image: nibabel.Nifti1Image, name: str) -> bytes:
    return gzip.compress(image.to_bytes(), 1, mtime=0) if name.lower().endswith(".gz") else image.to_bytes()
