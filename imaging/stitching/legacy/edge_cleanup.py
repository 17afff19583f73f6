"""Removes what an upsampled gain leaves of an effect: detail that is finer than a cell.

Unlike `outline_removal.py`, this works band by band, so it also follows an edge that the prediction misplaces.
"""

import math

import torch
from torch import Tensor

from ...color import apply_log_gain, to_log
from ...filters import (
    average_channels,
    blur_along_edges,
    build_pyramid,
    compute_local_energy,
    gaussian_blur,
    inpaint_push_pull,
    resize_bilinear,
    smoothstep,
)
from ..context import EditContext, RegionSampler

_MAX_SAMPLE_COUNT = 600_000
_NEGLIGIBLE_BOUND = 1e-3
"""Where the bound is lower, the detail is a sample of the clean texture."""
_ENERGY_MARGINS = (3.0, 4.0, 4.0)
"""The multiples of the typical energy above which detail is removed: along the edge, other luma, and chroma."""


def remove_outlines(context: EditContext, pixels: Tensor) -> None:
    """Remove the traces of removed shadows and reflections from the region's relit `pixels`, in place."""
    if context.view.cell_size == 1:
        return
    estimate = context.estimate
    region = context.region
    sampler = RegionSampler.from_box(context, region.box, _MAX_SAMPLE_COUNT)
    image = sampler.downsample_from_region(pixels)
    bound = _compute_residual_bound(estimate.background, estimate.log_gain, context.view.hole) * estimate.removal_share
    # Downsampling concentrates an outline's energy in fewer bands.
    bound *= min(sampler.step, 2) ** 2
    cleaned = _remove_edge_residuals(
        image,
        smooth_image=sampler.upsample_from_grid(apply_log_gain(estimate.background, estimate.log_gain)),
        log_gain=sampler.upsample_from_grid(estimate.log_gain.mean(2)),
        bound=sampler.upsample_from_grid(bound).clamp(min=0),
        ground_mask=sampler.compute_ground_mask(),
        cell_size=sampler.samples_per_cell,
    )
    cleaned = torch.where(sampler.downsample_from_region(region.alpha)[..., None] > 0, image, cleaned)
    # Detail finer than the samples is attenuated as much as their own finest band was.
    lumas = torch.stack([average_channels(cleaned), average_channels(image)], 2)
    energies = gaussian_blur((lumas - gaussian_blur(lumas, 1)).square_(), 1.5) + 1e-9
    kept = smoothstep(energies[..., :1] / energies[..., 1:], 0.05, 0.9)
    for strip in region.box.split_into_strips():
        strip_pixels = pixels[strip.get_slices_in(region.box)]
        strip_pixels.sub_(sampler.upsample_to_strip(image, strip)).mul_(sampler.upsample_to_strip(kept, strip))
        strip_pixels.add_(sampler.upsample_to_strip(cleaned, strip))


def _compute_residual_bound(background: Tensor, log_gain: Tensor, hole: Tensor) -> Tensor:
    """Return the largest energy [n,n] that a residual can have, from `background` and its `log_gain`, both [n,n,3].

    Residuals lie where the gain cancels an edge (a shadow's outline), where it darkens (a reflection's pattern), and
    next to `hole` [n,n] (the contact shadow, and what a tight mask missed).
    """
    log_image = to_log(background)
    image_detail = log_image - gaussian_blur(log_image, 1)
    gain_detail = log_gain - gaussian_blur(log_gain, 1)
    old_energy = compute_local_energy(image_detail, 1)
    new_energy = compute_local_energy(image_detail + gain_detail, 1)
    cancelled = torch.minimum(compute_local_energy(gain_detail, 1), 4 * (old_energy - new_energy)).clamp(min=0)
    # An edge that the gain only weakens belongs to the floor.
    cancelled *= (1 - new_energy / (old_energy + 1e-8)).clamp(min=0) ** 2
    return 4 * cancelled + 0.3 * compute_local_energy(log_gain.clamp(max=0), 0.7) + 0.1 * gaussian_blur(hole, 0.7) ** 2


def _remove_edge_residuals(
    image: Tensor, smooth_image: Tensor, log_gain: Tensor, bound: Tensor, ground_mask: Tensor, cell_size: float
) -> Tensor:
    """Return `image` [h,w,3] without the outline that a blurred gain leaves of a sharp shadow edge.

    Each band loses only the energy that exceeds the nearby texture's. The component along the shadow's edge is tested
    separately, since averaging along the edge reveals an outline that is fainter than the floor's grain.

    Args:
        smooth_image: [h,w,3], the same image as the model predicted it.
        log_gain: [h,w], the gain that was applied.
        bound: [h,w], from `_compute_residual_bound`.
        ground_mask: [h,w], 0 on objects.
    """
    depth = max(math.ceil(math.log2(cell_size)), 1)
    details = build_pyramid((to_log(image) - to_log(smooth_image)) * ground_mask[..., None], depth)
    guides = build_pyramid(torch.stack([log_gain, bound, ground_mask], 2), depth)
    residual = torch.zeros_like(details[-1])
    for level in reversed(range(depth + 1)):
        shape = details[level].shape[:2]
        band = details[level] - resize_bilinear(details[level + 1], *shape) if level < depth else details[level]
        residual = resize_bilinear(residual, *shape)
        level_gain, level_bound, level_ground = guides[level].unbind(2)
        is_clean = level_ground * smoothstep(level_bound, _NEGLIGIBLE_BOUND, _NEGLIGIBLE_BOUND / 4)
        luma = band.mean(2, keepdim=True)
        along_edge = blur_along_edges(luma[..., 0], level_gain - residual.mean(2), length=5, sigma=1.5)[..., None]
        components = (along_edge, luma - along_edge, band - luma)
        energies = torch.stack([compute_local_energy(component, 1.2) for component in components], 2) + 1e-9
        # A geometric mean, so that one textured spot nearby does not hide an outline on a plain floor.
        typical = inpaint_push_pull(energies.log(), is_clean, smoothing=8).exp()
        typical *= is_clean.any() * image.new_tensor(_ENERGY_MARGINS)
        shares = (1 - (typical / energies) ** 2).clamp_(min=0) * (level_bound[..., None] / energies).clamp(max=1)
        for component, share in zip(components, shares.split(1, 2), strict=True):
            residual = torch.addcmul(residual, component, share)
    return apply_log_gain(smooth_image.clamp(min=0), details[0] - residual)
