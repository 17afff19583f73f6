"""Removal, insertion and move on a canvas. Their inputs are validated; `pipeline.py` is the public interface."""

from dataclasses import replace

import torch
from torch import Tensor

from ..imaging import Box, Cutout, Placement, Window
from ..imaging.boxes import EMPTY_PATCH, Patch, is_mask_empty
from ..imaging.object_masks import select_main_components
from ..imaging.placement import transform_cutout
from ..imaging.stitching import apply_effects
from ..imaging.transparency import find_isolated_objects
from . import notices
from .canvas import Canvas, TransparentCanvas
from .editors import BackendEditor
from .insertion import Inserter, clip_patch
from .progress import Progress
from .removal import Remover
from .results import Edit
from .window_runner import WindowRunner

MIN_MOVE_FILL = 0.18
"""A move takes one pass only if the object spans this share of the window that holds both positions."""


def remove_object(canvas: Canvas, mask: Tensor, remover: Remover, progress: Progress) -> Edit:
    if is_mask_empty(mask):
        return canvas.to_edit(notices.NO_MASK)
    if isinstance(canvas, TransparentCanvas):
        isolated_mask, is_cleared = find_isolated_objects(canvas.pixels[..., 3], mask)
        canvas.clear_area(is_cleared)
        mask = mask - isolated_mask
    remover.remove_objects(canvas, mask, progress)
    return canvas.to_edit()


def insert_object(canvas: Canvas, cutout: Cutout, placement: Placement, inserter: Inserter, progress: Progress) -> Edit:
    if not cutout.alpha.any():
        return canvas.to_edit(notices.EMPTY_CUTOUT)
    patch = transform_cutout(cutout.color, cutout.alpha, placement, _get_padded_frame(canvas))
    if not clip_patch(patch, canvas.frame).alpha.any():
        return canvas.to_edit(notices.INSERTED_OUTSIDE)
    return inserter.insert_patch(canvas, patch, progress)


def move_object(
    canvas: Canvas, mask: Tensor, placement: Placement, remover: Remover, inserter: Inserter, progress: Progress
) -> Edit:
    """Shift the masked object by `placement.x` and `.y`. Its effects are carried along, or made anew."""
    if is_mask_empty(mask):
        return canvas.to_edit(notices.NO_MASK)
    if placement.is_identity and not inserter.is_directed:
        return canvas.to_edit(notices.ZERO_MOVE)
    is_carried = _should_carry_effects(placement, remover, inserter)
    if not (is_carried or inserter.is_directed):
        inserter.require_insertion()
    mask = select_main_components(mask)
    old_box = Box.from_mask(mask)
    patch = _transform_object(canvas, mask, old_box, placement)
    if not clip_patch(patch, canvas.frame).alpha.any():
        return replace(remove_object(canvas, mask, remover, progress), notices=(notices.MOVED_OUTSIDE,))
    if inserter.is_directed:
        lighting = inserter.resolve_lighting(canvas, patch, own_mask=mask)
        remove_object(canvas, mask, remover, progress)
        return inserter.insert_with_lighting(canvas, patch, lighting)
    if is_carried:
        return _move_with_carried_effects(canvas, mask, patch, placement, remover, inserter, progress)

    size = inserter.editor.size
    window = Window.from_move(old_box, patch.box & canvas.frame, canvas.frame, size)
    fits_one_window = window.side <= max(old_box.longer_side * min(placement.scale, 1) / MIN_MOVE_FILL, size)
    is_one_model = remover.editor is inserter.editor and remover.inpainter is None
    if fits_one_window and is_one_model and not isinstance(canvas, TransparentCanvas):
        runner = WindowRunner(canvas, inserter.editor, inserter.options)
        runner.paint_move(window, mask, canvas.paste_object(inserter.prepare_patch(canvas, patch)), progress)
        return canvas.to_edit()
    removal_progress, insertion_progress = progress.split_evenly(2)
    remove_object(canvas, mask, remover, removal_progress)
    return inserter.insert_patch(canvas, patch, insertion_progress, is_moved=True)


def _get_padded_frame(canvas: Canvas) -> Box:
    """The area in which an object is kept: a part just outside the photo still casts its shadow into it."""
    return canvas.frame.expand_by(canvas.frame.longer_side // 4)


def _should_carry_effects(placement: Placement, remover: Remover, inserter: Inserter) -> bool:
    if inserter.options.new_effects is not None:
        return inserter.options.new_effects == "carried"
    # A turned object has another shadow, and a second model for the removal is there so that this one may paint.
    if placement.rotation % 360 or placement.flip or remover.editor is not inserter.editor:
        return False
    return isinstance(inserter.editor, BackendEditor) and inserter.editor.config.inference.new_effects == "carried"


def _transform_object(canvas: Canvas, mask: Tensor, box: Box, placement: Placement) -> Patch:
    """A copy of the object in `box` of the canvas, where it lands."""
    pixels = canvas.pixels[box.slices]
    alpha = mask[box.slices]
    is_black = pixels[..., :3].amax(2)[alpha == 1] < 0.5 / 255
    # Mask editors save the painted pixels as transparent. Any other transparency is the object's own.
    has_own_alpha = pixels.shape[2] == 4 and bool((pixels[..., 3] * alpha).sum() > 0.05 * alpha.sum())
    is_shape_on_transparency = has_own_alpha and isinstance(canvas, TransparentCanvas)
    if len(is_black) and is_black.float().mean() > 0.98 and not is_shape_on_transparency:
        raise ValueError(
            "The object's pixels are missing: the photo is pure black under the mask, as some mask editors leave it. "
            "Load the original photo a second time for the image, and take only the mask from the painted copy."
        )
    if has_own_alpha:
        alpha = torch.minimum(alpha, pixels[..., 3])
    return _transform_layer(pixels[..., :3].clone(), alpha, box, box, placement, _get_padded_frame(canvas))


def _transform_layer(
    color: Tensor, alpha: Tensor, box: Box, object_box: Box, placement: Placement, frame: Box
) -> Patch:
    """Apply the placement of the object in `object_box` to a layer that fills `box` of the photo."""
    pivot = (object_box.center[0] - box.top, object_box.center[1] - box.left)
    placement = replace(placement, x=placement.x + box.left, y=placement.y + box.top)
    return transform_cutout(color, alpha, placement, frame, pivot)


def _move_with_carried_effects(
    canvas: Canvas,
    mask: Tensor,
    patch: Patch,
    placement: Placement,
    remover: Remover,
    inserter: Inserter,
    progress: Progress,
) -> Edit:
    old_box = Box.from_mask(mask)
    strength = inserter.effect_strength
    effect_layers: tuple[Patch, ...] = ()
    if isinstance(canvas, TransparentCanvas):
        # On transparency the effects are a layer already, and move exactly.
        isolated_mask, is_cleared = find_isolated_objects(canvas.pixels[..., 3], mask)
        box = Box.from_mask(is_cleared.float())
        if not box.is_empty:
            pixels = canvas.pixels[box.slices].clone()
            object_alpha = torch.minimum(pixels[..., 3], mask[box.slices])
            alpha = (pixels[..., 3] - object_alpha) / (1 - object_alpha).clamp(min=1e-6) * is_cleared[box.slices]
            alpha = 1 - (1 - alpha) ** strength
            shadow = _transform_layer(pixels[..., :3], alpha, box, old_box, placement, canvas.frame)
            effect_layers = (EMPTY_PATCH, shadow)
            canvas.clear_area(is_cleared)
            mask = mask - isolated_mask
    extracted = remover.remove_objects(canvas, mask, progress, keep_effects=True)
    carried_effects = (
        apply_effects(effects, canvas.image, old_box, (placement.y, placement.x), placement.scale, strength)
        for effects in extracted
    )
    patch = inserter.prepare_patch(canvas, patch)
    canvas.paste_object(patch, carried_effects=carried_effects, cast_effects=effect_layers)
    return canvas.to_edit()
