"""Judges a network's prediction by the labels that registration carried onto the same image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from monai_deformaug.pseudo_labels.votes import NO_VIEW, Votes, dice_by_class

_LEAST_SUPPORT = 0.15
_LEAST_DICE = 0.25
_MOST_ERASED = 0.1
_ASSUMED_DICE, _FEW_PARTS = 0.5, 3
_SPECK_SHARE = 0.02
# Keeps what the votes add to a class's log probability under 2, so that they never overrule a confident network.
_VOTE_FLOOR = 0.16
# A network whose agreement with the votes is short by this share is left out altogether.
_FULL_SHORTFALL = 0.2
_LEARNED_DICE, _TRIALS_PER_CLASS = 0.5, 2


@dataclass(frozen=True)
class Reliability:
    """How far carried labels can be believed, for each class.

    Attributes:
        dice: theirs against true labels; 0 for the background, and for what registration cannot place, such as lesions.
        may_erase: whether a predicted part that lies far from them is to be dropped.
    """

    dice: Tensor
    may_erase: Tensor

    @classmethod
    def measured(cls, trials: Iterable[tuple[Tensor, Votes]], num_classes: int) -> Reliability:
        """From true labels and the votes on them. A class may be erased if that would have left the truth alone."""
        scores, erased, total = [], torch.zeros(num_classes), torch.zeros(num_classes)
        for truth, votes in trials:
            scores.append(dice_by_class(truth, votes.winners(), num_classes))
            for number, _, _, sizes, is_stray in _parts(truth, votes.shares(num_classes)):
                # By their roots, or one large lesion would outweigh many small ones.
                erased[number] += np.sqrt(sizes[is_stray]).sum()
                total[number] += np.sqrt(sizes).sum()
        dice = torch.stack(scores).nanmean(0).nan_to_num()
        return cls(dice * (dice >= _LEAST_DICE), (dice >= _LEAST_DICE) & (erased <= _MOST_ERASED * total))

    @classmethod
    def assumed(cls, truth: Tensor, num_classes: int) -> Reliability:
        """One case cannot be left out. So a structure in few parts is taken for an organ, and vetted if it is whole."""
        counts = torch.full((num_classes,), torch.inf)
        for number, _, _, sizes, _ in _parts(truth, torch.ones(()).expand(num_classes, *truth.shape)):
            counts[number] = int((sizes > _SPECK_SHARE * sizes.max()).sum())
        return cls(_ASSUMED_DICE * (counts <= _FEW_PARTS), counts == 1)


def reliance_on_votes(trials: Iterable[tuple[Tensor, Votes]], reliability: Reliability) -> Tensor:
    """For each class, from 0 to 1, how far a young network is behind the votes. ``trials`` has its scores.

    A good network would agree with the votes about as well as true labels do.
    """
    rows = []
    for scores, votes in trials:
        predicted = _winners(scores)
        rows.append(_agreement(predicted, votes, len(scores)).where(_is_present(predicted, len(scores)), torch.nan))
    # The better cases count, since in the others registration may be at fault.
    shortfall = 1 - torch.stack(rows).nanquantile(0.75, dim=0) / reliability.dice
    return (shortfall / _FULL_SHORTFALL).nan_to_num(0, 0, 0).clamp(0, 1)


def unlearned_classes(truths: Sequence[Tensor], scores_at: Callable[[int], Tensor], num_classes: int) -> Tensor:
    """Whether a network still misses each class in its own labelled cases. ``scores_at`` runs it on one of them."""
    has_class = torch.stack([_is_present(truth, num_classes) for truth in truths])
    rows = []
    for index in (has_class & (has_class.cumsum(0) <= _TRIALS_PER_CLASS)).any(1).nonzero()[:, 0].tolist():
        dice = dice_by_class(_winners(scores_at(index)).to(truths[index].device), truths[index], num_classes)
        rows.append(dice.where(has_class[index], torch.nan))
    return torch.stack(rows).nanmean(0) < _LEARNED_DICE


def vetted(
    scores: Tensor,
    votes: Votes,
    reliability: Reliability,
    reliance: Tensor | None = None,
    unlearned: Tensor | bool = False,
) -> tuple[Tensor, float]:
    """Probabilities ``(classes, *shape)`` from a network's ``scores`` and the votes, and the trust in them.

    ``unlearned`` marks the classes that the network cannot find yet. With a ``reliance``, the votes stand in for it.
    """
    shares, weights = votes.shares(len(scores)), reliability.dice.to(scores.device)
    predicted = _winners(scores)
    # Against the background's, so that a class that registration cannot place keeps the network's own odds.
    leaning = (shares + _VOTE_FLOOR).log_()
    scores = torch.addcmul(scores, leaning - leaning[:1], weights.view(-1, *[1] * predicted.ndim))
    for number, box, parts, _, is_stray in _parts(_winners(scores), shares):
        if reliability.may_erase[number] and is_stray.any():
            # With a rim, where the class came second and would be sampled.
            stray = (
                ndimage.binary_dilation(np.append(False, is_stray)[parts], iterations=2)
                & (np.append(True, is_stray)[parts])
            )
            scores[number][box].masked_fill_(torch.from_numpy(stray).to(scores.device), -torch.inf)
    probabilities = scores.softmax(0)
    trust = _weighted(_agreement(predicted, votes, len(scores)), reliability.dice) * _confidence(probabilities)
    if reliance is not None:
        # A structure that the network has learned, but finds nowhere, may really be absent.
        reliance = (reliance * _is_present(predicted, len(scores))).maximum((reliability.dice > 0) * unlearned)
        if reliance.any():
            probabilities = _towards_votes(probabilities, votes, reliance, weights)
    return probabilities, trust


def _towards_votes(probabilities: Tensor, votes: Votes, reliance: Tensor, dice: Tensor) -> Tensor:
    """What registration cannot place, such as a lesion, keeps its probability."""
    voted = votes.shares(len(dice)).div_(2)
    voted.scatter_add_(0, votes.winners()[None].long(), torch.full_like(voted[:1], 0.5))
    room = 1 - probabilities[1:][dice[1:] == 0].sum(0)
    shares = reliance.to(voted).view(-1, *[1] * room.ndim) * votes.seen()
    mixed = probabilities.lerp(voted.mul_(room), shares)
    mixed[0] = (1 - mixed[1:].sum(0)).clamp(min=0)
    return mixed.div_(mixed.sum(0))


def _agreement(predicted: Tensor, votes: Votes, num_classes: int) -> Tensor:
    return dice_by_class(predicted.masked_fill(~votes.seen(), NO_VIEW), votes.winners(), num_classes)


def _is_present(numbers: Tensor, num_classes: int) -> Tensor:
    return torch.bincount(numbers.flatten(), minlength=num_classes).cpu() > 0


def trust_in_votes(votes: Votes, winners: Tensor, num_classes: int) -> float:
    """Without a network: how well the sources agree with their result, and how alike the images became."""
    agreement = torch.stack([dice_by_class(own, winners, num_classes) for own in votes.numbers]).nanmean()
    return float(agreement.nan_to_num()) * votes.likeness**0.5


def _winners(scores: Tensor) -> Tensor:
    return scores.max(0).indices.byte()  # several times quicker than argmax on a CPU


def _weighted(scores: Tensor, weights: Tensor) -> float:
    """1 if no class can be judged."""
    weights = weights * scores.isfinite()
    return float((scores.nan_to_num() * weights).sum() / weights.sum()) if weights.any() else 1.0


def _confidence(probabilities: Tensor) -> float:
    """The Dice to expect between two labels drawn from these probabilities."""
    structures = probabilities[1:].flatten(1)
    volumes = structures.sum(1)
    return float((structures.square().sum(1) / volumes)[volumes > 1].mean().nan_to_num())


def _parts(
    numbers: Tensor, shares: Tensor
) -> Iterator[tuple[int, tuple[slice, ...], np.ndarray, np.ndarray, np.ndarray]]:
    """For each class: its box, its connected parts in there numbered from 1, their sizes, and which are strays.

    A stray lies away from the votes while another part lies under them. If none does, registration has failed here.
    """
    values = numbers.cpu().numpy()
    for number, tight in enumerate(ndimage.find_objects(values), start=1):
        if tight is not None:
            box = tuple(slice(max(axis.start - 2, 0), axis.stop + 2) for axis in tight)
            parts = ndimage.label(values[box] == number, np.ones([3] * values.ndim))[0]
            sizes = np.bincount(parts.ravel())[1:]
            support = np.bincount(parts.ravel(), shares[number][box].cpu().numpy().ravel())[1:] / sizes
            is_supported = support >= _LEAST_SUPPORT
            has_anchor = sizes[is_supported].sum() > 5 * _SPECK_SHARE * sizes.max()
            yield number, box, parts, sizes, ~is_supported & has_anchor
