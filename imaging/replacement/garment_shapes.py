"""Recognizes garments by their outlines, and finds the neck opening in a product photo."""

import itertools

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..filters import compute_gradient, gaussian_blur, resize_bilinear, sample_grid
from .silhouettes import (
    compute_convex_hull,
    compute_iou,
    extract_silhouette,
    get_pixel_centers,
    limit_size,
    rasterize_convex_polygon,
)
from .surfaces import Surface

_MIN_SYMMETRY = 0.86
_MIN_WORN_SYMMETRY = 0.82
_MIN_NOTCH_DEPTH = 0.04
"""The least depth of a neckline, as a share of the torso's width."""
_NECKLINE_SIDE = 384
_NECKLINE_DEPTHS = (0.15, 0.25)
_EDGE_NOISE = 0.004
_COLLAR_SCORE_MARGIN = 0.6


def should_drape(silhouette: np.ndarray, surface: Surface) -> bool:
    """Whether the reference with `silhouette` is a garment, and the masked `surface` is one too."""
    symmetry = _measure_symmetry(silhouette)
    if min(silhouette.shape) < 16 or symmetry < _MIN_WORN_SYMMETRY:
        return False
    target = extract_silhouette(surface.mask)
    if has_legs(silhouette) or (has_neckline(target) and has_skin_above(surface)):
        return True
    is_target_top = has_neckline(target) or _has_top_outline(target)
    return symmetry > _MIN_SYMMETRY and _has_top_outline(silhouette) and is_target_top


def _measure_symmetry(silhouette: np.ndarray) -> float:
    """Return the IoU of `silhouette` and its reflection about its centroid's column."""
    center = np.nonzero(silhouette)[1].mean()
    mirrored = ndimage.shift(silhouette[:, ::-1], (0, round(2 * center + 1 - silhouette.shape[1])), order=0)
    return compute_iou(silhouette, mirrored)


def measure_torso(silhouette: np.ndarray) -> tuple[float, float]:
    """Return the center column and the width of the torso below the sleeves, which may hang lower than it."""
    center = np.nonzero(silhouette)[1].mean()
    edges = np.argwhere(np.diff(silhouette, axis=1, prepend=False, append=False))[:, 1].reshape(-1, 2)
    runs = edges[(edges[:, 0] <= center) & (center < edges[:, 1])]
    runs = runs[int(0.5 * len(runs)) : int(0.9 * len(runs)) + 1]
    if not len(runs):
        return silhouette.shape[1] / 2, silhouette.shape[1]
    return float(np.median(np.mean(runs, 1))), float(np.quantile(np.diff(runs), 0.35))


def has_legs(silhouette: np.ndarray) -> bool:
    """Whether the lower part is two runs of similar length below a solid, wide waist."""
    height, width = silhouette.shape
    lower = silhouette[round(0.6 * height) : round(0.95 * height) + 1]
    run_counts = np.diff(lower, axis=1, prepend=False, append=False).sum(1) // 2
    waist = silhouette[round(0.04 * height) : round(0.25 * height) + 1].sum(1)
    return height > 1.3 * width and bool((run_counts == 2).mean() > 0.3 and waist.min() > 0.72 * waist.max())


def has_neckline(silhouette: np.ndarray) -> bool:
    """Whether the top of `silhouette` dips between the shoulders."""
    center, torso_width = measure_torso(silhouette)
    tops = np.where(silhouette.any(0), silhouette.argmax(0), len(silhouette))
    shoulders = np.maximum(np.minimum.accumulate(tops), np.minimum.accumulate(tops[::-1])[::-1])
    depths = (tops - shoulders) * (np.abs(np.arange(len(tops)) - center) < 0.3 * torso_width) * silhouette.any(0)
    return bool(depths.max() > _MIN_NOTCH_DEPTH * torso_width)


def _has_top_outline(silhouette: np.ndarray) -> bool:
    """Whether `silhouette` has a wide hem below shoulders with sleeves or with a neckline."""
    if min(silhouette.shape) < 16:
        return False
    height = len(silhouette)
    center, torso_width = measure_torso(silhouette)
    row_widths = silhouette.sum(1)
    torso = silhouette[:, max(round(center - torso_width / 2), 0) : round(center + torso_width / 2)]
    if torso[round(0.9 * height)].mean() < 0.8 or torso[round(0.5 * height)].mean() < 0.6:
        return False
    concavities = rasterize_convex_polygon(compute_convex_hull(silhouette), silhouette.shape) & ~silhouette
    concavities = ndimage.binary_opening(concavities)[round(0.3 * height) :]
    armpit_area = min(concavities[:, : round(center)].sum(), concavities[:, round(center) :].sum())
    has_shoulders = row_widths[round(0.13 * height)] > 0.8 * torso_width
    has_sleeves = row_widths[: round(0.6 * height)].max() > 1.2 * torso_width and armpit_area > 0.02 * silhouette.sum()
    return bool(has_shoulders and has_sleeves) or (has_neckline(silhouette) and height > torso_width)


def has_skin_above(surface: Surface) -> bool:
    """Whether there is skin just above the middle of the surface, and another color beside it."""
    is_surface = (surface.mask > surface.mask.max() / 2).numpy()
    upper_rows = is_surface[: len(is_surface) // 4 + 1]
    column = round(np.nonzero(upper_rows if upper_rows.any() else is_surface)[1].mean())
    row = int(is_surface[:, column].argmax())
    if not row:
        return False
    neck_color = surface.pixels[max(row - max(len(is_surface) // 30, 7), 0) : row, column].median(0).values
    # Wood, sand and brick have the color of skin too, but they also show in the top corners.
    side = max(min(surface.mask.shape) // 12, 1)
    corners = torch.cat([surface.pixels[:side, :side], surface.pixels[:side, -side:]]).flatten(0, 1)
    return bool(_is_skin_color(neck_color)) and float(_is_skin_color(corners).float().mean()) < 0.3


def _is_skin_color(colors: Tensor) -> Tensor:
    """Whether each of `colors` [...,3] has the hue of skin, at any brightness."""
    red, green, blue = colors.unbind(-1)
    return (red > 1.08 * green) & (red < 2.2 * green) & (blue > 0.5 * green) & (blue < 1.05 * green)


def cut_neck_opening(color: Tensor, alpha: Tensor) -> Tensor:
    """Return `alpha` [h,w], which is cropped to a top, without the inside of its back that shows in the neck opening.

    The front neckline is the symmetric curve, from a V to a U, along which `color` [h,w,3] has the clearest edge.
    """
    preview = limit_size(color, _NECKLINE_SIDE)
    height, width = preview.shape[:2]
    silhouette = (resize_bilinear(alpha, height, width) > alpha.max() / 2).numpy()
    if min(height, width) < 32:
        return alpha
    _, torso_width = measure_torso(silhouette)
    center = float(np.nonzero(silhouette[: height // 6 + 1])[1].mean()) + 0.5
    torso_width = min(torso_width, float(silhouette[height // 4].sum()))
    tops = torch.from_numpy(silhouette.argmax(0)).float()
    gradients = torch.cat(compute_gradient(gaussian_blur((preview + 0.1).log(), 0.8), dim=(1, 0)), 2)

    candidates = itertools.product(
        (center + torso_width * np.linspace(-0.02, 0.02, 3)).tolist(),
        (torso_width * np.linspace(0.13, 0.46, 30)).tolist(),
        np.geomspace(0.3, 1.8, 44).tolist(),
        (1.15, 1.5, 1.8, 2.1),
    )
    centers, radii, depth_ratios, exponents = torch.tensor(list(candidates))[:, :, None].unbind(1)
    shoulder_columns = (centers + radii * torch.tensor([-1, 1])).long().clamp(0, width - 1)
    shoulder_rows = tops[shoulder_columns].mean(1, keepdim=True)
    angles = torch.linspace(0.3, torch.pi - 0.3, 33)
    x = centers + radii * angles.cos().sign() * angles.cos().abs() ** (2 / exponents)
    y = shoulder_rows + radii * depth_ratios * angles.sin() ** (2 / exponents)
    curves = torch.stack([x, y], 2)
    tangents = torch.nn.functional.normalize(torch.gradient(curves, dim=1)[0], dim=2)
    along_x, along_y = sample_grid(gradients, curves / torch.tensor([width, height]) * 2 - 1).split(3, 2)
    across = (along_x * tangents[..., 1:] - along_y * tangents[..., :1]).norm(dim=2)
    along = (along_x * tangents[..., :1] + along_y * tangents[..., 1:]).norm(dim=2)
    # The logarithm favors an edge along the whole curve over a few strong crossings of a print.
    scores = ((across - along).clamp(min=0) + _EDGE_NOISE).log().mean(1)
    radii, depths, centers, exponents = (x[:, 0] for x in (radii, radii * depth_ratios, centers, exponents))
    # The collar's back is a shallower edge than a usual neckline, and a yoke or a print is a deeper one.
    depth_shares = depths / torso_width
    penalties = 20 * (_NECKLINE_DEPTHS[0] - depth_shares).relu() + 5 * (depth_shares - _NECKLINE_DEPTHS[1]).relu()
    best = int((scores - penalties).argmax())
    # A collar band has two edges, and belongs to the garment.
    insets = torch.stack([radii[best] - radii, depths[best] - depths]) / torso_width
    inner_scores = scores.masked_fill(~((insets > 0.02) & (insets < 0.08)).all(0), -torch.inf)
    if inner_scores.max() > scores[best] - _COLLAR_SCORE_MARGIN:
        best = int(inner_scores.argmax())

    x, y = (get_pixel_centers(*alpha.shape) * width / alpha.shape[1]).unbind(2)
    horizontal = ((x - centers[best]).abs() / radii[best]) ** exponents[best]
    vertical = ((y - shoulder_rows[best]).clamp(min=0) / depths[best]) ** exponents[best]
    return alpha * (horizontal + vertical > 1)
