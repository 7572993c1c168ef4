"""How well each image of a pool aligns and registers, and what samples do to it."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_deformaug.apps.pictures.panels import Picture
from monai_deformaug.apps.pictures.sheet import contact_sheet, tile
from monai_deformaug.apps.pictures.view import View
from monai_deformaug.data.cases import CaseReader, listed_items
from monai_deformaug.data.files import PathLike, write_file
from monai_deformaug.data.images import Image
from monai_deformaug.registration.report import verdict_on
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.poses import turn_of
from monai_deformaug.spatial.resampling import is_outside
from monai_deformaug.transforms.landmarks import Landmarks
from monai_deformaug.transforms.sampler import Case
from monai_deformaug.transforms.stat import RandStatDeformd

_NUM_DRAWS, _NUM_SHOWN = 8, 2
_MOST_CASES_SHOWN = 150
_NUM_PROBES = 16
_STATUSES = ("outlier", "doubtful", "good")


@dataclass(frozen=True)
class CaseCheck:
    """
    Attributes:
        status: ``"good"``; ``"doubtful"`` if it resembles the atlas far less than the pool does; or ``"outlier"``.
        turn_degrees, size: its pose, against the atlas.
        coverage: the share of the atlas that it shows.
        after_pose, after_registration: its local correlation with the atlas, at most 1.
        move: how far samples move its voxels on average, in mm, or in pixels if those have no known size.
        padding: the mean share of a sample that lies beyond the image.
        least_kept: the least share of a labelled structure that any sample kept in view; None without a label.
    """

    name: str
    status: str
    turn_degrees: float
    size: float
    coverage: float
    after_pose: float
    after_registration: float
    move: float
    padding: float
    least_kept: float | None


@dataclass(frozen=True)
class PoolCheck:
    """What `DeformationSpace.check` found. Printed, it is a table and the verdict.

    Attributes:
        verdict: a few sentences, of which the first word is Good, Fair or Poor.
        picture: the contact sheet, a matplotlib figure. It begins with the worst cases, and has at most 150.
    """

    cases: list[CaseCheck]
    verdict: str
    picture: Picture

    def save(self, path: PathLike) -> None:
        """Write the contact sheet as a PNG file."""
        write_file(path, self.picture.png())

    def __str__(self) -> str:
        width = max(len("Case"), *(len(case.name) for case in self.cases))
        lines = [f"{'Case':{width}}  Status    Turn  Size  Coverage  Posed  Registered   Move  Padding  Label kept"]
        for case in self.cases:
            kept = "" if case.least_kept is None else f"{case.least_kept:.0%}"
            lines.append(
                f"{case.name:{width}}  {case.status:8}  {case.turn_degrees:3.0f}°  {case.size:4.2f}  "
                f"{case.coverage:8.0%}  {case.after_pose:5.2f}  {case.after_registration:10.2f}  {case.move:5.1f}  "
                f"{case.padding:7.0%}  {kept:>10}".rstrip()
            )
        return "\n".join([*lines, "", self.verdict])


@torch.no_grad()
def check_pool(
    space: DeformationSpace,
    images: Any,
    transform: Callable[[Any], Any] | None,
    image_keys: Hashable | Sequence[Hashable],
    label_key: Hashable,
) -> PoolCheck:
    items, read = listed_items(images, "images"), CaseReader(transform, image_keys, label_key)
    deform = RandStatDeformd(["image", "label"], space, 1, allow_missing_keys=True).set_random_state(0)
    checked: list[CaseCheck] = []
    strips: list[tuple[CaseCheck, list[np.ndarray]]] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not resemble the pool")  # the table says so
        for index in range(len(items)):
            name, data = read(items, index)
            space.specification.check(Image.of(data["image"], f"'{name}'"))
            strips.append(_checked_case(space, deform, name, data))
            checked.append(strips[-1][0])
            strips.sort(key=lambda strip: (_STATUSES.index(strip[0].status), strip[0].after_registration))
            del strips[_MOST_CASES_SHOWN:]
    misaligned = statistics.mean(case.status != "good" for case in checked)
    # An image agrees with the atlas more easily than with another image, which is what the fit measured.
    agreement = min(statistics.mean(case.after_registration for case in checked), space.report.agreement)
    verdict = verdict_on(agreement, misaligned)
    captions = [(f"{case.name}: {case.status}, {case.after_registration:.2f}", tiles) for case, tiles in strips]
    title = f"{verdict}\nEach case: the image, the image aligned under the atlas's edges, and {_NUM_SHOWN} samples."
    return PoolCheck(checked, verdict, contact_sheet(captions, title))


def _checked_case(
    space: DeformationSpace, deform: RandStatDeformd, name: str, data: dict[Hashable, Tensor]
) -> tuple[CaseCheck, list[np.ndarray]]:
    case, draws = deform.get_case(data), [deform.draw(data) for _ in range(_NUM_DRAWS)]
    aligned, linear = case.aligned, case.aligned.relative_pose[:-1, :-1]
    deformations = [draw.deformation for draw in draws if draw.deformation is not None]
    probes = [_probe(case, deformation.map_points) for deformation in deformations]
    landmarks = None if case.label is None else Landmarks.from_label(case.label)
    row = CaseCheck(
        name,
        _STATUSES[aligned.inlier + aligned.well_aligned],
        np.degrees(turn_of(linear)),
        float(torch.linalg.det(linear).abs()) ** (1 / max(sum(size > 1 for size in case.grid.shape), 1)),
        aligned.match.covered,
        *space.agreement(aligned),
        move=statistics.mean(move for move, _ in probes),
        padding=statistics.mean(padding for _, padding in probes),
        least_kept=None if landmarks is None else min(_compute_visible_fraction(landmarks, d) for d in deformations),
    )
    is_picture = Image.of(data["image"], name).is_picture
    own = View(case.grid, case.label, is_picture=is_picture)
    in_atlas = View(space.atlas.grid, None, own.plane, is_picture)
    tiles = [
        tile(own, case.image, case.label),
        tile(in_atlas, aligned.values[:1] * aligned.values[-1:], edges_of=space.population.sharp),
    ]
    for sample in (deform.apply(draw, data) for draw in draws[:_NUM_SHOWN]):
        tiles.append(tile(own, sample["image"], sample.get("label"), window=case.image))
    return row, tiles


def _compute_visible_fraction(landmarks: Landmarks, deformation: Deformation) -> float:
    """Return the fraction that stays in view, of the structure that loses most."""
    if landmarks.is_empty:
        return 1.0
    shape = deformation.output_grid.shape
    (positions,) = landmarks.locate(deformation.field[None], deformation.matrix[None], shape)
    return 1 - float(is_outside(positions, shape).float().mean(1).max())


def _probe(case: Case, read_from: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    """The mean move, and the share of padding."""
    shape, counts = case.grid.shape, [min(size, _NUM_PROBES) for size in case.grid.shape]
    cells = case.grid.resized(counts).indices(torch.zeros(()))
    points = (cells + 0.5) * per_component([a / b for a, b in zip(shape, counts)], cells, len(shape)) - 0.5
    sources = read_from(points).cpu()
    moves = (sources - points) * per_component(case.aligned.placement.standard.spacing_mm, points, len(shape))
    return float(moves.norm(dim=0).mean()), float(is_outside(sources, shape).float().mean())
