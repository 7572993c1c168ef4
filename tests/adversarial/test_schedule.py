import itertools
from collections import Counter

import pytest
import torch
from monai.data import DataLoader, Dataset, decollate_batch

from monai_deformaug import AdvEigSchedule, RandAdvEigDeformd, RandEigDeformd
from tests.support import KEYS, LOSS, details_of, small_network


@pytest.fixture
def cases(populations):
    return populations[2][-2:]


@pytest.fixture
def make(space, cases):
    def build(*arguments, network=None):
        transform = RandAdvEigDeformd(KEYS, space, network or small_network(), LOSS).set_random_state(0)
        return AdvEigSchedule(transform, cases, *arguments)

    return build


def phases(schedule, epochs):
    weights = [schedule.step(epoch) or schedule.weights for epoch in range(epochs)]
    return [(len(list(run)), value) for value, run in itertools.groupby(weights)]


def test_the_offline_schedule_is_the_papers(make):
    assert phases(make("offline"), 2000) == [(700, [1]), (1300, [1] + [1 / 5] * 5)]


def test_the_online_schedule_is_the_papers(make):
    rounds = [(150 + 550 * (k == 5), [1] + [1 / k] * k) for k in range(1, 6)]
    assert phases(make("online"), 2000) == [(700, [1]), *rounds]


def test_a_shorter_training_keeps_the_proportions(make):
    assert [length for length, _ in phases(make("online", 40), 40)] == [14, 3, 3, 3, 3, 14]


def test_stored_samples_are_drawn_in_proportion_to_their_weights(make, cases):
    schedule = make("online")
    assert all(torch.equal(schedule.transform(cases[0])["image"], cases[0]["image"]) for _ in range(5))
    schedule.step(1000)
    samples = [schedule.transform(cases[0]) for _ in range(300)]
    counts = Counter(details_of(sample)["sample"] for sample in samples)
    assert [counts[number] / 300 for number in range(4)] == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], abs=0.07)
    assert len({sample["image"].numpy().tobytes() for sample in samples}) == 4


def test_a_replayed_sample_is_the_one_that_the_adversary_found(make, space, cases):
    schedule = make("online")
    schedule.step(700)
    direct = RandAdvEigDeformd(KEYS, space, small_network(), LOSS, 1).set_random_state(0)(cases[0])
    replayed = next(s for s in map(schedule.transform, [cases[0]] * 20) if details_of(s)["sample"])
    torch.testing.assert_close(replayed["image"].as_tensor(), direct["image"].as_tensor(), atol=1e-3, rtol=0)


class NotForWorkers(torch.nn.Conv2d):
    def forward(self, image):
        assert torch.utils.data.get_worker_info() is None
        return super().forward(image)


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_persistent_workers_replay_what_the_main_process_adds(make, cases, context):
    schedule = make("offline", network=NotForWorkers(1, 4, 3, padding=1))
    loader = DataLoader(
        Dataset(cases * 8, schedule.transform), 1, multiprocessing_context=context, persistent_workers=True
    )

    def outcomes():
        return {details_of(decollate_batch(batch)[0])["outcome"] for batch in loader}

    assert outcomes() == {"skipped"}
    schedule.step(700)
    assert outcomes() == {"skipped", "deformed"}


def test_it_is_an_ignite_handler_and_resumes(make):
    engine = pytest.importorskip("ignite.engine").Engine(lambda *_: seen.append(len(schedule.weights) - 1))
    schedule, seen = make("offline", 6), []
    schedule.attach(engine)
    engine.run([None], max_epochs=6)
    assert seen == [0, 0, 5, 5, 5, 5]
    resumed = make("offline", 6)
    resumed.load_state_dict(schedule.state_dict())
    torch.testing.assert_close(resumed.state_dict(), schedule.state_dict())
    assert resumed.weights == schedule.weights


def test_mistakes_are_named(make, space, cases, populations):
    with pytest.raises(ValueError, match="not among its cases"):
        make().transform(populations[2][0])
    with pytest.raises(ValueError, match="Unknown kind 'fresh'"):
        make("fresh")
    for transform in (RandEigDeformd(KEYS, space), make().transform):
        with pytest.raises(TypeError, match="must be a RandAdvEigDeformd that has no schedule"):
            AdvEigSchedule(transform, cases)
