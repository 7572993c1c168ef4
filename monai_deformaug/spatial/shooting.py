"""Band-limited LDDMM shooting. Its cost follows the kernel's width, not the image's size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monai_deformaug.spatial.band import Band, convert_from_band_layout, convert_to_band_layout
from monai_deformaug.spatial.grid import per_component, voxel_indices
from monai_deformaug.spatial.kernels import MultiGaussianKernel
from monai_deformaug.spatial.lookup import sample_linear
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.spatial.steppers import iterate_midpoints

# Upper bounds on the phase change of the highest mode in one step. The bound is pessimistic, so the first few steps
# may exceed the stepper's stability limit of 2 radians; an instability needs more steps than that to become visible.
_INITIAL_STEP_COUNT, _INITIAL_RADIANS_PER_STEP, _RADIANS_PER_STEP = 3, 2.5, 1.25
MAX_STEP_COUNT = 128
# Lattice nodes in one CPU chunk, so that its temporaries stay in the cache.
_CPU_CHUNK_NODE_COUNT = 2**17


@dataclass(frozen=True)
class Shooting:
    """Follows the geodesic of an initial momentum ``(B, ndim, *band.shape)``. Everything is in mm."""

    band: Band
    kernel: MultiGaussianKernel

    @without_autocast()
    def velocity(self, momentum: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """``K m``, on the momentum's grid or on a corner-to-corner lattice of ``shape``."""
        return self.band.prolong(convert_from_band_layout(self._restrict(momentum)[1]), tuple(shape or self.band.shape))

    @without_autocast()
    def __call__(
        self,
        momentum: Tensor,
        step_count: int | None = None,
        *,
        shape: Sequence[int] | None = None,
        max_step_count: int | None = None,
    ) -> Tensor:
        """Compute the displacement of the inverse map at time 1. Differentiable, and rows are independent.

        Args:
            momentum: the initial momenta.
            step_count: the number of time steps of every row. By default each row takes its own `count_steps`.
            shape: the corner-to-corner lattice of the result; ``band.shape`` by default.
            max_step_count: an upper limit on each row's step count. Without it or ``step_count``, an accelerator
                synchronises once to read the largest count.
        """
        shape, (momentum, velocity) = tuple(shape or self.band.shape), self._restrict(momentum)
        if step_count is not None:
            return self._integrate(momentum, velocity, [momentum.new_full((), 1 / step_count)] * step_count, shape)
        counts = self._count_steps(velocity).clamp(max=max_step_count or MAX_STEP_COUNT)
        if momentum.is_cpu:
            return self._integrate_in_chunks(momentum, velocity, counts, shape)
        # A row that has finished takes steps of size 0, which leave it unchanged.
        indices = torch.arange(max_step_count or int(counts.max()), dtype=counts.dtype, device=counts.device)
        return self._integrate(momentum, velocity, ((indices[:, None] < counts) / counts)[..., None].unbind(), shape)

    @without_autocast()
    def count_steps(self, momentum: Tensor) -> Tensor:
        """Compute the number of time steps ``(B,)`` that each row needs, as floats on its device."""
        return self._count_steps(self._restrict(momentum.detach())[1])

    def compute_epdiff(self, momentum: Tensor, velocity: Tensor) -> Tensor:
        """Compute ``-m' = (Dv)^T m + div(m v^T)`` in the band layout.

        In this form the two terms cancel against ``v`` on any grid, so only the stepper changes the energy.
        """
        axes, derivative = range(len(momentum)), self.band.differentiate
        rate = torch.stack([(derivative(velocity, axis) * momentum).sum(0) for axis in axes])
        for axis in axes:
            rate += derivative(momentum * velocity[axis], axis)
        return rate

    def _restrict(self, momentum: Tensor) -> tuple[Tensor, Tensor]:
        """Return the momentum and its velocity in the band layout."""
        samples = convert_to_band_layout(self.band.restrict(momentum))
        return samples, self.band.smooth(samples, self.kernel)

    @torch.no_grad()
    def _count_steps(self, velocity: Tensor) -> Tensor:
        wavenumbers = per_component([math.pi / step for step in self.band.step_mm], velocity, velocity.ndim - 1)
        radians = (velocity.abs() * wavenumbers).sum(0).flatten(0, -3).amax((0, 2)).nan_to_num(0)
        saved_steps = _INITIAL_STEP_COUNT * (_INITIAL_RADIANS_PER_STEP / _RADIANS_PER_STEP - 1)
        counts = torch.maximum(radians / _INITIAL_RADIANS_PER_STEP, radians / _RADIANS_PER_STEP - saved_steps)
        return counts.ceil().clamp(1, MAX_STEP_COUNT)

    def _integrate_in_chunks(
        self, momentum: Tensor, velocity: Tensor, counts: Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        """Integrate rows of equal step count together, so that none takes steps of size 0."""
        result = momentum.new_empty(len(counts), len(shape), *shape)
        chunk_size = max(_CPU_CHUNK_NODE_COUNT // math.prod(shape), 1)
        for count in set(counts.tolist()):
            step_sizes = [momentum.new_full((), 1 / count)] * int(count)
            for rows in (counts == count).nonzero()[:, 0].split(chunk_size):
                if len(rows) == len(counts):
                    return self._integrate(momentum, velocity, step_sizes, shape)
                chunk = momentum.index_select(-2, rows), velocity.index_select(-2, rows)
                result.index_copy_(0, rows, self._integrate(*chunk, step_sizes, shape))
        return result

    def _integrate(
        self, momentum: Tensor, velocity: Tensor, step_sizes: Sequence[Tensor], shape: tuple[int, ...]
    ) -> Tensor:
        """Each of ``step_sizes`` is a scalar, or ``(B, 1)``."""
        latest = momentum, velocity

        def get_velocity(state: Tensor) -> Tensor:
            """Cache the latest result, since both the stepper and the transport need it at each midpoint."""
            nonlocal latest
            if state is not latest[0]:
                latest = state, self.band.smooth(state, self.kernel)
            return latest[1]

        midpoints = iterate_midpoints(
            lambda state: self.compute_epdiff(state, get_velocity(state)), momentum, [-size for size in step_sizes]
        )
        return self._transport([get_velocity(state) for state in midpoints], step_sizes, shape)

    def _transport(self, velocities: Sequence[Tensor], step_sizes: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
        """Move each node back in time by the midpoint rule, with the previous step's velocity as the predictor.

        The map is not band-limited: solving its transport equation in the band rings, and the ripples fold.
        """
        like, ndim = velocities[0], len(shape)
        margins, spacing_mm = self.band.get_lattice_geometry(shape)
        spacing = per_component(spacing_mm, like, ndim)
        points = start = voxel_indices(shape, like) + per_component(margins, like, ndim)
        interior: tuple[Any, ...] = (..., *[slice(margin, margin + size) for margin, size in zip(margins, shape)])
        sampled: Tensor | None = None
        for velocity, step_size in zip(reversed(velocities), reversed(step_sizes)):
            field = self.band.prolong(convert_from_band_layout(velocity) / spacing, shape, with_margins=True)
            step_size = step_size.view(-1, *[1] * (ndim + 1))
            predictor = field[interior] if sampled is None else sampled
            sampled = sample_linear(field, torch.addcmul(points, predictor, step_size, value=-0.5))
            points = torch.addcmul(points, sampled, step_size, value=-1)
        return (points - start) * spacing
