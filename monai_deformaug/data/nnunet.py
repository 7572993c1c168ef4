"""Completes a folder of samples or model-made labels as an nnU-Net data set."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_deformaug.data.files import digest_of, write_file
from monai_deformaug.data.folders import MODEL_LABELLED, DataDict, case_name, dataset_description, image_files, stem_of

_COPY = re.compile(r"(_aug\d+)+$")
_NUM_FOLDS = 5


@dataclass(frozen=True)
class NnUNetDataset:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> NnUNetDataset | None:
        description = dataset_description(folder)
        return cls(folder, description) if {"channel_names", "file_ending"} <= description.keys() else None

    @property
    def suffix(self) -> str:
        return self.description["file_ending"]

    def files_of(self, case: DataDict, name: str) -> dict[str, str]:
        """The file of each channel and of the label, by the name that it has in a data set."""
        images = case["image"] if isinstance(case["image"], list) else [case["image"]]
        files = {f"imagesTr/{name}_{number:04}{self.suffix}": file for number, file in enumerate(images)}
        return files | ({f"labelsTr/{name}{self.suffix}": case["label"]} if "label" in case else {})

    def require_no_clash(self, cases: Sequence[DataDict], new_names: Collection[str]) -> None:
        if clash := next((name for name in map(case_name, cases) if name in new_names), None):
            raise ValueError(f"'{self.folder}' already has a case named {clash}. Start from the data set without them.")

    def copy_originals(self, cases: Sequence[DataDict], output: Path, overwrite: bool) -> None:
        """Nothing is copied if any would replace another file."""
        files = {output / to: Path(file) for case in cases for to, file in self.files_of(case, case_name(case)).items()}
        files = {to: file for to, file in files.items() if not to.exists() or digest_of([to]) != digest_of([file])}
        if not overwrite and (taken := next(filter(Path.exists, files), None)):
            raise FileExistsError(f"'{taken}' exists, and is not the data set's own. Give another folder.")
        for to, file in files.items():
            write_file(to, file.read_bytes())

    def complete(self, output: Path) -> None:
        """Write ``dataset.json`` and the folds, for every case that ``output`` has a label of."""
        names = [stem_of(path) for path in image_files(output / "labelsTr")]
        description = {key: value for key, value in self.description.items() if key != "dataset"}
        write_file(output / "dataset.json", json.dumps(description | {"numTraining": len(names)}, indent=4).encode())
        write_file(output / "splits_final.json", json.dumps(self._folds(names), indent=1).encode())

    def _folds(self, names: list[str]) -> list[dict[str, list[str]]]:
        """Only true originals are validated on, and their copies then stay out of training."""
        originals = sorted(name for name in names if _origin(name) == name)
        if (self.folder / "splits_final.json").exists():
            folds = json.loads((self.folder / "splits_final.json").read_bytes())
            held_out = [[name for name in fold["val"] if name in originals] for fold in folds]
            # The user's own folds may leave a case out of both sides, for instance as another scan of one patient.
            barred = [set(originals) - set(fold["train"]) for fold in folds]
        else:
            random.Random(0).shuffle(originals)
            held_out = [originals[fold::_NUM_FOLDS] for fold in range(min(_NUM_FOLDS, len(originals)))]
            barred = list(map(set, held_out))
        return [
            {"train": [name for name in names if _origin(name) not in {*out, *val}], "val": sorted(val)}
            for val, out in zip(held_out, barred)
        ]


def _origin(name: str) -> str:
    return _COPY.sub("", name).removesuffix(MODEL_LABELLED)
