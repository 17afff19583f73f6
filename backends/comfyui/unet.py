"""Builds a weight file's denoiser as one of ComfyUI's own model classes."""

from functools import partial
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_sampling
import comfy.ops
import comfy.supported_models_base
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import Timestep, UNetModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor

from ...models.architectures import build_denoiser, get_architecture, get_unet_channels
from ...models.config import SIZE_EMBEDDING_DIM, ModelConfig, UNetConfig
from ...models.pixel_config import PixelUNetConfig
from ...models.pixel_unet import INPUT_CHANNELS, PixelUNet

ALPHA_HOOK = "crimedit_alpha_hook"  # a transformer option: a function that receives each pass's alpha channel
STOCK_INPAINTING_CHANNELS = 9


def get_unet_arguments(config: UNetConfig) -> dict[str, Any]:
    in_channels, out_channels = get_unet_channels(config)
    sdxl_arguments = {"num_classes": "sequential", "adm_in_channels": config.added_embedding_dim}
    return {
        "image_size": 32,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "model_channels": config.widths[0],
        "channel_mult": [width // config.widths[0] for width in config.widths],
        "num_res_blocks": [config.layers] * len(config.widths),
        "transformer_depth": [depth for depth in config.depths for _ in range(config.layers)],
        "transformer_depth_output": [depth for depth in config.depths for _ in range(config.layers + 1)],
        "transformer_depth_middle": config.middle_depth,
        "context_dim": config.context_dim,
        "num_heads": config.heads or -1,
        "num_head_channels": config.head_dim or -1,
        "use_spatial_transformer": True,
        "use_linear_in_transformer": config.linear_projection,
        "legacy": False,
        **(sdxl_arguments if config.pooled_dim else {}),
    }


class HostUNet(UNetModel):
    """The host's Stable Diffusion UNet, run through its architecture's denoiser."""

    def __init__(self, config: UNetConfig, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.denoiser = build_denoiser(config, comfy.ops.manual_cast).eval()

    def _forward(
        self, x: Tensor, timesteps: Tensor, context: Tensor, y: Any, control: Any, options: dict[str, Any], **rest: Any
    ) -> Tensor:
        forward = super()._forward
        output = self.denoiser(lambda x: forward(x, timesteps, context, y, control, options, **rest), x, timesteps)
        if output.alpha is not None and ALPHA_HOOK in options:
            options[ALPHA_HOOK](output.alpha)
        return output.prediction


class HostPixelUNet(PixelUNet):
    """`PixelUNet` with the host's calling convention and its diffusion model wrappers."""

    def __init__(self, config: PixelUNetConfig, dtype: torch.dtype, device: Any, operations: Any) -> None:
        super().__init__(config, operations)
        self.dtype = dtype
        self.context_dim = config.context_dim

    def forward(  # type: ignore[override]
        self, x: Tensor, timesteps: Tensor, context: Tensor, transformer_options: dict[str, Any], **unused: Any
    ) -> Tensor:
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timesteps, context, None, None, transformer_options)

    def _forward(self, x: Tensor, timesteps: Tensor, context: Tensor, *unused: Any, **unused_options: Any) -> Tensor:
        if x.shape[1] != sum(INPUT_CHANNELS) or context.shape[-1] != self.context_dim:
            raise ValueError(
                f"These weights take {sum(INPUT_CHANNELS)} input channels and a context of width {self.context_dim}, "
                f"got {x.shape[1]} and {context.shape[-1]}. Connect the outputs of CrimEdit Conditioning."
            )
        return super().forward(x, timesteps, context)


class PixelLatentFormat(comfy.latent_formats.LatentFormat):
    """Scaled RGB at full resolution."""

    latent_channels = 3
    spacial_downscale_ratio = 1

    def __init__(self, scale: float) -> None:
        self.scale_factor = scale
        self.latent_rgb_factors = (torch.eye(3) / scale).tolist()


class HostModelConfig(comfy.supported_models_base.BASE):
    unet_extra_config: dict[str, Any] = {}  # noqa: RUF012 (the base class would overwrite the head counts)

    def __init__(self, config: ModelConfig, parameter_count: int, weight_dtype: torch.dtype) -> None:
        super().__init__(get_unet_arguments(config.unet) if isinstance(config.unet, UNetConfig) else {})
        if config.vae:
            self.latent_format = comfy.latent_formats.SDXL() if config.pooled_dim else comfy.latent_formats.SD15()
            self.latent_format.scale_factor = config.vae.scale
            self.memory_usage_factor = 0.8 if config.pooled_dim else 1.0
        else:
            self.latent_format = PixelLatentFormat(config.latent_scale)
            self.memory_usage_factor = 0.05  # the host's estimate assumes that a latent cell is 8×8 pixels
        if not (config.vae and get_architecture(config).supports_half_precision):
            self.set_inference_dtype(torch.float32, None)
            self.custom_operations = comfy.ops.manual_cast  # under dynamic VRAM, a Linear keeps the file's dtype
            return
        manager = comfy.model_management
        dtypes = self.supported_inference_dtypes
        dtype = manager.unet_dtype(model_params=parameter_count, supported_dtypes=dtypes, weight_dtype=weight_dtype)
        self.set_inference_dtype(dtype, manager.unet_manual_cast(dtype, manager.get_torch_device(), dtypes))


class X0Sampling(comfy.model_sampling.ModelSamplingDiscrete, comfy.model_sampling.X0):
    """For a UNet that predicts the clean latent."""


class HostModel(comfy.model_base.BaseModel):
    def __init__(self, host_config: HostModelConfig, config: ModelConfig) -> None:
        unet_type: Any = HostUNet if isinstance(config.unet, UNetConfig) else HostPixelUNet
        comfy.model_base.BaseModel.__init__(self, host_config, unet_model=partial(unet_type, config.unet))
        if config.inference.prediction == "sample":
            self.model_sampling = X0Sampling(host_config)
        if config.vae and config.sd_unet.in_channels == STOCK_INPAINTING_CHANNELS:
            self.set_inpaint()


class HostSdxlModel(HostModel, comfy.model_base.SDXL):
    """SDXL's constructor takes no UNet class, but its size conditioning is needed, and other packs test for it."""

    def __init__(self, host_config: HostModelConfig, config: ModelConfig) -> None:
        HostModel.__init__(self, host_config, config)
        self.embedder = Timestep(SIZE_EMBEDDING_DIM)
        self.noise_augmentor = None
