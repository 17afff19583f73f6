"""The steps that turn a prediction into an `EditEstimate`, shared by all stitch methods."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..color import apply_log_gain, to_log
from ..filters import compute_distance, gaussian_blur, inpaint_push_pull, resize_image, smoothstep
from .change_detection import detect_effects
from .context import EditEstimate, GridView
from .types import CropPrediction

OVERFLOW_LOG_GAIN = 0.08
"""A change this strong at a window's edge requests a wider window."""
_MAX_TONE_CORRECTION = 0.08
"""A larger difference at the hole's boundary is a new object that extends beyond its mask."""


@dataclass(frozen=True)
class RawChange:
    """The unfiltered difference between a crop and its prediction. The other attributes are as in `EditEstimate`.

    Attributes:
        predicted: [n,n,3], the prediction without the inserted object.
        ground_mask: [n,n], 1 on the cells that show neither object.
    """

    background: Tensor
    predicted: Tensor
    log_gain: Tensor
    ground_mask: Tensor
    removal_share: Tensor
    fill: Tensor


def measure_change(view: GridView, prediction: Tensor) -> RawChange:
    """Compare a drift-free `prediction` [m,m,3], which is at least as fine as the grid, with the crop."""
    predicted = view.resize_to_grid(prediction)
    # To a model, a cell that the inserted object only touches belongs to the object.
    ground_mask = smoothstep(view.hole, 0.6, 0.1) * (view.inserted == 0)
    # The gain under the objects is extrapolated from the ground, or their colors would bleed into it.
    log_gain = _extrapolate_log_gain(to_log(predicted) - to_log(view.background), ground_mask)
    if view.inserted.any():
        prediction = inpaint_push_pull(prediction, (resize_image(view.inserted, *prediction.shape[:2]) == 0).float())
        predicted = view.resize_to_grid(prediction)
    return RawChange(
        background=apply_log_gain(predicted, -log_gain),
        predicted=predicted,
        log_gain=log_gain,
        ground_mask=ground_mask,
        removal_share=_compute_removal_share(log_gain, view.hole > 0, view.inserted > 0),
        fill=prediction,
    )


def detect_noisy_support(view: GridView, raw: RawChange, prediction: CropPrediction) -> Tensor:
    """Return the soft mask [n,n] of the effects. A `change_mask` halves the threshold inside and doubles it outside."""
    prior = torch.ones_like(view.hole)
    if prediction.change_mask is not None:
        prior = torch.where(view.resize_to_grid(prediction.change_mask) > 0.5, 2.0, 0.5)
    return detect_effects(raw.background, raw.predicted, view.valid_mask * raw.ground_mask, view.object_mask, prior)


def detect_overflow(view: GridView, log_gain: Tensor, support: Tensor) -> bool:
    """Return whether a strong effect reaches a window edge beyond which the image continues."""
    on_edge = view.window.compute_edge_distance(view.size, support.device) == 0
    is_cut_off = on_edge & (support == 1) & (log_gain.abs().amax(2) > OVERFLOW_LOG_GAIN)
    return bool(is_cut_off.sum() >= max(view.size / 64, 2))


def create_estimate(view: GridView, raw: RawChange, log_gain: Tensor, support: Tensor, overflows: bool) -> EditEstimate:
    """Restrict `log_gain` [n,n,3] to `support` [n,n], and match the fill's tone to the relit ground around it."""
    # An effect that reaches the window's edge fades out, so that it does not end in a straight line.
    edge_distance = view.window.compute_edge_distance(view.size, support.device)
    support = support * smoothstep(edge_distance, 0.5, 1.5 + view.size / 48)
    log_gain = log_gain * support[..., None]
    tone = (apply_log_gain(raw.background, log_gain) - raw.predicted).clamp(-_MAX_TONE_CORRECTION, _MAX_TONE_CORRECTION)
    tone = inpaint_push_pull(tone, raw.ground_mask, smoothing=max(view.size / 128, 1))
    return EditEstimate(
        background=raw.background,
        log_gain=log_gain,
        support=support,
        removal_share=raw.removal_share,
        fill=raw.fill + resize_image(tone, *raw.fill.shape[:2]),
        overflows=overflows,
    )


def create_repaint_estimate(view: GridView, prediction: Tensor) -> EditEstimate:
    """Return an estimate with the fill from a drift-free `prediction` [m,m,3], and no change of illumination."""
    raw = measure_change(view, prediction)
    return create_estimate(view, raw, raw.log_gain, support=torch.zeros_like(view.hole), overflows=False)


def _extrapolate_log_gain(log_gain: Tensor, ground_mask: Tensor) -> Tensor:
    """Extend the nearest ground first: an average with an object's lit side would leave a bright rim at its foot."""
    weight = gaussian_blur(ground_mask, 0.7)
    nearest = gaussian_blur(log_gain * ground_mask[..., None], 0.7) / weight[..., None].clamp(min=1e-4)
    confidence = torch.maximum(ground_mask, smoothstep(weight, 0.005, 0.03))
    return inpaint_push_pull(torch.lerp(nearest, log_gain, ground_mask[..., None]), confidence)


def _compute_removal_share(log_gain: Tensor, hole: Tensor, inserted: Tensor) -> Tensor:
    """Return the share [n,n] of `log_gain` that is due to the boolean `hole` and not to `inserted`, both [n,n].

    A change belongs to the nearer object. Shadows are long and more common than reflections, so brightening is biased
    towards the removed object and darkening towards the inserted one.
    """
    if not (hole.any() and inserted.any()):
        return log_gain.new_full(hole.shape, float(hole.any()))
    object_size = float(inserted.sum()) ** 0.5
    bias = (gaussian_blur(log_gain.mean(2), 1) / 0.04).clamp(-1, 1)
    return smoothstep((compute_distance(inserted) - compute_distance(hole)) / object_size + 2 * bias, -0.3, 0.3)
