"""The path of a sample on a GPU. test_standin.py runs this on a real one, or else on the stand-in."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from monai import transforms as mt
from monai.data import DataLoader, Dataset, list_data_collate
from monai.losses import DiceCELoss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import monai_deformaug as md
from monai_deformaug.spatial import kernel_warp
from tests.devices.fitting_on_a_device import count_synchronisations
from tests.support import ADVERSARIAL, KEYS, LOSS, deformation_of, details_of, small_network, transform_named

standin = None if torch.cuda.is_available() else import_module("tests.devices.standin")
DEVICE = standin.DEVICE if standin else torch.device("cuda:0")
NON_ADVERSARIAL = ["RandStatDeform", "RandEigDeform", "PADDIT", "RandBrainstorm"]
needs_standin = pytest.mark.skipif(not standin, reason="only the stand-in counts launches")


def load_model(name="", ndim=2):
    model_class, kind = (md.PADDITTemplate, "template") if name == "PADDIT" else (md.DeformationSpace, "space")
    return model_class.load(Path(os.environ["FITTED_MODELS"], f"{kind}_{ndim}d.pt"))


get_model = cache(load_model)


@pytest.fixture(params=["plain", "TF32", "deterministic", *(["no float64"] if standin else [])])
def setting(request, monkeypatch):
    torch.set_float32_matmul_precision("high" if request.param == "TF32" else "highest")
    torch.use_deterministic_algorithms(request.param == "deterministic")
    if request.param == "no float64":
        monkeypatch.setattr(standin.rules, "float64", False)
    yield request.param
    torch.set_float32_matmul_precision("highest")
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def kernel(monkeypatch):
    """On the stand-in, a launch of the kernel counts as one. It runs in Triton's interpreter while ``is_computing``."""
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    launch = kernel_warp.launch_kernel

    def launch_on_standin(table, *arguments):
        standin._count("launches", "warp_kernel")
        if launch_on_standin.is_computing:
            launch(standin._host(table), *arguments)

    launch_on_standin.is_computing = True
    if standin:
        monkeypatch.setattr(kernel_warp, "is_kernel_available", lambda device: device == DEVICE)
        monkeypatch.setattr(kernel_warp, "launch_kernel", launch_on_standin)
        monkeypatch.setattr(kernel_warp, "BLOCK_SIZE", 2**14)
    yield launch_on_standin
    assert not kernel_warp._failed_devices


def move_to_device(case):
    return {key: value.to(DEVICE) for key, value in case.items()}


def create_crop(size=8, count=4):
    return mt.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=count)


def assert_patch_matches_its_record(patch, case, mode):
    deformation, origin = deformation_of(patch), [start for start, _ in details_of(patch)["box"]]
    assert patch["image"].device == patch["label"].device == DEVICE
    assert (patch["image"].cpu() - deformation.warp(case["image"], mode, "background")).abs().mean() < 1e-3
    assert (patch["label"].cpu() != deformation.warp(case["label"], 0, "zeros")).float().mean() < 0.02
    voxel = torch.tensor([*origin, *[0] * (3 - len(origin)), 1]).double()
    torch.testing.assert_close(patch["label"].affine[:, -1], case["label"].affine @ voxel)


def assert_same_samples(name, ndim, case, **options):
    on_cpu, on_device = (transform_named(name, get_model(name, ndim), **options) for _ in range(2))
    for _ in range(2):
        expected, sample = on_cpu(case), on_device(move_to_device(case))
        assert sample["image"].device == sample["label"].device == DEVICE
        change = (case["image"] - expected["image"]).abs().mean()
        assert (sample["image"].cpu() - expected["image"]).abs().mean() < 0.1 * change


def test_a_seed_gives_the_samples_that_it_gives_on_the_cpu(name, case, setting):
    assert_same_samples(name, 2, case)


def test_a_seed_gives_the_volumes_that_it_gives_on_the_cpu(name, populations):
    assert_same_samples(name, 3, populations[3][-1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandStatDeform", {"appearance": 1, "strength": 4}),
        ("PADDIT", {"transport": True, "temperature": 4}),
        ("PADDIT", {"fresh": True}),
        ("RandAdvEigDeform", {"rule": "search", "roi_size": 16}),
    ],
)
def test_options_give_the_samples_that_they_give_on_the_cpu(name, options, populations):
    assert_same_samples(name, 2, populations[2][0], **options)


def test_a_cubic_identity_warp_is_exact(case, setting):
    image = 3000 * case["image"].as_tensor()
    assert (md.Deformation(torch.zeros(2, 48, 56)).warp(image.to(DEVICE), 3).cpu() - image).abs().max() < 0.05


@pytest.mark.parametrize("name", NON_ADVERSARIAL)
def test_a_warm_call_takes_few_launches_and_almost_never_waits(name, ndim, populations, kernel):
    case, transform = populations[ndim][-1], transform_named(name, get_model(name, ndim), crop=create_crop())
    data, mode = move_to_device(case), transform.sampler.image_mode
    transform(data)
    kernel.is_computing = False
    with count_synchronisations() as stalls, (standin.counting if standin else torch.no_grad)() as seen:
        for index in range(256):
            kernel.is_computing = index == 255
            patches = transform(data)
    assert stalls.count <= 0.1 * 256, stalls.sites
    assert not standin or seen.launches <= 12 * 256, seen.sites.most_common(12)
    assert len(patches) == 4
    for patch in patches:
        assert_patch_matches_its_record(patch, case, mode)


class LargestTensors(TorchDispatchMode):
    """Records the most elements that any operator produces on the host, and that any copy moves to the device."""

    def __init__(self):
        super().__init__()
        self.on_host = self.uploaded = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not function.is_view:
                if tensor.is_cpu:
                    self.on_host = max(self.on_host, tensor.numel())
                elif any(isinstance(argument, torch.Tensor) and argument.is_cpu for argument in args):
                    self.uploaded = max(self.uploaded, tensor.numel())
        return result


@pytest.fixture
def large_case(case):
    return mt.Resized(KEYS, (600, 700), mode=["bilinear", "nearest"])(case)


def test_no_volume_reaches_the_host_even_on_a_first_call(name, populations):
    model, case = load_model(name, 3), populations[3][-1]
    model.cache_bytes = 2**22  # Small batches of fields, which do reach the host.
    options = {"network": small_network(3).to(DEVICE), "roi_size": 8} if name in ADVERSARIAL else {}
    transform = transform_named(name, model, crop=create_crop(), **options)
    transform(move_to_device(case))
    data = move_to_device(mt.Resized(KEYS, (72, 84, 60), mode=["trilinear", "nearest"])(case))
    with LargestTensors() as largest:
        transform(data)
    assert largest.on_host < 72 * 84 * 60 / 4


@pytest.mark.parametrize("name", ["RandStatDeform", "PADDIT"])
def test_with_device_and_crop_only_the_regions_of_the_patches_are_transferred(name, large_case, kernel):
    transform = transform_named(name, get_model(name), crop=create_crop(32, 2), device=DEVICE)
    transform(large_case)
    with LargestTensors() as largest:
        patches = transform(large_case)
    assert 32 * 32 < largest.uploaded < 600 * 700 / 20 and largest.on_host < 600 * 700 / 20
    for patch in patches:
        assert_patch_matches_its_record(patch, large_case, transform.sampler.image_mode)


@pytest.mark.parametrize("prob", [0, 1])
def test_device_moves_whole_samples_in_both_directions(case, prob):
    for data, device in ((case, DEVICE), (move_to_device(case), torch.device("cpu"))):
        image, label = md.RandStatDeform(get_model(), prob, device=device)(data["image"], data["label"])
        assert image.device == label.device == device and torch.equal(label.cpu(), case["label"]) == (prob == 0)
    image, _ = md.DeformBatch(md.RandStatDeformd(KEYS, get_model(), 0))(list_data_collate([data] * 2), "cpu", True)
    assert torch.equal(image[1], case["image"])


def test_cache_bytes_bounds_what_is_cached_on_the_device(populations):
    space = load_model()
    space.cache_bytes, transform = 400_000, md.RandStatDeformd(KEYS, space, 1, crop=create_crop())
    for case in populations[2][:8]:
        transform(move_to_device(case))
        assert 0 < space.cache.nbytes <= 400_000
    storages = {}
    for value in space.cache._values.values():
        for item in value if isinstance(value, tuple) else [value]:
            item = getattr(item, "deformation", item)
            for tensor in [item, *getattr(item, "__dict__", {}).values()]:
                if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
                    storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    assert 50_000 < sum(storages.values()) <= 400_000


@needs_standin
@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_batch_takes_no_more_resampling_launches_than_one_item(populations, has_kernel, request):
    if has_kernel:
        request.getfixturevalue("kernel")
    step, launches = md.DeformBatch(transform_named("RandStatDeform", get_model())), []
    for batch in (list_data_collate(populations[2][:count]) for count in (2, 6)):
        step(batch, DEVICE)
        with standin.counting() as seen:
            assert step(batch, DEVICE, non_blocking=True)[0].device == DEVICE
        launches.append(seen.launches)
        assert seen.reads + seen.uploads == 0
    assert launches[1] <= launches[0] + (0 if has_kernel else 8)


@needs_standin
def test_patches_of_volumes_of_different_shapes_take_one_launch(populations, kernel):
    cases = [mt.SpatialPadd(KEYS, (24 + index, 28, 22))(case) for index, case in enumerate(populations[3][-3:])]
    cases, step = (
        list(map(move_to_device, cases)),
        md.DeformBatch(md.RandStatDeformd(KEYS, get_model("", 3), 1, crop=create_crop())),
    )
    step(cases)
    with standin.counting() as seen:
        image, label = step(cases)
    assert image.shape == label.shape == (12, 1, 8, 8, 8) and image.device == DEVICE
    assert (seen.launches, seen.reads, seen.uploads) == (2, 0, 0)  # The table of patches, and the kernel.


def test_a_users_sampler_gets_a_cpu_generator_and_fields_where_its_model_is(case):
    class Noisy(md.Sampler):
        model = get_model()

        def draw(self, case, generator):
            field = self.model.fields(case.aligned, [0])
            field = field + 0.01 * torch.randn(field.shape, generator=generator)
            return md.Draw(self.model.deformation(case.aligned, self.model.flow.integrate(field)[0]))

    transform = md.RandDeformd(KEYS, Noisy(), 1, crop=create_crop())
    for patch in transform(move_to_device(case)):
        assert_patch_matches_its_record(patch, case, 1)


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_a_worker_never_touches_the_device(case, context):
    network, weighted = small_network().to(DEVICE), DiceCELoss(to_onehot_y=True, softmax=True, weight=torch.ones(4))
    network.scale, weighted = torch.ones(1, device=DEVICE), weighted.to(DEVICE)
    space = load_model().to(DEVICE)
    loss = (lambda output, label: weighted(output, label)) if context == "fork" else LOSS
    transform = md.RandAdvEigDeformd(KEYS, space, network, loss, 1)
    assert space.population.fields.device == DEVICE and transform(move_to_device(case))["image"].device == DEVICE
    (batch,) = DataLoader(Dataset([case], transform), num_workers=1, multiprocessing_context=context)
    assert not torch.equal(batch["image"][0], case["image"]) and transform.counts["deformed"] == 2
