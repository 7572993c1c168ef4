"""Draws samples of a few cases beside their deformation grids."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_deformaug.apps.pictures.panels import Panels, Picture
from monai_deformaug.data.files import write_file
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.draw import Draw


def save_samples(cases: Sequence[dict[Any, Any]], augment: RandDeformd, path: Path, count: int = 5) -> None:
    """One row for each case: the original and then ``count`` samples."""
    figure = Picture(figsize=(2 * (count + 1), 2 * len(cases) + 0.3), layout="constrained")
    for number, (row, case) in enumerate(zip(figure.subplots(len(cases), count + 1, squeeze=False), cases)):
        panels = Panels(augment, case)
        for column, axes in enumerate(row):
            title = f"sample {column}" if column else "labelled image"
            panels.show(axes, panels.draw() if column else Draw(), "" if number else title)
    write_file(path, figure.png())
