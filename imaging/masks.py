"""Mask normalization: separates what the user marked from background level, noise and glow."""

from collections.abc import Iterable
from typing import Literal, get_args

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .boxes import Box, allocate_zeros, copy_to_box
from .specks import MAX_SPECK_AREA, remove_noise_specks
from .validation import resize_mask, to_2d_mask, to_mask_batch

type MaskPolarity = Literal["auto", "object", "background"]
"""What is white in a mask."""
MASK_POLARITIES: tuple[MaskPolarity, ...] = get_args(MaskPolarity.__value__)

MASK_NOISE = 0.06
"""Values this close to 0 or 1 are compression noise, or a brush that is not quite opaque."""
MIN_STROKE_LEVEL = 0.2
"""A fainter region needs other evidence to count as marked: a label's constant value, or a distinct background."""
MIN_SOFT_STROKE_LEVEL = 0.35
"""A fainter region without an edge, beside an opaque one, is haze."""
CORE_LEVEL = 0.75
"""Values from here up are certainly marked. A glow around a hard edge does not reach it."""
MIN_EDGE_STEP = 0.15
"""A translucent stroke rises by at least this within two pixels of its outline. A glow does not."""
_CERTAIN_EDGE_STEP = 0.24
_HARD_EDGE_THRESHOLDS = (0.87, 0.68, 0.5)  # above a strong glow, between a glow and ringing, and between ringing
_HARD_EDGE_MARGIN = 0.07
_MAX_HARD_EDGE_SHARE = 0.04  # an outline that is antialiased over one pixel has about twice _HARD_EDGE_MARGIN
_MIN_HARD_INNER_LEVEL = 0.92
_MAX_HARD_OUTER_LEVEL = 0.6
_MAX_OUTLINE_SHARE = 0.85
_NOISE_SIGMAS = 6.5  # Gaussian noise stays below this over 200 megapixels
_MIN_BACKGROUND_SHARE = 0.1
_SMOOTHING_SIZE = 5
_MAX_SAMPLED_ROWS = 256
_EIGHT_NEIGHBORS = np.ones((3, 3), dtype=bool)


def validate_polarity(mask_marks: str) -> None:
    if mask_marks not in MASK_POLARITIES:
        raise ValueError(f"mask_marks must be 'auto', 'object' or 'background', got {mask_marks!r}.")


def denoise_mask(mask: Tensor) -> Tensor:
    """Snap the values within `MASK_NOISE` of 0 and 1, and keep the fractions between."""
    return mask.masked_fill(mask <= MASK_NOISE, 0).masked_fill_(mask >= 1 - MASK_NOISE, 1)


def normalize_mask(mask: Tensor, image: Tensor) -> Tensor:
    """One mask as float32 [H,W] at the size of `image` [H,W,C]: 0 on the background and up to 1 on what is marked.

    An empty mask may have any size, because Load Image gives 64×64 zeros when nothing is painted.
    """
    frame = Box.from_image(image)
    mask = normalize_levels(to_2d_mask(mask))
    if mask.max() == 0:
        return allocate_zeros(frame.height, frame.width)
    mask_frame = Box.from_image(mask)
    box = Box.from_mask(mask).expand_by(1) & mask_frame
    marked = remove_noise_specks(mask[box.slices], box, mask_frame, image)
    peak = float(marked.max())
    if 0 < peak < 1:
        marked = denoise_mask(marked / peak)
    mask = copy_to_box(_remove_glow(marked), box, mask_frame)
    if mask_frame == frame:
        return mask
    return denoise_mask(resize_mask(mask, frame.height, frame.width))


def normalize_levels(mask: Tensor) -> Tensor:
    """Map the background level of `mask` [H,W] to 0 and its object level to 1. All zeros if it holds only noise."""
    minimum, maximum = (float(value) for value in mask.aminmax())
    if minimum > 0.5 and maximum - minimum < MIN_STROKE_LEVEL:
        return torch.ones_like(mask)
    if minimum == maximum:
        return allocate_zeros(*mask.shape)

    rows = mask[:: -(-len(mask) // _MAX_SAMPLED_ROWS)].numpy()
    is_background = rows < (minimum + maximum) / 2
    background_level = minimum
    noise_sigma = 0.0
    # In a mask that nearly fills the image, the few dark pixels are its soft edge, and say nothing about noise.
    if is_background.mean() > _MIN_BACKGROUND_SHARE:
        background_level = float(np.quantile(rows[is_background], 0.1))
        noise_sigma = _estimate_noise_sigma(rows, is_background, maximum - minimum)
    contrast = maximum - background_level
    if noise_sigma > contrast / (2 * _NOISE_SIGMAS):
        return _segment_noisy_mask(mask, noise_sigma)
    if contrast < MIN_STROKE_LEVEL:
        if minimum == 0 and _is_label_image(mask):
            return (mask > 0).float()
        if contrast <= MASK_NOISE or not _has_distinct_background(rows, minimum, maximum):
            return allocate_zeros(*mask.shape)

    # Within MASK_NOISE of 0 and 1, the levels are left alone, so that soft edges keep their exact values.
    black_level = background_level + _NOISE_SIGMAS * noise_sigma
    if black_level <= MASK_NOISE * maximum:
        black_level = 0.0
    white_level = 1.0 if maximum >= 1 - MASK_NOISE else maximum
    if noise_sigma > 0:
        white_level = maximum - 0.75 * _NOISE_SIGMAS * noise_sigma
    box = Box.from_mask(mask, black_level)
    levels = denoise_mask((mask[box.slices] - black_level).div_(white_level - black_level))
    return copy_to_box(levels, box, Box.from_image(mask))


def _estimate_noise_sigma(rows: np.ndarray, is_background: np.ndarray, value_range: float) -> float:
    """The noise's standard deviation, from differences of horizontal neighbors. Edges and salt are too few to count."""
    differences = np.abs(np.diff(rows, axis=1))
    if differences.size < _SMOOTHING_SIZE**4:
        return 0.0
    if value_range >= MIN_STROKE_LEVEL:
        # In a mask of full contrast, a dense pattern such as a fence must not pass for noise.
        differences = differences[is_background[:, 1:] & is_background[:, :-1]]
    upper_quartile_in_sigmas = 1.63
    return float(np.quantile(differences, 0.75)) / upper_quartile_in_sigmas if differences.size else 0.0


def _segment_noisy_mask(mask: Tensor, noise_sigma: float) -> Tensor:
    """Threshold a mask whose single pixels do not tell object from noise. All zeros if local means do not either."""
    smoothed = ndimage.uniform_filter(mask.numpy(), _SMOOTHING_SIZE, mode="wrap")
    background_level = float(np.quantile(smoothed[::_SMOOTHING_SIZE, ::_SMOOTHING_SIZE], 0.1))
    contrast = float(smoothed.max()) - background_level
    if contrast < max(2 * _NOISE_SIGMAS * noise_sigma / _SMOOTHING_SIZE, MIN_STROKE_LEVEL):
        return allocate_zeros(*mask.shape)
    is_marked = ndimage.median_filter(mask.numpy() > background_level + contrast / 2, 3)
    return torch.from_numpy(is_marked).float()


def _has_distinct_background(rows: np.ndarray, minimum: float, maximum: float) -> bool:
    """Whether most values are exactly `minimum`, or the values form two clusters. Smooth noise does neither."""
    counts, _ = np.histogram(rows, bins=3, range=(minimum, maximum))
    return bool((rows == minimum).mean() >= 0.5 or counts[1] < min(counts[0], counts[2]) / 4)


def _is_label_image(mask: Tensor) -> bool:
    """Whether most nonzero pixels equal the maximum of their connected component, as class and instance labels do."""
    values = mask[Box.from_mask(mask).slices].numpy()
    labels, component_count = ndimage.label(values > 0, _EIGHT_NEIGHBORS)
    is_marked = labels > 0
    maxima = _get_component_maxima(values[is_marked], labels[is_marked], component_count)
    return bool((values[is_marked] == maxima[labels[is_marked]]).mean() > 0.5)


def _get_component_maxima(values: np.ndarray, labels: np.ndarray, component_count: int) -> np.ndarray:
    maxima = np.zeros(component_count + 1, dtype=np.float32)
    np.maximum.at(maxima, labels, values)
    return maxima


def _remove_glow(mask: Tensor) -> Tensor:
    """Drop the faint areas of `mask` [h,w] that are neither the feathered edge of its core nor strokes of their own.

    A hard-edged core has no feather, so all glow and JPEG ringing go, and the binary mask is restored exactly.
    """
    values = mask.numpy()
    is_core = values >= CORE_LEVEL
    if not (is_core.any() and ((values > 0) & (values < 1)).any()):
        return mask
    if (is_hard_core := _find_hard_core(values)) is not None:
        glow = _find_glow(values, is_hard_core)
        return torch.from_numpy(np.where(is_hard_core, 1, values - glow))

    # A feathered edge takes at most four times as far to fall from CORE_LEVEL to 0 as from 1 to CORE_LEVEL.
    perimeter = np.count_nonzero(np.diff(is_core, axis=0)) + np.count_nonzero(np.diff(is_core, axis=1))
    feather_radius = round(4 * np.count_nonzero(is_core & (values < 1)) / max(int(perimeter), 1)) + 2
    glow = _find_glow(values, ndimage.maximum_filter(is_core, 2 * feather_radius + 1))
    if not glow.any():
        return mask
    # The glow also lies under the core's edge. Subtracting its nearby level restores that edge.
    glow_level = torch.from_numpy(ndimage.maximum_filter(glow, 2 * feather_radius + 3))
    return denoise_mask((mask - glow_level) / (1 - glow_level))


def _find_hard_core(values: np.ndarray) -> np.ndarray | None:
    """The region of `values` [h,w] whose outline is a step amid glow or ringing. None if its outline is soft."""
    best_region = None
    best_share = _MAX_HARD_EDGE_SHARE
    for threshold in _HARD_EDGE_THRESHOLDS:
        inner, outer = _read_outline_pairs(values, threshold)
        if not len(inner) or inner.mean() < _MIN_HARD_INNER_LEVEL or outer.mean() > _MAX_HARD_OUTER_LEVEL:
            continue
        # Along an antialiased outline every level occurs. A step skips the levels around some threshold.
        share = float((np.minimum(inner - threshold, threshold - outer) < _HARD_EDGE_MARGIN).mean())
        if share < best_share:
            best_region = values >= threshold
            best_share = share
    if best_region is None:
        return None
    # Antialiasing with few levels skips some too, but it has no fractions away from the outline.
    is_outline = ndimage.maximum_filter(best_region, 3) & ~ndimage.minimum_filter(best_region, 3)
    return best_region if is_outline[(values > 0) & (values < 1)].mean() < _MAX_OUTLINE_SHARE else None


def _read_outline_pairs(values: np.ndarray, threshold: float) -> np.ndarray:
    """The higher and the lower value [2,N] of the adjacent pixels of `values` [h,w] that lie across `threshold`."""
    pairs = []
    for first, second in ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1])):
        is_crossing = (first >= threshold) != (second >= threshold)
        pairs.append(np.stack([first[is_crossing], second[is_crossing]]))
    return np.sort(np.concatenate(pairs, 1), 0)[::-1]


def _find_glow(values: np.ndarray, is_object: np.ndarray) -> np.ndarray:
    """The part of `values` [h,w] outside `is_object` that is not a translucent stroke, and 0 elsewhere."""
    is_candidate = (values > 0) & ~is_object
    if not is_candidate.any():
        return np.zeros_like(values)
    labels, component_count = ndimage.label(is_candidate, _EIGHT_NEIGHBORS)

    def sum_components(selection: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(labels[selection], None if weights is None else weights[selection], component_count + 1)

    peaks = _get_component_maxima(values[is_candidate], labels[is_candidate], component_count)
    is_attached = sum_components(ndimage.maximum_filter(is_object, 3)) > 0
    is_outline = is_candidate & ndimage.maximum_filter(values == 0, 3)
    edge_steps = ndimage.maximum_filter(values * is_candidate, 5)
    # A narrow glow has a steep outline too, but it keeps rising towards the object.
    min_steps = np.where(is_attached, (2 / 3 * peaks).clip(MIN_EDGE_STEP, _CERTAIN_EDGE_STEP), MIN_EDGE_STEP)
    is_sharp = sum_components(is_outline, edge_steps) > min_steps * sum_components(is_outline)
    areas = sum_components(is_candidate)
    # JPEG ringing is sharp too, but it is faint on average, or comes in single pixels.
    is_solid = (sum_components(is_candidate, values) > MIN_EDGE_STEP * areas) & (areas > MAX_SPECK_AREA)
    is_strong = peaks >= MIN_SOFT_STROKE_LEVEL
    is_stroke = (is_sharp & is_solid & (peaks >= MIN_STROKE_LEVEL)) | (is_strong & ~is_attached)
    return values * (is_candidate & ~is_stroke[labels])


def merge_masks(masks: Tensor | Iterable[Tensor]) -> Tensor:
    """The union [H,W] of a batch or a sequence of masks, each with its own levels, at the size of the largest."""
    normalized = [normalize_levels(to_2d_mask(mask)) for mask in _iterate_masks(masks)]
    if not normalized:
        raise ValueError("mask is an empty list. Pass at least one mask.")
    marked = [mask for mask in normalized if mask.any()] or normalized[:1]
    merged = torch.zeros_like(max(marked, key=Tensor.numel))
    for mask in marked:
        torch.maximum(merged, resize_mask(mask, *merged.shape), out=merged)
    return merged


def _iterate_masks(masks: Tensor | Iterable[Tensor]) -> Iterable[Tensor]:
    return to_mask_batch(masks) if isinstance(masks, Tensor) else masks


def get_border_mean(mask: Tensor) -> float:
    """The mean of `mask` [H,W] along the image's four sides."""
    return float(torch.cat([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).float().mean())
