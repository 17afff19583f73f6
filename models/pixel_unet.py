"""A pixel-space CrimEdit denoiser: a convolutional UNet with a transformer at 1/16 resolution."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .light_encoding import LIGHT_WIDTH
from .noise_schedule import SIGMAS, timestep_to_sigma
from .pixel_config import LATENT_SCALE, PixelUNetConfig
from .pixel_layers import (
    COORDINATE_CHANNELS,
    LOG_OFFSET,
    TOKEN_STRIDE,
    ConvBlock,
    Transformer,
    compute_mask_coordinates,
    pad_to_token_grid,
    zero_parameters,
)

SIGMA_DATA = 0.3
EMBEDDING_WIDTH = 128
INPUT_CHANNELS = (3, 1, 3, 1, 1)
"""The noisy latent, the mask, the conditioning latent, and the detector's effect map and packed features."""
_HEAD_CHANNELS = (1, 3, 1, 1, 3, 1)  # the last one pads the head to a multiple of 8 for tensor cores
_SIGMA_FREQUENCIES = 8


def build_level_inputs(residual: Tensor, sigma: Tensor, image: Tensor, mask: Tensor, effects: Tensor) -> list[Tensor]:
    """One input per level. Pooling the noisy `residual` shows a shadow that heavy noise hides in single pixels."""
    scaled_residual = residual / (sigma**2 + SIGMA_DATA**2).sqrt()
    log_image = (image + LOG_OFFSET).clamp(min=0.01).log() + 0.2
    full_size = [scaled_residual, image * 1.5, log_image, mask * 2, effects * 2, image.mean(1, True) * (1 - mask)]
    inputs = [F.pixel_unshuffle(torch.cat(full_size, 1), 2)]
    for stride in (4, 8, TOKEN_STRIDE):
        pooled_residual = F.avg_pool2d(residual, stride) / ((sigma / stride) ** 2 + (SIGMA_DATA / 2) ** 2).sqrt()
        inputs.append(torch.cat([pooled_residual, compute_mask_coordinates(mask, stride)], 1))
    return [level_input.contiguous(memory_format=torch.channels_last) for level_input in inputs]


def compose_prediction(head_output: Tensor, residual: Tensor, sigma: Tensor, image: Tensor, mask: Tensor) -> Tensor:
    """The clean image, from a per-pixel gain on `image`, a gate that discards it, a skip gate and an additive term."""
    gain, tint, discard, skip, detail, _ = F.pixel_shuffle(head_output, 2).float().split(_HEAD_CHANNELS, 1)
    relit = (image + LOG_OFFSET) * (0.3 * gain + 0.1 * tint).clamp(-4, 3).exp() - LOG_OFFSET
    mean_color = (image * (1 - mask)).sum((2, 3), keepdim=True) / ((1 - mask).sum((2, 3), keepdim=True) + 1)
    base = torch.lerp(relit, mean_color.expand_as(relit), mask * (4 * discard).sigmoid())
    skip_weight = (2 * skip + 2 * (0.1 / sigma).log() - 3 * (1 - mask)).sigmoid() / (1 + (sigma / 10) ** 2)
    detail_scale = (0.25 + 0.75 * mask) * sigma * SIGMA_DATA / (sigma**2 + SIGMA_DATA**2).sqrt()
    return torch.lerp(base, image + residual, skip_weight) + detail * detail_scale


class PixelUNet(nn.Module):
    """Predicts the clean latent. Inputs and output are float32; use autocast for half precision."""

    def __init__(self, config: PixelUNetConfig, operations: Any = nn) -> None:
        super().__init__()
        widths = config.widths
        self.context_in = operations.Linear(2 * _SIGMA_FREQUENCIES + config.context_dim + 6 * LIGHT_WIDTH, 256)
        self.context_out = operations.Linear(256, EMBEDDING_WIDTH)
        self.input_conv = operations.Conv2d(4 * 12, widths[0], 3, padding=1)
        self.level_inputs = nn.ModuleList(operations.Conv2d(3 + COORDINATE_CHANNELS, width, 1) for width in widths[1:])
        self.feature_input = operations.Conv2d(TOKEN_STRIDE**2, widths[-1], 1)
        self.downsamplers = nn.ModuleList(operations.Conv2d(a, b, 2, stride=2, bias=False) for a, b in pairwise(widths))
        self.upsamplers = nn.ModuleList(
            operations.ConvTranspose2d(b, a, 2, stride=2, bias=False) for a, b in pairwise(widths)
        )
        self.encoder = self._build_levels(config, operations)
        self.transformer = Transformer(widths[-1], config.depths[-1], EMBEDDING_WIDTH, operations)
        self.decoder = self._build_levels(config, operations)
        self.head = zero_parameters(operations.Conv2d(widths[0], 4 * sum(_HEAD_CHANNELS), 3, padding=1))
        # Attributes, so that training can replace them with compiled functions.
        self.build_level_inputs = build_level_inputs
        self.compose_prediction = compose_prediction

    @staticmethod
    def _build_levels(config: PixelUNetConfig, operations: Any) -> Any:
        return nn.ModuleList(
            nn.ModuleList(ConvBlock(width, EMBEDDING_WIDTH, operations) for _ in range(depth))
            for width, depth in zip(config.widths[:-1], config.depths[:-1], strict=True)
        )

    def _embed_context(self, sigma: Tensor, context: Tensor) -> Tensor:
        phases = sigma.log().view(-1, 1) * torch.linspace(-2.3, 0.9, _SIGMA_FREQUENCIES, device=sigma.device).exp()
        light, is_known = context[:, 1:, : 2 * LIGHT_WIDTH].sum(1).chunk(2, 1)
        light_phases = torch.cat([2 * light, 4 * light], 1)
        light_features = [2 * light, is_known, light_phases.sin(), light_phases.cos() - 1]
        features = torch.cat([phases.sin(), phases.cos(), context[:, 0], *light_features], 1)
        return F.silu(self.context_out(F.silu(self.context_in(features))))

    def forward(self, x: Tensor, timestep: Tensor, context: Tensor) -> Tensor:
        """`x` [B, 9, H, W] holds `INPUT_CHANNELS`; its noisy latent is divided by sqrt(1 + sigma²), as for any UNet.

        `timestep` is [B]. `context` [B, 1 or 2, context_dim] is the task embedding and an optional light token.
        """
        height, width = x.shape[2:]
        noisy, mask, image, effects, features = pad_to_token_grid(x.float()).split(INPUT_CHANNELS, 1)
        latent_sigma = timestep_to_sigma(timestep)
        sigma = latent_sigma / LATENT_SCALE
        image = image / LATENT_SCALE
        # The last timestep ignores the noisy input (zero terminal SNR), so sampling starts exactly as training does.
        noisy_weight = (timestep < len(SIGMAS) - 1).view(-1, 1, 1, 1)
        residual = (noisy * (1 + latent_sigma**2).sqrt() / LATENT_SCALE - image) * noisy_weight
        embedding = self._embed_context(sigma, context.float())
        inputs = self.build_level_inputs(residual, sigma, image, mask, effects)

        hidden = self.input_conv(inputs[0])
        skips = []
        for level, blocks in enumerate(self.encoder):
            for block in blocks:
                hidden = block(hidden, embedding)
            skips.append(hidden)
            hidden = self.downsamplers[level](hidden) + self.level_inputs[level](inputs[level + 1])
        hidden = hidden + self.feature_input(F.pixel_unshuffle(features, TOKEN_STRIDE))
        hidden = self.transformer(hidden, embedding)
        for level in reversed(range(len(self.decoder))):
            hidden = self.upsamplers[level](hidden) + skips.pop()
            for block in self.decoder[level]:
                hidden = block(hidden, embedding)
        prediction = self.compose_prediction(self.head(hidden), residual, sigma, image, mask)
        return prediction[..., :height, :width] * LATENT_SCALE
