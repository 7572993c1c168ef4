"""A forked worker cannot touch a GPU, so it needs a loss whose class weights are on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from monai_deformaug.adversarial.weights import private_copy

_MOST_NESTING = 4


def loss_on_cpu(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A copy, also of a lambda or a partial around a loss. A function that holds no module or tensor is kept."""
    return _on_cpu(loss, _MOST_NESTING)


def _on_cpu(value: Any, depth: int) -> Any:
    if isinstance(value, nn.Module):
        return private_copy(value, device="cpu")
    if isinstance(value, Tensor):
        return value if value.is_cpu else value.detach().cpu()
    inner = partial(_on_cpu, depth=depth - 1)
    if depth and isinstance(value, partial):
        return partial(inner(value.func), *map(inner, value.args), **{k: inner(v) for k, v in value.keywords.items()})
    if depth and isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, inner(value.__self__))
    if depth and isinstance(value, FunctionType):
        names = {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
        old = [*names.values(), *(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
        new = list(map(inner, old))
        if any(a is not b for a, b in zip(old, new)):
            first_default = len(names) + len(value.__closure__ or ())
            cells, defaults = tuple(map(CellType, new[len(names) : first_default])), tuple(new[first_default:])
            copy = FunctionType(value.__code__, value.__globals__ | dict(zip(names, new)), None, defaults, cells)
            copy.__kwdefaults__ = value.__kwdefaults__
            return copy
    return value
