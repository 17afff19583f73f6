"""Fills lettering on a plain surface in a photograph, which has shading and grain, without a model."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .boxes import Box, Patch
from .filters import inpaint_push_pull

MAX_GRAIN = 9 / 255
"""A surface whose pixels deviate more than this from a plane, at the median, is a texture."""
MIN_SURFACE_SHARE = 0.7
"""Of the ring around a mask. The rest may be neighboring letters or a frame."""
MAX_STROKE_THICKNESS = 1 / 6
"""Lettering is thinner than this share of its extent."""
MAX_ATTACHED_SHARE = 0.1
"""Marks that continue outside the mask by more than this share of their area have a shadow, or cross an edge."""
_MAX_ATTACHED_SHARE_OF_WORDS = 0.4  # a box may cut through letters
_MIN_WORD_PIECES = 4
_TOLERANCE_IN_GRAINS = 3.5
_MIN_TOLERANCE = 4 / 255
_MIN_SINGLE_COLOR_SHARE = 0.9
_FRINGE_WIDTH = 2
_RING_WIDTH = 7
_NARROW_RING_WIDTH = 3  # for lettering close to the edge of its sign
_MIN_CONTEXT = 16
_MIN_RING_AREA = 24
_MAX_SAMPLES = 2000
_FIT_ITERATIONS = 4
_EIGHT_NEIGHBORS = np.ones((3, 3), dtype=bool)


@dataclass(frozen=True)
class SurfaceFill:
    """The `patch` that continues a plain surface under a mask. `is_lettering` says whether it covers thin strokes."""

    patch: Patch
    is_lettering: bool


def fill_plain_surface(image: Tensor, mask: Tensor, component_box: Box, is_component: np.ndarray) -> SurfaceFill | None:
    """Fill one component of `mask` [H,W] in `image` [H,W,C]. None if it is not a mark alone on a plain surface."""
    margin = max(_MIN_CONTEXT, min(component_box.height, component_box.width) // 4)
    box = component_box.expand_by(margin) & Box.from_image(mask)
    pixels = image[box.slices].numpy()
    is_masked = np.zeros((box.height, box.width), dtype=bool)
    is_masked[component_box.get_slices_in(box)] = is_component
    is_unknown = _dilate(mask[box.slices].numpy() > 0, 1)
    rings = (_dilate(is_masked, width) & ~is_unknown for width in (_RING_WIDTH, _NARROW_RING_WIDTH))
    fits = (_fit_plane(pixels, np.argwhere(ring)) for ring in rings if ring.sum() >= _MIN_RING_AREA)
    if (fit := next(filter(None, fits), None)) is None:
        return None
    coefficients, tolerance = fit
    rows, columns = np.ogrid[: box.height, : box.width]
    plane = (coefficients[0] + rows[..., None] * coefficients[1] + columns[..., None] * coefficients[2]).astype("f4")
    residual = pixels - plane
    deviation = np.abs(residual).max(2)
    is_mark = deviation > tolerance
    is_ink = is_masked & (deviation > max(2 * tolerance, np.quantile(deviation[is_masked], 0.98) / 3))
    if not is_ink.any():
        return None

    piece_labels, _ = ndimage.label(is_ink, _EIGHT_NEIGHBORS)
    piece_areas = np.bincount(piece_labels[is_ink])
    is_word = np.count_nonzero(piece_areas > piece_areas.max() / 10) >= _MIN_WORD_PIECES
    mark_labels, _ = ndimage.label(ndimage.binary_opening(is_mark, np.ones((2, 2))) | is_ink)
    is_attached = np.isin(mark_labels, np.unique(mark_labels[is_ink])) & ~_dilate(is_unknown, _FRINGE_WIDTH - 1)
    if is_attached.sum() > (_MAX_ATTACHED_SHARE_OF_WORDS if is_word else MAX_ATTACHED_SHARE) * is_ink.sum():
        return None

    is_hole = is_masked | (_dilate(is_masked, _FRINGE_WIDTH) & _dilate(is_ink, _FRINGE_WIDTH))
    is_surface = ~(is_unknown | is_hole | _dilate(deviation > 2 * tolerance, 1) | is_mark)
    is_ring = is_surface & _dilate(is_masked, _RING_WIDTH)
    if is_ring.sum() < _MIN_RING_AREA:
        return None
    color = plane + _continue_residual(residual, is_surface, is_ring)
    patch = Patch(box, torch.from_numpy(color).clamp_(0, 1), torch.from_numpy(is_hole).float())
    perimeter = np.count_nonzero(np.diff(is_ink, axis=0)) + np.count_nonzero(np.diff(is_ink, axis=1))
    is_thin = 2 * is_ink.sum() < MAX_STROKE_THICKNESS * perimeter * component_box.longer_side
    return SurfaceFill(patch, is_lettering=bool(is_thin and (is_word or _is_single_color(residual[is_ink]))))


def _dilate(region: np.ndarray, radius: int) -> np.ndarray:
    return ndimage.maximum_filter(region, 2 * radius + 1)


def _fit_plane(pixels: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, float] | None:
    """The coefficients [3,C] of 1, row and column that fit most `points` [N,2] of `pixels`, and their tolerance."""
    points = points[:: len(points) // _MAX_SAMPLES + 1]
    colors = pixels[points[:, 0], points[:, 1]]
    terms = np.concatenate([np.ones((len(points), 1)), points], 1)
    deviation = np.abs(colors - np.median(colors, 0)).max(1)
    for _ in range(_FIT_ITERATIONS):
        is_inlier = deviation <= 2 * np.median(deviation)
        coefficients = np.linalg.lstsq(terms[is_inlier], colors[is_inlier], rcond=None)[0]
        deviation = np.abs(colors - terms @ coefficients).max(1)
    grain = float(np.median(deviation))
    tolerance = max(_TOLERANCE_IN_GRAINS * grain, _MIN_TOLERANCE)
    if grain > MAX_GRAIN or (deviation <= tolerance).mean() < MIN_SURFACE_SHARE:
        return None
    return coefficients, tolerance


def _continue_residual(residual: np.ndarray, is_surface: np.ndarray, is_ring: np.ndarray) -> np.ndarray:
    """The shading of `residual` [h,w,C] on `is_surface`, continued everywhere, plus grain sampled from `is_ring`."""
    weight = is_surface.astype(np.float32)
    local_weight = ndimage.uniform_filter(weight, _RING_WIDTH).clip(min=1e-6)[..., None]
    shading = ndimage.uniform_filter(residual * weight[..., None], _RING_WIDTH, axes=(0, 1)) / local_weight
    grain = (residual - shading)[is_ring]
    shading = inpaint_push_pull(torch.from_numpy(shading), torch.from_numpy(weight)).numpy()
    return shading + grain[np.random.default_rng(0).integers(len(grain), size=weight.shape)]


def _is_single_color(residuals: np.ndarray) -> bool:
    """Whether `residuals` [N,C] are blends of the surface with one ink."""
    ink = residuals.mean(0)
    cosines = residuals @ ink / (np.linalg.norm(residuals, axis=1) * np.linalg.norm(ink) + 1e-9)
    return bool((cosines > np.cos(np.radians(10))).mean() > _MIN_SINGLE_COLOR_SHARE)
