"""Inflates a silhouette into a solid that can cast shadows.

A horizontal disk appears as an ellipse. The largest such ellipses inside a silhouette are its medial axis, once the
image is stretched to make them circles. Each becomes a disk in space: on the floor if it touches the contact line, and
otherwise above the nearest disks that do. This recovers a solid of revolution exactly.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import Delaunay
from torch import Tensor

from ..boxes import Box
from ..filters import smoothstep
from .camera import FloorCamera
from .contact import BaseShape, ContactLine, find_contact_line
from .silhouette import Silhouette

_MIN_ELEVATION = 4.0
_FLAT_LAY_RANGE = (58.0, 80.0)
"""Between these elevations the object changes from standing upright to lying on the floor."""
_MAX_LYING_THICKNESS = 0.2
_FOCAL_LENGTH = 1.35
"""In longer sides of the image: a normal lens."""
_MIN_DISTANCE = 3.5
_MAX_OUTLINE_POINTS = 6000
_MAX_CYLINDERS = 5000
_MAX_SUBDIVISIONS = 48
_THIN_RANGE = (0.04, 0.1)
"""Between these half thicknesses a part changes from a round bar to a body."""
_SETBACK = 0.9
"""The middle of a body is at least this many of its radii behind its front feet."""
_ROUNDNESS = 0.5
"""How far a part that is flatter than it is wide is rounded out in depth."""
_BASE_TOLERANCE = 0.0012
_MIN_BASE_SHARE = 0.6
_FLARE_RANGE = (1.03, 1.12)
"""By these factors a body is wider just above its base, from upright walls to a bowl."""


class Cylinders(NamedTuple):
    """Upright elliptic cylinders; each field is [N]."""

    x: Tensor
    z: Tensor
    bottom: Tensor
    top: Tensor
    radius_x: Tensor
    radius_z: Tensor

    def merge_nearby(self, cell_size: float) -> "Cylinders":
        """Keep the widest cylinder in each cell of a grid, extended to the heights of the others there."""
        order = self.radius_x.argsort(descending=True, stable=True)
        table = torch.stack(tuple(self), 1)[order]
        cells = (table[:, :4] / cell_size).floor().long()
        cells -= cells.amin(0)
        keys = np.ravel_multi_index(tuple(cells.T.numpy()), (cells.amax(0) + 1).tolist())
        _, first, group = map(torch.from_numpy, np.unique(keys, return_index=True, return_inverse=True))
        merged = Cylinders(*table[first].T.contiguous())
        merged.bottom.scatter_reduce_(0, group, table[:, 2], "amin")
        merged.top.scatter_reduce_(0, group, table[:, 3], "amax")
        return merged

    def simplify_to(self, cell_size: float, max_count: int) -> "Cylinders":
        """Merge on the finest grid, from `cell_size` up, that leaves at most `max_count` cylinders."""
        merged = self.merge_nearby(cell_size)
        while len(merged.x) > max_count:
            cell_size *= 1.4
            merged = merged.merge_nearby(cell_size)
        return merged


@dataclass(frozen=True)
class _Ellipses:
    """Inscribed ellipses: centers (`u`, `v`) and half widths `radius` [N].

    `touched` [N,3,2] holds the (u, v) at which each touches the outline, and `edges` [M,2] pairs adjacent ones.
    """

    u: np.ndarray
    v: np.ndarray
    radius: np.ndarray
    touched: np.ndarray
    edges: np.ndarray


@dataclass(frozen=True)
class ObjectProxy:
    """An object's approximate solid and its camera.

    `clearance` [w] is the height above the floor of each point of `contact`, and `flatness` runs from 0 for an upright
    object to 1 for a flat lay.
    """

    silhouette: Silhouette
    contact: ContactLine
    camera: FloorCamera
    cylinders: Cylinders
    clearance: np.ndarray
    flatness: float

    @classmethod
    def from_silhouette(cls, silhouette: Silhouette, camera_elevation: float, frame: Box | None) -> Self:
        """Build the proxy of an object in a photograph of extent `frame`.

        Without a `frame`, the camera is centered on the object, whose shadow then does not depend on its position.
        """
        elevation = max(camera_elevation, _MIN_ELEVATION)
        contact = find_contact_line(silhouette, elevation)
        # The horizon must lie well above the contact line.
        horizon_distance = 3 * contact.rise / math.tan(math.radians(elevation))
        camera = FloorCamera(elevation, max(_MIN_DISTANCE, horizon_distance))
        if frame is not None:
            distance = max(_FOCAL_LENGTH * frame.longer_side / silhouette.size, camera.distance)
            camera = FloorCamera(elevation, distance, (silhouette.box.center[1] - frame.center[1]) / silhouette.size)
        flatness = float(smoothstep(torch.tensor(elevation), *_FLAT_LAY_RANGE))
        contact = replace(contact, aspect=contact.aspect + flatness * (1 - contact.aspect))

        ellipses = _inscribe_ellipses(silhouette, contact.aspect)
        columns = np.searchsorted(contact.u - silhouette.cell_size[1] / 2, ellipses.touched[..., 0]) - 1
        is_lowest = np.abs(ellipses.touched[..., 1] - contact.v[columns]) < silhouette.cell_size[0]
        is_grounded, floor_rows = _ground_ellipses(ellipses, contact, np.where(is_lowest, columns, 0))
        cylinders = _place_cylinders(silhouette, contact, ellipses, floor_rows, camera, flatness)

        clearance = np.ones(len(contact.u))
        bottoms = np.broadcast_to(cylinders.bottom.numpy()[:, None], columns.shape)
        np.minimum.at(clearance, columns[is_lowest], bottoms[is_lowest])
        clearance[contact.is_grounded] = 0
        cell_size = max(silhouette.cell_size)
        cylinders = _connect_cylinders(cylinders, ellipses.edges, cell_size)
        if contact.base is BaseShape.PRISM and not flatness:
            walls = _build_walls(silhouette, contact, ellipses, is_grounded, camera)
            cylinders = Cylinders(*map(torch.cat, zip(cylinders, walls, strict=True)))
        return cls(silhouette, contact, camera, cylinders.simplify_to(cell_size, _MAX_CYLINDERS), clearance, flatness)


def _inscribe_ellipses(silhouette: Silhouette, aspect: float) -> _Ellipses:
    """Return the circumcircles, in the stretched image, of the outline's Delaunay triangles that lie inside it."""
    outline = np.stack(silhouette.find_outline(), axis=1)
    outline = outline[:: math.ceil(len(outline) / _MAX_OUTLINE_POINTS)]
    # Points on a grid are cocircular in fours. "QJ" perturbs them by the same amounts in every run.
    triangulation = Delaunay(outline / (1, aspect), qhull_options="QJ")
    corners = (triangulation.points @ (1, 1j))[triangulation.simplices]
    first = corners[:, 1] - corners[:, 0]
    second = corners[:, 2] - corners[:, 0]
    doubled_area = (first.conj() * second).imag
    is_valid = np.abs(doubled_area) > 1e-10
    offset = (abs(first) ** 2 * second - abs(second) ** 2 * first) / (2j * np.where(is_valid, doubled_area, 1))
    u = (corners[:, 0] + offset).real
    v = (corners[:, 0] + offset).imag * aspect
    level = np.where(is_valid, silhouette.sample_cells(silhouette.level, u, v), -np.inf)
    is_inside = level >= min(level.max(), 0)

    new_index = np.append(np.where(is_inside, is_inside.cumsum() - 1, -1), -1)
    neighbors = new_index[triangulation.neighbors[is_inside]]
    sources, sides = np.nonzero(neighbors > np.arange(len(neighbors))[:, None])
    return _Ellipses(
        u=u[is_inside],
        v=v[is_inside],
        radius=abs(offset[is_inside]).clip(max=silhouette.width),
        touched=outline[triangulation.simplices[is_inside]],
        edges=np.stack([sources, neighbors[sources, sides]], axis=1),
    )


def _ground_ellipses(ellipses: _Ellipses, contact: ContactLine, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each ellipse lies on the floor, and the v of the floor below it; both are [N].

    `columns` [N,3] are the indices at which it touches the lower contour, or else 0.
    """
    is_grounded = contact.is_grounded[columns].any(1)
    if contact.base is BaseShape.PRISM:
        is_grounded &= ellipses.v <= np.interp(ellipses.u, contact.u, contact.compute_middle_line())
    is_grounded[ellipses.v.argmin()] = True

    if contact.base is BaseShape.ROUND:
        return is_grounded, ellipses.v.clip(max=_find_round_base_row(ellipses, is_grounded, contact))
    if contact.base is BaseShape.PRISM:
        floor_rows = np.interp(ellipses.u, contact.u, contact.compute_middle_line())
    else:
        # The feet that show are mostly the front ones, and the body is behind them.
        front_edge = np.interp(ellipses.u, contact.u, contact.compute_front_edge())
        setback = _SETBACK * contact.aspect * ellipses.radius
        floor_rows = np.maximum(_average_nearby_feet(ellipses, is_grounded), front_edge + setback)
    return is_grounded, np.where(is_grounded, ellipses.v, np.minimum(floor_rows, ellipses.v))


def _find_round_base_row(ellipses: _Ellipses, is_grounded: np.ndarray, contact: ContactLine) -> float:
    """Return the v of the middle of a round base.

    Under upright walls the base is the widest ellipse on the contact line. The side of a bowl or a ball continues its
    base's curve and keeps widening, so there it is the ellipse that reaches the very bottom.
    """
    is_at_bottom = ellipses.v - contact.aspect * ellipses.radius < contact.v.min() + _BASE_TOLERANCE
    is_at_bottom[ellipses.v.argmin()] = True
    widest, lowest = (np.where(selection, ellipses.radius, -1).argmax() for selection in (is_grounded, is_at_bottom))
    radius = ellipses.radius[widest]
    flare = ellipses.radius[ellipses.v <= ellipses.v[widest] + 0.6 * radius].max() / radius
    # The lowest point of a lumpy object is a bump, which is narrower than its base.
    lowest_row = max(ellipses.v[lowest], contact.v.min() + _MIN_BASE_SHARE * contact.aspect * radius)
    return float(np.interp(flare, _FLARE_RANGE, (ellipses.v[widest], lowest_row)))


def _average_nearby_feet(ellipses: _Ellipses, is_grounded: np.ndarray) -> np.ndarray:
    """Return, for each ellipse, the mean v of the large grounded ellipses at about its u."""
    grounded = np.flatnonzero(is_grounded)
    grounded = grounded[np.argsort(-ellipses.radius[grounded])]
    cells = np.round(ellipses.u[grounded] * 50) + 1j * np.round(ellipses.v[grounded] * 100)
    grounded = grounded[np.unique(cells, return_index=True)[1]]
    gap = (np.abs(ellipses.u[:, None] - ellipses.u[grounded]) - ellipses.radius[grounded]).clip(min=0)
    weights = (ellipses.radius[grounded] ** 2 / (gap**2 + (0.7 * ellipses.radius[:, None] + 0.01) ** 2)) ** 2
    return weights @ ellipses.v[grounded] / weights.sum(1)


def _build_walls(
    silhouette: Silhouette, contact: ContactLine, ellipses: _Ellipses, is_grounded: np.ndarray, camera: FloorCamera
) -> Cylinders:
    """Return the walls that rise from a prism's base as far as the silhouette allows. They give a box its corners."""
    u, v, radius = (values[is_grounded] for values in (ellipses.u, ellipses.v, ellipses.radius))
    largest = radius.argmax()
    middle_u, middle_v = contact.find_base_center()
    u = np.concatenate([u, 2 * middle_u - u])
    v = np.concatenate([v, 2 * middle_v - v])
    cell_height, cell_width = silhouette.cell_size
    free_radius = ndimage.distance_transform_edt(silhouette.level > 0, (cell_height / contact.aspect, cell_width))
    rises = np.linspace(0, silhouette.height, 128)
    path = silhouette.sample_cells(free_radius, u[:, None], v[:, None] + rises)
    radius = np.minimum(np.tile(radius, 2), path[:, 0])
    is_blocked = path < np.maximum(radius[:, None] - 2 * cell_width, cell_width / 2)
    heights = rises[(is_blocked.argmax(1) - 1).clip(min=0)]
    table = np.stack([u, v, radius, heights.clip(max=heights[largest])])[:, radius > 0]

    center_u, floor_v, half_width, height = torch.from_numpy(table).float()
    z = camera.intersect_floor(floor_v)
    half_width = half_width * camera.get_scale(0.0, z)
    return Cylinders(
        x=camera.unproject_column(center_u, 0.0, z),
        z=z,
        bottom=torch.zeros_like(z),
        top=camera.intersect_wall(floor_v + height, z).clamp(min=0),
        radius_x=half_width,
        radius_z=half_width * contact.aspect / camera.sine,
    )


def _place_cylinders(
    silhouette: Silhouette,
    contact: ContactLine,
    ellipses: _Ellipses,
    floor_rows: np.ndarray,
    camera: FloorCamera,
    flatness: float,
) -> Cylinders:
    """Return one cylinder for each ellipse, on the ray through its center."""
    thickness_map = ndimage.distance_transform_edt(silhouette.level > 0, silhouette.cell_size)
    thickness = np.minimum(silhouette.sample_cells(thickness_map, ellipses.u, ellipses.v), ellipses.radius)
    table = np.stack([ellipses.u, ellipses.v, ellipses.radius, thickness, floor_rows])
    u, v, radius, half_thickness, floor_v = torch.from_numpy(table).float()

    z = camera.intersect_floor(floor_v)
    y = camera.intersect_wall(v, z).clamp(min=0)
    # A handle or a leg is as deep as it is thick; what remains of its ellipse's height is its own height.
    radius_z = radius * contact.aspect / camera.sine
    rounded = torch.maximum(radius_z, radius_z.lerp(half_thickness, _ROUNDNESS))
    radius_z = radius_z.lerp(rounded, smoothstep(y, 0.1, 0.4))
    thinness = smoothstep(half_thickness, *reversed(_THIN_RANGE)) * (v > floor_v)
    radius_z = radius_z.lerp(half_thickness, thinness)
    half_height = (radius * contact.aspect - radius_z * camera.sine).clamp(min=0) + silhouette.cell_size[0]
    bottom = (y - half_height).clamp(min=0)
    top = y + half_height
    if flatness:
        lying_top = (1.4 * half_thickness).clamp(max=_MAX_LYING_THICKNESS)
        y = y.lerp(lying_top / 2, flatness)
        z = camera.intersect_floor(v, y)
        bottom = bottom * (1 - flatness)
        top = top.lerp(lying_top, flatness)
    scale = camera.get_scale(y, z).clamp(min=0.2)
    return Cylinders(camera.unproject_column(u, y, z), z, bottom, top, radius * scale, radius_z * scale)


def _connect_cylinders(cylinders: Cylinders, edges: np.ndarray, cell_size: float) -> Cylinders:
    """Add cylinders between adjacent ones that the placement has pulled apart, so that the solid has no gaps."""
    table = torch.stack(tuple(cylinders), 1)
    start, end = table[torch.from_numpy(edges)].unbind(1)
    steps = (end - start).abs()
    tolerance = (0.08 * torch.minimum(start[:, 4:], end[:, 4:])).clamp(min=cell_size)
    counts = torch.maximum((steps[:, :2] / tolerance).amax(1), steps[:, 2] / (2 * cell_size))
    counts = counts.clamp(max=_MAX_SUBDIVISIONS).long()
    edge, position = enumerate_ranges(counts)
    inserted = start[edge].lerp(end[edge], ((position + 1) / (counts[edge] + 1))[:, None])
    return Cylinders(*torch.cat([table, inserted]).T)


def enumerate_ranges(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return (i, j) for every index i of `counts` [N] and every j below `counts[i]`."""
    index = torch.repeat_interleave(counts)
    return index, torch.arange(len(index)) - (counts.cumsum(0) - counts).index_select(0, index)
