"""The `estimate_edit` stage of the `pixel` and `latent` methods."""

import torch
from torch import Tensor

from ..filters import compute_distance, dilate_square, gaussian_blur, select_components, smoothstep
from .change_detection import MIN_DETACHED_CHANGE, MIN_VISIBLE_CHANGE
from .color_correction import collect_drift_samples, subtract_drift, subtract_hole_drift
from .context import EditEstimate, GridView
from .estimation import RawChange, create_estimate, detect_noisy_support, detect_overflow, measure_change
from .gain_denoising import denoise_log_gain
from .types import CropPrediction

_PROBABILITY_RANGE = (0.02, 0.15)
"""A change is discarded below the first effect probability, and kept whole above the second."""
_PROBABILITY_MARGIN = 4


def estimate_pixel_edit(view: GridView, prediction: CropPrediction) -> EditEstimate:
    """Take the predicted change as it is, wherever it belongs to the object."""
    raw = measure_change(view, subtract_hole_drift(view, prediction.image))
    support = _detect_clean_support(view, raw, prediction)
    return create_estimate(view, raw, raw.log_gain, support, detect_overflow(view, raw.log_gain, support))


def estimate_latent_edit(view: GridView, prediction: CropPrediction) -> EditEstimate:
    """Subtract the prediction's drift, and keep the part of the change that exceeds its noise."""
    image = subtract_drift(prediction.image, collect_drift_samples(view, prediction.image))
    raw = measure_change(view, subtract_hole_drift(view, image))
    support = detect_noisy_support(view, raw, prediction)
    unchanged_mask = (support == 0) & (view.valid_mask > 0)
    log_gain = denoise_log_gain(raw.background, raw.predicted, raw.removal_share, support, unchanged_mask)
    return create_estimate(view, raw, log_gain, support, detect_overflow(view, log_gain, support))


def _detect_clean_support(view: GridView, raw: RawChange, prediction: CropPrediction) -> Tensor:
    """Return the soft mask [n,n] of the visible changes that connect to the object, or are strong or probable."""
    difference = (raw.predicted - raw.background) * (view.valid_mask * raw.ground_mask)[..., None]
    magnitude = gaussian_blur(difference, 1).abs().amax(2)
    near_object = dilate_square(view.object_mask, 2)
    gate = torch.ones_like(magnitude)
    if prediction.change_mask is not None:
        probability = torch.maximum(view.resize_to_grid(prediction.change_mask), near_object.float())
        gate = smoothstep(gaussian_blur(dilate_square(probability, _PROBABILITY_MARGIN), 2), *_PROBABILITY_RANGE)
    changed = (magnitude > MIN_VISIBLE_CHANGE) & (gate > 0)
    effects = select_components(changed, near_object | (magnitude > MIN_DETACHED_CHANGE))
    # A penumbra falls below the threshold before it ends.
    return gate * smoothstep(compute_distance(effects | view.object_mask), 2.5 + view.size / 80, 1.5)
