"""Applies the estimated change of illumination to the image at full resolution."""

from torch import Tensor

from ..color import apply_log_gain
from .context import EditContext
from .gain_denoising import compute_texture_gain


def relight_background(context: EditContext, pixels: Tensor) -> None:
    """Map the region's `pixels` to `gain * pixel + offset` in place, so that a surface keeps its own texture."""
    estimate = context.estimate
    window = context.crop.window
    region = context.region
    gain = compute_texture_gain(estimate.log_gain, estimate.removal_share)
    offset = apply_log_gain(estimate.background, estimate.log_gain) - gain * estimate.background
    for strip in region.box.split_into_strips():
        strip_pixels = pixels[strip.get_slices_in(region.box)]
        strip_pixels.mul_(window.upsample_to_image(gain, strip)).add_(window.upsample_to_image(offset, strip))
