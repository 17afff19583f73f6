"""Separates a surface's shading from its print, and applies that shading to other colors.

Folds, curvature and highlights change the brightness gradually and keep the hue. A print has sharp edges that change
the hue, are very strong, or enclose an area. Shading is measured outside the print and interpolated across it.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..color import apply_log_gain
from ..filters import compute_gradient, compute_wiener_gain, gaussian_blur, inpaint_push_pull, resize_image, smoothstep
from .silhouettes import limit_size

type SurfaceKind = Literal["fabric", "rigid", "scenery"]
"""A rigid surface has no folds. On scenery, a floor or a wall, every large dark area is a cast shadow."""

# A camera's tone curve flattens the folds of white cloth, and sheen exaggerates those of black cloth.
_LEVEL_OFFSET = 0.2
_LEVEL_GAIN = 1.45
_CHROMA_OFFSET = 0.1
_EDGE_SIGMA = 0.9
_STEP_PER_GRADIENT = 3.0
"""The height of a sharp step over its gradient after the blur by `_EDGE_SIGMA`."""
_WEAK_STEP = 0.07
_STRONG_STEP = 0.42
_CHROMA_STEP = 0.045
_FOLD_CHROMA = 0.45
"""The change of chroma per unit of level in a fold, which is more saturated because light bounces in it."""
_MAX_TEXTURE_STEP = 0.2
_PANEL_SHARE = 0.03
"""An area between edges counts as a panel of the surface from this share of it, if it reaches the outline."""
_MAX_PANEL_COUNT = 12
_MAX_SHADOW_STEP = 0.95
_MAX_SHADOW_CHROMA = 0.1
_PRINT_MARGIN = 3
_TEXTURE_SIGMAS = (0.8, 1.6, 3.2, 6.4, 12.8)
_TEXTURE_FLOORS = (3.5, 2.0, 1.0, 0.0, 0.0)
"""The energy of each band that counts as texture, in multiples of its median. A mottled surface adds to it."""
_MOTTLING_FLOOR = 4.0
_PATTERN_SIGMA = 0.08
_PLAIN_SHARES = (0.2, 0.45)
"""Below the first share of plain pixels the surface is all pattern; above the second, its folds can be measured."""
_SCENERY_MEDIAN = (320, (7, 7))
_RIGID_MEDIAN = (96, (49, 7))
"""The window is tall because the highlights on a bottle or a can are vertical."""
_LIT_QUANTILE = 0.72
_CONTRAST = 1.15
"""Shading is harder to see on a pattern than on the plain surface that it came from."""
_MIN_LOG_GAIN = -1.6
_HIGHLIGHT_KNEE = 0.12
_SHEEN = 0.1


@dataclass(frozen=True)
class Shading:
    """`log_gain` [h,w] is 0 where the surface is fully lit. `plain_mask` [h,w] is 1 where it has no print."""

    log_gain: Tensor
    plain_mask: Tensor


def estimate_shading(image: Tensor, mask: Tensor, kind: SurfaceKind = "fabric") -> Shading:
    """Return the shading of the surface `mask` [h,w] in `image` [h,w,3], extended over the whole grid."""
    is_surface = (mask > mask.max() * 0.7).numpy()
    if min(mask.shape) < 3:
        return Shading(torch.zeros_like(mask), torch.from_numpy(is_surface).float())
    # The outermost pixels of a mask often show the background.
    is_inside = ndimage.binary_erosion(is_surface, iterations=2, border_value=1)
    if is_inside.sum() < is_surface.sum() / 2:
        is_inside = is_surface
    image = inpaint_push_pull(image.clamp(min=0), torch.from_numpy(is_inside).float())
    level = _LEVEL_GAIN * (image.mean(2) + _LEVEL_OFFSET).log()
    if kind == "scenery":
        shading = _remove_texture(_filter_median(level, *_SCENERY_MEDIAN), is_inside)
        return Shading(_normalize_shading(shading, is_inside), torch.from_numpy(is_inside).float())

    is_plain, offsets = _find_plain_area(level, F.normalize(image + _CHROMA_OFFSET, dim=2), is_inside)
    plain_mask = torch.from_numpy(is_plain).float()
    # Under an all-over pattern, the local mean is the only evidence.
    shading = _normalize_shading(gaussian_blur(level, _PATTERN_SIGMA * math.sqrt(is_inside.sum())), is_inside)
    detail_weight = smoothstep(plain_mask.sum() / is_inside.sum(), *_PLAIN_SHARES)
    if detail_weight:
        detailed = _remove_texture(inpaint_push_pull((level - offsets)[..., None], plain_mask)[..., 0], is_plain)
        shading = shading.lerp(_normalize_shading(detailed, is_plain), detail_weight)
    if kind == "rigid":
        shading = _filter_median(shading, *_RIGID_MEDIAN)
    return Shading(shading, plain_mask)


def _normalize_shading(level: Tensor, is_known: np.ndarray) -> Tensor:
    return (_CONTRAST * (level - level[is_known].quantile(_LIT_QUANTILE))).clamp(min=_MIN_LOG_GAIN)


def _filter_median(level: Tensor, grid_side: int, window: tuple[int, int]) -> Tensor:
    """Remove from `level` [h,w] the marks smaller than `window` on a coarser grid, and keep a shadow's edge."""
    coarse = ndimage.median_filter(limit_size(level, grid_side).numpy(), window)
    return resize_image(gaussian_blur(torch.from_numpy(coarse), 0.7), *level.shape)


def apply_shading(color: Tensor, log_gain: Tensor) -> Tensor:
    """Return `color` [h,w,3] under `log_gain` [h,w]. A highlight adds white light, so it also shows on dark colors."""
    log_gain = log_gain[..., None]
    shaded = apply_log_gain(color, log_gain.clamp(max=0))
    # Brightening approaches white instead of clipping, which keeps the folds of a white surface.
    diffuse = log_gain.clamp(0, _HIGHLIGHT_KNEE).expm1() * (color + _SHEEN)
    headroom = (1 - shaded).clamp(min=1e-4)
    shaded = shaded + headroom * (diffuse / headroom).tanh()
    specular = 1 - (-0.6 * (log_gain - _HIGHLIGHT_KNEE).clamp(min=0)).exp()
    return shaded.lerp(torch.ones_like(shaded), specular).clamp_(0, 1)


def _measure_steps(values: Tensor) -> np.ndarray:
    """Return the height [h,w] of the sharp step in `values` [h,w,C] that would give each pixel's gradient."""
    gradients = torch.cat(compute_gradient(gaussian_blur(values, _EDGE_SIGMA), dim=(0, 1)), 2)
    return (_STEP_PER_GRADIENT * gradients.norm(dim=2)).numpy()


def _dilate_region(region: np.ndarray, radius: int) -> np.ndarray:
    return ndimage.maximum_filter(region, 2 * radius + 1)


def _find_plain_area(level: Tensor, chroma: Tensor, is_inside: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Return the pixels [h,w] without print, and the part [h,w] of their `level` that is their panel's own color."""
    level_steps = _measure_steps(level[..., None])
    chroma_steps = _measure_steps(chroma)
    texture_step = min(3 * float(np.median(level_steps[is_inside])), _MAX_TEXTURE_STEP)
    chroma_threshold = np.clip(4 * np.median(chroma_steps[is_inside]), _CHROMA_STEP, 2 * _CHROMA_STEP)
    is_print_edge = (chroma_steps > chroma_threshold + _FOLD_CHROMA * level_steps) | (level_steps > _STRONG_STEP)
    is_edge = is_print_edge | (level_steps > max(_WEAK_STEP, texture_step))
    labels, label_count = ndimage.label(is_inside & ~is_edge)
    offsets = torch.zeros_like(level)
    if not label_count:
        return np.zeros_like(is_inside), offsets

    areas = np.bincount(labels.ravel())
    areas[0] = 0
    is_on_outline = np.zeros(label_count + 1, bool)
    is_on_outline[labels[~ndimage.binary_erosion(is_inside, iterations=4)]] = True
    is_candidate = is_on_outline & (areas > _PANEL_SHARE * is_inside.sum())
    is_candidate[areas.argmax()] = True
    panel_labels = [int(label) for label in np.argsort(-areas) if is_candidate[label]][:_MAX_PANEL_COUNT]
    is_panel = labels == panel_labels[0]
    for label in panel_labels[1:]:
        is_current = labels == label
        offsets[is_current] = _measure_panel_offset(level - offsets, chroma, is_current, is_panel)
        is_panel |= is_current

    # A smaller area is print if it differs from the panels around it. At the outline it may be a fold's shadow.
    features = torch.cat([level[..., None], chroma], 2)
    residuals = (features - inpaint_push_pull(features, torch.from_numpy(is_panel).float())).numpy()
    sums = [np.bincount(labels.ravel(), residuals[..., channel].ravel()) for channel in range(4)]
    means = np.stack(sums, 1) / np.maximum(areas, 1)[:, None]
    min_residual = np.where(is_on_outline, -_MAX_SHADOW_STEP, -1.2 * _WEAK_STEP)
    max_residual = np.where(is_on_outline, 3, 1.2) * _WEAK_STEP
    is_print_area = (means[:, 0] < min_residual) | (means[:, 0] > max_residual)
    is_print_area |= np.linalg.norm(means[:, 1:], axis=1) > _CHROMA_STEP + _FOLD_CHROMA * np.abs(means[:, 0])
    is_print_area[[0, *panel_labels]] = False
    is_print = is_print_edge | is_print_area[labels]
    if offsets.any():
        is_print |= ~is_panel & _dilate_region((offsets != 0).numpy(), 2 * _PRINT_MARGIN)
    # The faint parts of a print are next to its strong ones.
    is_print |= is_edge & _dilate_region(is_print, 2 * _PRINT_MARGIN)
    is_plain = is_inside & ~_dilate_region(is_print & is_inside, _PRINT_MARGIN)
    # Gaps within a print hold its halo and its compression artifacts.
    plain_density, inside_density = (ndimage.uniform_filter(x.astype(np.float32), 15) for x in (is_plain, is_inside))
    return is_plain & (plain_density > 0.3 * inside_density), offsets


def _measure_panel_offset(level: Tensor, chroma: Tensor, is_panel: np.ndarray, is_known: np.ndarray) -> float:
    """Return the step in `level` from the `is_known` area to `is_panel`, or 0 if a shadow explains it."""
    is_near_panel = is_known & _dilate_region(is_panel, 12)
    if is_near_panel.any():
        is_panel = is_panel & _dilate_region(is_known, 12)
        is_known = is_near_panel
    step = float(level[is_panel].median() - level[is_known].median())
    chroma_step = (chroma[is_panel].median(0).values - chroma[is_known].median(0).values).norm()
    return step if abs(step) > _MAX_SHADOW_STEP or chroma_step > _MAX_SHADOW_CHROMA else 0.0


def _remove_texture(level: Tensor, is_plain: np.ndarray) -> Tensor:
    """Remove from `level` [h,w] the fine detail that is everywhere, such as weave and grain. Creases are sparse."""
    output = torch.zeros_like(level)
    finer = level
    mottling = smoothstep((gaussian_blur(level, 1) - gaussian_blur(level, 4))[is_plain].abs().median(), 0.012, 0.03)
    for sigma, floor in zip(_TEXTURE_SIGMAS, _TEXTURE_FLOORS, strict=True):
        coarser = gaussian_blur(level, sigma)
        band = finer - coarser
        energy = gaussian_blur(band.square(), 1.5 * sigma)
        output += band * compute_wiener_gain(energy, (floor + _MOTTLING_FLOOR * mottling) * energy[is_plain].median())
        finer = coarser
    return output + finer
