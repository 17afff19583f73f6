"""Redraws a low-resolution repainting with the reference's own pixels.

The prediction gives the reference's position and illumination. A smooth warp is fitted to it, and the reference is
sampled through that warp at full resolution. A warp gives each cell its (x, y) in the reference, in [-1, 1].
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ...boxes import Box
from ...color import apply_log_gain, to_log
from ...filters import (
    blur_weighted,
    compute_distance,
    compute_gradient,
    gaussian_blur,
    inpaint_push_pull,
    resize_image,
    sample_grid,
    smoothstep,
)
from ...windows import Window

# A print may rotate, but its letters must keep their shape.
_LINEAR_PENALTY = 2.0
_SKEW_PENALTY = 40.0
_QUADRATIC_PENALTY = 40.0
_DISTANCE_WEIGHT = 0.05  # converts a cell's distance from the reference's object to a color difference
_FIT_SIGMAS = (3, 3, 3, 2, 2, 2, 1.3, 1.3, 0.8, 0.8, 0.8)  # the blur at each step of the fit, in cells
_MAX_LOG_GAIN = 0.1
_CONTRACTION = 0.08
_WHITE_THRESHOLD = 0.985


class _WarpFit(NamedTuple):
    cost: float
    warp: Tensor  # [n,n,2]
    colors: Tensor  # [h,w,3]: the reference at the prediction's resolution, extended beyond its object


def warp_reference(prediction: Tensor, coverage: Tensor, reference: Tensor, window: Window, box: Box) -> Tensor:
    """Return the pixels of `box` for a `prediction` [m,m,3] that painted `reference` [h,w,3] over `coverage` [n,n].

    A prediction in other colors than the reference's is only upsampled.
    """
    upsampled = window.upsample_to_image(prediction, box)
    interior = smoothstep(coverage, 0.6, 0.95)
    if interior.sum() < 4:
        return upsampled
    prediction = resize_image(prediction, *coverage.shape)
    # A much finer reference would alias.
    scale = min(2 * box.longer_side / min(reference.shape[:2]), 1)
    reference = resize_image(reference, *(max(round(length * scale), 2) for length in reference.shape[:2]))
    border = torch.cat([reference[0], reference[-1], reference[:, 0], reference[:, -1]])
    is_on_white = (border.amin(1) > _WHITE_THRESHOLD).float().mean() > 0.6
    alpha = _segment_from_white(reference) if is_on_white else torch.ones_like(reference[..., 0])
    initial_warps = _create_initial_warps(coverage, alpha, has_plain_border=bool(border.std(0).max() < 0.02))
    fits = [_fit_warp(prediction, interior, reference, alpha, warp) for warp in initial_warps]
    _, warp, colors = min(fits, key=lambda fit: fit.cost)

    # Contract the sampling grid to exclude the reference's border.
    contraction = _CONTRACTION if alpha.all() else _CONTRACTION / 3
    grid = window.upsample_to_image(warp.lerp(warp[interior > 0].mean(0), contraction), box)
    warped_colors = _sample_clamped(colors, warp)
    similarity = smoothstep((prediction - warped_colors)[interior > 0].mean(0).diff().abs().max(), 0.45, 0.3)
    log_gain = (to_log(prediction) - to_log(warped_colors)).mean(2, keepdim=True)
    log_gain = blur_weighted(log_gain, interior + 1e-6, Box.from_mask(interior).longer_side / 5)
    log_gain = log_gain.clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)
    on_object = _sample_clamped(smoothstep(gaussian_blur(alpha, 1.5), 0.5, 0.95)[..., None], grid)
    pixels = _sample_clamped(colors, grid).lerp_(_sample_clamped(reference, grid, "bicubic"), on_object)
    return upsampled.lerp_(apply_log_gain(pixels, window.upsample_to_image(log_gain, box)), similarity)


def _sample_clamped(values: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    return sample_grid(values, grid, mode, padding_mode="border")


def _segment_from_white(reference: Tensor) -> Tensor:
    """Return the object's mask [h,w] in a reference on white. Letters and lines are no object: their white is kept."""
    is_white = F.pad(reference.amin(2) > _WHITE_THRESHOLD, (1, 1, 1, 1), value=True)
    labels, _ = ndimage.label(is_white.cpu().numpy())
    is_background = (labels == labels[0, 0])[1:-1, 1:-1]
    # The object's outermost pixels are mixed with white.
    is_interior = ~ndimage.binary_dilation(is_background, iterations=2)
    areas = np.bincount(ndimage.label(is_interior)[0][is_interior], minlength=1)
    box = Box.from_mask(torch.from_numpy(~is_background).float())
    is_solid = areas.max() > max(0.7 * areas.sum(), 0.2 * box.height * box.width)
    alpha = torch.from_numpy(is_interior).to(reference)
    return alpha if is_solid else torch.ones_like(alpha)


def _compute_offsets(values: Tensor, box: Box) -> Tensor:
    """Return the (x, y) [n,n,2] of each cell of `values` [n,n,...] relative to the center of `box`."""
    centers = torch.arange(len(values), device=values.device) + 0.5
    return torch.stack(torch.meshgrid(centers, centers, indexing="xy"), 2) - centers.new_tensor(box.center[::-1])


def _create_initial_warps(coverage: Tensor, alpha: Tensor, has_plain_border: bool) -> list[Tensor]:
    """Return warps that map the mask's box to the object's or, unstretched, to all or the center of a full frame.

    If the reference has a plain border, the frame may also lie wholly inside the mask, since that border can extend.
    """
    mask_box = Box.from_mask(coverage)
    object_box = Box.from_mask(alpha)
    ratios = alpha.new_tensor([object_box.width / mask_box.width, object_box.height / mask_box.height])
    scales = [ratios]
    if alpha.all():
        scales = [ratios.min(), 0.7 * ratios.min()]
        if has_plain_border:
            scales.append(1.1 * ratios.max())
    offsets = _compute_offsets(coverage, mask_box)
    center = alpha.new_tensor(object_box.center[::-1])
    return [(offsets * scale + center) / alpha.new_tensor(alpha.shape[::-1]) * 2 - 1 for scale in scales]


def _create_regularizer(device: torch.device) -> Tensor:
    """Return the quadratic form [12,12] that penalizes the coefficients of 1, x, y, x², xy and y² in a warp."""
    skews = torch.zeros(2, 12, device=device)
    skews[0, 2] = 1
    skews[0, 5] = -1
    skews[1, 3:5] = 1
    return skews.new_tensor([_LINEAR_PENALTY] * 6 + [_QUADRATIC_PENALTY] * 6).diag() + _SKEW_PENALTY * skews.T @ skews


def _fit_warp(prediction: Tensor, interior: Tensor, reference: Tensor, alpha: Tensor, initial_warp: Tensor) -> _WarpFit:
    """Add a quadratic to `initial_warp`, by Gauss-Newton steps, until the warped reference matches the prediction."""
    steps = (initial_warp[1, 1] - initial_warp[0, 0]).tolist()[::-1]
    shape = [min(max(math.ceil(2 / step), 2), 4 * len(prediction)) for step in steps]
    small_alpha = resize_image(alpha, *shape).clamp(0, 1)
    colors = resize_image(reference * alpha[..., None], *shape) / small_alpha[..., None].clamp(min=1e-4)
    colors = inpaint_push_pull(colors, smoothstep(small_alpha / small_alpha.max(), 0.3, 0.8))
    distance = compute_distance(small_alpha > small_alpha.max() / 2).clamp(max=20)
    features = torch.cat([colors, _DISTANCE_WEIGHT * distance[..., None]], 2)

    box = Box.from_mask(interior)
    is_interior = interior > 0
    x, y = (_compute_offsets(prediction, box) / box.longer_side).unbind(2)
    terms = box.longer_side * torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], 2)
    coefficients = terms.new_zeros(12)
    cell_weights = interior[is_interior] / interior.sum()
    regularizer = _create_regularizer(terms.device)
    for sigma in _FIT_SIGMAS:
        blurred = gaussian_blur(features, sigma)
        target = F.pad(blur_weighted(prediction, interior, 0.8 * sigma)[is_interior], (0, 1))
        warp = initial_warp + terms @ coefficients.view(6, 2) * 2 / terms.new_tensor(shape[::-1])
        samples = _sample_clamped(torch.cat([blurred, *compute_gradient(blurred, dim=(1, 0))], 2), warp)
        values, *gradients = samples[is_interior].split(4, 1)
        residual = target - values
        cost = cell_weights @ residual.square().sum(1) * (1 + coefficients @ regularizer @ coefficients)
        # The illumination may differ.
        residual[:, :3] -= cell_weights @ residual[:, :3]
        # The larger the residual, the more the regularizer dominates.
        weights = cell_weights / (cell_weights @ residual.square().sum(1) + 1e-4)
        jacobian = (torch.stack(gradients, 2)[:, :, None] * terms[is_interior][:, None, :, None]).flatten(2)
        weighted_jacobian = (jacobian * weights[:, None, None]).flatten(0, 1).T
        gradient = weighted_jacobian @ residual.flatten() - regularizer @ coefficients
        hessian = weighted_jacobian @ jacobian.flatten(0, 1) + regularizer
        coefficients = coefficients + torch.linalg.solve(hessian, gradient)
    return _WarpFit(float(cost), warp, colors)
