import pytest
import torch
from monai.data import DataLoader, Dataset
from monai.transforms import Compose, Orientationd, ScaleIntensityd, SpatialPadd

from monai_deformaug import PADDITd
from tests.support import KEYS, deformation_of, details_of, dice


def on_template(template, case, values, mode=1):
    return template.register(case["image"], pose_only=True).warp(values, mode)


def fields(transform, case, count):
    transform.set_random_state(0)
    return torch.stack([deformation_of(transform(case)).field for _ in range(count)])


@pytest.mark.parametrize("index", [0, -1], ids=["fitted", "unseen"])
def test_the_residual_to_the_template_falls_with_time(templates, populations, ndim, index):
    template, case = templates(ndim), populations[ndim][index]
    samples = [PADDITd(KEYS, template, 1, time=time).set_random_state(0)(case) for time in (-0.5, 0, 0.5, 1)]
    residuals = [float((on_template(template, case, s["image"]) - template.image).square().mean()) for s in samples]
    assert residuals == sorted(residuals, reverse=True)
    assert details_of(samples[-1])["subject"] == index


def test_images_are_cubic_and_time_is_random_by_default(template, case):
    transform = PADDITd(KEYS, template, 1).set_random_state(0)
    samples = [transform(case) for _ in range(20)]
    times = [details_of(sample)["time"] for sample in samples]
    assert 0 < min(times) < 0.25 and 0.75 < max(times) < 1
    assert torch.equal(samples[0]["image"], deformation_of(samples[0]).warp(case["image"], "bicubic", "background"))
    assert all(deformation_of(sample).jacobian_determinant().min() > 0 for sample in samples)
    assert PADDITd(KEYS, template).prob == pytest.approx(2 / 3)


def test_a_subject_is_recognised_after_other_preprocessing(template, populations):
    changed = Compose(
        [ScaleIntensityd("image", 10, 900), Orientationd(KEYS, "PL", labels=None), SpatialPadd(KEYS, (70, 70))]
    )
    transform = PADDITd(KEYS, template, 1)
    assert [details_of(transform(changed(case)))["subject"] for case in populations[2]] == [*range(8), *[-1] * 8]


def test_transport_reaches_the_other_subjects_shape(template, populations):
    case, transform = populations[2][0], PADDITd(KEYS, template, 1, time=1, transport=True).set_random_state(0)
    gains = []
    for _ in range(8):
        sample = transform(case)
        other = populations[2][details_of(sample)["other_subject"]]
        target = on_template(template, other, other["label"], 0)
        after, before = (dice(on_template(template, case, x["label"], 0), target) for x in (sample, case))
        assert other is not case
        gains.append(after - before)
    assert sum(gains) / len(gains) > 3


def test_tempering_widens_the_draws(template, populations):
    spreads = [
        fields(PADDITd(KEYS, template, 1, time=1, temperature=t), populations[2][0], 30).std(0).mean()
        for t in (1, 1.01, 100)
    ]
    assert float(spreads[1]) == pytest.approx(float(spreads[0]), rel=0.3)
    assert spreads[2] > 1.25 * spreads[0]


def test_fresh_draws_continue_the_chain_in_the_main_process(template, populations):
    case, transform = populations[2][0], PADDITd(KEYS, template, 1, time=1, fresh=True)
    stored = fields(PADDITd(KEYS, template, 1, time=1), case, 60).unique(dim=0)
    with torch.inference_mode():
        fresh = fields(transform, case, 25).unique(dim=0)
    assert len(stored) <= 16 < len(fresh)
    assert (fresh.mean(0) - stored.mean(0)).norm() < 0.5 * stored.mean(0).norm()
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(DataLoader(Dataset([case], transform), num_workers=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": (1, 0)}, "time is"),
        ({"temperature": 0.5}, "temperature is"),
        ({"temperature": 2, "fresh": True}, "Drop one"),
    ],
)
def test_bad_arguments_fail_in_the_constructor(template, options, message):
    with pytest.raises(ValueError, match=message):
        PADDITd(KEYS, template, **options)
