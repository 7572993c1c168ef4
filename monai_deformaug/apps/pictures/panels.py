"""Shows what a transform's draws do to one case."""

from __future__ import annotations

import io
from collections.abc import Hashable, Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from monai_deformaug.apps.pictures.view import View
from monai_deformaug.data.images import Image
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.draw import Draw


class Picture(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def png(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()

    _repr_png_ = png


class Panels:
    """``case`` has an ``"image"`` and perhaps a ``"label"``, whatever the transform calls them."""

    def __init__(self, transform: RandDeformd, case: Mapping[Hashable, Any], plane: str | None = None) -> None:
        image_key, *others = transform.roles.image_keys
        if others:
            raise ValueError(f"method has the image keys {[image_key, *others]}. Give a transform with one.")
        self.transform, self.case, self._plane = transform, case, plane
        self._keys = {"image": image_key, "label": transform.roles.label_key}
        self._data = {key: case[name] for name, key in self._keys.items() if name in case and key is not None}
        self.image = Image.of(case["image"], "image")

    def draw(self) -> Draw:
        return self.transform.draw(self._data)

    def show(self, axes: Axes, draw: Draw, title: str) -> View:
        """The sample, with its label's contours and the deformed grid."""
        sample, deformation = self.transform.apply(draw, self._data), draw.deformation
        image, label = sample[self._keys["image"]], sample.get(self._keys["label"])
        grid = self.transform.get_case(self._data).grid if deformation is None else deformation.output_grid
        view = View(grid, label, self._plane, self.image.is_picture)
        view.image(axes, image, self.image.values if image.shape == self.image.values.shape else None)
        if deformation is not None:
            view.grid_lines(axes, deformation)
        if label is not None:
            view.contours(axes, label)
        axes.set_title(title)
        return view
