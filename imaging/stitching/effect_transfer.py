"""Extracts the shadows and reflections that a removal takes away, and applies them at the object's new position.

Under a distant light they are the correct effects, and they have the image's own shape and sharpness.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..boxes import EMPTY_PATCH, Box, Patch
from ..color import apply_log_gain, to_log
from ..filters import (
    EIGHT_CONNECTED,
    average_channels,
    gaussian_blur,
    inpaint_push_pull,
    resample_image,
    resize_bilinear,
    resize_image,
    smoothstep,
)
from .types import Crop, EditPatch

_EXTRAPOLATION_RATIO = 0.6
"""An effect that the image's edge cuts off continues for this share of its object's size."""
_MIN_COMPONENT_SHARE = 0.1
"""A component with less than this share of the largest one's mass is part of a neighbor's shadow."""
_COMPONENT_THRESHOLD = 0.04
_HOLE_CONTEXT_CELLS = 4
_MIN_SAMPLE_COUNT = 700_000
"""Effects are extracted at the lowest resolution, by an integer factor, that has this many pixels."""


@dataclass(frozen=True)
class ExtractedEffects:
    """`light` [h,w,3] is a shadow's log gain where it is negative, and a reflection's light where it is positive.

    It covers `box`, at a reduced resolution if that is large.
    """

    box: Box
    light: Tensor


def extract_effects(crop: Crop, edit: EditPatch) -> ExtractedEffects:
    """Return the effects that the removal `edit` takes away. Call this before the patch is blended into the image."""
    box = edit.patch.box
    if box.is_empty:
        return ExtractedEffects(box, edit.patch.color)
    step = max(math.isqrt(box.height * box.width // _MIN_SAMPLE_COUNT), 1)
    shape = math.ceil(box.height / step), math.ceil(box.width / step)
    cell_size = crop.window.side / crop.window.size / step
    hole = resize_image(edit.hole, *shape)
    before = resize_image(crop.source_image[box.slices][..., :3], *shape)
    after = before.lerp(
        resize_image(edit.patch.color[..., :3], *shape), resize_image(edit.patch.alpha, *shape)[..., None]
    )
    difference = torch.where(before < after, to_log(before) - to_log(after), before - after)
    ground_mask = (resize_image(crop.source_remove_mask[box.slices], *shape) == 0).float()
    hole_box = Box.from_mask(hole).expand_by(math.ceil(_HOLE_CONTEXT_CELLS * cell_size)) & Box.from_image(hole)
    if not hole_box.is_empty:
        slices = hole_box.slices
        difference[slices] = _continue_into_hole(difference[slices], hole[slices], ground_mask[slices], cell_size)
    light = gaussian_blur(difference, max(cell_size / 8, 0.3))
    light = _drop_small_components(light, ground_mask, cell_size)
    is_visible = smoothstep(gaussian_blur(light, cell_size).abs().amax(2, keepdim=True), 0.008, 0.025)
    return ExtractedEffects(box, light * is_visible)


def _continue_into_hole(light: Tensor, hole: Tensor, ground_mask: Tensor, cell_size: float) -> Tensor:
    """Return `light` [h,w,3] with new values in `hole` [h,w], where the removal's change is the object's own.

    The hole's margin takes the light from outside, or the contact shadow where a shadow leads up to it.
    """
    outer_light = inpaint_push_pull(light, (hole == 0).float())
    margin_light = gaussian_blur(inpaint_push_pull(light, ground_mask), max(cell_size / 6, 0.5))
    contact_mask = smoothstep(average_channels(outer_light - margin_light), 0.06, 0.2) * hole
    contact_mask *= smoothstep(average_channels(outer_light), -0.02, -0.08)
    return outer_light.lerp(margin_light.clamp(max=0), contact_mask[..., None])


def apply_effects(
    effects: ExtractedEffects,
    image: Tensor,
    old_box: Box,
    offset: tuple[float, float],
    scale: float = 1.0,
    strength: float = 1.0,
) -> Patch:
    """Return the patch that adds `effects` to `image` [H,W,C], at the new position of the object in `old_box`.

    The object is scaled by `scale` about its center, and shifted by `offset` (dy, dx).
    """
    frame = Box.from_image(image)
    extrapolation = math.ceil(_EXTRAPOLATION_RATIO * old_box.longer_side)
    origin = [center * (1 - scale) + shift for center, shift in zip(old_box.center, offset, strict=True)]
    source_edges = [
        edge + direction * extrapolation if edge == frame_edge else edge
        for edge, frame_edge, direction in zip(effects.box, frame, (-1, -1, 1, 1), strict=True)
    ]
    box = Box(*(round(origin[index % 2] + edge * scale) for index, edge in enumerate(source_edges))) & frame
    if box.is_empty or effects.box.is_empty:
        return EMPTY_PATCH
    color = image.new_empty(box.height, box.width, 3)
    alpha = image.new_empty(box.height, box.width)
    for strip in box.split_into_strips():
        start = ((strip.top - origin[0]) / scale - effects.box.top, (strip.left - origin[1]) / scale - effects.box.left)
        light = _sample_light(effects, start, 1 / scale, (strip.height, strip.width), extrapolation).mul_(strength)
        slices = strip.get_slices_in(box)
        torch.add(
            apply_log_gain(image[strip.slices][..., :3], light.clamp(max=0)), light.clamp(min=0), out=color[slices]
        )
        alpha[slices] = smoothstep(light.abs_().amax(2), 0, 0.004)
    return Patch(box, color=color.clamp_(0, 1), alpha=alpha)


def _sample_light(
    effects: ExtractedEffects, start: tuple[float, float], step: float, shape: tuple[int, int], fade_length: int
) -> Tensor:
    """Resample the light from `start` in steps of `step`, both in pixels of its box. It fades out beyond that box."""
    lengths = effects.box.height, effects.box.width
    row_ratio = effects.light.shape[0] / lengths[0]
    column_ratio = effects.light.shape[1] / lengths[1]
    origin = start[0] * row_ratio, start[1] * column_ratio
    light = resample_image(effects.light, origin, step=(step * row_ratio, step * column_ratio), shape=shape)
    fades = []
    for first, count, length in zip(start, shape, lengths, strict=True):
        position = first + (torch.arange(count, device=light.device) + 0.5) * step
        fades.append(smoothstep(torch.maximum(-position, position - length), fade_length, 0))
    return light.mul_(torch.outer(*fades)[..., None])


def _drop_small_components(light: Tensor, ground_mask: Tensor, cell_size: float) -> Tensor:
    """Return `light` [h,w,3] without its small separate components on `ground_mask` [h,w]."""
    shape = [max(round(length / cell_size), 1) for length in ground_mask.shape]
    magnitude = resize_image(light.abs().amax(2) * ground_mask, *shape).cpu().numpy()
    labels, count = ndimage.label(magnitude > _COMPONENT_THRESHOLD, EIGHT_CONNECTED)
    if count < 2:
        return light
    masses = np.bincount(labels.ravel(), (magnitude * (labels > 0)).ravel())
    nearest = ndimage.distance_transform_edt(labels == 0, return_distances=False, return_indices=True)
    is_kept = torch.from_numpy((masses > _MIN_COMPONENT_SHARE * masses.max())[labels[tuple(nearest)]]).to(light)
    return light * resize_bilinear(gaussian_blur(is_kept, 1), *ground_mask.shape)[..., None]
