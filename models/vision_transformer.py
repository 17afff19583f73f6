"""CLIP's vision transformer, up to the hidden states that GENIE uses. Tensor keys follow transformers."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from .config import VitConfig

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Multi-head attention on [B, N, C]."""
    inputs = [x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value)]
    return F.scaled_dot_product_attention(*inputs).transpose(1, 2).flatten(2)


def _resize_with_pillow(images: Tensor, size: int) -> Tensor:
    """Torch's bicubic filter rounds differently, which changes the final image by up to 0.004."""
    arrays = (images.float() * 255).round().clamp(0, 255).byte().movedim(1, -1).cpu().numpy()
    resized = [np.asarray(Image.fromarray(array).resize((size, size), Image.Resampling.BICUBIC)) for array in arrays]
    return torch.from_numpy(np.stack(resized)).to(images.device).movedim(-1, 1) / 255


class TransformerLayer(nn.Module):
    """A pre-norm layer, for CLIP and DINOv2. `operations` supplies the layers, so that ComfyUI can cast them."""

    def __init__(self, config: VitConfig, operations: Any, eps: float = 1e-5) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.layer_norm1 = operations.LayerNorm(width, eps)
        self.layer_norm2 = operations.LayerNorm(width, eps)
        self.self_attn = nn.ModuleDict(
            {f"{name}_proj": operations.Linear(width, width) for name in ("q", "k", "v", "out")}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": operations.Linear(width, config.hidden), "fc2": operations.Linear(config.hidden, width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.layer_norm1(x)
        query = self.self_attn["q_proj"](normalized)
        key = self.self_attn["k_proj"](normalized)
        value = self.self_attn["v_proj"](normalized)
        x = x + self.self_attn["out_proj"](compute_attention(query, key, value, self.heads))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.layer_norm2(x))))


class ImageEncoder(nn.Module):
    def __init__(self, config: VitConfig, operations: Any = nn) -> None:
        super().__init__()
        self.config = config
        token_count = (config.size // config.patch) ** 2 + 1
        self.class_embedding = nn.Parameter(torch.zeros(config.width))
        self.patch_embedding = operations.Conv2d(3, config.width, config.patch, config.patch, bias=False)
        self.position_embedding = nn.Parameter(torch.randn(token_count, config.width) * 0.3)
        self.pre_layrnorm = operations.LayerNorm(config.width)
        self.layers = nn.Sequential(*(TransformerLayer(config, operations) for _ in range(config.layers)))

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Resize and normalize square images [B, 3, S, S] in 0..1. An all-zero result is the null condition."""
        size = self.config.size
        if self.config.eight_bit:
            images = _resize_with_pillow(images, size)
        else:
            images = F.interpolate(images.float(), (size, size), mode="bicubic", antialias=True).clamp(0, 1)
        return (images - images.new_tensor(CLIP_MEAN)[:, None, None]) / images.new_tensor(CLIP_STD)[:, None, None]

    def forward(self, pixel_values: Tensor) -> Tensor:
        """Return tokens [B, 1 + patches, width]."""
        patches = self.patch_embedding(pixel_values).flatten(2).mT
        tokens = torch.cat([self.class_embedding.to(patches).expand(len(patches), 1, -1), patches], 1)
        return self.layers(self.pre_layrnorm(tokens + self.position_embedding.to(tokens)))
