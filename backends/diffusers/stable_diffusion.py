"""Builds Stable Diffusion's UNet and VAE from diffusers' classes. No other module of the backend imports diffusers."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from ...models.architectures import get_unet_channels
from ...models.config import SIZE_EMBEDDING_DIM, UNetConfig, VaeConfig
from ...models.genie.attention_fusion import AttentionHook
from ...models.genie.sites import list_fusion_sites
from ...models.pretrained.state_dict import Shapes, StateDict, get_shapes


class FusionSiteProcessor(AttnProcessor2_0):
    """Passes a fusion site's self-attention to the call's `attention_hook`, so that the UNet holds no state."""

    def __init__(self, site_index: int | None) -> None:
        super().__init__()
        self.site_index = site_index

    def __call__(  # type: ignore[override]
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_hook: AttentionHook | None = None,
    ) -> Tensor:
        run_attention = super().__call__
        if attention_hook is None or self.site_index is None:
            return run_attention(attn, hidden_states, encoder_hidden_states, attention_mask)
        return attention_hook(self.site_index, hidden_states, lambda x, context: run_attention(attn, x, context))


def build_unet(config: UNetConfig) -> Any:
    in_channels, out_channels = get_unet_channels(config)
    sdxl_arguments = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": SIZE_EMBEDDING_DIM,
        "projection_class_embeddings_input_dim": config.added_embedding_dim,
    }
    return UNet2DConditionModel(
        in_channels=in_channels,
        out_channels=out_channels,
        block_out_channels=config.widths,
        layers_per_block=config.layers,
        down_block_types=tuple("CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in config.depths),
        up_block_types=tuple("CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in config.depths[::-1]),
        transformer_layers_per_block=tuple(max(depth, 1) for depth in config.depths),
        # Despite its name, this argument is the head count.
        attention_head_dim=tuple(config.get_head_count(width) for width in config.widths),
        cross_attention_dim=config.context_dim,
        use_linear_projection=config.linear_projection,
        **(sdxl_arguments if config.pooled_dim else {}),
    )


def build_fusion_unet(config: UNetConfig) -> Any:
    """Build a UNet whose fusion sites accept an `attention_hook` in `cross_attention_kwargs`."""
    unet = build_unet(config)
    indices = {f"{site.path}.attn1.processor": index for index, site in enumerate(list_fusion_sites(config))}
    unet.set_attn_processor({name: FusionSiteProcessor(indices.get(name)) for name in unet.attn_processors})
    return unet


def build_vae(config: VaeConfig) -> Any:
    return AutoencoderKL(
        block_out_channels=config.widths,
        layers_per_block=config.layers,
        down_block_types=("DownEncoderBlock2D",) * len(config.widths),
        up_block_types=("UpDecoderBlock2D",) * len(config.widths),
    )


def _fuse_upsampler(conv: nn.Conv2d) -> nn.Module:
    """Return one layer that equals nearest-neighbor 2× upsampling followed by `conv`, with 4/9 of the products."""
    layer = nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, 2, 1, device="meta")
    kernel = 4 * F.avg_pool2d(F.pad(conv.weight.float(), (1, 1, 1, 1)), 2, 1).flip(2, 3).transpose(0, 1)
    layer.weight = nn.Parameter(kernel.to(conv.weight.dtype, memory_format=torch.channels_last), requires_grad=False)
    layer.bias = conv.bias
    return layer


def optimize_vae(vae: Any) -> None:
    """Fuse the upsamplers and run activations in place. In a one-step edit the VAE costs more than the UNet."""
    for block in vae.decoder.up_blocks[:-1]:
        block.upsamplers[0] = _fuse_upsampler(block.upsamplers[0].conv)
    for block in vae.modules():
        if isinstance(block, ResnetBlock2D):
            block.nonlinearity = nn.SiLU(inplace=True)


class DiffusersValidator:
    """The `NetworkValidator` for conversions outside ComfyUI."""

    def get_unet_shapes(self, config: UNetConfig) -> Shapes:
        with torch.device("meta"):
            return get_shapes(build_unet(config))

    def validate_vae(self, state_dict: StateDict, config: VaeConfig) -> None:
        with torch.device("meta"):
            state_dict.validate_shapes(get_shapes(build_vae(config)))
