"""Random colors, tileable backgrounds and printed patterns, all in sRGB."""

import colorsys
import math

import torch
from torch import Tensor

from ..random_fields import blur_image, sample_spectral_noise
from ..seeded_random import SeededRandom
from .photos import sample_material, sample_photo_crop

MIN_VALUE = 0.12  # of a color in HSV
MAX_VALUE = 0.97
EDGE_SHARPNESS = 10  # slope of the sigmoid between two colors of a pattern


def sample_color(rng: SeededRandom, max_saturation: float = 1.0) -> Tensor:
    """A color [3, 1, 1]."""
    value = MIN_VALUE + (MAX_VALUE - MIN_VALUE) * rng.random() ** 0.6
    return torch.tensor(colorsys.hsv_to_rgb(rng.random(), max_saturation * rng.random(), value)).view(3, 1, 1)


def sample_gray_texture(rng: SeededRandom, size: int = 128) -> Tensor:
    """A tileable texture [size, size] of about unit variance."""
    kind = rng.choice(["stone", "stone", "wood", "tiles", "planks", "checks", "speckle"])
    slope = rng.uniform(0.5, 1.5)
    anisotropy = rng.uniform(4, 14) if kind in ("wood", "planks") else 1
    field = sample_spectral_noise(rng, size, slope, anisotropy)
    if kind == "speckle":
        return (blur_image(field - blur_image(field, 4), 1) * 6).tanh()
    if kind in ("stone", "wood"):
        return field
    coordinates = torch.arange(size) / size
    rows = coordinates[:, None] * rng.choice([4, 6, 8])
    column_count = 1 if kind == "planks" else rng.choice([2, 4, 6])
    columns = coordinates * column_count + rows.floor() * rng.choice([0, 0.5])
    if kind == "checks":
        return (rows.floor() + columns.floor()) % 2 * 2 - 1 + 0.3 * field
    joints = ((rows % 1 < 0.08) | (columns % 1 < 0.04)).float()
    return joints * rng.choice([-3, -3, 2]) + 0.5 * field


def sample_background(rng: SeededRandom) -> Tensor:
    """A tileable surface [3, S, S]: a tinted photograph of a material, or a procedural texture."""
    base_color = sample_color(rng, max_saturation=0.6)
    if rng.sample_bernoulli(0.3):
        material = sample_material(rng)
        mean_color = material.mean((1, 2), keepdim=True)
        tint = mean_color * rng.uniform(0.7, 1.3) if rng.sample_bernoulli(0.4) else base_color
        return (tint * (material / mean_color).clamp(min=0.05) ** rng.uniform(0.3, 1)).clamp(0.01, 1)
    contrast = 0.005 if rng.sample_bernoulli(0.3) else rng.sample_log_uniform(0.015, 0.1)
    channel_contrast = contrast * (1 + 0.25 * rng.sample_normal(3, 1, 1))
    return (base_color * (sample_gray_texture(rng) * channel_contrast).exp()).clamp(0.01, 1)


def sample_pattern(rng: SeededRandom, size: int) -> Tensor:
    """A printed pattern [3, size, size]: a photograph, stripes, checks, dots, rings or blobs."""
    if rng.sample_bernoulli(0.35):
        return sample_photo_crop(rng, size)
    coordinates = torch.linspace(-1, 1, size)
    angle = rng.uniform(0, math.pi)
    frequency = rng.uniform(2.5, 8)
    x = coordinates - rng.uniform(-0.5, 0.5)
    y = coordinates[:, None] - rng.uniform(-0.5, 0.5)
    u = (x * math.cos(angle) + y * math.sin(angle)) * frequency
    v = (y * math.cos(angle) - x * math.sin(angle)) * frequency
    match rng.choice(["stripes", "checks", "dots", "rings", "blobs", "blobs"]):
        case "stripes":
            field = u.sin()
        case "checks":
            field = u.sin() * v.sin()
        case "dots":
            field = u.sin() + v.sin() - 0.5
        case "rings":
            field = u.hypot(v).sin()
        case _:
            field = sample_spectral_noise(rng, size, rng.uniform(2.2, 3.2))
    pattern = torch.lerp(sample_color(rng), sample_color(rng), (field * EDGE_SHARPNESS).sigmoid())
    if rng.sample_bernoulli(0.5):
        spot_color = sample_color(rng)
        spots = ((sample_spectral_noise(rng, size, 3) - 0.8) * EDGE_SHARPNESS).sigmoid()
        pattern = torch.lerp(pattern, spot_color, spots)
    return pattern
