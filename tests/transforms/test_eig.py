import copy
import statistics

import numpy as np
import pytest
import torch
from monai.transforms import Flipd

from monai_deformaug import Deformation, RandAdvEigDeformd, RandEigDeformd
from monai_deformaug.spatial.separable import blur
from monai_deformaug.transforms.generator import BatchGenerator
from tests.support import KEYS, LOSS, deformation_of, details_of, loss_of, mean_move, small_network


def compute_basis(transform, data):
    """Return the case, the basis of the first ten targets, and its modes as fields."""
    case = transform.get_case(data)
    basis = transform.sampler.compute_basis(case, np.arange(10)[None])
    fields = transform.sampler.space.fields(case.aligned, range(10))
    return case, basis, torch.tensordot(basis.modes.weights[0].float(), fields, 1)


def test_samples_follow_r_and_never_fold(spaces, populations, model, ndim):
    space, case = spaces(model, ndim), populations[ndim][-1]
    small, large = (mean_move(RandEigDeformd(KEYS, space, 1, r=r), case) for r in (1, 2))
    assert large / small == pytest.approx(2, rel=0.1)
    for r in (3, 30):
        transform = RandEigDeformd(KEYS, space, 1, r=r).set_random_state(0)
        assert all(deformation_of(transform(case)).jacobian_determinant().min() > 0 for _ in range(4))
    assert transform.counts["shrunk"] > 0


def test_the_modes_have_the_variance_that_the_fields_show(spaces, model, case):
    space = spaces(model)
    case, basis, modes = compute_basis(RandEigDeformd(KEYS, space), case)
    duals = (space.flow.shooting.velocity(modes) if model == "lddmm" else modes).flatten(1)
    torch.testing.assert_close(modes.flatten(1) @ duals.T, torch.eye(2), atol=1e-3, rtol=0)
    variances = (space.fields(case.aligned, range(10)).flatten(1) @ duals.T).var(0, correction=0)
    torch.testing.assert_close(variances, basis.modes.variances[0].float(), atol=0, rtol=1e-3)


def test_each_sample_has_fresh_targets_and_radius(space, case):
    transform = RandEigDeformd(KEYS, space, 1).set_random_state(0)
    records = [details_of(transform(case)) for _ in range(20)]
    assert all(len(set(record["targets"])) == 10 for record in records)
    assert len({frozenset(record["targets"]) for record in records}) > 10
    assert 1.5 <= min(record["r"] for record in records) < 1.9 < 2.6 < max(record["r"] for record in records) <= 3


def test_the_gradient_matches_float64_finite_differences_of_the_real_warp(spaces, populations, model, ndim):
    space = spaces(model, ndim)
    transform = RandAdvEigDeformd(KEYS, space, small_network(ndim).double(), LOSS)
    sampler, (case, basis, modes) = transform.sampler, compute_basis(transform, populations[ndim][-1])
    probe, expected = sampler.adversary.create_probe([case], [BatchGenerator(0)]), []
    for mode, step in zip(modes, (0.002 * basis.modes.variances[0].sqrt()).tolist()):
        fields, _ = sampler.integrate(case.aligned, torch.stack([step * mode, -step * mode]))
        ahead, behind = (probe.compute_losses([Deformation(f, case.grid).warp(case.image.double())]) for f in fields)
        expected.append(float(ahead - behind) / (2 * step))
    actual, expected = sampler.compute_gradients([case], [basis], probe)[0], torch.tensor(expected)
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_mirroring_everything_leaves_the_coefficients_unchanged(space, case, trained):
    mirrored = copy.deepcopy(trained)
    for conv in (mirrored[0], mirrored[-1]):
        conv.weight.data = conv.weight.data.flip(2)
    first, second = (
        details_of(RandAdvEigDeformd(KEYS, space, network, LOSS, 1).set_random_state(0)(data))["coefficients"]
        for network, data in ((trained, case), (mirrored, Flipd(KEYS, 0)(case)))
    )
    assert first == pytest.approx(second, abs=0.02 * max(map(abs, first)))


def test_search_emits_harder_pairs_than_random_directions(space, case, trained):
    def mean_loss(transform):
        samples = [transform(case) for _ in range(16)]
        return statistics.mean(loss_of(trained, sample["image"], sample["label"]) for sample in samples)

    search = RandAdvEigDeformd(KEYS, space, trained, LOSS, 1, r=2, rule="search").set_random_state(0)
    assert mean_loss(search) > mean_loss(RandEigDeformd(KEYS, space, 1, r=2).set_random_state(0))


@pytest.mark.parametrize("seed", range(4))
def test_both_gradient_rules_climb_and_the_steepest_climbs_faster(space, case, trained, seed):
    def rise(rule):
        transform = RandAdvEigDeformd(KEYS, space, trained, LOSS, 1, r=0.05, rule=rule).set_random_state(seed)
        field = deformation_of(transform(case)).displacement
        ahead, behind = (loss_of(trained, Deformation(u).warp(case["image"]), case["label"]) for u in (field, -field))
        return ahead - behind

    assert rise("steepest") > rise("paper") > 0


def test_forward_differences_stand_in_for_a_backward_pass(space, case, trained, monkeypatch):
    case["image"].copy_(blur(case["image"].as_tensor(), [0.5, 0.5]))
    transform = RandAdvEigDeformd(KEYS, space, trained, LOSS, 1)
    expected = details_of(transform.set_random_state(0)(case))["coefficients"]
    monkeypatch.setattr("monai_deformaug.adversarial.probe._can_run_backward", lambda: False)
    actual = details_of(transform.set_random_state(0)(case))["coefficients"]
    assert actual != expected
    assert torch.cosine_similarity(torch.tensor(actual), torch.tensor(expected), 0) > 0.99


def test_a_zero_gradient_falls_back_on_a_random_direction(space, case):
    transform = RandAdvEigDeformd(KEYS, space, small_network(), lambda output, label: 0 * output.sum(), 1)
    sample = transform(case)
    assert transform.counts["fallback"] == 1
    assert sample["image"].isfinite().all() and not torch.equal(sample["image"], case["image"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"r": -1}, ValueError, "r is -1"),
        ({"r": (3, 1)}, ValueError, "lowest, highest"),
        ({"prob": 50}, ValueError, "prob is 50"),
        ({"num_modes": 10}, ValueError, "num_modes is 10.*only 9"),
        ({"rule": "best"}, ValueError, "Unknown rule 'best'"),
        ({"roi_size": (8, 8, 8)}, ValueError, "roi_size.*2D"),
        ({"space": None}, TypeError, "space is a NoneType"),
        ({"network": torch.relu}, TypeError, "network is a"),
        ({"loss": type(LOSS)}, TypeError, "loss is"),
        ({"keys": "image"}, ValueError, "needs a label"),
    ],
)
def test_bad_arguments_fail_in_the_constructor(space, options, error, message):
    with pytest.raises(error, match=message):
        RandAdvEigDeformd(**{"keys": KEYS, "space": space, "network": small_network(), "loss": LOSS} | options)


def test_the_coarser_lattice_of_samples_changes_them_little(spaces, populations, ndim):
    space, case = spaces("lddmm", ndim), populations[ndim][-1]
    coarse, fine = (RandEigDeformd("image", space, 1).set_random_state(0) for _ in range(2))
    fine.sampler.lattice = space.flow.grid
    actual, expected = (transform.draw(case).deformation.displacement for transform in (coarse, fine))
    assert 0 < (actual - expected).norm() < 0.12 * expected.norm()
