"""The networks with which a run starts."""

from dataclasses import replace
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from ..backends.diffusers.networks import Networks
from ..models.config import ModelConfig
from ..models.genie.attention_fusion import build_fusion_blocks
from ..models.genie.sites import list_fusion_sites
from ..models.genie.spatial_alignment import SpatialAlignment
from ..models.serialization import Weights, get_float32_prefixes

GENIE_MODULE_PREFIXES = ("fusion.", "reference_encoder.sam.")
BACKBONE_REPOSITORY = "facebook/dinov2-small"


def inherit_model_config(preset: ModelConfig, weights: Weights) -> ModelConfig:
    """The networks and licence of `weights`, with the preset's choice of GENIE modules and its inference settings.

    A pixel-space CrimEdit model keeps its own inference settings, which are specific to its network.
    """
    stored = weights.config
    if bool(stored.vae) != bool(preset.vae):
        spaces = ("latents", "pixels") if stored.vae else ("pixels", "latents")
        raise ValueError(f"{weights.name} works on {spaces[0]}, and this preset on {spaces[1]}. Change --preset.")
    unet: Any = stored.unet
    has_alpha_head = stored.vae and unet.out_channels != stored.latent_channels
    has_all_tasks = stored.genie or all(weights.get_part(f"tasks.{task}") for task in preset.inference.scales)
    if has_alpha_head or not has_all_tasks:
        raise ValueError(f"{weights.name} can only remove, and CrimEdit also inserts. Pass --init sdxl-inpainting.")

    inference = replace(
        preset.inference if stored.vae or stored.genie else stored.inference,
        licence=stored.inference.licence,
        origin=f"{preset.inference.origin}; from {stored.inference.origin}",
    )
    if not (stored.genie and preset.genie):
        return replace(stored, inference=inference)
    if inference.shape_control and not stored.depth:
        raise ValueError(f"{weights.name} has no depth channels. Omit --shape-control, or pass --init mimicbrush.")
    # The conditioning stays as the file defines it, so that the first step starts from exactly this model.
    inference = replace(
        inference,
        mask_fill_value=stored.inference.mask_fill_value,
        mask_downsample_mode=stored.inference.mask_downsample_mode,
        shape_control=inference.shape_control or stored.inference.shape_control,
    )
    return replace(stored, inference=inference, genie=replace(preset.genie, image_encoder=stored.genie.image_encoder))


def _reset_new_genie_modules(networks: Any, loaded_keys: set[str]) -> None:
    """Initialize SAM, ARSM and the appearance attention, unless they were loaded, so that they change nothing."""
    has_loaded = {name: any(f".{name}." in key for key in loaded_keys) for name in ("sam", "arsm", "appearance")}
    if networks.reference_encoder.sam and not has_loaded["sam"]:
        networks.reference_encoder.sam.reset_to_identity()
    for block, site in zip(networks.fusion, list_fusion_sites(networks.config.unet), strict=True):
        if block.arsm and not has_loaded["arsm"]:
            block.arsm.reset_to_identity()
        if block.appearance and not has_loaded["appearance"]:
            block.appearance.load_state_dict(networks.unet.get_submodule(site.path).attn1.state_dict())


def load_initial_networks(config: ModelConfig, weights: Weights) -> Networks:
    """Networks that share the tensors of `weights`, in their stored dtypes: call `cast_parameters` before training."""
    with torch.device("meta"):
        networks: Any = Networks(config)
    if config.genie:
        networks.fusion = build_fusion_blocks(config)
        networks.reference_encoder.sam = SpatialAlignment(config.latent_channels) if config.genie.sam else None
    expected = networks.state_dict()
    tensors = {key: tensor for key, tensor in expected.items() if key.startswith(GENIE_MODULE_PREFIXES)}
    for key, tensor in weights.tensors.items():
        if key in expected or not key.startswith(GENIE_MODULE_PREFIXES):
            tensors[key] = tensor
    weights.load_into_module(networks, tensors)
    if config.genie:
        _reset_new_genie_modules(networks, set(weights.tensors))
    return networks


def create_random_networks(config: ModelConfig) -> Networks:
    """Networks for a run from scratch. An effect detector's pretrained backbone is downloaded once."""
    networks: Any = Networks(config)
    if config.architecture != "pixel_unet":
        for parameter in networks.unet.conv_out.parameters():
            parameter.data.zero_()
    else:
        backbone_path = hf_hub_download(BACKBONE_REPOSITORY, "model.safetensors")
        networks.detector.backbone.load_pretrained(load_file(backbone_path))
    if config.genie:
        _reset_new_genie_modules(networks, set())
    return networks


def cast_parameters(networks: Networks, frozen_dtype: torch.dtype = torch.float32) -> Networks:
    """Give each trained parameter its own float32 storage, and convert frozen tensors to `frozen_dtype` where safe."""
    float32_prefixes = get_float32_prefixes(networks.config)
    for name, tensor in networks.state_dict(keep_vars=True).items():
        needs_float32 = tensor.requires_grad or name.startswith(float32_prefixes)
        tensor.data = tensor.data.to(torch.float32 if needs_float32 else frozen_dtype, copy=tensor.requires_grad)
    return networks
