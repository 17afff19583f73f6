"""The stages of the `legacy` method."""

import math

from torch import Tensor

from ...boxes import Box
from ...color import SRGB_OFFSET, apply_log_gain
from ...filters import gaussian_blur, smoothstep
from .. import hole_filling, relighting, repainting
from ..change_detection import MIN_VISIBLE_CHANGE
from ..color_correction import collect_drift_samples, subtract_drift
from ..context import EditContext, EditEstimate, GridView, StitchStages
from ..estimation import (
    OVERFLOW_LOG_GAIN,
    create_estimate,
    create_repaint_estimate,
    detect_noisy_support,
    detect_overflow,
    measure_change,
)
from ..gain_denoising import denoise_log_gain
from ..types import CropPrediction
from .contact_shadows import CONTACT_MARGIN, compute_contact_shadow, estimate_contact_correction
from .edge_cleanup import remove_outlines
from .fill_residual import estimate_fill_residual
from .line_continuation import continue_lines
from .reference_warp import warp_reference

_MAX_OBJECT_LOG_GAIN = 0.7


def estimate_edit(view: GridView, prediction: CropPrediction) -> EditEstimate:
    raw = measure_change(view, _correct_prediction(view, prediction))
    support = detect_noisy_support(view, raw, prediction)
    unchanged_mask = (support == 0) & (view.valid_mask > 0)
    log_gain = denoise_log_gain(raw.background, raw.predicted, raw.removal_share, support, unchanged_mask)
    overflows = detect_overflow(view, log_gain, support)
    if view.inserted.any():
        log_gain += _estimate_shadow_tail(view, log_gain) * (1 - raw.removal_share[..., None])
    return create_estimate(view, raw, log_gain, support, overflows)


def estimate_repaint(view: GridView, prediction: CropPrediction) -> EditEstimate:
    return create_repaint_estimate(view, _subtract_evident_drift(view, prediction.image))


def fill_hole(context: EditContext, pixels: Tensor) -> None:
    """Paste the fill, lift the contact shadow along its boundary, and add texture and lines from the surroundings."""
    _paste_fill(context, pixels)
    _lift_contact_shadow(context, pixels)
    hole_filling.add_texture(context, pixels)
    surroundings = context.get_surroundings(hole_filling.get_source_margin(context.objects.box))
    image = context.get_canvas_pixels(surroundings.box)
    continue_lines(image, surroundings.hole, context.find_source_mask(surroundings), context.view.cell_size)


def fill_repainted_hole(context: EditContext, pixels: Tensor) -> None:
    _paste_fill(context, pixels)
    repainting.add_grain(context, pixels)


def composite_with_contact_shadow(context: EditContext, pixels: Tensor) -> None:
    darkening = context.upsample_to_region(context.estimate.log_gain.mean(2))
    contact_shadow = compute_contact_shadow(context.region.alpha, darkening, context.view.cell_size)
    _apply_log_gain_in_place(pixels, contact_shadow[..., None])
    _composite_relit_object(context, pixels, _correct_prediction(context.view, context.prediction))


def composite_without_effects(context: EditContext, pixels: Tensor) -> None:
    _composite_relit_object(context, pixels, _subtract_evident_drift(context.view, context.prediction.image))


def _composite_relit_object(context: EditContext, pixels: Tensor, prediction: Tensor) -> None:
    """Restore the inserted object's own pixels, in the illumination that it has in `prediction` [m,m,3]."""
    view = context.view
    log_gain = _estimate_object_log_gain(view.image, view.resize_to_grid(prediction), view.inserted)
    relit_object = apply_log_gain(context.objects.pixels, context.upsample_to_objects(log_gain))
    context.get_object_pixels(pixels).lerp_(relit_object, context.objects.alpha[..., None])


def _estimate_object_log_gain(before: Tensor, after: Tensor, coverage: Tensor) -> Tensor:
    """Return the smooth log gain [n,n,3] of the inserted object, which covers `coverage` [n,n] of each cell."""
    interior = smoothstep(coverage, 0.7, 1.0)[..., None]
    sigma = max(float(coverage.sum()) ** 0.5 / 5, 1.0)
    old_level = gaussian_blur((before.clamp(min=0) + SRGB_OFFSET) * interior, sigma) + 1e-4
    new_level = gaussian_blur((after.clamp(min=0) + SRGB_OFFSET) * interior, sigma) + 1e-4
    log_gain = (new_level / old_level).log().clamp(-_MAX_OBJECT_LOG_GAIN, _MAX_OBJECT_LOG_GAIN)
    # A small change is the model's error, and the object is better left exact.
    return log_gain * smoothstep(log_gain.abs().amax(2, keepdim=True), 0.04, 0.1)


def _correct_prediction(view: GridView, prediction: CropPrediction) -> Tensor:
    image = prediction.image - estimate_fill_residual(prediction.image, view.hole, view.inserted)
    return _subtract_evident_drift(view, image)


def _subtract_evident_drift(view: GridView, prediction: Tensor) -> Tensor:
    """Subtract the drift, unless a fifth of the ground is unchanged: the fit would then take part of a wide shadow."""
    samples = collect_drift_samples(view, prediction)
    if len(samples.target) and samples.target.norm(dim=1).quantile(0.2) < MIN_VISIBLE_CHANGE:
        return prediction
    return subtract_drift(prediction, samples)


def _estimate_shadow_tail(view: GridView, log_gain: Tensor) -> Tensor:
    """Return the log gain [n,n,3] that cancels a new shadow's long, faint tail near the window's edge."""
    edge_distance = view.window.compute_edge_distance(view.size, log_gain.device)
    limit = OVERFLOW_LOG_GAIN * smoothstep(edge_distance, view.size / 6, 0)[..., None]
    return (-log_gain).clamp(0, OVERFLOW_LOG_GAIN).minimum(limit)


def _paste_fill(context: EditContext, pixels: Tensor) -> None:
    reference = context.prediction.reference
    if reference is None:
        repainting.paste_fill(context, pixels)
        return
    fill = warp_reference(context.estimate.fill, context.view.hole, reference, context.crop.window, context.objects.box)
    context.get_object_pixels(pixels).lerp_(fill, context.objects.hole[..., None])


def _lift_contact_shadow(context: EditContext, pixels: Tensor) -> None:
    cell_size = context.view.cell_size
    box = context.objects.box.expand_by(math.ceil(CONTACT_MARGIN * cell_size)) & context.region.box
    box_pixels = pixels[box.get_slices_in(context.region.box)]
    log_gain = context.crop.window.upsample_to_image(context.estimate.log_gain.mean(2), box)
    correction = estimate_contact_correction(box_pixels, context.objects.move_to_box(box).hole, log_gain, cell_size)
    _apply_log_gain_in_place(box_pixels, correction)


def _apply_log_gain_in_place(pixels: Tensor, log_gain: Tensor) -> None:
    for strip in Box.from_image(pixels).split_into_strips():
        pixels[strip.slices] = apply_log_gain(pixels[strip.slices], log_gain[strip.slices])


EDIT_STAGES = StitchStages(
    get_source_margin=hole_filling.get_source_margin,
    select_objects=hole_filling.select_objects,
    estimate_edit=estimate_edit,
    relight_background=relighting.relight_background,
    remove_outlines=remove_outlines,
    fill_hole=fill_hole,
    composite_object=composite_with_contact_shadow,
)
REPAINT_STAGES = StitchStages(
    get_source_margin=repainting.get_grain_margin,
    select_objects=repainting.select_repainted_objects,
    estimate_edit=estimate_repaint,
    relight_background=repainting.keep_illumination,
    remove_outlines=repainting.keep_illumination,
    fill_hole=fill_repainted_hole,
    composite_object=composite_without_effects,
)
