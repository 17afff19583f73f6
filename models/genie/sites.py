"""The transformer blocks at which the reference UNet's features are fused into the target UNet."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import nn

from ..config import ModelConfig, UNetConfig


@dataclass(frozen=True)
class FusionSite:
    """A transformer block of the middle or up path."""

    path: str  # in diffusers
    block: tuple[str, int, int]  # in ComfyUI
    width: int


class ReferenceFeaturesComplete(Exception):
    """Raised inside the reference UNet to end its forward pass after the last fusion site."""


def list_fusion_sites(config: UNetConfig) -> list[FusionSite]:
    """Return the sites in execution order."""
    sites = [
        FusionSite(f"mid_block.attentions.0.transformer_blocks.{index}", ("middle", 0, index), config.widths[-1])
        for index in range(config.middle_depth)
    ]
    for level, (width, depth) in enumerate(zip(config.widths[::-1], config.depths[::-1], strict=True)):
        for layer in range(config.layers + 1):
            path = f"up_blocks.{level}.attentions.{layer}.transformer_blocks"
            block = level * (config.layers + 1) + layer
            sites += [FusionSite(f"{path}.{index}", ("output", block, index), width) for index in range(depth)]
    return sites


def get_reference_unet_config(config: ModelConfig) -> UNetConfig:
    return replace(config.sd_unet, in_channels=config.latent_channels)


def find_unreachable_keys(keys: Iterable[str], config: UNetConfig) -> list[str]:
    """Return the reference UNet's keys (diffusers names) that lie after the last site. Weight files omit them."""
    last_site = list_fusion_sites(config)[-1].path
    last_layer = last_site.rsplit(".", 2)[0]
    pattern = re.compile(rf"conv_out|conv_norm_out|{last_layer}\.proj_out|{last_site}\.(?!norm1)")
    return [key for key in keys if pattern.match(key)]


def remove_layers(network: nn.Module, keys: Iterable[str]) -> None:
    """Replace the layers that own `keys` with the identity."""
    for path in {key.rsplit(".", 1)[0] for key in keys}:
        parent, _, name = path.rpartition(".")
        setattr(network.get_submodule(parent), name, nn.Identity())


def get_token_grid(token_count: int, latent_size: tuple[int, int], patch_size: int) -> tuple[int, int]:
    """Return the rows and columns of the UNet level that has `token_count` tokens."""
    rows = math.ceil(latent_size[0] / patch_size)
    columns = math.ceil(latent_size[1] / patch_size)
    while rows * columns > token_count:
        rows = math.ceil(rows / 2)
        columns = math.ceil(columns / 2)
    return rows, columns
