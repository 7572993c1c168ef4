import copy
import gc
from multiprocessing import popen_forkserver

import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader

from monai_deformaug import RandStatDeformd, SelfLabelledDataset
from monai_deformaug.pseudo_labels.relabelling import quantile_labels
from monai_deformaug.pseudo_labels.teacher import Teacher
from tests.support import KEYS, dice, images_of, small_network, with_values


@pytest.fixture
def make(space, labelled, pool, oracle):
    return lambda network=None, **options: SelfLabelledDataset(
        labelled, pool, space, network or oracle(pool + labelled), start=0.4, pool_share=0.5, **options
    )


def test_the_pool_joins_when_due_best_first_and_the_length_never_changes(make, labelled, pool, oracle):
    dataset = make(oracle(pool + labelled, lambda label, number: label.roll(5 * (number == 4), 1)))
    dataset.step(0.39)
    assert len(dataset) == 12 and not any(item["model_labelled"] for item in dataset)
    dataset.step(0.4)
    assert len(dataset) == 12 and sum(item["model_labelled"] for item in dataset) == 6
    assert len(dataset.trusted) == 3 and 4 not in dataset.trusted
    for item in (item for item in dataset if item["model_labelled"]):
        (case,) = (case for case in pool if torch.equal(case["image"], item["image"]))
        assert torch.equal(item["label"], case["label"]) and item["label"].dtype == case["label"].dtype
        assert torch.equal(item["label"].affine, case["label"].affine)
    dataset.step(1)
    assert len(dataset.trusted) == 6 and list(dataset.trusted)[-1] == 4
    dataset.step(0)
    assert not dataset.trusted


def test_the_pools_own_labels_are_never_used(make, pool, oracle):
    dataset = make(oracle(pool, lambda label, _: label.masked_fill(label == 1, 0)))
    dataset.step(1)
    assert dataset.trusted and not any((item["label"] == 1).any() for item in dataset if item["model_labelled"])


def made_labels(dataset, pool):
    """Pairs of a model-made label and the true one."""
    items = [item for item in dataset if item["model_labelled"]]
    return [(i["label"], case["label"]) for i in items for case in pool if torch.equal(case["image"], i["image"])]


def test_carried_labels_teach_a_network_that_is_worse_than_they_are(make, pool, oracle):
    dataset = make(oracle(pool, lambda label, _: label.roll(3, 0)))
    dataset.step(0.4)
    pairs = made_labels(dataset, pool)
    assert len(pairs) == 6 and all(dice(made, true) > dice(true.roll(3, 1), true) + 10 for made, true in pairs)


def with_lesion(label, number):
    label[..., 16 + 5 * (number % 3) :, 24:][..., :3, :3] = 4
    return label


@pytest.fixture
def known(labelled):
    return [with_values(case, label=with_lesion(case["label"].clone(), n)) for n, case in enumerate(labelled)]


def test_carried_labels_supply_an_organ_that_the_network_has_not_learned_but_not_an_absent_one(
    make, labelled, pool, oracle
):
    young = make(oracle(pool + labelled, lambda label, _: label.masked_fill(label == 2, 0)))
    sure = make(oracle(pool + labelled, lambda label, n: label.masked_fill((label == 2) & (n < len(pool)), 0)))
    young.step(0.4)
    sure.step(0.4)
    assert [dice(made == 2, true == 2) > 70 for made, true in made_labels(young, pool)] == [True] * 6
    assert [int((made == 2).sum()) for made, _ in made_labels(sure, pool)] == [0] * 6


def test_the_pool_waits_for_the_network_to_learn_a_lesion_but_not_for_ever(space, known, labelled, pool, oracle):
    network = oracle(pool + labelled, num_classes=5)
    dataset = SelfLabelledDataset(known, pool, space, network, start=0.4)
    for progress, is_used in ((0.4, False), (0.7, False), (0.8, True)):
        dataset.step(progress)
        assert bool(dataset.trusted) == is_used


def test_a_lesion_survives_where_carried_labels_take_over(space, known, labelled, pool, oracle):
    network = oracle(pool + labelled, lambda label, number: with_lesion(label.roll(3, 0), number), num_classes=5)
    dataset = SelfLabelledDataset(known, pool, space, network, start=0.4, pool_share=0.5)
    dataset.step(0.4)
    assert [int((made == 4).sum()) for made, _ in made_labels(dataset, pool)] == [9] * 6


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_persistent_workers_get_each_new_labelling(make, space, context):
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 16, num_samples=2)
    dataset = make(preprocess=mt.NormalizeIntensityd("image"), transform=RandStatDeformd(KEYS, space, crop=crop))
    loader = DataLoader(dataset, 1, batch_size=4, persistent_workers=True, multiprocessing_context=context)
    counts = []
    for progress in (0, 0.5):
        dataset.step(progress)
        counts.append(sum(int(batch["model_labelled"].sum()) for batch in loader))
    assert counts == [0, 12]


def test_forkserver_workers_get_a_few_descriptors_whatever_the_size(space, labelled, pool, oracle, monkeypatch):
    many_labelled, many_unlabelled = ([copy.deepcopy(case) for case in cases * 15] for cases in (labelled, pool))
    cached_pool = CacheDataset(many_unlabelled, mt.ScaleIntensityd("image"), progress=False)
    dataset = SelfLabelledDataset(
        many_labelled, cached_pool, space, oracle(pool), transform=RandStatDeformd(KEYS, space)
    )
    descriptors, duplicate = [], popen_forkserver.Popen.duplicate_for_child

    def record_descriptor(self, descriptor):
        descriptors.append(descriptor)
        return duplicate(self, descriptor)

    monkeypatch.setattr(popen_forkserver.Popen, "duplicate_for_child", record_descriptor)
    batch = next(iter(DataLoader(dataset, 1, multiprocessing_context="forkserver")))
    assert batch["image"].shape == (1, 1, 48, 56) and 0 < len(descriptors) < 20


def test_a_resumed_run_has_the_same_labels_and_the_network_is_left_alone(make, trained):
    network = copy.deepcopy(trained).train()
    first, second = make(network), make(network)
    first.step(0.39)
    with torch.no_grad():
        network[0].weight *= 1.05
    before = copy.deepcopy(network.state_dict())
    first.step(0.4)
    second.load_state_dict(first.state_dict())
    second.step(0.4)
    assert second.trusted == first.trusted != {} and network.training
    torch.testing.assert_close(network.state_dict(), before)


def test_a_pool_that_takes_too_long_is_worked_through_over_the_rounds(make, monkeypatch):
    monkeypatch.setattr("monai_deformaug.pseudo_labels.relabelling._LEAST_SECONDS", 0)
    monkeypatch.setattr("monai_deformaug.pseudo_labels.relabelling._TIME_SHARE", 0)
    dataset = make()
    for progress in (0.4, 0.55, 0.7, 0.8, 0.9):
        dataset.step(progress)
    assert sorted(dataset.trusted) == [0, 1, 2, 3, 4]


def test_with_only_lesions_to_learn_the_pool_stays_out(space, labelled, pool):
    spots = torch.zeros(3, 1, 48, 56)
    for number in range(3):
        spots[number, :, 12 + 9 * number :, 20:][:, :3, :3] = 1
    known = [with_values(case, label=spot) for case, spot in zip(labelled, spots)]
    dataset = SelfLabelledDataset(known, images_of(pool), space, small_network())
    with pytest.warns(UserWarning, match="cannot place any of the labelled structures"):
        dataset.step(0.5)
    assert not dataset.trusted


def test_ignite_steps_it_and_its_files_go_with_it(make):
    engine = pytest.importorskip("ignite.engine").Engine(lambda engine, batch: seen.append(batch["model_labelled"]))
    dataset, seen = make(), []
    dataset.attach(engine)
    engine.run(DataLoader(dataset), max_epochs=2)
    assert not any(seen[:10]) and sum(seen[12:]) == 6
    folder = dataset._store._folder
    del dataset, engine
    gc.collect()
    assert not folder.exists()


def test_the_teacher_does_not_depend_on_how_often_it_is_stepped():
    outputs = []
    for count in (1, 10):
        network = small_network()
        teacher = Teacher(network)
        teacher.follow(0)
        network.load_state_dict(small_network(seed=1).state_dict())
        for step in range(count):
            teacher.follow(0.03 * (step + 1) / count)
        outputs.append(teacher(torch.ones(1, 1, 8, 8)))
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(outputs[0], network(torch.ones(1, 1, 8, 8)), atol=0.01)


def test_sampled_labels_average_to_the_sharpened_probabilities():
    share = torch.linspace(0, 1, 101)
    mean = quantile_labels(torch.stack([1 - share, share])).float().mean(0)
    assert (mean - share**2 / (share**2 + (1 - share) ** 2)).abs().max() <= 0.15 and mean[[0, -1]].tolist() == [0, 1]
