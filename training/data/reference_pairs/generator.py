"""Renders reference pairs."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pairs import ReferencePair
from ..seeded_random import SeededRandom
from .textures import sample_background, sample_pattern

MIN_PATTERN_SIZE = 64
BACKGROUND_TILE_WIDTH = 3  # in units of half the image's side


@dataclass(frozen=True, kw_only=True)
class Superellipse:
    aspect_ratio: float
    exponent: float
    taper: float


def _sample_texture(texture: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Bilinear samples [C, H, W] of `texture` at coordinates [H, W] in -1..1."""
    grid = torch.stack([u, v], -1)[None]
    return F.grid_sample(texture[None], grid, padding_mode="border", align_corners=False)[0]


def _render_view(rng: SeededRandom, pattern: Tensor, shape: Superellipse, size: int) -> tuple[Tensor, Tensor]:
    """An image [3, size, size] of the object in a random pose, and its mask [1, size, size]."""
    coordinates = (torch.arange(size) + 0.5) / size * 2 - 1
    x, y = torch.meshgrid(coordinates - rng.uniform(-0.06, 0.06), coordinates - rng.uniform(-0.06, 0.06), indexing="xy")
    angle = rng.gauss(0, 0.14)
    scale = rng.uniform(0.6, 0.8)
    u = (x * math.cos(angle) + y * math.sin(angle)) / (scale * rng.uniform(0.9, 1))
    v = (y * math.cos(angle) - x * math.sin(angle)) / scale
    shape_u = u * max(1, shape.aspect_ratio) * (1 + shape.taper * v.clamp(-1, 1))
    shape_v = v * max(1, 1 / shape.aspect_ratio)
    radius = (shape_u.abs() ** shape.exponent + shape_v.abs() ** shape.exponent) ** (1 / shape.exponent)
    mask = ((1 - radius) * scale * size / 2 + 0.5).clamp(0, 1)[None]

    rim_shading = 1 - rng.uniform(0, 0.25) * radius.clamp(max=1) ** 4
    log_light = rng.gauss(0, 0.08) * x + rng.gauss(0, 0.08) * y + rng.gauss(0, 0.06) + 0.02 * rng.sample_normal(3, 1, 1)
    tile_u = (x / BACKGROUND_TILE_WIDTH) % 1 * 2 - 1
    tile_v = (y / BACKGROUND_TILE_WIDTH) % 1 * 2 - 1
    background = _sample_texture(sample_background(rng), tile_u, tile_v)
    image = torch.lerp(background, _sample_texture(pattern, u, v) * rim_shading, mask)
    return (image * log_light.exp()).clamp(0, 1), mask


def render_reference_pair(key: str, size: int) -> ReferencePair:
    """The pair that `key` determines, `size` pixels square. Half of the references have a white background."""
    rng = SeededRandom(key)
    pattern = sample_pattern(rng, max(MIN_PATTERN_SIZE, size))
    shape = Superellipse(
        aspect_ratio=rng.sample_log_uniform(0.6, 1.7),
        exponent=rng.sample_log_uniform(1.6, 8),
        taper=rng.uniform(-0.25, 0.25),
    )
    image, mask = _render_view(rng, pattern, shape, size)
    # Users also mask a region whose shape differs from the reference's, or supply a swatch that fills the frame.
    if rng.sample_bernoulli(0.25):
        shape = Superellipse(aspect_ratio=1.0, exponent=rng.sample_log_uniform(2, 8), taper=0.0)
    reference, reference_mask = _render_view(rng, pattern, shape, size)
    if rng.sample_bernoulli(0.5):
        reference = torch.lerp(torch.ones_like(reference), reference, reference_mask)
    return ReferencePair(image=image, mask=mask, reference=reference)
