import math

import pytest
import torch

from monai_deformaug.paddit.diagnostics import effective_sample_size, split_r_hat
from monai_deformaug.paddit.hmc import Hamiltonian
from monai_deformaug.paddit.mass import DenseMass
from monai_deformaug.paddit.tuning import TARGET_ACCEPTANCE, num_leapfrog_steps, tuned_step_size

MEAN = torch.tensor([1.0, -2.0, 0.5]).double()
COVARIANCE = torch.tensor([[4.0, 0.9, 0.0], [0.9, 0.25, 0.01], [0.0, 0.01, 0.01]]).double()
PRECISION = COVARIANCE.inverse()


def gaussian(mass=PRECISION):
    def energy(x):
        return ((x - MEAN.to(x)) @ PRECISION.to(x) * (x - MEAN.to(x))).sum(1) / 2

    return Hamiltonian(energy, DenseMass(mass))


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def run(hamiltonian, start, size, num_steps, count):
    state, generator, history = hamiltonian.at(start), torch.Generator().manual_seed(0), []
    for _ in range(count):
        state, outcome = hamiltonian.transition(state, torch.full((len(start),), size), num_steps, generator)
        history.append([values.cpu() for values in (state.position, *outcome)])
    return [torch.stack(column) for column in zip(*history)]


def test_a_known_gaussians_moments_are_recovered_even_with_coarse_steps(device):
    # Without the Metropolis test, this step size would inflate the variance by 56%.
    draws, acceptance, errors, _ = run(gaussian(PRECISION.to(device)), MEAN.repeat(200, 1).to(device), 1.2, 2, 150)
    white = (draws[30:].flatten(0, 1) - MEAN) @ torch.linalg.cholesky(PRECISION)
    assert white.mean(0).abs().max() < 0.04
    torch.testing.assert_close(white.T.cov(), torch.eye(3).double(), atol=0.06, rtol=0)
    assert 0.5 < acceptance.mean() < 0.9
    assert float(torch.exp(-errors[30:]).mean()) == pytest.approx(1, abs=0.03)


def test_the_mass_is_what_makes_it_mix():
    start = MEAN + gaussian().mass.noise(20, torch.Generator().manual_seed(1))
    whitened, plain = run(gaussian(), start, 0.4, 4, 200), run(gaussian(torch.eye(3).double()), start, 0.07, 4, 200)
    assert min(whitened[1].mean(), plain[1].mean()) > 0.8
    assert effective_sample_size(whitened[0])[:, 0].median() > 10 * effective_sample_size(plain[0])[:, 0].median()


def test_leapfrog_is_reversible():
    hamiltonian = Hamiltonian(lambda x: (x**4).sum(1) + x.prod(1).sin(), DenseMass(PRECISION))
    start, impulse, size = hamiltonian.at(normal(5, 3)), normal(5, 3, seed=1), torch.full((5,), 0.02)
    there, final = hamiltonian.leapfrog(start, impulse, size, 12)
    back, returned = hamiltonian.leapfrog(there, -final, size, 12)
    assert (there.position - start.position).norm() > 0.1
    torch.testing.assert_close((back.position, -returned), (start.position, impulse))


def test_leapfrog_is_second_order():
    oscillator, one = (
        Hamiltonian(lambda x: x.square().sum(1) / 2, DenseMass(torch.eye(1).double())),
        torch.ones(1, 1).double(),
    )

    def error(num_steps):
        state, _ = oscillator.leapfrog(oscillator.at(one), 0 * one, one[0] / num_steps, num_steps)
        return abs(float(state.position) - math.cos(1))

    assert math.log2(error(8) / error(16)) == pytest.approx(2, abs=0.1)


def test_a_nan_energy_is_a_rejection_of_that_chain_alone():
    hamiltonian = Hamiltonian(lambda x: (x.square() / 2 - x.log()).sum(1), DenseMass(torch.eye(1).double()))
    draws, acceptance, _, diverged = run(hamiltonian, torch.ones(50, 1).double(), 0.9, 2, 30)
    assert (draws > 0).all() and diverged.any() and not diverged.all(1).any()
    assert acceptance[diverged].eq(0).all()


def test_tuning_finds_the_target_acceptance():
    hamiltonian, generator = gaussian(), torch.Generator().manual_seed(0)
    state, sizes, rates = hamiltonian.at(MEAN.repeat(40, 1)), torch.full((40,), 0.3), []
    for number in range(300):
        state, outcome = hamiltonian.transition(state, sizes, num_leapfrog_steps(sizes), generator)
        sizes = tuned_step_size(sizes, outcome.acceptance, number)
        rates.append(outcome.acceptance.mean())
    assert float(torch.stack(rates[150:]).mean()) == pytest.approx(TARGET_ACCEPTANCE, abs=0.04)


def test_minimise_finds_the_mode():
    torch.testing.assert_close(
        gaussian(PRECISION + 3 * torch.eye(3)).minimise(normal(4, 3), 30), MEAN.repeat(4, 1), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_effective_sample_size_of_an_autoregression(correlation):
    draws = normal(4000, 40)
    for time in range(1, len(draws)):
        draws[time] += correlation * draws[time - 1]
    expected = len(draws) * (1 - correlation) / (1 + correlation)
    assert float(effective_sample_size(draws).median()) == pytest.approx(expected, rel=0.12)
    assert split_r_hat(draws).max() < 1.05


def test_r_hat_exposes_drifting_and_stuck_chains():
    draws = torch.stack([normal(200) + torch.linspace(0, 3, 200), torch.ones(200)], dim=1)
    assert (split_r_hat(draws) > 1.2).all() and (effective_sample_size(draws) < 20).all()
