import subprocess
import sys

import pytest
import torch

from monai_deformaug import DeformationSpace, PADDITTemplate
from tests.support import ROOT, dice


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [sys.executable, "-m", *launch, "-m", "tests.two_ranks", folder],
        cwd=ROOT,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def results(folder):
    return [torch.load(folder / f"results{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("loader", ["main", "spawn"])
def test_ranks_with_one_seed_draw_different_samples_from_current_weights(results, loader):
    first, second = (result[loader] for result in results)
    assert len({*first["r"], *second["r"]}) == 4
    assert first["weight_version"] == second["weight_version"] == [0, 1]


def test_ranks_split_the_pool_and_stay_in_step(results):
    first, second = (result["pool"] for result in results)
    assert sorted(first["trusted"] + second["trusted"]) == list(range(8)) and min(first["count"], second["count"]) > 16
    torch.testing.assert_close(first["weights"], second["weights"])


@pytest.mark.parametrize("rank", range(2))
def test_ranks_with_different_folds_share_nothing_though_the_first_image_and_the_count_agree(folder, rank):
    assert (folder / f"fold{rank}.pt").read_bytes() == (folder / f"own{rank}.pt").read_bytes()
    assert (folder / "fold0.pt").read_bytes() != (folder / "fold1.pt").read_bytes()


def test_one_rank_can_fit_alone_and_one_can_have_the_saved_model_alone(results):
    assert [results[0]["alone"], results[0]["once"], results[1]["once"]] == [4, 4, 4]


def test_a_space_from_two_ranks_registers_as_well_as_one_from_one(folder, space, populations):
    def quality(fitted):
        pairs = zip(populations[2][12:], populations[2][13:])
        return [dice(fitted.register(a["image"], b["image"]).warp(a["label"], 0), b["label"]) for a, b in pairs]

    first, second = (DeformationSpace.load(folder / f"space{rank}.pt") for rank in range(2))
    assert quality(first) == quality(second)
    assert sum(quality(first)) / 3 == pytest.approx(sum(quality(space)) / 3, abs=1)
    assert first.report.similarity == pytest.approx(space.report.similarity, abs=0.01)


def test_a_template_from_two_ranks_is_as_good_as_one_from_one(folder, template):
    first, second = (PADDITTemplate.load(folder / f"template{rank}.pt") for rank in range(2))
    assert torch.equal(first.image, second.image) and torch.equal(first.bank.draws, second.bank.draws)
    assert len(first) == 8 and float(first.sigma) == pytest.approx(float(template.sigma), rel=0.05)
    assert (first.image - template.image).norm() < 0.4 * (template.mean_image - template.image).norm()
    assert first.report.acceptance == pytest.approx(template.report.acceptance, abs=0.1)
