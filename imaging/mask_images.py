"""Reads the mask from an image that holds one: gray levels, colored strokes, a cut-out, or a mask editor's file."""

import math

import torch
from torch import Tensor

from .masks import MASK_NOISE
from .object_masks import is_mask_inverted

_MAX_SAMPLES = 50_000
_COLOR_LEVELS = 16
_PALETTE_SIZE = 8
_MATCH_TOLERANCE = 0.05


def extract_mask(pixels: Tensor, image: Tensor | None = None) -> Tensor:
    """The mask [H,W] in `pixels` [H,W,1 to 4], float in 0..1, with 1 on what is marked. Its levels are not normalized.

    `image` [H,W,C] is the photo that the mask belongs to. It identifies a mask editor's copy of that photo.
    """
    has_alpha = pixels.shape[2] in (2, 4)
    color = pixels[..., :-1] if has_alpha else pixels
    if has_alpha and pixels[..., -1].min() < 1 - MASK_NOISE:
        return _extract_from_alpha(color, pixels[..., -1], image)
    if _is_photograph(_sample_pixels(color)):
        if has_alpha:
            return torch.zeros(pixels.shape[:2])  # a mask editor's file with nothing painted
        raise ValueError("it is a photograph and not a mask. Give the photo first and then its mask, white on black.")
    if color.shape[2] == 1:
        return color[..., 0]
    border_color = torch.cat([color[0], color[-1], color[:, 0], color[:, -1]]).median(0).values
    if color.amax(2).min() > 0.25 and (color.amax(2) - color.amin(2)).max() > 0.25:
        return (color - border_color).abs_().amax(2)  # colored strokes on white, or a color map
    return color.amax(2)


def _extract_from_alpha(color: Tensor, alpha: Tensor, image: Tensor | None) -> Tensor:
    if alpha.min() == alpha.max():
        return color.amax(2) * alpha
    is_opaque = _sample_pixels(alpha) > (alpha.min() + alpha.max()) / 2
    opaque_colors = _sample_pixels(color)[is_opaque]
    if not len(opaque_colors):
        return alpha.clone()
    shade = opaque_colors.amax(1)
    is_white = shade > 0.9
    is_black = shade < 0.1
    # Strokes may have any color. Only black together with white says that black means "not marked".
    if is_white.any() and is_black.any() and (is_white | is_black).float().mean() > 0.9 and _is_gray(opaque_colors):
        return color.amax(2) * alpha

    if image is not None and image.shape[:2] == alpha.shape:
        photo_colors = _sample_pixels(image)[is_opaque][:, :3]
        photo_colors = photo_colors if photo_colors.is_floating_point() else photo_colors / 255
        shows_photo = bool((opaque_colors - photo_colors).abs().mean() < _MATCH_TOLERANCE)
    else:
        shows_photo = bool(opaque_colors.std(0, correction=0).max() > MASK_NOISE / 2)
    transparency = 1 - alpha
    if shows_photo:
        # The photo with the object erased, as mask editors save it, or with all but the object erased.
        return alpha.clone() if is_mask_inverted(transparency) else transparency
    return transparency if alpha.min() > MASK_NOISE or is_mask_inverted(alpha) else alpha.clone()


def _sample_pixels(values: Tensor) -> Tensor:
    """A regular subset [N,...] of `values` [H,W,...]."""
    stride = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _MAX_SAMPLES))
    return values[::stride, ::stride].flatten(0, 1)


def _is_gray(colors: Tensor) -> bool:
    return bool(((colors.amax(1) - colors.amin(1)) < MASK_NOISE / 2).float().mean() > 0.98)


def _is_photograph(colors: Tensor) -> bool:
    """Whether `colors` [N,C] are too varied for a mask, even a noisy, feathered or multi-label one."""
    codes = (colors.clamp(0, 1) * (_COLOR_LEVELS - 1)).round().long() @ _COLOR_LEVELS ** torch.arange(colors.shape[1])
    if _is_gray(colors):
        shade = colors.amax(1)
        is_extreme = (shade < 0.2) | (shade > 0.9)
        return bool(is_extreme.float().mean() < 0.4 and (codes.bincount() > len(codes) / 100).sum() > 3)
    is_black = colors.amax(1) < 0.15
    palette_share = codes.bincount(minlength=_PALETTE_SIZE).topk(_PALETTE_SIZE).values.sum() / len(codes)
    dominant_share = codes.bincount().max() / len(codes)
    return bool(is_black.float().mean() < 0.5 and (palette_share < 0.9 or dominant_share < 0.5))
