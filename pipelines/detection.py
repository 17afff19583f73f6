"""Uses the effect detector to size a window so that it holds an object's shadows and reflections."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..imaging import Window
from ..imaging.stitching import Crop
from ..models.effect_detector import Detection
from .types import CropDetector

WIDENING_FACTOR = 1.4
MAX_WIDENINGS = 2
EFFECT_PROBABILITY = 0.5
"""Above this, a pixel counts as an effect for the window's size."""
_EDGE_WIDTH = 3  # detector pixels
_MIN_EDGE_PIXELS = 6


def fit_window_to_effects(
    image: Tensor, mask: Tensor, window: Window, detector: CropDetector
) -> tuple[Crop, Detection]:
    """Widen `window` until it holds the effects of its part of `mask` [H,W]. Returns its crop and their detection."""
    window = replace(window, size=detector.size)
    for _ in range(MAX_WIDENINGS + 1):
        crop = Crop.from_image(image, window, remove_mask=mask)
        detection = detector(crop.image, crop.remove_mask)
        is_effect = select_effects(crop, detection, EFFECT_PROBABILITY)
        is_at_edge = window.compute_edge_distance(window.size, is_effect.device) < _EDGE_WIDTH
        if (is_effect & is_at_edge).sum() < _MIN_EDGE_PIXELS:
            break
        window = window.widen_towards(window.locate_in_image(is_effect.float()), WIDENING_FACTOR)
        if window == crop.window:
            break
    return crop, detection


def select_effects(crop: Crop, detection: Detection, threshold: float) -> Tensor:
    """The boolean area [size,size] above `threshold`, without padding and without isolated faint components."""
    effect_map = detection.effect_map[0, 0] * crop.window.compute_visible_mask(crop.window.size, crop.image.device)
    is_object = ndimage.maximum_filter(crop.remove_mask.numpy() > 0, 5)
    is_candidate = effect_map.numpy() > threshold
    labels, _ = ndimage.label(is_candidate | is_object, np.ones((3, 3)))
    seed_labels = np.unique(labels[is_object | (effect_map.numpy() > max(threshold, EFFECT_PROBABILITY))])
    return torch.from_numpy(is_candidate & np.isin(labels, seed_labels))
