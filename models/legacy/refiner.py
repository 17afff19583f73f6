"""Corrects the UNet's prediction by comparing it with the input image. Images are [B, 3, H, W] in -1..1."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .geometry_features import BLACK_LEVEL, pad_to_patches
from .mask_geometry import blur_image

WIDTHS = (32, 80, 128, 160)
DEPTHS = (1, 2, 2, 1)
BAND_COUNT = 4


class _ResidualBlock(nn.Module):
    def __init__(self, conv: Any, width: int) -> None:
        super().__init__()
        self.first = conv(width, width)
        self.second = conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        normalized = F.layer_norm(self.first(x).movedim(1, -1), x.shape[1:2]).movedim(-1, 1)
        return x.add(self.second(normalized.relu()), alpha=0.25)


class Refiner(nn.Module):
    """A small U-Net without timestep or task input: `before` is its encoder, `after` its decoder."""

    def __init__(self, operations: Any = nn) -> None:
        super().__init__()
        conv = partial(operations.Conv2d, kernel_size=3, padding=1)
        stem = operations.Conv2d(3 * BAND_COUNT + 4, WIDTHS[0], 4, 2, 1)
        self.downs = nn.ModuleList([stem, *(conv(*widths, stride=2) for widths in pairwise(WIDTHS))])
        self.before = nn.ModuleList(
            nn.Sequential(*(_ResidualBlock(conv, width) for _ in range(depth)))
            for width, depth in zip(WIDTHS, DEPTHS, strict=True)
        )
        self.whole = operations.Linear(WIDTHS[-1], WIDTHS[-1])  # global context
        self.ups = nn.ModuleList(operations.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(WIDTHS))
        self.after = nn.ModuleList(_ResidualBlock(conv, width) for width in WIDTHS[:-1])
        self.conv_out = conv(WIDTHS[0], 4 * (BAND_COUNT + 4))

    def _compute_heads(self, x: Tensor) -> Tensor:
        levels = []
        for down, block in zip(self.downs, self.before, strict=True):
            x = block(down(x))
            levels.append(x)
        x = x + self.whole(x.relu().mean((2, 3)))[..., None, None]
        for level in reversed(range(len(self.ups))):
            x = self.after[level](levels[level] + F.pixel_shuffle(self.ups[level](x), 2))
        return F.pixel_shuffle(self.conv_out(x), 2)

    def forward(self, image: Tensor, mask: Tensor, prediction: Tensor) -> Tensor:
        """Add weighted frequency bands, a brightness offset and a tint to `prediction`, in log space."""
        with torch.autocast(image.device.type, enabled=False):
            log_image = (image.clamp(min=-1) - BLACK_LEVEL).log()
            log_prediction = (prediction.clamp(min=-1) - BLACK_LEVEL).log()
            change = (log_image - log_prediction) * (1 - mask)
            smooth = blur_image(log_prediction, 1.2)
            coarse = blur_image(log_prediction, 5)
            bands = torch.stack([change, change - blur_image(change, 1.2), log_prediction - smooth, smooth - coarse], 1)
            companded = bands.flatten(1, 2) / (bands.flatten(1, 2).abs() + 0.1) * 3  # amplifies faint residuals
            features = torch.cat([companded, 1.5 * (log_image - log_prediction.mean((2, 3), True)), 2 * mask], 1)
        features = pad_to_patches(features, 2 ** len(WIDTHS)).contiguous(memory_format=torch.channels_last)
        heads = self._compute_heads(features)[..., : image.shape[2], : image.shape[3]]
        heads = heads.to(torch.float32, memory_format=torch.contiguous_format)
        band_weights, brightness, tint = heads.split([BAND_COUNT, 1, 3], 1)
        correction = (band_weights[:, :, None] * bands).sum(1) + 0.15 * brightness + 0.05 * tint
        return (log_prediction + correction.clamp(max=3)).exp() + BLACK_LEVEL
