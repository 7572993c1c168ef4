"""What a fitted model does to one image."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from monai_deformaug.apps.catalogue import load_model, transform_for
from monai_deformaug.apps.pictures.panels import Panels, Picture
from monai_deformaug.apps.pictures.view import PLANES, View
from monai_deformaug.data.files import PathLike
from monai_deformaug.data.reading import read_case
from monai_deformaug.paddit.template import PADDITTemplate
from monai_deformaug.paddit.transforms import PADDITd
from monai_deformaug.registration.fitted_model import FittedModel
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.eig import EigSampler
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.sampler import Case, Proposal
from monai_deformaug.utils.arguments import checked_choice

_NUM_SAMPLES = 4
_MODE_TARGETS = 40
_MODE_COUNT, _MODE_RADIUS = 2, 3


@torch.no_grad()
def preview(
    model: FittedModel | PathLike,
    image: Any,
    label: Any = None,
    *,
    method: str | RandDeformd | None = None,
    transform: Callable[[Any], Any] | None = None,
    plane: str | None = None,
    seed: int = 0,
) -> Picture:
    """Samples with their deformation grids and Jacobians, and a space's leading modes or a template.

    Args:
        model: a fitted space or template, or the path of a saved one.
        image, label: paths or channel-first arrays.
        method: ``"stat"``, ``"eig"``, ``"brainstorm"`` or ``"paddit"``; by default the first that suits the model.
            A dictionary transform shows its own options or sampler; it is copied, and left as it is.
        transform: the preprocessing that ``fit`` was given, if it changes how the image looks.
        plane: ``"sagittal"``, ``"coronal"`` or ``"axial"``; by default axial, or that of a stack's thick slices.
        seed: chooses the samples.
    """
    model, plane = load_model(model), plane and checked_choice("plane", plane, PLANES)
    deform = copy.deepcopy(method) if isinstance(method, RandDeformd) else transform_for(model, method)
    deform.prob, deform.allow_missing_keys, deform.drawer.patches = 1, True, None
    given = {"image": image} | ({} if label is None else {"label": label})
    panels = Panels(deform.set_random_state(seed), read_case(given, transform), plane)
    aligned = model.align(panels.image)
    if not aligned.inlier:
        name = f"'{panels.image.source}'" if panels.image.source else "image"
        raise ValueError(f"{name} does not resemble the model's pool. Give it the preprocessing that fit had.")

    figure = Picture(figsize=(11.5, 7.4), layout="constrained")
    samples, jacobians, bottom = figure.subplots(3, _NUM_SAMPLES + 1)
    panels.show(samples[0], Draw(), "image").name_directions(samples[0])
    for number, (above, below) in enumerate(zip(samples[1:], jacobians[1:]), start=1):
        draw = panels.draw()
        view = panels.show(above, draw, f"sample {number}")
        volumes = (
            torch.ones(panels.image.shape) if draw.deformation is None else draw.deformation.jacobian_determinant()
        )
        colours = view.show(below, -volumes.log2(), cmap="RdBu_r", vmin=-1.5, vmax=1.5)
    jacobians[0].set_axis_off()
    bar = figure.colorbar(colours, jacobians[0].inset_axes((0.3, 0.05, 0.1, 0.9)), label="Jacobian: local volume")
    bar.set_ticks([-1, 0, 1], labels=["halved", "kept", "doubled"])
    if isinstance(model, PADDITTemplate):
        _show_atlas(bottom[0], model, model.atlas.mean, view, "pool mean")
        _show_atlas(bottom[1], model, model.image, view, "template")
        full_way = PADDITd("image", model, 1, time=1).set_random_state(seed).draw(panels.case)
        panels.show(bottom[2], full_way, "in the template's shape")
    elif isinstance(model, DeformationSpace):
        _show_atlas(bottom[0], model, model.population.sharp, view, "atlas")
        _show_modes(bottom[1:], panels, model)
    for axes in bottom:
        axes.set_visible(axes.has_data())
    return figure


def _show_atlas(axes: Axes, model: FittedModel, values: torch.Tensor, like: View, title: str) -> None:
    View(model.atlas.grid, None, like.plane, like.is_picture).image(axes, values)
    axes.set_title(title)


class _ModeSampler(EigSampler):
    """Takes the step ``radius`` along one mode of the first targets."""

    def __init__(self, space: DeformationSpace, mode: int, radius: float) -> None:
        super().__init__(space, abs(radius), _MODE_TARGETS, _MODE_COUNT, centre=True)
        self.direction = radius * torch.eye(_MODE_COUNT, dtype=torch.float64)[mode]

    def sample_parameters(self, case: Case, generator: BatchGenerator) -> Proposal:
        basis = self.compute_basis(case, np.tile(np.arange(self.num_targets), (generator.count, 1)))
        radii = torch.full((generator.count, 1), self.r[0])
        return self.create_proposal(case, basis, radii, self.direction * basis.modes.variances.sqrt())


def _show_modes(row: Sequence[Axes], panels: Panels, space: DeformationSpace) -> None:
    for axes, (mode, radius) in zip(row, itertools.product(range(_MODE_COUNT), (-_MODE_RADIUS, _MODE_RADIUS))):
        draw = RandDeformd("image", _ModeSampler(space, mode, radius), 1).draw(panels.case)
        if any(draw.details.get("coefficients", ())):
            panels.show(axes, draw, f"mode {mode + 1}, {radius * draw.details['strength']:+.1f} sd")
