import copy
import pickle

import pytest
import torch
from monai.data import Dataset, MetaTensor
from monai.transforms import (
    Compose,
    EnsureChannelFirstd,
    LoadImaged,
    NormalizeIntensityd,
    Orientationd,
    RandFlipd,
    Spacingd,
)
from torch.nn.functional import pad

from monai_deformaug import DeformationSpace, RandEigDeformd, decathlon_split
from monai_deformaug.data.images import Image
from monai_deformaug.data.phantoms import make_phantoms
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.training import Trainer
from monai_deformaug.utils.cache import BoundedCache
from tests.support import (
    KEYS,
    deformation_of,
    dice,
    images_of,
    mean_move,
    quick_fit,
    real_data,
    transform_named,
    write_decathlon,
)


def mean_dice(space, pairs, **options):
    warps = [space.register(a["image"], b["image"], **options).warp(a["label"], "nearest") for a, b in pairs]
    return sum(dice(warped, b["label"]) for warped, (_, b) in zip(warps, pairs)) / len(pairs)


def test_training_and_refinement_each_improve_unseen_pairs(spaces, populations, model, ndim):
    space, unseen = spaces(model, ndim), populations[ndim][12:]
    pairs = list(zip(unseen, unseen[1:]))
    predictor = Predictor.untrained(space.objective, 1, 0)
    untrained = DeformationSpace(space.specification, space.atlas, predictor, space.population, space.report)
    predicted = mean_dice(space, pairs, detail=False)
    assert predicted > mean_dice(untrained, pairs, detail=False) + 1.5
    assert mean_dice(space, pairs, detail=False, refine_steps=20) > predicted
    assert mean_dice(space, pairs) > predicted
    assert space.report.similarity > space.report.similarity_after_pose


def test_register_bridges_orientation_spacing_and_field_of_view(space, populations, device):
    moving, fixed = populations[2][-2:]
    changed = Compose([Orientationd(KEYS, "PL", labels=None), Spacingd(KEYS, (3.0, 3.5), mode=[1, 0])])(moving)
    deformation = space.register(1000 * changed["image"].to(device), fixed["image"].to(device))
    assert deformation.input_grid.shape == changed["image"].shape[1:]
    assert deformation.jacobian_determinant().min() > 0
    assert dice(deformation.warp(changed["label"], 0), fixed["label"]) > mean_dice(space, [(moving, fixed)]) - 4


def test_refinement_works_under_inference_mode(space, populations):
    a, b = images_of(populations[2][12:14])
    with torch.inference_mode():
        inside = space.register(a + 1, b, refine_steps=3)
    torch.testing.assert_close(inside.field, space.register(a + 1, b, refine_steps=3).field)


def test_shifting_and_padding_the_pool_keeps_the_size_of_samples(space, populations, case):
    generator = torch.Generator().manual_seed(0)
    padded = []
    for image in images_of(populations[2][:12]):
        values = pad(image.as_tensor(), torch.randint(25, (4,), generator=generator).tolist())
        # Noise, so that the padding cannot simply be cropped off.
        values = torch.where(values == 0, 0.04 * torch.randn(values.shape, generator=generator).abs(), values)
        affine = image.affine.clone()
        affine[:2, 3] = 300 * torch.randn(2, generator=generator)
        padded.append(MetaTensor(values, affine=affine))
    before, after = (mean_move(RandEigDeformd(KEYS, s, 1, r=2), case) for s in (space, quick_fit(padded, steps=120)))
    assert after == pytest.approx(before, rel=0.25)


def test_every_form_of_pool_gives_the_same_space(populations, tmp_path):
    folder = write_decathlon(populations[2][:3], tmp_path / "données de test")
    (folder / "imagesTr" / "._case_1.nii.gz").write_bytes(b"resource fork")
    paths = sorted((folder / "imagesTr").glob("case*"))
    normalise = NormalizeIntensityd("image")
    preprocess = Compose(
        [LoadImaged(KEYS), EnsureChannelFirstd(KEYS), Orientationd(KEYS, "RA", labels=None), normalise]
    )
    expected = quick_fit(images_of(populations[2][:3]), pairwise=True).population.scans.float()
    for images, transform in [
        (folder, None),
        (paths, preprocess),
        (paths, normalise),
        (iter(populations[2][:3]), None),
        (Dataset([{"image": path} for path in paths], LoadImaged("image")), None),
    ]:
        assert (quick_fit(images, transform=transform, pairwise=True).population.scans - expected).abs().mean() < 0.1
    assert not preprocess.transforms[0].allow_missing_keys


@pytest.mark.parametrize("shape", [(40, 40, 1), (40, 40, 3)])
def test_thin_stacks_fit_and_deform(shape, model):
    cases = [
        {key: MetaTensor(x.as_tensor()[..., None].expand(1, *shape), affine=x.affine) for key, x in case.items()}
        for case in make_phantoms(4, shape[:2])
    ]
    sample = RandEigDeformd(KEYS, quick_fit(images_of(cases), model=model, steps=80), 1).set_random_state(0)(cases[0])
    moves = deformation_of(sample).displacement
    assert moves[:2].abs().max() > 0.1
    assert shape[2] > 1 or moves[2].abs().max() < 1e-3


def test_an_interrupted_fit_resumes_to_the_same_weights(populations, tmp_path, monkeypatch):
    pool, path = images_of(populations[2][:3]), tmp_path / "fit.pt"
    whole, step, taken = quick_fit(pool, steps=8), Trainer.step, []

    def interruptible(self, total):
        taken.append(self.steps_done)
        if len(taken) == 6:
            raise KeyboardInterrupt
        return step(self, total)

    monkeypatch.setattr(Trainer, "step", interruptible)
    monkeypatch.setattr("monai_deformaug.registration.checkpoints._SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(KeyboardInterrupt):
        quick_fit(pool, steps=8, checkpoint=path)
    resumed = quick_fit(pool, steps=8, checkpoint=path)
    assert taken == [0, 1, 2, 3, 4, 5, 5, 6, 7]
    torch.testing.assert_close(resumed.predictor.state_dict(), whole.predictor.state_dict())
    with pytest.raises(ValueError, match=r"fit\.pt.*differs in: images"):
        quick_fit(images_of(populations[2][1:4]), steps=8, checkpoint=path)


@pytest.mark.parametrize("steps", [2, 9])
def test_a_checkpoint_of_another_length_is_refused(populations, tmp_path, steps):
    quick_fit(images_of(populations[2][:3]), steps=6, checkpoint=tmp_path / "fit.pt")
    with pytest.raises(ValueError, match="differs in: steps"):
        quick_fit(images_of(populations[2][:3]), steps=steps, checkpoint=tmp_path / "fit.pt")


def test_a_diverged_training_run_goes_back_and_recovers(space, populations, monkeypatch):
    step = Trainer.step

    def thrown(self, total):
        if self.steps_done == 60:
            self.predictor.stages[0].heads[0].bias.data += 10
        return step(self, total)

    monkeypatch.setattr(Trainer, "step", thrown)
    report = quick_fit(images_of(populations[2][:12]), steps=150).report
    assert report.similarity == pytest.approx(space.report.similarity, abs=0.05)


def test_fit_leaves_the_global_random_stream_alone(populations):
    before = torch.get_rng_state()
    with torch.no_grad():
        quick_fit(images_of(populations[2][:3]), seed=None)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("pairwise", "at_most", "at_first"), [(False, 1, 1), (True, 6, 4)])
def test_each_field_is_predicted_once_and_found_by_content(populations, case, pairwise, at_most, at_first):
    space, asked = quick_fit(images_of(populations[2][:6]), pairwise=pairwise), []
    space.predictor.register_forward_hook(lambda *arguments: asked.append(len(arguments[-1])))
    transform = RandEigDeformd(KEYS, space, 1, num_targets=4).set_random_state(0)
    for _ in range(10):
        transform(copy.deepcopy(case))
    assert sum(asked) == at_most
    case["image"][0, 20, 21] += 0.01
    transform(case)
    assert sum(asked) == at_most + at_first


def test_fields_through_the_atlas_register_nearly_as_well_as_direct_ones(space, populations):
    source, gains = space.align(Image.of(populations[2][-1]["image"], "source")), []
    for member, case in enumerate(populations[2][:4]):
        target = space.align(Image.of(case["image"], "target")).values[None]
        fields = 0 * space.fields(source, [member]), space.fields(source, [member])
        moves = map(space.flow.integrate, [*fields, space.predictor(source.values[None], target)])
        gains.append([float(space.objective.similarity(source.values[None], target, move)) for move in moves])
    posed, through_atlas, direct = torch.tensor(gains).mean(0)
    assert through_atlas - posed > 0.8 * (direct - posed) > 0


@pytest.mark.parametrize("name", ["RandStatDeform", "RandEigDeform", "RandBrainstorm", "PADDIT"])
def test_what_the_cache_has_seen_changes_no_bit_of_a_sample(name, spaces, templates, populations, ndim):
    model, case = templates(ndim) if name == "PADDIT" else spaces("lddmm", ndim), populations[ndim][-1]
    fresh, used, bounded = (pickle.loads(pickle.dumps(model)) for _ in range(3))
    bounded.cache_bytes = 30_000
    threads = torch.get_num_threads()
    for seed, count in enumerate([1, threads, threads], start=1):  # a loader's worker has one thread
        torch.set_num_threads(count)
        transform_named(name, used, seed=seed)(case)
    first, *others = (transform_named(name, m)(case)["image"] for m in (fresh, used, bounded))
    assert all(torch.equal(first, other) for other in others)
    assert 0 < bounded.cache.nbytes <= 30_000


def test_the_cache_drops_the_least_recently_used():
    cache, computed = BoundedCache(2), []
    for key in "abacab":
        cache.get_or_compute(key, lambda key=key: computed.append(key) or torch.zeros(1, dtype=torch.uint8))
    assert computed == list("abcb")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "LDDM"}, "Unknown model 'LDDM'.*'lddmm'"),
        ({"steps": 0}, "steps is 0"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"seed": "a"}, "seed is 'a'"),
        ({"device": "gpu"}, "device 'gpu'"),
        ({"regularisation": float("nan")}, "regularisation is nan"),
        ({"kernel": (1, 2)}, "MultiGaussianKernel"),
        ({"transform": RandFlipd("image")}, "RandFlipd.*deterministic"),
    ],
)
def test_bad_arguments_are_named(populations, options, message):
    with pytest.raises(ValueError, match=message):
        quick_fit(images_of(populations[2][:3]), **options)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (torch.rand(1, 20, 20, 20), r"images\[2\].*3D.*images\[0\] is 2D"),
        (torch.rand(2, 48, 56), r"images\[2\].*2 channel"),
        (torch.rand(1, 1, 9, 9, 9), r"images\[2\].*batch axis"),
        (torch.ones(1, 48, 56), r"images\[2\] is constant"),
        (torch.full((1, 48, 56), torch.nan), r"images\[2\] is constant or has no finite"),
        ("missing.nii.gz", "missing.nii.gz.*No such file"),
        ({"t1": torch.rand(1, 48, 56)}, "image_keys"),
    ],
)
def test_a_bad_member_of_the_pool_is_named(populations, last, message):
    with pytest.raises(ValueError, match=message):
        quick_fit([*images_of(populations[2][:2]), last])


def test_bad_folders_are_named(populations, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.*not a folder"):
        quick_fit(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"holds 0 image.*at least 3"):
        quick_fit(tmp_path)
    damaged = write_decathlon(populations[2][:3], tmp_path) / "imagesTr" / "case_2.nii.gz"
    damaged.write_bytes(damaged.read_bytes()[:3000])
    with pytest.raises(ValueError, match=r"Could not read.*case_2"):
        quick_fit(tmp_path)


def test_a_stranger_in_the_pool_is_named_and_left_out(populations):
    noise = MetaTensor(
        torch.rand(1, 48, 56, generator=torch.Generator().manual_seed(0)), populations[2][0]["image"].affine
    )
    with pytest.warns(UserWarning, match=r"images\[9\] could not be aligned"):
        assert len(quick_fit([*images_of(populations[2][:9]), noise])) == 9


def test_real_hippocampi_register():
    split = decathlon_split(real_data("hippocampus"))
    space = DeformationSpace.fit(split["training"][:20], steps=100, seed=0, progress=False)
    cases = [LoadImaged(KEYS, ensure_channel_first=True)(case) for case in split["validation"][::2]]
    assert mean_dice(space, list(zip(cases, cases[1:]))) > 67
