import pytest
import torch

from monai_deformaug.data.images import Image
from monai_deformaug.registration.atlas import packed
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.training import Trainer


def test_a_non_finite_gradient_is_reported_and_never_saved(space, populations):
    pool = [packed(space.align(Image.of(case["image"], "image")).values) for case in populations[2][:3]]
    trainer = Trainer(Predictor.untrained(space.objective, 1, 0), pool, 0)
    next(trainer.predictor.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    trainer.step(2)
    for action in (trainer.state, lambda: trainer.step(2)):
        with pytest.raises(RuntimeError, match="non-finite"):
            action()
    assert all(weight.isfinite().all() for weight in trainer.predictor.parameters())
