"""Nodes that place an object, crop windows and stitch them back, around any inpainting model."""

from itertools import islice
from typing import Any, NamedTuple

import torch
from comfy_api.latest import io
from torch import Tensor

from ..backends.comfyui.loader import get_model_attachment, has_model_attachment
from ..imaging import (
    MaskPolarity,
    Placement,
    normalize_image,
    place,
    prepare_cutout,
    prepare_object_mask,
    split_batches,
)
from ..imaging.stitching import StitchMethod
from ..imaging.windows import DEFAULT_FILL
from ..models.genie.reference_encoder import EncodedReference
from ..pipelines.crop_plan import CropPlan
from ..pipelines.editors import STITCH_METHODS
from . import schema_helpers as schema
from .batches import merge_if_enabled, report_notices, stack_outputs, to_output_device
from .preview import create_placement_scene
from .schema_helpers import AUTO

DEFAULT_WINDOW_SIZE = 512
MAX_WINDOW_SIZE = 4096


class CroppedWindows(NamedTuple):
    """What Crop passes to Stitch: a plan per photo, and the stitch method if Crop knows the model."""

    plans: list[CropPlan]
    stitch_method: StitchMethod | None


class CrimEditPlace(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        offset_meaning = "Where the cut-out's top left corner lands, or how far the copy moves"
        return io.Schema(
            node_id="CrimEditPlace",
            display_name="CrimEdit Place Object",
            category=schema.PARTS_CATEGORY,
            description="Pastes a cut-out, or a copy of the photo's masked object, with no shadow.",
            has_intermediate_output=True,
            inputs=[
                io.Image.Input("image", tooltip="The photo."),
                io.Image.Input("cutout", optional=True, tooltip="The object. Leave it out to copy one from the photo."),
                io.Mask.Input("mask", optional=True, tooltip="The cut-out's mask or, with no cut-out, the photo's."),
                *schema.define_placement_inputs("x", "y", offset_meaning),
                schema.define_cutout_polarity_input("mask"),
                schema.define_flip_input(),
            ],
            outputs=[
                io.Image.Output("composite", display_name="composite", tooltip="The photo with the object pasted in."),
                io.Mask.Output("placed", display_name="insert_mask", tooltip="The pasted object's opacity."),
            ],
        )

    @classmethod
    def execute(
        cls,
        image: Tensor,
        x: int,
        y: int,
        cutout: Tensor | None = None,
        mask: Tensor | None = None,
        scale: float = 1,
        rotation: float = 0,
        mask_marks: MaskPolarity = "auto",
        flip: bool = False,
    ) -> io.NodeOutput:
        if cutout is None and mask is None:
            raise ValueError("cutout and mask are both missing. Connect a cutout, or a mask of the photo's object.")
        placement = Placement(x=x, y=y, scale=scale, rotation=rotation, flip=flip)
        results = []
        notices = []
        for item in split_batches({"image": image, "cutout": image if cutout is None else cutout}, {"mask": mask}):
            if cutout is None:
                color = normalize_image(item["image"])
                alpha = prepare_object_mask(item["mask"], color, mask_marks)
            else:
                prepared = prepare_cutout(item["cutout"], item.get("mask"), mask_marks)
                color = prepared.color
                alpha = prepared.alpha
                notices.append(prepared.notices)
            results.append(place(item["image"], color, alpha, placement))
        scene = create_placement_scene(image, cutout, mask, mask_marks)
        return io.NodeOutput(*stack_outputs(results), ui={**report_notices(notices), "placement": [scene]})


def _define_window_output(output_type: Any, name: str, tooltip: str) -> io.Output:
    return output_type.Output(f"window_{name}", display_name=name, tooltip=tooltip, is_output_list=True)


class CrimEditCrop(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        fill_tooltip = "The fraction of its window that an object spans. Use 0.7 to repaint from a reference."
        return io.Schema(
            node_id="CrimEditCrop",
            display_name="CrimEdit Crop Windows",
            category=schema.PARTS_CATEGORY,
            description="Crops a window around each masked object, with room for its shadow, for any inpainting model.",
            has_intermediate_output=True,
            # A bypassed node passes each input to the output of the same index, so the masks' indices must agree.
            inputs=[
                io.Image.Input("image", tooltip="The photo, with any inserted object already pasted in."),
                io.Model.Input("model", optional=True, tooltip="From this pack's loaders; gives the automatic size."),
                io.Mask.Input("mask", optional=True, tooltip="White on what the model removes or repaints."),
                io.Mask.Input(
                    "insert_mask", optional=True, tooltip="White on a pasted object, which keeps its pixels."
                ),
                schema.define_auto_int(
                    "size",
                    "The windows' side in pixels.",
                    maximum=MAX_WINDOW_SIZE,
                    auto_tooltip=f"Auto takes the model's, or {DEFAULT_WINDOW_SIZE} without one.",
                ),
                io.Float.Input(
                    "fill", default=DEFAULT_FILL, min=0.05, max=1, step=0.05, optional=True, tooltip=fill_tooltip
                ),
                schema.define_merge_masks_input(),
            ],
            outputs=[
                schema.WindowsType.Output(display_name="windows", tooltip="For CrimEdit Stitch."),
                _define_window_output(io.Image, "image", "Each window's image. What follows runs once per window."),
                _define_window_output(io.Mask, "mask", "The mask in each window."),
                _define_window_output(io.Mask, "insert_mask", "The insertion mask in each window."),
            ],
        )

    @classmethod
    def execute(
        cls,
        image: Tensor,
        model: Any = None,
        mask: Tensor | None = None,
        insert_mask: Tensor | None = None,
        size: int = AUTO,
        fill: float = DEFAULT_FILL,
        merge_masks: bool = False,
    ) -> io.NodeOutput:
        config = get_model_attachment(model).config if model is not None and has_model_attachment(model) else None
        if size == AUTO:
            size = config.inference.size if config else DEFAULT_WINDOW_SIZE
        stitch_method = STITCH_METHODS[config.architecture] if config and size == config.inference.size else None
        masks = {"mask": None if mask is None else merge_if_enabled(mask, merge_masks), "insert_mask": insert_mask}
        plans = [
            CropPlan.create(item["image"], item.get("mask"), item.get("insert_mask"), size, fill)
            for item in split_batches({"image": image}, masks)
        ]
        # The host cannot pass on an empty list. Stitch never requests the placeholder's prediction.
        placeholder = (torch.zeros(size, size, 3), torch.zeros(size, size), torch.zeros(size, size))
        crops = [plan.crop_window(window) for plan in plans for window in plan.windows] or [placeholder]
        outputs = ([to_output_device(part[None]) for part in parts] for parts in zip(*crops, strict=True))
        return io.NodeOutput(
            CroppedWindows(plans, stitch_method), *outputs, ui=report_notices([plan.notices for plan in plans])
        )


def group_variants(batches: list[Tensor], window_count: int) -> list[list[Tensor]]:
    """For each variant, one prediction per window. A window's batch holds its variants, unless it holds all windows."""
    if window_count == 0:
        return [[]]
    predictions = [prediction for batch in batches for prediction in batch]
    if len(predictions) == window_count or window_count == 1:
        return [predictions[start : start + window_count] for start in range(0, len(predictions), window_count)]
    if len(batches) == window_count and len({len(batch) for batch in batches}) == 1:
        return [list(variant) for variant in zip(*batches, strict=True)]
    raise ValueError(
        f"{window_count} windows were cropped, but image has batches of {[len(batch) for batch in batches]}. "
        "Give one image for each window, or a batch of the same size for each."
    )


class CrimEditStitch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        image_tooltip = "The edited windows, in the order of cropping. A batch for each window gives as many photos."
        effects_tooltip = "Apply the shadows and reflections that changed. If off, only the mask changes."
        register_tooltip = "First undo the shift, zoom and recolouring that instruction models apply to a window."
        reference_tooltip = "From GENIE Reference Encoder. A prediction of up to 128 px is redrawn with its pixels."
        return io.Schema(
            node_id="CrimEditStitch",
            display_name="CrimEdit Stitch Windows",
            category=schema.PARTS_CATEGORY,
            description="Applies edited windows to the full-size photo, without the model's drift or blur.",
            is_input_list=True,
            inputs=[
                schema.WindowsType.Input("windows", tooltip="From CrimEdit Crop."),
                io.Image.Input("image", lazy=True, tooltip=image_tooltip),
                schema.define_protect_input(),
                schema.define_advanced_boolean("effects", effects_tooltip, default=True),
                schema.ReferenceType.Input("reference", optional=True, tooltip=reference_tooltip),
                schema.define_advanced_boolean("register", register_tooltip, default=False),
            ],
            outputs=schema.define_edit_outputs(),
        )

    @classmethod
    def check_lazy_status(cls, windows: list[CroppedWindows], image: Any, **other_inputs: Any) -> list[str]:
        """With nothing masked, no model runs."""
        has_windows = any(plan.windows for batch in windows for plan in batch.plans)
        return ["image"] if image[0] is None and has_windows else []

    @classmethod
    def execute(
        cls,
        windows: list[CroppedWindows],
        image: list[Tensor],
        protect: list[Tensor] | None = None,
        effects: list[bool] | None = None,
        reference: list[EncodedReference] | None = None,
        register: list[bool] | None = None,
    ) -> io.NodeOutput:
        plans = [plan for batch in windows for plan in batch.plans]
        variants = group_variants(image, sum(len(plan.windows) for plan in plans))
        references = [pixels for encoded in reference or [] for pixels in encoded.images]
        if len(references) not in (0, 1, len(variants)):
            raise ValueError(
                f"reference has {len(references)} images, expected 1 or one per variant ({len(variants)})."
            )
        # The empty tensor only gives split_batches the number of photos.
        items = split_batches({"image": torch.empty(len(plans), 1, 1, 1)}, {"protect": protect[0] if protect else None})
        edits = []
        for index, variant in enumerate(variants):
            remaining = iter(variant)
            for plan, item in zip(plans, items, strict=False):
                edit = plan.stitch_predictions(
                    list(islice(remaining, len(plan.windows))),
                    protect=item.get("protect"),
                    effects=effects is None or effects[0],
                    reference=references[index % len(references)] if references else None,
                    method=windows[0].stitch_method,
                    register=register is not None and register[0],
                )
                edits.append(edit)
        return io.NodeOutput(*stack_outputs((edit.image, edit.effect_mask) for edit in edits))
