"""Separates an object's effects from the noise in a prediction, on the grid."""

import numpy as np
import torch
from torch import Tensor

from ..filters import compute_distance, compute_local_energy, gaussian_blur, select_components, smoothstep

MIN_VISIBLE_CHANGE = 1.5 / 255
"""A smaller change is never an effect, however clean the prediction."""
MIN_DETACHED_CHANGE = 0.08
"""An effect that does not touch its object, such as a bird's shadow, must reach this change."""
_MAX_NOISE_SAMPLES = 8192
_MAX_NOISE_GROUPS = 8
_MIN_GROUP_SIZE = 256


def detect_effects(before: Tensor, after: Tensor, confidence: Tensor, object_mask: Tensor, prior: Tensor) -> Tensor:
    """Return the soft mask [n,n] of the differences between `before` and `after` [n,n,3] that the object causes.

    A difference counts if it exceeds the prediction's noise, and either connects to the boolean `object_mask` [n,n]
    or is strong and near it. `confidence` [n,n] weights the cells, and `prior` [n,n] multiplies their score.
    """
    base_sigma = max(len(before) / 256, 0.35)
    difference = (after - before) * confidence[..., None]
    sample_mask = confidence > 0.99
    if not sample_mask.any():
        return object_mask.float()
    score = torch.zeros_like(confidence)
    for sigma in (base_sigma, 3 * base_sigma):
        magnitude = compute_local_energy(gaussian_blur(difference, sigma), 0).sqrt()
        # An autoencoder's error grows with the local variance.
        local_variance = compute_shared_variance(before, after, 2 * sigma)
        noise = estimate_noise(magnitude**2, local_variance, sample_mask).sqrt()
        score = torch.maximum(score, magnitude / (3 * noise + MIN_VISIBLE_CHANGE))
    score *= prior

    distance = compute_distance(object_mask)
    object_size = float(object_mask.sum()) ** 0.5
    candidates = score > 1
    attached = select_components(candidates, distance <= 2 + 0.1 * object_size)
    attached = select_components(attached, score > 1.5)
    detached = select_components(candidates, distance <= 2.5 * object_size)
    detached = select_components(detached, (score > 3) & (magnitude > MIN_DETACHED_CHANGE))
    # A penumbra falls below the noise before it ends, so the mask extends beyond the detected cells.
    return smoothstep(compute_distance(attached | detached | object_mask), 1.5 + 5 * base_sigma, 0.7 + base_sigma)


def compute_shared_variance(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    """Return the smaller of the local variances [h,w] of two images [h,w,C]."""
    first_variance = compute_local_energy(first - gaussian_blur(first, sigma), sigma)
    return torch.minimum(first_variance, compute_local_energy(second - gaussian_blur(second, sigma), sigma))


def estimate_noise(energy: Tensor, local_variance: Tensor, sample_mask: Tensor) -> Tensor:
    """Return, for each cell, the median `energy` [h,w] of the `sample_mask` cells with a similar `local_variance`."""
    stride = max(int(sample_mask.sum()) // _MAX_NOISE_SAMPLES, 1)
    variances = local_variance[sample_mask][::stride].cpu()
    energies = energy[sample_mask][::stride].cpu()
    groups = variances.argsort().chunk(max(min(len(variances) // _MIN_GROUP_SIZE, _MAX_NOISE_GROUPS), 1))
    group_variances = [float(variances[group].median()) for group in groups]
    group_energies = [float(energies[group].median()) for group in groups]
    # Noise never falls as the variance rises: where it seems to, the smoother group contains the shadow.
    noise_levels = np.minimum.accumulate(group_energies[::-1])[::-1]
    return torch.from_numpy(np.interp(local_variance.cpu().numpy(), group_variances, noise_levels)).float().to(energy)
