"""No scan of the pool can be rebuilt from a default file."""

import pytest
import torch

from monai_deformaug import DeformationSpace, PADDITTemplate
from monai_deformaug.data.images import Image
from monai_deformaug.registration.averaging import anonymous_mean
from monai_deformaug.spatial.separable import blur
from tests.support import images_of, quick_fit, smooth_field


@pytest.fixture(scope="module")
def marked(populations):
    """Scans with a texture of their own, and the textures."""
    textures = [smooth_field((48, 56), 0.4, seed, sigma=0.8, channels=1) for seed in range(8)]
    return [image + texture for image, texture in zip(images_of(populations[2]), textures)], textures


def arrays_in(value, shape):
    if isinstance(value, dict):
        return [array for part in value.values() for array in arrays_in(part, shape)]
    return list(value.float().reshape(-1, *shape)) if getattr(value, "shape", ())[-2:] == shape else []


def best_guess_of_first_texture(model, marked, path):
    """The highest correlation with anything in the file, also after carrying it along each member's field."""
    model.save(path)
    grid, placement = model.atlas.grid, model.align(Image.of(marked[0][0], "scan")).placement
    guesses = torch.stack(arrays_in(torch.load(path), grid.shape))
    if isinstance(model, DeformationSpace) and not model.pairwise:
        moves = model.flow.integrate(-model.population.fields)
        guesses = torch.cat([guesses, *model.objective.warp(guesses.expand(len(moves), -1, -1, -1), moves)])
    in_atlas = type(placement)(grid, grid, torch.eye(3).double())
    guesses = placement.pull(torch.zeros(2, *grid.shape), grid, in_atlas).warp(guesses)
    guesses, texture = ((values - blur(values, [2, 2])).flatten(1) for values in (guesses, marked[1][0]))
    return float(torch.cosine_similarity(guesses, texture).abs().max())


def test_a_scans_own_texture_shows_only_in_a_pairwise_space(marked, tmp_path):
    space, pairwise = (quick_fit(marked[0], steps=30, pairwise=pairwise) for pairwise in (False, True))
    template = PADDITTemplate.fit(marked[0], steps=1, num_draws=8, seed=0, progress=False)
    scores = [
        best_guess_of_first_texture(model, marked, tmp_path / "model.pt") for model in (space, template, pairwise)
    ]
    assert max(scores[:2]) < 0.3 and scores[2] > 0.45


def test_what_one_or_two_scans_alone_show_leaves_no_trace_in_the_atlas():
    images = torch.full((5, 2, 12, 12), 0.5)
    images[:, 1], images[2:, 1, 8:] = 1, 0  # only two scans reach the last rows
    marked = images.clone()
    marked[0, 0, 2:4], marked[:2, 0, 8:] = 1, torch.rand(2, 4, 12)
    torch.testing.assert_close(anonymous_mean(marked), anonymous_mean(images))
