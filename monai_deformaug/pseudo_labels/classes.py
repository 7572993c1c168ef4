"""Numbers the classes of a user's labels from 0, however those are stored."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from monai_deformaug.spatial.precision import multiply_matrices, without_autocast

MAX_CLASSES = 255
# Of a finished label map, against the other classes: more than carried labels can add to one.
_HARD_MARGIN = 4.0


class Classes:
    """Each class is one value of a label's channels: a class number, a one-hot row, or a set of overlapping regions.

    Class 0 is the background.
    """

    def __init__(self, labels: Sequence[Tensor]) -> None:
        self.dtype, num_channels = labels[0].dtype, len(labels[0])
        if any(len(label) != num_channels for label in labels):
            raise ValueError("The labels have different numbers of channels. Give them all the same preprocessing.")
        self._place_values = 2.0 ** torch.arange(num_channels, dtype=torch.float64)
        for label in labels:
            values = label.double()
            if not (values.frac().eq(0).all() and (num_channels == 1 or values.sub(0.5).abs().eq(0.5).all())):
                raise ValueError("A label has values between classes. Resample labels with mode='nearest'.")
        if num_channels > 52:  # their codes would not be exact, and only one-hot labels have so many
            self._place_values = torch.arange(1.0, num_channels + 1, dtype=torch.float64)
        found = [self._first_rows(label) for label in labels]
        is_one_hot = num_channels > 1 and all(bool((rows.sum(1) == 1).all()) for rows in found)
        background = torch.eye(1, num_channels, dtype=torch.float64) * is_one_hot
        rows = self._first_rows(torch.cat(found).T)
        self.rows = torch.cat([background, rows[(rows != background).any(1)]])
        if len(self) < 2:
            raise ValueError("The labels hold nothing but background. Give cases in which a structure is labelled.")
        if len(self) > MAX_CLASSES:
            raise ValueError(f"The labels hold {len(self)} different values, but the limit is {MAX_CLASSES} classes.")

    def __len__(self) -> int:
        return len(self.rows)

    def numbers_of(self, label: Tensor) -> Tensor:
        """``(*shape)``, as bytes. A value that no labelled case had is an error."""
        known, order = (self.rows @ self._place_values).to(label.device).sort()
        codes = self._codes(label)
        places = torch.searchsorted(known, codes).clamp(max=len(self) - 1)
        if (unknown := codes[known[places] != codes]).numel():
            raise ValueError(f"It holds the value {float(unknown[0]):g}, which none of the labelled cases has.")
        return order[places].byte()

    def label_of(self, numbers: Tensor) -> Tensor:
        """``(C, *shape)``, as the user's own labels are stored."""
        return self.rows.to(self.dtype).T.to(numbers.device)[:, numbers.long()]

    @without_autocast()
    def scores_of(self, prediction: Tensor) -> Tensor:
        """Log probabilities ``(classes, *shape)``, up to a constant, from logits, probabilities or a finished label.

        A class that the network has no channel for, such as an ignore value, gets minus infinity.
        """
        values, rows = prediction.float(), self.rows.to(prediction.device)
        if not values.isfinite().all():
            raise ValueError("The prediction is not finite. Check that the network's training has not diverged.")
        is_alike = len(values) == rows.shape[1]
        if is_alike and (not prediction.is_floating_point() or values.frac().eq(0).all()):
            return _HARD_MARGIN * one_hot(self.numbers_of(values).long(), len(self)).movedim(-1, 0)
        if values.min() >= 0 and values.max() <= 1:
            is_exclusive = not is_alike or (len(values) > 1 and bool((rows.sum(1) == 1).all()))
            values = values.clamp(min=1e-6).log() if is_exclusive else values.logit(1e-6)
        if is_alike and rows.max() <= 1:
            return multiply_matrices(rows.float(), values.flatten(1)).unflatten(1, values.shape[1:])
        channels = rows[:, 0].long()
        has_channel = (channels >= 0) & (channels < len(values))
        if rows.shape[1] > 1 or has_channel.sum() < 2:
            raise ValueError(
                f"The prediction has {len(values)} channel(s), which does not suit labels with {rows.shape[1]} "
                f"channel(s) and {len(self)} classes. It needs one for each class number, or for each of theirs."
            )
        return values[channels * has_channel].masked_fill(~has_channel.view(-1, *[1] * (values.ndim - 1)), -torch.inf)

    def _codes(self, label: Tensor) -> Tensor:
        return torch.tensordot(self._place_values.to(label.device), label.double(), dims=1)

    def _first_rows(self, label: Tensor) -> Tensor:
        codes, places = self._codes(label).flatten().unique(return_inverse=True)
        voxels = places.new_zeros(len(codes)).scatter_(0, places, torch.arange(len(places), device=places.device))
        return label.flatten(1).double()[:, voxels].T.cpu()
