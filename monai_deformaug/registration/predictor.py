"""The network that predicts a field from a pair of aligned images."""

from __future__ import annotations

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import interpolate, leaky_relu

from monai_deformaug.registration.losses import local_contrast
from monai_deformaug.registration.objective import Objective
from monai_deformaug.spatial.jacobian import central_differences
from monai_deformaug.spatial.separable import blur, resize
from monai_deformaug.utils.cuda_graphs import CudaGraphCache

_CONTRAST_SIGMA = 3.0


class Predictor(nn.Module):
    """Small U-Nets in a row. Each sees the pair as the earlier ones left it, and adds to their field.

    Besides the images, each gets the force that a classical registration would follow. A linear filter of that force
    is already a useful field, so training takes minutes.
    """

    def __init__(self, objective: Objective, num_channels: int, widths: list[int], num_stages: int) -> None:
        super().__init__()
        self.objective, self.num_channels, self.widths = objective, num_channels, widths
        self.graphs, ndim = CudaGraphCache(), objective.grid.ndim
        self.cell = {f"c{axis}": min(size, 2) for axis, size in enumerate(objective.grid.shape)}
        inputs = 2 * num_channels * torch.Size(self.cell.values()).numel() + 3 * ndim + 1
        self.stages = nn.ModuleList(_UNet(ndim, inputs, widths) for _ in range(num_stages))
        self.to(memory_format=torch.channels_last if ndim == 2 else torch.channels_last_3d)  # type: ignore[call-overload]

    @classmethod
    def untrained(cls, objective: Objective, num_channels: int, seed: int) -> Predictor:
        widths = [16, 32, 48, 48] if objective.grid.ndim == 2 else [16, 32, 48]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(objective, num_channels, widths, num_stages=2)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def state(self) -> dict[str, Any]:
        return {
            "objective": self.objective.state(),
            "size": {"num_channels": self.num_channels, "widths": self.widths, "num_stages": len(self.stages)},
            "weights": {name: weight.cpu() for name, weight in self.state_dict().items()},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Predictor:
        with torch.random.fork_rng(devices=[]):
            size = state["size"]
            objective = Objective.from_state(state["objective"])
            predictor = cls(objective, size["num_channels"], size["widths"], size["num_stages"])
        predictor.load_state_dict(state["weights"])
        return predictor.requires_grad_(False)

    def predict(self, moving: Tensor, fixed: Tensor) -> Tensor:
        """`forward` without autograd, from a CUDA graph where the shapes recur."""
        # The address changes when the module is moved.
        return self.graphs.run(next(self.parameters()).data_ptr(), self, moving, fixed)

    def forward(self, moving: Tensor, fixed: Tensor) -> Tensor:
        """Fields ``(B, ndim, *lattice)`` that pull each moving image onto its fixed one."""
        flow, shape = self.objective.flow, self.objective.grid.shape
        mask = moving[:, -1:] * fixed[:, -1:]
        target = local_contrast(fixed[:, :-1], [_CONTRAST_SIGMA] * len(shape))
        source = local_contrast(moving[:, :-1], [_CONTRAST_SIGMA] * len(shape)).expand_as(target)
        fields = displacement = fixed.new_zeros(len(fixed), len(shape), *flow.grid.shape)
        for number, stage in enumerate(self.stages):
            with torch.no_grad():
                if number:
                    displacement = flow.linearise(fields)
                warped = self.objective.warp(source, displacement) if number else source
                features = torch.cat([self._features(warped, target, mask), displacement / min(flow.spacing_mm)], dim=1)
            fields = fields + stage(features) * self.objective.field_unit(fields)
        return fields

    def _features(self, warped: Tensor, target: Tensor, mask: Tensor) -> Tensor:
        axes, cell = [f"x{axis}" for axis in range(len(self.cell))], " ".join(self.cell)
        split = "b c " + " ".join(f"({x} {c})" for x, c in zip(axes, self.cell))
        slopes = torch.stack(central_differences(warped + target, len(axes)), dim=1)
        sigmas, lattice = [0.6] * len(axes), self.objective.flow.grid.shape
        # Channels are averaged after the blur, where there is an eighth as much to do.
        forces = blur(slopes * (target - warped).mul_(mask)[:, None], sigmas, lattice).mean(2) * 2
        steepness = blur(slopes.square_(), sigmas, lattice).mean(2)
        return torch.cat(
            [
                rearrange(torch.cat([warped, target], 1), f"{split} -> b (c {cell}) {' '.join(axes)}", **self.cell),
                forces,
                steepness,
                blur(mask, sigmas, lattice) * 2,
            ],
            dim=1,
        )


class _Conv3d(nn.Conv3d):
    """For a batch of one small volume on a CPU, torch would pick a convolution that is ten times slower."""

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1 or not input.is_cpu or not torch.backends.mkldnn.is_available():
            return super().forward(input)
        return torch.mkldnn_convolution(input, self.weight, self.bias, self.padding, self.stride, self.dilation, 1)  # type: ignore[arg-type]


class _UNet(nn.Module):
    def __init__(self, ndim: int, inputs: int, widths: list[int]) -> None:
        super().__init__()
        conv = nn.Conv2d if ndim == 2 else _Conv3d
        pairs = list(zip(widths, widths[1:]))
        self.stem = conv(inputs, widths[0], 3, padding=1)
        self.down = nn.ModuleList(conv(fine, coarse, 3, stride=2, padding=1) for fine, coarse in pairs)
        self.mix = nn.ModuleList(conv(coarse, coarse, 3, padding=1) for _, coarse in pairs)
        self.narrow = nn.ModuleList(conv(coarse, fine, 1) for fine, coarse in pairs)
        self.up = nn.ModuleList(conv(fine, fine, 3, padding=1) for fine, _ in pairs)
        self.heads = nn.ModuleList(conv(width, ndim, 1) for width in widths)
        for head in self.heads:
            for parameter in head.parameters():
                nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        skips = [leaky_relu(self.stem(features), 0.2)]
        for down, mix in zip(self.down, self.mix):
            hidden = leaky_relu(down(skips[-1]), 0.2)
            skips.append(hidden + leaky_relu(mix(hidden), 0.2))
        hidden = skips.pop()
        field = self.heads[-1](hidden)
        for level in reversed(range(len(skips))):
            shape = skips[level].shape[2:]
            hidden = skips[level] + interpolate(self.narrow[level](hidden), shape)
            hidden = hidden + leaky_relu(self.up[level](hidden), 0.2)
            field = resize(field.contiguous(), shape) + self.heads[level](hidden)
        return field.contiguous()
