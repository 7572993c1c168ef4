import math

import pytest
import torch

from monai_deformaug import Deformation, Grid
from monai_deformaug.paddit.posterior import Posterior, evidence_of, noise_energy
from monai_deformaug.paddit.spectral_wendland import SpectralWendlandBasis
from monai_deformaug.paddit.wendland import WendlandBasis
from monai_deformaug.spatial.separable import blur
from tests.support import smooth_field

GRID = Grid.centred((34, 34), (1.0, 1.0))
TEMPLATE = torch.cat([smooth_field(GRID.shape, 1, sigma=3, channels=2), torch.ones(1, *GRID.shape)])


@pytest.fixture(params=[WendlandBasis, SpectralWendlandBasis])
def basis(request):
    return request.param(GRID.resized((17, 17)), 33 / 8)


def test_without_a_likelihood_the_velocity_has_the_priors_variance_at_control_points(basis):
    posterior = Posterior(GRID, basis, 0 * TEMPLATE, torch.ones(2), velocity_scale_mm=1.5)
    hamiltonian, generator = posterior.hamiltonian(torch.zeros(30, 3, *GRID.shape)), torch.Generator().manual_seed(0)
    state, draws = hamiltonian.at(torch.zeros(30, basis.size)), []
    for _ in range(25):
        state, _ = hamiltonian.transition(state, torch.full((30,), 0.15), 10, generator)
        draws.append(basis.velocity(state.position)[..., ::2, ::2])
    assert float(torch.cat(draws[12:]).square().mean()) == pytest.approx(1.5**2, rel=0.08)


def test_the_mass_is_the_energys_curvature(basis):
    """So each direction of its noise holds half a unit of energy."""
    posterior = Posterior(GRID, basis, TEMPLATE, torch.tensor([0.05, 0.1]), 2.0, evidence=0.5)
    steps = 0.1 * posterior.mass.noise(8, torch.Generator().manual_seed(0))
    energies = posterior.energy(TEMPLATE.expand(8, -1, -1, -1), steps)
    assert float(energies.mean()) == pytest.approx(0.1**2 * basis.size / 2, rel=0.2)


def test_whitening_is_the_transpose_of_colouring(basis):
    mass = Posterior(GRID, basis, TEMPLATE, torch.tensor([0.05, 0.1]), 2.0).mass
    first, second = torch.randn(2, 1, basis.size)
    assert float(mass.colour(first) @ second.T) == pytest.approx(float(first @ mass.whiten(second).T), rel=1e-3)


def test_both_bases_sample_the_same_posterior():
    subject, moments = Deformation(smooth_field(GRID.shape, 2, seed=3)).warp(TEMPLATE).expand(24, -1, -1, -1), []
    for basis_class in (WendlandBasis, SpectralWendlandBasis):
        basis, generator = basis_class(GRID.resized((17, 17)), 33 / 8), torch.Generator().manual_seed(0)
        hamiltonian = Posterior(GRID, basis, TEMPLATE, torch.tensor([0.1, 0.1]), 1.0).hamiltonian(subject)
        state, draws = hamiltonian.at(hamiltonian.mass.noise(24, generator)), []
        for _ in range(24):
            state, _ = hamiltonian.transition(state, torch.full((24,), 0.12), 12, generator)
            draws.append(basis.velocity(state.position))
        moments.append(torch.std_mean(torch.cat(draws[10:]), 0))
    (dense_sd, dense_mean), (sd, mean) = moments
    assert (mean - dense_mean).norm() < 0.15 * dense_mean.norm() and (sd - dense_sd).norm() < 0.15 * dense_sd.norm()


def test_energy_differences_survive_at_the_papers_size():
    generator, sigma = torch.Generator().manual_seed(0), torch.tensor([0.1])
    before = 0.1 * torch.randn(1, 1, 200, 200, 200, generator=generator)
    after = before + 1e-4 * torch.randn(before.shape, generator=generator)
    expected = (after.double().square() - before.double().square()).sum() / (2 * sigma.double() ** 2)
    assert abs(noise_energy(after, sigma) - noise_energy(before, sigma) - expected) < 0.005


def test_white_residuals_count_fully_and_smooth_ones_less():
    noise = torch.randn(400, 400, generator=torch.Generator().manual_seed(0))

    def evidence(r):
        return evidence_of(torch.stack([(r[1:] * r[:-1]).mean(), (r[:, 1:] * r[:, :-1]).mean()]) / r.square().mean())

    assert evidence(noise) == 1
    assert evidence(blur(noise, [2, 2])) == pytest.approx(2**2 / (2 * math.pi * 2**2), rel=0.15)
