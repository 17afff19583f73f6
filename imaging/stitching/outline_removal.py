"""Removes the outline that an upsampled gain leaves along a shadow's edge, which is sharper than the grid.

The residual between the relit image and the prediction has two components: its average along the gain's edges, and the
rest. Each loses the energy that exceeds the nearby texture's. Tensors with a last axis of 2 hold both, in that order.
"""

import math

import torch
from torch import Tensor

from ..color import SRGB_OFFSET, apply_log_gain, to_log
from ..filters import (
    average_along_tangent,
    average_channels,
    compute_structure_vector,
    dilate_square,
    gaussian_blur,
    inpaint_push_pull,
    resize_bilinear,
    resize_image,
    smoothstep,
)
from .context import EditContext, RegionSampler

_MAX_SAMPLE_COUNT = 700_000
_EDGE_CURVATURE_RANGE = (0.004, 0.015)
_REFLECTION_GAIN_RANGE = (0.03, 0.1)
_TEXTURE_MARGIN = 4  # in cells: the clean texture is measured this far around the edges
_TANGENT_HALF_LENGTH = 1.2  # in cells
_TEXTURE_ENERGY_RATIOS = (1.0, 2.0)
_STRUCTURE_ENERGY_RATIOS = (0.15, 1.0)
_OUTLINE_PER_CURVATURE = 4.0
_STRONG_OUTLINE_RANGE = (0.3, 0.7)
_OUTLIER_RATIO_RANGE = (6, 20)
_REFLECTION_ENERGY_RATIO = 0.3


def remove_outlines(context: EditContext, pixels: Tensor) -> None:
    """Remove the traces of removed shadows and reflections from the region's relit `pixels`, in place."""
    estimate = context.estimate
    luma_gain = average_channels(estimate.log_gain)
    gain_detail = luma_gain - gaussian_blur(luma_gain, 1)
    curvature = dilate_square(gain_detail.abs(), 1)
    edge_mask = gaussian_blur(smoothstep(curvature, *_EDGE_CURVATURE_RANGE), 0.6)
    # A removed reflection leaves its fine pattern everywhere, not only along its edges.
    darkening = (-luma_gain).clamp(min=0)
    edge_mask = torch.maximum(edge_mask, smoothstep(darkening, *_REFLECTION_GAIN_RANGE)) * estimate.removal_share
    margin = math.ceil(_TEXTURE_MARGIN * context.view.cell_size)
    box = context.crop.window.locate_in_image(edge_mask).expand_by(margin) & context.region.box
    if box.is_empty or context.view.cell_size == 1:
        return

    sampler = RegionSampler.from_box(context, box, _MAX_SAMPLE_COUNT)
    relit = apply_log_gain(estimate.background, estimate.log_gain)
    ground_mask = sampler.compute_ground_mask()
    luma = average_channels(sampler.downsample_from_region(pixels))
    residual = (to_log(luma) - to_log(sampler.upsample_from_grid(average_channels(relit)))) * ground_mask
    # The upsampled gain's finest detail is a staircase along a slanted edge. It is known, and needs no averaging.
    aliasing = sampler.upsample_from_grid(gain_detail) * ground_mask
    orientation = sampler.upsample_from_grid(compute_structure_vector(luma_gain, sigma=1.2))
    half_length = _TANGENT_HALF_LENGTH * sampler.samples_per_cell
    along_edge = aliasing + average_along_tangent(residual - aliasing, orientation, half_length, samples_per_side=4)
    # That estimate holds the true, sharp edge, whose direction is more accurate than the grid's.
    sharp_gain = gaussian_blur(along_edge - sampler.upsample_from_grid(luma_gain), 0.8)
    orientation = compute_structure_vector(sharp_gain, sigma=0.6 * sampler.samples_per_cell)
    along_edge = aliasing + average_along_tangent(residual - aliasing, orientation, half_length, samples_per_side=4)
    components = torch.stack([along_edge, residual - along_edge], 2)
    energy = gaussian_blur(components.square(), max(sampler.samples_per_cell / 4, 0.8)) + 1e-8

    weight = sampler.upsample_from_grid(edge_mask).clamp_(0, 1)
    typical = _estimate_clean_energy(sampler, energy, relit, clean_mask=ground_mask * smoothstep(weight, 0.3, 0.05))
    bound = _compute_trace_bound(sampler, energy, typical, curvature, darkening)
    kept = (typical / energy).clamp_(max=1)
    kept[..., 0].square_()
    along_share, other_share = ((1 - kept) * (bound / energy).clamp_(max=1) * weight[..., None]).unbind(2)
    _apply_corrections(sampler, pixels, relit, torch.stack([along_edge * along_share, other_share], 2))


def _estimate_clean_energy(sampler: RegionSampler, energy: Tensor, relit: Tensor, clean_mask: Tensor) -> Tensor:
    """Return the `energy` [h,w,2] expected without a trace, from `clean_mask` [h,w] and the prediction `relit`."""
    cell_shape = [math.ceil(length / sampler.samples_per_cell) for length in sampler.shape]
    is_clean = resize_image(clean_mask, *cell_shape) ** 4
    texture = inpaint_push_pull(resize_image(energy, *cell_shape).log(), is_clean, smoothing=4).exp() * is_clean.any()
    texture = resize_bilinear(texture * energy.new_tensor(_TEXTURE_ENERGY_RATIOS), *sampler.shape)
    # An edge that the prediction still has is the surface's own, and has detail finer than a cell too.
    log_luma = to_log(average_channels(relit))
    structure = sampler.upsample_from_grid(gaussian_blur((log_luma - gaussian_blur(log_luma, 0.8)).square(), 0.7))
    return torch.maximum(texture, structure[..., None] * energy.new_tensor(_STRUCTURE_ENERGY_RATIOS))


def _compute_trace_bound(
    sampler: RegionSampler, energy: Tensor, typical: Tensor, curvature: Tensor, darkening: Tensor
) -> Tensor:
    """Return the largest energy [h,w,2] of a trace, given the gain's `curvature` and `darkening`, both [n,n]."""
    amplitude = sampler.upsample_from_grid(_OUTLINE_PER_CURVATURE * gaussian_blur(curvature, 0.6))
    along_bound = amplitude.square()
    # Where no outline runs along the edge, the edge is soft, and all other detail is texture.
    outline_energy = (energy - typical)[..., 0].clamp(min=0).minimum(along_bound)
    other_bound = 2 * gaussian_blur(outline_energy, sampler.samples_per_cell / 2)
    # A strong edge on rough ground is jagged, and leaves an outline that does not follow its tangent.
    other_bound += along_bound * smoothstep(amplitude, *_STRONG_OUTLINE_RANGE)
    bound = torch.stack([along_bound, other_bound], 2)
    bound += sampler.upsample_from_grid(_REFLECTION_ENERGY_RATIO * darkening.square())[..., None]
    # No texture is many times stronger than both its surroundings and the prediction's own edges.
    return bound.clamp_(min=energy * smoothstep(energy / (typical + 1e-9), *_OUTLIER_RATIO_RANGE))


def _apply_corrections(sampler: RegionSampler, pixels: Tensor, relit: Tensor, corrections: Tensor) -> None:
    """Apply `corrections` [h,w,2]: the outline's log gain, and the share by which `relit` replaces `pixels`."""
    context = sampler.context
    channels = context.estimate.log_gain.unbind(2)
    gain_range = torch.stack([dilate_square(channel, 2) + dilate_square(-channel, 2) for channel in channels], 2)
    tint = (gain_range + 0.01) / (average_channels(gain_range)[..., None] + 0.01)
    for strip in sampler.box.split_into_strips():
        outline, share = sampler.upsample_to_strip(corrections, strip).split(1, 2)
        factor = context.crop.window.upsample_to_image(tint, strip).mul_(outline).neg_().exp_()
        strip_pixels = pixels[strip.get_slices_in(context.region.box)]
        strip_pixels.add_(SRGB_OFFSET).mul_(factor).sub_(SRGB_OFFSET)
        strip_pixels.lerp_(context.crop.window.upsample_to_image(relit, strip), share.clamp(0, 1))
