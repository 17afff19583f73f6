"""Places a rigid object where a masked one stands, with one scale for both axes and no reflection."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..boxes import Box, Patch, copy_to_box
from ..color import apply_log_gain, to_log
from ..cutouts import Cutout
from ..filters import (
    blur_weighted,
    compute_distance,
    compute_gradient,
    gaussian_blur,
    inpaint_push_pull,
    make_identity_grid,
    sample_grid,
    smoothstep,
)
from ..placement import Placement, transform_cutout
from .references import extend_colors
from .silhouettes import extract_silhouette, get_solid_box

_FILL_MARGIN = 1
_CONTACT_REACH = 0.12
_SAMPLE_STRIDE = 3
_MAX_GROWTH = 1.3
"""How much taller or wider than the old object the new one may be, to have the same area."""
_SAME_OUTLINE_IOU = 0.86
_ROTATIONS = (0, -3, 3, -6, 6, -10, 10, -15, 15, -20, 20)
_ROTATION_COST = 0.002
"""The IoU that a rotation must gain per degree. An upright object stays upright unless the old one clearly leans."""
_OVERFLOW_COST = 0.6
"""The cost of covering background, relative to that of uncovering the old object's area, which must be inpainted."""


class ObjectFit(NamedTuple):
    """The placed object. If it `has_same_outline` as the old one, the old shadows and reflections are also its own."""

    patch: Patch
    has_same_outline: bool


def fit_object(mask: Tensor, cutout: Cutout, frame: Box) -> ObjectFit:
    """Stand `cutout` on the foot of the object in `mask` [H,W], at a similar size. The patch is clipped to `frame`."""
    old_box = get_solid_box(mask)
    new_box = get_solid_box(cutout.alpha)
    old = torch.from_numpy(extract_silhouette(mask))
    new = torch.from_numpy(extract_silhouette(cutout.alpha))
    old_area = float(old.float().mean()) * old_box.height * old_box.width
    new_area = float(new.float().mean()) * new_box.height * new_box.width
    max_scale = _MAX_GROWTH * old_box.longer_side / new_box.longer_side
    base_scale = min(math.sqrt(old_area / new_area), max_scale)
    old_points = _sample_points(old, old_box) + torch.tensor(old_box.center[::-1])
    new_points = _sample_points(new, new_box)
    is_solid = cutout.alpha[new_box.slices] > cutout.alpha.max() / 2
    columns = is_solid.any(0).nonzero()[:, 0]
    lowest_rows = new_box.height - is_solid.flip(0).byte().argmax(0)[columns]
    underside = torch.stack([columns + 0.5 - new_box.width / 2, lowest_rows - new_box.height / 2], 1)
    half_size = torch.tensor([new_box.width, new_box.height]) / 2

    candidates = []
    shifts = torch.linspace(-0.08, 0.08, 17) * old_box.width
    for rotation, growth in itertools.product(_ROTATIONS, (1, 1.03, 1.06, 1.1)):
        scale = base_scale * growth
        cos, sin = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
        matrix = scale * torch.tensor([[cos, sin], [-sin, cos]])
        center_x = old_points[:, 0].mean() - (new_points @ matrix)[:, 0].mean() + shifts
        center_y = old_box.bottom - float((underside @ matrix)[:, 1].max())
        centers = torch.stack([center_x, torch.full_like(center_x, center_y)], 1)
        grid = (old_points - centers[:, None]) @ matrix.inverse() / half_size
        coverages = sample_grid(new.float()[..., None], grid)[..., 0].mean(1)
        index = int((coverages - 0.02 * shifts.abs() / old_box.width).argmax())
        coverage = float(coverages[index])
        overflow = max(new_area * scale**2 / old_area - coverage, 0)
        iou = coverage / (1 + overflow)
        if rotation and iou < _SAME_OUTLINE_IOU:
            continue
        score = coverage - _OVERFLOW_COST * overflow - _ROTATION_COST * abs(rotation)
        x, y = (centers[index] - torch.tensor(new_box.center[::-1])).tolist()
        candidates.append((score, iou, Placement(x, y, scale=scale, rotation=rotation)))
    _, iou, placement = max(candidates, key=lambda candidate: candidate[0])
    color, alpha = _clean_rim(cutout)
    patch = transform_cutout(color, alpha, placement, frame, pivot=new_box.center)
    return ObjectFit(patch, has_same_outline=iou >= _SAME_OUTLINE_IOU)


def find_fill_box(mask: Tensor, new_object: Patch) -> Box:
    """Return the area that `fill_behind_object` changes."""
    old_box = Box.from_mask(mask)
    return (old_box | new_object.box).expand_by(math.ceil(_get_contact_reach(old_box))) & Box.from_image(mask)


def fill_behind_object(image: Tensor, background: Tensor, mask: Tensor, new_object: Patch) -> Patch:
    """Return the patch that takes the object `mask` [H,W] out of `image` [H,W,C], but leaves its effects.

    `background` [h,w,3] has neither, and covers `find_fill_box`. The contact shadow moves from the old outline to that
    of `new_object`.
    """
    old_box = Box.from_mask(mask)
    box = find_fill_box(mask, new_object)
    pixels = image[box.slices][..., :3]
    is_old = mask[box.slices] > 0.1
    old_distance = compute_distance(is_old)
    is_outside = (old_distance > _FILL_MARGIN).float()
    sigma = max(old_box.longer_side / 300, 1.2)
    log_gain = to_log(blur_weighted(pixels, is_outside, sigma))
    log_gain -= to_log(blur_weighted(background, is_outside, sigma))
    log_gain = inpaint_push_pull(log_gain.clamp_(max=0), is_outside)
    hole = smoothstep(old_distance, _FILL_MARGIN + 2, 1)
    change = torch.zeros_like(hole)
    if min(is_old.shape) >= 2:
        is_new = copy_to_box(new_object.alpha, new_object.box, box) > 0.5
        change = _move_contact_shadow(log_gain, is_old, old_distance, is_new, _get_contact_reach(old_box))
    color = pixels.new_empty(pixels.shape)
    for strip in Box.from_image(pixels).split_into_strips():
        rows = strip.slices
        filled = pixels[rows].lerp(apply_log_gain(background[rows], log_gain[rows]), hole[rows][..., None])
        color[rows] = apply_log_gain(filled, change[rows][..., None]).clamp_(0, 1)
    return Patch(box, color, alpha=torch.maximum(hole, smoothstep(change, -0.004, -0.02)))


def _get_contact_reach(old_box: Box) -> float:
    return max(_CONTACT_REACH * old_box.longer_side, 2 * _FILL_MARGIN)


def _move_contact_shadow(
    log_gain: Tensor, is_old: Tensor, old_distance: Tensor, is_new: Tensor, reach: float
) -> Tensor:
    """Return the darkening [h,w] that gives each pixel the `log_gain` [h,w,3] of its distance from the outline.

    That distance is to `is_new` [h,w], whereas `log_gain` surrounds `is_old` [h,w].
    """
    new_distance = compute_distance(is_new)
    signed_distance = gaussian_blur(old_distance - compute_distance(~is_old), reach / 6)
    grid = torch.stack(compute_gradient(signed_distance, dim=(1, 0)), 2)
    grid *= ((new_distance - old_distance).clamp_(-reach, 0) * smoothstep(new_distance, reach, reach / 4))[..., None]
    grid.mul_(2 / torch.tensor(is_old.shape[::-1])).add_(make_identity_grid(is_old))
    return sample_grid(log_gain, grid, padding_mode="border").sub_(log_gain).clamp_(max=0).mean(2)


def _sample_points(silhouette: Tensor, box: Box) -> Tensor:
    """Return points [N,2] spread over `silhouette`, which spans `box`, in pixels from the box's center."""
    cells = silhouette[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE].nonzero() * _SAMPLE_STRIDE
    cells = cells if len(cells) else silhouette.nonzero()
    return (((cells + 0.5) / torch.tensor(silhouette.shape) - 0.5) * torch.tensor([box.height, box.width])).flip(1)


def _clean_rim(cutout: Cutout) -> tuple[Tensor, Tensor]:
    """Return the color and alpha of `cutout` without the trace of its background that a mask leaves at the outline."""
    alpha = torch.minimum(cutout.alpha, gaussian_blur(cutout.alpha, 0.7))
    is_near_background = gaussian_blur((cutout.alpha == 0).float(), 1.2) > 0.02
    return torch.where(is_near_background[..., None], extend_colors(cutout.color, cutout.alpha), cutout.color), alpha
