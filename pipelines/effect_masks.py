"""Masks of an object's shadows and reflections: all of them for the user, and the hard ones for a mask inpainter."""

import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..imaging import Window, plan_windows
from ..imaging.boxes import allocate_zeros
from ..imaging.color import to_log
from ..imaging.filters import compute_distance, gaussian_blur, resize_bilinear
from ..imaging.stitching import split_thin_mask
from .canvas import Canvas
from .detection import EFFECT_PROBABILITY, fit_window_to_effects, select_effects
from .progress import Progress
from .types import CropEditor, EditOptions, get_detector
from .window_runner import WindowEdit, WindowRunner

MASK_PROBABILITY = 0.2
"""Above this, a detected pixel joins the effect mask, if it connects to a probable effect or to the object."""
MIN_EFFECT_LOG_GAIN = 0.035
MIN_RELATIVE_LOG_GAIN = 0.3
"""Without a detector, an effect is a removal's change above both that minimum and this share of its strong parts."""
MAX_CLEAN_LOG_GAIN = 0.1
"""A shadow is lifted cleanly up to this change of log intensity. Deeper ones leave an outline, tint and noise."""
MIN_LIFTED_LOG_GAIN = 0.01
# These are in object sizes: the square root of an object's area.
_RIM_WIDTH = 0.04
_MASK_MARGIN = 0.03
_MASK_FOOT_RADIUS = 0.2
_REPAINT_MARGIN = 0.08
_REPAINT_FOOT_RADIUS = 0.1
_GRID_SIZE = 256
_EIGHT_NEIGHBORS = np.ones((3, 3))


def find_effect_mask(canvas: Canvas, mask: Tensor, editor: CropEditor, progress: Progress) -> Tensor:
    """The binary mask [H,W] of the effects of the objects in `mask`. It may overlap them. `canvas` is not changed."""
    effect_mask = allocate_zeros(*mask.shape)
    mask, _ = split_thin_mask(mask)
    detector = get_detector(editor)
    if detector is None:
        for removal in WindowRunner(canvas, editor, EditOptions()).predict_removals(mask, progress):
            is_object = _project_object(removal)
            is_effect = _select_changed_area(removal, is_object) | _find_feet(is_object, _MASK_FOOT_RADIUS)
            _add_area(effect_mask, removal.crop.window, is_effect, _MASK_MARGIN * _measure_object_size(is_object))
        return effect_mask

    windows = plan_windows(mask, detector.size)
    for index, window in enumerate(windows):
        crop, detection = fit_window_to_effects(canvas.image, mask, window, detector)
        margin = _MASK_MARGIN * _measure_object_size(crop.remove_mask.numpy() > 0)
        _add_area(effect_mask, crop.window, select_effects(crop, detection, MASK_PROBABILITY).numpy(), margin)
        progress.report_step(index + 1, len(windows))
    return effect_mask


def add_repaint_area(repaint_mask: Tensor, removal: WindowEdit) -> None:
    """Add to `repaint_mask` [H,W] what a mask model must paint: the hole, and the effects that do not lift cleanly.

    Call this before `removal` is applied. Faint effects are left to it, which keeps the floor's real texture.
    """
    is_object = _project_object(removal)
    log_gain = _measure_log_gain(removal, is_object)
    needs_repaint = is_object | (log_gain > MAX_CLEAN_LOG_GAIN) | _find_feet(is_object, _REPAINT_FOOT_RADIUS)
    if removal.detection is not None:
        # An effect that the detector is sure of, but that the model hardly changed, has stayed.
        effect_map = resize_bilinear(removal.detection.effect_map[0, 0], _GRID_SIZE, _GRID_SIZE).numpy()
        needs_repaint |= (effect_map > EFFECT_PROBABILITY) & (log_gain < MIN_LIFTED_LOG_GAIN)
    _add_area(repaint_mask, removal.crop.window, needs_repaint, _REPAINT_MARGIN * _measure_object_size(is_object))


def _project_object(removal: WindowEdit) -> np.ndarray:
    window = removal.crop.window
    subject_mask = removal.crop.source_remove_mask[window.subject.slices]
    return window.project_to_grid(subject_mask, window.subject, _GRID_SIZE).numpy() > 0.01


def _measure_object_size(is_object: np.ndarray) -> float:
    """The square root of the typical area of the components of `is_object`, which fragments do not lower."""
    labels, _ = ndimage.label(is_object, _EIGHT_NEIGHBORS)
    areas = np.bincount(labels[is_object])
    return math.sqrt(float(np.square(areas).sum()) / max(int(areas.sum()), 1))


def _measure_log_gain(removal: WindowEdit, is_object: np.ndarray) -> np.ndarray:
    """The smoothed magnitude of the change of log intensity that `removal` makes outside the object, on the grid."""
    patch = removal.edit.patch
    if patch.box.is_empty:
        return np.zeros(is_object.shape, dtype=np.float32)
    before = removal.crop.source_image[patch.box.slices][..., :3]
    log_gain = (to_log(patch.color) - to_log(before)).mean(2).abs_().mul_(patch.alpha).clamp_(max=1)
    log_gain *= removal.crop.source_remove_mask[patch.box.slices] == 0
    on_grid = removal.crop.window.project_to_grid(log_gain, patch.box, _GRID_SIZE)
    return gaussian_blur(on_grid, max(_measure_object_size(is_object) / 70, 0.5)).numpy()


def _select_changed_area(removal: WindowEdit, is_object: np.ndarray) -> np.ndarray:
    """Where `removal` makes a clear change that connects to the object, beyond the rim that its fill covers."""
    rim_width = math.ceil(_RIM_WIDTH * _measure_object_size(is_object))
    distance = ndimage.distance_transform_edt(~is_object)
    log_gain = _measure_log_gain(removal, is_object) * (distance > rim_width)
    is_changed = log_gain > MIN_EFFECT_LOG_GAIN
    labels, _ = ndimage.label(is_changed | (distance <= rim_width + 1), _EIGHT_NEIGHBORS)
    is_changed &= np.isin(labels, np.unique(labels[is_object]))
    if not is_changed.any():
        return is_changed
    is_changed &= log_gain > MIN_RELATIVE_LOG_GAIN * np.quantile(log_gain[is_changed], 0.9)
    # An effect continues through the rim, up to the object.
    return is_changed | (ndimage.maximum_filter(is_changed, 2 * rim_width + 1) & (distance <= rim_width))


def _find_feet(is_object: np.ndarray, relative_radius: float) -> np.ndarray:
    """The area around the lowest sixth of each object, where a contact shadow is likely even if the model missed it."""
    labels, _ = ndimage.label(is_object, _EIGHT_NEIGHBORS)
    is_foot = np.zeros_like(is_object)
    for label, (rows, _) in enumerate(ndimage.find_objects(labels), start=1):
        top = rows.stop - max((rows.stop - rows.start) // 6, 1)
        is_foot[top:] |= labels[top:] == label
    radius = (relative_radius - _MASK_MARGIN) * _measure_object_size(is_object)
    return ndimage.maximum_filter(is_foot, 2 * round(radius) + 1)


def _add_area(mask: Tensor, window: Window, area: np.ndarray, margin: float) -> None:
    """Add the boolean `area`, a grid over `window`, to `mask` [H,W], dilated by `margin` cells."""
    distance = compute_distance(torch.from_numpy(area))
    margin = max(margin, 1)
    box = window.locate_in_image((distance <= margin).float())
    if not box.is_empty:
        # Thresholded after upsampling, so that the outline is smooth at any enlargement.
        mask[box.slices].clamp_(min=(window.upsample_to_image(distance, box) <= margin).float())
