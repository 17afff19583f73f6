"""The interface that the pipeline needs from ComfyUI or diffusers. Images are [B, 3, H, W] in 0..1, on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ..models.genie.reference_encoder import EncodedReference
from .conditioning import Conditioning, ConditioningEncoder
from .guidance import Guidance
from .reference_attention import FusionOptions, letterbox_images

type StepCallback = Callable[[int, int], None]
"""Receives the number of completed steps and the total."""


def ignore_step(completed_steps: int, total_steps: int) -> None:
    """The default `StepCallback`."""


@dataclass(frozen=True)
class SamplingInputs:
    """One sampling pass."""

    conditioning: Conditioning
    noise: Tensor  # of unit variance; the backend multiplies it by the config's `noise_scale`
    sigmas: tuple[float, ...]
    sampler: str
    on_step: StepCallback = ignore_step  # the backend calls it after every step


@dataclass(frozen=True)
class SamplingOutput:
    latents: Tensor  # [B, C, h, w]
    alpha: Tensor | None = None  # [B, 1, h, w]: the last step's mask of what changed, if the model predicts one


class Backend(ConditioningEncoder, Protocol):
    """Latents are at the UNet's scale."""

    def decode_latents(self, latents: Tensor) -> Tensor: ...

    def sample_tasks(self, inputs: SamplingInputs, guidance: Guidance) -> SamplingOutput:
        """Sample CrimEdit with cross-task guidance."""
        ...

    def encode_reference(self, squares: Tensor, latents: Tensor, sam: bool) -> EncodedReference: ...

    def sample_reference(
        self, inputs: SamplingInputs, reference: EncodedReference, cfg: float, options: FusionOptions
    ) -> SamplingOutput:
        """Sample GENIE with classifier-free guidance."""
        ...


def prepare_reference(backend: Backend, cutouts: list[Tensor], size: tuple[int, ...], sam: bool) -> EncodedReference:
    """Encode `crop_reference` images for targets of `size` (H, W). ARSM pairs the two grids, so they must be equal."""
    side = backend.config.inference.size
    squares = torch.cat([letterbox_images(cutout, (side, side)) for cutout in cutouts])
    latents = backend.encode_images(torch.cat([letterbox_images(cutout, size) for cutout in cutouts]))
    images = tuple(cutout[0].movedim(0, -1) for cutout in cutouts)
    return replace(backend.encode_reference(squares, latents, sam), images=images)
