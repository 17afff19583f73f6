"""The stages of a repainting: only the mask changes, and it receives grain but no texture from its surroundings."""

from dataclasses import replace

import torch
from torch import Tensor

from ..boxes import Box
from ..filters import compute_distance, compute_local_energy, gaussian_blur, smoothstep
from .color_correction import collect_drift_samples, subtract_drift
from .context import EditContext, EditEstimate, GridView, ImageRegion
from .estimation import create_repaint_estimate
from .types import Crop, CropPrediction

_FEATHER_WIDTH = 2
_GRAIN_MARGIN = 32
_MAX_GRAIN = 0.08
_CHROMA_GRAIN_SHARE = 0.3


def select_repainted_objects(crop: Crop, cell_size: float) -> ImageRegion:
    """Return the subject with a narrow feather around the mask. A soft mask stays soft."""
    objects = ImageRegion.from_subject(crop, margin=_FEATHER_WIDTH)
    feather = smoothstep(compute_distance(objects.hole > 0.5), _FEATHER_WIDTH + 0.5, 1)
    return replace(objects, hole=torch.maximum(objects.hole, feather))


def estimate_repaint(view: GridView, prediction: CropPrediction) -> EditEstimate:
    samples = collect_drift_samples(view, prediction.image)
    return create_repaint_estimate(view, subtract_drift(prediction.image, samples))


def get_grain_margin(box: Box) -> int:
    return _GRAIN_MARGIN


def keep_illumination(context: EditContext, pixels: Tensor) -> None:
    """Leave `pixels` as they are: a repainting relights nothing, and so leaves no outline."""


def fill_with_prediction(context: EditContext, pixels: Tensor) -> None:
    paste_fill(context, pixels)
    add_grain(context, pixels)


def paste_fill(context: EditContext, pixels: Tensor) -> None:
    """Blend the upsampled fill into the hole in the region's `pixels`."""
    objects = context.objects
    for strip in objects.box.split_into_strips():
        fill = context.crop.window.upsample_to_image(context.estimate.fill, strip)
        hole = objects.hole[strip.get_slices_in(objects.box)]
        pixels[strip.get_slices_in(context.region.box)].lerp_(fill, hole[..., None])


def add_grain(context: EditContext, pixels: Tensor) -> None:
    """Make the hole in the region's `pixels` as grainy as its surroundings."""
    surroundings = context.get_surroundings(_GRAIN_MARGIN)
    image = context.get_canvas_pixels(surroundings.box)
    grain = synthesize_grain(image, surroundings.hole, context.find_source_mask(surroundings))
    grain = grain[context.objects.box.get_slices_in(surroundings.box)]
    context.get_object_pixels(pixels).addcmul_(grain, compute_detail_weight(context.objects.hole))


def compute_detail_weight(hole: Tensor) -> Tensor:
    """Return the weight [h,w,1] of new detail. Textures add in energy, so a linear fade would leave a dull band."""
    return (1 - (1 - hole) ** 2).sqrt()[..., None]


def synthesize_grain(image: Tensor, hole: Tensor, source_mask: Tensor) -> Tensor:
    """Return the noise [h,w,3] that makes the `hole` [h,w] of `image` [h,w,3] as grainy as `source_mask` [h,w]."""
    if not (source_mask > 0.5).any() or not (hole > 0.5).any():
        return torch.zeros_like(image)
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(image.device)
    noise = noise.mean(2, keepdim=True).lerp(noise, _CHROMA_GRAIN_SHARE)
    # Medians measure the grain and ignore edges.
    image_energy = compute_local_energy(image - gaussian_blur(image, 1), 0)
    noise_energy = compute_local_energy(noise - gaussian_blur(noise, 1), 0)
    missing_energy = (image_energy[source_mask > 0.5].median() - image_energy[hole > 0.5].median()).clamp(min=0)
    return noise * (missing_energy / (noise_energy.median() + 1e-12)).sqrt().clamp(max=_MAX_GRAIN)
