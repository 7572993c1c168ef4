"""Runs `WarpJob`s: with the fused kernel where it is available, and with the torch resampler otherwise."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from monai_deformaug.spatial.kernel_warp import Variant, select_variant, warp_with_kernel
from monai_deformaug.spatial.torch_warp import warp_batch, warp_box
from monai_deformaug.spatial.warp_job import WarpJob, get_box_shape
from monai_deformaug.utils.devices import copy_to_device

# Indexed by job, box and source.
Outputs = list[list[Sequence[Tensor]]]


def warp_jobs(jobs: Sequence[WarpJob], device: torch.device, destinations: Outputs | None = None) -> Outputs:
    """Return new tensors ``(C, *box shape)`` on ``device``, or fill and return the contiguous ``destinations``."""
    outputs: Outputs = destinations or [[] for _ in jobs]
    by_variant: dict[Variant, list[int]] = {}
    by_signature: dict[Hashable, list[int]] = {}

    def store(index: int, results: list[Sequence[Tensor]]) -> None:
        if destinations is None:
            outputs[index] = results
            return
        for box_outputs, box_results in zip(outputs[index], results):
            for output, result in zip(box_outputs, box_results):
                output.copy_(result)

    for index, job in enumerate(jobs):
        if job.positions is None:
            views = [[source.values[:, *box] for source in job.sources] for box in job.boxes]
            store(index, [[_copy_view(view, device, destinations is None) for view in row] for row in views])
        elif variant := select_variant(job, device):
            by_variant.setdefault(variant, []).append(index)
            outputs[index] = outputs[index] or _allocate_outputs(job, device)
        elif device.type != "cpu" and job.get_bounds is None:  # There, the number of launches decides the time.
            by_signature.setdefault(_get_signature(job), []).append(index)
        else:
            store(index, [warp_box(job, box, device) for box in job.boxes])
    for variant, indices in by_variant.items():
        warp_with_kernel(variant, [jobs[index] for index in indices], [outputs[index] for index in indices], device)
    for indices in by_signature.values():
        for index, *results in zip(indices, *warp_batch([jobs[index] for index in indices], device)):
            store(index, [results])
    return outputs


def _copy_view(view: Tensor, device: torch.device, must_own_memory: bool) -> Tensor:
    if view.device != device:
        return copy_to_device(view, device)
    return view.clone() if must_own_memory else view


def _allocate_outputs(job: WarpJob, device: torch.device) -> list[Sequence[Tensor]]:
    layouts = [(source.values.shape[0], source.values.dtype) for source in job.sources]
    return [
        [torch.empty((channel_count, *shape), dtype=dtype, device=device) for channel_count, dtype in layouts]
        for shape in map(get_box_shape, job.boxes)
    ]


def _get_signature(job: WarpJob) -> Hashable:
    """Return a value that is equal for jobs that `warp_batch` can stack."""
    assert job.positions is not None
    sources = [
        (values.shape, values.dtype, values.device, mode, padding if isinstance(padding, str) else None)
        for values, mode, padding in job.sources
    ]
    return job.positions.shape, job.positions.dtype, job.output_shape, *sources
