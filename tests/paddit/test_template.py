import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage

from monai_deformaug import Deformation, DeformationSpace, PADDITd, PADDITTemplate
from monai_deformaug.paddit.chains import ChainRun
from monai_deformaug.paddit.em import TemplateEM
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.separable import blur
from tests.support import KEYS, dice, images_of, interior, smooth_field


def quick_fit(images, **options):
    defaults = {"steps": 2, "predictor_steps": 2, "num_draws": 8, "seed": 0, "progress": False, "device": "cpu"}
    return PADDITTemplate.fit(images, **defaults | options)


def test_a_planted_template_and_sigma_are_recovered():
    shape, sigma, generator = (56, 56), torch.tensor([4.0, 30.0]), torch.Generator().manual_seed(0)
    planted = torch.tanh(smooth_field(shape, 4, sigma=2.5, channels=2)) * torch.tensor([50.0, 200]).view(2, 1, 1) + 300
    velocities = torch.stack([smooth_field(shape, 4, seed, sigma=7) for seed in range(1, 17)])
    images = [
        Deformation(moves).warp(planted, 3) + sigma.view(2, 1, 1) * torch.randn(2, *shape, generator=generator)
        for moves in exponential(velocities - velocities.mean(0))
    ]
    template = quick_fit(images, steps=3, predictor_steps=60)
    truth = template.register(planted, pose_only=True).warp(planted, 3)
    errors = [
        interior(x.as_tensor() - truth, 2, 5).square().mean((1, 2)).sqrt()
        for x in (template.image, template.mean_image)
    ]
    assert (errors[0] < 0.7 * errors[1]).all() and (errors[0] < 0.1 * planted.std((1, 2))).all()
    torch.testing.assert_close(template.sigma, sigma, rtol=0.2, atol=0)


def test_the_template_is_sharper_and_labels_agree_better_than_after_pose_alone(templates, populations, ndim):
    template, cases = templates(ndim), populations[ndim][:8]

    def agreement(**options):
        labels = torch.stack([template.register(c["image"], **options).warp(c["label"], 0) for c in cases])
        return np.mean([dice(label, labels.mode(0).values) for label in labels])

    assert agreement() > agreement(pose_only=True) + 2
    assert template.image.diff().square().mean() > 1.05 * template.mean_image.diff().square().mean()
    assert 0.5 < template.report.acceptance < 0.95 and template.report.divergences == 0


def test_a_loaded_template_draws_the_same_samples(template, populations, tmp_path):
    template.save(tmp_path / "template.pt")
    for case in (populations[2][0], populations[2][-1]):
        samples = [PADDITd(KEYS, t, 1).set_random_state(3)(case)["image"] for t in (template, tmp_path / "template.pt")]
        assert torch.equal(*samples)
    with pytest.raises(ValueError, match="holds a PADDITTemplate"):
        DeformationSpace.load(tmp_path / "template.pt")


@pytest.mark.parametrize("name", ["template.nii", "template.nii.gz"])
def test_the_template_is_written_as_nifti(templates, ndim, tmp_path, name):
    template = templates(ndim)
    template.save_image(tmp_path / name)
    written = nibabel.load(tmp_path / name)
    np.testing.assert_array_equal(written.get_fdata(), template.image[0])
    np.testing.assert_allclose(written.affine, template.image.affine, atol=1e-4)
    with pytest.raises(ValueError, match="must end in"):
        template.save_image(tmp_path / "template.png")


def test_several_channels_and_a_flat_axis(populations, tmp_path):
    planes = [torch.cat([x, 5 - blur(x.as_tensor(), [1, 1])]).as_tensor() for x in images_of(populations[2][:3])]
    images = [MetaTensor(plane[..., None], affine=populations[2][0]["image"].affine) for plane in planes]
    template = quick_fit(images)
    template.save_image(tmp_path / "template.nii")
    assert torch.equal(LoadImage(ensure_channel_first=True)(tmp_path / "template.nii"), template.image)
    assert template.sigma.shape == (2,)
    assert not torch.equal(PADDITd("image", template, 1)({"image": images[0]})["image"], images[0])


@pytest.mark.parametrize(("stage", "step"), [(TemplateEM, 5), (ChainRun, 0)])
def test_an_interrupted_fit_resumes_to_the_same_draws(populations, tmp_path, monkeypatch, stage, step):
    pool, original, taken = images_of(populations[2][:3]), stage.step, []
    whole = quick_fit(pool)

    def interruptible(self, total):
        taken.append(self.steps_done)
        if len(taken) == step + 1:
            raise KeyboardInterrupt
        return original(self, total)

    monkeypatch.setattr(stage, "step", interruptible)
    monkeypatch.setattr("monai_deformaug.registration.checkpoints._SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(KeyboardInterrupt):
        quick_fit(pool, checkpoint=tmp_path / "fit.pt")
    torch.testing.assert_close(quick_fit(pool, checkpoint=tmp_path / "fit.pt").bank.draws, whole.bank.draws)
    assert taken == [*range(step + 1), step]
    for setting in ({"steps": 1}, {"predictor_steps": 1}, {"num_draws": 9}):
        with pytest.raises(ValueError, match=f"differs in: {next(iter(setting))}"):
            quick_fit(pool, checkpoint=tmp_path / "fit.pt", **setting)


@pytest.mark.parametrize(
    "options", [{"steps": 0}, {"num_draws": 2}, {"control_spacing_mm": 0}, {"control_spacing_mm": 0.1}]
)
def test_bad_arguments_are_named(populations, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        quick_fit(images_of(populations[2][:3]), **options)
