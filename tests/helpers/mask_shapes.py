"""Masks and textures for tests of mask handling. The frame is `HEIGHT`×`WIDTH`."""

import torch
from crimedit.imaging.filters import gaussian_blur

HEIGHT = 180
WIDTH = 240


def make_noise(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def make_texture(color, seed=0, amplitude=0.15):
    """A photo-like surface [HEIGHT,WIDTH,3] around `color`."""
    shade = gaussian_blur(make_noise(HEIGHT, WIDTH, seed=seed) - 0.5, 2) * 10 * amplitude
    grain = (make_noise(HEIGHT, WIDTH, 3, seed=seed + 1) - 0.5) * 0.03
    return (torch.tensor(color) + shade[..., None] + grain).clamp(0, 1)


def make_ellipse(center_y=90, center_x=120, radius_y=40, radius_x=30):
    rows = (torch.arange(HEIGHT)[:, None] - center_y) / radius_y
    columns = (torch.arange(WIDTH) - center_x) / radius_x
    return (rows**2 + columns**2 < 1).float()


def make_boxes(*boxes):
    """The union of boxes given as (top, left, bottom, right)."""
    mask = torch.zeros(HEIGHT, WIDTH)
    for top, left, bottom, right in boxes:
        mask[top:bottom, left:right] = 1
    return mask


def paint_object(background, mask, foreground):
    return background.lerp(foreground, mask[..., None])
