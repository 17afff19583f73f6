"""The architecture tags that a weight file can name."""

from dataclasses import dataclass
from typing import Any

from .config import ModelConfig, UNetConfig
from .denoiser import Denoiser
from .latent_unet import LatentDenoiser
from .legacy.config import PatchUNetConfig
from .legacy.patch_denoiser import PatchDenoiser
from .pixel_config import PixelUNetConfig


@dataclass(frozen=True)
class Architecture:
    config_type: type[Any]
    denoiser_type: type[Denoiser]
    context_length: int  # tokens per task embedding
    supports_half_precision: bool  # whether the UNet's weights and input may be cast to 16 bits
    has_detector: bool = False  # an `EffectDetector` supplies conditioning channels


ARCHITECTURES = {
    "latent_unet": Architecture(UNetConfig, LatentDenoiser, context_length=77, supports_half_precision=True),
    "patch_unet": Architecture(PatchUNetConfig, PatchDenoiser, context_length=2, supports_half_precision=False),
    "pixel_unet": Architecture(
        PixelUNetConfig, Denoiser, context_length=1, supports_half_precision=False, has_detector=True
    ),
}


def get_architecture(config: ModelConfig) -> Architecture:
    return ARCHITECTURES[config.architecture]


def build_denoiser(unet_config: Any, operations: Any) -> Denoiser:
    return ARCHITECTURES[unet_config.architecture].denoiser_type(unet_config, operations)


def get_unet_channels(unet_config: UNetConfig) -> tuple[int, int]:
    """Return the input and output channel counts of the UNet that a backend must build."""
    return ARCHITECTURES[unet_config.architecture].denoiser_type.get_unet_channels(unet_config)


def list_part_names(config: ModelConfig) -> list[str]:
    """Return the first components of the tensor keys in a weight file with this config."""
    architecture = get_architecture(config)
    is_present = {
        "unet": True,
        "tasks": not config.genie,
        "detector": architecture.has_detector,
        "reference_unet": config.genie,
        "reference_encoder": config.genie,
        "fusion": config.genie and (config.genie.arsm or config.genie.paf),
        "vae": config.vae,
        "depth": config.depth,
    }
    return [name for name in is_present if is_present[name]] + architecture.denoiser_type.get_part_names(config.unet)


def get_float32_prefixes(config: ModelConfig) -> tuple[str, ...]:
    """Return the key prefixes of the networks that must not run in float16.

    SDXL's VAE overflows in float16. The others get float32 input.
    """
    denoiser_parts = get_architecture(config).denoiser_type.get_part_names(config.unet)
    return tuple(f"{name}." for name in ("vae", "depth", "detector", *denoiser_parts))
