"""Finds a masked object's shadows and reflections, and the scene's light, with a head on frozen DINOv2 features."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import VitConfig
from .light_encoding import LIGHT_WIDTH
from .pixel_config import PixelUNetConfig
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
from .vision_transformer import TransformerLayer

FEATURE_WIDTH = TOKEN_STRIDE**2
"""Each token's features fill its own 16×16 pixels of one conditioning channel."""
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_FEATURE_LAYER_INTERVAL = 3
_EMBEDDING_WIDTH = 32
_PIXEL_WIDTH = 64
_PIXEL_STRIDE = 4
_PRETRAINED_NAMES = {  # our name: the pretrained name, and the layer scale to fold in
    "layer_norm1": ("norm1", ""),
    "layer_norm2": ("norm2", ""),
    "self_attn.q_proj": ("attention.attention.query", ""),
    "self_attn.k_proj": ("attention.attention.key", ""),
    "self_attn.v_proj": ("attention.attention.value", ""),
    "self_attn.out_proj": ("attention.output.dense", "layer_scale1"),
    "mlp.fc1": ("mlp.fc1", ""),
    "mlp.fc2": ("mlp.fc2", "layer_scale2"),
}


class Detection(NamedTuple):
    logits: Tensor  # [B, 1, H, W]; not meaningful inside the mask
    effect_map: Tensor  # [B, 1, H, W]: the probability that a pixel outside the mask changes when the object is removed
    conditioning: Tensor  # [B, 2, H, W]: the denoiser's last input channels
    light: Tensor  # [B, LIGHT_WIDTH], for `SceneLight.from_vector`


class Dinov2Backbone(nn.Module):
    """The first layers of DINOv2, with its layer scales folded into the output projections."""

    def __init__(self, config: VitConfig, operations: Any) -> None:
        super().__init__()
        self.patch_size = config.patch
        grid_size = config.size // config.patch
        self.patch_embedding = operations.Conv2d(3, config.width, config.patch, stride=config.patch)
        self.class_token = nn.Parameter(torch.zeros(config.width))
        self.position_embedding = nn.Parameter(torch.zeros(grid_size, grid_size, config.width))
        self.layers = nn.ModuleList(TransformerLayer(config, operations, eps=1e-6) for _ in range(config.layers))

    def load_pretrained(self, state: Mapping[str, Tensor]) -> None:
        """Load the state dict of `facebook/dinov2-small`, with its position embedding resampled to this grid."""
        positions = state["embeddings.position_embeddings"][0]
        grid = positions[1:].unflatten(0, (math.isqrt(len(positions) - 1), -1)).permute(2, 0, 1)[None]
        grid = F.interpolate(grid, self.position_embedding.shape[:2], mode="bicubic")
        converted = {
            "class_token": state["embeddings.cls_token"][0, 0] + positions[0],
            "position_embedding": grid[0].permute(1, 2, 0),
        }
        for kind in ("weight", "bias"):
            converted[f"patch_embedding.{kind}"] = state[f"embeddings.patch_embeddings.projection.{kind}"]
            for index, (name, (source, layer_scale)) in product(range(len(self.layers)), _PRETRAINED_NAMES.items()):
                tensor = state[f"encoder.layer.{index}.{source}.{kind}"]
                if layer_scale:
                    tensor = (tensor.t() * state[f"encoder.layer.{index}.{layer_scale}.lambda1"]).t()
                converted[f"layers.{index}.{name}.{kind}"] = tensor
        self.load_state_dict(converted)

    def forward(self, image: Tensor) -> Tensor:
        """Normalized tokens of every third layer, [B, C, H / 16, W / 16], for `image` [B, 3, H, W] in [0, 1]."""
        grid = (image.shape[2] // TOKEN_STRIDE, image.shape[3] // TOKEN_STRIDE)
        resized = F.interpolate(image, (grid[0] * self.patch_size, grid[1] * self.patch_size), mode="bilinear")
        channels = zip(resized.unbind(1), _IMAGENET_MEAN, _IMAGENET_STD, strict=True)
        patches = self.patch_embedding(torch.stack([(channel - mean) / std for channel, mean, std in channels], 1))
        positions = self.position_embedding.to(image).permute(2, 0, 1)[None]
        patches = patches + F.interpolate(positions, grid, mode="bilinear")
        tokens = torch.cat([self.class_token.to(patches).expand(len(image), 1, -1), patches.flatten(2).mT], 1)
        features = []
        for index, layer in enumerate(self.layers, start=1):
            tokens = layer(tokens)
            if index % _FEATURE_LAYER_INTERVAL == 0:
                features.append(F.layer_norm(tokens[:, 1:], tokens.shape[-1:]))
        return torch.cat(features, 2).unflatten(1, grid).permute(0, 3, 1, 2)


def build_pixel_input(image: Tensor, mask: Tensor) -> Tensor:
    """Zero-mean log color and the mask in 4×4 blocks, and the mask's coordinates, padded to 72 channels."""
    log_color = (2 * image - 1 + LOG_OFFSET).log()
    log_color = log_color - log_color.mean((2, 3), keepdim=True)
    blocks = F.pixel_unshuffle(torch.cat([log_color * 2, mask * 2], 1), _PIXEL_STRIDE)
    channels = [blocks, compute_mask_coordinates(mask, _PIXEL_STRIDE), F.avg_pool2d(image, _PIXEL_STRIDE) * 4 - 2]
    return torch.cat(channels, 1).contiguous(memory_format=torch.channels_last)


class EffectDetector(nn.Module):
    def __init__(self, config: PixelUNetConfig, operations: Any = nn) -> None:
        super().__init__()
        width = config.backbone_width
        backbone_config = VitConfig(width=width, layers=config.backbone_layers, heads=width // 64, hidden=4 * width)
        self.backbone = Dinov2Backbone(backbone_config, operations).requires_grad_(False)
        backbone_width = width * (config.backbone_layers // _FEATURE_LAYER_INTERVAL)
        self.token_input = operations.Conv2d(backbone_width, FEATURE_WIDTH, 1)
        self.object_input = operations.Linear(backbone_width, _EMBEDDING_WIDTH)
        self.pixel_input = operations.Conv2d(4 * _PIXEL_STRIDE**2 + COORDINATE_CHANNELS + 3, _PIXEL_WIDTH, 3, padding=1)
        self.encoder = ConvBlock(_PIXEL_WIDTH, _EMBEDDING_WIDTH, operations)
        stride = TOKEN_STRIDE // _PIXEL_STRIDE
        self.downsampler = operations.Conv2d(_PIXEL_WIDTH, FEATURE_WIDTH, stride, stride=stride, bias=False)
        self.transformer = Transformer(FEATURE_WIDTH, config.detector_depth, _EMBEDDING_WIDTH, operations)
        self.upsampler = operations.ConvTranspose2d(FEATURE_WIDTH, _PIXEL_WIDTH, stride, stride=stride, bias=False)
        self.decoder = nn.ModuleList(ConvBlock(_PIXEL_WIDTH, _EMBEDDING_WIDTH, operations) for _ in range(2))
        self.effect_head = zero_parameters(operations.Conv2d(_PIXEL_WIDTH, _PIXEL_STRIDE**2, 1))
        self.light_head = zero_parameters(operations.Linear(2 * FEATURE_WIDTH, LIGHT_WIDTH))
        self.build_pixel_input = build_pixel_input  # an attribute, so that training can compile it

    def forward(self, image: Tensor, mask: Tensor) -> Detection:
        """`image` [B, 3, H, W] is in [0, 1] and `mask` [B, 1, H, W] is binary. Both are float32; 256 px is native."""
        height, width = image.shape[2:]
        image = pad_to_token_grid(image).clamp(0, 1)
        mask = pad_to_token_grid(mask)
        with torch.no_grad():
            backbone_features = self.backbone(image)
        object_weights = F.avg_pool2d(mask, TOKEN_STRIDE) + 1e-4
        object_weights = object_weights / object_weights.sum((2, 3), keepdim=True)
        embedding = F.silu(self.object_input((backbone_features * object_weights).sum((2, 3))))

        pixels = self.encoder(self.pixel_input(self.build_pixel_input(image, mask)), embedding)
        tokens = self.transformer(self.token_input(backbone_features) + self.downsampler(pixels), embedding)
        pixels = pixels + self.upsampler(tokens)
        for block in self.decoder:
            pixels = block(pixels, embedding)

        logits = F.pixel_shuffle(self.effect_head(pixels), _PIXEL_STRIDE).float() - 3
        effect_map = logits.detach().sigmoid() * (1 - mask)
        conditioning = torch.cat([effect_map, F.pixel_shuffle(tokens, TOKEN_STRIDE)], 1)
        light = self.light_head(torch.cat([tokens.mean((2, 3)), (tokens * object_weights).sum((2, 3))], 1))
        crop = (..., slice(height), slice(width))
        return Detection(logits[crop], effect_map[crop], conditioning[crop], light.float())
