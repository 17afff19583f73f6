"""Edits with a known result: a vase, its shadow and its reflection, composited onto a photograph in linear light."""

import math
import random
from dataclasses import dataclass

import torch
from crimedit.imaging import Box
from crimedit.imaging.color import linear_to_srgb, srgb_to_linear
from crimedit.imaging.filters import gaussian_blur
from torch import Tensor

_MIN_EFFECT = 2.5 / 255
_PENUMBRA_RATIOS = (0.004, 0.012, 0.03)
_SHADOW_TINT = (1.0, 0.97, 0.9)


@dataclass(frozen=True)
class StitchCase:
    """`image` should become `expected`, both [H,W,3]. `mask` [H,W] is the object's opacity."""

    task: str
    image: Tensor
    expected: Tensor
    mask: Tensor

    def find_effects(self) -> Tensor:
        """Return the pixels [H,W] outside the object that the edit should change visibly."""
        return ((self.expected - self.image).abs().amax(2) > _MIN_EFFECT) & (self.mask == 0)


def composite_vase(floor: Tensor, task: str, seed: int, has_reflection: bool = False, height: int = 500) -> StitchCase:
    """Stand a striped vase, `height` pixels tall, on `floor` [H,W,3], with a long shadow that softens with distance."""
    rng = random.Random(seed)
    foot_y = max(min(round(floor.shape[0] * 0.72), floor.shape[0] - height), round(1.2 * height))
    foot_x = round(floor.shape[1] * rng.uniform(0.4, 0.6))
    box = Box(foot_y - 2 * height, foot_x - 2 * height, foot_y + height, foot_x + 2 * height) & Box.from_image(floor)
    up, across = torch.meshgrid(
        (foot_y - torch.arange(box.top, box.bottom)) / height,
        (torch.arange(box.left, box.right) - foot_x) / height,
        indexing="ij",
    )
    phase = rng.uniform(0, 6)
    colors = torch.tensor([[rng.uniform(0.02, 0.8) for _ in range(3)] for _ in range(2)])

    def draw_silhouette(up: Tensor, across: Tensor) -> Tensor:
        radius = 0.17 + 0.06 * torch.sin(6 * up + phase)
        return (torch.minimum(radius - across.abs(), 0.5 - (up - 0.5).abs()) * height + 0.5).clamp(0, 1)

    def draw_surface(up: Tensor, across: Tensor) -> Tensor:
        stripes = (4 * torch.sin(50 * up + 6 * torch.sin(25 * across)) + 0.5).clamp(0, 1)[..., None]
        return torch.lerp(colors[0], colors[1], stripes) * (0.75 + across[..., None]).clamp(0, 1)

    angle = rng.uniform(-0.5, 0.7)
    length = rng.uniform(0.9, 1.3)
    dx = rng.choice([-1, 1]) * math.cos(angle)
    dy = math.sin(angle)
    along = (across * dx + (up - 0.08) * dy) / length
    shadow = draw_silhouette(along, 1.3 * ((up - 0.08) * dx - across * dy))
    penumbra = gaussian_blur(shadow, rng.choice(_PENUMBRA_RATIOS) * height)
    shadow = torch.lerp(gaussian_blur(shadow, 1.5), penumbra, along.clamp(0, 1))
    empty = srgb_to_linear(floor[box.slices])
    shaded = empty * (1 - shadow[..., None] * rng.uniform(0.55, 0.8) * torch.tensor(_SHADOW_TINT))
    if has_reflection:
        opacity = (draw_silhouette(-up, across) * 0.35 * (1 + up).clamp(0, 1))[..., None]
        shaded = shaded * (1 - gaussian_blur(opacity, 1.5)) + gaussian_blur(draw_surface(-up, across) * opacity, 1.5)
    mask = torch.zeros(floor.shape[:2])
    mask[box.slices] = draw_silhouette(up, across)

    def add_vase(ground: Tensor) -> Tensor:
        image = floor.clone()
        light = torch.lerp(ground, draw_surface(up, across), mask[box.slices][..., None])
        image[box.slices] = (linear_to_srgb(light).clamp(0, 1) * 255).round() / 255
        return image

    if task == "remove":
        return StitchCase(task, image=add_vase(shaded), expected=floor, mask=mask)
    return StitchCase(task, image=add_vase(empty), expected=add_vase(shaded), mask=mask)
