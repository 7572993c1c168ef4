"""Tells labels from images by their values, where no key says which is which."""

from __future__ import annotations

from torch import Tensor

_SAMPLED_VOXELS = 2**14
_FEW_CLASSES = 32


def sample_of(values: Tensor, offset: int = 0) -> Tensor:
    """Evenly spread voxels ``(C, N)``, or with an offset of 1 the voxel that follows each."""
    flat = values.flatten(1)
    return flat[:, offset : max(flat.shape[1] - 1, 1) + offset : flat.shape[1] // _SAMPLED_VOXELS | 1].float()


def looks_like_classes(values: Tensor) -> bool:
    """Whole numbers, which are few or else lie in flat regions with steps between them."""
    here = sample_of(values)
    if not here.frac().eq(0).all():
        return False
    if len(here.unique()) <= _FEW_CLASSES:
        return True
    steps = (sample_of(values, 1) - here)[here != here.flatten().mode().values].abs()
    # A noisy image is seldom flat, and a smooth one changes by one level at a time.
    return bool(2 * steps.count_nonzero() < len(steps) and 2 * (steps > 1).sum() > steps.count_nonzero())


def looks_like_a_label(values: Tensor) -> bool:
    """A constant does not count, since it is the same however it is warped."""
    return looks_like_classes(values) and bool((values != values.flatten()[0]).any())


def holds_shares(values: Tensor) -> bool:
    sample = sample_of(values)
    return bool(((sample >= 0) & (sample <= 1)).all())


def sums_to_one(values: Tensor) -> bool:
    return values.shape[0] > 1 and holds_shares(values) and bool((sample_of(values).sum(0) - 1).abs().max() < 0.01)
