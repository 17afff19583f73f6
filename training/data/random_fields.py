"""Smooth random fields, for textures and augmentation."""

import math

import torch
from kornia.filters import gaussian_blur2d
from torch import Tensor

from .seeded_random import SeededRandom

KERNEL_RADIUS_IN_SIGMAS = 3


def blur_image(image: Tensor, sigma: float) -> Tensor:
    """Gaussian blur of [..., H, W]."""
    kernel_size = 2 * math.ceil(KERNEL_RADIUS_IN_SIGMAS * sigma) + 1
    planes = image.reshape(1, -1, *image.shape[-2:])
    return gaussian_blur2d(planes, kernel_size, (sigma, sigma), border_type="replicate").view(image.shape)


def sample_spectral_noise(rng: SeededRandom, size: int, slope: float, anisotropy: float = 1.0) -> Tensor:
    """Tileable noise [size, size] of unit variance whose amplitude falls as frequency ** -slope."""
    frequency_y = torch.fft.fftfreq(size)[:, None]
    frequency_x = torch.fft.rfftfreq(size) * anisotropy
    amplitude = (frequency_y**2 + frequency_x**2 + size**-2) ** (-slope / 2)
    amplitude[0, 0] = 0
    field = torch.fft.irfft2(torch.fft.rfft2(rng.sample_normal(size, size)) * amplitude, s=(size, size))
    return field / field.std()
