"""Fits the outline of a coarse mask to the edges of a full-size image."""

import torch
from torch import Tensor

from .boxes import Box, allocate_zeros
from .filters import blur_weighted, gaussian_blur, resample_image, sample_grid, smoothstep

_CELL_SUBDIVISION = 3
"""Color statistics are gathered on a grid this much finer than the coarse mask's."""
_MARGIN_CELLS = 5
_SOFT_LOGIT = 0.3
_PRIOR_SIGMA_CELLS = 0.6
_COLOR_SIGMA_CELLS = 1.2
_BAND_THRESHOLD = 0.04
"""Where the blurred mask is within this of 0 or 1, about a cell from the outline, color has no influence."""
_MIN_COLOR_VARIANCE = 3e-4
_VARIANCE_WEIGHT = 4
"""Color and the coarse mask count equally where the squared contrast is this many times the colors' variance."""
_BAND_CHUNK_SIZE = 1 << 19


def refine_mask_edges(logits: Tensor, image: Tensor) -> Tensor:
    """Return the alpha [H,W] of the region where `logits` [h,w], which span `image` [H,W,3], are positive.

    Near the outline, a pixel's alpha is its position between the local colors of object and background. Where those
    are alike or textured, it is the antialiased outline of `logits`.
    """
    height, width = image.shape[:2]
    alpha = allocate_zeros(height, width)
    cells = Box.from_mask(logits)
    if cells.is_empty:
        return alpha
    cell_height, cell_width = height / logits.shape[0], width / logits.shape[1]
    cells = cells.expand_by(_MARGIN_CELLS)
    box = Box.from_image(image) & Box(
        top=int(cells.top * cell_height),
        left=int(cells.left * cell_width),
        bottom=int(cells.bottom * cell_height) + 1,
        right=int(cells.right * cell_width) + 1,
    )
    cell_size = max(cell_height, cell_width, 1)
    grid_step = max(cell_size / _CELL_SUBDIVISION, 1)
    grid_shape = (max(round(box.height / grid_step), 1), max(round(box.width / grid_step), 1))
    step = (box.height / grid_shape[0], box.width / grid_shape[1])
    colors = resample_image(image, (box.top, box.left), step, grid_shape)
    grid_logits = resample_image(
        logits,
        (box.top / cell_height, box.left / cell_width),
        (step[0] / cell_height, step[1] / cell_width),
        grid_shape,
    )

    grid_cell_size = cell_size / grid_step
    region = smoothstep(grid_logits, -_SOFT_LOGIT, _SOFT_LOGIT)
    prior = gaussian_blur(region, _PRIOR_SIGMA_CELLS * grid_cell_size)
    moments = torch.cat([colors, colors.square().sum(2, keepdim=True)], dim=2)
    sigma = max(_COLOR_SIGMA_CELLS * grid_cell_size, 2)
    foreground = blur_weighted(moments, prior**8 * region, sigma)
    background = blur_weighted(moments, (1 - prior) ** 8 * (1 - region), sigma)
    statistics = torch.cat([foreground, background, gaussian_blur(region, 0.6)[..., None]], dim=2)

    result = alpha[box.slices]
    full_prior = resample_image(prior, (0, 0), (1 / step[0], 1 / step[1]), (box.height, box.width))
    result.copy_(full_prior > 0.5)
    band = ((full_prior > _BAND_THRESHOLD) & (full_prior < 1 - _BAND_THRESHOLD)).nonzero()
    for indices in band.split(_BAND_CHUNK_SIZE):
        rows, columns = indices.unbind(1)
        coordinates = (indices.flip(1) + 0.5) / torch.tensor([box.width, box.height]) * 2 - 1
        sampled = sample_grid(statistics, coordinates[None], padding_mode="border")[0]
        result[rows, columns] = _estimate_alpha(image[box.slices][rows, columns], sampled, full_prior[rows, columns])
    return alpha


def _estimate_alpha(colors: Tensor, statistics: Tensor, prior: Tensor) -> Tensor:
    """Return alpha [N] for `colors` [N,3]. `statistics` [N,9] are each side's mean and mean square, and the outline."""
    foreground, foreground_square, background, background_square, outline = statistics.split([3, 1, 3, 1, 1], dim=1)
    variance = (foreground_square + background_square)[:, 0] - (foreground.square() + background.square()).sum(1)
    axis = foreground - background
    contrast = axis.square().sum(1)
    projection = ((colors - background) * axis).sum(1) / contrast.clamp(min=1e-8)
    confidence = contrast / (contrast + _VARIANCE_WEIGHT * variance.clamp(min=_MIN_COLOR_VARIANCE))
    alpha = torch.lerp(outline[:, 0], projection.clamp(0, 1), confidence)
    # The bounds reach 0 and 1 at the band's borders, so that the result is continuous there.
    lower = smoothstep(prior, 1 - 3 * _BAND_THRESHOLD, 1 - _BAND_THRESHOLD) * outline[:, 0].ceil()
    upper = torch.maximum(smoothstep(prior, _BAND_THRESHOLD, 3 * _BAND_THRESHOLD), lower)
    return smoothstep(alpha, 0.1, 0.9).clamp(lower, upper)
