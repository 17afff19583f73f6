"""Transforms a cut-out to its position, scale and rotation in a photo."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from .boxes import EMPTY_PATCH, Box, Patch
from .cutouts import prepare_cutout
from .filters import resize_image, sample_grid
from .transparency import composite_over
from .validation import normalize_image

type Anchor = Literal["corner", "foot", "center"]
ANCHORS: tuple[Anchor, ...] = get_args(Anchor.__value__)
_ALPHA_EPSILON = 1e-3


@dataclass(frozen=True)
class Placement:
    """`x`, `y`: where the cut-out's top left corner lands, before `flip`, `scale` and `rotation` (degrees, clockwise).

    Those three act about the center of the object's bounding box. `flip` mirrors left and right.
    """

    x: float
    y: float
    scale: float = 1.0
    rotation: float = 0.0
    flip: bool = False

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))) or self.scale <= 0:
            raise ValueError(f"x, y, scale and rotation must be finite, and scale above 0, got {self}.")

    @property
    def is_shift(self) -> bool:
        """Whether it only translates by whole pixels, so that no pixel is resampled."""
        return self.scale == 1 and self.rotation % 360 == 0 and self.x % 1 == 0 and self.y % 1 == 0

    @property
    def is_identity(self) -> bool:
        return self.is_shift and self.x == self.y == 0 and not self.flip

    def get_extent(self, source: Box) -> tuple[float, float]:
        """The height and width of the bounding box of `source` after scaling and rotation."""
        cos = abs(math.cos(math.radians(self.rotation)))
        sin = abs(math.sin(math.radians(self.rotation)))
        height = source.height * self.scale
        width = source.width * self.scale
        return cos * height + sin * width, cos * width + sin * height


def resolve_placement(
    placement: Placement, alpha: Tensor, frame: Box, *, fit: float | None = None, anchor: Anchor = "corner"
) -> Placement:
    """Express `fit` and `anchor` as a plain placement of the cut-out with opacity `alpha` [h,w] in `frame`.

    Args:
        fit: scales the object until it spans this fraction of the frame's height or width, and no more of the other.
            `placement.scale` multiplies the result.
        anchor: what `placement.x` and `.y` give. "corner": the cut-out's top left corner. "foot": the middle of the
            object's bottom edge. "center": the offset of the object's center from the frame's.
    """
    if anchor not in ANCHORS:
        raise ValueError(f"anchor must be 'corner', 'foot' or 'center', got {anchor!r}.")
    if fit is not None and not 0 < fit <= 1:
        raise ValueError(f"fit must be in (0, 1], got {fit}.")
    source = Box.from_mask(alpha)
    # A faint baked-in shadow or halo does not count towards the size or the foot.
    solid = Box.from_mask(alpha, float(alpha.max()) / 2)
    if solid.is_empty:
        return placement
    if fit is not None:
        height, width = replace(placement, scale=1).get_extent(solid)
        placement = replace(placement, scale=placement.scale * fit * min(frame.height / height, frame.width / width))
    if anchor == "corner":
        return placement

    # The transformed object's bounds, relative to the center of `source`, from the ends of its rows.
    is_solid = (alpha[solid.slices] > alpha.max() / 2).byte()
    rows = is_solid.amax(1).nonzero()[:, 0]
    row_ends = torch.stack([solid.left + is_solid.argmax(1), solid.right - is_solid.flip(1).argmax(1)])[:, rows]
    offset_x = (row_ends[:, None] - source.center[1]) * (-placement.scale if placement.flip else placement.scale)
    offset_y = (torch.stack([rows, rows + 1]) + solid.top - source.center[0]) * placement.scale
    cos = math.cos(math.radians(placement.rotation))
    sin = math.sin(math.radians(placement.rotation))
    left, right = (cos * offset_x - sin * offset_y).aminmax()
    top, bottom = (sin * offset_x + cos * offset_y).aminmax()
    x = placement.x - source.center[1] - float(left + right) / 2
    y = placement.y - source.center[0]
    if anchor == "foot":
        return replace(placement, x=round(x), y=round(y - float(bottom)))
    return replace(placement, x=round(x + frame.center[1]), y=round(y + frame.center[0] - float(top + bottom) / 2))


def place(image: Tensor, cutout: Tensor, alpha: Tensor | None, placement: Placement) -> tuple[Tensor, Tensor]:
    """The photo [H,W,C] with the cut-out [h,w,C] pasted in, and the object's opacity there [H,W].

    `alpha` [h,w] is 1 on the object. None takes the cut-out's own alpha channel.
    """
    composite = normalize_image(image).clone()
    mask = torch.zeros(composite.shape[:2])
    source = prepare_cutout(cutout, alpha, "object")
    patch = transform_cutout(source.color, source.alpha, placement, Box.from_image(mask))
    composite_over(composite, patch)
    mask[patch.box.slices] = patch.alpha
    return composite, mask


def transform_cutout(
    color: Tensor, alpha: Tensor, placement: Placement, frame: Box, pivot: tuple[float, float] | None = None
) -> Patch:
    """The object with `color` [h,w,C] and opacity `alpha` [h,w] where it lands, clipped to `frame`.

    `pivot` (y, x) is the fixed point of the flip, scale and rotation. The default is the object's center.
    """
    source = Box.from_mask(alpha)
    if source.is_empty:
        return EMPTY_PATCH
    color = color[source.slices][..., :3]
    alpha = alpha[source.slices]
    if placement.flip:
        color = color.flip(1)
        alpha = alpha.flip(1)
    pivot_y, pivot_x = pivot or source.center
    if placement.is_shift:
        flip_shift = round(2 * (pivot_x - source.center[1])) if placement.flip else 0
        target = source.shift_by(int(placement.y), int(placement.x) + flip_shift)
        box = target & frame
        if box.is_empty:
            return EMPTY_PATCH
        return Patch(box, color[box.get_slices_in(target)], alpha[box.get_slices_in(target)])

    cos = math.cos(math.radians(placement.rotation))
    sin = math.sin(math.radians(placement.rotation))
    offset_y = (source.center[0] - pivot_y) * placement.scale
    offset_x = (source.center[1] - pivot_x) * (-placement.scale if placement.flip else placement.scale)
    center_y = placement.y + pivot_y + sin * offset_x + cos * offset_y
    center_x = placement.x + pivot_x + cos * offset_x - sin * offset_y
    extent_y, extent_x = placement.get_extent(source)
    box = Box(
        top=math.floor(center_y - extent_y / 2),
        left=math.floor(center_x - extent_x / 2),
        bottom=math.ceil(center_y + extent_y / 2),
        right=math.ceil(center_x + extent_x / 2),
    )
    box = box.expand_by(math.ceil(placement.scale)) & frame
    if box.is_empty:
        return EMPTY_PATCH

    # Premultiplied, or the color under transparent pixels would bleed into the rim.
    layer = torch.cat([color * alpha[..., None], alpha[..., None]], 2)
    height = source.height * placement.scale
    width = source.width * placement.scale
    if placement.scale < 1:
        layer = resize_image(layer, math.ceil(height), math.ceil(width))
    rows = torch.arange(box.top, box.bottom)[:, None] + 0.5 - center_y
    columns = torch.arange(box.left, box.right) + 0.5 - center_x
    grid = torch.stack([(cos * columns + sin * rows) * 2 / width, (cos * rows - sin * columns) * 2 / height], 2)
    layer = sample_grid(layer, grid, "bicubic")
    color = (layer[..., :3] / layer[..., 3:].clamp(min=1e-4)).clamp(0, 1)
    alpha = layer[..., 3]
    return Patch(box, color, alpha.masked_fill(alpha < _ALPHA_EPSILON, 0).masked_fill(alpha > 1 - _ALPHA_EPSILON, 1))
