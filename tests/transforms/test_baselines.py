import pytest
import torch

from monai_deformaug import RandAdvAffined, RandBrainstormd
from tests.support import KEYS, LOSS, deformation_of, details_of, dice, loss_of, small_network


def percent_moved(sample):
    moves = deformation_of(sample).displacement.movedim(0, -1)
    return 100 * float((moves / torch.tensor(moves.shape[:-1])).square().sum(-1).mean().sqrt())


def test_brainstorm_gives_a_sample_the_shape_of_its_target(space, populations, case):
    transform = RandBrainstormd(KEYS, space, 1).set_random_state(0)
    gains = []
    for sample in (transform(case) for _ in range(8)):
        target = populations[2][details_of(sample)["target"]]
        source, goal = (transform.get_case(data).aligned.placement for data in (case, target))
        flow = space.flow
        wanted = source.pull(torch.zeros(2, *flow.grid.shape), flow.grid, goal).warp(target["label"], "nearest")
        gains.append(dice(sample["label"], wanted) - dice(case["label"], wanted))
    # A field through the atlas is a little off, which shows where the target is already very like the case.
    assert min(gains) > -2 and sum(gains) / len(gains) > 3


@pytest.mark.parametrize("seed", range(3))
def test_adv_affine_raises_the_loss_more_than_a_random_map_of_its_size(case, trained, seed):
    sample = RandAdvAffined(KEYS, trained, LOSS, 1, num_steps=5).set_random_state(seed)(case)
    size = percent_moved(sample)
    aimless = RandAdvAffined(KEYS, trained, lambda output, label: 0 * output.sum(), 1, step_size=size)
    randoms = [aimless.set_random_state(number)(case)["image"] for number in range(8)]
    before, after = (loss_of(trained, image, case["label"]) for image in (case["image"], sample["image"]))
    assert after > max(loss_of(trained, image, case["label"]) for image in randoms) > before
    assert aimless.counts["fallback"] == 8


def test_an_adv_affine_step_is_a_percentage_of_the_extent_and_leaves_a_flat_axis_alone():
    case = {key: torch.zeros(1, 30, 12, 1) for key in KEYS}
    sample = RandAdvAffined(KEYS, small_network(3), LOSS, 1, step_size=0.5).set_random_state(0)(case)
    assert percent_moved(sample) == pytest.approx(0.5, rel=0.02)
    assert not deformation_of(sample).displacement[2].any()
