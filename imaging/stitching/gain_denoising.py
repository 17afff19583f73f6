"""Estimates the log gain between a crop and a noisy prediction, without the texture that the model altered."""

import math

import torch
from torch import Tensor

from ..boxes import Box
from ..color import apply_log_gain, to_log
from ..filters import compute_local_energy, compute_wiener_gain, denoise_total_variation, gaussian_blur
from .change_detection import compute_shared_variance, estimate_noise

_MAX_SHADOW_GAIN = 8.0
_MAX_REFLECTION_GAIN = 2.0
_MIN_NOISE_SAMPLES = 64
_LUMA_NOISE_MARGIN = 5.0
_CHROMA_NOISE_MARGIN = 2.5


def compute_texture_gain(log_gain: Tensor, removal_share: Tensor) -> Tensor:
    """Return the factor [n,n,3] by which `log_gain` [n,n,3] scales a surface's texture.

    A shadow scales the texture. A reflection adds light, and the sRGB curve then flattens the texture beneath it;
    treated as a gain, it would amplify the noise of a dark floor. `removal_share` [n,n] tells the two apart, since a
    removal brightens where it lifts a shadow and an insertion brightens where it adds a reflection.
    """
    shadow = log_gain.exp().clamp(max=_MAX_SHADOW_GAIN)
    reflection = (-log_gain).exp().clamp(max=_MAX_REFLECTION_GAIN)
    return torch.lerp(torch.minimum(shadow, reflection), torch.maximum(shadow, reflection), removal_share[..., None])


def denoise_log_gain(
    before: Tensor, after: Tensor, removal_share: Tensor, support: Tensor, unchanged_mask: Tensor
) -> Tensor:
    """Return the log gain [n,n,3] from `before` to `after` [n,n,3], in and around `support` [n,n].

    The boolean `unchanged_mask` [n,n] selects the cells that are used to estimate the noise.
    """
    size = len(before)
    area = (Box.from_mask(support).expand_by(size // 16) & Box.from_image(support)).slices
    log_gain = torch.zeros_like(before)
    if unchanged_mask[area].sum() < _MIN_NOISE_SAMPLES:
        log_gain[area] = to_log(after[area]) - to_log(before[area])
        return log_gain
    band_count = max(round(math.log2(size / 32)), 1)
    log_gain[area] = _shrink_bands(before[area], after[area], removal_share[area], unchanged_mask[area], band_count)
    return log_gain


def _shrink_bands(
    before: Tensor, after: Tensor, removal_share: Tensor, unchanged_mask: Tensor, band_count: int
) -> Tensor:
    """Estimate the shadow, then add each band of the remainder (a reflection) as far as it exceeds the noise."""
    log_gain = _estimate_shadow(before, after, unchanged_mask)
    before = apply_log_gain(before, log_gain)
    sigmas = [0.8 * 2**level for level in range(band_count)]
    old_levels = [to_log(gaussian_blur(before, sigma)) for sigma in (0, *sigmas)]
    new_levels = [to_log(gaussian_blur(after, sigma)) for sigma in (0, *sigmas)]
    log_gain = log_gain + new_levels[-1] - old_levels[-1]
    for level, sigma in reversed(list(enumerate(sigmas))):
        old_band = old_levels[level] - old_levels[level + 1]
        new_band = new_levels[level] - new_levels[level + 1]
        expected_band = old_band * compute_texture_gain(log_gain, removal_share) / log_gain.exp()
        local_variance = torch.minimum(
            compute_local_energy(expected_band, 2 * sigma), compute_local_energy(new_band, 2 * sigma)
        )
        log_gain += expected_band - old_band
        luma = (new_band - expected_band).mean(2, keepdim=True)
        chroma = new_band - expected_band - luma
        # The same noise is a far smaller ratio in a bright new reflection than on the dark floor around it.
        noise_scale = (-2 * log_gain.mean(2).clamp(min=0) * (1 - removal_share)).exp()
        for component, margin in ((luma, _LUMA_NOISE_MARGIN), (chroma, _CHROMA_NOISE_MARGIN)):
            energy = compute_local_energy(component, 1.5 * sigma)
            noise_energy = margin * noise_scale * estimate_noise(energy, local_variance, unchanged_mask)
            log_gain += component * compute_wiener_gain(energy, noise_energy)[..., None]
    return log_gain


def _estimate_shadow(before: Tensor, after: Tensor, unchanged_mask: Tensor) -> Tensor:
    """Return the part [h,w,3] of the log gain that is piecewise constant and has a single tint."""
    old_luma = to_log(before.mean(2, keepdim=True))
    new_luma = to_log(after.mean(2, keepdim=True))
    energy = compute_local_energy(gaussian_blur(new_luma - old_luma, 1), 2)
    noise = estimate_noise(energy, compute_shared_variance(old_luma, new_luma, 2), unchanged_mask).sqrt()
    luma_gain = denoise_total_variation((new_luma - old_luma)[..., 0], strength=7 * noise)[..., None]
    # Fit one tint for brightening and one for darkening. The fit also restores the contrast that denoising lost.
    signed_parts = torch.cat([luma_gain.clamp(min=0), luma_gain.clamp(max=0)], 2)
    design = gaussian_blur(signed_parts, 2).flatten(0, 1)
    relit = apply_log_gain(before, luma_gain)
    target = (to_log(gaussian_blur(after, 2)) - to_log(gaussian_blur(relit, 2))).flatten(0, 1)
    ridge = torch.eye(2, device=design.device)
    return luma_gain + signed_parts @ torch.linalg.solve(design.T @ design + ridge, design.T @ target)
