"""The one-node edits that place an object: insert and move."""

from collections.abc import Mapping
from typing import Any, get_args

from comfy_api.latest import io
from torch import Tensor

from ..backends.comfyui.backend import ComfyUIBackend
from ..imaging import MaskPolarity
from ..imaging.placement import ANCHORS, Anchor
from ..models.config import NewEffects
from ..pipelines.lighting import LIGHTING_CONTROLS
from ..pipelines.pipeline import EditPipeline
from ..pipelines.types import Inpainter
from . import schema_helpers as schema
from .batches import merge_if_enabled
from .editing import create_edit_output, define_guidance_input, define_inpainter_input, iterate_items
from .object_outputs import create_object_outputs, define_object_outputs, report_lighting
from .preview import create_placement_scene
from .schema_helpers import AUTO, auto_to_none

NEW_EFFECTS_TOOLTIP = (
    "Carried takes the object's own shadow and reflection along, and needs only a model that removes. "
    "Painted makes new ones, which suits another surface or another light."
)
PAINTED_TOOLTIP = (
    "With the bundled weights, auto casts the effects from the object's outline, in the light that the model finds. "
    "Painted takes the model's own output."
)
FIT_TOOLTIP = "Scale the object to span this fraction of the photo's width or height; 0 is off. scale multiplies it."
ANCHOR_TOOLTIP = (
    "What x and y position. corner: the cut-out's top left corner. foot: the middle of the object's bottom edge. "
    "center: the object's centre, from the photo's."
)


def _define_effects_input() -> io.Input:
    return schema.define_auto_float("effects", "The strength of the new shadows and reflections.")


def _define_appearance_inputs() -> list[io.Input]:
    """The lighting controls, `match_shadow`, `harmonize` and `flip`."""
    controls = [
        schema.define_auto_float(
            name, spec.description, maximum=spec.maximum, step=spec.step, auto_tooltip="Auto reads it from the scene."
        )
        for name, spec in LIGHTING_CONTROLS.items()
    ]
    harmonize_tooltip = "Match the object's colour, focus and grain to the scene. At 0 its pixels are exact."
    return [
        *controls,
        io.Mask.Input("match_shadow", optional=True, tooltip="White on another object, whose shadow auto follows."),
        io.Float.Input("harmonize", default=0, min=0, max=1, step=0.05, optional=True, tooltip=harmonize_tooltip),
        schema.define_flip_input(),
    ]


def _resolve_auto_values(**values: float) -> dict[str, Any]:
    return {name: auto_to_none(value) for name, value in values.items()}


class CrimEditInsert(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        mask_tooltip = "Load Image's mask, or one that is white on the object."
        settings_tooltip = "From CrimEdit Load Catalogue: a row's values, which override this node's."
        return io.Schema(
            node_id="CrimEditInsert",
            display_name="CrimEdit Insert Object",
            category=schema.EDIT_CATEGORY,
            description="Pastes a cut-out and gives it shadows and reflections. The object keeps its own pixels.",
            has_intermediate_output=True,
            inputs=[
                *schema.define_model_inputs("CrimEdit"),
                schema.define_image_input(),
                io.Image.Input("cutout", tooltip="The object to insert."),
                io.Mask.Input("cutout_mask", optional=True, tooltip=mask_tooltip),
                *schema.define_placement_inputs("x", "y", "Where the anchor lands"),
                _define_effects_input(),
                schema.define_cutout_polarity_input("cutout_mask"),
                schema.define_protect_input(),
                *schema.define_sampling_inputs(),
                *_define_appearance_inputs(),
                io.Float.Input("fit", default=0, min=0, max=1, step=0.05, optional=True, tooltip=FIT_TOOLTIP),
                io.Combo.Input("anchor", list(ANCHORS), optional=True, tooltip=ANCHOR_TOOLTIP),
                schema.SettingsType.Input("settings", optional=True, tooltip=settings_tooltip),
                schema.define_advanced_combo("new_effects", ["auto", "painted"], PAINTED_TOOLTIP),
            ],
            outputs=[*schema.define_edit_outputs(), *define_object_outputs()],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        image: Tensor,
        cutout: Tensor,
        x: int,
        y: int,
        cutout_mask: Tensor | None = None,
        scale: float = 1,
        rotation: float = 0,
        effects: float = AUTO,
        mask_marks: MaskPolarity = "auto",
        protect: Tensor | None = None,
        seed: int = 0,
        steps: int = AUTO,
        fast: bool = False,
        match_shadow: Tensor | None = None,
        harmonize: float = 0,
        flip: bool = False,
        fit: float = 0,
        anchor: Anchor = "corner",
        settings: Mapping[str, Any] | None = None,
        new_effects: str = "auto",
        **lighting_controls: float,
    ) -> io.NodeOutput:
        options = {
            "x": x,
            "y": y,
            "scale": scale,
            "rotation": rotation,
            "flip": flip,
            "fit": fit or None,
            "anchor": anchor,
            "new_effects": auto_to_none(new_effects),
            "mask_marks": mask_marks,
            "harmonize": harmonize,
            "seed": seed,
            "fast": fast,
            **_resolve_auto_values(effects=effects, steps=steps, **lighting_controls),
            **(settings or {}),
        }
        masks = {"cutout_mask": cutout_mask, "protect": protect, "match_shadow": match_shadow}
        edits = [
            pipeline.insert_object(**item, **options).edit
            for pipeline, item in iterate_items(model, vae, {"image": image, "cutout": cutout}, masks)
        ]
        scene = create_placement_scene(image, cutout, cutout_mask, mask_marks)
        return create_edit_output(edits, *create_object_outputs(edits), placement=[scene], **report_lighting(edits))


class CrimEditMove(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CrimEditMove",
            display_name="CrimEdit Move Object",
            category=schema.EDIT_CATEGORY,
            description="Moves the masked object, and its shadows and reflections with it.",
            has_intermediate_output=True,
            inputs=[
                *schema.define_model_inputs("CrimEdit"),
                schema.define_image_input(),
                io.Mask.Input("mask", tooltip="White on the object, tightly: these pixels are what moves."),
                *schema.define_placement_inputs("dx", "dy", "How far the object moves"),
                _define_effects_input(),
                define_guidance_input(),
                io.Model.Input(
                    "remover", optional=True, tooltip="Other CrimEdit weights, which clear the old position."
                ),
                io.Vae.Input("remover_vae", optional=True, tooltip="The remover's VAE."),
                schema.define_protect_input(),
                *schema.define_sampling_inputs(),
                schema.define_advanced_combo("new_effects", ["auto", *get_args(NewEffects)], NEW_EFFECTS_TOOLTIP),
                *schema.define_object_mask_options(),
                define_inpainter_input("fills the old position"),
                *_define_appearance_inputs(),
            ],
            outputs=[*schema.define_edit_outputs(), *define_object_outputs()],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        image: Tensor,
        mask: Tensor,
        dx: int,
        dy: int,
        scale: float = 1,
        rotation: float = 0,
        effects: float = AUTO,
        guidance: float = AUTO,
        remover: Any = None,
        remover_vae: Any = None,
        protect: Tensor | None = None,
        seed: int = 0,
        steps: int = AUTO,
        fast: bool = False,
        new_effects: str = "auto",
        merge_masks: bool = False,
        mask_marks: MaskPolarity = "auto",
        inpainter: Inpainter | None = None,
        match_shadow: Tensor | None = None,
        harmonize: float = 0,
        flip: bool = False,
        **lighting_controls: float,
    ) -> io.NodeOutput:
        options = {
            "dx": dx,
            "dy": dy,
            "scale": scale,
            "rotation": rotation,
            "flip": flip,
            "mask_marks": mask_marks,
            "remover": remover and EditPipeline.from_backend(ComfyUIBackend(remover, remover_vae or vae)),
            "inpainter": inpainter,
            "new_effects": auto_to_none(new_effects),
            "harmonize": harmonize,
            "seed": seed,
            "fast": fast,
            **_resolve_auto_values(effects=effects, guidance=guidance, steps=steps, **lighting_controls),
        }
        mask = merge_if_enabled(mask, merge_masks, mask_marks)
        masks = {"mask": mask, "protect": protect, "match_shadow": match_shadow}
        edits = [
            pipeline.move_object(**item, **options).edit
            for pipeline, item in iterate_items(model, vae, {"image": image}, masks)
        ]
        scene = create_placement_scene(image, None, mask, mask_marks)
        return create_edit_output(edits, *create_object_outputs(edits), placement=[scene], **report_lighting(edits))
