"""Plans the square crops of an image that a model receives, and maps values between a crop and the image."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from .boxes import Box, copy_to_box
from .filters import EIGHT_CONNECTED, resample_image
from .masks import MASK_NOISE, denoise_mask, normalize_mask
from .validation import normalize_image, to_2d_mask

DEFAULT_FILL = 0.3
"""The share of a window's side that its object spans. The rest holds the shadow, and context that shows the light."""
MAX_ZOOM = 2.0
_MOVE_MARGIN = 1.6
"""The room for shadows in the window of a move, in object sizes."""
_CLUSTER_GRID_SIZE = 1024
_CLUSTER_GAP_RATIO = 0.12
_BASE_WINDOW_COUNT = 16
_MIN_AREA_PER_WINDOW = 64
"""Each window beyond `_BASE_WINDOW_COUNT` needs this many masked pixels, so that specks share windows."""


@dataclass(frozen=True)
class Window:
    """A `square` of an image of extent `frame`, which a model receives at `size`×`size`.

    A window edits only the part of the mask inside `subject`. Other parts that it shows have windows of their own.
    """

    square: Box
    subject: Box
    frame: Box
    size: int

    @classmethod
    def from_subject(cls, subject: Box, frame: Box, size: int, side: float) -> Self:
        """Return a window about `side` image pixels wide, centered on `subject` as far as `frame` allows."""
        side = min(round(max(side, size / MAX_ZOOM)), frame.longer_side)
        side = max(side, subject.longer_side)
        top = _clamp_start((subject.top + subject.bottom - side) // 2, side, frame.height)
        left = _clamp_start((subject.left + subject.right - side) // 2, side, frame.width)
        return cls(square=Box(top, left, top + side, left + side), subject=subject, frame=frame, size=size)

    @classmethod
    def from_move(cls, old: Box, new: Box, frame: Box, size: int, fill: float = DEFAULT_FILL) -> Self:
        """Return one window for the `old` and `new` boxes of a moved object, with room for a shadow beyond each."""
        object_side = max(old.longer_side, new.longer_side)
        side = max(object_side / fill, (old | new).longer_side + _MOVE_MARGIN * object_side)
        return cls.from_subject(old | new, frame, size, side)

    @property
    def side(self) -> int:
        return self.square.height

    @property
    def visible(self) -> Box:
        """The part of the square that is image and not padding."""
        return self.square & self.frame

    def widen_towards(self, box: Box, factor: float) -> "Window":
        """Return a window `factor` times as wide, centered on the union of the subject and `box`."""
        window = Window.from_subject(self.subject | box, self.frame, self.size, self.side * factor)
        return replace(window, subject=self.subject)

    def cut(self, image: Tensor) -> Tensor:
        """Validate `image` [H,W,C] and return the model's input [size,size,3]."""
        return self.crop_image(self.validate_image(image))

    def cut_mask(self, mask: Tensor) -> Tensor:
        """Validate `mask` [H,W] and return the share [size,size] of each model pixel that its subject covers."""
        return self.project_to_grid(
            denoise_mask(self.validate_mask(mask)[self.subject.slices]), self.subject, self.size
        )

    def validate_image(self, image: Tensor) -> Tensor:
        """Normalize `image`, and check that it has the size for which the window was planned."""
        image = normalize_image(image)
        if Box.from_image(image) != self.frame:
            raise ValueError(
                f"window was planned for a {self.frame.width}×{self.frame.height} image, but image is "
                f"{image.shape[1]}×{image.shape[0]}. Call plan_windows with a mask of this image."
            )
        return image

    def validate_mask(self, mask: Tensor) -> Tensor:
        """Return `mask` as float32 [H,W] at the image's size. A mask that already has this form is not copied."""
        if mask.shape == self.frame[2:] and mask.dtype == torch.float32:
            return mask.detach()
        return normalize_mask(mask, mask.new_empty(*self.frame[2:], 0))

    def crop_image(self, image: Tensor) -> Tensor:
        """Return the model's input [size,size,3] from a normalized `image` [H,W,C]."""
        return self.downsample_to_grid(image[..., :3], self.frame, self.size).clamp_(0, 1)

    def project_to_grid(self, values: Tensor, box: Box, grid_size: int) -> Tensor:
        """Resample `values` in [0, 1], which cover `box` and are zero elsewhere, to a grid over the square."""
        if box.is_empty:
            return values.new_zeros(grid_size, grid_size, *values.shape[2:])
        # Resampling replicates the border. That is zero, except at the image's edge, where the object continues.
        padded_box = box.expand_by(1) & self.frame
        return self.downsample_to_grid(copy_to_box(values, box, padded_box), padded_box, grid_size).clamp_(0, 1)

    def downsample_to_grid(self, values: Tensor, box: Box, grid_size: int) -> Tensor:
        """Resample full-resolution `values` that cover `box` to a `grid_size`×`grid_size` grid over the square."""
        step = self.side / grid_size
        origin = (self.square.top - box.top, self.square.left - box.left)
        return resample_image(values, origin, step=(step, step), shape=(grid_size, grid_size))

    def upsample_to_image(self, values: Tensor, box: Box) -> Tensor:
        """Resample `values`, on a grid of any size over the square, to full resolution inside `box`."""
        step = len(values) / self.side
        origin = ((box.top - self.square.top) * step, (box.left - self.square.left) * step)
        return resample_image(values, origin, step=(step, step), shape=(box.height, box.width))

    def compute_visible_mask(self, grid_size: int, device: torch.device) -> Tensor:
        """Return a mask [grid_size,grid_size] that is 1 on the cells that show the image, and 0 on padding."""
        centers = (torch.arange(grid_size, device=device) + 0.5) * self.side / grid_size
        y = self.square.top + centers[:, None]
        x = self.square.left + centers
        return ((y >= 0) & (y <= self.frame.bottom) & (x >= 0) & (x <= self.frame.right)).float()

    def compute_edge_distance(self, grid_size: int, device: torch.device) -> Tensor:
        """Return each cell's distance [grid_size,grid_size] to the nearest edge beyond which the image continues."""
        forward = torch.arange(grid_size, device=device).float()
        backward = forward.flip(0)
        distance = forward.new_full((grid_size, grid_size), grid_size)
        edge_distances = (forward[:, None], forward, backward[:, None], backward)
        for visible_edge, frame_edge, edge_distance in zip(self.visible, self.frame, edge_distances, strict=True):
            if visible_edge != frame_edge:
                distance = torch.minimum(distance, edge_distance)
        return distance

    def locate_in_image(self, grid_mask: Tensor) -> Box:
        """Return the image pixels that `upsample_to_image` can reach from the non-zero cells of `grid_mask`."""
        box = Box.from_mask(grid_mask).expand_by(2).scale_by(self.side / len(grid_mask))
        return box.shift_by(self.square.top, self.square.left) & self.visible


def _clamp_start(start: int, side: int, length: int) -> int:
    """Move a span of `side` pixels to lie inside `length` pixels or, if it is the longer, to contain them."""
    return min(max(start, min(length - side, 0)), max(length - side, 0))


def plan_windows(mask: Tensor, size: int = 512, fill: float = DEFAULT_FILL) -> list[Window]:
    """Return one window for each cluster of `mask` [H,W], largest first, and none for an empty mask.

    `fill` is the share of the window's side that the cluster's longer side spans. The share is larger where the image
    is too small, and smaller where a tiny mask would be enlarged more than `MAX_ZOOM` times.
    """
    if size < 8:
        raise ValueError(f"size must be at least 8, got {size}")
    if not 0 < fill <= 1:
        raise ValueError(f"fill must be in (0, 1], got {fill}")
    mask = to_2d_mask(mask)
    clusters = sorted(find_clusters(mask, min_gap=size / 16), key=lambda box: -box.longer_side)
    return [Window.from_subject(box, Box.from_image(mask), size, side=box.longer_side / fill) for box in clusters]


def find_clusters(mask: Tensor, min_gap: float) -> list[Box]:
    """Return disjoint bounding boxes of the groups of components that are close to each other for their size."""
    bounds = Box.from_mask(mask, MASK_NOISE)
    if bounds.is_empty:
        return []
    mask = mask[bounds.slices]
    cell_size = math.ceil(bounds.longer_side / _CLUSTER_GRID_SIZE)
    occupied = F.max_pool2d(mask[None], cell_size, ceil_mode=True)[0].cpu().numpy() > MASK_NOISE
    max_count = _BASE_WINDOW_COUNT + float(mask.sum()) / _MIN_AREA_PER_WINDOW
    components = find_component_boxes(occupied)
    while len(groups := _merge_boxes(components, occupied.shape, min_gap / cell_size)) > max_count:
        min_gap *= 2
    clusters = []
    for group in groups:
        box = group.scale_by(cell_size)
        clusters.append(
            Box.from_mask(mask[box.slices], MASK_NOISE).shift_by(box.top + bounds.top, box.left + bounds.left)
        )
    return clusters


def _merge_boxes(boxes: list[Box], shape: tuple[int, ...], min_gap: float) -> list[Box]:
    """Expand `boxes` on a grid of `shape`, and merge those that touch until all are disjoint."""
    occupied = np.zeros(shape, dtype=bool)
    grid = Box(0, 0, *shape)
    for box in boxes:
        margin = round(max(_CLUSTER_GAP_RATIO * box.longer_side, min_gap))
        occupied[(box.expand_by(margin) & grid).slices] = True
    groups = find_component_boxes(occupied)
    while not all(occupied[group.slices].all() for group in groups):
        for group in groups:
            occupied[group.slices] = True
        groups = find_component_boxes(occupied)
    return groups


def find_component_boxes(region: np.ndarray) -> list[Box]:
    """Return the bounding box of each 8-connected component of the boolean `region` [H,W]."""
    labels, _ = ndimage.label(region, EIGHT_CONNECTED)
    return [Box(rows.start, columns.start, rows.stop, columns.stop) for rows, columns in ndimage.find_objects(labels)]
