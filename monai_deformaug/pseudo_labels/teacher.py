"""A running mean of a network's weights, which predicts more steadily than the network itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from monai_deformaug.adversarial.weights import layout_of, private_copy, unwrapped, weights_of

# The share of training that the mean remembers.
_MEMORY = 0.04


class Teacher:
    def __init__(self, network: nn.Module, inferer: Callable[..., Any] | None = None) -> None:
        if not isinstance(network, nn.Module):
            raise TypeError(f"network is a {type(network).__name__}, but must be the torch module that you train.")
        self.student, self.inferer = unwrapped(network), inferer
        self._mean: nn.Module | None = None
        self._progress = 0.0

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in weights_of(self.student)), torch.device("cpu"))

    @torch.no_grad()
    def follow(self, progress: float) -> None:
        """By how far training has come, so that it does not matter how often this is called."""
        news, passed, self._progress = weights_of(self.student), progress - self._progress, progress
        if self._mean is None or passed < 0 or layout_of(news) != layout_of(weights_of(self._mean)):
            self._mean = private_copy(self.student).eval()
            return
        for old, new in zip(weights_of(self._mean), news):
            old.lerp_(new, 1 - math.exp(-passed / _MEMORY)) if old.is_floating_point() else old.copy_(new)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Any:
        if self._mean is None:
            self.follow(self._progress)
        assert self._mean is not None
        images = images.to(self.device)
        return self._mean(images) if self.inferer is None else self.inferer(images, self._mean)

    def state(self) -> dict[str, Any]:
        return {"progress": self._progress, "weights": None if self._mean is None else self._mean.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._mean, self._progress = None, state["progress"]
        if state["weights"] is not None:
            self._mean = private_copy(self.student).eval()
            self._mean.load_state_dict(state["weights"])


def prediction_for(image: Tensor, predict: Callable[[Tensor], Any]) -> Tensor:
    """``(channels, *shape)``, from a function of batches. Of several outputs, the first counts."""
    with torch.no_grad():
        output = predict(image[None] if image.is_floating_point() else image[None].float())
    output = torch.as_tensor(output[0] if isinstance(output, list | tuple) else output).as_subclass(Tensor)
    shape = image.shape[1:]
    if output.shape[-len(shape) :] != shape:
        raise ValueError(
            f"The prediction has shape {tuple(output.shape)}, but must end in the image's, {tuple(shape)}."
        )
    return output.reshape(-1, *shape)
