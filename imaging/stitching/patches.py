"""The stitch: register the prediction, select the objects, estimate the change, relight, fill, and composite."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from ..boxes import EMPTY_BOX, Patch, allocate_zeros
from ..filters import resize_image, smoothstep
from ..masks import normalize_mask
from ..validation import normalize_image, to_2d_mask
from ..windows import Window
from .context import EditContext, GridView, StitchStages, get_grid_size
from .methods import EDIT_STAGES, REPAINT_STAGES
from .registration import register_prediction
from .types import EMPTY_EDIT, Crop, CropPrediction, EditPatch, Stitched, StitchMethod

LEGACY_MAX_SIZE = 128
_IDENTITY_TOLERANCE = 0.6 / 255


def stitch(
    image: Tensor,
    mask: Tensor | None,
    window: Window,
    edited: Tensor,
    *,
    inserted: Tensor | None = None,
    protect: Tensor | None = None,
    hint: Tensor | None = None,
    effects: bool = True,
    reference: Tensor | None = None,
    method: StitchMethod | Literal["auto"] = "auto",
    register: bool = False,
) -> Stitched:
    """Apply `edited`, a model's output for `window.cut(image)` at any square size, to a copy of `image` [H,W,C].

    Args:
        mask: [H,W], where the model's pixels replace the image's. None for an insertion.
        inserted: [H,W], the opacity of an object that is already pasted into `image`. It keeps its own pixels.
        protect: [H,W], the pixels that must not change.
        hint: the model's own mask of what it changed, square and of any size.
        effects: whether to apply changes of shadows and reflections. If False, only the mask changes.
        reference: [h,w,C], the image from which a `legacy` model repainted the mask. The fill takes its pixels.
        method: the kind of model; see `StitchMethod` and `infer_stitch_method`.
        register: whether to undo a shift, zoom and recoloring of `edited` first.
    """
    image = window.validate_image(image)
    edited = normalize_image(edited)[..., :3]
    crop = Crop.from_image(
        image,
        window,
        remove_mask=None if mask is None else window.validate_mask(mask).to(image.device),
        insert_mask=None if inserted is None else window.validate_mask(inserted).to(image.device),
    )
    prediction = CropPrediction(
        edited,
        method=infer_stitch_method(len(edited)) if method == "auto" else method,
        change_mask=None if hint is None else to_2d_mask(hint),
        reference=None if reference is None else normalize_image(reference)[..., :3],
        needs_registration=register,
    )
    edit = compute_edit_patch(crop, prediction) if effects else compute_repaint_patch(crop, prediction)
    if protect is not None:
        edit = edit.protect_region(normalize_mask(protect, image).to(image.device))
    result = Stitched(image.clone(), effect_mask=allocate_zeros(*image.shape[:2], device=image.device))
    edit.patch.blend_into(result.image, result.effect_mask)
    return result


def infer_stitch_method(size: int) -> StitchMethod:
    """Return the method for a `size`×`size` prediction from an unknown model. A crop editor states its own."""
    return "legacy" if size <= LEGACY_MAX_SIZE else "latent"


def compute_edit_patch(crop: Crop, prediction: CropPrediction) -> EditPatch:
    """Return the patch of a removal, insertion or move: the objects, and the change of their effects."""
    return _run_stages(crop, prediction, EDIT_STAGES[prediction.method])


def compute_repaint_patch(crop: Crop, prediction: CropPrediction) -> EditPatch:
    """Return the patch of a repainting, which changes only the mask."""
    return _run_stages(crop, prediction, REPAINT_STAGES[prediction.method])


def _run_stages(crop: Crop, prediction: CropPrediction, stages: StitchStages) -> EditPatch:
    prediction = _move_to_device(prediction, crop.image.device)
    if prediction.needs_registration:
        prediction = register_prediction(crop, prediction)
    grid_size = get_grid_size(crop, prediction)
    difference = resize_image(prediction.image, grid_size, grid_size) - resize_image(crop.image, grid_size, grid_size)
    if difference.abs().max() < _IDENTITY_TOLERANCE or not (crop.has_removal or crop.has_insertion):
        return EMPTY_EDIT

    objects = stages.select_objects(crop, crop.window.side / grid_size)
    view = GridView.from_crop(crop, prediction, objects)
    estimate = stages.estimate_edit(view, prediction)
    region = objects.move_to_box(crop.window.locate_in_image(estimate.support) | objects.box)
    source_margin = stages.get_source_margin(objects.box) if crop.has_removal else 0
    canvas_box = region.box | (objects.box.expand_by(source_margin) & crop.window.frame)
    canvas = crop.source_image[canvas_box.slices][..., :3].clone(memory_format=torch.contiguous_format)
    context = EditContext(crop, prediction, view, estimate, objects, region, canvas_box, canvas)

    pixels = context.get_canvas_pixels(region.box)
    stages.relight_background(context, pixels)
    if crop.has_removal:
        stages.remove_outlines(context, pixels)
        stages.fill_hole(context, pixels)
    if crop.has_insertion:
        stages.composite_object(context, pixels)
    return _create_edit_patch(context, pixels)


def _move_to_device(prediction: CropPrediction, device: torch.device) -> CropPrediction:
    """Return `prediction` with float32 tensors on `device`, and its image clamped to [0, 1]."""
    change_mask = prediction.change_mask
    reference = prediction.reference
    return replace(
        prediction,
        image=prediction.image.to(device, torch.float32).clamp(0, 1),
        change_mask=None if change_mask is None else change_mask.to(device, torch.float32),
        reference=None if reference is None else reference.to(device, torch.float32),
    )


def _create_edit_patch(context: EditContext, pixels: Tensor) -> EditPatch:
    region = context.region
    opacity = torch.empty_like(region.hole)
    for strip in region.box.split_into_strips():
        support = context.crop.window.upsample_to_image(context.estimate.support, strip)
        opacity[strip.get_slices_in(region.box)] = smoothstep(support, 0.02, 0.5)
    context.get_object_pixels(opacity).masked_fill_(context.objects.hole > 0, 1)
    return EditPatch(
        patch=Patch(region.box, color=pixels.clamp_(0, 1), alpha=opacity),
        removal_share=_upsample_removal_share(context),
        hole=region.hole,
        overflow=region.box if context.estimate.overflows else EMPTY_BOX,
    )


def _upsample_removal_share(context: EditContext) -> Tensor:
    hole = context.region.hole
    if context.crop.has_removal != context.crop.has_insertion:
        return hole.new_full((), float(context.crop.has_removal)).expand_as(hole)
    share = context.upsample_to_region(context.estimate.removal_share).clamp_(0, 1)
    context.get_object_pixels(share).clamp_(min=context.objects.hole).mul_(1 - context.objects.alpha)
    return share
