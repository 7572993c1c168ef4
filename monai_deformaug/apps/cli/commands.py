"""``fit``, ``check``, ``preview``, ``register`` and ``bundle``."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from monai_deformaug.apps.pictures.preview import preview
from monai_deformaug.bundles.catalogue import BUNDLES, OVERLAYS, copy_out
from monai_deformaug.data import formats, nifti
from monai_deformaug.data.files import write_file
from monai_deformaug.data.folders import stem_of
from monai_deformaug.data.images import PICTURE_SUFFIXES
from monai_deformaug.data.reading import read_case
from monai_deformaug.paddit.template import PADDITTemplate
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.utils.process_group import process_rank


def fit(folder: Path, output: Path, model: str, overwrite: bool, **options: Any) -> None:
    _require_free(output, overwrite)
    under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ
    if under_torchrun:
        dist.init_process_group("gloo")
        if options["device"] is None and torch.cuda.is_available():
            options["device"] = f"cuda:{os.environ['LOCAL_RANK']}"
    options["distributed"] = under_torchrun
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    fitted: DeformationSpace | PADDITTemplate
    if model == "paddit":
        fitted = PADDITTemplate.fit(folder, checkpoint=checkpoint, **options)
    else:
        fitted = DeformationSpace.fit(folder, model=model, checkpoint=checkpoint, **options)
    if process_rank() == 0:
        fitted.save(output)
        checkpoint.unlink(missing_ok=True)
        print(f"Saved {fitted} to '{output}'.")
    if under_torchrun:
        dist.destroy_process_group()


def save_preview(model: Path, image: list[Path], output: Path, overwrite: bool, **options: Any) -> None:
    _require_free(output, overwrite)
    write_file(output, preview(model, image, **options).png())
    print(f"Saved '{output}'.")


def check(folder: Path, model: Path, output: Path, overwrite: bool) -> None:
    _require_free(output, overwrite)
    found = DeformationSpace.load(model).check(folder)
    print(found)
    found.save(output)
    print(f"Saved '{output}'.")


def register(
    model: Path, moving: Path, fixed: Path, field: Path, label: Path | None, overwrite: bool, **options: Any
) -> None:
    nifti.require_name(field.name)
    given = {"image": moving} | ({"label": label} if label else {})
    suffix, data = formats.written_suffix(fixed), read_case(given, None)
    outputs = {key: field.with_name(f"{stem_of(field)}_{key}{suffix}") for key in given}
    for path in (field, *outputs.values()):
        _require_free(path, overwrite)
    target = read_case({"image": fixed}, None)["image"]
    deformation = DeformationSpace.load(model).register(data["image"], target, **options)
    deformation.save(field)
    image, affine = deformation.warp(data["image"], padding_mode="background").numpy(), target.affine.numpy()
    if suffix in PICTURE_SUFFIXES:
        write_file(outputs["image"], formats.encode_whole_numbers(image.round(), affine, suffix))
    else:
        write_file(outputs["image"], formats.encode(image, affine, suffix))
    if label:
        moved = deformation.warp(data["label"], "label", "zeros").numpy()
        write_file(outputs["label"], formats.encode_whole_numbers(moved, affine, suffix))
    print("Saved", ", ".join(f"'{path}'" for path in (field, *outputs.values())) + ".")


def bundle(name: str | None, destination: Path | None) -> None:
    if name is None:
        print("\n".join(f"{name:8}{summary}" for name, summary in (BUNDLES | OVERLAYS).items()))
        return
    destination = destination or Path(f"deformaug_{name}.json" if name in OVERLAYS else name)
    copy_out(name, destination)
    print(f"Wrote '{destination}'.")
    if name in BUNDLES:
        print("In it, run: python -m monai.bundle run --config_file configs/train.json --dataset_dir YOUR_FOLDER")


def _require_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"'{path}' is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"'{path}' exists. Pass --overwrite, or give a new name.")
