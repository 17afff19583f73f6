"""The stages that select and fill the hole of a removed object."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..boxes import Box
from ..filters import dilate_square, gaussian_blur, resample_image, smoothstep
from ..masks import MASK_NOISE
from .context import EditContext, ImageRegion
from .repainting import add_grain, paste_fill
from .texture_synthesis import SynthesisLevels, synthesize_texture
from .types import Crop

_MIN_HOLE_MARGIN = 1.1
_HOLE_MARGIN_PER_CELL = 0.3
_MAX_FRINGE_CELL_SIZE = 6
"""Up to this cell size the margin grows twice as fast, to cover the few pixels of an object's blurred edge."""
_SOURCE_MARGIN_RATIO = 2 / 3
"""Texture comes from within this many hole sizes of the hole."""
_MIN_SOURCE_MARGIN = 48


def select_objects(crop: Crop, cell_size: float) -> ImageRegion:
    """Return the subject with a solid hole that extends less than a cell beyond the mask, and then fades out.

    Masks are drawn tight, and a model cannot report a sliver of the object that is narrower than a cell.
    """
    margin = _MIN_HOLE_MARGIN + _HOLE_MARGIN_PER_CELL * (cell_size + min(cell_size, _MAX_FRINGE_CELL_SIZE))
    crop_pixel_size = crop.window.side / crop.window.size
    if cell_size > max(crop_pixel_size, 1):
        # A prediction coarser than the crop is compared with a crop that was resampled twice.
        margin += crop_pixel_size
    objects = ImageRegion.from_subject(crop, margin=2 * margin + 1)
    if not crop.has_removal:
        return objects
    is_masked = objects.hole > 0
    # A blurred edge falls to 0.16 at one sigma and to 0.02 at two, so this needs no distance transform.
    radius = round(0.6 * margin)
    dilated = smoothstep(gaussian_blur(dilate_square(is_masked, radius).float(), sigma=0.4 * margin), 0.02, 0.16)
    return replace(objects, hole=dilated.masked_fill_(is_masked, 1))


def get_source_margin(box: Box) -> int:
    return max(math.ceil(_SOURCE_MARGIN_RATIO * box.longer_side), _MIN_SOURCE_MARGIN)


def fill_hole(context: EditContext, pixels: Tensor) -> None:
    """Paste the predicted fill into the region's `pixels`, and add the detail that it lacks beside its surroundings."""
    paste_fill(context, pixels)
    add_texture(context, pixels)


def add_texture(context: EditContext, pixels: Tensor) -> None:
    """Give the hole in the region's `pixels` texture from its surroundings, or only grain if they are too small."""
    objects = context.objects
    has_texture = False
    for box, detail in _synthesize_detail(context):
        overlap = box & objects.box
        if not overlap.is_empty:
            weight = objects.hole[overlap.get_slices_in(objects.box)].sqrt()[..., None]
            context.get_canvas_pixels(overlap).addcmul_(detail[overlap.get_slices_in(box)], weight)
        has_texture = True
    if not has_texture:
        add_grain(context, pixels)


def _synthesize_detail(context: EditContext) -> Iterator[tuple[Box, Tensor]]:
    """Yield boxes of the image and the detail [h,w,3] to add there; none if there is nothing to copy."""
    objects = context.objects
    visible = objects.box.expand_by(get_source_margin(objects.box)) & context.canvas_box
    levels = SynthesisLevels.from_size(visible.height * visible.width, objects.box.longer_side, context.view.cell_size)
    box = visible._replace(
        bottom=visible.bottom + -visible.height % levels.alignment,
        right=visible.right + -visible.width % levels.alignment,
    )
    step = 2**levels.finest

    def downsample_mask(mask: Tensor, source: Box) -> Tensor:
        origin = (box.top - source.top, box.left - source.left)
        return resample_image(mask, origin, step=(step, step), shape=(box.height // step, box.width // step))

    hole = downsample_mask(objects.hole, objects.box)
    # Other windows' objects are no source either, and neither is the padding.
    blocked = hole + (downsample_mask(context.crop.source_remove_mask, context.crop.window.frame) > MASK_NOISE)
    if context.crop.has_insertion:
        blocked += downsample_mask(objects.alpha, objects.box)
    blocked[visible.height // step :] = 1
    blocked[:, visible.width // step :] = 1
    for strip, detail in synthesize_texture(context.get_canvas_pixels(visible), hole, blocked, levels):
        yield strip.shift_by(box.top, box.left), detail
