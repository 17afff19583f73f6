"""CrimEdit's components, for ComfyUI's own custom sampler."""

import math
from typing import Any, get_args

import torch
from comfy_api.latest import io
from torch import Tensor

from ..backends.comfyui.backend import ComfyUIBackend, get_task_conditionings
from ..backends.comfyui.batches import prepare_batch_conditioning, prepare_mask_batches
from ..backends.comfyui.guider import CrossTaskGuider, RecipeSampler
from ..backends.comfyui.loader import get_model_attachment, has_model_attachment
from ..models.config import Region, Rule
from ..models.noise_schedule import SIGMAS
from ..pipelines.editors import create_guidance
from ..pipelines.types import EditOptions
from ..samplers.guidance import DEFAULT_SWITCH, Guidance, render_guidance_matrix
from ..samplers.schedules import get_schedule
from . import schema_helpers as schema
from .batches import to_output_device
from .schema_helpers import AUTO, auto_to_none

MAX_TIMESTEP = 999
PAPER_SCALE = 1.5
MATRIX_DOWNSCALE = 8  # for the image of W, when the model is not ours


def _define_mask_inputs() -> list[io.Input]:
    return [
        io.Mask.Input("remove_mask", optional=True, tooltip="White on the object to remove."),
        io.Mask.Input("insert_mask", optional=True, tooltip="White on the object that is pasted in."),
    ]


class CrimEditConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CrimEditConditioning",
            display_name="CrimEdit Conditioning",
            category=schema.PARTS_CATEGORY,
            description="Conditions the model on the image and the masks, once for each task.",
            inputs=[
                *schema.define_model_inputs("CrimEdit"),
                io.Image.Input("image", tooltip="A window from CrimEdit Crop, or an image at the model's size."),
                *_define_mask_inputs(),
            ],
            outputs=[
                io.Conditioning.Output("removal", display_name="removal", tooltip="With the removal embedding."),
                io.Conditioning.Output("insertion", display_name="insertion", tooltip="With the insertion embedding."),
                io.Latent.Output(tooltip="The initial latent."),
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, vae: Any, image: Tensor, remove_mask: Tensor | None = None, insert_mask: Tensor | None = None
    ) -> io.NodeOutput:
        concat_latent, latent = prepare_batch_conditioning(ComfyUIBackend(model, vae), image, remove_mask, insert_mask)
        return io.NodeOutput(*get_task_conditionings(model, concat_latent), latent)


def _create_paper_guidance(remove_masks: Tensor | None, insert_masks: Tensor | None, options: EditOptions) -> Guidance:
    """For a model from another loader, which has no recipe: auto takes the paper's values."""
    return Guidance(
        remove_masks,
        insert_masks,
        remove_scale=PAPER_SCALE if options.guidance is None else options.guidance,
        insert_scale=PAPER_SCALE if options.effects is None else options.effects,
        rule=options.rule or "time switch",
        switch=options.switch,
        region=options.region or "everywhere",
    )


class CrimEditGuider(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        rule_tooltip = "In a move, which task gets the pixels in neither mask. The time switch is the paper's rule."
        switch_tooltip = "The time switch's t_s: above this timestep those pixels follow removal, then insertion."
        region_tooltip = "Where guidance applies: everywhere, only outside the masks (effects), or inside (object)."
        return io.Schema(
            node_id="CrimEditGuider",
            display_name="CrimEdit Guider",
            category=schema.PARTS_CATEGORY,
            description="Guides each task away from the other. One mask gives CTG, and both give S-CTG: a move.",
            inputs=[
                io.Model.Input("model", tooltip="From the CrimEdit loader or any other, with any LoRAs."),
                io.Conditioning.Input("removal", tooltip="From CrimEdit Conditioning, or a prompt that removes."),
                io.Conditioning.Input("insertion", tooltip="From CrimEdit Conditioning, or a prompt that inserts."),
                *_define_mask_inputs(),
                schema.define_auto_float("remove_scale", "The paper's w for removal; 0 is no guidance."),
                schema.define_auto_float("insert_scale", "The paper's w for insertion; more gives larger shadows."),
                schema.define_advanced_combo("rule", ["auto", *get_args(Rule)], rule_tooltip),
                io.Int.Input(
                    "switch",
                    default=DEFAULT_SWITCH,
                    min=0,
                    max=MAX_TIMESTEP,
                    optional=True,
                    advanced=True,
                    tooltip=switch_tooltip,
                ),
                schema.define_advanced_combo("region", ["auto", *get_args(Region)], region_tooltip),
            ],
            outputs=[
                io.Guider.Output(tooltip="For SamplerCustomAdvanced."),
                io.Image.Output(display_name="W", tooltip="W at the first step: red removes and blue inserts."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        removal: Any,
        insertion: Any,
        remove_mask: Tensor | None = None,
        insert_mask: Tensor | None = None,
        remove_scale: float = AUTO,
        insert_scale: float = AUTO,
        rule: str = "auto",
        switch: int = DEFAULT_SWITCH,
        region: str = "auto",
    ) -> io.NodeOutput:
        options = EditOptions(
            guidance=auto_to_none(remove_scale),
            effects=auto_to_none(insert_scale),
            rule=auto_to_none(rule),
            switch=switch,
            region=auto_to_none(region),
        )
        config = get_model_attachment(model, "CrimEdit").config if has_model_attachment(model) else None
        images, remove_masks, insert_masks = prepare_mask_batches(config, remove_mask, insert_mask)
        if config is None:
            guidance = _create_paper_guidance(remove_masks, insert_masks, options)
        else:
            guidance = create_guidance(config, remove_masks, insert_masks, options)
        first_sigma = config.inference.sigmas[0] if config else float(SIGMAS[-1])
        height, width = images.shape[-2:]
        matrix_size = [math.ceil(side / (config.downscale if config else MATRIX_DOWNSCALE)) for side in (height, width)]
        matrix = guidance.get_weights(first_sigma, tuple(matrix_size)).matrix
        guider = CrossTaskGuider(model, removal, insertion, guidance)
        return io.NodeOutput(guider, to_output_device(render_guidance_matrix(matrix)))


class CrimEditSchedule(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CrimEditSchedule",
            display_name="CrimEdit Schedule",
            category=schema.PARTS_CATEGORY,
            description="The sampler and noise levels that the weights were made for.",
            inputs=[
                io.Model.Input("model", tooltip="From the CrimEdit or GENIE loader."),
                schema.define_steps_input(),
                schema.define_fast_input(),
            ],
            outputs=[
                io.Sampler.Output(tooltip="The recipe's solver, with its initial noise scale."),
                io.Sigmas.Output(tooltip="The recipe's noise levels."),
            ],
        )

    @classmethod
    def execute(cls, model: Any, steps: int = AUTO, fast: bool = False) -> io.NodeOutput:
        inference = get_model_attachment(model).config.inference
        sigmas, sampler = get_schedule(inference, auto_to_none(steps), fast)
        return io.NodeOutput(RecipeSampler(inference, sampler), torch.tensor(sigmas))
