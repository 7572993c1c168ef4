"""The intensity augmentation that every arm gets."""

import torch

from monai_deformaug.spatial.separable import resize


def with_random_intensities(images, strength=1.0):
    """Gamma, a bias field, gain, offset and noise, for each z-scored image of a batch."""
    axes, each = tuple(range(2, images.ndim)), (len(images), *[1] * (images.ndim - 1))

    def spread(size, shape=each):
        return strength * size * (2 * torch.rand(shape) - 1) * (torch.rand(each) < 0.7)

    low = images.amin(axes, keepdim=True)
    span = images.amax(axes, keepdim=True) - low + 1e-6
    curved = ((images - low) / span) ** spread(0.4).exp()
    curved = curved * resize(spread(0.3, (len(images), 1, *[3] * len(axes))), images.shape[2:]).exp()
    (wanted_sd, wanted_mean), (sd, mean) = (torch.std_mean(x, axes, keepdim=True) for x in (images, curved))
    restored = (curved - mean) * wanted_sd / (sd + 1e-6) + wanted_mean
    return restored * spread(0.25).exp() + spread(0.2) + spread(0.12) * torch.randn_like(images)
