"""Fills wires, text and dust at the image's own resolution, without a model.

Each masked pixel is interpolated between the nearest known pixels in several directions, which continues edges. It then
receives the error that the same interpolation makes at a similar position nearby, which restores the texture.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..boxes import Box, Patch
from ..filters import average_channels, dilate_square, label_components

_TILE_SIZE = 384
_TILE_MARGIN = 48
_DIRECTION_COUNT = 8
_MAX_FRINGE_WIDTH = 2
_MIN_FRINGE_SHARE = 0.06
"""The share of a component's contrast above which the pixels around it count as its antialiased fringe."""
_MIN_ENDPOINT_ERROR = 0.03**2
_BLOCK_SIZE = 8
_SOURCE_COUNT = 40
_INTERPOLATED_WEIGHT = 0.3
_UNKNOWN_SOURCE_COST = 0.05**2
_MAX_DETAIL_DEVIATIONS = 4
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


class _Stencil(NamedTuple):
    """For each of N pixels, the (row, column) `endpoints` [N,k,2] and `weights` [N,k] that interpolate it."""

    endpoints: Tensor
    weights: Tensor

    def interpolate_image(self, image: Tensor, offsets: Tensor) -> Tensor:
        """Return the values [N,C] that the stencils give in `image` [h,w,C] when shifted by `offsets` [N,2]."""
        return (self.weights[:, None] @ _read_pixels(image, self.endpoints + offsets[:, None]))[:, 0]


def fill_thin_mask(image: Tensor, thin_mask: Tensor, object_mask: Tensor) -> Iterator[Patch]:
    """Yield disjoint patches that fill `thin_mask` [H,W] in `image` [H,W,C], reading nothing from `object_mask` [H,W].

    Only the mask changes, and up to 2 pixels around it where they visibly belong to what was masked.
    """
    frame = Box.from_image(image)
    bounds = Box.from_mask(thin_mask).expand_by(_MAX_FRINGE_WIDTH) & frame
    tops = range(bounds.top, bounds.bottom, _TILE_SIZE)
    lefts = range(bounds.left, bounds.right, _TILE_SIZE)
    for top, left in product(tops, lefts):
        tile = Box(top, left, top + _TILE_SIZE, left + _TILE_SIZE) & frame
        search_box = tile.expand_by(_MAX_FRINGE_WIDTH) & frame
        masked_box = Box.from_mask(thin_mask[search_box.slices]).shift_by(search_box.top, search_box.left)
        box = masked_box.expand_by(_MAX_FRINGE_WIDTH) & tile
        if box.is_empty:
            continue
        radius = _measure_radius(thin_mask[(box.expand_by(_TILE_MARGIN) & frame).slices] > 0)
        margin = max(_TILE_MARGIN, 3 * radius)
        context = box.expand_by(margin) & frame
        pixels = image[context.slices].clone(memory_format=torch.contiguous_format)
        is_object = object_mask[context.slices] > 0
        hole = _add_fringe(pixels, thin_mask[context.slices] > 0) & ~is_object
        inner = box.get_slices_in(context)
        _fill_pixels(pixels, hole, is_object, inner, margin)
        yield Patch(box, color=pixels[inner], alpha=hole[inner].float())


def _add_fringe(image: Tensor, hole: Tensor) -> Tensor:
    """Dilate each component of the boolean `hole` [h,w] while the ring around it has a share of its color."""
    dilations = [hole]
    for _ in range(_MAX_FRINGE_WIDTH):
        dilations.append(dilate_square(dilations[-1], 1))
    labels, count = label_components(dilations[-1])

    axis = torch.arange(-1, 2, device=image.device)
    neighborhood = torch.cartesian_prod(axis, axis)

    def measure_steps(inner: Tensor, outer: Tensor) -> tuple[Tensor, Tensor]:
        """Return each component's mean step [count+1,C] from `outer` to adjacent `inner` pixels, and its error."""
        points = inner.nonzero()
        neighbors = points[:, None] + neighborhood
        weights = F.normalize(_read_pixels(outer, neighbors).float(), p=1, dim=1)
        is_adjacent = weights.any(1, keepdim=True)
        steps = (_read_pixels(image, points) - (weights[:, None] @ _read_pixels(image, neighbors))[:, 0]) * is_adjacent
        terms = torch.cat([steps, steps.square().sum(1, keepdim=True), is_adjacent], 1)
        sums = terms.new_zeros(count + 1, terms.shape[1]).index_add_(0, _read_pixels(labels, points).long(), terms)
        pixel_count = sums[:, -1].clamp(min=1)
        mean = sums[:, :-2] / pixel_count[:, None]
        return mean, ((sums[:, -2] / pixel_count - mean.square().sum(1)).clamp(min=0) / pixel_count).sqrt()

    contrast, _ = measure_steps(hole, ~hole)
    has_fringe = hole.new_ones(count + 1)
    for width in range(1, _MAX_FRINGE_WIDTH + 1):
        ring = dilations[width] & ~dilations[width - 1]
        step, error = measure_steps(ring, ~dilations[width])
        tint = (F.normalize(contrast, dim=1) * step).sum(1)
        has_fringe &= (tint > _MIN_FRINGE_SHARE * contrast.norm(dim=1)) & (tint > 3 * error + 2 / 255)
        if not has_fringe.any():
            break
        hole = hole | (ring & has_fringe[labels])
    return hole


def _fill_pixels(image: Tensor, hole: Tensor, is_object: Tensor, inner: tuple[slice, slice], max_reach: int) -> None:
    """Fill the part of the boolean `hole` [h,w] that lies inside `inner`, in `image` [h,w,C], in place."""
    is_unknown = hole | is_object
    points = hole[inner].nonzero() + torch.tensor([inner[0].start, inner[1].start], device=image.device)
    if not len(points) or is_unknown.all():
        return
    # The boundary's mean color replaces the unknown pixels, in case a stencil or a source block reaches them.
    image[is_unknown] = image[dilate_square(is_unknown, 1) & ~is_unknown].mean(0)
    reach = min(4 * _measure_radius(hole) + 2, max_reach)
    stencil = _build_stencil(image, is_unknown, points, reach)
    rows, columns = points.unbind(1)
    image[rows, columns] = stencil.interpolate_image(image, torch.zeros_like(points))
    offsets, max_detail = _match_blocks(image, is_unknown, points, reach)
    detail = _read_pixels(image, points + offsets) - stencil.interpolate_image(image, offsets)
    # Detail beyond the contrast of the known texture would be a copy of a stroke or an object.
    detail *= (max_detail / (detail.abs().amax(1) + 1e-9)).clamp(max=1)[:, None]
    detail *= ~_read_pixels(is_unknown, points + offsets)[:, None]
    image[rows, columns] = (image[rows, columns] + detail).clamp(*image.aminmax())


def _measure_radius(hole: Tensor) -> int:
    """Return the number of erosions that remove all of the boolean `hole` [h,w]."""
    radius = 0
    while hole.any() and radius < _TILE_MARGIN:
        hole = ~dilate_square(~hole, 1)
        radius += 1
    return radius


def _read_pixels(values: Tensor, points: Tensor) -> Tensor:
    """Return `values` [h,w,...] at the (row, column) `points` [...,2], with the border replicated."""
    height, width = values.shape[:2]
    indices = points[..., 0].clamp(0, height - 1) * width + points[..., 1].clamp(0, width - 1)
    return values.flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _build_stencil(image: Tensor, is_unknown: Tensor, points: Tensor, reach: int) -> _Stencil:
    """Return stencils that favor the directions in which the gap is short and its two ends have the same color."""
    angles = torch.arange(2 * _DIRECTION_COUNT, device=image.device) * math.pi / _DIRECTION_COUNT
    directions = torch.stack([angles.sin(), angles.cos()], 1)
    distances = torch.arange(1, reach + 1, device=image.device)
    rays = (directions[:, None] * distances[:, None]).round().long()
    padded = F.pad(is_unknown, (reach,) * 4, value=True)
    strides = points.new_tensor([padded.shape[1], 1])
    origins = ((points + reach) * strides).sum(1)
    is_found = is_unknown.new_zeros(len(points), len(rays))
    step_indices = torch.zeros_like(is_found, dtype=torch.long)
    for ray_offsets in (rays * strides).sum(2).T[:-1]:
        is_found |= ~padded.flatten()[origins[:, None] + ray_offsets]
        step_indices += ~is_found
    steps = rays[torch.arange(len(rays), device=image.device), step_indices]
    endpoints = points[:, None] + steps

    lengths = steps.float().norm(dim=2).unflatten(1, (2, _DIRECTION_COUNT))
    colors = _read_pixels(image, endpoints).unflatten(1, (2, _DIRECTION_COUNT))
    gap = lengths.sum(1, keepdim=True)
    error = (colors[:, 0] - colors[:, 1]).square().mean(2)[:, None]
    is_bounded = is_found.unflatten(1, (2, _DIRECTION_COUNT)).all(1, keepdim=True)
    weights = (is_bounded + 1e-4) / (gap**2 * (error + _MIN_ENDPOINT_ERROR)) * (1 - lengths / gap)
    return _Stencil(endpoints, F.normalize(weights.flatten(1), p=1, dim=1))


def _match_blocks(image: Tensor, is_unknown: Tensor, points: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """Return, for each of `points` [N,2], the offset [N,2] to a similar known block and the largest detail [N]."""
    device = image.device
    block_columns = image.shape[1] // _BLOCK_SIZE + 1
    block_ids, block_indices = (points[:, 0] // _BLOCK_SIZE * block_columns + points[:, 1] // _BLOCK_SIZE).unique(
        return_inverse=True
    )
    corners = torch.stack([block_ids // block_columns, block_ids % block_columns], 1) * _BLOCK_SIZE
    sample_axis = torch.arange(-_BLOCK_SIZE // 2, 3 * _BLOCK_SIZE // 2, 2, device=device)
    samples = torch.cartesian_prod(sample_axis, sample_axis)
    # Odd rows are shifted, so that a line of either parity is sampled.
    samples = corners[:, None] + samples + (samples.flip(1) // 2) % 2

    # The candidate offsets lie on a spiral that starts beyond the hole's own thickness.
    spiral = torch.arange(_SOURCE_COUNT, device=device)
    min_radius = reach / 2
    radii = min_radius + (_TILE_MARGIN / 2 + min_radius) * spiral / _SOURCE_COUNT
    offsets = (
        torch.stack([(spiral * _GOLDEN_ANGLE).sin(), (spiral * _GOLDEN_ANGLE).cos()], 1) * radii[:, None]
    ).round()
    offsets = offsets.long()

    features = torch.stack([average_channels(image[..., :3]), is_unknown.float()], 2)
    target, target_unknown = _read_pixels(features, samples).unbind(2)
    source, source_unknown = _read_pixels(features, samples[:, None] + offsets[:, None]).unbind(3)
    weights = F.normalize(1 - (1 - _INTERPOLATED_WEIGHT) * target_unknown, p=1, dim=1)[..., None]
    difference = source - target[:, None]
    cost = difference.square() @ weights - 0.8 * (difference @ weights) ** 2
    # An unknown source pixel has no texture to give, which matters most where the target needs it.
    need = F.normalize(target_unknown + 0.05, p=1, dim=1)[..., None]
    cost += (source_unknown @ need) * (_UNKNOWN_SOURCE_COST + 2 * cost)

    known = target.masked_fill(target_unknown > 0, torch.nan)
    deviation = (known - known.nanmedian(1, keepdim=True).values).abs().nanmedian(1).values.nan_to_num(0)
    return offsets[cost[..., 0].argmin(1)][block_indices], _MAX_DETAIL_DEVIATIONS * deviation[block_indices]
