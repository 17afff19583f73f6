"""The four depth channels of MimicBrush's and GENIE's 13-channel UNets.

Depth Anything (Yang et al., 2024) is built here because weight files store it with DINOv2's layer scales folded
into the linear layers, which transformers' class cannot load.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import DepthConfig
from ..vision_transformer import TransformerLayer

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
GUIDER_WIDTHS = (16, 32, 64, 128)
GUIDER_STRIDE = 2 ** (len(GUIDER_WIDTHS) - 1)  # pixels per cell of the guider's output
EPS = 1e-6


def _resize_bilinear(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=True)


class FusionLevel(nn.Module):
    """One level of the decoder. The coarsest has nothing to merge with."""

    def __init__(self, width: int, has_coarser_input: bool, operations: Any) -> None:
        super().__init__()

        def build_residual_branch() -> nn.Sequential:
            first = operations.Conv2d(width, width, 3, padding=1)
            second = operations.Conv2d(width, width, 3, padding=1)
            return nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)

        self.merge = build_residual_branch() if has_coarser_input else None
        self.refine = build_residual_branch()
        self.out = operations.Conv2d(width, width, 1)

    def forward(self, level: Tensor, coarser: Tensor | None, size: tuple[int, ...]) -> Tensor:
        x = coarser + level + self.merge(level) if self.merge and coarser is not None else level
        return self.out(_resize_bilinear(x + self.refine(x), size))


class DepthEstimator(nn.Module):
    """DINOv2, with its layer scales folded into the layers, and a DPT head on its last four layers."""

    def __init__(self, config: DepthConfig, operations: Any) -> None:
        super().__init__()
        vit = config.encoder
        widths = config.widths
        features = config.features
        self.class_embedding = nn.Parameter(torch.zeros(1, 1, vit.width))
        self.position_embedding = nn.Parameter(torch.zeros(1, (vit.size // vit.patch) ** 2 + 1, vit.width))
        self.patch_embedding = operations.Conv2d(3, vit.width, vit.patch, vit.patch)
        self.layers = nn.ModuleList(TransformerLayer(vit, operations, EPS) for _ in range(vit.layers))
        self.norm = operations.LayerNorm(vit.width, EPS)
        resizers = (
            operations.ConvTranspose2d(widths[0], widths[0], 4, 4),
            operations.ConvTranspose2d(widths[1], widths[1], 2, 2),
            nn.Identity(),
            operations.Conv2d(widths[3], widths[3], 3, 2, 1),
        )
        self.levels = nn.ModuleList(
            nn.Sequential(
                operations.Conv2d(vit.width, width, 1),
                resizer,
                operations.Conv2d(width, features, 3, padding=1, bias=False),
            )
            for width, resizer in zip(widths, resizers, strict=True)
        )
        self.refiners = nn.ModuleList(FusionLevel(features, level < 3, operations) for level in range(4))
        self.narrow = operations.Conv2d(features, features // 2, 3, padding=1)
        self.head = nn.Sequential(
            operations.Conv2d(features // 2, 32, 3, padding=1), nn.ReLU(), operations.Conv2d(32, 1, 1), nn.ReLU()
        )

    def forward(self, pixel_values: Tensor) -> Tensor:
        """Relative inverse depth [B, 1, S, S] from [B, 3, S, S], where S is the encoder's size."""
        patches = self.patch_embedding(pixel_values)
        x = torch.cat([self.class_embedding.to(patches).expand(len(patches), -1, -1), patches.flatten(2).mT], 1)
        x = x + self.position_embedding.to(x)
        taps: list[Tensor] = []
        for layer in self.layers:
            x = layer(x)
            taps = [*taps[-3:], x]
        levels = [
            level(self.norm(tap)[:, 1:].mT.reshape(patches.shape)) for level, tap in zip(self.levels, taps, strict=True)
        ]
        sizes = [tuple(2 * n for n in levels[0].shape[-2:]), *(level.shape[-2:] for level in levels)]
        merged = None
        for i in reversed(range(4)):
            merged = self.refiners[i](levels[i], merged, sizes[i])
        return self.head(_resize_bilinear(self.narrow(merged), pixel_values.shape[-2:]))


class DepthChannels(nn.Module):
    """Runs in float32."""

    constant: Tensor  # the result of `compute_constant_channels`, stored at conversion

    def __init__(self, config: DepthConfig, operations: Any = nn) -> None:
        super().__init__()
        self.size = config.encoder.size
        self.estimator = DepthEstimator(config, operations)
        shapes = [(1, GUIDER_WIDTHS[0], 1)]
        for width, next_width in pairwise(GUIDER_WIDTHS):
            shapes += [(width, width, 1), (width, next_width, 2)]
        shapes.append((GUIDER_WIDTHS[-1], 4, 1))
        self.guider = nn.ModuleList(operations.Conv2d(a, b, 3, stride, 1) for a, b, stride in shapes)
        self.register_buffer("constant", torch.zeros(1, 4, config.grid, config.grid))

    def _run_guider(self, depth: Tensor) -> Tensor:
        for layer in self.guider[:-1]:
            depth = F.silu(layer(depth))
        return self.guider[-1](depth)

    def compute_constant_channels(self) -> Tensor:
        """With shape control off, MimicBrush zeroes the estimator's input, and so the channels are not zero."""
        depth = self.estimator(self.estimator.class_embedding.new_zeros(1, 3, self.size, self.size))
        return self._run_guider(_resize_bilinear(depth, tuple(n * GUIDER_STRIDE for n in self.constant.shape[-2:])))

    def forward(self, images: Tensor, shape_control: bool) -> Tensor:
        """Channels [B, 4, H / 8, W / 8] for images [B, 3, H, W] in 0..1, without holes."""
        batch_size, _, height, width = images.shape
        if not shape_control:
            return _resize_bilinear(self.constant.to(images), (height // GUIDER_STRIDE, width // GUIDER_STRIDE)).expand(
                batch_size, -1, -1, -1
            )
        side = max(height, width)
        square = F.pad(images, (0, side - width, 0, side - height), value=1)
        square = F.interpolate(square, (self.size, self.size), mode="bicubic").clamp(0, 1)
        # Both models were trained with ImageNet statistics applied to 8-bit values, and the division by 255 last.
        mean = square.new_tensor(IMAGENET_MEAN)[:, None, None]
        std = square.new_tensor(IMAGENET_STD)[:, None, None]
        depth = self.estimator(((square * 255).round() - mean) / std / 255)
        return self._run_guider(_resize_bilinear(depth, (side, side))[..., :height, :width])
