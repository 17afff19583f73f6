"""All networks of a weight file in one module, whose state dict has the file's keys."""

from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...models.architectures import build_denoiser, get_architecture
from ...models.config import ModelConfig, UNetConfig
from ...models.constants import get_constant
from ...models.denoiser import DenoiserOutput, UNetCall
from ...models.effect_detector import EffectDetector
from ...models.genie.attention_fusion import Attention, AttentionHook, build_fusion_blocks
from ...models.genie.depth_anything import DepthChannels
from ...models.genie.reference_encoder import EncodedReference, ReferenceEncoder
from ...models.genie.sites import (
    ReferenceFeaturesComplete,
    find_unreachable_keys,
    get_reference_unet_config,
    remove_layers,
)
from ...models.pixel_unet import PixelUNet
from ...models.serialization import Weights
from ...models.task_embeddings import build_task_embeddings


class _SkipRandomInitialization(TorchFunctionMode):
    """On the meta device, random initialization has no effect but imports sympy, which takes longer than an edit."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return (torch.empty if func is torch.randn else func)(*args, **kwargs)


class Networks(nn.Module):
    """Randomly initialized; `from_weights` loads a file's tensors."""

    unet: Any
    vae: Any
    detector: Any

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # Not registered as children: the file stores a denoiser's modules under top-level keys.
        self._denoisers = {"unet": build_denoiser(config.unet, nn)}
        if isinstance(config.unet, UNetConfig):
            self._add_stable_diffusion_networks(config.unet)
        else:
            self.unet = PixelUNet(config.unet)
            self.vae = None
        self.detector = EffectDetector(config.unet) if get_architecture(config).has_detector else None  # type: ignore[arg-type]
        for name, module in self._denoisers["unet"].named_children():
            self.add_module(name, module.requires_grad_(False))
        if config.depth:
            self.depth = DepthChannels(config.depth).requires_grad_(False)
        if not config.genie:
            self.tasks = build_task_embeddings(config)

    def _add_stable_diffusion_networks(self, unet_config: UNetConfig) -> None:
        from .stable_diffusion import build_fusion_unet, build_unet, build_vae  # importing diffusers takes seconds

        config = self.config
        self.unet = build_fusion_unet(unet_config) if config.genie else build_unet(unet_config)
        self.vae = build_vae(config.vae).requires_grad_(False) if config.vae else None
        if config.genie:
            reference_config = get_reference_unet_config(config)
            self._denoisers["reference_unet"] = build_denoiser(reference_config, nn)
            self.reference_unet = build_fusion_unet(reference_config)
            self.reference_encoder = ReferenceEncoder(config)
            self.fusion = build_fusion_blocks(config)
            remove_layers(self.reference_unet, find_unreachable_keys(self.reference_unet.state_dict(), unet_config))

    @classmethod
    def from_weights(cls, weights: Weights) -> Self:
        """Build the networks in eval mode on the tensors of `weights`, without copying or casting them."""
        with torch.device("meta"), _SkipRandomInitialization():
            networks = cls(weights.config)
        weights.load_into_module(networks, weights.tensors)
        return networks.eval()

    def train(self, mode: bool = True) -> Self:
        for denoiser in self._denoisers.values():
            denoiser.train(mode)
        return super().train(mode)

    def encode_images(self, images: Tensor) -> Tensor:
        """Return scaled latents for images [B, 3, H, W] in 0..1. Uses the posterior's mode, as ComfyUI does."""
        latents = images * 2 - 1
        if self.vae:
            with torch.autocast(images.device.type, enabled=False):
                latents = self.vae.encode(latents.to(self.vae.dtype)).latent_dist.mode().float()
        return latents * self.config.latent_scale

    def decode_latents(self, latents: Tensor) -> Tensor:
        images = latents / self.config.latent_scale
        if self.vae:
            images = self.vae.decode(images.to(self.vae.dtype)).sample.float()
        return (images / 2 + 0.5).clamp(0, 1)

    def get_task_embeddings(self, tasks: list[str]) -> tuple[Tensor, Tensor | None]:
        """Return the context and, for SDXL, the pooled vector, with one row per entry of `tasks`."""
        embeddings: list[Any] = [self.tasks[task] for task in tasks]
        pooled = torch.cat([embedding.pooled for embedding in embeddings]) if self.config.pooled_dim else None
        return torch.cat([embedding.context for embedding in embeddings]), pooled

    def _bind_unet(
        self, unet: Any, timestep: Tensor, context: Tensor, pooled: Tensor | None, attention_hook: AttentionHook | None
    ) -> UNetCall:
        if not isinstance(self.config.unet, UNetConfig):
            return lambda x: unet(x, timestep, context)

        def run_unet(x: Tensor) -> Tensor:
            options: dict[str, Any] = {}
            if attention_hook:
                options["cross_attention_kwargs"] = {"attention_hook": attention_hook}
            if pooled is not None:
                height = x.shape[2] * self.config.downscale
                width = x.shape[3] * self.config.downscale
                sizes = get_constant((height, width, 0, 0, height, width), x.device).to(x).expand(len(x), -1)
                options["added_cond_kwargs"] = {"text_embeds": pooled.to(unet.dtype), "time_ids": sizes}
            return unet(x.to(unet.dtype), timestep, context.to(unet.dtype), **options).sample

        return run_unet

    def run_denoiser(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        pooled: Tensor | None = None,
        *,
        attention_hook: AttentionHook | None = None,
    ) -> DenoiserOutput:
        """Return the float32 prediction for the UNet's whole input `x` [B, C, h, w] at `timestep` [B]."""
        run_unet = self._bind_unet(self.unet, timestep, context, pooled, attention_hook)
        output = self._denoisers["unet"](run_unet, x, timestep)
        return output._replace(prediction=output.prediction.float())

    def extract_reference_features(self, reference: EncodedReference, timestep: Tensor) -> list[Tensor]:
        """Return the reference UNet's normalized features [B, N, C] at each fusion site."""
        features: list[Tensor] = []

        def store_features(site_index: int, x: Tensor, attention: Attention) -> Tensor:
            features.append(x)
            if len(features) == len(self.fusion):
                raise ReferenceFeaturesComplete
            return attention(x, x)

        run_unet = self._bind_unet(self.reference_unet, timestep, reference.context, None, store_features)
        with suppress(ReferenceFeaturesComplete):
            self._denoisers["reference_unet"](run_unet, reference.latent, timestep)
        return features
