"""Estimates the faint silhouette of a removed object in a prediction. On a plain backdrop, 2/255 is visible."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from ...boxes import Box
from ...filters import compute_distance, inpaint_push_pull, resize_image, smoothstep

_REPAINTED_MARGIN = 2.5
"""The number of cells around the hole that the model may have repainted too."""
_MAX_BACKDROP_SLOPE = 0.008
"""The largest change of a plain backdrop from one cell to the next."""


def estimate_fill_residual(prediction: Tensor, hole: Tensor, inserted: Tensor) -> Tensor:
    """Return what to subtract from `prediction` [m,m,3] in and around `hole`, but not on `inserted`; both are [n,n].

    Where the surroundings are plain, the weak gradients belong to the silhouette, and Poisson's equation integrates
    them. Strong gradients are kept: they are a table's edge, or something that the model meant to paint.
    """
    distance = compute_distance(hole > 0)
    is_unknown = (distance <= _REPAINTED_MARGIN) & (compute_distance(inserted > 0) > 1)
    if is_unknown.all() or not is_unknown.any():
        return torch.zeros_like(prediction)
    image = resize_image(prediction, *hole.shape)
    gradients = torch.stack([image.diff(dim=0), image.diff(dim=1).transpose(0, 1)])
    magnitudes = gradients.abs().amax(3)
    vertical, horizontal = F.pad(magnitudes, (0, 0, 0, 1)).clamp(max=0.02)
    activity = inpaint_push_pull(((vertical + horizontal.T) / 2)[..., None], (~is_unknown).float(), smoothing=2)
    is_plain = smoothstep(activity[..., 0], 0.012, 0.007)
    is_weak = smoothstep(magnitudes, 0.08, 0.04) * torch.stack([is_plain[1:], is_plain.T[1:]])
    ring = (distance > _REPAINTED_MARGIN) & (distance < 3 * _REPAINTED_MARGIN)
    crossing = torch.stack([_find_crossing_gradient(gradients[0], ring), _find_crossing_gradient(gradients[1], ring.T)])
    # Subtract gradients that continue on both sides of the hole, but add no more than a slope: the tops of two
    # neighbors look the same as a horizon.
    lower_limit = gradients.clamp(max=0) - _MAX_BACKDROP_SLOPE
    upper_limit = gradients.clamp(min=0) + _MAX_BACKDROP_SLOPE
    gradients -= crossing.clamp(lower_limit, upper_limit)
    residual = torch.zeros_like(image)
    residual[is_unknown] = _integrate_gradients(gradients * is_weak[..., None], is_unknown)
    return resize_image(residual, *prediction.shape[:2])


def _find_crossing_gradient(gradients: Tensor, ring: Tensor) -> Tensor:
    """Return the vertical gradient [n-1,1,3] of each row that the boolean `ring` [n,n] has on both sides."""
    is_left = torch.arange(len(ring), device=ring.device) < Box.from_mask(ring.float()).center[1]
    means = []
    for is_on_side in (is_left, ~is_left):
        side = (ring[1:] & ring[:-1] & is_on_side)[..., None]
        means.append((gradients * side).sum(1, keepdim=True) / side.sum(1, keepdim=True).clamp(min=1))
    return torch.stack([*means, torch.zeros_like(means[0])]).median(0).values


def _integrate_gradients(gradients: Tensor, is_unknown: Tensor) -> Tensor:
    """Return the values [k,3] of the `is_unknown` [n,n] cells that best fit `gradients` [2,n-1,n,3]; the rest are 0."""
    size = len(is_unknown)
    selection = is_unknown.cpu().numpy()
    indices = np.arange(size**2).reshape(size, size)
    difference = sparse.diags([-1.0, 1.0], [0, 1], (size - 1, size))
    vertical = sparse.kron(difference, sparse.identity(size), "csc")
    operator = sparse.vstack([vertical[:, indices[selection]], vertical[:, indices.T[selection]]])
    divergence = operator.T @ gradients.flatten(0, 2).cpu().double().numpy()
    return torch.from_numpy(splu((operator.T @ operator).tocsc()).solve(divergence)).float().to(gradients.device)
