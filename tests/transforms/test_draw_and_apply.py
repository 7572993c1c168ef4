"""The two halves of a call, and samplers that users write."""

import inspect
import pickle

import pytest
import torch
from monai import transforms as mt
from monai.data import ArrayDataset, Dataset, ImageDataset, MetaTensor, decollate_batch, list_data_collate

import monai_deformaug as md
from monai_deformaug import Deformation, Draw, Grid, RandDeform, RandDeformd, Sampler
from tests.support import ADVERSARIAL, KEYS, deformation_of, details_of, smooth_field, with_values, write_nifti


class Given(Sampler):
    def __init__(self, build):
        self.build = build

    def draw(self, case, generator):
        return Draw(self.build(case.grid))


def half_size_patch(grid):
    """The middle of the image at twice the spacing, slightly bent."""
    matrix = torch.tensor([[2.0, 0, 8], [0, 2, 12], [0, 0, 1]], dtype=torch.float64)
    return Deformation(smooth_field((5, 5), 1.0), Grid((16, 14), grid.affine @ matrix), grid, matrix)


@pytest.fixture
def needs_no_label(name):
    if name in ADVERSARIAL:
        pytest.skip("it cannot be called without a label")


def test_a_call_is_a_draw_and_its_application(make, case):
    transform, expected = make(), make()(case)
    draw = pickle.loads(pickle.dumps(transform.draw(case)))
    for sample in (transform.apply(draw, case), make(seed=1, prob=0).apply(draw, case)):
        assert all(torch.equal(sample[key], expected[key]) for key in KEYS)
    assert torch.equal(transform.apply(draw, {"label": case["label"].numpy()})["label"], expected["label"])
    assert torch.equal(make(form="").apply(draw, case["image"]), expected["image"])
    assert transform.counts["deformed"] == 1


def test_a_draw_is_refused_on_another_grid(make, case):
    transform = make()
    draw = transform.draw(case)
    with pytest.raises(ValueError, match=r"'image' has shape \(40, 56\) but the draw's image has \(48, 56\)"):
        transform.apply(draw, {key: case[key][:, :40] for key in KEYS})
    with pytest.raises(ValueError, match="affines of 'image' and the draw's image"):
        transform.apply(draw, mt.Flipd(KEYS, 0)(case))
    with pytest.raises(KeyError, match="seg"):
        transform.apply(draw, {"seg": case["label"]})


def test_apply_gives_the_images_their_appearance(space, case):
    transform = md.RandStatDeformd(KEYS, space, 1, appearance=1).set_random_state(0)
    draw = transform.draw(case)
    sample = transform.apply(draw, case)
    assert (sample["image"] - draw.deformation.warp(case["image"])).abs().max() > 1e-3
    assert torch.equal(sample["label"], draw.deformation.warp(case["label"], "nearest"))


def test_the_record_has_the_grids_of_an_oblique_sample(make, populations):
    turn = torch.tensor(mt.create_rotate(3, (0.1, -0.1, 0.2))).double()
    case = {key: MetaTensor(x.as_tensor(), turn @ x.affine) for key, x in populations[3][-1].items()}
    deformation = deformation_of(decollate_batch(list_data_collate([make(ndim=3)(case)]))[0])
    for grid in (deformation.input_grid, deformation.output_grid):
        torch.testing.assert_close(grid.affine, case["image"].affine)


def test_a_deformation_onto_another_grid_gives_right_affines_and_inverts(case):
    positions = Grid(case["image"].shape[1:]).indices(case["image"].as_tensor())
    transform, data = RandDeformd(KEYS, Given(half_size_patch), 1), with_values(case, image=positions)
    sample = transform(mt.FgBgToIndicesd("label")(data))
    assert sample["image"].shape == (2, 16, 14) and sample["label"].shape == (1, 16, 14)
    # Each voxel holds the index that it came from, which is within the field's one voxel of its own place.
    for key in KEYS:
        own = (torch.linalg.solve(case["image"].affine, sample[key].affine) @ torch.tensor([5.0, 3, 0, 1]).double())[:2]
        assert (sample["image"][:, 5, 3] - own).norm() <= 1
    assert sample["label_fg_indices"].tolist() == sample["label"].flatten().nonzero()[:, 0].tolist()
    restored = transform.inverse(sample)["image"]
    torch.testing.assert_close(restored.affine, case["image"].affine)
    assert (restored - positions)[:, 10:36, 14:36].abs().max() < 0.1
    batch = md.DeformBatch(transform).apply(list_data_collate([data, data]))
    torch.testing.assert_close(batch["image"].affine[1], sample["image"].affine)


def test_a_registration_can_be_applied_as_a_draw(space, populations):
    moving, fixed = populations[2][-1], mt.Spacingd(KEYS, (3.0, 3.5), mode=[1, 0])(populations[2][-2])
    sample = md.RandStatDeformd(KEYS, space).apply(Draw(space.register(moving["image"], fixed["image"])), moving)
    torch.testing.assert_close(sample["label"].affine[:2], fixed["label"].affine[:2])
    assert (sample["label"] == fixed["label"]).float().mean() > 0.95


def test_a_users_sampler_never_folds_and_never_skips_in_silence(case):
    transform = RandDeformd(KEYS, Given(lambda grid: Deformation(smooth_field((12, 12), 60, sigma=1), grid)), 1)
    sample = transform(case)
    assert deformation_of(sample).jacobian_determinant().min() > 0
    assert details_of(sample)["strength"] < 1 and transform.counts == {"deformed": 1, "shrunk": 1}
    with pytest.raises(ValueError, match="not finite"):
        RandDeformd(KEYS, Given(lambda grid: Deformation(torch.full((2, 4, 4), torch.inf), grid)), 1)(case)
    with pytest.raises(ValueError, match=r"takes images whose last axes are \(4, 4\)"):
        RandDeformd(KEYS, Given(lambda grid: Deformation(torch.zeros(2, 4, 4))), 1)(case)
    with pytest.raises(TypeError, match="must be an instance"):
        RandDeformd(KEYS, Given)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_randomize_false_applies_the_same_deformation(make, case, dtype, needs_no_label):
    transform, label = make(form=""), (10 * case["label"]).to(dtype)
    deformation = deformation_of({"image": transform(case["image"])})
    assert torch.equal(transform(label, randomize=False), deformation.warp(label, "nearest"))
    brighter = case["image"].sqrt()
    assert torch.equal(
        transform(brighter, randomize=False, mode="bilinear"), deformation.warp(brighter, 1, "background")
    )
    transform.randomize()
    other = deformation_of({"image": transform(case["image"], randomize=False)})
    assert torch.equal(transform(label, randomize=False), other.warp(label, "nearest"))
    assert not torch.equal(other.field, deformation.field)


@pytest.mark.parametrize("companion", ["label", "one-hot", "distances"])
def test_array_transforms_that_cannot_agree_say_what_to_do(make, case, companion, needs_no_label):
    values = {
        "label": case["label"].float(),
        "one-hot": mt.AsDiscrete(to_onehot=4)(case["label"]),
        "distances": mt.GaussianSmooth(3)(case["label"].float()),
    }[companion]
    dataset = ArrayDataset([case["image"]], make(form=""), [values], make(form=""))
    with pytest.raises(RuntimeError) as raised, pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)
        for _ in range(1 if companion != "distances" else 2):
            dataset[0]
    assert "randomize=False" in str(raised.value.__cause__)


def test_one_array_transform_in_an_image_dataset_is_refused_too(space, case, tmp_path):
    images, labels = ([write_nifti(case[key], tmp_path / f"{key}.nii")] for key in KEYS)
    transform = mt.Compose([mt.EnsureChannelFirst(), md.RandStatDeform(space, 1)])
    with pytest.raises(RuntimeError):
        ImageDataset(images, labels, transform=transform, seg_transform=transform)[0]
    assert ImageDataset(images, transform=transform)[0].applied_operations[-1]["do_transforms"]


def test_a_label_given_as_the_image_key_is_an_error(space, case):
    with pytest.raises(ValueError, match="holds a label"):
        md.RandStatDeformd("seg", space, 1)({"seg": (case["label"] == 1).byte()})


def test_array_transforms_without_a_model_agree_through_their_seed(case):
    class Noise(Sampler):
        def draw(self, case, generator):
            return Draw(Deformation(3 * torch.randn(2, 4, 4, generator=generator), case.grid))

    image, label = ArrayDataset([case["image"]], RandDeform(Noise(), 1), [case["label"]], RandDeform(Noise(), 1))[0]
    assert torch.equal(label, deformation_of({"image": image}).warp(case["label"], "nearest"))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_under_torchs_own_loader_samples_never_repeat_and_are_repeatable_and_counted(space, case, context):
    def samples(epochs):
        transform, generator = md.RandStatDeformd(KEYS, space, 1), torch.Generator().manual_seed(0)
        options = {"num_workers": 2, "multiprocessing_context": context, "generator": generator}
        loader = torch.utils.data.DataLoader(Dataset([case] * 4, transform), **options)
        found = [batch["image"].numpy().tobytes() for _ in range(epochs) for batch in loader]
        assert transform.counts["deformed"] == len(found)
        return found

    first = samples(3 if context == "fork" else 1)
    assert len(set(first)) == len(first)
    assert context != "fork" or samples(1) == first[:4]


def test_the_outlier_warning_names_each_case_once(space, case, tmp_path):
    noise = with_values(case, image=torch.rand(case["image"].shape, generator=torch.Generator().manual_seed(0)))
    load, transform = mt.LoadImage(ensure_channel_first=True), md.RandEigDeformd("image", space, 1)
    first, second = ({"image": load(write_nifti(noise["image"], tmp_path / name))} for name in ("a.nii", "b.nii"))
    with pytest.warns(UserWarning) as caught:
        transform(first), transform(first), md.DeformBatch(transform)(list_data_collate([first, second]))
    assert [str(warning.message).split("'")[1][-5:] for warning in caught] == ["a.nii", "b.nii"]


def test_every_argument_is_explicit_typed_documented_and_the_same_in_both_forms(make, name):
    forms = [getattr(md, name + form) for form in ("d", "")]
    dictionary, array = (inspect.signature(form).parameters for form in forms)
    for form, parameters in zip(forms, (dictionary, array)):
        for parameter in parameters.values():
            assert parameter.kind != parameter.VAR_KEYWORD and parameter.annotation != parameter.empty
            assert parameter.name in form.__doc__
    assert all(dictionary[key] == array[key] for key in array)
    assert dictionary.keys() - array.keys() == {"keys", "image_keys", "label_key", "allow_missing_keys", "crop"}
    with pytest.raises(TypeError, match=rf"{name}d.__init__\(\) got an unexpected keyword argument 'strenght'"):
        make(strenght=1)
