"""The one-node edits that keep the photo's layout: remove, replace, and the effect mask."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..backends.comfyui.backend import ComfyUIBackend
from ..backends.comfyui.loader import load_model_file
from ..backends.comfyui.model_paths import BUNDLED_NAME, resolve_weights_path
from ..imaging import MaskPolarity, split_batches
from ..pipelines.editors import CrimEditEditor, GenieEditor
from ..pipelines.pipeline import EditPipeline
from ..pipelines.replacement import ALIGNMENTS, MAX_MATERIAL_SCALE, Alignment
from ..pipelines.results import Edit
from ..pipelines.types import Inpainter
from . import schema_helpers as schema
from .batches import merge_if_enabled, report_notices, stack_outputs
from .schema_helpers import AUTO, auto_to_none

ALIGNMENT_TOOLTIP = (
    "What the reference is. object: swapped in whole, with its own shadow. garment, label, material: laid over the "
    "masked surface. model: GENIE's own output. Auto decides from the reference and the weights."
)


def iterate_items(
    model: Any,
    vae: Any,
    images: dict[str, Tensor],
    masks: dict[str, Tensor | None],
    create_pipeline: Callable[[ComfyUIBackend], EditPipeline] = EditPipeline.from_backend,
) -> Iterator[tuple[EditPipeline, dict[str, Any]]]:
    """A pipeline and the named inputs for each batch item. Neither memory nor a result depends on the other items."""
    items = split_batches(images, masks)
    for index, item in enumerate(items):
        yield create_pipeline(ComfyUIBackend(model, vae, item_index=index, item_count=len(items))), item


@cache
def _load_bundled_crimedit() -> tuple[Any, Any]:
    return load_model_file(resolve_weights_path(BUNDLED_NAME, "CrimEdit"), "CrimEdit")


def _create_replacement_pipeline(genie_backend: ComfyUIBackend) -> EditPipeline:
    """Swapping an object also removes and inserts, which the bundled CrimEdit weights do."""
    model, vae = _load_bundled_crimedit()
    return EditPipeline(CrimEditEditor(replace(genie_backend, model=model, vae=vae)), GenieEditor(genie_backend))


def create_edit_output(edits: list[Edit], *extra_outputs: Any, **ui_outputs: list[Any]) -> io.NodeOutput:
    return io.NodeOutput(
        *stack_outputs((edit.image, edit.effect_mask) for edit in edits),
        *extra_outputs,
        ui=report_notices([edit.notices for edit in edits]) | ui_outputs,
    )


def define_guidance_input() -> io.Input:
    tooltip = "The guidance scale that pushes the old shadows and reflections out."
    return schema.define_auto_float("guidance", tooltip, advanced=True)


def define_inpainter_input(purpose: str) -> io.Input:
    tooltip = f"From CrimEdit Inpainter or Load LaMa: another model, which {purpose}."
    return schema.InpainterType.Input("inpainter", optional=True, tooltip=tooltip)


# Saved workflows store widget values by position, so a new widget goes last, and is optional.
class CrimEditRemove(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CrimEditRemove",
            display_name="CrimEdit Remove Object",
            category=schema.EDIT_CATEGORY,
            description="Removes the masked object with its shadows and reflections, and changes nothing else.",
            has_intermediate_output=True,
            inputs=[
                *schema.define_model_inputs("CrimEdit"),
                schema.define_image_input(),
                io.Mask.Input("mask", tooltip="White on the object. Leave its shadow unmasked."),
                define_guidance_input(),
                schema.define_protect_input(),
                *schema.define_sampling_inputs(),
                *schema.define_object_mask_options(),
                define_inpainter_input("fills the object's area"),
            ],
            outputs=schema.define_edit_outputs(),
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        image: Tensor,
        mask: Tensor,
        guidance: float = AUTO,
        protect: Tensor | None = None,
        seed: int = 0,
        steps: int = AUTO,
        fast: bool = False,
        merge_masks: bool = False,
        mask_marks: MaskPolarity = "auto",
        inpainter: Inpainter | None = None,
    ) -> io.NodeOutput:
        masks = {"mask": merge_if_enabled(mask, merge_masks, mask_marks), "protect": protect}
        edits = [
            pipeline.remove_object(
                **item,
                mask_marks=mask_marks,
                inpainter=inpainter,
                guidance=auto_to_none(guidance),
                seed=seed,
                steps=auto_to_none(steps),
                fast=fast,
            ).edit
            for pipeline, item in iterate_items(model, vae, {"image": image}, masks)
        ]
        return create_edit_output(edits)


class GenieReplace(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GenieReplace",
            display_name="GENIE Replace from Reference",
            category=schema.EDIT_CATEGORY,
            description="Repaints the masked region so that it looks like the reference.",
            has_intermediate_output=True,
            inputs=[
                *schema.define_model_inputs("GENIE"),
                schema.define_image_input(),
                io.Mask.Input("mask", tooltip="White where to repaint."),
                *schema.define_reference_inputs(),
                schema.define_auto_float("cfg", "Classifier-free guidance; 1 is none.", maximum=30, advanced=True),
                schema.define_shape_control_input(),
                schema.define_protect_input(),
                *schema.define_sampling_inputs(),
                schema.define_merge_masks_input(),
                define_inpainter_input("repaints the region instead of GENIE"),
                io.Combo.Input("alignment", list(ALIGNMENTS), optional=True, tooltip=ALIGNMENT_TOOLTIP),
                io.Combo.Input(
                    "keep_shading",
                    list(schema.SWITCH_VALUES),
                    optional=True,
                    tooltip="Carry the old folds, shadows and highlights over to the new surface.",
                ),
                schema.define_auto_float(
                    "material_scale",
                    "Tiles the reference: a tile's width, as a fraction of the region's.",
                    maximum=MAX_MATERIAL_SCALE,
                    step=0.05,
                    auto_tooltip="Auto leaves that to alignment.",
                ),
            ],
            outputs=schema.define_edit_outputs(),
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        image: Tensor,
        mask: Tensor,
        reference: Tensor,
        reference_mask: Tensor | None = None,
        mask_marks: MaskPolarity = "auto",
        sam: bool = True,
        cfg: float = AUTO,
        shape_control: str = "auto",
        protect: Tensor | None = None,
        seed: int = 0,
        steps: int = AUTO,
        fast: bool = False,
        merge_masks: bool = False,
        inpainter: Inpainter | None = None,
        alignment: Alignment = "auto",
        keep_shading: str = "auto",
        material_scale: float = AUTO,
    ) -> io.NodeOutput:
        images = {"image": image, "reference": reference}
        masks = {"mask": merge_if_enabled(mask, merge_masks), "reference_mask": reference_mask, "protect": protect}
        edits = [
            pipeline.replace_region(
                **item,
                mask_marks=mask_marks,
                inpainter=inpainter,
                alignment=alignment,
                keep_shading=schema.SWITCH_VALUES[keep_shading],
                material_scale=auto_to_none(material_scale),
                sam=sam,
                cfg=auto_to_none(cfg),
                shape_control=schema.SWITCH_VALUES[shape_control],
                seed=seed,
                steps=auto_to_none(steps),
                fast=fast,
            ).edit
            for pipeline, item in iterate_items(model, vae, images, masks, _create_replacement_pipeline)
        ]
        return create_edit_output(edits)


class CrimEditEffectMask(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CrimEditEffectMask",
            display_name="CrimEdit Effect Mask",
            category=schema.EDIT_CATEGORY,
            description="Finds the masked object's shadows and reflections, as a mask for any inpainting model.",
            search_aliases=["shadow mask", "reflection mask"],
            has_intermediate_output=True,
            inputs=[
                *schema.define_model_inputs("CrimEdit"),
                io.Image.Input("image", tooltip="The photo, at any size."),
                io.Mask.Input("mask", tooltip="White on the object."),
                *schema.define_object_mask_options(),
            ],
            outputs=[
                io.Mask.Output("effects", display_name="effect_mask", tooltip="The shadows and reflections alone."),
                io.Mask.Output("combined", display_name="combined_mask", tooltip="Those and the object."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        image: Tensor,
        mask: Tensor,
        merge_masks: bool = False,
        mask_marks: MaskPolarity = "auto",
    ) -> io.NodeOutput:
        masks: dict[str, Tensor | None] = {"mask": merge_if_enabled(mask, merge_masks, mask_marks)}
        results = [
            pipeline.detect_effects(item["image"], item["mask"], mask_marks=mask_marks)
            for pipeline, item in iterate_items(model, vae, {"image": image}, masks)
        ]
        return io.NodeOutput(
            *stack_outputs((result.effect_mask, result.combined_mask) for result in results),
            ui=report_notices([result.notices for result in results]),
        )
