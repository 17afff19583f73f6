"""Aligns an instruction model's output, which is shifted, zoomed and recolored as a whole, with its input."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..color import to_log
from ..filters import (
    average_channels,
    blur_weighted,
    dilate_square,
    gaussian_blur,
    make_identity_grid,
    resize_image,
    sample_grid,
    smoothstep,
)
from .color_correction import fit_robust_regression
from .types import Crop, CropPrediction

_SEARCH_SIZE = 64
_MAX_SHIFT_SHARE = 0.15
_REFINEMENT_SIZES = (64, 128, 256)
_ITERATIONS_PER_SIZE = 6
_CONTRAST_FLOOR = 1 / 255
_DAMPING = 1e-3
_MIN_DISPLACEMENT = 0.05
"""A smaller displacement, in pixels of the prediction, is not worth the blur of resampling."""
_BORDER_LOG_GAIN_RANGE = (0.05, 0.12)
_MIN_COLOR_SAMPLES = 64
_COLOR_RIDGE = (1e-9, 2e-5, 2e-5, 2e-5, 2e-5, 2e-5, 2e-5)


def register_prediction(crop: Crop, prediction: CropPrediction) -> CropPrediction:
    """Return `prediction` in the geometry and colors of `crop`, which are fitted away from the objects."""
    size = len(prediction.image)
    is_object = dilate_square(crop.remove_mask + crop.insert_mask, math.ceil(crop.window.size / 64)) > 0
    weight = crop.window.compute_visible_mask(crop.window.size, crop.image.device) * ~is_object
    transform = _estimate_transform(crop.image, prediction.image, weight)
    image = prediction.image
    is_inside = torch.ones_like(image[..., 0])
    if transform.abs().max() * size / 2 > _MIN_DISPLACEMENT:
        grid = _apply_transform(transform, make_identity_grid(image))
        image = sample_grid(image, grid, mode="bicubic", padding_mode="border")
        is_inside = (grid.abs().amax(2) <= 1).float()
        weight = weight * resize_image(is_inside, *weight.shape)
    image = _match_colors(image, crop.image, weight).clamp_(0, 1)
    image = _complete_border(image, resize_image(crop.image, size, size), is_inside)
    return replace(prediction, image=image, decoded_box=None, needs_registration=False)


def _complete_border(image: Tensor, original: Tensor, is_inside: Tensor) -> Tensor:
    """Fill the border of `image` [m,m,3] that the model shifted out of view, where `is_inside` [m,m] is 0.

    It takes the `original` pixels, unless the adjacent part was edited: at the photo's edge, a strip of the object or
    of its shadow would stay. There the repeated edge of `image` continues the edit.
    """
    if is_inside.all():
        return image
    sigma = len(image) / 200
    change = blur_weighted(to_log(image) - to_log(original), is_inside, sigma).abs().amax(2) * is_inside
    is_edited = smoothstep(change, *_BORDER_LOG_GAIN_RANGE)
    lost_width = max(int((is_inside.amax(axis) == 0).sum()) for axis in (0, 1))
    is_continued = gaussian_blur(dilate_square(is_edited, lost_width), sigma)
    border = original.lerp(gaussian_blur(image, sigma), is_continued[..., None])
    return border.lerp(image, is_inside[..., None])


def _apply_transform(transform: Tensor, grid: Tensor) -> Tensor:
    """Displace `grid` [n,n,2] by `transform` [4]: the x and y shifts, then the x and y zooms less 1."""
    return grid * (1 + transform[2:]) + transform[:2]


def _normalize_contrast(image: Tensor, size: int) -> Tensor:
    """Return the luma detail [size,size] of `image` at unit contrast, which recoloring and shadows barely change."""
    luma = gaussian_blur(resize_image(average_channels(image), size, size), 0.8)
    detail = luma - gaussian_blur(luma, 2.5)
    return detail / (gaussian_blur(detail.square(), 4).sqrt() + _CONTRAST_FLOOR)


def _estimate_transform(fixed: Tensor, moving: Tensor, weight: Tensor) -> Tensor:
    """Return the transform [4] at which `moving` matches `fixed` on the pixels with a `weight` [n,n] of 1."""
    identity = fixed.new_zeros(4)
    transform = torch.cat([_search_shift(fixed, moving, weight), identity[2:]])
    for size in _REFINEMENT_SIZES:
        target = _normalize_contrast(fixed, size)
        source = _normalize_contrast(moving, size)
        features = torch.stack([source, *torch.gradient(source, spacing=2 / size, dim=(1, 0))], 2)
        level_weight = resize_image(weight, size, size) > 0.99
        grid = make_identity_grid(target)
        for _ in range(_ITERATIONS_PER_SIZE):
            warped_grid = _apply_transform(transform, grid)
            samples = sample_grid(features, warped_grid)
            residual = target - samples[..., 0]
            # The edited area disagrees under every transform, so it is weighted down by its local error.
            local_error = gaussian_blur(residual.square(), 2)
            pixel_weight = (
                level_weight * (warped_grid.abs().amax(2) < 0.97) / (local_error + local_error.median() + 1e-4)
            )
            jacobian = torch.cat([samples[..., 1:], samples[..., 1:] * grid], 2).flatten(0, 1)
            weighted = jacobian.T * (pixel_weight / (pixel_weight.sum() + 1e-9)).flatten()
            damping = _DAMPING * size**2 * torch.eye(4, device=fixed.device)
            transform = transform + torch.linalg.solve(weighted @ jacobian + damping, weighted @ residual.flatten())

    def compute_error(candidate: Tensor) -> Tensor:
        warped = sample_grid(source[..., None], _apply_transform(candidate, grid))[..., 0]
        return ((target - warped).abs() * level_weight).sum()

    # On a plain backdrop there is nothing to align, and the fit follows noise or the edit itself.
    is_plausible = transform.abs().max() < 2 * _MAX_SHIFT_SHARE
    return transform if is_plausible and compute_error(transform) < 0.9 * compute_error(identity) else identity


def _search_shift(fixed: Tensor, moving: Tensor, weight: Tensor) -> Tensor:
    """Return the (x, y) shift, in grid units, with the highest cross-correlation."""
    target = _normalize_contrast(fixed, _SEARCH_SIZE) * resize_image(weight, _SEARCH_SIZE, _SEARCH_SIZE)
    shape = (2 * _SEARCH_SIZE, 2 * _SEARCH_SIZE)
    spectrum = torch.fft.rfft2(_normalize_contrast(moving, _SEARCH_SIZE), shape) * torch.fft.rfft2(target, shape).conj()
    radius = round(_MAX_SHIFT_SHARE * _SEARCH_SIZE)
    shifts = torch.arange(-radius, radius + 1, device=fixed.device)
    correlation = torch.fft.irfft2(spectrum, shape)[shifts[:, None], shifts]
    # Of equal peaks, as along a straight line or on a regular pattern, the nearest wins.
    correlation *= 1 - 0.2 * (shifts[:, None] ** 2 + shifts**2) / radius**2
    row, column = divmod(int(correlation.argmax()), len(shifts))
    return shifts[[column, row]] * (2 / _SEARCH_SIZE)


def _match_colors(image: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return `image` [m,m,3] under the quadratic color map that best matches `target` where `weight` [n,n] is 1."""
    is_sample = resize_image(weight, _SEARCH_SIZE, _SEARCH_SIZE) > 0.99
    if is_sample.sum() < _MIN_COLOR_SAMPLES:
        return image.clone()
    centered = image - image.mean((0, 1))
    terms = torch.cat([torch.ones_like(image[..., :1]), centered, centered.square()], 2)

    def collect_samples(values: Tensor) -> Tensor:
        return resize_image(values, _SEARCH_SIZE, _SEARCH_SIZE)[is_sample].cpu().double()

    design = collect_samples(terms)
    difference = collect_samples(target) - collect_samples(image)
    return image + terms @ fit_robust_regression(design, difference, design.new_tensor(_COLOR_RIDGE)).float().to(image)
