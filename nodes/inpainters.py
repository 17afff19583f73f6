"""Nodes that make the `inpainter` input of the edit nodes from other people's models."""

from typing import Any

from comfy_api.latest import io

from ..backends.comfyui.host_model_editor import HostModelEditor
from ..backends.comfyui.host_models import HOST_MODEL_KINDS
from ..backends.comfyui.lama_loader import list_lama_names, load_lama
from . import schema_helpers as schema
from .schema_helpers import AUTO, auto_to_none

INPAINTER_TOOLTIP = "For the inpainter input of Remove, Move or Replace."
AUTO_TOOLTIP = "Auto takes the usual value for the model's kind."
MAX_STEPS = 200
MAX_CFG = 30
MAX_SIZE = 2048


class CrimEditInpainter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        kind_tooltip = "Auto detects it. Kontext and Qwen-Image-Edit look like their base models, so choose those."
        prompt_tooltip = "What to paint or, for an instruction model, what to do. Empty takes the edit's default."
        return io.Schema(
            node_id="CrimEditInpainter",
            display_name="CrimEdit Inpainter",
            category=schema.EDIT_CATEGORY,
            description="Lets Remove, Move and Replace paint with an inpainting or editing model that ComfyUI loads.",
            search_aliases=["FLUX Fill", "Kontext", "klein", "Qwen-Image-Edit", "SDXL inpainting"],
            inputs=[
                io.Model.Input("model", tooltip="From any of ComfyUI's loaders, with any LoRAs."),
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.Combo.Input("kind", ["auto", *HOST_MODEL_KINDS], optional=True, tooltip=kind_tooltip),
                io.String.Input("prompt", default="", multiline=True, optional=True, tooltip=prompt_tooltip),
                io.String.Input(
                    "negative_prompt", default="", optional=True, advanced=True, tooltip="Used when cfg is above 1."
                ),
                schema.define_auto_int("steps", "Sampling steps.", maximum=MAX_STEPS, auto_tooltip=AUTO_TOOLTIP),
                schema.define_auto_float(
                    "cfg", "Classifier-free guidance; 1 is none.", maximum=MAX_CFG, auto_tooltip=AUTO_TOOLTIP
                ),
                schema.define_auto_int(
                    "size", "The windows' side in pixels.", maximum=MAX_SIZE, advanced=True, auto_tooltip=AUTO_TOOLTIP
                ),
            ],
            outputs=[schema.InpainterType.Output(display_name="inpainter", tooltip=INPAINTER_TOOLTIP)],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        clip: Any,
        vae: Any,
        kind: str = "auto",
        prompt: str = "",
        negative_prompt: str = "",
        steps: int = AUTO,
        cfg: float = AUTO,
        size: int = AUTO,
    ) -> io.NodeOutput:
        inpainter = HostModelEditor.create(
            model,
            clip,
            vae,
            kind=auto_to_none(kind),
            prompt=prompt,
            negative_prompt=negative_prompt,
            steps=auto_to_none(steps),
            cfg=auto_to_none(cfg),
            size=auto_to_none(size),
        )
        return io.NodeOutput(inpainter)


class CrimEditLamaLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CrimEditLamaLoader",
            display_name="CrimEdit Load LaMa",
            category=schema.WEIGHTS_CATEGORY,
            description="Loads LaMa, a fast inpainting model, for Remove and Move. No code in the file is run.",
            inputs=[io.Combo.Input("weights", list_lama_names(), tooltip="A LaMa file in models/inpaint.")],
            outputs=[schema.InpainterType.Output(display_name="inpainter", tooltip=INPAINTER_TOOLTIP)],
        )

    @classmethod
    def execute(cls, weights: str) -> io.NodeOutput:
        return io.NodeOutput(load_lama(weights))
