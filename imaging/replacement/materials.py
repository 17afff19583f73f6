"""Tiles a swatch of material over a surface. Tiles are only translated, so lettering is never mirrored."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..color import apply_log_gain, to_log
from ..filters import gaussian_blur, resize_bilinear
from .silhouettes import get_pixel_centers, limit_size
from .surfaces import Surface, TextureMapping
from .unwrapping import unwrap_surface

_SEARCH_SIDE = 256
_MAX_TILE_SIDE = 4096
_MIN_PERIOD_SHARE = 0.5
_OVERLAP_SHARE = 0.12
_SEAM_FEATHER = 0.008
_MAX_ILLUMINATION_SLOPE = 0.25
_MAX_BLOCK_VARIATION = 0.3
_MIN_AUTO_SCALE = 0.25


def is_stationary(color: Tensor) -> bool:
    """Whether all parts of `color` [h,w,3] have similar colors and contrast, as in a material and not in a picture."""
    preview = resize_bilinear(color, 96, 96)
    planes = preview.permute(2, 0, 1)
    contrast = (planes - F.avg_pool2d(planes, 9, 1, 4, count_include_pad=False)).square().mean(0, keepdim=True)
    means = F.avg_pool2d(planes, 32).flatten(1)
    deviation = float(planes.flatten(1).var(1).sum().sqrt())
    block_contrasts = F.avg_pool2d(contrast, 32).sqrt() + 0.01
    is_even = float(means.var(1).sum().sqrt()) < max(_MAX_BLOCK_VARIATION * deviation + 0.03, 0.07)
    return is_even and bool(block_contrasts.min() > 0.45 * block_contrasts.max())


def map_material(surface: Surface, swatch: Tensor, scale: float | None) -> TextureMapping:
    """Map `swatch` [h,w,3] so that its width is `scale` times the surface's, measured along the surface's middle row.

    By default that is 1, or less if the swatch would have to be magnified more than twice.
    """
    swatch = limit_size(swatch, _MAX_TILE_SIDE)
    if scale is None:
        scale = min(max(2 * swatch.shape[1] / surface.box.width, _MIN_AUTO_SCALE), 1)
    sheet, is_flat = unwrap_surface(surface)
    is_surface = surface.grid_mask > 0.5
    cells = get_pixel_centers(*is_surface.shape)[is_surface]
    row = int(cells[:, 1].median())
    left, right = (int(column) for column in cells[:, 0].aminmax())
    middle = (left + right) // 2
    # The scale is taken at the middle, where a rounded body faces the camera.
    start, end = max(middle - 1, 0), min(middle + 1, sheet.shape[1] - 1)
    cell_length = float((sheet[row, end] - sheet[row, start]).norm()) / max(end - start, 1)
    tile = make_tileable(swatch)
    coordinates = (sheet - sheet[row, middle]) * swatch.shape[1] / (scale * (right - left + 1) * (cell_length or 1))
    return TextureMapping(tile, coordinates + torch.tensor(tile.shape[1::-1]) / 2, is_tiled=True, is_flat=is_flat)


def make_tileable(swatch: Tensor) -> Tensor:
    """Return a tile [h',w',3] whose opposite edges continue each other. A seamless `swatch` is returned as it is."""
    for _ in range(2):
        if swatch.shape[1] >= 16 and not _is_seamless(swatch):
            swatch = _join_columns(_remove_illumination_slope(swatch))
        swatch = swatch.transpose(0, 1)
    return swatch.contiguous()


def _is_seamless(swatch: Tensor) -> bool:
    """Whether the step from the last column to the first is like the steps between other columns."""
    steps = (swatch - swatch.roll(1, 1)).abs().mean((0, 2))
    if steps[0] > 1.25 * steps[1:].quantile(0.99) + 1e-3:
        return False
    # Stripes that are cut within their ground have no step either, but a wrong spacing.
    preview = limit_size(swatch, _SEARCH_SIDE)
    period, error = _find_period(preview)
    if error > 0.1 * float(preview.var(1).mean()):
        return True
    return float((preview - preview.roll(period, 1)).square().mean()) <= 3 * error + 1e-4


def _remove_illumination_slope(swatch: Tensor) -> Tensor:
    """Remove the linear change in brightness across the columns, which would repeat as bands."""
    profile = to_log(swatch.mean((0, 2)))
    positions = torch.linspace(-0.5, 0.5, len(profile))
    slope = positions @ profile / positions.square().sum()
    residual = profile - profile.mean() - slope * positions
    # A few wide stripes also have a slope, but it explains little of their profile.
    slope = slope * (1 - residual.var() / profile.var().clamp(min=1e-9)).clamp(min=0).sqrt()
    slope = slope.clamp(-_MAX_ILLUMINATION_SLOPE, _MAX_ILLUMINATION_SLOPE)
    return apply_log_gain(swatch, -slope * positions[:, None]).clamp_(0, 1)


def _find_period(swatch: Tensor, periods: range | None = None) -> tuple[int, float]:
    """Return the shift in columns at which the left margin of `swatch` recurs best, and its mean squared error."""
    width = swatch.shape[1]
    overlap = max(round(_OVERLAP_SHARE * width), 1)
    periods = periods or range(round(_MIN_PERIOD_SHARE * width), width - overlap + 1)
    periods = range(max(periods.start, 1), min(periods.stop, width - overlap + 1)) or range(width - overlap, width)[:1]
    errors = [float((swatch[:, :overlap] - swatch[:, period : period + overlap]).square().mean()) for period in periods]
    # Among similar errors, a longer period keeps more of the swatch.
    index = int(np.argmin((np.array(errors) + 1e-5) * (1 - 0.3 * np.array(periods) / width)))
    return periods[index], errors[index]


def _join_columns(swatch: Tensor) -> Tensor:
    """Crop `swatch` to its best period, and join the two ends along the path on which they differ least."""
    preview = limit_size(swatch, _SEARCH_SIDE)
    ratio = swatch.shape[1] / preview.shape[1]
    estimate = _find_period(preview)[0] * ratio
    period, _ = _find_period(swatch, range(round(estimate - ratio), round(estimate + ratio) + 1))
    overlap = min(round(_OVERLAP_SHARE * swatch.shape[1]), swatch.shape[1] - period)
    start = swatch[:, :overlap]
    continuation = swatch[:, period : period + overlap]
    feather = max(_SEAM_FEATHER * swatch.shape[1], 1)
    costs = gaussian_blur((start - continuation).square().sum(2), feather / 2).numpy()
    margin = min(round(feather), (overlap - 1) // 2)
    seam = torch.from_numpy(_find_seam(costs[:, margin : overlap - margin]) + margin)
    weight = ((torch.arange(overlap) - seam[:, None]) / (2 * feather) + 0.5).clamp(0, 1)
    return torch.cat([continuation.lerp(start, weight[..., None]), swatch[:, overlap:period]], 1)


def _find_seam(costs: np.ndarray) -> np.ndarray:
    """Return the column [h] in each row of the connected top-to-bottom path with the least sum of `costs` [h,w]."""
    totals = np.pad(costs, ((0, 0), (1, 1)), constant_values=np.inf)
    for row in range(1, len(totals)):
        previous = totals[row - 1]
        totals[row, 1:-1] += np.minimum(np.minimum(previous[:-2], previous[2:]), previous[1:-1])
    columns = [int(totals[-1].argmin())]
    for row_totals in totals[-2::-1]:
        columns.append(columns[-1] - 1 + int(row_totals[columns[-1] - 1 : columns[-1] + 2].argmin()))
    return np.array(columns[::-1]) - 1
