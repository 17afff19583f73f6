"""An object's shadow: the key light's, the ambient light's and the dark line where it touches the floor."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..boxes import Box, Patch, copy_to_box
from ..filters import gaussian_blur, resize_bilinear, smoothstep
from .occlusion import compute_occlusion
from .parameters import Lighting, sample_light
from .proxy import ObjectProxy

GLOSS_SHARE = 0.45
"""Per unit of `reflection`, the share of the floor's light that is mirrored and takes no shadow."""
_KEY_SAMPLES_PER_DEGREE = 8
_MAX_KEY_SAMPLES = 64
_KEY_CELL_BUDGET = 2_000_000
"""The cells of all the key light's shadow maps together, and likewise of its lookups on the floor."""
_MAX_MAP_RESOLUTION = 1024
_SKY_SAMPLES = 96
_SKY_MAP_RESOLUTION = 72
_SKY_GRID_CELLS = 12_000
_SKY_REACH = 1.3
SCENE_AMBIENT_STRENGTH = 0.6
"""Below 1, because the object reflects some light back onto the floor."""
_SCENE_AMBIENT_TOE = (0.01, 0.1)
_STUDIO_AMBIENT_TOE = (0.05, 0.55)
"""Ambient occlusion fades out between these values. Its long tail reads as haze on a blank backdrop."""
_CONTACT_BANDS = ((0.0025, 0.75), (0.008, 0.45), (0.024, 0.28))
"""The standard deviation and strength of each blur of the contact line.

A sharp edge on the floor has no such gap, but real products have bevels and feet, and look pasted without it.
"""
_CONTACT_REACH = 0.15


@dataclass(frozen=True)
class _Axis:
    """Sample `coordinates` [n] along one axis of a box, and the fractional index into them of its `pixels`."""

    coordinates: Tensor
    pixels: Tensor

    def upsample_rows(self, values: Tensor) -> Tensor:
        lower = self.pixels.long().clamp(max=len(values) - 2)
        return values[lower].lerp_(values[lower + 1], (self.pixels - lower)[:, None])


@dataclass(frozen=True)
class _FloorGrid:
    """Samples of a box that are dense at the object's foot and sparse where the shadow is soft anyway."""

    rows: _Axis
    columns: _Axis

    @classmethod
    def create(cls, proxy: ObjectProxy, box: Box, falloff: float, cell_count: int) -> Self:
        """The spacing grows in proportion to the distance from the foot beyond `falloff`, in object sizes."""
        foot = _get_foot_box(proxy)
        # The floor is foreshortened, and so is the detail of a shadow on it.
        squash = max(proxy.camera.sine, 0.3)
        distance = falloff * proxy.silhouette.size
        rows = _warp_pixels(box.top, box.bottom, foot.top, foot.bottom, distance * squash)
        columns = _warp_pixels(box.left, box.right, foot.left, foot.right, distance)
        spacing = math.sqrt((np.ptp(rows) + 1) * (np.ptp(columns) + 1) / squash / cell_count)
        return cls(_make_axis(rows, box.top, spacing * squash), _make_axis(columns, box.left, spacing))

    def upsample_values(self, values: Tensor) -> Tensor:
        """Interpolate `values` at the samples to the pixels of the box."""
        return self.rows.upsample_rows(self.columns.upsample_rows(values.T.contiguous()).T.contiguous())


def _warp_pixels(start: int, end: int, dense_start: int, dense_end: int, distance: float) -> np.ndarray:
    centers = np.arange(start, end) + 0.5
    nearest = centers.clip(dense_start, dense_end)
    return nearest + distance * np.arcsinh((centers - nearest) / distance)


def _make_axis(warped: np.ndarray, start: int, spacing: float) -> _Axis:
    samples = np.linspace(warped[0], warped[-1] + 1e-3, math.ceil(np.ptp(warped) / max(spacing, 0.6)) + 2)
    coordinates = np.interp(samples, warped, np.arange(len(warped)) + start + 0.5)
    pixels = np.interp(warped, samples, np.arange(len(samples)))
    return _Axis(torch.from_numpy(coordinates).float(), torch.from_numpy(pixels).float())


def _get_foot_box(proxy: ObjectProxy) -> Box:
    """Return the rows and columns in which the object may touch the floor."""
    silhouette = proxy.silhouette
    rise = proxy.contact.rise + 0.5 * proxy.contact.aspect * silhouette.width + proxy.flatness * silhouette.height
    return silhouette.box._replace(
        top=max(silhouette.box.bottom - math.ceil(rise * silhouette.size), silhouette.box.top)
    )


def _find_floor_box(proxy: ObjectProxy, x: Tensor, z: Tensor) -> Box:
    """Return the bounds, in the image, of the floor points (`x`, `z`)."""
    rows, columns = proxy.silhouette.convert_to_pixels(*proxy.camera.project_point(x, 0.0, z))
    return Box(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)


def _find_shadow_box(proxy: ObjectProxy, offsets: Tensor) -> Box:
    """Return bounds of the shadows with these `offsets` [K,2], with a margin for the blur."""
    cylinders = proxy.cylinders.merge_nearby(0.03)
    heights = torch.stack([cylinders.bottom, cylinders.top])[:, None]
    signs = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1)
    x = cylinders.x + heights * offsets[:, :1] + signs * (cylinders.radius_x + 0.08)
    z = cylinders.z + heights * offsets[:, 1:] + signs * (cylinders.radius_z + 0.08)
    return _find_floor_box(proxy, *torch.broadcast_tensors(x[:, None], z[None])).expand_by(2)


def render_key_occlusion(proxy: ObjectProxy, lighting: Lighting, frame: Box) -> tuple[Box, Tensor]:
    """Return a box in `frame` and the share [h,w] of the key light that the object blocks there."""
    sample_count = min(1 + round(lighting.light_radius * _KEY_SAMPLES_PER_DEGREE), _MAX_KEY_SAMPLES)
    offsets, weights = sample_light(lighting.shadow_angle, lighting.shadow_length, lighting.light_radius, sample_count)
    box = _find_shadow_box(proxy, offsets) & frame
    if box.is_empty:
        return box, torch.zeros(box.height, box.width)
    cell_count = _KEY_CELL_BUDGET // sample_count
    resolution = min(math.isqrt(cell_count), _MAX_MAP_RESOLUTION, max(2 * proxy.silhouette.size, 32))
    falloff = 0.12 + 2 / (lighting.light_radius + 0.1)
    grid = _FloorGrid.create(proxy, box, falloff, cell_count)
    occlusion = compute_occlusion(proxy, offsets, grid.rows.coordinates, grid.columns.coordinates, resolution)
    blur_sigma = 0.6 + 1.2 * min(lighting.light_radius / 20, 1)
    return box, grid.upsample_values(gaussian_blur(torch.tensordot(weights, occlusion, 1), blur_sigma))


def render_ambient_occlusion(proxy: ObjectProxy, frame: Box, *, is_studio: bool) -> tuple[Box, Tensor]:
    """Return a box in `frame` and the share [h,w] of a uniform sky that the object blocks there."""
    center_z = float(proxy.cylinders.z[proxy.cylinders.radius_x.argmax()])
    reach = _SKY_REACH + proxy.contact.rise / proxy.camera.sine / 2
    angles = torch.linspace(0, 2 * math.pi, 64)
    box = _find_floor_box(proxy, reach * angles.cos(), center_z + reach * angles.sin()).expand_by(1) & frame
    if box.is_empty:
        return box, torch.zeros(box.height, box.width)
    grid = _FloorGrid.create(proxy, box, falloff=0.1, cell_count=_SKY_GRID_CELLS)
    offsets, weights = sample_light(angle=0, length=0, radius=90, sample_count=_SKY_SAMPLES)
    occlusion = compute_occlusion(proxy, offsets, grid.rows.coordinates, grid.columns.coordinates, _SKY_MAP_RESOLUTION)
    occlusion = torch.tensordot(weights, occlusion, 1)
    # Few samples reach a faint part, so it needs more smoothing.
    smooth = gaussian_blur(occlusion, 2.8)
    occlusion = smooth.lerp(gaussian_blur(occlusion, 1.0), smoothstep(smooth, 0.15, 0.5))
    occlusion *= smoothstep(occlusion, *(_STUDIO_AMBIENT_TOE if is_studio else _SCENE_AMBIENT_TOE))
    u, v = proxy.silhouette.convert_to_units(grid.rows.coordinates[:, None], grid.columns.coordinates)
    z = proxy.camera.intersect_floor(v)
    occlusion *= smoothstep(torch.hypot(proxy.camera.unproject_column(u, 0.0, z), z - center_z), reach, reach / 2)
    return box, grid.upsample_values(occlusion)


def render_contact_shadow(proxy: ObjectProxy, patch: Patch) -> tuple[Box, Tensor]:
    """Return a box and the darkness [h,w] of the gap under the object. It follows the alpha at full resolution."""
    silhouette = proxy.silhouette
    box = _get_foot_box(proxy).expand_by(math.ceil(_CONTACT_REACH * silhouette.size))
    rows = torch.arange(box.top, box.bottom)[:, None] + 0.5
    u, v = silhouette.convert_to_units(rows, torch.arange(box.left, box.right) + 0.5)
    has_contour = proxy.contact.v <= silhouette.height
    contour_u = proxy.contact.u[has_contour]
    contour_v = torch.from_numpy(np.interp(u, contour_u, proxy.contact.v[has_contour])).float()
    clearance = torch.from_numpy(np.interp(u, contour_u, proxy.clearance[has_contour])).float()
    alpha = copy_to_box(patch.alpha, patch.box, box)
    # Blurring a narrower image blurs more along the rows, as the floor's foreshortening requires.
    narrow_width = math.ceil(box.width * max(proxy.camera.sine, 0.5))
    transmittance = torch.ones_like(alpha)
    for sigma, strength in _CONTACT_BANDS:
        weight = smoothstep(v - contour_v, 3 * sigma + 2 / silhouette.size, sigma)
        weight *= smoothstep(clearance, 0.015 + 2.5 * sigma, 0)
        source = alpha * (weight + (0.6 * proxy.flatness - proxy.flatness * weight))
        blurred = gaussian_blur(resize_bilinear(source, box.height, narrow_width), max(sigma * silhouette.size, 0.5))
        transmittance *= 1 - strength * resize_bilinear((2.2 * blurred).tanh_(), box.height, box.width)
    return box, 1 - transmittance


def render_transmittance(proxy: ObjectProxy, patch: Patch, lighting: Lighting, frame: Box) -> tuple[Box, Tensor]:
    """Return a box in `frame` and the share [h,w] of the floor's linear light that remains there."""
    key_box, key = render_key_occlusion(proxy, lighting, frame)
    ambient_box, ambient = render_ambient_occlusion(proxy, frame, is_studio=lighting.is_studio)
    contact_box, contact = render_contact_shadow(proxy, patch)
    box = (key_box | ambient_box | contact_box) & frame
    opacity = proxy.silhouette.opacity * (1 - GLOSS_SHARE * lighting.reflection)
    darkness = copy_to_box(key, key_box, box).mul_(opacity * lighting.shadow_opacity)
    ambient_weight = opacity * (1 - lighting.shadow_opacity) * (1 if lighting.is_studio else SCENE_AMBIENT_STRENGTH)
    darkness.add_(copy_to_box(ambient, ambient_box, box), alpha=ambient_weight)
    return box, darkness.neg_().add_(1).mul_(copy_to_box(contact, contact_box, box).neg_().add_(1))
