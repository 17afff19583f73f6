"""Layers that the pixel-space denoiser and the effect detector share."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKEN_STRIDE = 16
"""Pixels per transformer token, along each axis."""
HEAD_WIDTH = 64
LOG_OFFSET = 1.1
"""A shadow multiplies `image + LOG_OFFSET` for an image in [-1, 1]; the excess over 1 is the toe of the sRGB curve."""
COORDINATE_CHANNELS = 5


def zero_parameters[Layer: nn.Module](layer: Layer) -> Layer:
    """Initialize `layer` to zero, so that its residual branch starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def pad_to_token_grid(x: Tensor) -> Tensor:
    """Repeat the right and bottom edges of `x` [B, C, H, W] up to multiples of `TOKEN_STRIDE`."""
    padding = (0, -x.shape[3] % TOKEN_STRIDE, 0, -x.shape[2] % TOKEN_STRIDE)
    return F.pad(x, padding, mode="replicate") if any(padding) else x


def normalize_and_modulate(x: Tensor, modulation: Tensor) -> Tensor:
    """RMS normalization over the last axis of `x`, then the scale and shift in `modulation` [B, 2 * C]."""
    scale, shift = modulation.view(len(modulation), *[1] * (x.ndim - 2), -1).chunk(2, -1)
    return torch.addcmul(shift, F.rms_norm(x, x.shape[-1:], eps=1e-4).to(shift.dtype), 1 + scale)


def compute_mask_coordinates(mask: Tensor, stride: int) -> Tensor:
    """Coverage, and coordinates from the bottom center of `mask` [B, 1, H, W]: [B, 5, H / stride, W / stride]."""
    y = torch.arange(mask.shape[2], device=mask.device)[:, None] + 0.5
    x = torch.arange(mask.shape[3], device=mask.device) + 0.5
    area = mask.sum((2, 3), keepdim=True) + 1
    object_size = area.sqrt() + 8
    center_x = (mask * x).sum((2, 3), keepdim=True) / area
    bottom_y = (mask.amax(3, keepdim=True) * y).amax(2, keepdim=True)
    coverage = F.avg_pool2d(mask, stride)
    offset_x = ((x[stride // 2 :: stride] - center_x) / object_size).asinh().expand_as(coverage)
    offset_y = ((y[stride // 2 :: stride] - bottom_y) / object_size).asinh().expand_as(coverage)
    return torch.cat([coverage * 2, offset_x, offset_y, offset_x.abs() - 1, (offset_y * 4).tanh()], 1)


def compute_rotary_embedding(height: int, width: int, device: torch.device) -> Tensor:
    """Cosines and sines [2, height * width, HEAD_WIDTH / 2] of axial angles. A quarter of them carry no position."""
    frequencies = F.pad(torch.linspace(math.log(1.6), math.log(0.08), 12, device=device).exp(), (0, 4))
    y, x = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
    angles = torch.cat([y.reshape(-1, 1) * frequencies, x.reshape(-1, 1) * frequencies], 1)
    return torch.stack([angles.cos(), angles.sin()])


def _normalize_and_rotate(x: Tensor, rotary_embedding: Tensor) -> Tensor:
    first, second = F.rms_norm(x.float(), (HEAD_WIDTH,), eps=1e-6).chunk(2, -1)
    cosine, sine = rotary_embedding.unbind()
    return torch.cat([first * cosine - second * sine, first * sine + second * cosine], -1)


class ConvBlock(nn.Module):
    """A residual pair of 3×3 convolutions, modulated by an embedding."""

    def __init__(self, width: int, embedding_width: int, operations: Any) -> None:
        super().__init__()
        self.modulation = zero_parameters(operations.Linear(embedding_width, 2 * width))
        self.conv1 = operations.Conv2d(width, width, 3, padding=1)
        self.conv2 = zero_parameters(operations.Conv2d(width, width, 3, padding=1, bias=False))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = normalize_and_modulate(x.permute(0, 2, 3, 1), self.modulation(embedding)).permute(0, 3, 1, 2)
        return x + self.conv2(F.silu(self.conv1(hidden)))


class TransformerBlock(nn.Module):
    """Self-attention with rotary positions and an MLP on tokens [B, N, width], modulated by an embedding."""

    def __init__(self, width: int, embedding_width: int, operations: Any) -> None:
        super().__init__()
        self.modulation = zero_parameters(operations.Linear(embedding_width, 4 * width))
        self.qkv = operations.Linear(width, 3 * width)
        self.projection = zero_parameters(operations.Linear(width, width))
        self.expand = operations.Linear(width, 4 * width)
        self.contract = zero_parameters(operations.Linear(4 * width, width))
        self.temperature = nn.Parameter(torch.full((width // HEAD_WIDTH,), 1.5))

    def forward(self, x: Tensor, embedding: Tensor, rotary_embedding: Tensor) -> Tensor:
        attention_modulation, mlp_modulation = self.modulation(embedding).chunk(2, -1)
        projected = self.qkv(normalize_and_modulate(x, attention_modulation))
        query, key, value = projected.unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        query = _normalize_and_rotate(query, rotary_embedding) * self.temperature.to(x.device)[:, None, None]
        key = _normalize_and_rotate(key, rotary_embedding)
        attended = F.scaled_dot_product_attention(query.to(value.dtype), key.to(value.dtype), value)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.contract(F.gelu(self.expand(normalize_and_modulate(x, mlp_modulation))))


class Transformer(nn.Module):
    """Transformer blocks on a feature map [B, width, h, w]. The output is RMS-normalized."""

    def __init__(self, width: int, depth: int, embedding_width: int, operations: Any) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(TransformerBlock(width, embedding_width, operations) for _ in range(depth))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        height, width = x.shape[2:]
        rotary_embedding = compute_rotary_embedding(height, width, x.device)
        tokens = x.permute(0, 2, 3, 1).flatten(1, 2).float()
        for block in self.blocks:
            tokens = block(tokens, embedding, rotary_embedding)
        return F.rms_norm(tokens, tokens.shape[-1:], eps=1e-6).unflatten(1, (height, width)).permute(0, 3, 1, 2)
