"""Resampling, smoothing and morphology of [H,W] and [H,W,C] tensors, on the tensor's own device."""

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

EIGHT_CONNECTED = np.ones((3, 3), dtype=bool)
_MAX_SOURCE_PIXELS = 1_000_000
_MAX_DIRECT_SIGMA = 3
_ROUND_TRIP_VARIANCE = 1.5
"""The variance, in pixels squared, of the blur that `downsample_2x` followed by bilinear upsampling causes."""


def resample_image(
    values: Tensor, origin: tuple[float, float], step: tuple[float, float], shape: tuple[int, int]
) -> Tensor:
    """Resample to a grid of `shape` cells of `step` source pixels, with its top left corner at `origin` (row, column).

    Downsampling averages by area, and upsampling is Catmull-Rom. The source's edge is replicated.
    """
    if min(step) > 1 and shape[0] > 1 and math.prod(shape) * math.prod(step) > _MAX_SOURCE_PIXELS:
        # `_apply_taps` copies a source that is not contiguous, so a large one is downsampled in halves.
        half = shape[0] // 2
        top = resample_image(values, origin, step, (half, shape[1]))
        bottom = resample_image(values, (origin[0] + half * step[0], origin[1]), step, (shape[0] - half, shape[1]))
        return torch.cat([top, bottom])
    planes = values if values.ndim == 3 else values[..., None]
    taps = [_compute_taps(origin[axis], step[axis], shape[axis], planes.shape[axis]) for axis in (0, 1)]
    planes = planes[tuple(slice(int(indices.min()), int(indices.max()) + 1) for indices, _ in taps)]
    # The horizontal pass needs a transpose, so it runs on the smaller of the two images.
    for axis in (0, 1) if step[0] >= 1 else (1, 0):
        indices, weights = taps[axis]
        planes = _apply_taps(planes, indices - indices.min(), weights, axis)
    return planes.reshape(*shape, *values.shape[2:]).contiguous()


def _compute_taps(origin: float, step: float, count: int, length: int) -> tuple[Tensor, Tensor]:
    """Return the source indices and weights, both [count,taps], along one axis. They need float64, so the CPU."""
    start = origin + step * np.arange(count)[:, None]
    if step >= 1:
        indices = np.floor(start) + np.arange(math.ceil(step) + 1)
        weights = (np.minimum(indices + 1, start + step) - np.maximum(indices, start)).clip(min=0) / step
    else:
        center = start + step / 2 - 0.5
        indices = np.floor(center) + np.arange(-1, 3)
        offset = np.abs(indices - center)
        inner_lobe = (1.5 * offset - 2.5) * offset * offset + 1
        outer_lobe = ((2.5 - 0.5 * offset) * offset - 4) * offset + 2
        weights = np.where(offset < 1, inner_lobe, outer_lobe)
    return torch.from_numpy(indices).long().clamp(0, length - 1), torch.from_numpy(weights).float()


def _apply_taps(values: Tensor, indices: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Replace each line along `axis` by a weighted sum of lines. `embedding_bag` gathers and sums in one pass."""
    lines = values.transpose(0, axis)
    sums = F.embedding_bag(
        indices.to(values.device), lines.flatten(1).contiguous(), per_sample_weights=weights.to(values), mode="sum"
    )
    return sums.unflatten(1, lines.shape[1:]).transpose(0, axis)


def resize_image(values: Tensor, height: int, width: int) -> Tensor:
    """Resize with `resample_image`. The input itself is returned if it has that size."""
    if values.shape[:2] == (height, width):
        return values
    step = (values.shape[0] / height, values.shape[1] / width)
    return resample_image(values, origin=(0, 0), step=step, shape=(height, width))


def resize_bilinear(values: Tensor, height: int, width: int) -> Tensor:
    """Resize bilinearly, with antialiasing. Unlike `resize_image`, this never overshoots."""
    planes = values.reshape(1, *values.shape[:2], -1).permute(0, 3, 1, 2)
    planes = F.interpolate(planes, (height, width), mode="bilinear", antialias=height < values.shape[0])
    return planes[0].permute(1, 2, 0).reshape(height, width, *values.shape[2:])


def sample_grid(values: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros") -> Tensor:
    """Sample `values` [H,W,C] at `grid` [h,w,2], which holds (x, y) in [-1, 1]."""
    planes = F.grid_sample(values.permute(2, 0, 1)[None], grid[None], mode, padding_mode, align_corners=False)
    return planes[0].permute(1, 2, 0)


def make_identity_grid(values: Tensor) -> Tensor:
    """Return the grid [H,W,2] with which `sample_grid` reproduces `values` [H,W,...]."""
    identity = torch.eye(2, 3, device=values.device)[None]
    return F.affine_grid(identity, [1, 1, *values.shape[:2]], align_corners=False)[0]


def downsample_2x(values: Tensor) -> Tensor:
    """Return the next level of a pyramid."""
    return resize_bilinear(values, (values.shape[0] + 1) // 2, (values.shape[1] + 1) // 2)


def build_pyramid(values: Tensor, depth: int) -> list[Tensor]:
    """Return `values` followed by `depth` successive halvings."""
    levels = [values]
    for _ in range(depth):
        levels.append(downsample_2x(levels[-1]))
    return levels


def gaussian_blur(values: Tensor, sigma: float) -> Tensor:
    """Blur with mirrored borders. A wide blur runs on a coarser grid, so the cost does not grow with `sigma`."""
    if sigma >= _MAX_DIRECT_SIGMA and min(values.shape[:2]) >= 8:
        coarse = gaussian_blur(downsample_2x(values), math.sqrt(sigma**2 - _ROUND_TRIP_VARIANCE) / 2)
        return resize_bilinear(coarse, *values.shape[:2])
    if sigma == 0 or not values.numel():
        return values.clone()
    for axis in (1, 0):
        values = _apply_taps(values, *_compute_gaussian_taps(sigma, values.shape[axis], values.device), axis)
    return values


@lru_cache(maxsize=64)
def _compute_gaussian_taps(sigma: float, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the source indices and weights, both [length,taps], of a Gaussian truncated at 3 `sigma`."""
    radius = int(3 * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    padded = np.pad(np.arange(length), radius, mode="symmetric")
    indices = padded[np.arange(length)[:, None] + np.arange(len(kernel))]
    weights = np.tile(kernel / kernel.sum(), (length, 1))
    # An inference tensor in the cache would break a later call that records gradients.
    with torch.inference_mode(False):
        return torch.from_numpy(indices).to(device), torch.from_numpy(weights).float().to(device)


def blur_weighted(values: Tensor, weight: Tensor, sigma: float) -> Tensor:
    """Blur `values` [H,W,C] by normalized convolution, each pixel counting by its `weight` [H,W]."""
    total_weight = gaussian_blur(weight, sigma).clamp_(min=1e-9)
    return gaussian_blur(values * weight[..., None], sigma).div_(total_weight[..., None])


def blur_along_edges(values: Tensor, guide: Tensor, length: float, sigma: float) -> Tensor:
    """Average `values` [H,W] over `length` pixels each way along the edges that `guide` [H,W] has at scale `sigma`."""
    if min(values.shape) < 2:
        return values
    return average_along_tangent(values, compute_structure_vector(guide, sigma), length, samples_per_side=3)


def compute_gradient(values: Tensor, dim: tuple[int, ...] = (0, 1)) -> list[Tensor]:
    """`torch.gradient` along each of `dim`, but zero along an axis of length 1, where that raises."""
    return [torch.gradient(values, dim=axis)[0] if values.shape[axis] > 1 else torch.zeros_like(values) for axis in dim]


def compute_structure_vector(values: Tensor, sigma: float) -> Tensor:
    """Return the smoothed gradient [H,W,2] of `values` [H,W] at twice its angle, so that a line's two sides agree."""
    dy, dx = compute_gradient(values)
    return gaussian_blur(torch.stack([dx**2 - dy**2, 2 * dx * dy], 2), sigma)


def average_along_tangent(values: Tensor, structure_vector: Tensor, length: float, samples_per_side: int) -> Tensor:
    """Average `values` [H,W] over `length` pixels each way, across the gradient in `structure_vector` [H,W,2]."""
    angle = torch.atan2(structure_vector[..., 1], structure_vector[..., 0]) / 2
    height, width = values.shape
    tangent = torch.stack([-angle.sin() / width, angle.cos() / height], 2) * (2 * length / samples_per_side)
    centers = make_identity_grid(values)
    total = values.clone()
    for index in (*range(-samples_per_side, 0), *range(1, samples_per_side + 1)):
        total += sample_grid(values[..., None], centers.add(tangent, alpha=index), padding_mode="border")[..., 0]
    return total / (2 * samples_per_side + 1)


def denoise_total_variation(values: Tensor, strength: Tensor, step_count: int = 50) -> Tensor:
    """Remove ripples below `strength` [H,W] from `values` [H,W], and keep long edges sharp.

    This is the accelerated dual projection of Beck and Teboulle (2009).
    """

    def compute_primal(dual: Tensor) -> Tensor:
        primal = values + dual[0] + dual[1]
        primal[1:] -= dual[0, :-1]
        primal[:, 1:] -= dual[1, :, :-1]
        return primal

    dual = values.new_zeros(2, *values.shape)
    lookahead = torch.zeros_like(dual)
    strength = strength.clamp(min=1e-9)
    for step in range(step_count):
        primal = compute_primal(lookahead)
        lookahead[0, :-1].add_(primal.diff(dim=0), alpha=1 / 8)
        lookahead[1, :, :-1].add_(primal.diff(dim=1), alpha=1 / 8)
        norm = (lookahead[0] ** 2).addcmul_(lookahead[1], lookahead[1]).sqrt_()
        lookahead *= (strength / norm).clamp_(max=1)
        dual, lookahead = lookahead, dual.lerp_(lookahead, 1 + step / (step + 3))
    return compute_primal(dual)


def inpaint_push_pull(values: Tensor, confidence: Tensor, smoothing: float = 1) -> Tensor:
    """Keep `values` [H,W,C] where `confidence` [H,W] is 1, and extend them smoothly to where it is 0.

    With `smoothing` of 2 or more, the kept values are also averaged over about that many pixels. The result is zero
    if `confidence` is zero everywhere.
    """
    confidence = confidence[..., None]
    if max(values.shape[:2]) == 1:
        return values * (confidence > 0)
    weight = downsample_2x(confidence)
    coarse = downsample_2x(values * confidence) / weight.clamp(min=1e-12)
    coarse = inpaint_push_pull(coarse, (2 * weight[..., 0]).clamp(max=1), smoothing / 2)
    coarse = resize_bilinear(coarse, *values.shape[:2])
    return coarse if smoothing >= 2 else torch.lerp(coarse, values, confidence)


def compute_distance(region: Tensor) -> Tensor:
    """Return each pixel's Euclidean distance to the boolean `region` [H,W]; more than H and W if it is empty."""
    if not region.any():
        return torch.full(region.shape, 4.0 * max(region.shape), device=region.device)
    return torch.from_numpy(ndimage.distance_transform_edt(~region.cpu().numpy())).float().to(region.device)


def dilate_square(mask: Tensor, radius: int) -> Tensor:
    """Return the maximum of `mask` [H,W], float or boolean, over a square of side 2 `radius` + 1."""
    for axis in (0, 1):
        length = mask.shape[axis]
        reach = 0
        while reach < min(radius, length - 1):
            shift = min(reach + 1, radius - reach, length - 1)
            source = mask
            mask = source.clone()
            for target_start, source_start in ((0, shift), (shift, 0)):
                target = mask.narrow(axis, target_start, length - shift)
                torch.maximum(target, source.narrow(axis, source_start, length - shift), out=target)
            reach += shift
    return mask


def label_components(region: Tensor) -> tuple[Tensor, int]:
    """Label the 8-connected components of the boolean `region` [H,W] from 1. Return the labels and their count."""
    labels, count = ndimage.label(region.cpu().numpy(), EIGHT_CONNECTED)
    return torch.from_numpy(labels).to(region.device), count


def select_components(region: Tensor, seeds: Tensor) -> Tensor:
    """Return the 8-connected components of `region` that overlap `seeds`. All three are boolean [H,W]."""
    labels, count = label_components(region)
    is_selected = region.new_zeros(count + 1)
    is_selected[labels[seeds & region]] = True
    return is_selected[labels]


def smoothstep(values: Tensor, zero: float, one: float) -> Tensor:
    """Return a smooth step that is exactly 0 at and beyond `zero`, and exactly 1 at and beyond `one`."""
    position = ((values - zero) / (one - zero)).clamp_(0, 1)
    return position * position * (3 - 2 * position)


def average_channels(values: Tensor) -> Tensor:
    """Return the mean [...] of `values` [...,C]. A matrix product is several times faster than `mean` on this axis."""
    return values @ values.new_full(values.shape[-1:], 1 / values.shape[-1])


def compute_local_energy(values: Tensor, sigma: float) -> Tensor:
    """Return the local mean square [H,W] of `values` [H,W,C]."""
    return gaussian_blur(average_channels(values.square()), sigma)


def compute_wiener_gain(energy: Tensor, noise_energy: Tensor) -> Tensor:
    """Return the share of `energy` that `noise_energy` does not account for."""
    return (1 - noise_energy / (energy + 1e-12)).clamp_(min=0)
