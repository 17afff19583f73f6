"""Maps a garment's product photo onto a worn garment, so that collar, sleeves, legs and hem land on their own kind.

The two outlines are matched in order, which rules out a reflection. A mesh over the worn garment follows the matches
as rigidly as possible (Sorkine and Alexa, 2007). It is stiffest far from the outline, where the print is.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage, sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from ..cutouts import Cutout
from ..filters import dilate_square, gaussian_blur, inpaint_push_pull, sample_grid
from .garment_shapes import cut_neck_opening, has_legs, has_neckline, has_skin_above, measure_torso
from .references import extend_colors
from .silhouettes import extract_silhouette, get_pixel_centers, get_solid_box, trace_contour
from .surfaces import Surface, TextureMapping

_POINT_COUNT = 240
_CELL_SIZE = 4
"""The mesh's spacing, in pixels of a silhouette."""
_MAX_ANISOTROPY = 1.25
_NORMAL_WEIGHT = 14.0
"""Outlines match when they face the same way: a difference of 1 in their normals costs as much as this distance."""
_STIFFNESS_SCHEDULE = (12, 6, 3, 1.5, 1, 0.7)
_BENDING_WEIGHT = 2.0
_INSET = 1.5
_COLLAR_HEIGHT = 0.25
_MAX_SKIP_COST = 8.0
"""The cost of leaving a point of the reference unmatched. A sleeve that touches the torso hides its inner side."""
_FABRIC_SHIFT = 0.05
_MIN_AREA_RATIO = 0.1


def map_garment(surface: Surface, garment: Cutout) -> TextureMapping:
    target = extract_silhouette(surface.mask)
    source_box = get_solid_box(garment.alpha)
    color = garment.color[source_box.slices]
    alpha = garment.alpha[source_box.slices]
    if (has_neckline(target) or has_skin_above(surface)) and not has_legs(extract_silhouette(alpha)):
        alpha = cut_neck_opening(extend_colors(color, alpha), alpha)
    source_box = get_solid_box(alpha)
    source = extract_silhouette(alpha)
    scale, shift = _fit_torso(target, source)
    displacement = _fit_mesh(target, source, scale, shift)

    box = get_solid_box(surface.mask)
    cell_size = torch.tensor(surface.mask.shape[::-1]) / torch.tensor(surface.grid_mask.shape[::-1])
    points = get_pixel_centers(*surface.grid_mask.shape) * cell_size - torch.tensor([box.left, box.top])
    points *= torch.tensor([target.shape[1] / box.width, target.shape[0] / box.height])
    grid = (points / _CELL_SIZE + 0.5) / torch.tensor(displacement.shape[1::-1]) * 2 - 1
    points += sample_grid(displacement, grid, "bicubic", "border")
    points = points * torch.from_numpy(scale).float() + torch.from_numpy(shift).float()
    points *= torch.tensor([source_box.width / source.shape[1], source_box.height / source.shape[0]])
    return TextureMapping(_extend_fabric(color, alpha), points + torch.tensor([source_box.left, source_box.top]))


def _extend_fabric(color: Tensor, alpha: Tensor) -> Tensor:
    """Continue the pattern sideways into the gaps beside the sleeves and between the legs, which a wearer may close."""
    height, width = alpha.shape
    is_known = ~dilate_square(alpha < 0.9 * alpha.max(), max(round(max(height, width) / 250), 1))
    color = extend_colors(color, alpha).clone()
    is_fillable = torch.arange(height)[:, None] > _COLLAR_HEIGHT * height
    for shift in [round(_FABRIC_SHIFT * width) * sign for sign in (1, -1)] * 2:
        is_wrapped = (torch.arange(width) - shift) // width != 0
        is_filled = is_fillable & ~is_known & is_known.roll(shift, 1) & ~is_wrapped
        color[is_filled] = color.roll(shift, 1)[is_filled]
        is_known = is_known | is_filled
    return color


def _fit_torso(target: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale [2] and shift [2] from `target` to `source` that align their tops and their torsos."""
    spans = [measure_torso(silhouette) for silhouette in (target, source)]
    if has_legs(source):
        hips = [np.nonzero(silhouette[: len(silhouette) // 4 + 1])[1] for silhouette in (target, source)]
        spans = [(columns.mean() + 0.5, columns.std() + 0.5) for columns in hips]
    (target_center, target_width), (source_center, source_width) = spans
    scale_y = len(source) / len(target)
    # The torso's width is unreliable where the arms touch it, and the whole width where they are raised.
    scale_x = np.median([source_width / target_width, source.shape[1] / target.shape[1], scale_y])
    scale_x = max(scale_x, min(source_width / target_width, scale_y), scale_y / 2)
    scale_y = min(scale_y, _MAX_ANISOTROPY * scale_x)
    scale_x = min(scale_x, _MAX_ANISOTROPY * scale_y)
    return np.array([scale_x, scale_y]), np.array([source_center - scale_x * target_center, 0])


def _compute_normals(contour: np.ndarray) -> np.ndarray:
    """Return the outward unit normals [N,2] of a clockwise `contour` [N,2]."""
    tangents = np.roll(contour, -2, axis=0) - np.roll(contour, 2, axis=0)
    return tangents[:, ::-1] * (1, -1) / np.maximum(np.linalg.norm(tangents, axis=1, keepdims=True), 1e-9)


def _match_contours(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Return the index [N] in `source` [M,2] of each point of `target` [N,2], by dynamic time warping."""
    features = [np.concatenate([points, _NORMAL_WEIGHT * _compute_normals(points)], 1) for points in (target, source)]
    costs = np.linalg.norm(features[0][:, None] - features[1], axis=2)
    skip_costs = costs.clip(max=_MAX_SKIP_COST)
    cumulative = skip_costs.cumsum(1)
    totals = cumulative.copy()
    entry_columns = np.zeros(costs.shape, int)
    columns = np.arange(len(source))
    for row in range(1, len(costs)):
        # A point matches the column at which the path enters its row. The path may then skip further columns.
        entries = np.minimum(totals[row - 1], np.append(np.inf, totals[row - 1, :-1])) + costs[row] - cumulative[row]
        best_entries = np.minimum.accumulate(entries)
        entry_columns[row] = np.maximum.accumulate(np.where(entries == best_entries, columns, 0))
        totals[row] = best_entries + cumulative[row]
    matches = np.zeros(len(target), int)
    column = len(source) - 1
    for row in range(len(target) - 1, 0, -1):
        column = matches[row] = entry_columns[row, column]
        if column and totals[row - 1, column - 1] < totals[row - 1, column]:
            column -= 1
    return matches


@dataclass(frozen=True)
class _Mesh:
    """The vertices of a regular grid that cover a silhouette. `indices` [rows,columns] is -1 at the others."""

    indices: np.ndarray

    @property
    def vertices(self) -> np.ndarray:
        return np.argwhere(self.indices >= 0)[:, ::-1] * float(_CELL_SIZE)

    def create_stencil(self, offsets: list[tuple[int, int]], weights: list[float]) -> sparse.csr_array:
        """Return the matrix that applies `weights` at the (row, column) `offsets`, wherever they are all vertices."""
        height, width = self.indices.shape
        padded = np.pad(self.indices, (0, 2), constant_values=-1)
        columns = np.stack([padded[dy : dy + height, dx : dx + width].ravel() for dy, dx in offsets], 1)
        columns = columns[(columns >= 0).all(1)]
        return self._create_matrix(columns, np.broadcast_to(weights, columns.shape))

    def create_interpolation(self, points: np.ndarray) -> sparse.csr_array:
        """Return the matrix that interpolates the vertices' values bilinearly at `points` [N,2]."""
        cells, fractions = np.divmod(points.clip(min=0) / _CELL_SIZE, 1)
        corners = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
        positions = cells.astype(int)[:, None] + corners
        weights = np.where(corners, fractions[:, None], 1 - fractions[:, None]).prod(2)
        columns = self.indices[positions[..., 1], positions[..., 0]]
        weights = weights * (columns >= 0)
        return self._create_matrix(columns.clip(min=0), weights / weights.sum(1, keepdims=True).clip(min=1e-9))

    def _create_matrix(self, columns: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
        rows = np.arange(len(columns)).repeat(columns.shape[1])
        return sparse.csr_array((weights.ravel(), (rows, columns.ravel())), (len(columns), self.indices.max() + 1))


def _create_mesh(silhouette: np.ndarray) -> _Mesh:
    is_cell = F.max_pool2d(torch.from_numpy(silhouette).float()[None], _CELL_SIZE, ceil_mode=True)[0]
    is_vertex = F.max_pool2d(F.pad(is_cell, (1, 1, 1, 1))[None], 2, 1)[0].numpy() > 0
    return _Mesh(np.where(is_vertex, is_vertex.cumsum().reshape(is_vertex.shape) - 1, -1))


def _fit_mesh(target: np.ndarray, source: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> Tensor:
    """Return the displacement [rows,columns,2] of a mesh that, with `scale` and `shift`, maps `target` to `source`."""
    mesh = _create_mesh(target)
    rest = mesh.vertices
    source_contour = (trace_contour(source, _POINT_COUNT) - shift) / scale
    source_normals = _compute_normals(source_contour)
    source_contour -= _INSET * source_normals
    on_contour = mesh.create_interpolation(trace_contour(target, _POINT_COUNT))
    depth = ndimage.distance_transform_edt(np.pad(mesh.indices >= 0, 1))[1:-1, 1:-1][mesh.indices >= 0]
    vertex_stiffness = 1 + 5 * (depth / depth.max()) ** 2

    edges = sparse.vstack([mesh.create_stencil([(0, 0), step], [-1.0, 1.0]) for step in ((0, 1), (1, 0))])
    bends = sparse.vstack(
        [
            mesh.create_stencil([(0, 0), (0, 1), (0, 2)], [1.0, -2.0, 1.0]),
            mesh.create_stencil([(0, 0), (1, 0), (2, 0)], [1.0, -2.0, 1.0]),
            mesh.create_stencil([(0, 0), (0, 1), (1, 0), (1, 1)], [1.4, -1.4, -1.4, 1.4]),
        ]
    )
    weighted_edges = edges.T @ sparse.diags_array(abs(edges) @ vertex_stiffness / 2)
    bending = bends.T @ sparse.diags_array(abs(bends) @ vertex_stiffness / 4) @ bends
    rigidity = weighted_edges @ edges + _BENDING_WEIGHT * bending
    anchor = 1e-5 * sparse.eye_array(len(rest))
    rest_edges = edges @ rest @ (1, 1j)

    positions = rest
    for stiffness in _STIFFNESS_SCHEDULE:
        contour = on_contour @ positions
        matches = _match_contours(contour, source_contour)
        residuals = source_contour[matches] - contour
        # A point far inside the reference's outline is at hair, a hand or a shorter hem, and has no counterpart.
        depths_inside = (residuals * source_normals[matches]).sum(1).clip(min=0)
        agreement = (_compute_normals(contour) * source_normals[matches]).sum(1).clip(min=0.3)
        weights = agreement / (1 + (depths_inside / (4 + stiffness)) ** 2)
        weighted_contour = on_contour.T @ sparse.diags_array(weights)
        solver = splu((stiffness * rigidity + weighted_contour @ on_contour + anchor).tocsc())
        contour_term = weighted_contour @ source_contour[matches] + anchor @ rest
        for _ in range(3):
            rotations = abs(edges) @ (abs(edges).T @ (edges @ positions @ (1, 1j) * rest_edges.conj()))
            rotated = rest_edges * rotations / np.abs(rotations).clip(min=1e-9)
            rigid_term = weighted_edges @ np.stack([rotated.real, rotated.imag], 1)
            positions = solver.solve(stiffness * rigid_term + contour_term)

    is_vertex = torch.from_numpy(mesh.indices >= 0)
    displacement = torch.zeros(*is_vertex.shape, 2)
    displacement[is_vertex] = torch.from_numpy(positions - rest).float()
    return _remove_fold_overs(inpaint_push_pull(displacement, is_vertex.float()), is_vertex)


def _remove_fold_overs(displacement: Tensor, is_vertex: Tensor) -> Tensor:
    """Smooth `displacement` [rows,columns,2] wherever it reverses a cell of the mesh, which would mirror a print."""
    is_cell = is_vertex[:-1, :-1] & is_vertex[1:, :-1] & is_vertex[:-1, 1:]
    for iteration in range(40):
        along_x = displacement[:-1].diff(dim=1) / _CELL_SIZE + torch.tensor([1, 0])
        along_y = displacement[:, :-1].diff(dim=0) / _CELL_SIZE + torch.tensor([0, 1])
        areas = along_x[..., 0] * along_y[..., 1] - along_x[..., 1] * along_y[..., 0]
        is_reversed = is_cell & (areas < _MIN_AREA_RATIO)
        if not is_reversed.any():
            return displacement
        weight = (20 * gaussian_blur(F.pad(is_reversed.float(), (0, 1, 0, 1)), 1.5)).clamp(max=1)
        displacement = displacement.lerp(gaussian_blur(displacement, 1 + iteration / 10), weight[..., None])
    return torch.zeros_like(displacement)
