"""What one loader worker has registered, no other worker and no later epoch registers again."""

import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
from monai.data import DataLoader, Dataset

from monai_deformaug import RandEigDeformd
from monai_deformaug.utils.cache import BoundedCache
from tests.support import KEYS

pytestmark = pytest.mark.skipif(os.name != "posix", reason="each worker has its own cache on Windows")


class Counting:
    """Draws one fixed sample, and reports how often that ran the predictor."""

    def __init__(self, space):
        self.transform = RandEigDeformd(KEYS, space, 1)

    def __call__(self, case):
        calls = []
        with self.transform.sampler.space.predictor.register_forward_hook(lambda *_: calls.append(1)):
            return self.transform.set_random_state(0)(case) | {"calls": len(calls)}


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_a_new_worker_reuses_the_fields_of_an_earlier_one(space, case, context):
    dataset = Dataset([case], Counting(pickle.loads(pickle.dumps(space))))
    (first,), (second,) = (DataLoader(dataset, 1, multiprocessing_context=method) for method in ("fork", context))
    assert first["calls"] > 0 and second["calls"] == 0
    assert torch.equal(first["image"], second["image"])


def fill(cache, keys):
    for key in keys:
        cache.get_or_compute(key, lambda key=key: np.full(10_000, key, "u1"))


def filled_by_workers(max_bytes):
    cache, fork = BoundedCache(max_bytes), multiprocessing.get_context("fork")
    workers = [fork.Process(target=fill, args=(cache, range(start, 200, 4))) for start in range(4)]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()
    return {key: bytes(value) for key in range(200) if (value := cache.get_or_compute(key, lambda: None)) is not None}


def test_workers_that_write_at_once_lose_nothing():
    assert filled_by_workers(10**7) == {key: bytes([key]) * 10_000 for key in range(200)}


def test_the_shared_file_is_bounded_and_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert 9 <= len(filled_by_workers(100_000)) <= 13
    assert not list(tmp_path.iterdir())
