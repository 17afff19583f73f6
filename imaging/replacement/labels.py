"""Maps a label, a picture or a logo once onto a surface, upright and in its own proportions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cutouts import Cutout
from .references import extend_colors, get_border_color, is_full_shape
from .silhouettes import fit_ellipse, get_pixel_centers, get_solid_box
from .surfaces import Surface, TextureMapping
from .unwrapping import find_corners, unwrap_body, unwrap_plane

_MIN_CORNER_SHARE = 0.8
"""A label on a bottle has arcs as its top and bottom edges, which its corners do not span."""
_MIN_ELLIPSE_IOU = 0.93
_MAX_STRETCH = 1.2
"""The outline gives the surface's proportions only roughly, so a label may be stretched by this much to fill it."""
_LOGO_SHARE = 0.8
_MIN_CYLINDER_SAG = 0.015
_MAX_WRAP_SINE = 0.9


def map_label(surface: Surface, label: Cutout) -> TextureMapping:
    """A picture covers the surface. A logo lies within it, on its own plain ground or else on the old surface."""
    box = get_solid_box(label.alpha)
    color = label.color[box.slices]
    alpha = label.alpha[box.slices]
    size = torch.tensor([box.width, box.height])
    is_logo = not is_full_shape(alpha)
    is_oval = not is_logo and float(alpha.mean()) < 0.85
    sheet, is_flat = _unwrap_label(surface, is_oval)
    points = sheet[surface.grid_mask > 0.5]
    lower, upper = points.aminmax(dim=0)
    ratios = size / (upper - lower).clamp(min=1e-6)
    if is_logo:
        texture = torch.cat([color * alpha[..., None], alpha[..., None]], 2)
        ground: Tensor | None = torch.zeros(4)
    else:
        texture = extend_colors(color, alpha)
        ground = None if is_oval else get_border_color(texture)
    if ground is None:
        scales = ratios.clamp(max=_MAX_STRETCH * ratios.min())
    else:
        texture = F.pad(texture - ground, (0, 0) + (box.longer_side // 4 + 2,) * 4) + ground
        scales = ratios.max() / _LOGO_SHARE if is_logo else ratios.clamp(min=ratios.max() / _MAX_STRETCH)
    coordinates = (sheet - (lower + upper) / 2) * scales + torch.tensor(texture.shape[1::-1]) / 2
    return TextureMapping(texture, coordinates, is_flat=is_flat)


def _unwrap_label(surface: Surface, is_oval: bool) -> tuple[Tensor, bool]:
    """Return each cell's position [h,w,2] on the label, in arbitrary units, and whether the surface is rigid."""
    region = (surface.grid_mask > 0.5).numpy()
    center, matrix, ellipse_iou = fit_ellipse(region)
    if ellipse_iou > _MIN_ELLIPSE_IOU:
        offsets = get_pixel_centers(*region.shape) - torch.from_numpy(center)
        # An oval picture is for a disc, which the outline shows foreshortened.
        return offsets @ torch.from_numpy(np.linalg.inv(matrix)).float() if is_oval else offsets, True
    corners = find_corners(surface, _MIN_CORNER_SHARE)
    if corners is None:
        return unwrap_body(surface), False
    return _wrap_around_cylinder(unwrap_plane(surface, corners), torch.from_numpy(region)), True


def _wrap_around_cylinder(sheet: Tensor, is_surface: Tensor) -> Tensor:
    """Bend the rows of a plane's `sheet` [h,w,2] to follow the arcs at the top and bottom of `is_surface` [h,w]."""
    bin_count = 24
    lower, upper = sheet[is_surface].aminmax(dim=0)
    width = float(upper[0] - lower[0])
    if not width or is_surface.any(0).sum() < 2 * bin_count:
        return sheet
    x = (2 * (sheet[..., 0] - lower[0]) / width - 1).clamp(-1.2, 1.2)
    bins = ((x[is_surface] + 1) / 2 * bin_count).long().clamp(0, bin_count - 1)
    bin_centers = torch.linspace(-1, 1, 2 * bin_count + 1)[3:-3:2]
    arcs = []
    sags = []
    for reduction in ("amin", "amax"):
        edge = torch.zeros(bin_count).scatter_reduce(0, bins, sheet[..., 1][is_surface], reduction, include_self=False)
        sag, slope, level = np.polyfit(bin_centers.numpy(), edge[1:-1].numpy(), 2).tolist()
        arcs.append(sag * x**2 + slope * x + level)
        sags.append(abs(sag) / width)
    heights = arcs[1] - arcs[0]
    if max(sags) < _MIN_CYLINDER_SAG or heights.min() < 0.5 * heights.max():
        return sheet
    y = (sheet[..., 1] - arcs[0]) / heights * heights[is_surface].mean()
    angle = (x * _MAX_WRAP_SINE).clamp(-0.99, 0.99).asin()
    return torch.stack([angle * width / (2 * _MAX_WRAP_SINE), y], 2)
