"""Stage 3 of a sample: applies draws to plain tensors, as whole images or as patches."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monai_deformaug.spatial.dtypes import convert_dtype
from monai_deformaug.spatial.grid import per_component
from monai_deformaug.spatial.lookup import sample_field
from monai_deformaug.spatial.precision import without_autocast
from monai_deformaug.spatial.separable import resized_part
from monai_deformaug.spatial.warp_job import Box, Source, WarpJob, get_box_shape, get_whole_box, resolve_modes
from monai_deformaug.spatial.warping import Outputs, warp_jobs
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.keys import Resampling
from monai_deformaug.utils.devices import copy_to_device
from monai_deformaug.utils.tensor_cache import get_tensor_entries


class Application(NamedTuple):
    """One sample's sources by key, its draw, and the boxes to compute; None for the whole output."""

    sources: Mapping[Hashable, Source]
    draw: Draw
    boxes: Sequence[Box] | None


def create_source(values: Tensor, resampling: Resampling, draw: Draw, device: torch.device) -> Source:
    """Resolve the mode and padding of a plain tensor ``(C, *shape)``.

    For patches, and on an accelerator, a tensor that has been seen before is not inspected again.
    """
    if draw.deformation is None:
        return Source(values, 0, "border")
    entries = get_tensor_entries(values) if draw.patches or not values.is_cpu else {}
    if (options := entries.get((resampling, device))) is None:
        _, mode, padding = Source.from_modes(values, *resampling.for_values(values))
        options = entries[resampling, device] = (
            mode,
            padding if isinstance(padding, str) else copy_to_device(padding, device),
        )
    return Source(values, *options)


def create_batch_sources(batch: Tensor, resampling: Resampling, example: Tensor) -> list[Source]:
    """`create_source` for each item of ``batch`` at once. ``example`` is one of them, on any device."""
    mode, padding = resolve_modes(batch, *resampling.for_values(example))
    paddings = [padding] * len(batch) if isinstance(padding, str) else padding.expand(len(batch), -1).split(1)
    return [Source(values, mode, padding) for values, padding in zip(batch.unbind(), paddings)]


def apply_deformations(
    applications: Sequence[Application],
    image_keys: Sequence[Hashable],
    device: torch.device,
) -> Outputs:
    """Return new tensors on ``device``, indexed by sample, box and key."""
    jobs = [_create_job(application, device) for application in applications]
    outputs = warp_jobs(jobs, device)
    _add_bias_fields(applications, jobs, outputs, image_keys)
    return outputs


def apply_to_batch(
    applications: Sequence[Application],
    image_keys: Sequence[Hashable],
    device: torch.device,
) -> list[Tensor]:
    """Return one tensor ``(samples * boxes, C, *box shape)`` for each key. All samples have the same keys."""
    jobs = [_create_job(application, device) for application in applications]
    batches, count = [], sum(len(job.boxes) for job in jobs)
    for index, key in enumerate(applications[0].sources):
        sources = [(job.sources[index].values, box) for job in jobs for box in job.boxes]
        layouts = {((len(values), *get_box_shape(box)), values.dtype) for values, box in sources}
        if len(layouts) > 1:
            raise ValueError(
                f"{key!r} has the shapes and dtypes {sorted(layouts, key=str)}, but a batch needs one of each. "
                "Give the transform a crop of a fixed size that fits every image, or pad the images to one size."
            )
        ((shape, dtype),) = layouts
        batches.append(torch.empty((count, *shape), dtype=dtype, device=device))
    rows = zip(*(batch.unbind() for batch in batches))
    outputs = warp_jobs(jobs, device, [[next(rows) for _ in job.boxes] for job in jobs])
    _add_bias_fields(applications, jobs, outputs, image_keys)
    return batches


def _create_job(application: Application, device: torch.device) -> WarpJob:
    sources, deformation, boxes = list(application.sources.values()), application.draw.deformation, application.boxes
    if deformation is not None:
        return deformation.create_job(sources, boxes, device)
    shape = tuple(sources[0].values.shape[1:])
    return WarpJob(sources, None, shape, boxes or [get_whole_box(shape)])


def _add_bias_fields(
    applications: Sequence[Application], jobs: Sequence[WarpJob], outputs: Outputs, image_keys: Sequence[Hashable]
) -> None:
    for (sources, draw, _), job, job_outputs in zip(applications, jobs, outputs):
        if draw.bias_field is None or not (keys := [key for key in image_keys if key in sources]):
            continue
        channel_counts = [len(sources[key].values) for key in keys]
        if sum(channel_counts) != len(draw.bias_field):
            raise ValueError(
                f"The draw changes the brightness of {len(draw.bias_field)} channel(s), but {keys} have "
                f"{sum(channel_counts)}. Apply it to all the image keys at once, and give other data another key."
            )
        with without_autocast():
            bias_field = _warp_bias_field(copy_to_device(draw.bias_field, job_outputs[0][0].device), job)
            for box, box_outputs in zip(job.boxes, job_outputs):
                images = dict(zip(sources, box_outputs))
                for key, bias in zip(keys, resized_part(bias_field, job.output_shape, box).split(channel_counts)):
                    images[key].copy_(convert_dtype(images[key] + bias, images[key].dtype))


def _warp_bias_field(bias_field: Tensor, job: WarpJob) -> Tensor:
    """Return the bias field on the output's nodes. It is smooth, so it moves without the image being read."""
    if job.positions is None:
        return bias_field
    input_shape = job.sources[0].values.shape[1:]
    scales = [(count - 1) / max(size - 1, 1) for count, size in zip(bias_field.shape[1:], input_shape)]
    return sample_field(bias_field, job.positions * per_component(scales, bias_field, len(scales)), "zeros")
