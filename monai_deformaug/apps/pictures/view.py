"""One slice of a grid, drawn the way that the world's axes run and in true proportion."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from nibabel.orientations import apply_orientation, io_orientation
from torch import Tensor

from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import Grid

PLANES = ("sagittal", "coronal", "axial")
COLOURS = ("#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#f0e442", "#d55e00")
_GRID_LINES = 14


class View:
    """Right, anterior and superior run to the right and up. A volume is cut where ``label`` is largest.

    A picture's rows run down, whatever its affine says.
    """

    def __init__(
        self, grid: Grid, label: Tensor | None = None, plane: str | None = None, is_picture: bool = False
    ) -> None:
        self._orientation, self.is_picture = io_orientation(grid.affine.numpy()), is_picture
        self._orientation[(self._orientation[:, 0] == 1) & is_picture, 1] *= -1
        self._array_axes = np.argsort(self._orientation[:, 0])
        spacing = np.array(grid.spacing_mm)[self._array_axes]
        self._shown, self._cut = [0, 1], None
        if grid.ndim == 3:
            sizes = np.array(grid.shape)[self._array_axes]
            stacked = int(spacing.argmax()) if spacing.max() > 2 * spacing.min() else 2
            normal = PLANES.index(plane) if plane else int(sizes.argmin()) if sizes.min() == 1 else stacked
            self._shown = [axis for axis in range(3) if axis != normal]
            areas = np.zeros(1) if label is None else (self._upright(label.ne(0).any(0)) != 0).sum(tuple(self._shown))
            self._cut = normal, int(areas.argmax()) if areas.any() else sizes[normal] // 2
        self.plane = None if self._cut is None else PLANES[self._cut[0]]
        self._spacing = spacing[self._shown]
        self.aspect = self._spacing[1] / self._spacing[0]

    def slice_of(self, values: Tensor) -> np.ndarray:
        """Rows run up the picture."""
        upright = self._upright(values)
        return (upright if self._cut is None else upright.take(self._cut[1], self._cut[0])).T

    def show(self, axes: Axes, values: Tensor, **style: Any) -> Any:
        axes.set(xticks=[], yticks=[])
        return axes.imshow(self.slice_of(values), origin="lower", aspect=self.aspect, **style)

    def image(self, axes: Axes, image: Tensor, window: Tensor | None = None) -> None:
        """The first channel, in the grey range of ``window`` or its own."""
        low, high = self.grey_range(image if window is None else window)
        self.show(axes, image[0], cmap="gray", vmin=low, vmax=high)

    def grey_range(self, image: Tensor) -> np.ndarray:
        return np.nanpercentile(self.slice_of(image[0]), [0.5, 99.5])

    def contours(self, axes: Axes, label: Tensor) -> None:
        slices = [self.slice_of(channel) for channel in label]
        for channel, values in enumerate(slices):
            for value in np.unique(values[values != 0]):
                colour = COLOURS[(channel + int(value) - 1) % len(COLOURS)]
                axes.contour(values == value, [0.5], colors=colour, linewidths=1.1)

    def grid_lines(self, axes: Axes, deformation: Deformation) -> None:
        """The level lines of the map are the original's straight grid lines, carried along with the anatomy."""
        positions = deformation.displacement + deformation.output_grid.indices(deformation.field)
        lengths = np.array(deformation.input_grid.extent_mm)[self._array_axes[self._shown]]
        for axis, step in zip(self._array_axes[self._shown], self._spacing):
            levels = (np.arange(-_GRID_LINES, 2 * _GRID_LINES) + 0.5) * lengths.max() / _GRID_LINES / step
            axes.contour(self.slice_of(positions[axis]), levels, colors="w", linewidths=0.4, alpha=0.6, linestyles="-")

    def name_directions(self, axes: Axes) -> None:
        if self._cut is not None:
            across, up = (("L → R", "P → A", "I → S")[axis] for axis in self._shown)
            axes.set(xlabel=across, ylabel=up)

    def _upright(self, values: Tensor) -> np.ndarray:
        return apply_orientation(values.as_subclass(Tensor).detach().float().cpu().numpy(), self._orientation)
