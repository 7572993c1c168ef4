"""Asks the network that is being trained how hard an image is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.data import get_worker_info

from monai_deformaug.adversarial.live_network import LiveNetwork
from monai_deformaug.adversarial.losses import loss_on_cpu
from monai_deformaug.adversarial.patches import choose_windows, find_scored_voxels
from monai_deformaug.adversarial.weights import private_copy
from monai_deformaug.spatial.jacobian import rises
from monai_deformaug.spatial.precision import with_gradients
from monai_deformaug.spatial.separable import resize, resize_adjoint
from monai_deformaug.spatial.warp_job import Box, get_whole_box
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.sampler import Case
from monai_deformaug.utils.arguments import checked_integer
from monai_deformaug.utils.devices import copy_to_device
from monai_deformaug.utils.pickling import ByValue
from monai_deformaug.utils.tensor_cache import get_or_compute, get_tensor_entries

Loss = Callable[[Any, Tensor], Tensor]

_SIZE_MULTIPLES = (1, 8, 16, 32, 64, 128)
_DIFFERENCE_STEP = 0.05


class Adversary:
    """The network and loss of an adversarial method."""

    def __init__(
        self,
        network: nn.Module,
        loss: Loss,
        roi_size: int | Sequence[int] | None,
        num_patches: int,
        output_transform: Callable[[Any], Any] | None,
        frozen: bool,
    ) -> None:
        if not callable(loss) or isinstance(loss, type):
            raise TypeError(f"loss is {loss!r}, but must be callable as loss(network(image), label), like DiceLoss().")
        if output_transform is not None and not callable(output_transform):
            raise TypeError(f"output_transform is {output_transform!r}, but must be callable.")
        self.network, self.output_transform = LiveNetwork(network, frozen), output_transform
        self.loss = private_copy(loss, device="cpu") if isinstance(loss, nn.Module) else loss
        self._loss_on_cpu = self.loss if isinstance(loss, nn.Module) else loss_on_cpu(loss)
        self.num_patches = checked_integer("num_patches", num_patches, 1)
        self.roi_size = roi_size
        self.patch_size(len(roi_size) if isinstance(roi_size, Sequence) else 1)
        # What has been learned by asking the network and the loss, which never changes a result.
        self.accepted_sizes: dict[tuple[int, ...], list[int]] = {}
        self.ignored_values: dict[float, bool] = {}
        self._token = object()

    def create_probe(self, cases: Sequence[Case], generators: Sequence[BatchGenerator]) -> Probe:
        """Fix the weights and each case's patches, so that all images of one draw are scored alike."""
        network, version = self.network.snapshot()
        labels = [copy_to_device(case.label, case.device) for case in cases]  # type: ignore[arg-type]
        like = next(itertools.chain(network.parameters(), [labels[0].new_zeros((), dtype=torch.float32)]))
        if isinstance(self.loss, nn.Module):
            loss: Loss = private_copy(self.loss, device=like.device)
        else:
            loss = self._loss_on_cpu if like.is_cpu and get_worker_info() is not None else self.loss
        images = [_prepare_image(copy_to_device(case.image, case.device)) for case in cases]
        probe = Probe(self, network, loss, like, version, images, labels, [])
        for image, label, generator in zip(images, labels, generators):
            probe.windows.append(self._choose_windows(probe, image, label, generator))
        return probe

    def _choose_windows(self, probe: Probe, image: Tensor, label: Tensor, generator: BatchGenerator) -> list[Box]:
        shape, size = label.shape[1:], self.patch_size(label.ndim - 1)
        if size is None or all(roi >= length for roi, length in zip(size, shape)):
            return [get_whole_box(shape)]
        corner = (slice(None), *map(slice, size))
        find_voxels = partial(find_scored_voxels, label, partial(probe.is_ignored, image[corner], label[corner]))
        voxels = get_or_compute({} if label.is_cpu else get_tensor_entries(label), self._token, find_voxels)
        return choose_windows(voxels, shape, size, self.num_patches, generator)

    def patch_size(self, ndim: int) -> list[int] | None:
        if self.roi_size is None:
            return None
        sizes = self.roi_size if isinstance(self.roi_size, Sequence) else [self.roi_size] * ndim
        if len(sizes) != ndim:
            raise ValueError(f"roi_size is {sizes!r}, but the images are {ndim}D. Give one size, or one for each axis.")
        return [checked_integer("roi_size", size, 1) for size in sizes]

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        losses = {"loss": self.loss, "_loss_on_cpu": self.loss}  # A copied function cannot be found by its name.
        others = {name: value for name, value in vars(self).items() if name not in losses}
        return others, ByValue(losses) if isinstance(self.loss, nn.Module) else losses

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0], **state[1])


@dataclass(frozen=True)
class Probe:
    """Scores a batch of cases. The patches of all of them go through the network together.

    Attributes:
        like: has the network's device and dtype.
        version: how many changes the weights have seen.
        images, labels: each case's, ``(C, *shape)``. The images are floating-point and finite.
        windows: the boxes of each case that are scored.
    """

    adversary: Adversary
    network: nn.Module
    loss: Loss
    like: Tensor
    version: int
    images: list[Tensor]
    labels: list[Tensor]
    windows: list[list[Box]]

    @torch.no_grad()
    def compute_losses(self, images: Sequence[Tensor], labels: Sequence[Tensor] | None = None) -> Tensor:
        """Return the loss ``(B,)`` of an image for each case, by default against the case's own label."""
        return self._compute_patch_losses(self._crop(images), self._crop(labels or self.labels))

    @torch.no_grad()
    def is_ignored(self, image: Tensor, label: Tensor, value: float) -> bool:
        """Whether the loss is blind to the network where the label has this value. Losses have no common way to say."""
        known = self.adversary.ignored_values
        if value not in known:
            (output,), filled = self._predict([image]), torch.full_like(label, value, device=self.like.device)[None]
            outputs = output, _map_tensors(output, _disturbed)
            first, second = (float(self.loss(part, filled.clone()).mean().nan_to_num()) for part in outputs)
            known[value] = first == second
        return known[value]

    def compute_derivatives(self, images: Sequence[Tensor], all_fields: Sequence[Tensor]) -> list[Tensor]:
        """Differentiate each image's loss with respect to warping it by each of its fields ``(K, ndim, *nodes)``.

        Zero is a kink of linear interpolation, where autograd would give one-sided differences. Instead the image
        changes by its central-difference gradient times the field, with no resampling.
        """
        all_fields = [fields.to(image) / 2 for fields, image in zip(all_fields, images)]
        if not _can_run_backward():
            return self._compute_finite_differences(images, all_fields)
        derivatives = []
        for image, gradient, fields in zip(images, self._compute_gradients(images), all_fields):
            buffer, axes = torch.empty_like(image), range(1, image.ndim)
            forces = [
                resize_adjoint(rises(image, axis, buffer).mul_(gradient), fields.shape[2:]).sum(0) for axis in axes
            ]
            derivatives.append((fields * torch.stack(forces)).flatten(1).sum(1))
        return derivatives

    def _crop(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor[:, *window] for tensor, windows in zip(tensors, self.windows) for window in windows]

    @with_gradients()
    def _compute_gradients(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradient of each case's loss with respect to its image, from one backward pass."""
        patches = [patch.to(self.like, copy=True).requires_grad_() for patch in self._crop(images)]
        losses = self._compute_patch_losses(patches, [label.clone() for label in self._crop(self.labels)])
        if not losses.requires_grad:
            raise ValueError(
                "loss(network(image), label) has no gradient with respect to the image. Remove any argmax or detach "
                "from the network, output_transform and loss, or use rule='search', which needs none."
            )
        gradients = [torch.zeros_like(image) for image in images]
        for region, patch_gradient in zip(self._crop(gradients), torch.autograd.grad(losses.sum(), patches)):
            region += patch_gradient.to(region)
        return gradients

    def _compute_finite_differences(self, images: Sequence[Tensor], all_fields: Sequence[Tensor]) -> list[Tensor]:
        differences = [
            [rises(image, axis, torch.empty_like(image)) for axis in range(1, image.ndim)] for image in images
        ]
        columns = []
        for index in range(max(map(len, all_fields))):
            steps, changes = [], []
            for image, rise, fields in zip(images, differences, all_fields):
                change = reduce(torch.add, map(torch.mul, rise, resize(fields[index % len(fields)], image.shape[1:])))
                steps.append(
                    _DIFFERENCE_STEP * float(image.max() - image.min()) / max(float(change.abs().max()), 1e-30)
                )
                changes.append(steps[-1] * change)
            ahead, behind = (self.compute_losses(list(map(op, images, changes))) for op in (torch.add, torch.sub))
            columns.append(((ahead - behind) / (2 * ahead.new_tensor(steps))).nan_to_num(0))
        return [row[: len(fields)].to(fields) for row, fields in zip(torch.stack(columns, 1), all_fields)]

    def _compute_patch_losses(self, patches: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
        """Return each case's mean over its patches. The loss is called on each patch alone, as a batch of one."""
        pairs = zip(self._predict(patches), labels)
        losses = torch.stack([self.loss(output, label.to(self.like.device)[None]).mean() for output, label in pairs])
        return torch.stack([part.mean() for part in losses.split([len(windows) for windows in self.windows])])

    def _predict(self, patches: Sequence[Tensor]) -> list[Any]:
        """Return the network's output for each patch, as a batch of one."""
        output, padded_shape = self._forward([patch.to(self.like)[None] for patch in patches])
        if self.adversary.output_transform is not None:
            output = self.adversary.output_transform(output)
        outputs = _split_batch(output, len(patches))
        return [_map_tensors(part, partial(_cropped, padded_shape, p.shape[1:])) for part, p in zip(outputs, patches)]

    def _forward(self, batches: Sequence[Tensor]) -> tuple[Any, list[int]]:
        """Networks do not say which sizes they accept, so the first input of each shape is padded until it works."""
        shape, adversary, errors = tuple(map(max, zip(*(batch.shape[2:] for batch in batches)))), self.adversary, []
        min_shape = [max(sizes) for sizes in zip(shape, adversary.patch_size(len(shape)) or shape)]
        trials = ([size + -size % multiple for size in min_shape] for multiple in _SIZE_MULTIPLES)
        known = adversary.accepted_sizes.get(shape)
        for padded, _ in itertools.groupby([known] if known else trials):
            try:
                inputs = [_pad_to_shape(batch, padded) for batch in batches]
                output = self.network(torch.cat(inputs) if len(inputs) > 1 else inputs[0])
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError) as error:
                errors.append(error)
            else:
                adversary.accepted_sizes[shape] = padded
                return output, padded
        raise ValueError(
            f"network fails on an input of shape {(len(batches), batches[0].shape[1], *shape)}, also when padded: "
            f"{errors[0]} Set roi_size to the size of its training patches, and image_keys to its input channels."
        ) from errors[0]


def _pad_to_shape(batch: Tensor, shape: Sequence[int]) -> Tensor:
    amounts = [amount for new, old in zip(shape[::-1], batch.shape[:1:-1]) for amount in (0, new - old)]
    return pad(batch, amounts, "replicate") if any(amounts) else batch


def _split_batch(output: Any, count: int) -> list[Any]:
    """Split every tensor in a nested output of ``count`` items into batches of one."""
    if isinstance(output, list | tuple):
        return [list(parts) for parts in zip(*(_split_batch(part, count) for part in output))]
    if isinstance(output, dict):
        return [dict(zip(output, parts)) for parts in _split_batch(list(output.values()), count)]
    is_batch = isinstance(output, Tensor) and output.ndim > 0 and len(output) == count > 1
    return list(output.split(1)) if is_batch else [output] * count


def _map_tensors(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, list | tuple):
        return [_map_tensors(part, change) for part in output]
    if isinstance(output, dict):
        return {name: _map_tensors(part, change) for name, part in output.items()}
    return change(output) if isinstance(output, Tensor) else output


def _cropped(padded_shape: Sequence[int], shape: Sequence[int], output: Tensor) -> Tensor:
    if list(output.shape[-len(shape) :]) != list(padded_shape):
        return output
    return output[tuple(slice(size) for size in (*output.shape[: -len(shape)], *shape))]


def _disturbed(output: Tensor) -> Tensor:
    """Other values in the same range, since the output may be probabilities."""
    return output.lerp(torch.rand(output.shape, generator=torch.Generator().manual_seed(0)).to(output), 0.5)


@with_gradients()
def _can_run_backward() -> bool:
    """False in a forked worker on a machine with an accelerator, once the parent has run a backward pass."""
    try:
        torch.ones(1, requires_grad=True).sum().backward()
    except RuntimeError:
        return False
    return True


def _prepare_image(image: Tensor) -> Tensor:
    image = image.to(torch.promote_types(image.dtype, torch.float32))
    return image if image.is_cpu and image.sum().isfinite() else image.nan_to_num(0, 0, 0)
