import multiprocessing
import os
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import settings
from monai.transforms import Randomizable
from monai.utils import set_determinism

from monai_deformaug import DeformationSpace, PADDITTemplate
from monai_deformaug.data.phantoms import make_phantoms
from tests.support import LOSS, MODELS, NAMES, SHAPES, images_of, small_network

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, and so do the programs that it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# The server imports torch and MONAI once, and not each worker.
multiprocessing.set_forkserver_preload(["monai_deformaug"])

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """No test depends on chance. ``Compose`` reseeds its transforms from MONAI's seed, or else from the system."""
    set_determinism(0)
    monkeypatch.setattr(Randomizable, "R", np.random.RandomState(0))


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def populations():
    """By dimension: twelve phantoms for the pool, and then four that no fit sees."""
    return {ndim: make_phantoms(16, shape) for ndim, shape in SHAPES.items()}


@pytest.fixture(scope="session")
def spaces(populations):
    """Fits each space the first time that a test asks for it."""

    @cache
    def fit(model, ndim):
        return DeformationSpace.fit(images_of(populations[ndim][:12]), model=model, steps=120, seed=0, progress=False)

    return lambda model="lddmm", ndim=2: fit(model, ndim)


@pytest.fixture(scope="session")
def templates(populations):
    """By dimension, each of the first eight phantoms."""
    return cache(lambda ndim: PADDITTemplate.fit(images_of(populations[ndim][:8]), steps=2, seed=0, progress=False))


@pytest.fixture(scope="session")
def trained(populations):
    """A network that has learned the last phantom by heart, and so minds any deformation of it."""
    network, case = small_network(), populations[2][-1]
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(200):
        optimiser.zero_grad()
        LOSS(network(case["image"].as_tensor()[None]), case["label"].as_tensor()[None]).backward()
        optimiser.step()
    return network


@pytest.fixture
def template(templates):
    return templates(2)


@pytest.fixture
def space(spaces):
    return spaces()


@pytest.fixture
def case(populations):
    return {key: value.clone() for key, value in populations[2][-1].items()}


@pytest.fixture(params=NAMES)
def name(request):
    """Of each public transform's array form."""
    return request.param


@pytest.fixture(params=MODELS)
def model(request):
    return request.param


@pytest.fixture(params=[2, 3], ids=["2D", "3D"])
def ndim(request):
    return request.param
