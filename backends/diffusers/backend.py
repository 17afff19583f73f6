"""Encodes, samples and decodes without ComfyUI."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from ...models.architectures import get_architecture
from ...models.config import ModelConfig
from ...models.effect_detector import Detection
from ...models.genie.attention_fusion import Attention
from ...models.genie.reference_encoder import EncodedReference
from ...models.light_encoding import append_light_token
from ...models.noise_schedule import sigma_to_timestep
from ...models.serialization import load_weights
from ...samplers.backend import SamplingInputs, SamplingOutput
from ...samplers.guidance import Guidance, combine_predictions
from ...samplers.reference_attention import FusionOptions, FusionPass
from ...samplers.solvers import sample_ode
from .loader import load_networks
from .networks import Networks

# (the UNet's input, timesteps, sigma, a function from a prediction to x0) -> the guided x0 and any alpha
type GuidedStep = Callable[[Tensor, Tensor, float, Callable[[Tensor], Tensor]], SamplingOutput]


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class DiffusersBackend:
    """`autocast_dtype` runs a pixel-space model, whose weights stay in float32, in half precision."""

    def __init__(self, networks: Networks, autocast_dtype: torch.dtype | None = None) -> None:
        parameter = next(networks.unet.parameters())
        self.networks = networks
        self.device = parameter.device
        self.dtype = parameter.dtype
        self.autocast_dtype = autocast_dtype

    @classmethod
    def from_file(
        cls, path: Path, kind: str | None = None, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        networks = load_networks(load_weights(path, kind), device or get_default_device(), dtype)
        uses_autocast = dtype != torch.float32 and not get_architecture(networks.config).supports_half_precision
        return cls(networks, autocast_dtype=dtype if uses_autocast else None)

    @property
    def config(self) -> ModelConfig:
        return self.networks.config

    def _enable_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.autocast_dtype) if self.autocast_dtype else nullcontext()

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> Tensor:
        return self.networks.encode_images(images.to(self.device))

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.networks.decode_latents(latents).cpu()

    @torch.no_grad()
    def encode_depth(self, images: Tensor, shape_control: bool) -> Tensor:
        return self.networks.depth(images.to(self.device), shape_control)

    @torch.no_grad()
    def detect_effects(self, images: Tensor, masks: Tensor) -> Detection:
        with self._enable_autocast():
            return self.networks.detector(images.to(self.device), masks.to(self.device))

    @torch.no_grad()
    def encode_reference(self, squares: Tensor, latents: Tensor, sam: bool) -> EncodedReference:
        # `squares` stays on the CPU for resizing: MPS lacks antialiased bicubic interpolation in some releases.
        return self.networks.reference_encoder(squares, latents.to(self.dtype), sam)

    @torch.no_grad()
    def _run_solver(self, inputs: SamplingInputs, run_step: GuidedStep) -> SamplingOutput:
        inference = self.config.inference
        alpha = None

        def denoise_latents(x: Tensor, sigma: float) -> Tensor:
            nonlocal alpha

            def to_denoised(prediction: Tensor) -> Tensor:
                return x - sigma * prediction if inference.prediction == "epsilon" else prediction

            timestep = torch.full((len(x),), sigma_to_timestep(sigma), device=self.device)
            unet_input = torch.cat([x / math.sqrt(1 + sigma**2), inputs.conditioning.concat_latent], 1)
            with self._enable_autocast():
                output = run_step(unet_input, timestep, sigma, to_denoised)
            alpha = output.alpha
            inputs.on_step(inputs.sigmas.index(sigma) + 1, len(inputs.sigmas) - 1)
            return output.latents

        x = inputs.conditioning.initial_latent + inputs.noise.to(self.device) * inference.noise_scale
        latents = sample_ode(denoise_latents, x, inputs.sigmas, inputs.sampler)
        return SamplingOutput(latents, alpha)

    def sample_tasks(self, inputs: SamplingInputs, guidance: Guidance) -> SamplingOutput:
        conditioning = inputs.conditioning

        def run_step(x: Tensor, timestep: Tensor, sigma: float, to_denoised: Callable[..., Tensor]) -> SamplingOutput:
            weights = guidance.get_weights(sigma, x.shape[-2:], self.device)
            tasks = list(compress(("remove", "insert"), weights.required_branches))
            context, pooled = self.networks.get_task_embeddings([task for task in tasks for _ in range(len(x))])
            if conditioning.light is not None:
                context = append_light_token(context, conditioning.light.expand(len(x), -1).repeat(len(tasks), 1))
            output = self.networks.run_denoiser(
                torch.cat([x] * len(tasks)), timestep.repeat(len(tasks)), context, pooled
            )
            predictions = output.prediction.chunk(len(tasks))
            removal = to_denoised(predictions[0])
            insertion = to_denoised(predictions[-1])
            matrix = weights.assign_by_change(removal, insertion, conditioning.concat_latent).matrix
            return SamplingOutput(combine_predictions(removal, insertion, matrix), output.alpha)

        return self._run_solver(inputs, run_step)

    def sample_reference(
        self, inputs: SamplingInputs, reference: EncodedReference, cfg: float, options: FusionOptions
    ) -> SamplingOutput:
        networks = self.networks
        batch_size = len(inputs.noise)
        contexts = [reference.context] if cfg == 1 else [reference.context, reference.null_context]
        context = torch.cat([tokens.expand(batch_size, -1, -1) for tokens in contexts])

        def run_step(x: Tensor, timestep: Tensor, sigma: float, to_denoised: Callable[..., Tensor]) -> SamplingOutput:
            fusion = FusionPass(
                blocks=networks.fusion,
                reference_features=networks.extract_reference_features(reference, timestep[:1]),
                rows=list(range(batch_size)),
                latent_size=(x.shape[2], x.shape[3]),
                patch=self.config.patch_size,
                options=options,
            )

            def fuse_site(site_index: int, target: Tensor, attention: Attention) -> Tensor:
                return fusion.fuse_reference(site_index, target, attention(target, target), attention)

            output = networks.run_denoiser(
                torch.cat([x] * len(contexts)), timestep.repeat(len(contexts)), context, attention_hook=fuse_site
            )
            predictions = output.prediction.chunk(len(contexts))
            return SamplingOutput(to_denoised(torch.lerp(predictions[-1], predictions[0], cfg)))

        return self._run_solver(inputs, run_step)
