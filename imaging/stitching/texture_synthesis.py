"""Gives a smooth fill the texture of its surroundings, by guided coarse-to-fine patch synthesis.

At each level of a Laplacian pyramid, patches of the hole are matched to patches around it, and the fill's band receives
as much of the matched band as it lacks. The fill keeps its own colors and structure, and a detailed fill is unchanged.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..boxes import Box
from ..filters import (
    average_channels,
    build_pyramid,
    compute_distance,
    compute_gradient,
    compute_local_energy,
    compute_wiener_gain,
    dilate_square,
    gaussian_blur,
    resample_image,
    resize_bilinear,
    resize_image,
    smoothstep,
)
from .fine_detail import upsample_detail
from .patch_matching import (
    PATCH_SIZE,
    STRIDE,
    VERTICAL_DISTANCE_WEIGHT,
    PatchLattice,
    PatchMatcher,
    PatchReader,
    find_valid_positions,
)

_COARSEST_PIXEL_IN_CELLS = 2.0
_MIN_PIXELS_ACROSS_HOLE = 28
_MAX_PIXELS_ACROSS_HOLE = 40
_MAX_SEARCH_PIXELS = 500_000
_MIN_SOURCE_COUNT = 24
_SEARCH_ITERATIONS = 4
_RELATIVE_COST_FLOOR = 0.3
_ABSOLUTE_COST_FLOOR = (PATCH_SIZE / 255) ** 2
_SYNTHESIZED_GAIN = 0.7
_BASE_SIGMA = 2.0
_COLOR_WEIGHT = 0.7
_CONTRAST_WEIGHT = 1.3
_MAX_REGRESSION_SAMPLES = 2000
_REGRESSION_COLOR_SIGMA = 0.06
_ENERGY_FLOOR = (0.2 / 255) ** 2
_ENERGY_SIGMA = 3.0
_OWN_ENERGY_MARGIN = 1.3
_COMPLETENESS_RANGE = (0.8, 0.55)
_DENSITY_RANGE = (0.03, 0.3)
_TEXTURED_RATIO_RANGE = (1.3, 2.0)
_MAX_OCTAVE_RATIO = 4.0
_MAX_TYPICAL_RATIO = 4.0
_MAX_GRADIENT_RATIO = 2.0
_MAX_CONTRAST_RESTORATION = 1.4


@dataclass(frozen=True)
class SynthesisLevels:
    """The range of pyramid levels that are searched. Finer levels are copied block by block."""

    finest: int
    coarsest: int

    @classmethod
    def from_size(cls, pixel_count: int, hole_size: int, cell_size: float) -> Self:
        """Choose the levels for `pixel_count` pixels of surroundings, and a fill whose pixels are `cell_size` wide."""
        coarsest_pixel = min(_COARSEST_PIXEL_IN_CELLS * cell_size, hole_size / _MIN_PIXELS_ACROSS_HOLE)
        coarsest_pixel = max(coarsest_pixel, hole_size / _MAX_PIXELS_ACROSS_HOLE)
        coarsest = max(round(math.log2(coarsest_pixel)), 1)
        affordable = math.ceil(math.log(max(pixel_count / _MAX_SEARCH_PIXELS, 1), 4))
        return cls(finest=min(affordable, math.floor(math.log2(cell_size)), coarsest - 1), coarsest=coarsest)

    @property
    def alignment(self) -> int:
        """The padded image's height and width are multiples of this."""
        return STRIDE * 2**self.coarsest


@dataclass(frozen=True)
class _Level:
    """A pyramid level: its `low` frequencies and `band`, both [h,w,3], and its `hole` and `is_valid` sources [h,w]."""

    low: Tensor
    band: Tensor
    hole: Tensor
    is_blocked: Tensor
    is_valid: Tensor
    lattice: PatchLattice

    def crop_to_lattice(self, values: Tensor) -> Tensor:
        return values[self.lattice.box.slices]

    def copy_patches(self, values: Tensor, offsets: Tensor) -> Tensor:
        """Return the patches of `values` [h,w,C] at `offsets`, blended over the lattice's box at full contrast."""
        patches = PatchReader(values).read_patches(self.lattice.positions + offsets)
        blended = self.lattice.blend_patches(torch.cat([patches, average_channels(patches.square())[..., None]], 3))
        loss = gaussian_blur(blended[..., -1], 1.5) / (compute_local_energy(blended[..., :-1], 1.5) + 1e-12)
        return blended[..., :-1] * loss.sqrt_().clamp_(max=_MAX_CONTRAST_RESTORATION)[..., None]

    def create_matcher(self, source: PatchReader, target: Tensor, band_gains: Tensor) -> PatchMatcher:
        """Return a matcher for `target` [h,w,C]: 3 colors, B bands with `band_gains` [h,w,B], and contrasts."""
        positions = self.lattice.positions
        targets = PatchReader(target).read_descriptors(positions).unflatten(1, (-1, target.shape[2]))
        gains = torch.ones_like(targets)
        band_end = 3 + band_gains.shape[2]
        gains[..., 3:band_end] = PatchReader(band_gains).read_patches(positions).flatten(1, 2)
        cost_floor = _RELATIVE_COST_FLOOR * targets[..., band_end:].square().sum((1, 2)) + _ABSOLUTE_COST_FLOOR
        return PatchMatcher(self.lattice, source, self.is_valid, targets.flatten(1), gains.flatten(1), cost_floor)


def synthesize_texture(
    image: Tensor, hole: Tensor, blocked: Tensor, levels: SynthesisLevels
) -> Iterator[tuple[Box, Tensor]]:
    """Yield boxes that cover the hole in `image` [H,W,3], with the detail [h,w,3] to add there.

    `hole` and `blocked`, which marks what must not be copied, are at the resolution of `levels.finest`, and padded at
    the bottom and right to `levels.alignment`. Nothing is yielded if no source patch fits between the blocked pixels.
    """
    factor = 2**levels.finest
    finest_image = resample_image(image, (0, 0), step=(factor, factor), shape=(hole.shape[0], hole.shape[1]))
    pyramid = _build_levels(finest_image, hole, blocked, levels.coarsest - levels.finest)
    if not pyramid:
        return
    coarsest = pyramid[-1]
    # One more band lies inside the coarsest level's low frequencies, and is copied with that level's patches.
    # Its chroma is not: at this scale it is mostly the halo of colored neighbors.
    base = gaussian_blur(coarsest.low, _BASE_SIGMA)
    top_band = average_channels(coarsest.low - base)[..., None].expand_as(base)
    contrast = _measure_contrast([top_band, coarsest.band, pyramid[0].band])
    expected_contrast, typical_energy = _predict_contrast(coarsest, contrast, fine_band=pyramid[0].band)
    offsets = _match_coarsest_level(coarsest, base, contrast, expected_contrast)

    typical_energy = coarsest.crop_to_lattice(typical_energy)
    detail = torch.zeros_like(coarsest.crop_to_lattice(base))
    lattice = coarsest.lattice
    steps = [(coarsest, top_band, typical_energy[..., 0])]
    for index, level in enumerate(reversed(pyramid)):
        fineness = index / max(len(pyramid) - 1, 1)
        steps.append((level, level.band, typical_energy[..., 1].lerp(typical_energy[..., 2], fineness)))
    for level, band, band_energy in steps:
        shape = level.lattice.box.height, level.lattice.box.width
        detail = resize_bilinear(detail, *shape)
        if level is not coarsest:
            offsets = level.lattice.inherit_offsets(lattice, offsets)
            offsets = _match_level(level, detail, offsets, is_exhaustive=level is pyramid[-2])
        lattice = level.lattice
        # More energy than both the surroundings and the fill's own edges explain is a stroke or an object.
        max_energy = _MAX_TYPICAL_RATIO * resize_bilinear(band_energy, *shape)
        max_energy += _MAX_GRADIENT_RATIO * _compute_gradient_energy(level.crop_to_lattice(level.low) + detail / 2)
        source_band = level.copy_patches(band, offsets)
        limit = (max_energy / (compute_local_energy(source_band, 1.5) + 1e-12)).clamp_(max=1).sqrt_()
        own_band = level.crop_to_lattice(band)
        detail += _compute_missing_detail(own_band, source_band * limit[..., None], level.crop_to_lattice(level.hole))
    if factor == 1:
        yield lattice.box, detail
    else:
        yield from upsample_detail(image, finest_image, lattice, offsets, limit, detail, factor)


def _build_levels(image: Tensor, hole: Tensor, blocked: Tensor, depth: int) -> list[_Level]:
    """Return up to `depth` + 1 levels, finest first, as long as they have enough source patches."""
    images = build_pyramid(image, depth + 1)
    alignment = STRIDE * 2**depth
    top, left, bottom, right = Box.from_mask(hole)
    box = Box(top // alignment, left // alignment, -(-bottom // alignment), -(-right // alignment))
    levels = []
    for index in range(depth + 1):
        is_valid = find_valid_positions(blocked > 0)
        if is_valid.sum() < _MIN_SOURCE_COUNT:
            break
        low = resize_bilinear(images[index + 1], *hole.shape)
        lattice = PatchLattice.from_hole(hole, box.scale_by(alignment // 2**index))
        levels.append(
            _Level(low, images[index] - low, hole, is_blocked=blocked > 0, is_valid=is_valid, lattice=lattice)
        )
        hole, blocked = F.avg_pool2d(torch.stack([hole, blocked]), 2)
    return levels


def _measure_contrast(bands: list[Tensor]) -> Tensor:
    """Return the local amplitude [h,w,len(bands)] of each band, at the first one's resolution."""
    energies = [resize_image(compute_local_energy(band, 0), *bands[0].shape[:2]) for band in bands]
    return gaussian_blur(torch.stack(energies, 2), 0.8).sqrt_()


def _predict_contrast(level: _Level, contrast: Tensor, fine_band: Tensor) -> tuple[Tensor, Tensor]:
    """Predict `contrast` [h,w,3] in the hole from nearby pixels of a similar color.

    Return its mean [h,w,3] and its typical energy [h,w,3]. The latter is a harmonic mean, and is lowered where the
    energy of `fine_band` is concentrated in few pixels: strokes on a plain surface are not a texture.
    """
    is_target = dilate_square(level.is_blocked, 1)
    targets = is_target.nonzero()
    sources = (~is_target).nonzero()
    sources = sources[:: math.ceil(len(sources) / _MAX_REGRESSION_SAMPLES)]
    color_distance = torch.cdist(level.low[is_target], level.low[sources.unbind(1)])
    logits = -2 * (color_distance / _REGRESSION_COLOR_SIGMA).square_().log1p_()
    axis_weights = logits.new_tensor([VERTICAL_DISTANCE_WEIGHT, 1])
    logits -= 4 * torch.cdist(targets * axis_weights, sources * axis_weights).add_(STRIDE).log_()
    inverse_contrast = (contrast.square() + _ENERGY_FLOOR).rsqrt()
    fine_log_energy = resize_image((compute_local_energy(fine_band, 1) + _ENERGY_FLOOR).log_(), *is_target.shape)
    statistics = torch.cat([contrast, inverse_contrast, fine_log_energy[..., None]], 2)
    statistics[is_target] = logits.softmax(1) @ statistics[sources.unbind(1)]
    density = statistics[..., 6].exp() / (statistics[..., 2].square() + _ENERGY_FLOOR)
    typical_energy = statistics[..., 3:6] ** -2
    # The coarse bands of a plain surface hold only the halos of the edges around it.
    is_textured = smoothstep(typical_energy[..., 2] / _ENERGY_FLOOR, *_TEXTURED_RATIO_RANGE)
    typical_energy[..., 0].clamp_(max=_MAX_OCTAVE_RATIO * typical_energy[..., 1])
    return statistics[..., :3], typical_energy * (is_textured * smoothstep(density, *_DENSITY_RANGE))[..., None]


def _match_coarsest_level(level: _Level, base: Tensor, contrast: Tensor, expected_contrast: Tensor) -> Tensor:
    """Return offsets [N,2] by exhaustive search, from the hole's boundary inwards, so that lines continue."""
    bands = torch.stack([average_channels(level.low - base), average_channels(level.band)], 2)
    source = PatchReader(torch.cat([_COLOR_WEIGHT * base, bands, _CONTRAST_WEIGHT * contrast], 2))
    target = torch.cat([_COLOR_WEIGHT * base, bands, _CONTRAST_WEIGHT * torch.maximum(contrast, expected_contrast)], 2)
    own_gains = (contrast / (expected_contrast + 1e-6))[..., :2].clamp(max=1)
    gains = own_gains.clone()

    depth = level.crop_to_lattice(compute_distance(level.hole < 0.5))[..., None]
    hole = level.crop_to_lattice(level.hole)[..., None]
    missing_share = (1 - level.crop_to_lattice(own_gains)) * hole
    for iteration in range(1, _SEARCH_ITERATIONS + 1):
        matcher = level.create_matcher(source, target, gains)
        offsets = matcher.refine_offsets(matcher.search_all_sources())
        added_share = _SYNTHESIZED_GAIN * missing_share * (depth <= depth.max() * iteration / (_SEARCH_ITERATIONS - 1))
        added_bands = added_share * level.copy_patches(bands, offsets)
        level.crop_to_lattice(target)[..., 3:5] = level.crop_to_lattice(bands) + added_bands
        level.crop_to_lattice(gains)[:] = level.crop_to_lattice(own_gains) + added_share
    return offsets


def _match_level(level: _Level, coarser_detail: Tensor, offsets: Tensor, is_exhaustive: bool) -> Tensor:
    """Return `offsets` [N,2], refined so that neighboring patches agree and continue the texture around the hole.

    An exhaustive search suits only a coarse level: at a fine one it repeats small patches visibly.
    """
    band = average_channels(level.band)[..., None]
    contrast = _CONTRAST_WEIGHT * gaussian_blur(band.abs(), 1)
    features = torch.cat([_COLOR_WEIGHT * level.low, band, contrast], 2)
    source = PatchReader(features)
    target = level.crop_to_lattice(features)
    target[..., :3] += _COLOR_WEIGHT * coarser_detail
    hole = level.crop_to_lattice(level.hole)[..., None]
    target[..., 3:4].lerp_(level.copy_patches(band, offsets), hole)
    target[..., 4:] = _CONTRAST_WEIGHT * gaussian_blur(target[..., 3:4].abs(), 1)
    matcher = level.create_matcher(source, features, band_gains=torch.ones_like(band))
    alternatives = [matcher.search_all_sources()] if is_exhaustive else []
    return matcher.refine_offsets(offsets, *alternatives)


def _compute_gradient_energy(image: Tensor) -> Tensor:
    dy, dx = compute_gradient(image, dim=(0, 1))
    return gaussian_blur(average_channels(dy.square_().addcmul_(dx, dx)), 1)


def _compute_missing_detail(own_band: Tensor, source_band: Tensor, hole: Tensor) -> Tensor:
    """Return what to add to `own_band` [h,w,3], inside `hole` [h,w], for it to have the energy of `source_band`."""
    products = [own_band.square(), source_band.square(), own_band * source_band]
    moments = torch.stack([average_channels(product) for product in products], 2) * hole[..., None] ** 4
    own_energy, source_energy, covariance = gaussian_blur(moments, _ENERGY_SIGMA).unbind(2)
    # The part of the source that the fill already has, such as an aligned edge, is not added a second time.
    shared = (covariance / (own_energy + 1e-12)).clamp_(0, 1)
    gain = compute_wiener_gain(source_energy, _OWN_ENERGY_MARGIN * own_energy).sqrt_() * hole.sqrt()
    # A band that is nearly complete over the whole hole differs from its sources only by chance.
    completeness = ((own_energy / (source_energy + 1e-12)).clamp_(max=1) * hole).sum() / hole.sum()
    gain *= smoothstep(completeness, *_COMPLETENESS_RANGE)
    return torch.addcmul(source_band, own_band, shared[..., None], value=-1).mul_(gain[..., None])
