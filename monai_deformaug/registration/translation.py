"""Scores every shift of a scan against the atlas at once, so that a half, a slab or a crop can find its place.

It is normalised cross-correlation over the part that both cover, through FFTs (Padfield, IEEE TIP 21(5), 2012).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_deformaug.data.images import Image
from monai_deformaug.registration.likeness import band_pass, evidence, shared_view
from monai_deformaug.spatial.grid import Grid, apply_affine, homogeneous, per_component
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.precision import cached_constant, multiply_matrices
from monai_deformaug.spatial.resampling import coverage
from monai_deformaug.utils.devices import copy_to_device

_MAX_SCAN_OVER_ATLAS = 4
_MOST_SIZES = 16
_PEAK_RADIUS = 2


class TranslationSearch:
    """``features`` ``(C, *shape)``, ``support`` and ``weights`` ``(1, *shape)`` are the atlas's on a coarse grid."""

    def __init__(self, features: Tensor, support: Tensor, weights: Tensor, grid: Grid, sigma_mm: float) -> None:
        self.grid, self.sigma_mm = grid, sigma_mm
        squares = (weights * features.square()).sum(0, keepdim=True)
        self._terms = torch.cat([support, weights, squares, weights * features])
        self._spectra_by_size: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, scan: Image, groups: Sequence[Tensor], count: int, is_sized: bool) -> tuple[Tensor, Tensor]:
        """Return the ``count`` best poses for each linear map, and their evidence, on the host.

        Each of ``groups`` holds matrices ``(L, ndim, ndim)`` of one scale. Only the final transfer synchronises.
        """
        centred_poses, origins, peaks = [], [], []
        for linears in groups:
            scan_grid = self._grid_around(scan.grid, linears)
            centred = homogeneous(linears, scan.grid.centre_mm.expand(len(linears), -1))
            peaks.append(
                self._find_peaks(self._score_shifts(*self._resampled(scan, centred, scan_grid), is_sized), count)
            )
            centred_poses.append(centred.repeat(count, 1, 1))
            origins.append(scan_grid.affine[:-1, -1].expand(len(peaks[-1]), -1))
        poses, rows = torch.cat(centred_poses), torch.cat(peaks).cpu().double()
        shifts = apply_affine(self.grid.affine, rows[:, 1:].T).T - torch.cat(origins)
        poses[:, :-1, -1:] -= poses[:, :-1, :-1] @ shifts[..., None]
        return poses, rows[:, 0]

    def _score_shifts(self, values: Tensor, mask: Tensor, is_sized: bool) -> Tensor:
        """Compute the evidence ``(L, *FFT size)`` of every circular shift."""
        size = [
            _get_fft_length(a + b - 1, values.is_cpu) if a > 1 else 1 for a, b in zip(self.grid.shape, mask.shape[2:])
        ]
        axes = tuple(range(-self.grid.ndim, 0))
        support, weights, squares, features = self._spectra(tuple(size)).split([1, 1, 1, len(values[0])])
        own = torch.cat([mask, (mask * values.square()).sum(1, keepdim=True), mask * values], dim=1)
        own_mask, own_squares, own_values = torch.fft.rfftn(own, size, axes).conj().split([1, 1, len(values[0])], 1)

        def summed(product: Tensor) -> Tensor:
            return torch.fft.irfftn(product, size, axes).flatten(2)

        total = summed(weights * own_mask).clamp(min=1e-6)
        theirs, ours = summed(features * own_mask), summed(weights * own_values)

        def centred_sum(product: Tensor, first: Tensor, second: Tensor) -> Tensor:
            return (summed(product.sum(1, keepdim=True)) - (first * second).sum(1, keepdim=True) / total)[:, 0]

        spreads = centred_sum(squares * own_mask, theirs, theirs), centred_sum(weights * own_squares, ours, ours)
        floor = 1e-6 * total[:, 0] + 1e-5 * total.max()  # above the FFT's rounding, where little overlaps
        correlation = (
            centred_sum(features * own_values, theirs, ours)
            / (spreads[0].maximum(floor) * spreads[1].maximum(floor)).sqrt()
        )
        of_scan = summed(support * own_mask)[:, 0] / mask.flatten(1).sum(1, keepdim=True).clamp(min=1e-6)
        scores = evidence(correlation, shared_view(total[:, 0] / self._terms[1].sum(), of_scan, is_sized))
        return scores.unflatten(1, size)

    def _find_peaks(self, scores: Tensor, count: int) -> Tensor:
        """Return ``count * L`` rows of a score and its shift in voxels. It zeroes ``scores`` around each peak."""
        sizes, strides, neighbour_offsets = _build_index_constants(tuple(scores.shape[1:]), scores.device)
        scores, rows = scores.flatten(1), []
        for peak_index in range(count):
            score, flat_indices = scores.max(1, keepdim=True)
            indices = flat_indices // strides % sizes
            shifts = (indices - sizes * (indices >= per_component(self.grid.shape, indices, 0))).to(score)
            rows.append(torch.cat([score, shifts], dim=1))
            if peak_index < count - 1:
                scores.scatter_(1, ((indices[:, None] + neighbour_offsets) % sizes * strides).sum(2), 0)
        return torch.cat(rows)

    def _spectra(self, size: tuple[int, ...]) -> Tensor:
        """Of the atlas's terms. A pool's scans come in few sizes."""
        spectra = self._spectra_by_size.get(size)
        if spectra is None:
            spectra = torch.fft.rfftn(self._terms, size, tuple(range(-len(size), 0)))
            if len(self._spectra_by_size) < _MOST_SIZES:
                self._spectra_by_size[size] = spectra
        return spectra

    def _grid_around(self, scan: Grid, linears: Tensor) -> Grid:
        """A centred grid with the atlas's spacing that holds the scan however it is turned."""
        extents = (torch.linalg.inv(linears) @ scan.axes).abs() @ linears.new_tensor(scan.shape)
        sizes = (extents.amax(0) / linears.new_tensor(self.grid.spacing_mm)).ceil().long().tolist()
        shape = [
            min(max(own, 1), _MAX_SCAN_OVER_ATLAS * size) if size > 1 else 1
            for own, size in zip(sizes, self.grid.shape)
        ]
        return Grid.centred(shape, self.grid.spacing_mm)

    def _resampled(self, scan: Image, poses: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        scale = float(torch.linalg.matrix_norm(poses[0, :-1, :-1], 2))
        features, reduced = band_pass(scan.values, scan.grid, scale * self.sigma_mm)
        matrices = copy_to_device(reduced.inverse_affine @ poses @ grid.affine, features.device, features.dtype)
        indices = grid.indices(matrices).flatten(1)
        points = (multiply_matrices(matrices[:, :-1, :-1], indices) + matrices[:, :-1, -1:]).unflatten(2, grid.shape)
        features = features.expand(len(poses), *features.shape)
        return sample_linear(features, points, exact=True), coverage(points, reduced.shape, dim=1)


def _get_fft_length(min_length: int, is_cpu: bool) -> int:
    """On an accelerator, round up to a power of two: planning a new length costs far more than transforming it."""
    return min_length + -min_length % 4 if is_cpu else 1 << (min_length - 1).bit_length()


@cached_constant
def _build_index_constants(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offsets = list(itertools.product(range(-_PEAK_RADIUS, _PEAK_RADIUS + 1), repeat=len(shape)))
    return tuple(copy_to_device(torch.tensor(values), device) for values in (shape, strides, offsets))
