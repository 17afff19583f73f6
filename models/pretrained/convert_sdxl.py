"""Converters for SDXL-inpainting and the models that were fine-tuned from it."""

import re
from dataclasses import replace

import torch

from ..serialization import Tensors
from .convert_components import convert_unet, convert_vae
from .spec import Conversion
from .text_encoders import encode_prompts

OSOR_LORA_TARGETS = (
    r"\.(to_[qkv]|to_out\.0|conv[12]?|conv_shortcut|proj_in|proj_out|ff\.net\.0\.proj|ff\.net\.2)\.weight$"
)


def _compute_task_embeddings(conversion: Conversion) -> Tensors:
    spec = conversion.spec
    prompts = list(spec.prompts.values())
    context_l, _ = encode_prompts(conversion.files["text_encoder"], spec.text_encoders[0], prompts)
    context_g, pooled = encode_prompts(conversion.files["text_encoder_2"], spec.text_encoders[1], prompts)
    assert pooled is not None
    tensors = {}
    for index, task in enumerate(spec.prompts):
        tensors[f"tasks.{task}.context"] = torch.cat([context_l[index], context_g[index]], -1)[None]
        tensors[f"tasks.{task}.pooled"] = pooled[index, None].clone()
    return tensors


def convert_pipeline(conversion: Conversion) -> Tensors:
    """Convert a plain diffusers pipeline."""
    tensors = convert_unet(conversion, conversion.files["unet"]) | convert_vae(conversion)
    return tensors | _compute_task_embeddings(conversion)


def convert_osor(conversion: Conversion) -> Tensors:
    """Merge OSOR's LoRA, whose alpha equals its rank, into the base UNet, and add its five-channel output layer."""
    config = conversion.spec.config.sd_unet
    base = convert_unet(conversion, conversion.files["unet"], replace(config, out_channels=4))
    checkpoint = conversion.files["lora"].rename_keys({r"module\.|_orig_mod\.": "", r"(lora_[AB])\.default": r"\1"})
    rank = next((len(tensor) for key, tensor in checkpoint.tensors.items() if ".lora_A." in key), 0)
    layers = [key.removesuffix(".weight") for key in base if re.search(OSOR_LORA_TARGETS, key)]
    output_keys = ("unet.conv_out.weight", "unet.conv_out.bias")
    shapes = {key: (config.out_channels, *base[key].shape[1:]) for key in output_keys}
    for layer in layers:
        out_features, in_features, *kernel = base[f"{layer}.weight"].shape
        shapes[f"{layer}.lora_A.weight"] = (rank, in_features, *kernel)
        shapes[f"{layer}.lora_B.weight"] = (out_features, rank, *[1] * len(kernel))
    lora = checkpoint.validate_shapes(shapes)
    # The text encoders are freed before the merged copy is made, and that copy is cast layer by layer.
    tensors = _compute_task_embeddings(conversion) | convert_vae(conversion) | base
    tensors |= {key: lora[key] for key in output_keys}
    for layer in layers:
        weight = base[f"{layer}.weight"]
        up = lora[f"{layer}.lora_B.weight"].flatten(1).float()
        down = lora[f"{layer}.lora_A.weight"].flatten(1).float()
        merged = torch.addmm(weight.flatten(1).float(), up, down)
        tensors[f"{layer}.weight"] = merged.view(weight.shape).to(conversion.dtype)
    return tensors
