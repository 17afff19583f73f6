"""Converts the networks that several families share. Each function returns tensors under a weight file's keys."""

import re
from dataclasses import replace

import torch

from ..config import DepthConfig, UNetConfig, VitConfig
from ..genie.depth_anything import DepthChannels
from ..genie.sites import find_unreachable_keys, get_reference_unet_config
from ..serialization import Tensors, add_prefix
from ..vision_transformer import ImageEncoder
from .spec import Conversion
from .state_dict import StateDict, get_shapes

# Stability AI's VAE files use the attention keys of an early diffusers release.
_VAE_KEY_RULES = {r"\.query\.": ".to_q.", r"\.key\.": ".to_k.", r"\.value\.": ".to_v.", r"\.proj_attn\.": ".to_out.0."}
_DEPTH_KEY_RULES = {
    r"^pretrained\.|^depth_head\.(scratch\.)?": "",
    r"^cls_token": "class_embedding",
    r"^pos_embed": "position_embedding",
    r"^patch_embed\.proj": "patch_embedding",
    r"^blocks": "layers",
    r"\.norm(\d)": r".layer_norm\1",
    r"\.attn\.proj": ".self_attn.out_proj",
    r"^projects\.(\d)": r"levels.\1.0",
    r"^resize_layers\.(\d)": r"levels.\1.1",
    r"^layer(\d)_rn": lambda match: f"levels.{int(match[1]) - 1}.2",
    r"^refinenet(\d)": lambda match: f"refiners.{int(match[1]) - 1}",
    r"resConfUnit1": "merge",
    r"resConfUnit2": "refine",
    r"\.conv1\.": ".1.",
    r"\.conv2\.": ".3.",
    r"out_conv": "out",
    r"^output_conv1": "narrow",
    r"^output_conv2": "head",
}


def convert_unet(conversion: Conversion, state_dict: StateDict, config: UNetConfig | None = None) -> Tensors:
    shapes = conversion.validator.get_unet_shapes(config or conversion.spec.config.sd_unet)
    return add_prefix("unet", state_dict.validate_shapes(shapes))


def convert_vae(conversion: Conversion) -> Tensors:
    assert conversion.spec.config.vae
    state_dict = conversion.files["vae"].rename_keys(_VAE_KEY_RULES)
    conversion.validator.validate_vae(state_dict, conversion.spec.config.vae)
    return add_prefix("vae", state_dict.tensors)


def convert_reference_unet(conversion: Conversion, state_dict: StateDict) -> Tensors:
    """Accepts a whole UNet, or one that already lacks the layers after the last fusion site."""
    config = get_reference_unet_config(conversion.spec.config)
    shapes = conversion.validator.get_unet_shapes(config)
    unreachable = set(find_unreachable_keys(shapes, config))
    tensors = {key: tensor for key, tensor in state_dict.tensors.items() if key not in unreachable}
    shapes = {key: shape for key, shape in shapes.items() if key not in unreachable}
    return add_prefix("reference_unet", replace(state_dict, tensors=tensors).validate_shapes(shapes))


def convert_image_encoder(state_dict: StateDict, config: VitConfig) -> Tensors:
    """Convert transformers' CLIP vision model, whose last layer and pooling are never used."""
    with torch.device("meta"):
        shapes = get_shapes(ImageEncoder(config))
    unused = rf"position_ids|post_layernorm|visual_projection|\.layers\.{config.layers}\."
    rules = {r"^vision_model\.(embeddings\.|encoder\.)?": "", r"(position_embedding)\.weight": r"\1"}
    tensors = state_dict.drop_keys(unused).rename_keys(rules).validate_shapes(shapes)
    return add_prefix("reference_encoder.image_encoder", tensors)


def _convert_dinov2_layers(state_dict: StateDict) -> StateDict:
    """Split q, k and v, and fold each layer scale into the linear layer before it."""
    tensors = dict(state_dict.tensors)
    for key, tensor in state_dict.tensors.items():
        if match := re.fullmatch(r"(.+)\.attn\.qkv\.(\w+)", key):
            del tensors[key]
            for name, projection in zip("qkv", tensor.tensor_split(3), strict=True):
                tensors[f"{match[1]}.self_attn.{name}_proj.{match[2]}"] = projection.clone()
        elif match := re.fullmatch(r"(.+)\.(attn\.proj|mlp\.fc2)\.(\w+)", key):
            scale_key = f"{match[1]}.ls{1 if match[2] == 'attn.proj' else 2}.gamma"
            scale = state_dict.tensors.get(scale_key)
            if scale is None or scale.shape != tensor.shape[:1]:
                raise ValueError(
                    f"{state_dict.name} is not Depth Anything v1: {scale_key} is missing or has the wrong shape."
                )
            tensors[key] = tensor.float() * scale.float().view(-1, *[1] * (tensor.ndim - 1))
            tensors.pop(scale_key, None)
    return replace(state_dict, tensors=tensors)


def convert_depth(estimator: StateDict, guider: StateDict, config: DepthConfig) -> Tensors:
    """Convert Depth Anything's file and a family's depth guider, and compute the constant channels."""
    with torch.device("meta"):
        channels = DepthChannels(config)
    estimator = _convert_dinov2_layers(estimator.drop_keys(r"mask_token|refinenet4\.resConfUnit1"))
    estimator.rename_keys(_DEPTH_KEY_RULES).load_into_module(channels.estimator)
    guider_rules = {
        r"^blocks\.(\d)": lambda match: str(int(match[1]) + 1),
        "^conv_in": "0",
        "^conv_out": str(len(channels.guider) - 1),
    }
    guider.rename_keys(guider_rules).load_into_module(channels.guider)
    channels.constant = channels.compute_constant_channels()
    return add_prefix("depth", channels.state_dict())
