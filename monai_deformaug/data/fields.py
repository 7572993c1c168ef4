"""Displacement fields as ITK and ANTs store them: a NIfTI image of vectors in mm, on the fixed image's grid."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import to_affine_nd

from monai_deformaug.data import nifti
from monai_deformaug.data.files import PathLike, write_file
from monai_deformaug.data.reading import Reader
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import Grid, apply_affine, apply_linear, per_component

# ITK's world runs left, posterior and superior, and it leaves vectors in that unless their intent says otherwise.
_TO_LPS = (-1.0, -1.0, 1.0)
_DISPLACEMENT_IN_RAS = 1006


def save_field(deformation: Deformation, path: PathLike) -> None:
    nifti.require_name(str(path))
    fixed, moving, moves = deformation.output_grid, deformation.input_grid, deformation.displacement.detach().cpu()
    # As the sum of two small parts, since far from the origin float32 would lose a difference of positions.
    vectors = apply_linear(moving.axes, moves) + apply_affine(moving.affine - fixed.affine, fixed.indices(moves))
    vectors = (vectors * per_component(_TO_LPS[: fixed.ndim], vectors, fixed.ndim)).movedim(0, -1)
    affine = to_affine_nd(3, fixed.affine).numpy()
    image = nibabel.Nifti1Image(vectors.reshape(*(*fixed.shape, 1)[:3], 1, -1).float().numpy(), affine)
    image.set_qform(affine, 1)
    image.set_sform(affine, 1)
    image.header.set_xyzt_units("mm")
    image.header.set_intent("vector")
    write_file(path, nifti.bytes_of(image, str(path)))


def load_field(path: PathLike, moving: Any) -> Deformation:
    try:
        nifti.verify(Path(path))
        image: Any = nibabel.load(path)
    except (nibabel.filebasedimages.ImageFileError, gzip.BadGzipFile, EOFError, ValueError) as error:
        raise ValueError(f"Could not read '{path}' as a NIfTI file: {error}") from error
    ndim = image.shape[-1]
    if len(image.shape) != 5 or ndim not in (2, 3) or set(image.shape[ndim:4]) != {1}:
        raise ValueError(
            f"'{path}' has shape {image.shape}, but a displacement field has (X, Y, Z, 1, 3) or (X, Y, 1, 1, 2)."
        )
    rows = [*range(ndim), 3]
    fixed = Grid(image.shape[:ndim], image.affine[rows][:, rows])
    source = (
        fixed
        if moving is None
        else moving
        if isinstance(moving, Grid)
        else Reader(None, "image")(moving, "moving").grid
    )
    if source.ndim != ndim:
        raise ValueError(f"'{path}' is a {ndim}D field, but moving is {source.ndim}D.")
    vectors = torch.from_numpy(image.get_fdata(dtype=np.float32)).reshape(*fixed.shape, ndim).movedim(-1, 0)
    signs = torch.tensor([1.0] * 3 if image.header["intent_code"] == _DISPLACEMENT_IN_RAS else _TO_LPS)[:ndim]
    field = apply_linear(source.inverse_affine[:-1, :-1] * signs, vectors)
    return Deformation(field, fixed, source, source.inverse_affine @ fixed.affine)
