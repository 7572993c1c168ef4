"""Brings the state in an older file up to the present format, one version at a time."""

from __future__ import annotations

from typing import Any

import torch

from monai_deformaug.data.sketch import sketch
from monai_deformaug.spatial.grid import Grid

State = dict[str, Any]


def _from_version_1(state: State, kind: str) -> State:
    return state | {"stances": None} if kind == "DeformationSpace" else state


def _from_version_2(state: State, kind: str) -> State:
    if kind == "checkpoint":
        # A template's chains belong to the old atlas, so they are run again; its predictor suits any.
        return {"identity": state["identity"], "predictor": state["predictor"]}
    shared = state.pop("registrar")
    atlas, grid = shared["frame"], Grid.from_state(shared["frame"]["grid"])
    atlas["focus_mm"] = torch.tensor([[0.0] * grid.ndim, [0.2 * length for length in grid.extent_mm]]).double()
    atlas["any_turn"] = grid.ndim == 2
    specification = shared["intake"] | {"size_mm": max(n * s * (n > 1) for n, s in zip(grid.shape, grid.spacing_mm))}
    state |= {"specification": specification, "atlas": atlas, "predictor": shared["predictor"]}
    if kind == "DeformationSpace":
        kept = {"sharp": atlas["mean"], "relative_poses": state.pop("stances"), "scans": state.pop("pool")}
        state["population"] = kept | {"fields": None, "brightness_spread": None}
    else:
        state["bank"]["signatures"] = sketch(state["bank"].pop("thumbnails"))
    return state


_STEPS = (_from_version_1, _from_version_2)
VERSION = len(_STEPS) + 1


def migrated(state: State, kind: str, version: int) -> State:
    for step in _STEPS[version - 1 :]:
        state = step(state, kind)
    return state
