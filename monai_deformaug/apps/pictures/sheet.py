"""A contact sheet: hundreds of small pictures as one array, which is far quicker to draw than an axes for each."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.colors import to_rgba_array
from torch import Tensor
from torch.nn.functional import interpolate

from monai_deformaug.apps.pictures.panels import Picture
from monai_deformaug.apps.pictures.view import COLOURS, View

_SIDE, _CAPTION, _GAP, _TITLE = 128, 18, 10, 64
_COLUMNS = 3
_EDGE_SHARE = 0.1
_CAPTION_LENGTH = 64
_PALETTE = (255 * to_rgba_array(COLOURS)[:, :3]).astype(np.uint8)


def tile(
    view: View,
    image: Tensor,
    label: Tensor | None = None,
    window: Tensor | None = None,
    edges_of: Tensor | None = None,
) -> np.ndarray:
    """A square of RGB bytes, with the outlines of a label or the strongest edges of another image."""
    low, high = view.grey_range(image if window is None else window)
    grey = np.nan_to_num((_fitted(view, image[0], "bilinear") - low) / max(high - low, 1e-30)).clip(0, 1)
    colours = np.repeat((255 * grey).astype(np.uint8)[..., None], 3, axis=2)
    for channel, values in enumerate(() if label is None else label):
        classes = _fitted(view, values, "nearest-exact").round().astype(int)
        others = [np.roll(classes, step, axis) for step in (-1, 1) for axis in (0, 1)]
        outline = (classes != 0) & (classes != others).any(0)
        colours[outline] = _PALETTE[(classes[outline] + channel - 1) % len(_PALETTE)]
    if edges_of is not None:
        slopes = np.hypot(*np.gradient(_fitted(view, edges_of[0], "bilinear")))
        edges = slopes > np.quantile(slopes, 1 - _EDGE_SHARE)
        colours[edges] = colours[edges] // 2 + _PALETTE[0] // 2
    margins = [((_SIDE - size) // 2, (_SIDE - size + 1) // 2) for size in grey.shape]
    return np.pad(colours[::-1], [*margins, (0, 0)], constant_values=255)


def contact_sheet(strips: Sequence[tuple[str, Sequence[np.ndarray]]], title: str) -> Picture:
    """Each strip is a caption and its tiles."""
    width, height = len(strips[0][1]) * _SIDE + _GAP, _SIDE + _CAPTION
    pixels = np.full((_TITLE + height * -(-len(strips) // _COLUMNS), width * _COLUMNS, 3), 255, np.uint8)
    figure = Picture(figsize=(pixels.shape[1] / 100, len(pixels) / 100), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    for number, (caption, tiles) in enumerate(strips):
        top, left = _TITLE + number // _COLUMNS * height + _CAPTION, number % _COLUMNS * width
        pixels[top : top + _SIDE, left : left + width - _GAP] = np.concatenate(tiles, axis=1)
        axes.text(left, top - 4, caption[-_CAPTION_LENGTH:], size=8, parse_math=False)
    axes.text(0, 4, "\n".join(textwrap.fill(line, 190) for line in title.splitlines()), size=10, va="top")
    axes.imshow(pixels, interpolation="nearest")
    return figure


def _fitted(view: View, values: Tensor, mode: str) -> np.ndarray:
    """The view's slice, in true proportion and as large as fits."""
    plane = torch.from_numpy(view.slice_of(values).copy())
    lengths = np.array(plane.shape) * (view.aspect, 1)
    size = (lengths / lengths.max() * (_SIDE - 2)).round().clip(2).astype(int).tolist()
    return interpolate(plane[None, None], size, mode=mode, antialias=mode == "bilinear")[0, 0].numpy()
