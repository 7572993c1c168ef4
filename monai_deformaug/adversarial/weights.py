"""Copies of a network's weights: private ones, and one in shared memory."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from monai_deformaug.utils.shared_memory import SharedArray

_ALIGNMENT = 16


class SharedWeights:
    """A network's weights in shared memory, and the network without them, from which a worker builds its own."""

    def __init__(self, network: nn.Module) -> None:
        weights = weights_of(network)
        self.sizes = sizes_of(weights)
        self.skeleton = private_copy(network, [torch.empty(0) for _ in weights], "cpu")
        padded_sizes = (weight.nbytes + -weight.nbytes % _ALIGNMENT for weight in weights)
        self._starts = list(itertools.accumulate(padded_sizes, initial=0))
        self._memory = SharedArray(self._starts[-1], "uint8")

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    def views(self) -> list[Tensor]:
        memory = torch.from_numpy(self._memory.values)
        return [
            memory[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for start, (shape, dtype) in zip(self._starts, self.sizes)
        ]


def unwrapped(network: nn.Module) -> nn.Module:
    """Running a distributed wrapper on one rank would deadlock the others, and a compiled one would compile again."""
    while True:
        if isinstance(network, DistributedDataParallel | nn.DataParallel):
            network = network.module
        elif isinstance(getattr(network, "_orig_mod", None), nn.Module):
            network = network.get_submodule("_orig_mod")
        else:
            return network


def weights_of(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def sizes_of(weights: Iterable[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(weight.shape, weight.dtype) for weight in weights]


def layout_of(weights: Iterable[Tensor]) -> list[tuple[Any, ...]]:
    return [(weight.shape, weight.dtype, weight.device) for weight in weights]


@torch.no_grad()
def fingerprint(parameters: Iterable[Tensor]) -> list[float]:
    return torch.stack([parameter.float().sum() for parameter in parameters]).tolist()


@torch.inference_mode(False)
def private_copy[Module: nn.Module](
    module: Module, weights: Sequence[Tensor] | None = None, device: Any = None
) -> Module:
    """A copy that needs no gradients, with its own weights or copies of these, and on ``device`` if that is given."""
    own, clones = weights_of(module), dict[int, Any]()
    for old, new in zip(own, own if weights is None else weights):
        clone = new.detach().to(device or new.device, copy=True)
        clones[id(old)] = nn.Parameter(clone, False) if isinstance(old, nn.Parameter) else clone
    with _DetachingCopies(device):
        return copy.deepcopy(module, clones)


@torch.no_grad()
def copy_weights(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Takes no lock: a read during a write mixes two neighbouring steps, which is as good a network to probe."""
    for target, source in zip(targets, sources):
        target.copy_(source)


class _DetachingCopies(TorchFunctionMode):
    """Torch refuses to deep-copy results of a forward pass, which DynUNet and weight normalisation keep."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().to(self.device or args[0].device, copy=True)
        return func(*args, **kwargs or {})
