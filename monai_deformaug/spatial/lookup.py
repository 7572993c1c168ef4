"""Linear look-ups through torch's ``grid_sample``. Normalised coordinates exist only here and in `resampling`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from monai_deformaug.spatial.grid import per_component

_MAX_ROWS = 2**15
_ROUNDING_PER_ROW = 2.0**-22


def sample_linear(images: Tensor, points: Tensor, padding_mode: str = "border", exact: bool = False) -> Tensor:
    """Read float ``images`` ``(B, C, *shape)`` at ``points`` ``(B, ndim, ...)``. Differentiable in both.

    Unless ``exact``, the points of a volume may be rounded as `Planes` does.
    """
    needs_gradient = torch.is_grad_enabled() and (images.requires_grad or points.requires_grad)
    if needs_gradient and not images.is_cpu and torch.are_deterministic_algorithms_enabled():
        # A GPU has no deterministic backward pass for this.
        return sample_linear(images.cpu(), points.cpu(), padding_mode, exact).to(images.device)
    flat = points.flatten(2)
    planes = None if exact or padding_mode != "border" else Planes.around(images, flat[:, 0], 2)
    if planes is None:
        values = sample_normalised(images, normalise_points(flat, images.shape[2:]), "bilinear", padding_mode)
    else:
        lower, upper = planes(flat[:, 1], flat[:, 2])
        values = lower.lerp(upper, planes.fraction)
    return values.reshape(*values.shape[:2], *points.shape[2:])


def sample_field(field: Tensor, points: Tensor, padding_mode: str = "border", exact: bool = False) -> Tensor:
    """`sample_linear` without the batch dimension."""
    return sample_linear(field[None], points[None], padding_mode, exact)[0]


class Planes:
    """A volume read as one tall 2D image, because on a CPU only the 2D ``grid_sample`` is vectorised.

    Plane and row then share one float32, which moves a point by at most 1/80 of a voxel and typically by 1/2000.
    """

    def __init__(self, volumes: Tensor, first_planes: Tensor, fraction: Tensor, count: int) -> None:
        self.height, self.first_planes = volumes.shape[3], first_planes
        self.fraction = fraction.view(len(fraction), 1, cpu_parts(fraction), -1)
        rows = (volumes.shape[2] - count + 1) * self.height
        self.views = volumes.flatten(2, 3).unfold(2, rows, self.height).mT
        self.margin = rows * _ROUNDING_PER_ROW  # keeps rounding from reaching the next plane's rows

    @classmethod
    def around(cls, images: Tensor, depths: Tensor, count: int) -> Planes | None:
        """The ``count`` planes nearest to each of ``depths`` ``(B, N)``, or None if that is no gain or too coarse."""
        if not (images.is_cpu and images.ndim == 5 and images.dtype == torch.float32 and depths.numel()):
            return None
        before, size = count // 2 - 1, images.shape[2]
        if min(images.shape[2:]) < count:
            return None
        depths = depths.clamp(before, size - 1 - before)
        cells = depths.detach().floor().clamp_(max=size - 2 - before)
        lowest, highest = map(float, torch.aminmax(cells))
        if not (highest - lowest + 1) * images.shape[3] <= _MAX_ROWS:  # also if they are NaN
            return None
        volumes = images[:, :, int(lowest) - before : int(highest) - before + count]
        fraction = depths - cells if depths.requires_grad else depths.sub_(cells)
        return cls(volumes, cells.sub_(lowest), fraction, count)

    def __call__(self, rows: Tensor, columns: Tensor) -> list[Tensor]:
        """For each plane, the values at these positions in it, laid out as ``fraction`` is."""
        _, channels, count, *plane = self.views.shape
        rows = rows.clamp(self.margin, self.height - 1 - self.margin).add_(self.first_planes, alpha=self.height)
        grid = normalise_points([rows, columns], plane)
        # As channels the planes share their index work, but that takes a copy unless there was only one.
        if self.views.requires_grad or (channels > 1 and math.prod(plane) > 2 * rows.shape[1]):
            return [sample_normalised(view, grid) for view in self.views.unbind(2)]
        return list(sample_normalised(self.views.flatten(1, 2), grid).unflatten(1, (channels, count)).unbind(2))


def cpu_parts(points: Tensor) -> int:
    """On a CPU, torch's look-ups give each batch item one core. So a lone item's points are dealt out as several."""
    if points.shape[0] > 1 or not points.is_cpu or torch.compiler.is_compiling():
        return 1
    return math.gcd(points.shape[-1], torch.get_num_threads())


def normalise_points(points: Tensor | Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Convert voxel positions to coordinates ``(B, ndim, N)`` that are -1 and 1 at the outer voxels' edges.

    That is ``align_corners=False``, which also keeps CUDA from dispatching to cuDNN and its limits on size.
    ``points`` is ``(B, ndim, N)``, or one ``(B, N)`` for each axis.
    """
    scales, offsets = [2 / size for size in shape], [1 / size - 1 for size in shape]
    if isinstance(points, Tensor):
        return (points * per_component(scales, points, 1)).add_(per_component(offsets, points, 1))
    if any(component.requires_grad for component in points) or torch.compiler.is_compiling():
        return normalise_points(torch.stack(list(points), dim=1), shape)
    grid = points[0].new_empty(points[0].shape[0], len(shape), points[0].shape[1])
    for component, output, scale, offset in zip(points, grid.unbind(1), scales, offsets):
        torch.add(per_component([offset], grid, 0), component, alpha=scale, out=output)
    return grid


def sample_normalised(images: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "border") -> Tensor:
    """Read ``images`` at the normalised points ``grid`` ``(B, ndim, N)``, as ``(B, C, cpu_parts, -1)``."""
    (batch_size, ndim, _), parts = grid.shape, cpu_parts(grid)
    if grid.requires_grad and grid.is_cpu and grid.detach().sum().isnan():
        grid = grid.nan_to_num()  # The backward pass of the CPU kernel would write out of bounds.
    # grid_sample counts axes from the last; reversing the image's is a free view.
    images = images.mT if ndim == 2 else images.permute(0, 1, 4, 3, 2)
    if parts > 1:
        images, grid = images.expand(parts, *images.shape[1:]), grid.view(ndim, parts, -1).transpose(0, 1)
    values = grid_sample(images, grid.mT[:, *[None] * (ndim - 1)], mode, padding_mode, align_corners=False)
    return values.view(batch_size, parts, images.shape[1], grid.shape[2]).transpose(1, 2)
