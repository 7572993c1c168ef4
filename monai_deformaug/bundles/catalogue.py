"""The bundles and overlays that ship with the package, and how one is copied out."""

from __future__ import annotations

import json
import shutil
from importlib.metadata import distribution
from pathlib import Path

from monai.bundle import ConfigParser

from monai_deformaug.utils.arguments import checked_choice

_HERE = Path(__file__).parent
BUNDLES = {
    "pool": "few-shot segmentation with RandStatDeformd and the self-labelled pool",
    "stat": "few-shot segmentation with RandStatDeformd",
    "adveig": "few-shot segmentation with AdvEigAug",
    "paddit": "few-shot segmentation with PADDIT",
}
OVERLAYS = {
    "spleen": "an overlay that adds RandStatDeformd to the model zoo's spleen_ct_segmentation",
    "brats": "an overlay that adds RandStatDeformd to the model zoo's brats_mri_segmentation",
}


def copy_out(name: str, destination: Path) -> None:
    """Write a bundle as a new folder, or an overlay as a new file."""
    checked_choice("bundle", name, BUNDLES | OVERLAYS)
    if destination.exists() and (name in OVERLAYS or not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"'{destination}' exists. Give a new name.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    if name in OVERLAYS:
        shutil.copyfile(_HERE / "overlays" / f"{name}.json", destination)
        return
    shutil.copytree(_HERE / "few_shot", destination, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (destination / "LICENSE").write_text(
        distribution("monai-deformaug").read_text("licenses/LICENSE") or "Apache-2.0\n"
    )
    # The bundles differ in a few entries only, so one is shipped whole and the others as changes to it.
    if name != "stat":
        _update(destination / "configs" / "train.json", json.loads((_HERE / "overlays" / f"{name}.json").read_bytes()))
    _update(destination / "configs" / "metadata.json", {"name": BUNDLES[name][0].upper() + BUNDLES[name][1:]})


def _update(path: Path, changes: dict[str, object]) -> None:
    config = ConfigParser(json.loads(path.read_bytes()))
    config.update(changes)
    path.write_text(json.dumps(config.get(), indent=4) + "\n")
