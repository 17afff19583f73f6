"""Continues straight lines, such as the gaps between planks, through a filled hole.

Points are (x, y) in pixels. A line's own coordinates are `along` it and `across` it, from a point on it.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...boxes import Box
from ...filters import blur_weighted, compute_distance, gaussian_blur, resize_image, sample_grid, smoothstep

_SEARCH_SIZE = 160
_ANGLE_COUNT = 180
_SAMPLE_COUNT = 48
_MAX_LINE_COUNT = 8
_MIN_COHERENCE = 0.5  # the share of the detail's energy along a line that must be its mean, on each side of the hole
_MIN_CONTRAST = 0.008
_MIN_CORRELATION = 0.42  # between the profiles of a line's two segments
_MAX_CONTRAST_RATIO = 3.5  # between the same
_MAX_TONE_DIFFERENCE = 0.2  # a strip that differs more from the fill shows a neighboring object, not the ground
_STRIP_HALF_WIDTH = 2.2  # in cells
_SEGMENT_LENGTH = 64  # in units of 0.25 cells
_PROFILE_LENGTH = 16  # in units of 0.25 cells


class _Line(NamedTuple):
    point: Tensor  # [2]
    axes: Tensor  # [2,2]: the directions along and across

    def get_points(self, along: Tensor, across: Tensor) -> Tensor:
        return self.point + along[..., None] * self.axes[0] + across[..., None] * self.axes[1]


class _Segment(NamedTuple):
    """The part of a line beside the hole that can be copied."""

    start: float
    length: float
    direction: int  # 1 or -1: away from the hole
    profile: Tensor  # [3,n]: the mean gradient across the line, near the start
    contrast: float  # the mean norm of that gradient, which equals the profile's only if the line is straight

    def reflect_position(self, along: Tensor) -> Tensor:
        """Map positions along the line into the segment by repeated reflection."""
        distance_from_end = ((along - self.start).abs() % (2 * self.length) - self.length).abs()
        return self.start + self.direction * (self.length - distance_from_end)


def continue_lines(image: Tensor, hole: Tensor, source_mask: Tensor, cell_size: float) -> None:
    """Draw across `hole` [h,w] in `image` [h,w,3] each line that `source_mask` [h,w] shows on both sides of it.

    A strip as wide as the model's blur is mirrored in from either side.
    """
    lines = _detect_lines(image, hole, source_mask, cell_size)
    if not lines:
        return
    cell_size = max(cell_size, 2)
    along = torch.arange(-max(hole.shape), max(hole.shape), device=image.device)
    across = torch.linspace(-1, 1, 7, device=image.device)[:, None] * _STRIP_HALF_WIDTH * cell_size
    for line in reversed(lines):
        covered = along[(_sample_points(hole[..., None], line.get_points(along, across)) > 0).any(0)[:, 0]].tolist()
        if not covered:
            continue
        first = _find_segment(image, source_mask, line, covered[0] - cell_size / 2, -1, cell_size)
        last = _find_segment(image, source_mask, line, covered[-1] + cell_size / 2, 1, cell_size)
        if first and last:
            _draw_strip(image, line, first, last, cell_size)


def _sample_points(values: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample `values` [h,w,C] at `points` [...,2], with zeros outside."""
    grid = points * (2 / values.new_tensor(values.shape[1::-1])) - 1
    return sample_grid(values, grid.reshape(1, -1, 2), mode).reshape(*points.shape[:-1], -1)


def _detect_lines(image: Tensor, hole: Tensor, source_mask: Tensor, cell_size: float) -> list[_Line]:
    """Return the lines and edges that enter the hole and leave it on the other side, strongest first."""
    device = image.device
    step = max(max(hole.shape) / _SEARCH_SIZE, 1)
    shape = [max(round(length / step), 1) for length in hole.shape]
    luma = resize_image(image, *shape).mean(2, keepdim=True)
    small_hole = resize_image(hole, *shape)
    is_clear = compute_distance(small_hole > 0.5) > 2 * cell_size / step
    known = ((resize_image(source_mask, *shape) > 0.99) & is_clear).float()
    if not (known.any() and small_hole.max() > 0.5):
        return []
    detail = (blur_weighted(luma, known, 0.6) - blur_weighted(luma, known, 2.5))[..., 0] * known

    box = Box.from_mask(small_hole)
    angles = torch.arange(_ANGLE_COUNT, device=device) * math.pi / _ANGLE_COUNT
    axes = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], 1).view(-1, 1, 1, 2, 2)
    radius = math.hypot(box.height, box.width) / 2
    center = image.new_tensor(box.center[::-1])
    along = torch.linspace(-1.1, 1.1, _SAMPLE_COUNT, device=device) * box.longer_side
    across = torch.arange(-radius, radius, device=device)
    points = center + along[:, None] * axes[..., 0, :] + across[:, None, None] * axes[..., 1, :]
    scores = _score_lines(*_sample_points(torch.stack([detail, known, small_hole], 2), points).unbind(3))

    lines: list[_Line] = []
    min_score = max(_MIN_CONTRAST, float(detail[known > 0].abs().median()) * 2)
    end_points = points[:, :, [_SAMPLE_COUNT // 4, -1 - _SAMPLE_COUNT // 4]]
    while len(lines) < _MAX_LINE_COUNT and scores.max() > min_score:
        angle_index, offset_index = divmod(int(scores.argmax()), len(across))
        line_axes = axes[angle_index, 0, 0]
        point = center + across[offset_index] * line_axes[1]
        scores[((end_points - point) @ line_axes[1]).abs().amin(2) < 5] = 0
        lines.append(_Line(point * image.new_tensor(hole.shape[::-1]) / image.new_tensor(shape[::-1]), line_axes))
    return lines


def _score_lines(detail: Tensor, known: Tensor, hole: Tensor) -> Tensor:
    """Return each candidate line's contrast [angles,offsets] from its samples [angles,offsets,samples]."""
    hole_count = (hole > 0.5).cumsum(2)
    sides = torch.stack([hole_count == 0, hole_count == hole_count[..., -1:]]) * (known > 0.99)
    counts = sides.sum(3)
    means = (sides * detail).sum(3) / counts.clamp(min=1)
    energies = (sides * detail**2).sum(3) / counts.clamp(min=1)
    is_coherent = ((means**2 > _MIN_COHERENCE * energies) & (counts >= _SAMPLE_COUNT // 8)).all(0)
    return (means[0] * means[1]).clamp(min=0).sqrt() * (is_coherent & (hole_count[..., -1] >= 2))


def _find_segment(
    image: Tensor, source_mask: Tensor, line: _Line, boundary: float, direction: int, cell_size: float
) -> _Segment | None:
    """Return the segment beyond `boundary`, from where it has full contrast: removing a shadow often fades it."""
    step = cell_size / 4
    half_width = _STRIP_HALF_WIDTH * cell_size
    along = boundary + direction * step * torch.arange(_SEGMENT_LENGTH, device=image.device)
    points = line.get_points(along, torch.arange(-half_width, half_width, device=image.device)[:, None])
    count = int((_sample_points(source_mask[..., None], points) > 0.5).all(0).cumprod(0).sum())
    if count < 8:
        return None
    strip = gaussian_blur(_sample_points(image, points[:, :count]), max(cell_size / 16, 0.5))
    gradients = strip.diff(dim=0).movedim(2, 0)
    contrast = F.avg_pool1d(gradients, 7, stride=1, padding=3, count_include_pad=False).flatten(0, 1).norm(dim=0)
    first_index = min(int((contrast >= 0.6 * contrast.quantile(0.6)).int().argmax()), count // 2)
    profile_slice = slice(first_index, first_index + _PROFILE_LENGTH)
    return _Segment(
        start=boundary + direction * first_index * step,
        length=(count - 1 - first_index) * step,
        direction=direction,
        profile=gradients[..., profile_slice].mean(2),
        contrast=float(contrast[profile_slice].mean()),
    )


def _draw_strip(image: Tensor, line: _Line, first: _Segment, last: _Segment, cell_size: float) -> None:
    device = image.device
    half_width = _STRIP_HALF_WIDTH * cell_size
    max_shift = first.profile.shape[1] // 4
    # The line was detected on a coarse grid, so it needs a small rotation for its two segments to meet.
    correlation = F.conv1d(last.profile, first.profile[None], padding=max_shift)
    weaker, stronger = sorted((first.contrast, last.contrast))
    if correlation.max() < _MIN_CORRELATION * weaker * stronger or stronger > _MAX_CONTRAST_RATIO * weaker:
        return
    slope = (int(correlation.argmax()) - max_shift) / (last.start - first.start + _PROFILE_LENGTH * cell_size / 4)

    corners = line.get_points(
        image.new_tensor([[first.start], [last.start]]), image.new_tensor([-half_width, half_width])
    )
    corners = corners.flatten(0, 1).flip(1)
    box = Box(*corners.amin(0).floor().int().tolist(), *corners.amax(0).ceil().int().tolist()) & Box.from_image(image)
    rows = torch.arange(box.top, box.bottom, device=device)
    coordinates = torch.cartesian_prod(rows, torch.arange(box.left, box.right, device=device))
    along, across = line.axes @ (coordinates.flip(1) + 0.5 - line.point).T
    in_strip = (across.abs() < half_width) & (along > first.start) & (along < last.start)
    along = along[in_strip]
    across = across[in_strip]
    indices = tuple(coordinates[in_strip].T)

    def copy_segment(segment: _Segment) -> Tensor:
        source = segment.reflect_position(along)
        return _sample_points(image, line.get_points(source, across + slope * (source - along)), "nearest")

    progress = (along - first.start) / (last.start - first.start)
    strip = torch.lerp(copy_segment(first), copy_segment(last), smoothstep(progress, 0.35, 0.65)[:, None])
    # Each half of the strip takes the tone that the fill has at its border.
    opacity = smoothstep(across.abs(), half_width, 0.45 * half_width)[:, None]
    weights = (-(((progress[:, None] - torch.linspace(0, 1, 5, device=device)) / 0.25) ** 2)).softmax(1)
    side = smoothstep(across, -cell_size / 2, cell_size / 2)[:, None]
    weights = torch.cat([weights * side, weights * (1 - side)], 1)
    border_weights = weights * (1 - opacity) ** 4
    tone = weights @ (border_weights.T @ (image[indices] - strip) / border_weights.sum(0)[:, None].clamp(min=1))
    if (tone.abs() > _MAX_TONE_DIFFERENCE).any():
        return
    end_fade = smoothstep(torch.minimum(along - first.start, last.start - along), 0, cell_size / 2)[:, None]
    image[indices] = image[indices].lerp(strip + tone, opacity * end_fade)
