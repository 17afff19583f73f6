"""The third-party models that can edit a window, their default settings, and how each is recognized."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import comfy.model_base

from ...pipelines.types import InpainterKind

type Family = Literal[
    "sd15-inpainting", "sdxl-inpainting", "flux-fill", "flux", "flux2-klein", "flux2-dev", "qwen_image"
]

QWEN_2511_REFERENCE_METHOD = "index_timestep_zero"
_FLUX_LATENT_CHANNELS = 16
_FLUX_FILL_CHANNELS = 96


@dataclass(frozen=True, kw_only=True)
class HostModelKind:
    """The defaults are those of ComfyUI's blueprint or template for the model, or else of its KSampler."""

    name: str
    label: str
    family: Family  # what the host's model detection can tell
    method: InpainterKind
    size: int = 1024
    steps: int = 20
    cfg: float = 1.0
    scheduler: str = "normal"  # a name of the host's, or "flux2" for its size-dependent Flux2Scheduler
    guidance: float | None = None  # FLUX's distilled guidance
    shift: float | None = None  # of the flow schedule
    reference_method: str | None = None
    uses_differential_diffusion: bool = False
    uses_cfg_norm: bool = False
    has_vision_encoder: bool = False  # its text encoder also takes the images


_QWEN_IMAGE_EDIT = HostModelKind(
    name="qwen-image-edit",
    label="Qwen-Image-Edit 2509",
    family="qwen_image",
    method="instruction",
    cfg=4.0,
    scheduler="simple",
    shift=3.0,
    uses_cfg_norm=True,
    has_vision_encoder=True,
)
_KINDS = (
    HostModelKind(
        name="sd15-inpainting", label="SD1.5 inpainting", family="sd15-inpainting", method="mask", size=512, cfg=8.0
    ),
    HostModelKind(name="sdxl-inpainting", label="SDXL inpainting", family="sdxl-inpainting", method="mask", cfg=8.0),
    HostModelKind(
        name="flux-fill",
        label="FLUX.1 Fill",
        family="flux-fill",
        method="mask",
        guidance=30.0,
        uses_differential_diffusion=True,
    ),
    HostModelKind(
        name="flux-kontext",
        label="FLUX.1 Kontext",
        family="flux",
        method="instruction",
        scheduler="simple",
        guidance=2.5,
    ),
    HostModelKind(
        name="flux2-klein", label="FLUX.2 klein", family="flux2-klein", method="instruction", cfg=5.0, scheduler="flux2"
    ),
    HostModelKind(
        name="flux2-dev", label="FLUX.2 dev", family="flux2-dev", method="instruction", scheduler="flux2", guidance=4.0
    ),
    _QWEN_IMAGE_EDIT,
    replace(
        _QWEN_IMAGE_EDIT,
        name="qwen-image-edit-2511",
        label="Qwen-Image-Edit 2511",
        steps=40,
        shift=3.1,
        reference_method=QWEN_2511_REFERENCE_METHOD,
    ),
)
HOST_MODEL_KINDS = {kind.name: kind for kind in _KINDS}
SUPPORTED_KINDS_HINT = f"The supported kinds are {', '.join(kind.label for kind in _KINDS)}, and LaMa."
# The editing models of these families have the same tensors as a text-to-image model.
_LOOK_ALIKES = {"flux": "FLUX.1 dev", "qwen_image": "Qwen-Image"}


def _detect_family(model: Any) -> Family | None:
    """Other models subclass these, so the classes must match exactly."""
    model_type = type(model)
    in_channels = model.model_config.unet_config.get("in_channels")
    if getattr(model, "concat_keys", ()) == ("mask", "masked_image"):
        if model_type is comfy.model_base.BaseModel:
            return "sd15-inpainting"
        return "sdxl-inpainting" if model_type is comfy.model_base.SDXL else None
    if model_type is comfy.model_base.Flux and in_channels in (_FLUX_LATENT_CHANNELS, _FLUX_FILL_CHANNELS):
        return "flux-fill" if in_channels == _FLUX_FILL_CHANNELS else "flux"
    if model_type is comfy.model_base.Flux2:
        return "flux2-dev" if model.model_config.unet_config.get("guidance_embed") else "flux2-klein"
    return "qwen_image" if model_type is comfy.model_base.QwenImage else None


def resolve_kind(model: Any, name: str | None) -> HostModelKind:
    """Return the kind of a MODEL, checking `name` against it or, with None, detecting it."""
    family = _detect_family(model.model)
    candidates = [kind for kind in _KINDS if kind.family == family]
    if not candidates:
        found = type(model.model.model_config).__name__
        raise ValueError(
            f"model ({found}) is not an inpainting or editing model of a known kind. {SUPPORTED_KINDS_HINT}"
        )
    choices = " or ".join(kind.name for kind in candidates)
    if name is not None:
        if HOST_MODEL_KINDS.get(name) not in candidates:
            raise ValueError(f"kind is {name}, but the connected model can only be {choices}.")
        return HOST_MODEL_KINDS[name]
    reference_method = model.model.model_config.unet_config.get("default_ref_method")
    if family == "qwen_image" and reference_method == QWEN_2511_REFERENCE_METHOD:
        return HOST_MODEL_KINDS["qwen-image-edit-2511"]
    if family in _LOOK_ALIKES:
        raise ValueError(
            f"This model cannot be told from {_LOOK_ALIKES[family]}, which does not edit. "
            f"If it is an editing model, set kind to {choices}."
        )
    return candidates[0]


def validate_vae(vae: Any, model: Any, kind: HostModelKind) -> None:
    latent_format = model.get_model_object("latent_format")
    expected = (latent_format.latent_channels, latent_format.latent_dimensions, latent_format.spacial_downscale_ratio)
    found = (vae.latent_channels, vae.latent_dim, vae.spacial_compression_encode())
    if found != expected:
        template = "{} channels, {} dimensions and 1/{} resolution"
        raise ValueError(
            f"vae has {template.format(*found)}, but {kind.label} needs {template.format(*expected)}. "
            f"Connect that model's own VAE. {SUPPORTED_KINDS_HINT}"
        )
