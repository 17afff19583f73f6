"""Imitates a camera: tone curve, low resolution, sharpening, noise and JPEG compression."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .image_ops import BatchRandom, blur_binomial, get_screen_grid, sample_image

_BLOCK_SIZE = 8


def _quantize_blocks(plane: Tensor, step: Tensor) -> Tensor:
    """JPEG's quantization of `plane` [B, C, H, W]; `step` [B, 1, 1, 1] is that of the lowest frequency."""
    size = plane.shape[-1]
    index = torch.arange(size, device=plane.device)
    frequency = index % _BLOCK_SIZE
    dct = (math.pi / _BLOCK_SIZE * frequency[:, None] * (frequency + 0.5)).cos()
    dct = F.normalize(dct * (index[:, None] // _BLOCK_SIZE == index // _BLOCK_SIZE))
    steps = step * (1 + 0.7 * (frequency[:, None] + frequency))
    coefficients = dct @ plane @ dct.T
    return plane + dct.T @ ((coefficients / steps).round() * steps - coefficients) @ dct


def develop_images(linear: Tensor, degradation_rate: Tensor) -> Tensor:
    """From linear RGB `linear` [B, 3 * n, H, W] to sRGB in [0, 1]. An example's n images get the same treatment.

    With probability `degradation_rate`, an example looks like an enlarged, compressed video frame.
    """
    random = BatchRandom(linear)
    image_count = linear.shape[1] // 3
    value = linear.clamp(min=1e-5) ** (random.sample_uniform(0.85, 1.2) / 2.2)
    value = value.clamp(max=1).lerp(value / (1 + value**6) ** (1 / 6), random.sample_bernoulli(0.4))
    value = value.lerp(value * value * (3 - 2 * value), random.sample_uniform(-0.15, 0.55))
    black_level = random.sample_uniform(-0.06, 0.1) * random.sample_bernoulli(0.5)
    value = (value * (1 - black_level) + black_level).clamp(0, 1)

    # The small frame lies in the top left part of the canvas.
    is_degraded = random.sample_bernoulli(degradation_rate)
    enlargement = 1 + is_degraded * random.sample_uniform(-0.4, 1.2).clamp(min=0)
    screen = get_screen_grid(random.size, linear.device) + 1
    value = value.lerp(blur_binomial(value), is_degraded * random.sample_uniform(0.2, 1))
    value = sample_image(value, screen * enlargement - 1, "bilinear")
    value = value + random.sample_uniform(-0.9, 1.1) * (1 + is_degraded) * (value - blur_binomial(value)) * 0.8
    noise = torch.randn_like(value[:, :3])
    noise_level = random.sample_bernoulli(0.55) * random.sample_uniform() ** 2 * 0.016
    value = value + ((noise.mean(1, keepdim=True) * 1.5 + blur_binomial(noise)) * noise_level).repeat(
        1, image_count, 1, 1
    )

    red, green, blue = value.clamp(0, 1).unflatten(1, (image_count, 3)).unbind(2)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    chroma = torch.cat([red - luma, blue - luma], 1)
    step = random.sample_uniform(-5.5, -3).exp() * (0.35 + is_degraded * 0.9)
    luma = _quantize_blocks(luma, step)
    subsampled = F.interpolate(_quantize_blocks(F.avg_pool2d(chroma, 2), step * 1.6), chroma.shape[2:], mode="bilinear")
    red_chroma, blue_chroma = chroma.lerp(subsampled, torch.maximum(is_degraded, random.sample_bernoulli(0.3))).chunk(
        2, 1
    )
    green_chroma = -(0.299 * red_chroma + 0.114 * blue_chroma) / 0.587
    value = torch.stack([luma + red_chroma, luma + green_chroma, luma + blue_chroma], 2).flatten(1, 2)
    return sample_image(value, screen / enlargement - 1, "bilinear").clamp(0, 1)
