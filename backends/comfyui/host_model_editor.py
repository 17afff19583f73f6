"""A crop editor on a third-party MODEL, built from the host's own conditioning and sampling code."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import comfy.sample
import node_helpers
import torch
from comfy_extras.nodes_cfg import CFGNorm
from comfy_extras.nodes_differential_diffusion import DifferentialDiffusion
from comfy_extras.nodes_flux import Flux2Scheduler
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow
from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus
from torch import Tensor

import nodes

from ...imaging.stitching import CropPrediction
from ...models.config import MAX_IMAGE_SIZE, check_range
from ...pipelines.types import CropRequest, EditOptions, InpainterKind
from ...samplers.backend import StepCallback
from ...samplers.reference_attention import letterbox_images
from ...samplers.schedules import MAX_STEPS
from .host_models import HostModelKind, resolve_kind, validate_vae
from .loader import has_model_attachment
from .progress import create_sampler_callback

SIZE_MULTIPLE = 16
MARK_COLOR = (1.0, 0.0, 0.0)
MARK_OPACITY = 0.5
FILL_PROMPT = "empty background, nothing there, photograph"
INSTRUCTION_PROMPTS = {
    "remove": (
        "Remove the object that is highlighted in red, together with its shadow and its reflection. "
        "Fill in the background. Keep everything else exactly the same."
    ),
    "replace": (
        "Repaint the area that is highlighted in red in the first image with the subject of the second image. "
        "Leave no red highlight. Keep everything else exactly the same."
    ),
}


def mark_object(image: Tensor, mask: Tensor) -> Tensor:
    """Tint `image` [H,W,3] inside `mask` [H,W] only, so that a model that keeps the mark leaves none outside it."""
    return torch.lerp(image, image.new_tensor(MARK_COLOR), MARK_OPACITY * mask[..., None])


def _apply_default_patches(model: Any, kind: HostModelKind) -> Any:
    """Apply the model patches of the kind's blueprint, except those that the workflow has already set."""
    if kind.shift and "model_sampling" not in model.object_patches:
        [model] = ModelSamplingAuraFlow().patch_aura(model, kind.shift)
    if kind.uses_cfg_norm and not model.model_options.get("sampler_post_cfg_function"):
        model = CFGNorm.execute(model, strength=1.0)[0]
    if kind.uses_differential_diffusion and "denoise_mask_function" not in model.model_options:
        model = DifferentialDiffusion.execute(model)[0]
    return model


@dataclass(frozen=True, kw_only=True)
class HostModelEditor:
    """An `Inpainter`. Its steps and CFG are its own; of a job's options it takes only the seed."""

    model: Any
    clip: Any
    vae: Any
    settings: HostModelKind
    prompt: str
    negative_prompt: str
    _text_cache: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def create(
        cls,
        model: Any,
        clip: Any,
        vae: Any,
        *,
        kind: str | None = None,
        prompt: str = "",
        negative_prompt: str = "",
        steps: int | None = None,
        cfg: float | None = None,
        size: int | None = None,
    ) -> Self:
        """None and an empty `prompt` select the defaults of the model's kind."""
        if has_model_attachment(model):
            raise ValueError("model comes from this pack's own loader. Connect it to the job node's model input.")
        if clip is None:
            raise ValueError("clip is empty: the checkpoint has no text encoder. Load one with a CLIP loader.")
        settings = resolve_kind(model, kind)
        validate_vae(vae, model, settings)
        overrides: dict[str, Any] = {"steps": steps, "cfg": cfg, "size": size}
        settings = replace(settings, **{name: value for name, value in overrides.items() if value is not None})
        check_range(1, MAX_STEPS, steps=settings.steps)
        check_range(0, 100, cfg=settings.cfg)
        check_range(2 * SIZE_MULTIPLE, MAX_IMAGE_SIZE, size=settings.size)
        if settings.size % SIZE_MULTIPLE:
            raise ValueError(f"size must be a multiple of {SIZE_MULTIPLE}, got {settings.size}")
        return cls(
            model=_apply_default_patches(model, settings),
            clip=clip,
            vae=vae,
            settings=settings,
            prompt=prompt.strip(),
            negative_prompt=negative_prompt.strip(),
        )

    @property
    def kind(self) -> InpainterKind:
        return self.settings.method

    @property
    def size(self) -> int:
        return self.settings.size

    def _encode_text(self, text: str, images: list[Tensor]) -> Any:
        """Cached where possible, because the text encoder and the model may not fit in memory together."""
        if self.settings.has_vision_encoder:
            # Without a VAE the node adds no reference latents, which it would rescale to another grid.
            return TextEncodeQwenImageEditPlus.execute(self.clip, text, None, *images)[0]
        if text not in self._text_cache:
            [self._text_cache[text]] = nodes.CLIPTextEncode().encode(self.clip, text)
        return self._text_cache[text]

    def _encode_prompts(self, prompt: str, images: list[Tensor]) -> list[Any]:
        positive = self._encode_text(prompt, images)
        unet_config = self.model.model.model_config.unet_config
        width = positive[0][0].shape[-1]
        expected_width = unet_config.get("context_dim") or unet_config.get("context_in_dim") or width
        if width != expected_width:
            raise ValueError(
                f"clip gives embeddings of width {width}, but {self.settings.label} needs {expected_width}. "
                "Connect that model's own text encoder."
            )
        if self.settings.cfg == 1 or (self.settings.guidance and not self.negative_prompt):
            [negative] = nodes.ConditioningZeroOut().zero_out(positive)
        else:
            negative = self._encode_text(self.negative_prompt, images)
        if self.settings.guidance:
            positive = node_helpers.conditioning_set_values(positive, {"guidance": self.settings.guidance})
        return [positive, negative]

    def _prepare_inpainting(self, request: CropRequest, mask: Tensor) -> tuple[Any, Any, dict[str, Tensor]]:
        if request.task == "replace" and not self.prompt:
            raise ValueError(
                f"{self.settings.label} cannot see the reference. Describe it in the inpainter's prompt, "
                "or use an editing model such as FLUX.2 klein."
            )
        positive, negative = self._encode_prompts(self.prompt or FILL_PROMPT, [])
        return nodes.InpaintModelConditioning().encode(positive, negative, request.image[None], self.vae, mask[None])

    def _prepare_instruction(self, request: CropRequest, mask: Tensor) -> tuple[Any, Any, dict[str, Tensor]]:
        if request.task == "replace" and request.reference is None and not self.prompt:
            raise ValueError("Replacing needs a reference or a prompt for the inpainter, got neither.")
        images = [mark_object(request.image, mask)[None]]
        if request.reference is not None:
            reference = letterbox_images(request.reference.movedim(-1, 0)[None], (self.size, self.size))
            images.append(reference.movedim(1, -1))
        latents = [self.vae.encode(image) for image in images]
        values: dict[str, Any] = {"reference_latents": latents}
        if self.settings.reference_method:
            values["reference_latents_method"] = self.settings.reference_method
        conditionings = self._encode_prompts(self.prompt or INSTRUCTION_PROMPTS[request.task], images)
        positive, negative = (node_helpers.conditioning_set_values(each, values) for each in conditionings)
        return positive, negative, {"samples": latents[0]}

    def sample_latent(self, request: CropRequest, seed: int, on_step: StepCallback) -> Tensor:
        """Return the window's latent, as the VAE takes it."""
        if request.remove_mask is None or request.task not in INSTRUCTION_PROMPTS:
            raise ValueError(f"An inpainter can remove or replace a masked area, got the task {request.task!r}.")
        settings = self.settings
        prepare = self._prepare_inpainting if settings.method == "mask" else self._prepare_instruction
        positive, negative, latent = prepare(request, (request.remove_mask > 0).float())
        sigmas = None
        if settings.scheduler == "flux2":
            sigmas = Flux2Scheduler.execute(settings.steps, self.size, self.size)[0]
        return comfy.sample.sample(
            self.model,
            comfy.sample.prepare_noise(latent["samples"], seed),
            settings.steps,
            settings.cfg,
            "euler",
            settings.scheduler if sigmas is None else "simple",  # unused when sigmas are given
            positive,
            negative,
            latent["samples"],
            noise_mask=latent.get("noise_mask"),
            sigmas=sigmas,
            callback=create_sampler_callback(self.model, settings.steps, on_step),
            disable_pbar=True,
            seed=seed,
        )

    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction:
        decoded = self.vae.decode(self.sample_latent(request, options.seed, on_step))
        image = decoded.flatten(0, -4)[0, ..., :3]  # a video VAE adds a frame axis
        return CropPrediction(image.float().cpu(), "latent")
