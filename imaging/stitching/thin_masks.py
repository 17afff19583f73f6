"""Separates wires, text and dust, which a model at its own resolution cannot see, from the objects in a mask."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..boxes import Box, allocate_zeros
from ..filters import dilate_square, label_components

_MIN_SPECK_RADIUS = 2
_SPECK_RADIUS_RATIO = 0.002
"""The largest half thickness of a speck, as a share of the image's longer side."""
_STROKE_RADIUS_FACTOR = 1.6
"""A stroke may be this much thicker than a speck."""
_MIN_STROKE_ELONGATION = 5
"""The smallest ratio of a stroke's length to its mean thickness."""
_MIN_WIRE_ELONGATION = 25
"""A stroke this elongated is a wire even if it was painted with a wide brush, crosses others or touches an object."""
_MIN_WIRE_RADIUS = 8
_WIRE_RADIUS_RATIO = 0.015
_MAX_WIRE_RADIUS = 40
_MIN_LETTERING_ELONGATION = 15
_MIN_WORD_ASPECT_RATIO = 3
_MIN_WORD_LETTERS = 3
_MIN_PARAGRAPH_LETTERS = 6


def split_thin_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Split a normalized `mask` [H,W] into the mask of its objects and the mask of its thin components.

    A thin component that lies next to an object, such as a fragment of a segmentation, stays with the object.
    """
    thin_mask = allocate_zeros(*mask.shape, device=mask.device)
    speck_radius = max(_MIN_SPECK_RADIUS, _SPECK_RADIUS_RATIO * max(mask.shape))
    wire_radius = min(max(_MIN_WIRE_RADIUS, _WIRE_RADIUS_RATIO * max(mask.shape)), _MAX_WIRE_RADIUS)
    box = Box.from_mask(mask).expand_by(1) & Box.from_image(mask)
    if box.is_empty:
        return mask, thin_mask
    is_thin = _find_thin_pixels(mask[box.slices] > 0, speck_radius, wire_radius)
    if not is_thin.any():
        return mask, thin_mask
    object_mask = allocate_zeros(*mask.shape, device=mask.device)
    thin_mask[box.slices][is_thin] = mask[box.slices][is_thin]
    is_object = (mask[box.slices] > 0) & ~is_thin
    object_mask[box.slices][is_object] = mask[box.slices][is_object]
    return object_mask, thin_mask


def _find_thin_pixels(region: Tensor, speck_radius: float, wire_radius: float) -> Tensor:
    """Return the pixels [h,w] of the boolean `region` [h,w] that are specks, strokes, wires or text."""
    labels, count = label_components(region)

    def count_pixels(selection: Tensor) -> Tensor:
        return torch.bincount(labels[selection], minlength=count + 1)

    def has_core(radius: float) -> Tensor:
        # The outermost pixels of a component's core are enough to identify it, and far fewer.
        core = ~dilate_square(~region, round(radius))
        return count_pixels(core & dilate_square(~core, 1)) > 0

    if region.all():
        return torch.zeros_like(region)
    is_thick = has_core(_STROKE_RADIUS_FACTOR * speck_radius)
    area = count_pixels(region)
    perimeter = count_pixels(region & dilate_square(~region, 1))
    is_stroke = perimeter**2 >= 4 * _MIN_STROKE_ELONGATION * area
    is_thin = ~is_thick & (is_stroke | ~has_core(speck_radius))
    is_thin[0] = False
    is_elongated = is_thick & (perimeter**2 >= 4 * _MIN_WIRE_ELONGATION * area)
    is_elongated[0] = False
    stroke_pixels = torch.zeros_like(region)
    for label in is_elongated.nonzero().flatten().tolist():
        is_component = labels == label
        box = Box.from_mask(is_component.float()).expand_by(1) & Box.from_image(region)
        is_wire = _find_wires(is_component[box.slices].cpu().numpy(), wire_radius)
        stroke_pixels[box.slices] |= torch.from_numpy(is_wire).to(region.device)
    is_narrow = ~has_core(wire_radius)
    is_narrow[0] = False
    if (is_narrow & ~is_thin).any():
        stroke_pixels |= _find_lettering(is_narrow[labels] & ~stroke_pixels, round(wire_radius))
    if not is_thin.any():
        return stroke_pixels
    thin_pixels = is_thin[labels]
    near_object = dilate_square(region & ~thin_pixels & ~stroke_pixels, round(2 * speck_radius))
    is_thin &= 2 * count_pixels(thin_pixels & near_object) < area
    return is_thin[labels] | stroke_pixels


def _find_wires(component: np.ndarray, max_radius: float) -> np.ndarray:
    """Return the parts of the boolean `component` [h,w] that have a wire's even thickness and outreach any object."""
    depth = ndimage.distance_transform_cdt(component)
    radius = _measure_stroke_radius(depth)
    if radius > max_radius:
        return np.zeros_like(component)
    # Wires that cross or converge are up to about three times as thick as one.
    body_radius = 3 * radius + 2
    is_body = ndimage.maximum_filter(depth > body_radius, 4 * body_radius + 1) & component
    body_labels, _ = ndimage.label(is_body, np.ones((3, 3)))
    labels, count = ndimage.label(component & ~is_body, np.ones((3, 3)))
    max_depths = np.zeros(count + 1, dtype=depth.dtype)
    np.maximum.at(max_depths, labels[component], depth[component])
    extents = np.array([0, *_measure_extents(labels)])
    is_wire = (extents > _MIN_WIRE_ELONGATION * max_depths) & (extents > max(_measure_extents(body_labels), default=0))
    return is_wire[labels]


def _find_lettering(region: Tensor, spacing: int) -> Tensor:
    """Return the groups in the boolean `region` [h,w] that are words: long rows of evenly thick strokes.

    Components belong to one group if they are within twice `spacing` of each other.
    """
    labels = (label_components(dilate_square(region, spacing))[0] * region).cpu().numpy()
    is_lettering = np.zeros(labels.max() + 1, dtype=bool)
    for label, slices in enumerate(ndimage.find_objects(labels), start=1):
        group = np.pad(labels[slices] == label, 1)
        depth = ndimage.distance_transform_cdt(group)
        if np.count_nonzero(depth == 1) ** 2 < 4 * _MIN_LETTERING_ELONGATION * np.count_nonzero(group):
            continue
        minor_variance, major_variance = np.linalg.eigvalsh(np.cov(np.nonzero(group)))
        _, piece_count = ndimage.label(group, np.ones((3, 3)))
        min_aspect_ratio = _MIN_WORD_ASPECT_RATIO * (1 if piece_count >= _MIN_WORD_LETTERS else 2)
        is_row = major_variance > min_aspect_ratio**2 * minor_variance
        is_paragraph = piece_count >= _MIN_PARAGRAPH_LETTERS
        # A figure's torso is more than twice as thick as its limbs.
        is_lettering[label] = (is_row or is_paragraph) and depth.max() <= 2 * _measure_stroke_radius(depth)
    return torch.from_numpy(is_lettering[labels]).to(region.device)


def _measure_stroke_radius(depth: np.ndarray) -> int:
    """Return the median of the distance transform `depth` [h,w] along its ridges."""
    return int(np.median(depth[(depth > 0) & (depth == ndimage.maximum_filter(depth, 3))]))


def _measure_extents(labels: np.ndarray) -> list[int]:
    """Return the longer side of each label's bounding box."""
    return [max(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in ndimage.find_objects(labels)]
