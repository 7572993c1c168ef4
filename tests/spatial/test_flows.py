import numpy as np
import pytest
import torch
from monai.losses import BendingEnergyLoss
from monai.networks.blocks import DVF2DDF
from scipy.linalg import expm

from monai_deformaug import Grid, MultiGaussianKernel
from monai_deformaug.spatial.exponential import exponential
from monai_deformaug.spatial.flows import DisplacementFlow, GeodesicFlow, StationaryFlow
from monai_deformaug.spatial.grid import apply_linear
from monai_deformaug.transforms.pca import compute_principal_modes
from tests.support import interior, smooth_field


def test_a_linear_velocity_gives_the_matrix_exponential(ndim, device):
    matrix = np.random.default_rng(0).normal(0, 0.2, (ndim, ndim))
    x = Grid([31] * ndim).indices(torch.zeros(1, device=device)) - 15
    actual = exponential(apply_linear(torch.tensor(matrix), x)[None])[0]
    expected = apply_linear(torch.tensor(expm(matrix) - np.eye(ndim)), x)
    assert interior(actual - expected, ndim, 9).abs().max() < 2e-3


@pytest.mark.filterwarnings("ignore:monai.networks.blocks.Warp")
def test_scaling_and_squaring_agrees_with_monai(ndim):
    velocity = smooth_field((30, 26, 22)[:ndim], 4, dtype=torch.float64)[None]
    assert (exponential(velocity) - DVF2DDF(12, padding_mode="border")(velocity)).abs().max() < 0.01


def test_bending_energy_is_monais_summed_over_components(ndim):
    x = Grid([12] * ndim).indices(torch.zeros(1))
    field = (0.01 * x * x.flip(0) + 0.02 * x**2 + x)[None]
    energy = DisplacementFlow(Grid([12] * ndim)).roughness(field)
    assert float(energy) == pytest.approx(ndim * float(BendingEnergyLoss()(field)), rel=1e-3)


def test_checkerboard_noise_on_momenta_barely_moves_the_modes():
    flow = GeodesicFlow(Grid((40, 40)), MultiGaussianKernel((3, 6), (1, 1)))
    clean = torch.stack([smooth_field((40, 40), 1, seed) for seed in range(10)])
    checkerboard = 1 - 2 * (Grid((40, 40)).indices(clean).sum(0) % 2)
    noisy = clean + checkerboard * torch.linspace(-2, 2, 10).view(-1, 1, 1, 1)

    def leading(fields, whiten):
        rows = whiten(fields).flatten(1)
        return compute_principal_modes(rows @ rows.T, 1).weights[0]

    assert abs(torch.cosine_similarity(leading(clean, flow.whiten), leading(noisy, flow.whiten), 0)) > 0.999
    assert abs(torch.cosine_similarity(leading(clean, torch.clone), leading(noisy, torch.clone), 0)) < 0.8


@pytest.mark.parametrize("flow_class", [DisplacementFlow, StationaryFlow])
def test_a_coarser_lattice_samples_the_same_displacement(flow_class):
    flow, fields = flow_class(Grid.centred((41, 31), (1, 2))), smooth_field((41, 31), 4, sigma=6)[None]
    assert (flow.integrate(fields, (21, 11)) - flow.integrate(fields)[..., ::2, ::3]).abs().max() < 0.05
