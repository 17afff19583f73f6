"""An object's outline, at a working resolution and in the units of `camera.py`."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..boxes import Box, Patch
from ..filters import label_components, resize_bilinear

_MIN_RESOLUTION = 160
_MAX_RESOLUTION = 560
_PADDING = 2
_MIN_COMPONENT_SHARE = 0.01
"""A component below this share of the largest one's area is a speck of the matte, not a part that stands."""


@dataclass(frozen=True)
class Silhouette:
    """The opaque part of a placed object.

    Attributes:
        box: its bounds in the image.
        level: [h,w], positive inside and zero on the outline; it covers `box` and `_PADDING` more cells.
        opacity: the object's typical alpha, which is below 1 for glass.
    """

    box: Box
    level: np.ndarray
    opacity: float

    @classmethod
    def from_patch(cls, patch: Patch) -> Self:
        """Extract the silhouette of a `patch` on the CPU that is not wholly transparent."""
        stride = math.ceil(patch.box.longer_side / _MAX_RESOLUTION)
        preview = torch.nn.functional.max_pool2d(patch.alpha[None], stride, ceil_mode=True)[0]
        opacity = float(preview.square().sum() / preview.sum())
        threshold = 0.5 if opacity > 0.85 else opacity / 2
        labels, _ = label_components(preview > threshold)
        areas = labels.flatten().bincount()
        areas[0] = 0
        is_kept = (areas > _MIN_COMPONENT_SHARE * areas.max())[labels]
        coarse_box = Box.from_mask(is_kept).scale_by(stride)
        box = Box.from_mask(patch.alpha[coarse_box.slices], threshold).shift_by(coarse_box.top, coarse_box.left)

        zoom = min(max(box.longer_side, _MIN_RESOLUTION), _MAX_RESOLUTION) / box.longer_side
        shape = (math.ceil(box.height * zoom), math.ceil(box.width * zoom))
        alpha = resize_bilinear(patch.alpha[box.slices], *shape)
        # Downsampling can take a hairline below the threshold.
        threshold = min(threshold, float(alpha.max()) / 2)
        labels, _ = label_components(alpha > threshold)
        areas = labels.flatten().bincount()
        is_speck = areas < _MIN_COMPONENT_SHARE * areas[1:].max()
        is_speck[0] = False
        level = np.pad(alpha.masked_fill(is_speck[labels], 0).numpy(), _PADDING) - threshold
        return cls(box.shift_by(patch.box.top, patch.box.left), level, min(opacity / 0.85, 1.0))

    @property
    def size(self) -> int:
        """The unit of length, in pixels."""
        return self.box.longer_side

    @property
    def width(self) -> float:
        return self.box.width / self.size

    @property
    def height(self) -> float:
        return self.box.height / self.size

    @property
    def cell_size(self) -> tuple[float, float]:
        """The height and width of a cell of `level`."""
        row_count, column_count = (length - 2 * _PADDING for length in self.level.shape)
        return self.height / row_count, self.width / column_count

    def convert_to_units(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return (u, v) of image coordinates, in which a pixel's center is at its index plus 0.5."""
        return (columns - self.box.center[1]) / self.size, (self.box.bottom - rows) / self.size

    def convert_to_pixels(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return (rows, columns): the inverse of `convert_to_units`."""
        return self.box.bottom - v * self.size, self.box.center[1] + u * self.size

    def locate_cells(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (u, v) of fractional indices into `level`."""
        cell_height, cell_width = self.cell_size
        u = (columns + 0.5 - _PADDING) * cell_width - self.width / 2
        return u, self.height - (rows + 0.5 - _PADDING) * cell_height

    def sample_cells(self, values: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the nearest of `values`, which have the shape of `level`, to each (u, v)."""
        cell_height, cell_width = self.cell_size
        rows = ((self.height - v) / cell_height + _PADDING).clip(0, values.shape[0] - 1)
        columns = ((u + self.width / 2) / cell_width + _PADDING).clip(0, values.shape[1] - 1)
        return values[rows.astype(int), columns.astype(int)]

    def measure_symmetry(self) -> float:
        """Return the intersection over union of the silhouette and its mirror image."""
        is_inside = self.level > 0
        return float((is_inside & is_inside[:, ::-1]).sum() / (is_inside | is_inside[:, ::-1]).sum())

    def find_outline(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (u, v) of the unordered points at which the outline crosses the rows and columns of `level`."""
        rows, columns = _find_zero_crossings(self.level)
        other_columns, other_rows = _find_zero_crossings(self.level.T)
        return self.locate_cells(np.concatenate([rows, other_rows]), np.concatenate([columns, other_columns]))

    def find_lower_contour(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (u, v) of the lowest point in each column of `level`; v is infinite in an empty column."""
        rows, columns = _find_zero_crossings(self.level)
        lowest_rows = np.full(self.level.shape[1], -np.inf)
        np.maximum.at(lowest_rows, columns, rows)
        return self.locate_cells(lowest_rows, np.arange(len(lowest_rows)))


def _find_zero_crossings(level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractional row and the column of each change of sign between two rows of `level`."""
    rows, columns = np.nonzero(np.diff(level > 0, axis=0))
    above = level[rows, columns]
    return rows + above / (above - level[rows + 1, columns]), columns
