"""Drawing ahead changes nothing that a user can see."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from monai_deformaug import RandStatDeformd
from monai_deformaug.transforms.draw import Draw
from monai_deformaug.transforms.generator import BatchGenerator
from monai_deformaug.transforms.prefetch import PrefetchQueue
from monai_deformaug.utils.cache import BoundedCache
from monai_deformaug.utils.devices import CPU
from tests.support import KEYS


def fields(transform, cases, count):
    return torch.stack([transform.draw(cases[n % len(cases)]).deformation.field for n in range(count)])


@pytest.fixture
def transform(space):
    return RandStatDeformd(KEYS, space, 1).set_random_state(0)


def test_no_draw_is_handed_out_twice_even_to_threads(transform, case):
    with ThreadPoolExecutor(4) as threads:
        drawn = torch.cat(list(threads.map(lambda _: fields(transform, [case], 25), range(4))))
    assert len(drawn.flatten(1).unique(dim=0)) == 100


def test_a_seed_repeats_the_samples_whatever_was_drawn_before(transform, populations):
    first = fields(transform, populations[2][-2:], 20)
    assert torch.equal(fields(transform.set_random_state(0), populations[2][-2:], 20), first)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda transform: pickle.loads(pickle.dumps(transform))])
def test_a_copy_goes_on_with_the_same_samples(transform, case, duplicate):
    fields(transform, [case], 9)
    twin = duplicate(transform)
    assert torch.equal(fields(twin, [case], 12), fields(transform, [case], 12))


def test_draws_made_together_vary_as_those_made_alone(transform, case):
    together = fields(transform, [case], 255)
    alone = torch.cat([fields(transform.set_random_state(seed), [case], 1) for seed in range(255)])
    assert float(together.std(0).mean()) == pytest.approx(float(alone.std(0).mean()), rel=0.06)
    assert (together.mean(0) - alone.mean(0)).abs().mean() < 0.15 * alone.std(0).mean()


@pytest.mark.parametrize("image_count", [1, 40, 1000])
def test_few_draws_are_wasted_and_the_queue_stays_small(image_count):
    queue, cache, draw, sizes = PrefetchQueue(), BoundedCache(2**30), Draw(bias_field=torch.zeros(2**15)), []

    def create_draws(generator):
        sizes.append(generator.count)
        return (draw,) * generator.count

    for call_count in range(1, 20 * image_count + 1):
        queue.take(call_count % image_count, call_count, create_draws, cache, CPU, draw.nbytes)
        assert cache.nbytes <= 2**26
    assert sum(sizes) < 2 * call_count
    queue.clear(cache)
    assert cache.nbytes == 0


@given(st.integers(0, 2**53), st.integers(0, 9), st.integers(1, 9))
def test_random_numbers_do_not_depend_on_the_batch(seed, start, count):
    def draw_all(generator):
        noise = generator.draw_white_noise(2, (3, 4), CPU).numpy()
        return generator.draw_normal(3), generator.draw_subsets(7, 4), generator.draw_integers(5), noise

    for part, whole in zip(draw_all(BatchGenerator(seed, start, count)), draw_all(BatchGenerator(seed, 0, 18))):
        np.testing.assert_array_equal(part, whole[start : start + count])


def test_subsets_are_uniform_and_noise_is_white():
    generator = BatchGenerator(0, 0, 4000)
    subsets, counts = np.unique(np.sort(generator.draw_subsets(6, 3)), axis=0, return_counts=True)
    assert len(subsets) == 20 and (np.diff(subsets) > 0).all() and stats.chisquare(counts).pvalue > 0.01
    noise = generator.draw_white_noise(2, (2, 3), CPU).flatten(1)
    assert (noise.T.cov() - torch.eye(12)).abs().max() < 0.08 and stats.kstest(noise[:, 0], "norm").pvalue > 0.01
