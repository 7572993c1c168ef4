"""Registration does not depend on the float32 matmul precision or on autocast."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from monai_deformaug.data.images import Image
from monai_deformaug.pseudo_labels.sources import Sources
from tests.support import images_of, quick_fit

# The indices of each operator's factors.
FACTOR_INDICES = {"mm": (0, 1), "bmm": (0, 1), "mv": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}


class Bfloat16Products(TorchDispatchMode):
    """Rounds float32 factors as a CPU with bfloat16 instructions does at the precision "medium"."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        indices = FACTOR_INDICES.get(func.overloadpacket.__name__, ())
        args = [x.bfloat16().float() if n in indices and x.dtype == torch.float32 else x for n, x in enumerate(args)]
        return func(*args, **(kwargs or {}))


@contextmanager
def use_medium_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        with Bfloat16Products():
            assert torch.full((1, 1), 1.001) @ torch.ones(1, 1) == 1
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=[use_medium_precision, lambda: torch.autocast("cpu")], ids=["medium", "autocast"])
def assert_unchanged(request, monkeypatch):
    def compare(model, compute, atol):
        monkeypatch.setattr(model.cache, "get_or_compute", lambda key, compute, **options: compute())
        with request.param():
            result = compute()
        torch.testing.assert_close(result, compute(), atol=atol, rtol=0)

    return compare


def test_a_space_registers_alike(spaces, populations, ndim, assert_unchanged):
    space, (moving, fixed) = spaces("lddmm", ndim), images_of(populations[ndim][-2:])

    def register():
        to_atlas = space.flow.integrate(space.field_to_atlas(space.align(Image.of(moving, "moving")))[None])
        return space.register(moving, fixed).field, to_atlas / min(space.atlas.grid.spacing_mm)

    assert_unchanged(space, register, 5e-3)


def test_a_template_registers_and_samples_alike(template, populations, assert_unchanged):
    def register_and_sample():
        posterior, fields = template.posterior, [template.register(populations[2][n]["image"]).field for n in (0, -1)]
        hamiltonian = posterior.hamiltonian(template.observed(template.align(Image.of(populations[2][0]["image"], ""))))
        start, generator = hamiltonian.at(template.bank.draws[0, :1]), torch.Generator().manual_seed(0)
        state, outcome = hamiltonian.transition(start, template.bank.step_sizes[:1] / 4, 2, generator)
        return *fields, posterior.basis.velocity(state.position), outcome.energy_error

    assert_unchanged(template, register_and_sample, 2e-3)


def test_labels_are_propagated_alike(space, populations, assert_unchanged):
    def propagate():
        votes = Sources(space, [("case", populations[2][0])]).votes_on(Image.of(populations[2][-1]["image"], "image"))
        return votes.numbers, votes.weights.log()

    assert_unchanged(space, propagate, 2e-3)


def test_a_fit_finds_the_same_atlas(space, populations, assert_unchanged):
    assert_unchanged(space, lambda: quick_fit(images_of(populations[2][:3]), max_voxels=1000).atlas.mean, 1e-3)
