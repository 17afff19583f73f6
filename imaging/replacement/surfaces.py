"""A masked surface at a working resolution, and the drawing of a texture over it at the photo's."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..boxes import Box, Patch
from ..filters import (
    blur_weighted,
    build_pyramid,
    compute_distance,
    compute_gradient,
    dilate_square,
    gaussian_blur,
    inpaint_push_pull,
    make_identity_grid,
    resample_image,
    sample_grid,
    smoothstep,
)
from .shading import Shading, SurfaceKind, apply_shading, estimate_shading
from .silhouettes import limit_size

WORKING_SIDE = 640
_FEATHER_WIDTH = 2
_MARGIN = 8
_PIXELS_PER_STRIP = 1 << 20
_MAX_ANISOTROPY = 4
_FOLD_DEPTH = 0.075
"""A fold's displacement per unit of log gain, as a share of the surface's size."""
_FOLD_DIRECTION = (0.55, 0.85)
_MAX_FOLD_SLOPE = 0.45
"""The largest derivative of the displacement. Below 0.5, no part of a pattern can be reversed."""


@dataclass(frozen=True)
class Surface:
    """The `pixels` [H,W,3] and the `mask` [H,W] of `box` in a photo that spans `frame`."""

    box: Box
    frame: Box
    pixels: Tensor
    mask: Tensor
    kind: SurfaceKind = "fabric"

    @classmethod
    def from_image(cls, image: Tensor, mask: Tensor) -> Self:
        frame = Box.from_image(image)
        box = Box.from_mask(mask).expand_by(_MARGIN) & frame
        return cls(box, frame, pixels=image[box.slices][..., :3], mask=mask[box.slices])

    @cached_property
    def grid_mask(self) -> Tensor:
        """The mask [h,w] on the working grid, on which shading and texture coordinates are computed."""
        grid_mask = limit_size(self.mask, WORKING_SIDE)
        return grid_mask / grid_mask.max()

    @cached_property
    def shading(self) -> Shading:
        return estimate_shading(limit_size(self.pixels, WORKING_SIDE), self.grid_mask, self.kind)

    def upsample_rows(self, values: Tensor, top: int, bottom: int) -> Tensor:
        """Interpolate `values` [h,w,...] of the working grid at rows `top` to `bottom` of the box."""
        step = (values.shape[0] / self.box.height, values.shape[1] / self.box.width)
        return resample_image(values, (top * step[0], 0), step, (bottom - top, self.box.width))


@dataclass(frozen=True)
class TextureMapping:
    """A `texture` [th,tw,3], and the (x, y) [h,w,2] in its pixels that each cell of a surface's working grid shows.

    A texture with a fourth channel is premultiplied, and is printed on the old surface without its old print.
    On a surface that `is_flat`, shading is a shadow or a highlight and no fold, so it must not bend the texture.
    """

    texture: Tensor
    coordinates: Tensor
    is_tiled: bool = False
    is_flat: bool = False


def bend_with_folds(coordinates: Tensor, surface: Surface) -> Tensor:
    """Displace `coordinates` [h,w,2] by the relief that the shading implies: a darker point lies deeper in a fold."""
    if min(coordinates.shape[:2]) < 3:
        return coordinates
    size = float(surface.grid_mask.sum().sqrt())
    log_gain = surface.shading.log_gain
    relief = gaussian_blur(log_gain, max(0.009 * size, 1)) - gaussian_blur(log_gain, max(0.05 * size, 2))
    displacement = _FOLD_DEPTH * size * 0.2 * (relief / 0.2).tanh()
    for _ in range(12):
        is_steep = torch.stack(compute_gradient(displacement)).norm(dim=0) > _MAX_FOLD_SLOPE
        if not is_steep.any():
            break
        weight = (4 * gaussian_blur(is_steep.float(), 3)).clamp(max=1)
        displacement = displacement.lerp(gaussian_blur(displacement, max(0.012 * size, 2)), weight)
    slope = float(torch.stack(compute_gradient(displacement)).norm(dim=0).max())
    displacement *= min(_MAX_FOLD_SLOPE / max(slope, 1e-6), 1)
    height, width = displacement.shape
    shift = displacement[..., None] * torch.tensor(_FOLD_DIRECTION) * torch.tensor([2 / width, 2 / height])
    return sample_grid(coordinates, make_identity_grid(coordinates) + shift, padding_mode="border")


def render_texture(surface: Surface, mapping: TextureMapping, keep_shading: bool) -> Tensor:
    """Return the colors [H,W,3] of `mapping` over the surface's box, strip by strip to bound the memory."""
    major_axis, detail_level = _compute_footprints(mapping.coordinates, surface.box)
    depth = min(math.ceil(detail_level.max()), int(math.log2(min(mapping.texture.shape[:2]))))
    levels = build_pyramid(mapping.texture, depth)
    if mapping.is_tiled:
        levels = [_pad_periodically(level) for level in levels]
    maps = torch.cat([mapping.coordinates, major_axis, detail_level.clamp(max=depth)[..., None]], 2)
    texture_size = torch.tensor(mapping.texture.shape[1::-1])
    is_anisotropic = bool(major_axis.norm(dim=2).max() > 0.5)
    tap_offsets = (-0.375, -0.125, 0.125, 0.375) if is_anisotropic else (0.0,)
    color = torch.zeros(surface.box.height, surface.box.width, 3)
    blank = _remove_print(surface) if mapping.texture.shape[2] == 4 else None
    row_count = max(_PIXELS_PER_STRIP // surface.box.width, 1)
    for top in range(0, surface.box.height, row_count):
        rows = slice(top, min(top + row_count, surface.box.height))
        strip = torch.zeros(rows.stop - top, surface.box.width, mapping.texture.shape[2])
        coordinates, axis, strip_level = surface.upsample_rows(maps, top, rows.stop).split([2, 2, 1], 2)
        strip_level = strip_level.clamp(0, depth)
        for index, level in enumerate(levels):
            weight = (1 - (strip_level - index).abs()).clamp_(min=0) / len(tap_offsets)
            if not weight.any():
                continue
            for offset in tap_offsets:
                position = coordinates.add(axis, alpha=offset) / texture_size
                if mapping.is_tiled:
                    padded_size = torch.tensor(level.shape[1::-1])
                    position = (position % 1 * (padded_size - 4) + 2) / padded_size
                strip.addcmul_(sample_grid(level, 2 * position - 1, "bicubic", "border"), weight)
        strip.clamp_(0, 1)
        color[rows] = strip[..., :3] if blank is None else (strip[..., :3] / strip[..., 3:].clamp(min=1e-3)).clamp(0, 1)
        if keep_shading:
            color[rows] = apply_shading(color[rows], surface.upsample_rows(surface.shading.log_gain, top, rows.stop))
        if blank is not None:
            filled, is_plain = surface.upsample_rows(blank, top, rows.stop).clamp_(0, 1).split(3, 2)
            color[rows] = filled.lerp(surface.pixels[rows], is_plain).lerp(color[rows], strip[..., 3:])
    return color


def _remove_print(surface: Surface) -> Tensor:
    """Return the surface's colors with its print filled in, and the mask of its plain pixels, as [h,w,4]."""
    plain_mask = surface.shading.plain_mask
    source_mask = plain_mask if plain_mask.any() else surface.grid_mask
    filled = inpaint_push_pull(limit_size(surface.pixels, WORKING_SIDE), source_mask)
    return torch.cat([filled, plain_mask[..., None]], 2)


def _pad_periodically(texture: Tensor) -> Tensor:
    """Add 2 pixels of the neighboring tiles on each side of `texture` [h,w,3]."""
    rows, columns = (torch.arange(-2, length + 2) % length for length in texture.shape[:2])
    return texture[rows][:, columns]


def _compute_footprints(coordinates: Tensor, box: Box) -> tuple[Tensor, Tensor]:
    """Return, for a pixel of `box`, the line [h,w,2] in the texture to average along, and the pyramid level [h,w]."""
    if min(coordinates.shape[:2]) < 2:
        return torch.zeros_like(coordinates), torch.zeros(coordinates.shape[:2])
    along_y, along_x = torch.gradient(coordinates, spacing=box.height / len(coordinates), dim=(0, 1))
    length_y = along_y.norm(dim=2)
    length_x = along_x.norm(dim=2)
    major_length = torch.maximum(length_y, length_x).clamp(min=1e-6)
    width = torch.minimum(length_y, length_x).clamp(min=major_length / _MAX_ANISOTROPY).clamp(min=1)
    major_axis = torch.where((length_y > length_x)[..., None], along_y, along_x)
    # A level is blurred by more than its pixel size, so the next finer one is preferred.
    return major_axis * (1 - width / major_length).clamp(min=0)[..., None], (width.log2() - 0.4).clamp(min=0)


def create_surface_patch(surface: Surface, color: Tensor) -> Patch:
    """Return the patch that covers the surface with `color` [H,W,3], and leaves no fringe of its old color.

    Within `_FEATHER_WIDTH` of the mask, a pixel's coverage is its position between the local colors of the old
    surface and of the background. `color` is modified.
    """
    # A segmenter's outline is ragged where the contrast is low, and the new color would show that.
    outline = smoothstep(gaussian_blur(surface.mask, 1.5), 0.2, 0.65)
    outside_distance = compute_distance(surface.mask > 0.5)
    is_rim = (outside_distance <= _FEATHER_WIDTH) & (dilate_square(1 - surface.mask, 1) > 0)
    # A mask that is soft over a wider band was feathered on purpose.
    is_rim &= dilate_square(surface.mask, 4) + dilate_square(1 - surface.mask, 4) > 1.8
    if not is_rim.any():
        return Patch(surface.box, color, surface.mask)
    old = blur_weighted(surface.pixels, (surface.mask > 0.95).float(), 2.5)[is_rim]
    is_background = ((outside_distance > _FEATHER_WIDTH) & (surface.mask < 0.05)).float()
    background = blur_weighted(surface.pixels, is_background, 2.5)[is_rim]
    pixels = surface.pixels[is_rim]
    contrast = (old - background).square().sum(1)
    measured = (((pixels - background) * (old - background)).sum(1) / contrast.clamp(min=1e-6)).clamp(0, 1)
    confidence = smoothstep(contrast, 0.03, 0.15) * smoothstep(gaussian_blur(is_background, 2.5)[is_rim], 0.003, 0.02)
    # A masked pixel that looks like the background may be a part of the print.
    measured = measured.clamp(min=smoothstep(outline[is_rim], 0.8, 1) * surface.mask[is_rim])
    outline_weight = (1 - confidence) * outline[is_rim].clamp(min=smoothstep(surface.mask[is_rim], 0.7, 1))
    # The old pixel holds the old color in proportion to its coverage, so it is replaced outright where that is known.
    measured_weight = confidence * (4 * measured).clamp(max=1)
    alpha = surface.mask.clone()
    alpha[is_rim] = (outline_weight + measured_weight).clamp(max=1)
    background_share = measured_weight * (1 - measured) / alpha[is_rim].clamp(min=1e-6)
    color[is_rim] = color[is_rim].lerp(background, background_share[:, None])
    return Patch(surface.box, color, alpha)
