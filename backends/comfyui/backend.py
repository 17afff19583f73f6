"""Encodes, samples and decodes with a MODEL and a VAE from this pack's loaders."""

from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.samplers
import torch
from torch import Tensor

from ...models.architectures import get_architecture
from ...models.config import ModelConfig
from ...models.effect_detector import Detection
from ...models.genie.reference_encoder import EncodedReference
from ...models.light_encoding import LIGHT_WIDTH, append_light_token
from ...samplers.backend import SamplingInputs, SamplingOutput
from ...samplers.guidance import Guidance
from ...samplers.reference_attention import FusionOptions
from .attention_patch import apply_paf, clone_with_output_hook
from .guider import CrossTaskGuider, RecipeSampler
from .loader import get_model_attachment
from .progress import create_sampler_callback
from .unet import ALPHA_HOOK


def _create_conditioning(context: Tensor, concat_latent: Tensor, pooled: Tensor | None = None) -> list[Any]:
    """`noise_concat` reaches the UNet unchanged, whereas the host's `concat_mask` rounds thin strokes away."""
    return [[context, {"noise_concat": concat_latent, "pooled_output": pooled}]]


def get_task_conditionings(model: Any, concat_latent: Tensor, light: Tensor | None = None) -> list[Any]:
    """Return the CONDITIONING for removal and for insertion. A one-task model gives its embedding for both."""
    attachment = get_model_attachment(model, "CrimEdit")
    conditionings = []
    for name in ("remove", "insert"):
        task = attachment.tasks[name] if name in attachment.tasks else next(iter(attachment.tasks.values()))
        context = task.context
        if light is not None:
            context = append_light_token(context.expand(len(light), -1, -1), light)
        elif get_architecture(attachment.config).has_detector:
            # The host batches contexts of different lengths by repetition, which would copy the task into this slot.
            unknown = torch.zeros(1, LIGHT_WIDTH)
            context = append_light_token(context, unknown, is_known=unknown)
        conditionings.append(_create_conditioning(context, concat_latent, task.pooled))
    return conditionings


def get_reference_conditionings(reference: EncodedReference, concat_latent: Tensor) -> list[Any]:
    """Return the positive and the negative CONDITIONING."""
    return [_create_conditioning(context, concat_latent) for context in (reference.context, reference.null_context)]


def _load_network(patcher: Any) -> torch.device:
    comfy.model_management.load_models_gpu([patcher])
    return patcher.load_device


@dataclass(frozen=True)
class ComfyUIBackend:
    model: Any
    vae: Any
    item_index: int = 0  # in a batch of `item_count`, for the progress bar
    item_count: int = 1

    @property
    def config(self) -> ModelConfig:
        return get_model_attachment(self.model).config

    def encode_images(self, images: Tensor) -> Tensor:
        config = self.config
        latents = self.vae.encode(images.movedim(1, -1)).float()
        expected = (config.latent_channels, images.shape[2] // config.downscale, images.shape[3] // config.downscale)
        if latents.shape[1:] != expected:
            raise ValueError(
                f"vae does not belong to the model: it produced latents of shape {tuple(latents.shape[1:])}, "
                f"expected {expected}. Connect the VAE from the same loader."
            )
        return self.model.model.process_latent_in(latents)

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.vae.decode(self.model.model.process_latent_out(latents)).movedim(-1, 1).float().cpu()

    def encode_depth(self, images: Tensor, shape_control: bool) -> Tensor:
        patcher = get_model_attachment(self.model).depth
        if shape_control:
            images = images.to(_load_network(patcher))
        return patcher.model(images, shape_control)

    def detect_effects(self, images: Tensor, masks: Tensor) -> Detection:
        patcher = get_model_attachment(self.model, "CrimEdit").detector
        device = _load_network(patcher)
        return patcher.model(images.to(device), masks.to(device))

    def encode_reference(self, squares: Tensor, latents: Tensor, sam: bool) -> EncodedReference:
        patcher = get_model_attachment(self.model, "GENIE").encoder
        device = _load_network(patcher)
        return patcher.model(squares.cpu(), latents.to(device, patcher.model.image_encoder.class_embedding.dtype), sam)

    def _run_guider(self, guider: Any, inputs: SamplingInputs) -> Tensor:
        model = self.model.model
        step_count = len(inputs.sigmas) - 1
        samples = guider.sample(
            inputs.noise,
            model.process_latent_out(inputs.conditioning.initial_latent),
            RecipeSampler(self.config.inference, inputs.sampler),
            torch.tensor(inputs.sigmas),
            callback=create_sampler_callback(self.model, step_count, inputs.on_step, self.item_index, self.item_count),
            disable_pbar=True,
        )
        return model.process_latent_in(samples)

    def sample_tasks(self, inputs: SamplingInputs, guidance: Guidance) -> SamplingOutput:
        conditioning = inputs.conditioning
        removal, insertion = get_task_conditionings(self.model, conditioning.concat_latent, conditioning.light)
        alphas: list[Tensor] = []
        model = clone_with_output_hook(self.model, ALPHA_HOOK, alphas.append)
        latents = self._run_guider(CrossTaskGuider(model, removal, insertion, guidance), inputs)
        return SamplingOutput(latents, alpha=alphas[-1] if alphas else None)

    def sample_reference(
        self, inputs: SamplingInputs, reference: EncodedReference, cfg: float, options: FusionOptions
    ) -> SamplingOutput:
        guider = comfy.samplers.CFGGuider(apply_paf(self.model, reference, options))
        guider.set_conds(*get_reference_conditionings(reference, inputs.conditioning.concat_latent))
        guider.set_cfg(cfg)
        return SamplingOutput(self._run_guider(guider, inputs))
