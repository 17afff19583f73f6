"""Adds or removes the dark line under an object's foot, which is finer than a cell."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...boxes import Box
from ...color import to_log
from ...filters import (
    blur_along_edges,
    compute_distance,
    compute_gradient,
    gaussian_blur,
    make_identity_grid,
    resize_bilinear,
    resize_image,
    sample_grid,
    smoothstep,
)

CONTACT_MARGIN = 3
"""The number of cells around a hole that `estimate_contact_correction` reads."""
_VALLEY_HALF_WIDTH = 1.7  # in cells
_MAX_VALLEY_DISTANCE = 1.5  # in cells, from the hole's boundary
_SAMPLES_PER_CELL = 3
_CONTACT_LOG_GAIN = -0.45


def compute_contact_shadow(alpha: Tensor, log_gain: Tensor, cell_size: float) -> Tensor:
    """Return the log gain [h,w] of a line under the foot of `alpha` [h,w], where `log_gain` [h,w] already darkens."""
    offset = max(round(0.4 * cell_size), 1)
    blurred = F.pad(gaussian_blur(alpha, 0.45 * cell_size)[None], (0, 0, offset, offset), "replicate")[0]
    lower_edge = (blurred[: -2 * offset] - blurred[2 * offset :]).clamp(min=0)
    box = Box.from_mask(alpha)
    height_above_foot = box.bottom - torch.arange(len(alpha), device=alpha.device)[:, None]
    is_foot = smoothstep(height_above_foot, 0.3 * box.width, 0.1 * box.width)
    return _CONTACT_LOG_GAIN * lower_edge * is_foot * smoothstep(log_gain, -0.01, -0.08)


def estimate_contact_correction(image: Tensor, hole: Tensor, log_gain: Tensor, cell_size: float) -> Tensor:
    """Return the log gain [h,w,3] that fills the valley which a removed contact shadow leaves along `hole` [h,w].

    `image` [h,w,3] is already filled, and relit by `log_gain` [h,w]. The correction stays below that gain, so a groove
    beside an object's lit side is kept.
    """
    step = max(cell_size / _SAMPLES_PER_CELL, 1)
    cell_size /= step
    height = max(round(hole.shape[0] / step), 2)
    width = max(round(hole.shape[1] / step), 2)
    is_hole = resize_image(hole, height, width) > 0.5
    distance = gaussian_blur(compute_distance(is_hole) - compute_distance(~is_hole), 0.6 * cell_size) / cell_size
    channels = gaussian_blur(to_log(resize_image(image, height, width)), 0.25 * cell_size).unbind(2)
    smoothed = torch.stack(
        [blur_along_edges(plane, distance, 1.2 * cell_size, 0.5 * cell_size) for plane in channels], 2
    )

    normal = F.normalize(torch.stack(compute_gradient(distance)[::-1], 2), dim=2)
    normal = normal * 2 * cell_size / normal.new_tensor([width, height])
    centers = make_identity_grid(distance)
    inner_step = sample_grid(smoothed, centers - _VALLEY_HALF_WIDTH * normal, padding_mode="border") - smoothed
    outer_step = sample_grid(smoothed, centers + _VALLEY_HALF_WIDTH * normal, padding_mode="border") - smoothed
    valley = torch.where((inner_step - outer_step).sum(2, keepdim=True) < 0, inner_step, outer_step)
    depth = valley.mean(2)
    share = (0.8 * resize_image(log_gain, height, width) / depth.clamp(min=1e-3)).clamp(0, 1)
    share = (
        share * smoothstep(depth, 0, 0.03) * smoothstep(distance.abs(), _MAX_VALLEY_DISTANCE, _MAX_VALLEY_DISTANCE / 2)
    )
    return resize_bilinear(gaussian_blur(valley * share[..., None], 0.15 * cell_size), *hole.shape)
