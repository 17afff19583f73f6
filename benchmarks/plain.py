"""The published recipes as plain diffusers code, to be timed beside the pack. Images are [1, 3, H, W] in 0..1."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.genie.attention_fusion import Attention
from crimedit.models.genie.sites import get_token_grid
from crimedit.models.vision_transformer import compute_attention
from diffusers import DDIMScheduler, EulerDiscreteScheduler
from torch import Tensor

BETAS: dict[str, Any] = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
STEPS = 50
OSOR_TIMESTEP = 400


def _create_scheduler(steps: int) -> Any:
    scheduler: Any = DDIMScheduler(**BETAS, clip_sample=False, set_alpha_to_one=False)
    scheduler.set_timesteps(steps)
    return scheduler


def _encode_inputs(networks: Networks, image: Tensor, mask: Tensor) -> Tensor:
    return torch.cat([F.max_pool2d(mask, 8), networks.encode_images(image)], 1)


def run_crimedit(networks: Networks, image: Tensor, mask: Tensor, steps: int = STEPS) -> Tensor:
    """Both branches at every step."""
    concat_latent = _encode_inputs(networks, image, mask)
    scheduler = _create_scheduler(steps)
    embeddings = networks.get_task_embeddings(["remove", "insert"])
    x = torch.randn_like(concat_latent[:, 1:])
    for timestep in scheduler.timesteps:
        unet_input = torch.cat([x, concat_latent], 1).repeat(2, 1, 1, 1)
        output = networks.run_denoiser(unet_input, timestep.to(x.device).expand(2), *embeddings)
        removal, insertion = output.prediction.chunk(2)
        x = scheduler.step(2.5 * removal - 1.5 * insertion, timestep, x).prev_sample
    return networks.decode_latents(x)


def add_osor_adapters(networks: Networks) -> None:
    """OSOR's script leaves its LoRA unmerged."""
    from peft import LoraConfig

    layers = "to_k to_q to_v to_out.0 conv conv1 conv2 conv_shortcut proj_in proj_out ff.net.2 ff.net.0.proj"
    with networks.unet.device:
        networks.unet.add_adapter(LoraConfig(r=256, lora_alpha=256, target_modules=layers.split()))


def run_osor(networks: Networks, image: Tensor, mask: Tensor, steps: int = 1) -> Tensor:
    """One step, whatever `steps` is."""
    concat_latent = _encode_inputs(networks, image, mask)
    scheduler = _create_scheduler(1)
    timestep = torch.tensor([OSOR_TIMESTEP], device=mask.device)
    x = scheduler.add_noise(concat_latent[:, 1:], torch.randn_like(concat_latent[:, 1:]), timestep)
    output = networks.run_denoiser(
        torch.cat([x, concat_latent], 1), timestep, *networks.get_task_embeddings(["remove"])
    )
    return networks.decode_latents(scheduler.step(output.prediction, OSOR_TIMESTEP, x).pred_original_sample)


def run_genie(networks: Networks, image: Tensor, mask: Tensor, steps: int = STEPS) -> Tensor:
    """The loop of GENIE and MimicBrush: both UNets on both branches, with attention from every row."""
    depth = networks.depth(image, networks.config.inference.shape_control)
    concat_latent = torch.cat([_encode_inputs(networks, image, mask), depth], 1)
    reference = networks.reference_encoder(image, networks.encode_images(image).to(networks.unet.dtype))
    context = torch.cat([reference.null_context, reference.context])
    reference = replace(reference, latent=reference.latent.repeat(2, 1, 1, 1), context=context)
    scheduler = _create_scheduler(steps)
    x = torch.randn_like(concat_latent[:, 1:5])
    reference_features: list[Tensor] = []

    def fuse_site(site_index: int, target: Tensor, attention: Attention) -> Tensor:
        block: Any = networks.fusion[site_index]
        features = reference_features[site_index]
        token_count = target.shape[1]
        if block.arsm:
            alpha = block.arsm(target, features, get_token_grid(token_count, (x.shape[2], x.shape[3]), 1))
            features = features * (1 + alpha.flatten(2).mT)
        joint = torch.cat([target, features], 1)
        structural = attention(target, target)
        synergistic = attention(joint, joint)[:, :token_count]
        fused = (structural + synergistic) / 2
        if block.appearance:
            block.appearance(target, features, compute_attention)  # the release computes this and discards it
            fused = 0.2 * structural + 0.5 * synergistic + 0.3 * block.appearance(target, joint, compute_attention)
        return torch.cat([attention(target[:1], target[:1]), fused[1:]])

    for timestep in scheduler.timesteps:
        timesteps = timestep.to(x.device).expand(2)
        reference_features[:] = networks.extract_reference_features(reference, timesteps)
        unet_input = torch.cat([x, concat_latent], 1).repeat(2, 1, 1, 1)
        output = networks.run_denoiser(unet_input, timesteps, context, attention_hook=fuse_site)
        unconditional, conditional = output.prediction.chunk(2)
        x = scheduler.step(unconditional + 5 * (conditional - unconditional), timestep, x).prev_sample
    return networks.decode_latents(x)


class InpaintingPipeline:
    """diffusers' SDXL inpainting pipeline, with random full-size text encoders. It is built on the first call."""

    pipeline: Any = None

    def _build_pipeline(self, networks: Networks) -> Any:
        from diffusers import StableDiffusionXLInpaintPipeline
        from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

        unet = networks.unet
        shapes: Any = (
            {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12},
            {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20},
        )
        with unet.device:
            encoders = [
                encoder_type(CLIPTextConfig(**shape, projection_dim=1280)).to(unet.dtype)
                for encoder_type, shape in zip((CLIPTextModel, CLIPTextModelWithProjection), shapes, strict=True)
            ]
        scheduler = EulerDiscreteScheduler(**BETAS)
        vae = networks.vae.to(unet.dtype)
        pipeline: Any = StableDiffusionXLInpaintPipeline(vae, *encoders, None, None, unet, scheduler)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def __call__(self, networks: Networks, image: Tensor, mask: Tensor, steps: int = STEPS) -> Tensor:
        self.pipeline = self.pipeline or self._build_pipeline(networks)
        tokens = torch.zeros(2, 77, dtype=torch.long, device=mask.device)
        encoders = (self.pipeline.text_encoder, self.pipeline.text_encoder_2)
        outputs = [encoder(tokens, output_hidden_states=True) for encoder in encoders]
        context = torch.cat([output.hidden_states[-2] for output in outputs], 2)
        pooled = outputs[1].text_embeds
        return self.pipeline(
            prompt_embeds=context[:1],
            negative_prompt_embeds=context[1:],
            pooled_prompt_embeds=pooled[:1],
            negative_pooled_prompt_embeds=pooled[1:],
            image=image,
            mask_image=mask,
            height=image.shape[2],
            width=image.shape[3],
            num_inference_steps=steps,
            output_type="pt",
        ).images
