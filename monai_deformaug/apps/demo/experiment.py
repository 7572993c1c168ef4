"""Trains one small network three times on the same two labels: as they are, deformed, and with the pool too."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.data import Dataset
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism
from torch import Tensor, nn

from monai_deformaug.apps.demo.picture import save_samples
from monai_deformaug.data.phantoms import NUM_CLASSES, make_phantoms
from monai_deformaug.pseudo_labels.dataset import SelfLabelledDataset
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.transforms.stat import RandStatDeformd
from monai_deformaug.utils.progress import ProgressBar

KEYS = ("image", "label")
_POOL_SIZE, _LABELLED, _HELD_OUT, _BATCH_SIZE = 30, 2, 40, 4


def run_demo(picture: Path, steps: int, seed: int) -> None:
    """``steps`` is the length of the fit, and of each of the three trainings."""
    picture.parent.mkdir(parents=True, exist_ok=True)
    set_determinism(seed)
    cases = make_phantoms(_POOL_SIZE + _HELD_OUT, (80, 80), seed)
    pool, labelled, held_out = cases[:_POOL_SIZE], cases[:_LABELLED], cases[_POOL_SIZE:]
    print(f"{len(pool)} phantoms, of which {len(labelled)} are labelled; {len(held_out)} more are for scoring.")
    space = DeformationSpace.fit([case["image"] for case in pool], steps=steps, seed=seed)

    start, deform = UNet(2, 1, NUM_CLASSES, (16, 32, 64), (2, 2), num_res_units=1), RandStatDeformd(KEYS, space)
    scores = {}
    for name in ("no augmentation", "RandStatDeformd", "SelfLabelledDataset too"):
        network = copy.deepcopy(start)
        dataset = Dataset(labelled, None if name == "no augmentation" else deform.set_random_state(seed))
        if name == "SelfLabelledDataset too":
            unlabelled = [case["image"] for case in pool[_LABELLED:]]
            dataset = SelfLabelledDataset(labelled, unlabelled, space, network, transform=deform)
        _train(network, dataset, steps, f"Training with {name}")
        scores[name] = _dice(network, held_out)
    print(*(f"{f'Dice with {name}:':35}{score:.1f}" for name, score in scores.items()), sep="\n")

    deform.prob = 1.0
    save_samples(labelled, deform, picture)
    print(f"Samples and their deformation grids are in {picture}")


def _batch(cases: Sequence[dict[str, Any]]) -> list[Tensor]:
    return [torch.stack([case[key].as_tensor() for case in cases]) for key in KEYS]


def _train(network: nn.Module, dataset: Dataset, steps: int, title: str) -> None:
    optimiser, loss = torch.optim.Adam(network.parameters(), 3e-3), DiceCELoss(to_onehot_y=True, softmax=True)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, steps, power=0.9)
    for step in ProgressBar(range(steps), title, mininterval=0.5):
        if isinstance(dataset, SelfLabelledDataset):
            dataset.step(step / steps)
        images, labels = _batch([dataset[index] for index in torch.randint(len(dataset), (_BATCH_SIZE,)).tolist()])
        optimiser.zero_grad()
        loss(network(images), labels).backward()
        optimiser.step()
        schedule.step()


@torch.no_grad()
def _dice(network: nn.Module, cases: Sequence[dict[str, Any]]) -> float:
    images, labels = _batch(cases)
    metric = DiceMetric(include_background=False, num_classes=NUM_CLASSES)
    return 100 * float(metric(network.eval()(images).argmax(1, keepdim=True), labels).mean())
