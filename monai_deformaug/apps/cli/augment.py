"""``augment``: writes deformed copies of images and labels, for trainers outside MONAI."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple

from monai_deformaug.apps.catalogue import load_model, transform_for
from monai_deformaug.apps.cli.output_folder import OutputFolder, require_apart
from monai_deformaug.data import formats
from monai_deformaug.data.files import digest_of
from monai_deformaug.data.folders import DataDict, case_name, labelled_and_not, stem_of
from monai_deformaug.data.nnunet import NnUNetDataset
from monai_deformaug.data.reading import read_case
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.utils.arguments import checked_integer
from monai_deformaug.utils.progress import ProgressBar


@dataclass(frozen=True)
class Sample:
    """``files`` maps each file to write, below the output folder, to the one that it is warped from."""

    name: str
    seed: int
    files: dict[str, str]
    settings: dict[str, str]

    @property
    def entry(self) -> dict[str, Any]:
        """All that the sample depends on."""
        sources = {file: Path(source).name for file, source in self.files.items()}
        return {"seed": self.seed, "files": sources} | self.settings


def augment(
    folder: Path,
    model: Path,
    output: Path,
    labels: Path | None,
    method: str | None,
    copies: int,
    seed: int,
    unlabelled: str,
    overwrite: bool,
) -> None:
    transform = transform_for(load_model(model), method)
    cases, nnunet = _cases(folder, labels, unlabelled), NnUNetDataset.at(folder)
    if nnunet and unlabelled == "keep":
        raise ValueError("nnU-Net needs a label for every case. Pass --unlabelled skip, or use the label command.")
    require_apart(output, folder, cases)
    settings = {"transform": type(transform).__name__, "model_sha256": digest_of([model])}
    wanted = [_samples(case, checked_integer("--copies", copies, 1), seed, settings, nnunet) for case in cases]
    entries = {sample.name: sample.entry for samples in wanted for sample in samples}
    if len(entries) < len(cases) * copies:
        raise ValueError("Two cases have the same file name, so their samples would too. Rename one.")
    outliers, written = [], 0
    with OutputFolder.open(output) as destination:
        if nnunet:
            nnunet.require_no_clash(cases, entries)
            nnunet.copy_originals(cases, output, overwrite)
        planned = destination.plan(entries, overwrite)
        for case, samples in zip(ProgressBar(cases, "Augmenting", unit="case"), wanted):
            missing = [sample for sample in samples if sample.name in planned]
            if missing and not _write(case, missing, transform, destination):
                outliers.append(f"'{ensure_tuple(case['image'])[0]}'")
            else:
                written += len(missing)
        if nnunet:
            nnunet.complete(output)
    print(f"Wrote {written} samples to '{output}'.")
    if outliers:
        raise ValueError(
            f"No samples were made of {', '.join(outliers)}: no likeness to the model's pool. Fit to them."
        )


def _cases(folder: Path, labels: Path | None, unlabelled: str) -> list[DataDict]:
    cases, bare = labelled_and_not(folder, labels)
    if bare and unlabelled == "error":
        more = f" and {len(bare) - 1} more have" if len(bare) > 1 else " has"
        raise ValueError(
            f"'{ensure_tuple(bare[0]['image'])[0]}'{more} no label of the same name. "
            "Give --labels, or pass --unlabelled skip or --unlabelled keep."
        )
    cases += bare if unlabelled == "keep" else []
    if not cases:
        raise ValueError(f"'{folder}' has no image to augment. {formats.NAMES} count.")
    return cases


def _samples(
    case: DataDict, copies: int, seed: int, settings: dict[str, str], nnunet: NnUNetDataset | None
) -> list[Sample]:
    images, has_channels, samples = ensure_tuple(case["image"]), isinstance(case["image"], list), []
    settings = {"source_sha256": digest_of([*images, *([case["label"]] if "label" in case else [])])} | settings
    for name in (f"{case_name(case)}_aug{copy}" for copy in range(1, copies + 1)):
        stems = {f"imagesTr/{name}{f'_{n:04}' * has_channels}": file for n, file in enumerate(images)}
        stems |= {f"labelsTr/{name}": case["label"]} if "label" in case else {}
        files = {stem + formats.written_suffix(file): file for stem, file in stems.items()}
        files = nnunet.files_of(case, name) if nnunet else files
        # From the name, so that a sample does not depend on which others are made.
        own_seed = int.from_bytes(hashlib.sha256(json.dumps([seed, name]).encode()).digest()[:4], "big")
        samples.append(Sample(name, own_seed, files, settings))
    return samples


def _write(case: DataDict, samples: list[Sample], transform: RandDeformd, destination: OutputFolder) -> bool:
    """False if the image is an outlier, and the method has nothing for those."""
    data = read_case({key: case[key] for key in ("image", "label") if key in case}, None)
    voxels = {
        source: formats.StoredImage(source, tuple(data["image"].shape[1:])) for source in samples[0].files.values()
    }
    for sample in samples:
        draw, contents = transform.set_random_state(sample.seed).draw(data), {}
        if draw.details["outcome"] == "outlier" and draw.deformation is None:
            return False
        for file, source in sample.files.items():
            key = "image" if file.startswith("images") else "label"
            values = transform.apply(draw, {key: voxels[source].values})[key].numpy()
            contents[file] = voxels[source].encode(values, Path(file).name.removeprefix(stem_of(file)))
        destination.add(sample.name, sample.entry, contents)
    return True
