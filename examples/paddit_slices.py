"""The PADDIT paper's set-up: T1 and FLAIR are warped together in 3D, and a 2D network trains on their slices.

python examples/paddit_slices.py FOLDER

The folder holds NAME_T1.nii.gz, NAME_FLAIR.nii.gz and NAME_lesions.nii.gz for each subject, on one grid. The last
fifth of the subjects is held out for scoring, as long as three remain for the template.
"""

import argparse
from pathlib import Path

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, Dataset
from monai.inferers import SliceInferer
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism
from tqdm import trange

from monai_deformaug import PADDITd, PADDITTemplate

KEYS = ["image", "label"]
PATCH = (64, 64)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--em-steps", type=int, help="shortens the template's fit")
    return parser.parse_args()


def find_cases(folder):
    names = [path.name.removesuffix("_lesions.nii.gz") for path in sorted(folder.glob("*_lesions.nii.gz"))]
    return [
        {"image": [folder / f"{n}_T1.nii.gz", folder / f"{n}_FLAIR.nii.gz"], "label": folder / f"{n}_lesions.nii.gz"}
        for n in names
    ]


def main():
    arguments = parse_arguments()
    set_determinism(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cases = find_cases(arguments.folder)
    num_training = max(3, len(cases) - max(1, len(cases) // 5))
    training, held_out = cases[:num_training], cases[num_training:]

    preprocess = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.Orientationd(KEYS, "RAS", labels=None),
        transforms.NormalizeIntensityd("image", channel_wise=True),
    ]
    template = PADDITTemplate.fit(training, transform=transforms.Compose(preprocess), steps=arguments.em_steps)
    train_transforms = transforms.Compose(
        [
            *preprocess,
            PADDITd(KEYS, template),
            transforms.SpatialPadd(KEYS, (*PATCH, 1)),
            transforms.RandCropByPosNegLabeld(KEYS, "label", (*PATCH, 1), pos=3, num_samples=16),
            transforms.SqueezeDimd(KEYS, dim=-1, update_meta=False),
        ]
    )
    loader = DataLoader(CacheDataset(training, train_transforms, progress=False), shuffle=True)
    network = UNet(2, 2, 2, (16, 32, 64), (2, 2), num_res_units=2, norm="batch").to(device)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    for _ in trange(arguments.epochs, desc="Training the network"):
        for batch in loader:
            optimiser.zero_grad()
            loss(network(batch["image"].to(device)), batch["label"].to(device)).backward()
            optimiser.step()

    dice, infer = (
        DiceMetric(include_background=False, num_classes=2),
        SliceInferer(roi_size=PATCH, spatial_dim=2, sw_batch_size=32),
    )
    with torch.no_grad():
        for batch in DataLoader(Dataset(held_out or training, transforms.Compose(preprocess))):
            dice(infer(batch["image"].to(device), network.eval()).argmax(1, keepdim=True).cpu(), batch["label"])
    scored = f"{len(held_out)} held-out subjects" if held_out else "the training subjects, as there are no others"
    print(f"Dice {100 * dice.aggregate().item():.2f} on {scored}")


if __name__ == "__main__":
    main()
