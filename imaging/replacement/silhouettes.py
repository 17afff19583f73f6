"""Measures the outlines of boolean masks. Points are (x, y), and a pixel's center is at its index plus 0.5."""

import numpy as np
import torch
from scipy import ndimage, spatial
from torch import Tensor

from ..boxes import Box
from ..filters import EIGHT_CONNECTED, resize_bilinear

SILHOUETTE_SIDE = 192
_CLOCKWISE_STEPS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))


def limit_size(values: Tensor, longer_side: int) -> Tensor:
    """Downsample `values` [H,W,...] until neither side exceeds `longer_side`."""
    scale = longer_side / max(values.shape[:2])
    if scale >= 1:
        return values
    return resize_bilinear(values, *(max(round(length * scale), 1) for length in values.shape[:2]))


def get_solid_box(alpha: Tensor) -> Box:
    """Return the bounds of the part of `alpha` [H,W] that has over half its largest opacity."""
    return Box.from_mask(alpha, float(alpha.max()) / 2)


def extract_silhouette(alpha: Tensor) -> np.ndarray:
    """Return the solid part of `alpha` [H,W], cropped to `get_solid_box`, with a longer side of `SILHOUETTE_SIDE`."""
    box = get_solid_box(alpha)
    shape = (max(round(length * SILHOUETTE_SIDE / box.longer_side), 1) for length in (box.height, box.width))
    resized = resize_bilinear(alpha[box.slices], *shape)
    return (resized > resized.max() / 2).numpy()


def select_largest_component(region: np.ndarray) -> np.ndarray:
    labels, component_count = ndimage.label(region, EIGHT_CONNECTED)
    return labels == np.bincount(labels[region]).argmax() if component_count else region


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / max((first | second).sum(), 1))


def get_pixel_centers(height: int, width: int) -> Tensor:
    """Return the (x, y) [height,width,2] of each pixel's center."""
    return torch.stack(torch.meshgrid(torch.arange(width) + 0.5, torch.arange(height) + 0.5, indexing="xy"), 2)


def trace_contour(region: np.ndarray, point_count: int) -> np.ndarray:
    """Return evenly spaced points [point_count,2] around the largest component, clockwise from its top center."""
    padded = np.pad(select_largest_component(region), 1)
    start = tuple(np.argwhere(padded)[0])
    path = [start]
    direction = 0
    for _ in range(4 * padded.size):
        for turn in range(-2, 6):
            row_step, column_step = _CLOCKWISE_STEPS[(direction + turn) % 8]
            position = (path[-1][0] + row_step, path[-1][1] + column_step)
            if padded[position]:
                direction = (direction + turn) % 8
                path.append(position)
                break
        if path[-1] == start:
            break
    points = ndimage.gaussian_filter1d(np.array(path, float)[:, ::-1] - 0.5, 1.0, axis=0, mode="wrap")
    is_upper = points[:, 1] <= np.median(points[:, 1])
    center_x = np.median(np.nonzero(padded)[1]) - 0.5
    first_index = np.where(is_upper, 4 * np.abs(points[:, 0] - center_x) + points[:, 1], np.inf).argmin()
    points = np.roll(points, -first_index, axis=0)
    points = np.concatenate([points, points[:1]])
    lengths = np.concatenate([[0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])
    positions = np.linspace(0, lengths[-1], point_count, endpoint=False)
    return np.stack([np.interp(positions, lengths, points[:, axis]) for axis in (0, 1)], 1)


def compute_convex_hull(region: np.ndarray) -> np.ndarray:
    """Return the clockwise vertices [N,2] of the convex hull of the pixels' corners."""
    points = np.argwhere(region & ~ndimage.binary_erosion(region))[:, ::-1]
    points = np.concatenate([points + corner for corner in ((0, 0), (1, 0), (0, 1), (1, 1))]).astype(float)
    return points[spatial.ConvexHull(points).vertices]


def compute_polygon_area(vertices: np.ndarray) -> float:
    x, y = vertices.T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def rasterize_convex_polygon(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels of a grid of `shape` within the clockwise `vertices` [N,2]."""
    offsets = get_pixel_centers(*shape).numpy()[:, :, None] - vertices
    edges = np.roll(vertices, -1, axis=0) - vertices
    return (edges[:, 0] * offsets[..., 1] >= edges[:, 1] * offsets[..., 0]).all(2)


def fit_quadrilateral(region: np.ndarray) -> np.ndarray:
    """Return the corners [4,2] of the largest quadrilateral in the convex hull, clockwise from the top left one."""
    hull = compute_convex_hull(region)
    offsets = hull[None] - hull[:, None]
    # Twice the signed area of each triangle: a diagonal's two vertices, then a third.
    areas = offsets[:, :, None, 0] * offsets[:, None, :, 1] - offsets[:, :, None, 1] * offsets[:, None, :, 0]
    first, third = np.unravel_index((areas.max(2) - areas.min(2)).argmax(), areas.shape[:2])
    corners = hull[[first, areas[first, third].argmin(), third, areas[first, third].argmax()]]
    edges = np.roll(corners, -1, axis=0) - corners
    directions = edges / np.maximum(np.linalg.norm(edges, axis=1, keepdims=True), 1e-9)
    uprightness = directions[:, 0] + np.roll(directions[:, 1], -1) - np.roll(directions[:, 0], -2)
    return np.roll(corners, -uprightness.argmax(), axis=0)


def fit_ellipse(region: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the ellipse with the moments of `region`, and their IoU.

    The ellipse is its center [2] and the symmetric matrix [2,2] that maps the unit disc to it without rotation.
    """
    centers = get_pixel_centers(*region.shape).numpy()
    center = centers[region].mean(0)
    offsets = centers[region] - center
    variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets) + np.eye(2) / 12)
    matrix = axes @ np.diag(2 * np.sqrt(variances)) @ axes.T
    intersection = (np.linalg.norm(offsets @ np.linalg.inv(matrix), axis=1) <= 1).sum()
    return center, matrix, float(intersection / (len(offsets) + np.pi * np.linalg.det(matrix) - intersection))
