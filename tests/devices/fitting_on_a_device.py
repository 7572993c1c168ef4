"""Fitting, registration, HMC and label propagation on a GPU. test_standin.py runs this on one, or on the stand-in."""

import copy
import os
import warnings
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import monai_deformaug as md
from monai_deformaug.data.images import Image
from monai_deformaug.paddit.posterior import Posterior, basis_for
from monai_deformaug.paddit.spectral_wendland import SpectralWendlandBasis
from monai_deformaug.pseudo_labels.sources import Sources
from monai_deformaug.registration import atlas as atlas_module
from monai_deformaug.registration import groupwise
from monai_deformaug.registration.atlas import make_resident, packed
from monai_deformaug.registration.detail import follow_forces
from monai_deformaug.registration.predictor import Predictor
from monai_deformaug.registration.training import Trainer
from tests.support import images_of, quick_fit, small_network, smooth_field

standin = None if torch.cuda.is_available() else import_module("tests.devices.standin")
DEVICE = standin.DEVICE if standin else torch.device("cuda:0")
# A graph is captured on the third call with a signature, and a capture synchronises.
WARM_UP_CALL_COUNT = 1 if standin else 4


@contextmanager
def count_synchronisations():
    """Count reads and blocking uploads. The result is available after the block."""
    result = SimpleNamespace(count=0, sites=None)
    if standin:
        with standin.counting() as seen:
            yield result
        result.count = seen.reads + seen.uploads
        result.sites = {site: count for site, count in seen.sites.items() if site[0] != "launches"}
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always")
            yield result
    finally:
        torch.cuda.set_sync_debug_mode("default")
    result.sites = [(record.filename, record.lineno) for record in records if "synchroniz" in str(record.message)]
    result.count = len(result.sites)


def run_warm(function, max_synchronisation_count=0):
    for _ in range(WARM_UP_CALL_COUNT):
        function()
    with count_synchronisations() as synchronisations:
        result = function()
    assert synchronisations.count <= max_synchronisation_count, synchronisations.sites
    return result


@pytest.fixture(scope="module")
def get_space(populations):
    @cache
    def load_or_fit(ndim):
        if ndim == 2:
            return md.DeformationSpace.load(Path(os.environ["FITTED_MODELS"]) / "space_2d.pt")
        return quick_fit(images_of(populations[3][:3]), steps=10)

    return load_or_fit


@pytest.fixture
def apply_setting(monkeypatch):
    def apply(name):
        torch.set_float32_matmul_precision("high" if name == "TF32" else "highest")
        torch.use_deterministic_algorithms(name == "deterministic")
        if name == "no float64":
            monkeypatch.setattr(standin.rules, "float64", False)

    yield apply
    torch.set_float32_matmul_precision("highest")
    torch.use_deterministic_algorithms(False)


def align_cases(space, cases):
    return torch.stack([space.align(Image.of(case["image"], "image")).values for case in cases])


SETTINGS = ["TF32", "deterministic", *(["no float64"] if standin else [])]


@pytest.mark.parametrize(("ndim", "setting"), [(3, "default"), *[(2, name) for name in SETTINGS]])
def test_both_fits_and_refinement_run(populations, apply_setting, ndim, setting, monkeypatch):
    for name, value in (("_NUM_REFERENCES", 0), ("_TRIAL_ROUNDS", 1), ("_ROUNDS", 1)):  # The stand-in is slow.
        monkeypatch.setattr(groupwise, name, value)
    apply_setting(setting)
    images, options = images_of(populations[ndim][:3]), {"device": DEVICE, "max_voxels": 2000}
    template = md.PADDITTemplate.fit(
        images, steps=1, predictor_steps=2, num_draws=8, control_spacing_mm=80, seed=0, progress=False, **options
    )
    assert template.report.acceptance > 0.3 and template.bank.draws.is_cpu
    space = quick_fit(images, pairwise=setting == "TF32", **options)
    assert space.report.similarity > 0.4 and all(weight.is_cpu for weight in space.predictor.parameters())
    assert space.register(*(image.to(DEVICE) for image in images[:2]), refine_steps=2).field.isfinite().all()


@pytest.mark.parametrize("setting", ["default", "TF32"])
def test_registration_equals_that_on_the_cpu(get_space, populations, apply_setting, ndim, setting):
    space, images = get_space(ndim), images_of(populations[ndim][-2:])
    expected = space.register(*images).displacement
    apply_setting(setting)
    space.cache_bytes = 0
    for _ in range(WARM_UP_CALL_COUNT):
        with torch.inference_mode(), torch.autocast("cpu" if standin else "cuda"):
            displacement = space.register(*(image.to(DEVICE) for image in images)).displacement
        assert displacement.device == DEVICE and (displacement.cpu() - expected).norm(dim=0).mean() < 0.01
    space.cache_bytes = 2**28


def test_shooting_reads_only_the_step_count(get_space, ndim):
    space = get_space(ndim)
    momentum = smooth_field(space.flow.grid.shape, min(space.flow.spacing_mm), sigma=2)
    fields = torch.stack([scale * momentum for scale in (0.1, 8, -3)])
    assert len(space.flow.count_steps(fields).unique()) > 1
    expected, fields = space.flow.integrate(fields), fields.to(DEVICE)
    for max_step_count, read_count in ((None, 1), (12, 0)):
        result = run_warm(lambda limit=max_step_count: space.flow.integrate(fields, None, limit), read_count)
        torch.testing.assert_close(result.cpu(), expected, atol=0.02, rtol=0)


def test_pose_alignment_synchronises_once_for_each_stage(get_space, populations, ndim):
    space, image = get_space(ndim), Image.of(populations[ndim][-1]["image"], "image")
    expected, image = space.align(image), image.to(DEVICE)
    scan = run_warm(lambda: space.specification.reduce(image)[0], 4)
    match = run_warm(lambda: space.get_replica(DEVICE).atlas.aligner(scan), 3)  # The search, and two levels.
    torch.testing.assert_close(match.pose, expected.match.pose, atol=0.02, rtol=0)
    assert match.score == pytest.approx(expected.match.score, abs=1e-3)


def test_demons_never_synchronise(get_space, populations, ndim):
    space = get_space(ndim)
    moving, fixed = align_cases(space, populations[ndim][:2])[:, None].to(DEVICE)
    start = torch.zeros(1, ndim, *space.flow.grid.shape, device=DEVICE)
    assert run_warm(lambda: follow_forces(moving, fixed, start, space.atlas.grid, space.atlas.grid)).any()


@pytest.mark.parametrize("is_resident", [True, False])
def test_training_steps_never_synchronise_and_follow_the_cpu(get_space, populations, ndim, is_resident, monkeypatch):
    monkeypatch.setattr(atlas_module, "_MAX_RESIDENT_POOL_BYTES", 2**20 * is_resident)
    space = get_space(ndim)
    pool, predictor = (
        list(packed(align_cases(space, populations[ndim][:3]))),
        Predictor.untrained(space.objective, 1, 0),
    )
    device_pool = make_resident(pool, DEVICE)
    assert device_pool[0].is_cpu != is_resident
    trainer, reference = Trainer(copy.deepcopy(predictor).to(DEVICE), device_pool, 0), Trainer(predictor, pool, 0)
    for first_step in (20, 610):  # The linearised flow, and then shooting.
        trainer.steps_done = reference.steps_done = first_step
        loss = run_warm(lambda: trainer.step(1000))
        expected = [reference.step(1000) for _ in range(WARM_UP_CALL_COUNT + 1)][-1]
        assert float(loss) == pytest.approx(float(expected), abs=5e-3)
        assert standin or len(trainer._graphs) == 1


@pytest.mark.parametrize("build_basis", [basis_for, SpectralWendlandBasis], ids=["dense", "spectral"])
def test_an_hmc_transition_never_synchronises_and_follows_the_cpu(get_space, populations, ndim, build_basis):
    space, positions = get_space(ndim), []
    subjects, step_sizes = align_cases(space, populations[ndim][:2]), torch.full((2,), 0.05, dtype=torch.float64)
    for device in (torch.device("cpu"), DEVICE):
        basis, sigma = build_basis(space.flow.grid, 80.0, device), torch.full((1,), 0.1, device=device)
        posterior = Posterior(space.atlas.grid, basis, space.atlas.mean.to(device), sigma, 3.0)
        hamiltonian = posterior.hamiltonian(subjects.to(device))
        start = hamiltonian.at(torch.zeros(2, basis.size, device=device))
        state, outcome = run_warm(
            lambda h=hamiltonian, start=start: h.transition(start, step_sizes, 3, torch.Generator().manual_seed(0))
        )
        assert state.position.device == outcome.acceptance.device == device
        positions.append(state.position.cpu())
    assert (positions[1] - positions[0]).norm() < 0.01 * positions[0].norm()


def test_labels_are_propagated_on_the_device_of_the_space(get_space, populations, ndim, monkeypatch):
    space, cases = get_space(ndim), populations[ndim]
    named_cases, image = [("case", case) for case in cases[:2]], Image.of(cases[-1]["image"], "image")
    expected = Sources(space, named_cases).votes_on(image)
    devices, warp_all = set(), md.Deformation.warp_all

    def record_device(self, images, *arguments):
        devices.update(tensor.device for tensor in (self.field, *images))
        return warp_all(self, images, *arguments)

    monkeypatch.setattr(md.Deformation, "warp_all", record_device)
    votes = Sources(space.get_replica(DEVICE), named_cases).votes_on(image)
    assert devices == {DEVICE} and votes.numbers.is_cpu
    assert (votes.numbers == expected.numbers).float().mean() > 0.995


def test_the_pool_is_labelled_on_the_networks_device(get_space, populations):
    cases, network, devices = populations[2], small_network().to(DEVICE), set()

    def inferer(images, teacher):
        devices.add(images.device)
        return teacher(images)

    dataset = md.SelfLabelledDataset(cases[:2], cases[2:4], get_space(2), network, inferer=inferer)
    dataset.step(0.5)
    assert devices == {DEVICE} and all(item["label"].is_cpu for item in dataset)
