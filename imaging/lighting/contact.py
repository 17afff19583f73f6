"""Finds which part of an object's lower contour touches the floor.

Seen from above, a part of the contour that is higher in the image is either off the floor or further away. An edge on
the floor is foreshortened by the sine of the camera's elevation, so a gentle slope is taken for contact and a steep one
for an overhang.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from scipy.spatial import ConvexHull

from .silhouette import Silhouette

_MIN_ELEVATION = 16.0
"""The contour is read as if seen from at least this angle: the cut-out's own camera may have been higher."""
_MAX_ELEVATION = 55.0
_PRIOR_ELEVATION = 24.0
_APPARENT_ELEVATIONS = (14.0, 28.0, 36.0, 45.0)
_ESTIMATED_ELEVATIONS = (14.0, 28.0, 28.0, 20.0)
"""A ball looks the same from every height, so a very round bottom is no evidence of a high camera."""
# Lengths are in object sizes.
_EMPTY_HEIGHT = 4.0
"""The contour's v in an empty column."""
_SLOPE_WINDOW = 0.02
_TOLERANCE = 0.003
_MIN_PROMINENCE = 0.012
_MAX_RISE_PER_PROMINENCE = 4.0
_MIN_SYMMETRY = 0.85
# Slopes on the floor, before foreshortening.
_GENTLE_SLOPE = 1.5
_STEEP_SLOPE = 7.0
_MAX_CORNER_SLOPE = 3.0
"""This one is in the image."""
# Shares of the object's width.
_MAX_FOOTPRINT_DEPTH = 1.2
_MIN_DEPTH_RATIO = 0.55
_MIN_CORNER_SIDE = 0.18
_MIN_PRISM_WIDTH = 0.7
_MIN_BASE_DEPTH = 1.05
"""The least depth of a prism's base, in depths of the ellipse that spans it."""
# The largest deviation from the chord, as a share of the chord: of a box's edge, and of a shoe's side.
_MAX_EDGE_CURVATURE = 0.025
_MAX_SIDE_CURVATURE = 0.09


class BaseShape(Enum):
    """What an object stands on."""

    ROUND = auto()
    """One base that the body may overhang on all sides: a bottle, a bowl or a ball."""
    PRISM = auto()
    """One base with straight sides: a box or a shoe."""
    FEET = auto()
    """Several separate feet: a chair or a car."""


@dataclass(frozen=True)
class ContactLine:
    """The lower contour (`u`, `v`) of a silhouette, and whether each point `is_grounded`; all are [w].

    `aspect` is the height over the width, in the image, of a horizontal section of the object.
    """

    u: np.ndarray
    v: np.ndarray
    is_grounded: np.ndarray
    aspect: float
    base: BaseShape

    @property
    def rise(self) -> float:
        """The v of the highest point of contact."""
        return float(self.v[self.is_grounded].max())

    def compute_front_edge(self) -> np.ndarray:
        """Return the v [w] of the lower convex hull of the points of contact, which is level beyond its ends."""
        points = np.stack([self.u, self.v], axis=1)[self.is_grounded]
        # Two points high above the ends make the hull's other side, and keep it from being degenerate.
        lids = [(points[0, 0] - 1e-3, _EMPTY_HEIGHT), (points[-1, 0] + 1e-3, _EMPTY_HEIGHT)]
        vertices = np.sort(ConvexHull(np.concatenate([points, lids])).vertices)[:-2]
        return np.interp(self.u, *points[vertices].T)

    def find_base_center(self) -> tuple[float, float]:
        """Return the (u, v) of the middle of a single base."""
        ends = np.flatnonzero(self.is_grounded)[[0, -1]]
        shallowest = self.v.min() + _MIN_BASE_DEPTH * self.aspect * np.ptp(self.u[ends]) / 2
        return float(self.u[ends].mean()), float(max(self.v[ends].mean(), shallowest))

    def compute_middle_line(self) -> np.ndarray:
        """Return the v [w] halfway between the front edge of a prism's base and its hidden back edge.

        The back is taken to be the front, turned by half a circle.
        """
        center_u, center_v = self.find_base_center()
        front = self.compute_front_edge()
        return center_v + (front - np.interp(2 * center_u - self.u, self.u, front)) / 2


def find_contact_line(silhouette: Silhouette, camera_elevation: float) -> ContactLine:
    """Find the contact line of an upright object that is seen from `camera_elevation` degrees."""
    sine = math.sin(math.radians(min(max(camera_elevation, _MIN_ELEVATION), _MAX_ELEVATION)))
    line = _trace_contact(silhouette, sine)
    min_aspect = _MIN_DEPTH_RATIO * math.sin(math.radians(max(camera_elevation, _MIN_ELEVATION / 2)))
    return replace(line, aspect=max(min(line.aspect, sine), min_aspect))


def estimate_base_elevation(silhouette: Silhouette) -> float:
    """Estimate, in degrees, from how high the object was photographed, by the foreshortening of its base."""
    line = _trace_contact(silhouette, math.sin(math.radians(_PRIOR_ELEVATION)))
    if corner := _find_corner(line.u, line.v, silhouette.width):
        slopes = np.diff(line.v[list(corner)]) / np.diff(line.u[list(corner)])
        elevation = math.degrees(math.asin(min(math.sqrt(abs(slopes.prod())), 1)))
        return min(max(elevation, _ESTIMATED_ELEVATIONS[0]), _MAX_ELEVATION)
    return float(np.interp(math.degrees(math.asin(min(line.aspect, 1))), _APPARENT_ELEVATIONS, _ESTIMATED_ELEVATIONS))


def _trace_contact(silhouette: Silhouette, sine: float) -> ContactLine:
    """Return the contact line with the aspect that its shape suggests, which has no bounds."""
    u, v = silhouette.find_lower_contour()
    v = v.clip(max=_EMPTY_HEIGHT)
    max_rise = v.min() + _MAX_FOOTPRINT_DEPTH * silhouette.width * sine
    is_grounded = np.zeros(len(u), dtype=bool)
    if corner := _find_corner(u, v, silhouette.width):
        left, _, right = corner
        is_grounded[left : right + 1] = True
        return ContactLine(u, v, is_grounded, _measure_aspect(u, v, left, right), BaseShape.PRISM)
    aspects = []
    base = BaseShape.ROUND
    for tip in _find_feet(silhouette, u, v, sine, max_rise):
        if is_grounded[tip]:
            continue
        gentle = [_follow_contour(u, v, tip, side, _GENTLE_SLOPE * sine, max_rise) for side in (-1, 1)]
        steep = [_follow_contour(u, v, tip, side, _STEEP_SLOPE * sine, max_rise) for side in (-1, 1)]
        ends = list(gentle)
        for side in (0, 1):
            # A bowl or a ball rises steeply on both sides. A box that is turned does so on one, in a straight line.
            is_one_sided = abs(steep[side] - gentle[side]) > 2.5 * abs(steep[1 - side] - gentle[1 - side])
            if is_one_sided and _is_straight(u, v, tip, steep[side], _MAX_SIDE_CURVATURE):
                ends[side] = steep[side]
                base = BaseShape.PRISM
        is_wide = u[ends[1]] - u[ends[0]] > _MIN_PRISM_WIDTH * silhouette.width
        if is_wide and all(_is_straight(u, v, tip, end, _MAX_EDGE_CURVATURE) for end in ends):
            base = BaseShape.PRISM
        is_grounded[ends[0] : ends[1] + 1] = True
        # On a round base the contour stops short of the ellipse's ends.
        aspects.append(_measure_aspect(u, v, *steep) * (1.13 if base is BaseShape.ROUND else 1))
    if len(aspects) > 1:
        base = BaseShape.FEET
        aspects[0] = 1.4 * float(np.ptp(v[is_grounded])) / float(np.ptp(u[is_grounded]))
    elif base is BaseShape.ROUND and silhouette.measure_symmetry() < _MIN_SYMMETRY:
        # A shoe seen from the side has the lower contour of a dish, but not its depth.
        aspects[0] = min(aspects[0], 0.45 * silhouette.height / silhouette.width)
    return ContactLine(u, v, is_grounded, max(aspects[0], 0.0), base)


def _find_corner(u: np.ndarray, v: np.ndarray, width: float) -> tuple[int, int, int] | None:
    """Return the indices of the left, front and right corners of a box's base, if the contour is such a V.

    From a high camera both of its sides are steep. For a right angle, the product of their slopes is the squared sine
    of the camera's elevation, so at most 1.
    """
    tip = int(v.argmin())
    ends = [_follow_contour(u, v, tip, side, _MAX_CORNER_SLOPE, max_rise=v[tip] + width) for side in (-1, 1)]
    runs = np.abs(u[ends] - u[tip])
    if runs.min() < _MIN_CORNER_SIDE * width or runs.sum() < _MIN_PRISM_WIDTH * width:
        return None
    is_straight = all(_is_straight(u, v, tip, end, _MAX_EDGE_CURVATURE) for end in ends)
    return (ends[0], tip, ends[1]) if is_straight and np.prod((v[ends] - v[tip]) / runs) <= 1.1 else None


def _measure_aspect(u: np.ndarray, v: np.ndarray, left: int, right: int) -> float:
    """Return the aspect of the ellipse that has about twice the area between the contour and its chord."""
    return 3.1 * float(_measure_bulge(v, left, right).mean() / (u[right] - u[left] + _SLOPE_WINDOW))


def _find_feet(silhouette: Silhouette, u: np.ndarray, v: np.ndarray, sine: float, max_rise: float) -> list[int]:
    """Return the indices of the contour's local minima that stand on the floor, lowest first."""
    # The parabola leaves a flat bottom one lowest point.
    tips, prominences = _find_minima(v + 1e-6 * (u - 1e-4) ** 2)
    lowest = tips[v[tips].argmin()]
    rise = v[tips] - v[lowest]
    # A rear leg hangs far below its surroundings; the bottom of a handle does not, and has a hole above it.
    is_prominent = rise <= _MAX_RISE_PER_PROMINENCE * prominences
    above = silhouette.sample_cells(silhouette.level, u[tips, None], v[tips, None] + np.linspace(0.02, 0.2, 12))
    is_solid = (above > 0).mean(1) > 0.75
    is_level = rise <= np.where(is_solid, _GENTLE_SLOPE, 0.7) * sine * np.abs(u[tips] - u[lowest])
    feet = tips[(is_prominent | is_level) & (v[tips] <= max_rise)]
    return feet[v[feet].argsort()].tolist()


def _find_minima(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the prominent local minima of `values`, and their prominences.

    `scipy.signal.find_peaks` does the same, but takes longer to import than a shadow takes to cast.
    """

    def measure_barrier(path: np.ndarray) -> float:
        return path[np.minimum.accumulate(path) >= path[0]].max() - path[0]

    indices = np.flatnonzero((values[1:-1] < values[:-2]) & (values[1:-1] <= values[2:])) + 1
    prominences = np.array([min(measure_barrier(values[index::side]) for side in (-1, 1)) for index in indices])
    return indices[prominences >= _MIN_PROMINENCE], prominences[prominences >= _MIN_PROMINENCE]


def _follow_contour(u: np.ndarray, v: np.ndarray, start: int, side: int, max_slope: float, max_rise: float) -> int:
    """Return the last index, from `start` towards `side` (-1 or 1), before the contour exceeds either limit."""
    step = float(u[1] - u[0])
    window = max(round(_SLOPE_WINDOW / step), 1)
    path = v[start::side]
    behind = path[(np.arange(len(path)) - window).clip(min=0)]
    is_beyond = (np.abs(path - behind) > max_slope * window * step + _TOLERANCE) | (path > max_rise)
    return start + side * (int(is_beyond.argmax()) - 1)


def _measure_bulge(v: np.ndarray, start: int, end: int) -> np.ndarray:
    """Return how far each point from index `start` to `end` lies below their chord."""
    section = v[min(start, end) : max(start, end) + 1]
    return np.linspace(section[0], section[-1], len(section)) - section


def _is_straight(u: np.ndarray, v: np.ndarray, start: int, end: int, max_curvature: float) -> bool:
    """Return whether the contour from `start` to `end` stays within `max_curvature` times its chord of that chord."""
    chord = math.hypot(u[end] - u[start], v[end] - v[start])
    # The last points may already round the corner.
    end -= int(0.08 * (end - start))
    return bool(np.abs(_measure_bulge(v, start, end)).max() <= max_curvature * chord + _TOLERANCE)
