"""Train a segmentation network from a few labels of a Decathlon-layout folder.

python examples/decathlon.py Task04_Hippocampus --labels 4 --augmentation adveig
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, Dataset
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism
from torch.utils.data import RandomSampler
from tqdm import tqdm

from monai_deformaug import (
    PADDITd,
    RandAdvEigDeformd,
    RandEigDeformd,
    RandStatDeformd,
    decathlon_split,
    fit_once,
)
from monai_deformaug.bundles import Plan, draw_cases, template_subjects

KEYS = ["image", "label"]
BATCH_SIZE = 4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--augmentation", default="adveig", choices=["none", "stat", "eig", "adveig", "paddit"])
    parser.add_argument("--options", type=json.loads, default={}, help='for the transform, as JSON: {"prob": 0.8}')
    parser.add_argument("--labels", type=int, default=4, help="how many training cases keep their label")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=0, help="chooses the labelled cases and the initial weights")
    parser.add_argument("--split", default="test", choices=["validation", "test"], help="the cases to score")
    parser.add_argument("--fitted", type=Path, help="keep the fitted model in this folder for the next run")
    parser.add_argument("--weights", type=Path, help="save the trained network's weights here")
    return parser.parse_args()


def make_augmentation(arguments, labelled, pool, preprocess, network, loss, roi_size):
    def fitted(kind, cases):
        with tempfile.TemporaryDirectory() as scratch:
            return fit_once(kind, [case["image"] for case in cases], arguments.fitted or scratch, preprocess)

    if arguments.augmentation == "none":
        return transforms.Identityd(KEYS)
    if arguments.augmentation == "paddit":
        return PADDITd(KEYS, fitted("template", template_subjects(labelled, pool)), **arguments.options)
    space = fitted("space", pool)
    if arguments.augmentation in ("stat", "eig"):
        transform_class = RandStatDeformd if arguments.augmentation == "stat" else RandEigDeformd
        return transform_class(KEYS, space, **arguments.options)
    return RandAdvEigDeformd(KEYS, space, network, loss, roi_size=roi_size, **arguments.options)


def train(network, loss, dataset, steps, device):
    sampler = RandomSampler(dataset, num_samples=steps * BATCH_SIZE)
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, steps, power=0.9)
    for batch in tqdm(DataLoader(dataset, batch_size=BATCH_SIZE, sampler=sampler), "Training the network"):
        image, label = (batch[key].as_tensor().to(device) for key in KEYS)
        optimiser.zero_grad()
        loss(network(image), label).backward()
        optimiser.step()
        schedule.step()


@torch.no_grad()
def evaluate(network, dataset, roi_size, num_classes, device):
    dice = DiceMetric(include_background=False, num_classes=num_classes)
    for batch in DataLoader(dataset):
        logits = sliding_window_inference(batch["image"].to(device), roi_size, BATCH_SIZE, network.eval())
        dice(logits.argmax(1, keepdim=True).cpu(), batch["label"])
    return 100 * dice.aggregate().item()


def main():
    arguments = parse_arguments()
    set_determinism(arguments.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    split = decathlon_split(arguments.folder)
    labelled = draw_cases(split["training"], arguments.labels, arguments.seed)

    preprocess = Plan.measure(split["training"]).preprocessing()
    cached = CacheDataset(labelled, preprocess, progress=False)
    channels, *shape = np.max([case["image"].shape for case in cached], axis=0).tolist()
    roi_size = [min(size + -size % 16, 96 if len(shape) == 3 else 256) for size in shape]
    num_classes = 1 + max(int(case["label"].max()) for case in cached)
    network = UNet(len(shape), channels, num_classes, (16, 32, 64, 128), (2, 2, 2), num_res_units=2).to(device)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)

    augment = transforms.Compose(
        [
            make_augmentation(arguments, labelled, split["training"], preprocess, network, loss, roi_size),
            transforms.SpatialPadd(KEYS, roi_size),
            transforms.RandCropByPosNegLabeld(KEYS, "label", roi_size),
        ]
    )
    train(network, loss, Dataset(cached, augment), arguments.steps, device)
    if arguments.weights:
        torch.save(network.state_dict(), arguments.weights)
    dice = evaluate(network, Dataset(split[arguments.split], preprocess), roi_size, num_classes, device)
    print(f"{arguments.augmentation}: Dice {dice:.2f} on {len(split[arguments.split])} {arguments.split} cases")


if __name__ == "__main__":
    main()
