"""Encodes a reference image into the inputs of both UNets."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from ..vision_transformer import ImageEncoder
from .spatial_alignment import SpatialAlignment, warp_affine


@dataclass(frozen=True)
class EncodedReference:
    latent: Tensor  # [B, C, h, w], after spatial alignment
    context: Tensor  # [B, tokens, context_dim]
    null_context: Tensor  # [1, tokens, context_dim], for the unconditional branch
    affine: Tensor | None  # [B, 2, 3]: SAM's transform, if SAM ran
    images: tuple[Tensor, ...] = ()  # each [h, w, 3] at its original size, for stitching


class ReferenceEncoder(nn.Module):
    """The image encoder, its projection (the paper's IP-Adapter) and SAM."""

    def __init__(self, config: ModelConfig, operations: Any = nn) -> None:
        super().__init__()
        assert config.genie
        self.image_encoder = ImageEncoder(config.genie.image_encoder, operations)
        self.projection = operations.Linear(config.genie.image_encoder.width, config.unet.context_dim)
        self.sam = SpatialAlignment(config.latent_channels, operations) if config.genie.sam else None

    def forward(self, squares: Tensor, latent: Tensor, sam: bool = True) -> EncodedReference:
        """`squares` [B, 3, S, S] in 0..1 is the reference, on any device; `latent` is it on the target's grid."""
        pixel_values = self.image_encoder.preprocess_images(squares).to(latent)
        tokens = self.projection(self.image_encoder(torch.cat([pixel_values, torch.zeros_like(pixel_values[:1])])))
        affine = self.sam(latent) if sam and self.sam else None
        return EncodedReference(
            latent=latent if affine is None else warp_affine(latent, affine),
            context=tokens[:-1],
            null_context=tokens[-1:],
            affine=affine,
        )
