"""GENIE's components, for the stock KSampler."""

from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..backends.comfyui.attention_patch import apply_paf, compute_scale_maps
from ..backends.comfyui.backend import ComfyUIBackend, get_reference_conditionings
from ..backends.comfyui.batches import prepare_batch_conditioning
from ..backends.comfyui.loader import get_model_attachment
from ..imaging import MaskPolarity, split_batches
from ..models.genie.reference_encoder import EncodedReference
from ..models.genie.spatial_alignment import warp_affine
from ..samplers.backend import prepare_reference
from ..samplers.reference_attention import FusionOptions, crop_reference, letterbox_images, render_scale_map
from . import schema_helpers as schema
from .batches import stack_outputs, to_output_device

MID_GRAY = 0.5  # warp_affine pads with zeros, so images are centred on this value for it


def _define_encoded_reference_input() -> io.Input:
    return schema.ReferenceType.Input("reference", tooltip="From GENIE Reference Encoder.")


def _define_fraction_input(name: str, tooltip: str, *, default: float, maximum: float = 1) -> io.Input:
    return io.Float.Input(name, default=default, min=0, max=maximum, step=0.05, optional=True, tooltip=tooltip)


class GenieReferenceEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        target_tooltip = "The image being repainted, whose size the reference takes. Without it, the model's square."
        return io.Schema(
            node_id="GenieReferenceEncoder",
            display_name="GENIE Reference Encoder",
            category=schema.GENIE_PARTS_CATEGORY,
            description="Encodes and aligns a reference image. It is letterboxed, never stretched.",
            inputs=[
                *schema.define_model_inputs("GENIE"),
                *schema.define_reference_inputs(),
                io.Image.Input("target", optional=True, tooltip=target_tooltip),
            ],
            outputs=[
                schema.ReferenceType.Output("encoded", display_name="reference", tooltip="The aligned features."),
                io.Image.Output("aligned", display_name="aligned", tooltip="The reference as SAM aligned it."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        vae: Any,
        reference: Tensor,
        reference_mask: Tensor | None = None,
        mask_marks: MaskPolarity = "auto",
        sam: bool = True,
        target: Tensor | None = None,
    ) -> io.NodeOutput:
        config = get_model_attachment(model, "GENIE").config
        height, width = (config.inference.size, config.inference.size) if target is None else target.shape[1:3]
        size = (height + -height % config.downscale, width + -width % config.downscale)
        items = split_batches({"reference": reference}, {"reference_mask": reference_mask})
        cutouts = [crop_reference(item["reference"], item.get("reference_mask"), mask_marks) for item in items]
        encoded = prepare_reference(ComfyUIBackend(model, vae), cutouts, size, sam)
        aligned = torch.cat([letterbox_images(cutout, size) for cutout in cutouts])
        if encoded.affine is not None:
            aligned = warp_affine(aligned - MID_GRAY, encoded.affine.to(aligned)) + MID_GRAY
        return io.NodeOutput(encoded, to_output_device(aligned.movedim(1, -1)))


class GenieConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GenieConditioning",
            display_name="GENIE Conditioning",
            category=schema.GENIE_PARTS_CATEGORY,
            description="Conditions the model on the image, the mask and the reference's image tokens.",
            inputs=[
                *schema.define_model_inputs("GENIE"),
                _define_encoded_reference_input(),
                io.Image.Input("image", tooltip="A window from CrimEdit Crop, or an image at the model's size."),
                io.Mask.Input("mask", tooltip="White where to repaint."),
                schema.define_shape_control_input(),
            ],
            outputs=[
                io.Conditioning.Output("positive", display_name="positive", tooltip="With the reference."),
                io.Conditioning.Output("negative", display_name="negative", tooltip="Without it."),
                io.Latent.Output(tooltip="The initial latent."),
            ],
        )

    @classmethod
    def execute(
        cls, model: Any, vae: Any, reference: EncodedReference, image: Tensor, mask: Tensor, shape_control: str = "auto"
    ) -> io.NodeOutput:
        get_model_attachment(model, "GENIE")
        # One image may be combined with a batch of references.
        items = split_batches({"image": image, "reference": reference.latent}, {"mask": mask})
        images, masks = stack_outputs((item["image"], item["mask"]) for item in items)
        concat_latent, latent = prepare_batch_conditioning(
            ComfyUIBackend(model, vae), images, masks, shape_control=schema.SWITCH_VALUES[shape_control]
        )
        return io.NodeOutput(*get_reference_conditionings(reference, concat_latent), latent)


class GenieApplyPAF(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        paf_tooltip = "Fuse with the learned weights and the appearance attention. If off, equally, as MimicBrush does."
        return io.Schema(
            node_id="GenieApplyPAF",
            display_name="GENIE Apply PAF",
            category=schema.GENIE_PARTS_CATEGORY,
            description="Patches the model so that it attends to the reference.",
            inputs=[
                io.Model.Input("model", tooltip="From the GENIE loader. It is not modified."),
                _define_encoded_reference_input(),
                _define_fraction_input(
                    "strength", "The fused attention's weight; 1 is as trained.", default=1, maximum=2
                ),
                _define_fraction_input("start", "The fraction of the steps after which fusion starts.", default=0),
                _define_fraction_input("end", "The fraction of the steps after which fusion stops.", default=1),
                schema.define_advanced_boolean("arsm", "Scale the reference's features with ARSM.", default=True),
                schema.define_advanced_boolean("paf", paf_tooltip, default=True),
            ],
            outputs=[io.Model.Output(tooltip="For any sampler.")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        reference: EncodedReference,
        strength: float = 1,
        start: float = 0,
        end: float = 1,
        arsm: bool = True,
        paf: bool = True,
    ) -> io.NodeOutput:
        options = FusionOptions(strength=strength, arsm=arsm, paf=paf)
        return io.NodeOutput(apply_paf(model, reference, options, start, end))


class GenieScaleMap(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GenieScaleMap",
            display_name="GENIE ARSM Scale Map",
            category=schema.GENIE_PARTS_CATEGORY,
            description="Shows which parts of the reference ARSM amplifies and suppresses, for a finished sample.",
            inputs=[
                io.Model.Input("model", tooltip="From GENIE Apply PAF."),
                io.Conditioning.Input("positive", tooltip="From GENIE Conditioning."),
                io.Latent.Input("samples", tooltip="The sampler's result."),
            ],
            outputs=[io.Image.Output(tooltip="Over the aligned reference: red amplifies and blue suppresses.")],
        )

    @classmethod
    def execute(cls, model: Any, positive: Any, samples: dict[str, Tensor]) -> io.NodeOutput:
        downscale = get_model_attachment(model, "GENIE").config.downscale
        latent = samples["samples"]
        size = (latent.shape[-2] * downscale, latent.shape[-1] * downscale)
        return io.NodeOutput(to_output_device(render_scale_map(compute_scale_maps(model, positive, latent), size)))
