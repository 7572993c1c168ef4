import pytest
import torch
from torch import nn


class Oracle(nn.Module):
    """Knows the label of each of these cases, and gets it wrong as ``spoil`` says."""

    def __init__(self, cases, spoil=lambda label, number: label, num_classes=4):
        super().__init__()
        self.sharpness = nn.Parameter(torch.tensor(8.0))
        labels = [spoil(case["label"].as_tensor()[0].long().clone(), number) for number, case in enumerate(cases)]
        self.register_buffer("images", torch.stack([case["image"].as_tensor() for case in cases]))
        self.register_buffer("answers", nn.functional.one_hot(torch.stack(labels), num_classes).movedim(-1, 1).float())

    def forward(self, image):
        nearest = (self.images - image.as_subclass(torch.Tensor)).flatten(1).norm(dim=1).argmin()
        return self.sharpness * self.answers[nearest][None]


@pytest.fixture
def oracle():
    return Oracle


@pytest.fixture
def labelled(populations):
    return populations[2][:3]


@pytest.fixture
def pool(populations):
    return populations[2][3:9]
