"""The adversarial transform sees current weights, and leaves training exactly as it would have been."""

import copy
import gc
import multiprocessing
import pickle
import random
import subprocess
import sys
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from monai.data import CacheDataset, DataLoader, Dataset, PersistentDataset, ThreadDataLoader, decollate_batch
from monai.networks.nets import DynUNet, UNet
from monai.transforms import Compose, LoadImaged, RandomizableTrait, Transform

from monai_deformaug import RandAdvEigDeformd
from monai_deformaug.adversarial.live_network import STALL_LIMIT
from tests.support import ADVERSARIAL, KEYS, LOSS, ROOT, details_of, small_network, transform_named, write_nifti


def with_workers(context, persistent):
    return lambda dataset: DataLoader(dataset, 1, multiprocessing_context=context, persistent_workers=persistent)


LOADERS = {"main": DataLoader, "thread": ThreadDataLoader} | {
    f"{'persistent ' * persistent}{context}": with_workers(context, persistent)
    for context in ("fork", "forkserver", "spawn")
    if context in multiprocessing.get_all_start_methods()
    for persistent in (False, True)
}


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, image):
        return self.gain * image


def linear_loss(output, label):
    return (output * label).mean()


class Reseeded(RandomizableTrait, Transform):
    """Draws the same targets every time, so that only the weights can change a sample."""

    def __init__(self, transform):
        self.transform = transform

    def __call__(self, case):
        return self.transform.set_random_state(0)(case)


def coefficients(sample):
    return torch.tensor(details_of(sample)["coefficients"])


def negate(network):
    """One optimiser step that takes the gain from 1 to -1, and so reverses the adversarial direction."""
    (gain,) = network.parameters()
    gain.grad = torch.full_like(gain, 2.0)
    torch.optim.SGD([gain], 1.0).step()


def first_sample(batches):
    (sample,) = (decollate_batch(batch)[0] for batch in batches)
    return sample


def assert_reversed_by(change, batches):
    before = first_sample(batches)
    change()
    after = first_sample(batches)
    torch.testing.assert_close(coefficients(after), -coefficients(before), rtol=0.01, atol=0)
    assert [details_of(sample)["weight_version"] for sample in (before, after)] == [0, 1]


def following(space, network, **options):
    return Reseeded(RandAdvEigDeformd(KEYS, space, network, linear_loss, 1, **options))


@pytest.mark.parametrize("loader", LOADERS)
def test_samples_follow_an_optimiser_step(space, case, loader, device):
    network = Scaled().to(device)
    assert_reversed_by(lambda: negate(network), LOADERS[loader](Dataset([case], following(space, network))))


@pytest.mark.parametrize("loader", ["main", "persistent fork"])
@pytest.mark.parametrize("kind", [CacheDataset, PersistentDataset])
def test_samples_follow_behind_a_cache(space, case, tmp_path, kind, loader):
    network, files = Scaled(), {key: str(write_nifti(case[key], tmp_path / f"{key}.nii")) for key in KEYS}
    pipeline = Compose([LoadImaged(KEYS, ensure_channel_first=True), following(space, network)])
    dataset = kind([files], pipeline, **{"progress": False} if kind is CacheDataset else {"cache_dir": tmp_path})
    assert_reversed_by(lambda: negate(network), LOADERS[loader](dataset))


@pytest.mark.parametrize("loader", ["main", "persistent fork"])
def test_samples_follow_a_compiled_network_trained_in_mixed_precision(space, case, loader, device):
    network = torch.compile(Scaled().to(device), backend="eager")
    scaler, optimiser = torch.amp.GradScaler(device.type, init_scale=4), torch.optim.SGD(network.parameters(), 1.0)

    def step():
        scaler.scale(2 * network(torch.ones((), device=device))).backward()
        scaler.step(optimiser)

    with torch.autocast(device.type, torch.bfloat16):
        assert_reversed_by(step, LOADERS[loader](Dataset([case], following(space, network))))


@pytest.mark.parametrize("loader", ["persistent fork", "persistent forkserver", "persistent spawn"])
def test_refresh_hands_workers_an_edit_that_no_optimiser_made(space, case, loader):
    network = Scaled()
    transform = following(space, network)

    def edit():
        network.gain.data.neg_()
        transform.transform.refresh()

    assert_reversed_by(edit, LOADERS[loader](Dataset([case], transform)))


@pytest.mark.parametrize("loader", ["fork", "forkserver", "spawn"])
def test_new_workers_start_from_weights_that_were_loaded_after_construction(space, case, loader):
    network = Scaled()
    transform = following(space, network)
    before = coefficients(transform(case))
    network.load_state_dict({"gain": -torch.ones(())})
    after = coefficients(first_sample(LOADERS[loader](Dataset([case], transform))))
    torch.testing.assert_close(after, -before, rtol=0.01, atol=0)


def warnings_of(transform, case):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        transform(case)
    return sum("may be probing old weights" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("frozen", "expected"), [(False, [0, 0, 1]), (True, [0, 0, 0])])
def test_a_worker_that_gets_no_new_weights_for_long_says_so(space, case, monkeypatch, frozen, expected):
    monkeypatch.setattr("monai_deformaug.adversarial.live_network.STALE_DRAWS", 2)
    dataset = Dataset([case] * 3, partial(warnings_of, following(space, Scaled(), frozen=frozen)))
    assert list(map(int, LOADERS["fork"](dataset))) == expected


def train(network, batches, after_step=lambda: None):
    optimiser = torch.optim.SGD(network.parameters(), 0.01)
    for batch in batches:
        linear_loss(network(batch["image"]), batch["label"]).backward()
        optimiser.step()
        after_step()


@pytest.mark.parametrize("loader", ["main", "persistent fork"])
def test_training_a_twin_of_the_given_network_is_an_error_of_our_call_and_not_of_the_optimiser(space, case, loader):
    network, steps = Scaled(), []
    batches, twin = LOADERS[loader](Dataset([case], following(space, network))), copy.deepcopy(network)
    with pytest.raises(RuntimeError) as raised:
        for _ in range(2 * STALL_LIMIT):
            steps.append("draw")
            (batch,) = batches
            steps.append("step")
            train(twin, [batch])
    assert steps[-1] == "draw" and "frozen=True" in f"{raised.value} {raised.value.__cause__}"


def test_other_optimisers_are_none_of_our_business(space, case):
    transform, other = following(space, Scaled()), torch.nn.Linear(2, 2)
    for _ in range(2 * STALL_LIMIT):
        sample = transform(case)
        space.register(case["image"], case["image"], refine_steps=1)
        torch.optim.SGD(other.parameters(), 0.1).step()
    assert details_of(sample)["weight_version"] == 0


def test_a_failure_to_hand_over_weights_waits_for_our_next_call(space, case, monkeypatch):
    network = Scaled()
    transform = following(space, network)
    with monkeypatch.context() as broken:
        broken.setattr("monai_deformaug.adversarial.live_network.copy_weights", None)
        negate(network)
    with pytest.raises(RuntimeError, match="could not be handed"):
        transform(case)


def test_workers_follow_a_running_average_of_the_trained_network(space, case):
    student, average = Scaled(), Scaled()
    batches = LOADERS["persistent fork"](Dataset([case], following(space, average)))
    assert_reversed_by(lambda: (average.gain.data.neg_(), negate(student)), batches)


@pytest.mark.parametrize("loader", ["main", "fork"])
def test_a_network_that_keeps_results_of_its_last_pass_can_be_the_adversary(space, case, loader):
    network = DynUNet(2, 1, 4, [3] * 4, [1, 2, 2, 2], [2] * 3, [4] * 4, deep_supervision=True)
    torch.nn.utils.weight_norm(network.input_block.conv1.conv)
    network(case["image"].as_tensor()[None]).sum().backward()
    transform = pickle.loads(pickle.dumps(RandAdvEigDeformd(KEYS, space, network, LOSS, 1)))
    assert not details_of(first_sample(LOADERS[loader](Dataset([case], transform))))["fallback"]


@pytest.mark.parametrize("ignored", [255, -100, 4])
@pytest.mark.parametrize("name", ADVERSARIAL)
def test_patches_go_where_the_loss_can_see(space, case, name, ignored):
    sparse, seen = torch.full_like(case["label"], ignored, dtype=torch.int16), []
    sparse[:, 14:28, 24:38] = case["label"][:, 14:28, 24:38]

    def loss(output, label):
        if output.requires_grad:
            seen.append(bool(((label > 0) & (label < 4)).any()))
        return torch.nn.functional.cross_entropy(output, label[:, 0].long(), ignore_index=ignored)

    transform = transform_named(name, space, loss=loss, roi_size=8)
    for _ in range(4):
        transform(case | {"label": sparse})
    assert len(seen) >= 16 and all(seen) and not transform.counts["fallback"]


def test_the_highest_class_is_not_taken_for_an_ignored_one(space, case):
    seen, only = [], 3 * (case["label"] == 3)
    transform_named(
        "RandAdvEigDeform", space, loss=lambda *pair: seen.append(pair[1].max()) or LOSS(*pair), roi_size=4
    )(case | {"label": only})
    assert len(seen) >= 4 and min(seen) == 3


def test_padding_for_the_network_does_not_depend_on_earlier_images(space, case):
    network, seen = UNet(2, 1, 4, (4, 4, 4), (2, 2)), []
    network.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[2]))
    transform = RandAdvEigDeformd(KEYS, space, network, LOSS, 1)
    for height in (44, 45, 44):
        transform({key: case[key][:, :height] for key in KEYS})
    assert seen == [44, 48, 44]


UNTOUCHED = """
import os, sys, threading, monai, torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
handlers, threads = [], threading.active_count()
os.register_at_fork = lambda **given: handlers.append(given)
import monai_deformaug as md

space = md.DeformationSpace.load(sys.argv[1])
transform = md.RandAdvEigDeformd(["image", "label"], space, torch.nn.Conv2d(1, 4, 1), torch.nn.MSELoss())
if os.fork() == 0:
    os._exit(0)
os.wait()
print(len(handlers), threading.active_count() - threads, len(hooks))
del transform
print(len(hooks))
"""


def test_importing_building_and_forking_leave_no_thread_and_no_fork_handler(space, tmp_path):
    space.save(tmp_path / "space.pt")
    result = subprocess.run(
        [sys.executable, "-c", UNTOUCHED, tmp_path / "space.pt"], capture_output=True, encoding="utf-8"
    )
    assert result.stdout.split() == ["0", "0", "1", "0"], result.stderr


def test_a_frozen_teacher_and_a_running_average_are_no_error(space, case):
    student, average = Scaled(), Scaled()
    both = [following(space, Scaled(), frozen=True), following(space, average)]
    train(
        student,
        DataLoader(Dataset([case] * 2 * STALL_LIMIT, both)),
        lambda: average.gain.data.lerp_(student.gain.data, 0.1),
    )
    assert student.gain < average.gain < 1


def test_a_frozen_teacher_changes_only_on_refresh(space, case):
    network = Scaled()
    transform = RandAdvEigDeformd(KEYS, space, network, linear_loss, 1, frozen=True)
    before = coefficients(Reseeded(transform)(case))
    negate(network)
    assert torch.equal(coefficients(Reseeded(transform)(case)), before)
    transform.refresh()
    assert torch.equal(coefficients(Reseeded(transform)(case)), -before)


@pytest.mark.parametrize(
    "context", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("name", ADVERSARIAL)
def test_training_is_not_disturbed(space, case, context, name):
    network = small_network(norm=True)
    network(case["image"].as_tensor()[None]).sum().backward()
    network[1].eval()

    def state():
        grads, modes = [p.grad for p in network.parameters()], [m.training for m in network.modules()]
        streams = torch.get_rng_state(), np.random.get_state()[1].astype(int), random.getstate()[1]
        return copy.deepcopy((network.state_dict(), grads, modes, streams))

    before, transform = state(), Reseeded(transform_named(name, space, network=network, loss=LOSS))
    with context():
        sample = transform(case)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)
    assert not details_of(sample)["fallback"] and torch.equal(sample["image"], transform(case)["image"])


def test_wrappers_are_looked_through(space, case):
    def must_not_compile(*_):
        raise AssertionError

    network = small_network()
    wrapped = torch.nn.DataParallel(torch.compile(network, backend=must_not_compile))
    samples = [Reseeded(RandAdvEigDeformd(KEYS, space, n, LOSS, 1))(case) for n in (network, wrapped)]
    assert torch.equal(*map(coefficients, samples))


@pytest.mark.parametrize(
    ("roi_size", "sizes"), [(None, {(45, 56), (48, 56)}), (16, {(16, 16)}), ((64, 32), {(64, 32)})]
)
def test_the_network_gets_sizes_that_it_accepts(space, case, roi_size, sizes):
    network, seen = UNet(2, 1, 4, (4, 4, 4, 4), (2, 2, 2)), set()
    network.register_forward_pre_hook(lambda _, inputs: seen.add(tuple(inputs[0].shape[2:])))
    network.register_forward_hook(lambda *arguments: (arguments[-1], "auxiliary"))
    transform = RandAdvEigDeformd(KEYS, space, network, LOSS, 1, roi_size, output_transform=lambda output: output[0])
    assert not details_of(transform({key: case[key][:, :45] for key in KEYS}))["fallback"]
    assert seen == sizes


def test_a_network_that_cannot_run_is_named(space, case):
    with pytest.raises(ValueError, match=r"network fails on an input of shape \(1, 1, 48, 56\)"):
        RandAdvEigDeformd(KEYS, space, small_network(channels=2), LOSS, 1)(case)


def test_the_hooks_keep_nothing_alive(space):
    network = Scaled()
    RandAdvEigDeformd(KEYS, space, network, linear_loss)
    reference = weakref.ref(network)
    del network
    gc.collect()
    assert reference() is None


AFTER_BACKWARD = """
import sys, torch
torch.utils.backend_registration._setup_privateuseone_for_python_backend()
from monai.data import DataLoader, Dataset
from monai_deformaug import PADDITd, RandAdvAffined, RandAdvEigDeformd
from monai_deformaug.data.phantoms import make_phantoms
from monai_deformaug.adversarial.probe import _can_run_backward
from tests.support import KEYS, LOSS, SHAPES, small_network

network = small_network()
transforms = [RandAdvEigDeformd(KEYS, sys.argv[1], network, LOSS, 1), PADDITd(KEYS, sys.argv[2], 1)]
transforms.append(RandAdvAffined(KEYS, network, LOSS, 1, num_steps=2))
transforms.append(lambda case: case | {"backward": _can_run_backward()})
dataset = Dataset(make_phantoms(16, SHAPES[2])[-1:], transforms)
for epoch in range(2):
    (batch,) = DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    records = [record["extra_info"] for record in batch["image"].applied_operations[0]]
    valid = all(record["outcome"] == "deformed" and not record["fallback"] for record in records)
    print(bool(batch["backward"]), valid, [record.get("weight_version") for record in records])
    LOSS(network(batch["image"]), batch["label"]).backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
"""


def test_forked_workers_work_where_they_cannot_run_backward(space, template, tmp_path):
    paths = [tmp_path / "space.pt", tmp_path / "template.pt"]
    space.save(paths[0]), template.save(paths[1])
    result = subprocess.run(
        [sys.executable, "-c", AFTER_BACKWARD, *paths], cwd=ROOT, capture_output=True, encoding="utf-8"
    )
    assert result.stdout.splitlines() == ["True True [0, None, 0]", "False True [1, None, 1]"], result.stderr
