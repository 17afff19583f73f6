"""Integer rectangles, and image patches positioned by them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

STRIP_PIXEL_COUNT = 500_000
TILE_SIDE = 256


class Box(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, ends excluded. A box may extend outside an image."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_image(cls, image: Tensor) -> Self:
        """Return the extent of an [H,W,...] tensor."""
        return cls(0, 0, image.shape[0], image.shape[1])

    @classmethod
    def from_mask(cls, mask: Tensor, threshold: float = 0.0) -> Self:
        """Return the bounding box of the values above `threshold` in `mask` [H,W], which is empty if there are none."""
        rows = (mask.amax(1) > threshold).nonzero()
        if not len(rows):
            return cls(0, 0, 0, 0)
        top = int(rows[0])
        bottom = int(rows[-1]) + 1
        columns = (mask[top:bottom].amax(0) > threshold).nonzero()
        return cls(top, int(columns[0]), bottom, int(columns[-1]) + 1)

    @property
    def height(self) -> int:
        return max(self.bottom - self.top, 0)

    @property
    def width(self) -> int:
        return max(self.right - self.left, 0)

    @property
    def longer_side(self) -> int:
        return max(self.height, self.width)

    @property
    def center(self) -> tuple[float, float]:
        """The (row, column) of the center."""
        return (self.top + self.bottom) / 2, (self.left + self.right) / 2

    @property
    def is_empty(self) -> bool:
        return not (self.height and self.width)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def expand_by(self, margin: int) -> "Box":
        """Add `margin` pixels on each side. An empty box stays empty."""
        if self.is_empty:
            return self
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def shift_by(self, dy: int, dx: int) -> "Box":
        return Box(self.top + dy, self.left + dx, self.bottom + dy, self.right + dx)

    def scale_by(self, factor: float) -> "Box":
        """Multiply each coordinate by `factor`, rounding to the nearest integer."""
        return Box(*(round(edge * factor) for edge in self))

    def split_into_strips(self) -> list["Box"]:
        """Split into horizontal strips. Their temporary tensors are small, so the allocator reuses the memory."""
        height = max(STRIP_PIXEL_COUNT // max(self.width, 1), 1)
        tops = range(self.top, self.bottom, height)
        return [self._replace(top=top, bottom=min(top + height, self.bottom)) for top in tops]

    def get_slices_in(self, outer: "Box") -> tuple[slice, slice]:
        """Return this box as an index into a tensor that covers `outer`."""
        return self.shift_by(-outer.top, -outer.left).slices

    def __and__(self, other: "Box") -> "Box":
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def __or__(self, other: "Box") -> "Box":
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        return Box(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))


EMPTY_BOX = Box(0, 0, 0, 0)


def allocate_zeros(*shape: int, device: torch.device | None = None) -> Tensor:
    """Return float32 zeros. On the CPU they come from calloc, so only the pages that are written cost memory."""
    if device is None or device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape, device=device)


def copy_image(image: Tensor) -> Tensor:
    """Return a contiguous float32 copy. NumPy requests huge pages, so for a photo it is faster than `clone`."""
    return allocate_zeros(*image.shape, device=image.device).copy_(image)


def is_mask_empty(mask: Tensor) -> bool:
    """Return whether the float `mask` [H,W] has no positive value. `max` is ten times faster than `any`."""
    return not mask.max() > 0


def find_tiles(mask: Tensor) -> Iterator[Box]:
    """Yield disjoint boxes of at most `TILE_SIDE` pixels a side that cover the positive values of `mask` [H,W].

    Per-pixel work on them skips the empty areas, and its temporary tensors fit in the CPU's cache.
    """
    for top in range(0, len(mask), TILE_SIDE):
        band = mask[top : top + TILE_SIDE]
        for tile_index in ((band.amax(0) > 0).nonzero() // TILE_SIDE).unique().tolist():
            left = tile_index * TILE_SIDE
            yield Box.from_mask(band[:, left : left + TILE_SIDE]).shift_by(top, left)


def copy_to_box(values: Tensor, source: Box, target: Box) -> Tensor:
    """Copy `values`, which cover `source`, into a new tensor that covers `target` and is zero elsewhere."""
    output = allocate_zeros(target.height, target.width, *values.shape[2:], device=values.device)
    overlap = source & target
    if not overlap.is_empty:
        output[overlap.get_slices_in(target)] = values[overlap.get_slices_in(source)]
    return output


@dataclass(frozen=True)
class Patch:
    """`color` [h,w,C] with opacity `alpha` [h,w] at `box` in an image, so that an edit costs only its own area."""

    box: Box
    color: Tensor
    alpha: Tensor

    def blend_into(self, image: Tensor, mask: Tensor | None = None) -> None:
        """Blend into the first C channels of `image` [H,W,C or more], and add `alpha` to `mask` [H,W], in place."""
        if self.box.is_empty:
            return
        image[self.box.slices][..., : self.color.shape[2]].lerp_(self.color, self.alpha[..., None])
        if mask is not None:
            mask[self.box.slices].clamp_(min=self.alpha)

    def protect_region(self, protect_mask: Tensor) -> Self:
        """Return this patch, transparent where `protect_mask` [H,W] is 1."""
        if self.box.is_empty:
            return self
        return replace(self, alpha=self.alpha * (1 - protect_mask[self.box.slices]))


EMPTY_PATCH = Patch(EMPTY_BOX, color=torch.zeros(0, 0, 3), alpha=torch.zeros(0, 0))
