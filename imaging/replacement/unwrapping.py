"""Gives the points of a masked surface their position in the flat sheet that covers it.

Geometry comes from the outline alone: a quadrilateral is a plane in perspective, a region that fills the bottom of the
photo is a floor, one that runs out of the photo elsewhere is a wall, and any other is a rounded body.
"""

import numpy as np
import torch
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

from ..filters import gaussian_blur, inpaint_push_pull, resize_image
from .silhouettes import (
    compute_convex_hull,
    compute_iou,
    compute_polygon_area,
    fit_quadrilateral,
    get_pixel_centers,
    limit_size,
    rasterize_convex_polygon,
)
from .surfaces import Surface

_FOCAL_LENGTH = 0.9
"""In units of the photo's longer side: 32 mm on a full-frame camera."""
_MIN_QUADRILATERAL_SHARE = 0.94
_MAX_FORESHORTENING = 6
_MIN_FLOOR_WIDTH = 0.6
_CAMERA_PITCH = np.radians(10)
_MIN_HORIZON_GAP = 0.3
"""A floor's far edge is at least this share of its height in the photo below the horizon."""
_STEEP_HORIZON_GAP = 0.9
"""The same for a floor that runs out of the top of the photo."""
_BODY_ELEVATION = 0.25
"""The tangent of the angle from which the camera looks down on a body, whose rows then show as arcs."""
_BODY_GRID_SIDE = 96
_BODY_DEPTH = 0.8
_MAX_BODY_SLOPE = 2.0


def find_corners(surface: Surface, min_share: float = _MIN_QUADRILATERAL_SHARE) -> np.ndarray | None:
    """Return the corners [4,2] on the working grid, if they span `min_share` of the surface's convex hull."""
    region = (surface.grid_mask > 0.5).numpy()
    corners = fit_quadrilateral(region)
    if compute_polygon_area(corners) < min_share * compute_polygon_area(compute_convex_hull(region)):
        return None
    edge_lengths = np.linalg.norm(np.roll(corners, -1, axis=0) - corners, axis=1)
    is_filled = compute_iou(region, rasterize_convex_polygon(corners, region.shape)) > 0.75
    # In a triangle, one edge is a remnant, and its vanishing point is meaningless.
    return corners if is_filled and (edge_lengths > 0.2 * np.roll(edge_lengths, 2)).all() else None


def unwrap_surface(surface: Surface) -> tuple[Tensor, bool]:
    """Return each cell's position [h,w,2] on the sheet, in arbitrary units, and whether the surface is a plane."""
    mask = surface.grid_mask > 0.5
    frame = surface.frame
    box = surface.box
    top, bottom, left, right = (
        float(edge.float().mean()) * is_at_frame
        for edge, is_at_frame in (
            (mask[0], box.top == frame.top),
            (mask[-1], box.bottom == frame.bottom),
            (mask[:, 0], box.left == frame.left),
            (mask[:, -1], box.right == frame.right),
        )
    )
    is_wide = box.width > _MIN_FLOOR_WIDTH * frame.width
    if is_wide and top < 0.75 * bottom and bottom * box.width > 0.45 * frame.width and (left or right):
        return _unwrap_floor(surface, _STEEP_HORIZON_GAP if top else _MIN_HORIZON_GAP), True
    corners = find_corners(surface)
    if corners is not None:
        return unwrap_plane(surface, corners), True
    if (is_wide and (top or left or right)) or (top and (left or right)):
        return get_pixel_centers(*mask.shape), True
    return unwrap_body(surface), False


def _convert_to_rays(surface: Surface, points: np.ndarray) -> np.ndarray:
    """Return the camera's rays [...,3] through `points` [...,2] of the working grid."""
    box = surface.box
    pixels = points * (box.width / surface.grid_mask.shape[1], box.height / surface.grid_mask.shape[0])
    offsets = pixels + np.array([box.left, box.top]) - np.array(surface.frame.center[::-1])
    return np.concatenate([offsets / (_FOCAL_LENGTH * surface.frame.longer_side), np.ones_like(offsets[..., :1])], -1)


def _intersect_plane(surface: Surface, x_axis: np.ndarray, y_axis: np.ndarray) -> Tensor:
    """Return the coordinates [h,w,2] along two directions [3] at which each cell's ray meets a plane they span."""
    rays = _convert_to_rays(surface, get_pixel_centers(*surface.grid_mask.shape).numpy())
    x_axis, y_axis = (axis / np.linalg.norm(axis) for axis in (x_axis, y_axis))
    components = rays @ np.linalg.inv(np.stack([x_axis, y_axis, np.cross(x_axis, y_axis)]))
    # Cells beyond the plane's horizon are outside the mask, and only need finite values.
    min_component = 0.5 * np.abs(components[..., 2][(surface.grid_mask > 0.5).numpy()]).min()
    return torch.from_numpy(components[..., :2] / components[..., 2:].clip(min=max(min_component, 1e-3))).float()


def unwrap_plane(surface: Surface, corners: np.ndarray) -> Tensor:
    """Unwrap a rectangle in perspective that has `corners` [4,2], clockwise from the top left."""
    top_left, top_right, bottom_right, bottom_left = _convert_to_rays(surface, corners)
    # The depths that make the corners a parallelogram in space.
    depths = np.linalg.solve(np.stack([top_right, bottom_left, -bottom_right], 1), top_left)
    axes = np.stack([depths[0] * top_right - top_left, depths[1] * bottom_left - top_left])
    # In a small quadrilateral, a corner that is a few pixels off reads as a steep tilt.
    apparent_lengths = np.linalg.norm(corners[[1, 3]] - corners[0] + corners[2] - corners[[3, 1]], axis=1)
    stretches = np.linalg.norm(axes, axis=1) / apparent_lengths
    max_stretch = 1 + _MAX_FORESHORTENING * (surface.box.longer_side / surface.frame.longer_side) ** 2
    corrections = np.minimum(max_stretch * stretches.min() / stretches, 1)
    return _intersect_plane(surface, *axes) * torch.from_numpy(corrections).float()


def _unwrap_floor(surface: Surface, horizon_gap: float) -> Tensor:
    """Unwrap a level floor. The camera looks slightly down, or further if the floor reaches higher in the photo."""
    height = len(surface.grid_mask)
    horizon = _convert_to_rays(surface, np.array([0, -horizon_gap * height]))[1]
    pitch = max(_CAMERA_PITCH, -np.arctan(horizon))
    return _intersect_plane(surface, np.array([1.0, 0, 0]), np.array([0, np.sin(pitch), -np.cos(pitch)]))


def unwrap_body(surface: Surface) -> Tensor:
    """Unwrap the outline inflated to a rounded body, so that a pattern is foreshortened towards its sides."""
    centers = get_pixel_centers(*surface.grid_mask.shape)
    coarse_mask = limit_size(surface.grid_mask, _BODY_GRID_SIDE)
    region = ndimage.binary_fill_holes(coarse_mask.numpy() > 0.5)
    if min(region.shape) < 3 or region.sum() < 9:
        return centers
    height, width = region.shape
    # Rows and columns, as a garment or a vase is a cylinder rather than a cushion: its top and bottom are cut edges.
    axis_weights = (0.15, 1.0)
    differences = [
        sparse.kron(sparse.diags([-1.0, 1.0], [0, 1], (height - 1, height)), sparse.identity(width), "csc"),
        sparse.kron(sparse.identity(height), sparse.diags([-1.0, 1.0], [0, 1], (width - 1, width)), "csc"),
    ]
    differences = [matrix[:, region.ravel()] for matrix in differences]
    identity = 1e-6 * sparse.identity(region.sum())
    laplacian = sum(weight * matrix.T @ matrix for weight, matrix in zip(axis_weights, differences, strict=True))
    # Where the Laplacian of its square is -2, a strip's cross-section is a semicircle.
    depth = np.zeros(region.shape)
    depth[region] = _BODY_DEPTH * np.sqrt(spsolve(laplacian + identity, np.full(region.sum(), 2.0)).clip(min=0))

    # Integrate the extra arc length along each row. Its smoothness across rows keeps the pattern from shearing.
    is_link = [np.asarray(abs(matrix).sum(1)).ravel() == 2 for matrix in differences]
    along_y, along_x = (matrix.tocsr()[rows] for matrix, rows in zip(differences, is_link, strict=True))
    stretch = np.hypot(1, (along_x @ depth[region]).clip(-_MAX_BODY_SLOPE, _MAX_BODY_SLOPE)) - 1
    system = along_x.T @ along_x + 0.3 * along_y.T @ along_y + identity
    shift = np.zeros((height, width, 2), np.float32)
    shift[region, 0] = spsolve(system.tocsc(), along_x.T @ stretch)
    shift[..., 1] = -_BODY_ELEVATION * depth
    extended = gaussian_blur(inpaint_push_pull(torch.from_numpy(shift), torch.from_numpy(region).float()), 1.0)
    return centers + resize_image(extended, *centers.shape[:2]) * centers.shape[1] / width
