"""Decides what a reference shows: an object, a garment, a label or a material."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..cutouts import Cutout
from ..edge_refinement import refine_mask_edges
from ..filters import dilate_square, gaussian_blur, inpaint_push_pull
from .garment_shapes import should_drape
from .materials import is_stationary
from .silhouettes import extract_silhouette, fit_ellipse, get_solid_box, limit_size, select_largest_component
from .surfaces import Surface

type ReferenceKind = Literal["object", "garment", "label", "material"]

_SEGMENTATION_SIDE = 384
_BORDER_TOLERANCE = 0.04
_MIN_PLAIN_BORDER_SHARE = 0.85
_MIN_BACKDROP_DISTANCE = 0.014
_MAX_BACKDROP_GRADIENT = 0.1
_LOW_CONTRAST = 0.12
_MIN_RECTANGLE_SHARE = 0.975
_MIN_OVAL_IOU = 0.98
_MIN_MAIN_COMPONENT_SHARE = 0.9
_MIN_FLAT_SHARE = 0.85


def get_border_color(color: Tensor) -> Tensor | None:
    """Return the color [3] of the border of `color` [h,w,3], or None if the border is not plain."""
    border = torch.cat([color[0], color[-1], color[:, 0], color[:, -1]])
    median = border.median(0).values
    plain_share = ((border - median).abs().amax(1) < _BORDER_TOLERANCE).float().mean()
    return median if plain_share > _MIN_PLAIN_BORDER_SHARE else None


def is_full_shape(alpha: Tensor) -> bool:
    """Whether `alpha` [h,w] is a rectangle or an exact ellipse: a picture's frame, and no object's outline."""
    silhouette = extract_silhouette(alpha)
    return bool(silhouette.mean() > _MIN_RECTANGLE_SHARE) or fit_ellipse(silhouette)[2] > _MIN_OVAL_IOU


def extend_colors(color: Tensor, alpha: Tensor) -> Tensor:
    """Continue `color` [h,w,3] beyond `alpha` [h,w], and over its rim, which is mixed with the old background."""
    is_outside = alpha < 0.9 * alpha.max()
    if not is_outside.any():
        return color
    is_interior = ~dilate_square(is_outside, max(round(max(alpha.shape) / 400), 1))
    return inpaint_push_pull(color, (is_interior if is_interior.any() else ~is_outside).float())


def cut_from_backdrop(reference: Cutout) -> Cutout:
    """Mask the one solid object of an opaque `reference` on a plain backdrop. Any other is returned as it is."""
    if reference.alpha.min() < 1 or min(reference.alpha.shape) < 16:
        return reference
    preview = limit_size(reference.color, _SEGMENTATION_SIDE)
    border = torch.ones(preview.shape[:2])
    border[2:-2, 2:-2] = 0
    # A studio backdrop may have a gradient, so it is interpolated from the border, where that is not the object.
    border *= (preview - preview[border > 0].median(0).values).abs().amax(2) < _MAX_BACKDROP_GRADIENT
    distance = (preview - inpaint_push_pull(preview, border, smoothing=8)).abs().amax(2).numpy()
    border_distances = np.concatenate([distance[0], distance[-1], distance[:, 0], distance[:, -1]])
    noise = np.quantile(border_distances, _MIN_PLAIN_BORDER_SHARE)
    is_foreground = distance > max(_MIN_BACKDROP_DISTANCE, 2 * noise)
    if noise > _BORDER_TOLERANCE / 2 or not is_foreground.any():
        return reference
    contrast = float(np.median(distance[ndimage.binary_fill_holes(is_foreground)]))
    # Parts of a white object have the backdrop's color, so wide gaps in it are closed.
    attempts = [(is_foreground, max(preview.shape) // 30)]
    if contrast > _LOW_CONTRAST:
        # Drop shadows and JPEG ringing are faint beside the object.
        attempts.insert(0, (is_foreground & (distance > min(contrast / 3, 2 * _LOW_CONTRAST)), 1))
    for region, radius in attempts:
        is_grown = ndimage.binary_fill_holes(dilate_square(torch.from_numpy(region), radius).numpy())
        is_filled = ndimage.minimum_filter(is_grown, 2 * radius + 1)
        is_object = select_largest_component(ndimage.binary_opening(is_filled))
        if is_object.sum() > max(_MIN_MAIN_COMPONENT_SHARE * is_filled.sum(), 0.05 * is_object.size):
            logits = gaussian_blur(torch.from_numpy(is_object).float(), 0.8) * 4 - 2.4
            alpha = refine_mask_edges(logits, reference.color)
            return replace(reference, alpha=alpha) if alpha.any() else reference
    return reference


def classify_reference(reference: Cutout, cutout: Cutout, surface: Surface) -> ReferenceKind:
    """Classify `reference`, whose `cutout` is from `cut_from_backdrop`, for the masked `surface`."""
    if is_full_shape(cutout.alpha):
        box = get_solid_box(reference.alpha)
        is_rectangle = reference.alpha[box.slices].mean() > _MIN_RECTANGLE_SHARE
        color = reference.color[box.slices]
        return "material" if is_rectangle and is_stationary(color) and not _has_margin(color) else "label"
    silhouette = extract_silhouette(cutout.alpha)
    if should_drape(silhouette, surface):
        return "garment"
    is_one_piece = select_largest_component(silhouette).sum() > _MIN_MAIN_COMPONENT_SHARE * silhouette.sum()
    return "object" if is_one_piece and not _is_flat_artwork(cutout) else "label"


def _has_margin(color: Tensor) -> bool:
    """Whether `color` [h,w,3] has marks on a plain ground, none of which run off its edge as a pattern's would."""
    ground = get_border_color(color)
    if ground is None:
        return False
    return bool((limit_size(color, _SEGMENTATION_SIDE) - ground).abs().amax() > 5 * _BORDER_TOLERANCE)


def _is_flat_artwork(cutout: Cutout) -> bool:
    """Whether a few exact colors make up the `cutout`. A photographed object is shaded."""
    stride = max(get_solid_box(cutout.alpha).longer_side // 128, 1)
    colors = cutout.color[::stride, ::stride][cutout.alpha[::stride, ::stride] > 0.9 * cutout.alpha.max()]
    if not len(colors):
        return True
    remaining = colors
    for _ in range(6):
        codes = (remaining * 63).round() @ torch.tensor([4096.0, 64, 1])
        most_common = remaining[codes == codes.mode().values].median(0).values
        remaining = remaining[(remaining - most_common).abs().amax(1) > 2.5 / 255]
        if len(remaining) <= (1 - _MIN_FLAT_SHARE) * len(colors):
            return True
    return False
