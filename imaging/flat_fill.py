"""Fills masked areas that lie on a plain surface, such as text on a sign or in a speech bubble, without a model."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .boxes import Box, Patch
from .plain_surfaces import fill_plain_surface

FLAT_TOLERANCE = 3.5 / 255
MIN_FLAT_SHARE = 0.995
MAX_SHADOW_SHARE = 0.02
"""Smooth shading over more than this share of a component's area may be its shadow, which only a model removes."""
_HARD_EDGE_STEP = 0.25
_FRINGE_WIDTH = 1
_RING_WIDTH = 4
_MAX_COMPONENTS = 2000


def split_flat_mask(image: Tensor, mask: Tensor) -> tuple[Tensor, list[Patch]]:
    """Returns `mask` [H,W] without its components on a plain surface, and the patches that fill those in `image`."""
    bounds = Box.from_mask(mask)
    if bounds.is_empty:
        return mask, []
    labels, component_count = ndimage.label(mask[bounds.slices].numpy() > 0, np.ones((3, 3)))
    patches: dict[int, Patch] = {}
    compact_patches: dict[int, Patch] = {}
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels, min(component_count, _MAX_COMPONENTS)), 1):
        box = Box(rows.start, columns.start, rows.stop, columns.stop).shift_by(bounds.top, bounds.left)
        is_component = labels[rows, columns] == label
        if (patch := _fill_flat_color(image, mask, box, is_component)) is not None:
            patches[label] = patch
        elif (fill := fill_plain_surface(image, mask, box, is_component)) is not None:
            (patches if fill.is_lettering else compact_patches)[label] = fill.patch
    if not patches:
        return mask, []
    # A compact mark is an object, which may have a detached shadow, unless it is punctuation among larger letters.
    letter_area = np.median([float(patch.alpha.sum()) for patch in patches.values()])
    patches |= {label: patch for label, patch in compact_patches.items() if patch.alpha.sum() <= letter_area}
    remaining_mask = mask.clone()
    remaining_mask[bounds.slices][torch.from_numpy(np.isin(labels, list(patches)))] = 0
    return remaining_mask, list(patches.values())


def _fill_flat_color(image: Tensor, mask: Tensor, component_box: Box, is_component: np.ndarray) -> Patch | None:
    """The patch for one component of `mask` that lies on exactly one color and has no shadow. None for any other."""
    if not _may_be_flat(image, mask, component_box, is_component[0]):
        return None
    frame = Box.from_image(mask)
    box = component_box.expand_by(_RING_WIDTH) & frame
    is_masked = np.zeros((box.height, box.width), dtype=bool)
    is_masked[component_box.get_slices_in(box)] = is_component
    is_hole = ndimage.maximum_filter(is_masked, 2 * _FRINGE_WIDTH + 1)
    is_ring = ndimage.maximum_filter(is_masked, 2 * _RING_WIDTH + 1) & ~_dilate_fringe(mask[box.slices])
    color = _find_flat_color(image[box.slices][torch.from_numpy(is_ring)])
    if color is None:
        return None
    context = component_box.expand_by(component_box.longer_side) & frame
    if _count_shaded_pixels(image[context.slices], mask[context.slices], color) > MAX_SHADOW_SHARE * is_hole.sum():
        return None
    is_different = (image[box.slices] != color).any(2) & torch.from_numpy(is_hole)
    return Patch(box, color.expand(box.height, box.width, -1), (is_different | torch.from_numpy(is_masked)).float())


def _may_be_flat(image: Tensor, mask: Tensor, box: Box, is_in_top_row: np.ndarray) -> bool:
    """A quick test of a few pixels above a component, which rejects almost every object in a photograph."""
    row = box.top - _RING_WIDTH
    if row < 0:
        return True
    column = box.left + int(is_in_top_row.argmax())
    sample = Box(row, column - _RING_WIDTH, row + 2, column + _RING_WIDTH + 1) & Box.from_image(mask)
    return bool(mask[sample.slices].any()) or _find_flat_color(image[sample.slices].flatten(0, 1)) is not None


def _dilate_fringe(mask: Tensor) -> np.ndarray:
    return ndimage.maximum_filter(mask.numpy() > 0, 2 * _FRINGE_WIDTH + 1)


def _find_flat_color(colors: Tensor) -> Tensor | None:
    """The color [C] that nearly all of `colors` [N,C] have, if there is one."""
    if not len(colors):
        return None
    median = colors.median(0).values
    deviation = (colors - median).abs().amax(1)
    # A grainy surface stays within the tolerance too, but a flat fill would show on it.
    is_flat = (deviation <= FLAT_TOLERANCE).float().mean() >= MIN_FLAT_SHARE and deviation.median() < 0.5 / 255
    return median if is_flat else None


def _count_shaded_pixels(pixels: Tensor, mask: Tensor, color: Tensor) -> int:
    """Count the unmasked pixels that darken away from `color`, and are not separated from it by a hard edge."""
    difference = (pixels - color).abs().amax(2).numpy()
    is_known = ~_dilate_fringe(mask)
    is_near_hard_edge = ndimage.maximum_filter((difference > _HARD_EDGE_STEP) & is_known, 5)
    is_darker = (pixels[..., :3].mean(2) < color[:3].mean() - FLAT_TOLERANCE).numpy()
    return int((is_darker & is_known & ~is_near_hard_edge).sum())
