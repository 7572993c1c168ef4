import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from monai_deformaug import MultiGaussianKernel
from monai_deformaug.spatial.band import Band, convert_to_band_layout
from monai_deformaug.spatial.separable import resize
from monai_deformaug.spatial.shooting import Shooting
from monai_deformaug.spatial.steppers import iterate_midpoints
from tests.support import smooth_field

KERNEL = MultiGaussianKernel((4, 7), (1, 2))
SHAPES, SPACING = {2: (48, 40), 3: (20, 18, 14)}, {2: (1.0, 1.3), 3: (1.6, 1.6, 2.0)}


def make(ndim, peak_mm=4.0, **band_options):
    shooting = Shooting(Band.for_kernel(SHAPES[ndim], SPACING[ndim], KERNEL, **band_options), KERNEL)
    momentum = smooth_field(SHAPES[ndim], 1, sigma=5 / SPACING[ndim][0], dtype=torch.float64)[None]
    for axis, size in enumerate(SHAPES[ndim]):
        momentum = momentum * torch.hann_window(size, False).sqrt().view(-1, *[1] * (ndim - axis - 1))
    return shooting, momentum * peak_mm / shooting.velocity(momentum).norm(dim=1).max()


def plain_solver(momentum, spacing, padding, steps=24):
    """Eqs. 4 and 5 of the paper as printed: the full grid, float64, NumPy's FFT and nothing of the package."""
    ndim, shape = len(momentum), momentum.shape[1:]
    momentum = np.pad(momentum, [(0, 0), *[(0, extra) for extra in padding]])
    axes = tuple(range(-ndim, 0))
    k = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(n, h) for n, h in zip(momentum.shape[1:], spacing)], indexing="ij")
    spectrum = sum(w / 3 * np.exp(-(s**2) * sum(c**2 for c in k) / 2) for s, w in ((4, 1), (7, 2)))

    def filtered(field, factor):
        return np.fft.ifftn(np.fft.fftn(field, axes=axes) * factor, axes=axes).real

    def rate(state):
        v = filtered(state[0], spectrum)
        dv, dm, du = (np.stack([filtered(f, 1j * c) for c in k], 1) for f in (v, *state))
        m_rate = np.trace(dv) * state[0] + np.einsum("ji...,j...->i...", dv, state[0]) + (dm * v).sum(1)
        return -np.stack([m_rate, v + (du * v).sum(1)])

    state = np.stack([momentum, np.zeros_like(momentum)])
    for _ in range(steps):
        state = state + rate(state + rate(state) / (2 * steps)) / steps
    return state[(1, slice(None), *[slice(size) for size in shape])]


def test_agrees_with_a_plain_float64_solver(ndim, device):
    shooting, momentum = make(ndim)
    expected = torch.from_numpy(plain_solver(momentum[0].numpy(), SPACING[ndim], shooting.band.padding))
    error = (shooting(momentum.float().to(device))[0].cpu() - expected).norm(dim=0)
    linearised = (-shooting.velocity(momentum)[0] - expected).norm(dim=0)
    assert error.mean() < 0.03 and error.max() < 0.2
    assert linearised.max() > 5 * error.max()


def test_kernel_is_a_sum_of_gaussians_in_mm(ndim):
    shooting, momentum = make(ndim, cutoff=1e-6)
    blurred = [
        weight * gaussian_filter(momentum[0, 0].numpy(), [sigma / step for step in SPACING[ndim]], mode="constant")
        for sigma, weight in ((4, 1 / 3), (7, 2 / 3))
    ]
    np.testing.assert_allclose(shooting.velocity(momentum)[0, 0], sum(blurred), atol=0.1)
    assert KERNEL.spectrum(SHAPES[ndim], SPACING[ndim]).min() >= 0


def test_padding_keeps_opposite_faces_apart():
    shooting, momentum = make(2)
    momentum = torch.zeros_like(momentum)
    momentum[0, 0, 0, 20] = 1
    velocity = shooting.velocity(momentum)[0, 0]
    assert abs(velocity[-1, 20]) < 0.07 * velocity[0, 20]


def test_constant_momentum_translates(ndim):
    band = Band(SHAPES[ndim], SPACING[ndim], (0,) * ndim, (9,) * ndim)
    momentum = torch.tensor([3.0, -2, 1][:ndim]).view(1, ndim, *[1] * ndim).expand(1, ndim, *SHAPES[ndim])
    torch.testing.assert_close(Shooting(band, KERNEL)(momentum), -momentum, atol=1e-4, rtol=0)


def test_epdiff_conserves_energy(ndim):
    shooting, momentum = make(ndim)
    samples = convert_to_band_layout(shooting.band.restrict(momentum))
    velocity = shooting.band.smooth(samples, KERNEL)
    power = shooting.compute_epdiff(samples, velocity) * velocity
    assert power.sum().abs() < 1e-12 * power.abs().sum()


@pytest.mark.parametrize("peak_mm", [2, 10, 25])
def test_default_step_count_is_accurate_to_one_percent(ndim, peak_mm):
    shooting, momentum = make(ndim, peak_mm)
    expected = shooting(momentum, 4 * int(shooting.count_steps(momentum)))
    assert (shooting(momentum) - expected).norm() < 0.01 * expected.norm()


def test_the_map_is_second_order():
    shooting, momentum = make(2)
    coarse, fine, exact = (shooting(momentum, step_count) for step_count in (8, 16, 128))
    assert math.log2((coarse - exact).norm() / (fine - exact).norm()) == pytest.approx(2, abs=0.25)


def test_the_stepper_solves_exponential_growth():
    midpoints = torch.stack(list(iterate_midpoints(lambda y: y, torch.ones(()), [torch.tensor(0.05)] * 20)))
    torch.testing.assert_close(midpoints, torch.linspace(0.025, 0.975, 20).exp(), atol=0, rtol=2e-4)


def test_a_row_does_not_depend_on_its_batch(ndim, device):
    shooting, momentum = make(ndim)
    batch = torch.cat([scale * momentum for scale in (3, 0.2, -1, 0, 3.1)]).float().to(device)
    assert len(shooting.count_steps(batch).unique()) > 2
    torch.testing.assert_close(shooting(batch), torch.cat([shooting(row[None]) for row in batch]), atol=2e-3, rtol=0)


def test_a_coarser_lattice_samples_the_same_map(ndim):
    shooting, momentum = make(ndim)
    shape = [2 * size // 3 for size in SHAPES[ndim]]
    error = (shooting(momentum, shape=shape) - resize(shooting(momentum), shape)).norm(dim=1)
    assert error.mean() < 0.02 and error.max() < 0.2


def test_autograd_through_shooting_at_zero_is_minus_the_kernel(ndim):
    shooting, direction = make(ndim)
    weights = smooth_field(SHAPES[ndim], 1, seed=3, dtype=torch.float64)
    theta = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (shooting(theta * direction) * weights).sum().backward()
    torch.testing.assert_close(theta.grad, -(shooting.velocity(direction) * weights).sum())


def test_gradients_away_from_zero_match_finite_differences():
    shooting, momentum = make(2)
    theta = torch.ones(1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: shooting(t * momentum, 3).square().mean(), theta, rtol=1e-4)


def test_cost_follows_the_kernel_and_not_the_image():
    coarse, fine = (Band.for_kernel((n, n), (100 / n,) * 2, KERNEL) for n in (50, 400))
    assert coarse.modes == fine.modes


def test_a_bad_kernel_is_refused():
    with pytest.raises(ValueError, match="one positive weight"):
        MultiGaussianKernel((1, 2), (1,))
