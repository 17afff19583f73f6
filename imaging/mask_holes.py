"""Fills the outlines and holes of a mask that show the object, and keeps real gaps and the cells between wires."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial import ConvexHull, KDTree
from torch import Tensor

from .boxes import Box

MAX_PINHOLE_AREA = 9
"""A hole this small is filled without evidence."""
MAX_MESH_HOLES = 8
"""A component that is mostly holes, and has more large ones than this, is a fence or a net and not an outline."""
MIN_COLOR_DISTANCE = 0.06
MIN_OBJECT_SHARE = 0.35
"""A hole is filled if this share of its pixels looks like the object, or unlike the surroundings."""
MAX_SOLID_HOLLOWNESS = 4
"""A visible shape whose holes have over this many times its own area is a hoop or wires, and stays hollow."""
MIN_GAP_STEP_RATIO = 0.5
MIN_OUTLINE_HOLLOWNESS = 0.3
"""A shape whose holes have under this share of its own area is a painted object, and each hole is judged alone."""
MAX_TAIL_SHARE = 0.25
"""At most this share of an outline lies far from what it encloses."""
MAX_OUTLINE_GAP = 0.15
"""An outline counts as closed if its ends are within this share of its size."""
_MIN_STROKE_CONTRAST = 0.04
_MIN_VISIBLE_SHARE = 0.3
_SECTION_COUNT = 400
_SECTION_SAMPLE_COUNT = 24
_EDGE_OFFSET = 3
_OUTLINE_CONTEXT = 16
_OUTLINE_GRID_SIZE = 256
_MIN_ENCLOSED_SHARE = 0.45  # of an open outline's convex hull
_MIN_OUTLINED_SHARE = 0.08
_LUMINANCE_WEIGHT = 0.25  # low, so that ground in the object's shadow still matches lit ground
_MAX_SAMPLES = 2000


def compute_solidity(region: np.ndarray) -> float:
    """The area of `region` over that of its convex hull."""
    return int(region.sum()) / max(compute_hull_area(region), 1)


def compute_hull_area(region: np.ndarray) -> float:
    """The area of the convex hull of the boolean `region` [h,w], from the first and last pixel of each row."""
    rows = np.flatnonzero(region.any(1))
    if not len(rows):
        return 0.0
    columns = np.concatenate([region.argmax(1)[rows], region.shape[1] - 1 - region[:, ::-1].argmax(1)[rows]])
    points = np.stack([np.tile(rows, 2), columns], 1)
    corners = (points[:, None] + [(0, 0), (0, 1), (1, 0), (1, 1)]).reshape(-1, 2)
    return ConvexHull(corners).volume


def fill_object_holes(mask: Tensor, image: Tensor) -> None:
    """Fill, in place, the enclosed parts of `mask` [H,W] that show the object. A real gap keeps its zeros."""
    bounds = Box.from_mask(mask)
    if bounds.is_empty:
        return
    if bounds.expand_by(1) & Box.from_image(mask) != bounds.expand_by(1):
        _fill_outlines_at_border(mask, image, bounds)
    _fill_open_outlines(mask, image, bounds)
    is_marked = mask[bounds.slices].numpy() > 0
    unmarked_labels, unmarked_count = ndimage.label(np.pad(~is_marked, 1, constant_values=True))
    if unmarked_count == 1:
        return
    # Label 1 is the padding, and so everything outside the objects.
    shape_labels, _ = ndimage.label(unmarked_labels[1:-1, 1:-1] != 1, np.ones((3, 3)))
    for label, (rows, columns) in enumerate(ndimage.find_objects(shape_labels), start=1):
        is_shape = shape_labels[rows, columns] == label
        if is_marked[rows, columns][is_shape].all():
            continue
        shape_box = Box(rows.start, columns.start, rows.stop, columns.stop).shift_by(bounds.top, bounds.left)
        box = shape_box.expand_by(max(shape_box.longer_side // 6, 8)) & Box.from_image(mask)
        is_inside = np.zeros((box.height, box.width), dtype=bool)
        is_inside[shape_box.get_slices_in(box)] = is_shape
        _fill_shape(mask[box.slices].numpy(), image[box.slices].numpy(), is_inside)


def _fill_outlines_at_border(mask: Tensor, image: Tensor, bounds: Box) -> None:
    """Fill the outlines that one side of the image closes, as around a person whom the frame cuts off."""
    frame = Box.from_image(mask)
    box = bounds.expand_by(_OUTLINE_CONTEXT) & frame
    labels, count = ndimage.label(mask[box.slices].numpy() == 0)
    sides = (labels[0], labels[:, 0], labels[-1], labels[:, -1])  # in the order of a Box's fields
    side_counts = np.bincount(np.concatenate([np.unique(side) for side in sides]), minlength=count + 1)
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
        pocket = Box(rows.start, columns.start, rows.stop, columns.stop).shift_by(box.top, box.left)
        closed_sides = [index for index in range(4) if pocket[index] == frame[index]]
        if side_counts[label] != 1 or len(closed_sides) != 1 or min(pocket.height, pocket.width) < _OUTLINE_CONTEXT:
            continue
        depth = pocket.width if closed_sides[0] % 2 else pocket.height
        if depth < pocket.longer_side / 2:
            continue  # a sagging cable cuts off a shallow area
        _fill_if_outlined(mask[box.slices].numpy(), image[box.slices].numpy(), labels == label)


def _fill_open_outlines(mask: Tensor, image: Tensor, bounds: Box) -> None:
    """Fill the outlines whose ends do not quite meet."""
    labels, _ = ndimage.label(mask[bounds.slices].numpy() > 0, np.ones((3, 3)))
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
        shape_box = Box(rows.start, columns.start, rows.stop, columns.stop).shift_by(bounds.top, bounds.left)
        if min(shape_box.height, shape_box.width) < 2 * _OUTLINE_CONTEXT:
            continue
        is_component = labels[rows, columns] == label
        stride = math.ceil(shape_box.longer_side / _OUTLINE_GRID_SIZE)
        is_stroke = F.max_pool2d(torch.from_numpy(is_component)[None].float(), stride, ceil_mode=True)[0].numpy() > 0
        if compute_solidity(is_stroke) > 0.5:
            continue
        is_enclosed = _find_nearly_enclosed_area(is_stroke)
        if is_enclosed.sum() < _MIN_ENCLOSED_SHARE * compute_hull_area(is_stroke):
            continue
        box = shape_box.expand_by(max(shape_box.longer_side // 6, _OUTLINE_CONTEXT)) & Box.from_image(mask)
        is_hole = np.zeros((box.height, box.width), dtype=bool)
        is_enclosed = is_enclosed.repeat(stride, 0).repeat(stride, 1)[: shape_box.height, : shape_box.width]
        is_hole[shape_box.get_slices_in(box)] = ndimage.binary_fill_holes(is_enclosed | is_component) & ~is_component
        _fill_if_outlined(mask[box.slices].numpy(), image[box.slices].numpy(), is_hole)


def _find_nearly_enclosed_area(is_stroke: np.ndarray) -> np.ndarray:
    """The area that `is_stroke` [h,w] encloses only once its gaps of up to `MAX_OUTLINE_GAP` are bridged."""
    radius = MAX_OUTLINE_GAP / 2 * math.sqrt(is_stroke.size)
    padding = math.ceil(radius) + 1
    is_solid = ndimage.binary_fill_holes(np.pad(is_stroke, padding))
    is_thickened = ndimage.distance_transform_edt(~is_solid) <= radius
    is_core = ndimage.binary_fill_holes(is_thickened) & ~is_thickened
    if not is_core.any():
        return np.zeros_like(is_stroke)
    is_closed = ndimage.distance_transform_edt(is_thickened | is_core) > radius
    labels, _ = ndimage.label(is_closed & ~is_solid)
    is_enclosed = labels == np.bincount(labels[is_core]).argmax()
    return (ndimage.maximum_filter(is_enclosed, 3) & is_closed)[padding:-padding, padding:-padding]


def _fill_if_outlined(mask: np.ndarray, pixels: np.ndarray, is_hole: np.ndarray) -> None:
    """Fill `is_hole` in `mask` [h,w] if it shows an object, and the stroke around it covers nothing of its own."""
    is_marked = mask > 0
    is_outside = ~is_hole & ~is_marked
    if (
        is_hole.sum() > is_marked.sum()
        and is_outside.any()
        and not _has_long_tails(is_marked, is_hole)
        and not _is_stroke_visible(pixels, is_marked, is_hole, is_outside)
        and _measure_object_share(pixels, is_hole.astype(np.int32), is_marked, is_outside)[1] > _MIN_OUTLINED_SHARE
    ):
        mask[is_hole] = 1


def _fill_shape(mask: np.ndarray, pixels: np.ndarray, is_inside: np.ndarray) -> None:
    """Fill the holes of one component of `mask` [h,w]. `is_inside` is the component together with its holes."""
    is_marked = is_inside & (mask > 0)
    is_hole = is_inside & ~is_marked
    is_outside = ~is_inside & (mask == 0)
    hole_labels, hole_count = ndimage.label(is_hole)
    hole_areas = np.bincount(hole_labels[is_hole], minlength=hole_count + 1)
    should_fill = hole_areas <= MAX_PINHOLE_AREA
    hollowness = hole_areas.sum() / np.count_nonzero(is_marked)
    is_mesh = hollowness > 1 and np.count_nonzero(hole_areas > hole_areas.max() / 5) > MAX_MESH_HOLES
    is_mesh |= hollowness > MIN_OUTLINE_HOLLOWNESS and _has_long_tails(is_marked, is_hole)
    if is_outside.any() and not is_mesh and not should_fill.all():
        if hollowness > MIN_OUTLINE_HOLLOWNESS and not _is_stroke_visible(pixels, is_marked, is_hole, is_outside):
            should_fill[:] = True
        elif hollowness < MAX_SOLID_HOLLOWNESS:
            # A real gap has an edge in the photo, as the object's outline does. An unpainted part has a weaker one.
            outline_step = _measure_edge_steps(pixels, is_outside.astype(np.int32), is_marked)[1]
            max_step = MIN_GAP_STEP_RATIO * outline_step if math.isfinite(outline_step) else 0
            should_fill |= _measure_edge_steps(pixels, hole_labels, is_marked) < max_step
            should_fill |= _measure_object_share(pixels, hole_labels, is_marked, is_outside) > MIN_OBJECT_SHARE
    should_fill[0] = False
    is_filled = should_fill[hole_labels]
    if not is_filled.any():
        return
    # The soft inner edge of a filled hole is part of the object too, and the outer edge stays soft.
    soft_labels, _ = ndimage.label(is_inside & (mask < 1) & ~ndimage.maximum_filter(~is_filled & (mask == 0), 5))
    is_filled |= np.isin(soft_labels, soft_labels[is_filled & (soft_labels > 0)])
    mask[is_filled] = 1


def _has_long_tails(is_marked: np.ndarray, is_hole: np.ndarray) -> bool:
    """Whether the strokes around `is_hole` [h,w] run on far past it, as wires do past the cells that they cross."""
    labels, _ = ndimage.label(is_marked, np.ones((3, 3)))
    is_stroke = np.isin(labels, np.unique(labels[is_marked & ndimage.maximum_filter(is_hole, 3)]))
    if not is_stroke.any():
        return False
    hole_rim = _sample_points(is_hole & ndimage.maximum_filter(is_stroke, 3))
    distances, _ = KDTree(hole_rim).query(_sample_points(is_stroke, _SECTION_COUNT))
    perimeter = np.count_nonzero(is_stroke & ~ndimage.minimum_filter(is_stroke, 3))
    stroke_width = 2 * np.count_nonzero(is_stroke) / max(int(perimeter), 1)
    return bool((distances > max(3 * stroke_width, math.sqrt(is_hole.sum()) / 3)).mean() > MAX_TAIL_SHARE)


def _sample_points(region: np.ndarray, count: int = _MAX_SAMPLES) -> np.ndarray:
    """Up to `count` coordinates [N,2] of `region`, chosen with a fixed seed."""
    indices = np.flatnonzero(region)
    if len(indices) > count:
        indices = indices[np.random.default_rng(0).integers(len(indices), size=count)]
    return np.stack(np.unravel_index(indices, region.shape), 1)


def _read_colors(pixels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The colors [N,C] at `points` [N,2]. RGBA is premultiplied, so that all transparent pixels are alike."""
    colors = pixels[points[:, 0], points[:, 1]]
    if colors.shape[1] == 4:
        colors[:, :3] *= colors[:, 3:]
    return colors


def _is_stroke_visible(pixels: np.ndarray, is_marked: np.ndarray, is_hole: np.ndarray, is_outside: np.ndarray) -> bool:
    """Whether a closed stroke covers something, such as a hoop or wires, that stands out from both of its sides.

    A cross-section of an outline drawn around an object shows only texture, and one along its edge a transition.
    """
    is_near_stroke = ndimage.maximum_filter(is_marked, 3)
    inner_points = _sample_points(is_hole & is_near_stroke, _SECTION_COUNT)
    outer_points = np.argwhere(is_outside & is_near_stroke)
    if not (len(inner_points) and len(outer_points)):
        return True
    widths, nearest = KDTree(outer_points).query(inner_points)
    directions = (outer_points[nearest] - inner_points) / np.maximum(widths, 1)[:, None]
    spans = directions * (widths + 2)[:, None]
    positions = np.linspace(0, 1, _SECTION_SAMPLE_COUNT)[:, None, None]

    def measure_sections(shift: int) -> tuple[np.ndarray, np.ndarray]:
        """How far [N] each section's colors leave the range of its two ends, and how far [N] those ends differ."""
        points = (inner_points - directions + (positions + shift) * spans).round().astype(int)
        points = points.clip(0, np.array(is_marked.shape) - 1)
        colors = _read_colors(pixels, points.reshape(-1, 2)).reshape(*points.shape[:2], -1)
        low, high = np.sort(colors[[0, -1]], 0)
        return np.maximum(low - colors, colors - high).max((0, 2)), (high - low).max(1)

    contrast, side_step = measure_sections(0)
    texture = np.maximum(measure_sections(-1)[0], measure_sections(1)[0])
    is_visible = contrast > np.maximum(np.maximum(side_step, 1.5 * texture), _MIN_STROKE_CONTRAST)
    return bool(is_visible.mean() > _MIN_VISIBLE_SHARE)


def _measure_edge_steps(pixels: np.ndarray, labels: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """For each label, the mean color difference across its boundary with `is_marked`. Infinite if it has none."""
    sums = np.zeros(labels.max() + 1)
    counts = np.zeros(labels.max() + 1)
    points = _sample_points((labels > 0) & ndimage.maximum_filter(is_marked, 3), 5 * _MAX_SAMPLES)
    point_labels = labels[points[:, 0], points[:, 1]]
    last_index = np.array(labels.shape) - 1
    for direction in np.array([(0, 1), (0, -1), (1, 0), (-1, 0)]):
        marked_points = (points + direction * _EDGE_OFFSET).clip(0, last_index)
        labeled_points = (points - direction * (_EDGE_OFFSET - 1)).clip(0, last_index)
        is_crossing = is_marked[tuple(marked_points.T)] & (labels[tuple(labeled_points.T)] == point_labels)
        steps = np.abs(_read_colors(pixels, marked_points) - _read_colors(pixels, labeled_points)).max(1)
        sums += np.bincount(point_labels, steps * is_crossing, len(sums))
        counts += np.bincount(point_labels, is_crossing, len(sums))
    return np.divide(sums, counts, out=np.full_like(sums, np.inf), where=counts > 0)


def _measure_object_share(
    pixels: np.ndarray, hole_labels: np.ndarray, is_marked: np.ndarray, is_outside: np.ndarray
) -> np.ndarray:
    """For each hole label, the share of its pixels that look like the object, or unlike the surroundings."""

    def extract_features(points: np.ndarray) -> np.ndarray:
        colors = _read_colors(pixels, points)
        log_color = np.log(colors[:, :3].clip(min=0) + 0.1)
        luminance = log_color.mean(1, keepdims=True)
        return np.concatenate([(log_color - luminance) / 2, luminance * _LUMINANCE_WEIGHT, colors[:, 3:]], 1)

    def measure_distance(features: np.ndarray, region: np.ndarray) -> np.ndarray:
        samples = extract_features(_sample_points(region))
        # Not the very nearest, which may be one of the object's pixels that the mask missed.
        return KDTree(samples).query(features, k=[len(samples) // 200 + 1])[0][:, 0]

    hole_points = _sample_points(hole_labels > 0, 5 * _MAX_SAMPLES)
    hole_features = extract_features(hole_points)
    background_distance = measure_distance(hole_features, is_outside)
    object_distance = measure_distance(hole_features, is_marked)
    is_object = background_distance > np.clip(3 * object_distance, MIN_COLOR_DISTANCE / 3, MIN_COLOR_DISTANCE)
    labels = hole_labels[hole_points[:, 0], hole_points[:, 1]]
    label_count = int(hole_labels.max()) + 1
    return np.bincount(labels, is_object, label_count) / np.bincount(labels, minlength=label_count).clip(min=1)
