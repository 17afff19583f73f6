"""Estimates the light from an image and casts the masked objects' shadows by it. Images are [B, 3, H, W] in -1..1."""

import math
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..constants import get_constant
from .mask_geometry import MaskGeometry, blur_image, compute_running_max

DIRECTION_COUNT = 24
SHADOW_LENGTHS = (0.55, 0.85, 1.25, 1.85)
# Candidate floor positions for the shadow of a point at unit height: (to the right, towards the camera).
SHADOW_OFFSETS = tuple(
    (length * math.sin(index * math.tau / DIRECTION_COUNT), length * math.cos(index * math.tau / DIRECTION_COUNT))
    for length in SHADOW_LENGTHS
    for index in range(DIRECTION_COUNT)
)
TOP_K = 32  # the number of candidates that are rendered
WIDTHS = (32, 64, 96, 128)


class LightEstimate(NamedTuple):
    """All fields but `offset_logits` are [B], in about 0..1."""

    offset_logits: Tensor  # [B, len(SHADOW_OFFSETS)]
    opacity: Tensor  # the fraction of the floor's brightness that a full shadow removes
    softness: Tensor
    gloss: Tensor
    pitch: Tensor  # sine of the camera's downward angle
    base_offset: Tensor  # from the mask's lowest row up to the center of the object's base, in mask widths


def _average_mask(mask: Tensor, height: int, width: int) -> Tensor:
    """Adaptive average pooling. MPS supports it only for whole ratios, so other sizes are pooled on the CPU."""
    if mask.shape[2] % height or mask.shape[3] % width:
        return F.adaptive_avg_pool2d(mask.cpu(), (height, width)).to(mask.device)
    return F.avg_pool2d(mask, (mask.shape[2] // height, mask.shape[3] // width))


class LightEstimator(nn.Module):
    def __init__(self, operations: Any = nn) -> None:
        super().__init__()
        conv = partial(operations.Conv2d, kernel_size=3, padding=1)
        stem = operations.Conv2d(8, WIDTHS[0], 4, 2, 1)
        self.downs = nn.ModuleList([stem, *(conv(*widths, stride=2) for widths in pairwise(WIDTHS))])
        self.blocks = nn.ModuleList(nn.Sequential(conv(n, n), nn.ReLU(), conv(n, n)) for n in WIDTHS)
        self.heed = operations.Conv2d(WIDTHS[-1], 4, 1)  # attention pooling logits
        self.mix = operations.Linear(sum(WIDTHS[1:]) + 4 * WIDTHS[-1], 256)
        self.conv_out = operations.Linear(256, len(SHADOW_OFFSETS) + len(LightEstimate._fields) - 1)

    def _extract_features(self, image: Tensor, geometry: MaskGeometry) -> list[Tensor]:
        """Return feature maps at strides 2, 4, 8 and 16."""
        mask = geometry.mask
        log_image = (image + 1.1).clamp(min=0.05).log()  # makes shading independent of albedo
        with torch.autocast(image.device.type, enabled=False):
            gray = log_image.mean(1, keepdim=True)
            detail = (8 * (gray - blur_image(gray, 1.5))).asinh() / 2
        shading = 3 * (gray - (gray * mask).sum((2, 3), True) / mask.sum((2, 3), True).clamp(min=1))
        rows = torch.arange(mask.shape[2], device=mask.device)[:, None]
        elevation = ((geometry.bottom_row - rows) / geometry.object_width).tanh()
        object_features = torch.cat([detail, shading, 3 * elevation - 1.5], 1) * mask
        x = torch.cat([2 * (log_image - log_image.mean((2, 3), True)), detail, object_features, mask], 1)
        levels = []
        for down, block in zip(self.downs, self.blocks, strict=True):
            x = down(x.contiguous(memory_format=torch.channels_last)).relu()
            x = x + block(x)
            levels.append(x)
        return levels

    def forward(self, image: Tensor, geometry: MaskGeometry) -> LightEstimate:
        levels = self._extract_features(image, geometry)
        pooled = [(self.heed(levels[-1]).flatten(2).softmax(2) @ levels[-1].flatten(2).mT).flatten(1)]
        for x in levels[1:]:
            coverage = _average_mask(geometry.mask, x.shape[2], x.shape[3]).to(x)
            pooled.append((x * coverage).sum((2, 3)) / coverage.sum((2, 3)).clamp(min=0.01))
        output = self.conv_out(self.mix(torch.cat(pooled, 1)).relu()).float()
        scalars = 0.4 + 0.2 * output[:, len(SHADOW_OFFSETS) :]
        return LightEstimate(output[:, : len(SHADOW_OFFSETS)], *scalars.unbind(1))


def _measure_runs(mask: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the distance from each masked pixel's center to both ends of its run along `dim`."""

    def measure_from_start(mask: Tensor) -> Tensor:
        total = mask.cumsum(dim)
        return (total - compute_running_max(total * (1 - mask), dim) - 0.5).clamp(min=0)

    return measure_from_start(mask), measure_from_start(mask.flip(dim)).flip(dim)


def compute_shadow_probability(geometry: MaskGeometry, light: LightEstimate) -> Tensor:
    """Return the probability [B, 1, H, W] that the masked objects shade each floor pixel.

    Each masked row is modeled as a horizontal disc, clipped to the outline. A pixel represents one vertical chord of
    its disc in the image, and the chord's shadow is the translated chord.
    """
    mask = geometry.mask
    batch_size, _, height, width = mask.shape
    pitch = light.pitch.clamp(0.1, 0.95).view(-1, 1, 1, 1)
    left, right = _measure_runs(mask, 3)
    up, down = _measure_runs(mask, 2)
    chords = torch.minimum(pitch * (left * right).sqrt(), torch.minimum(up, down)).clamp(min=0.5)

    weights, candidates = light.offset_logits.softmax(1).topk(TOP_K + 1)
    weights = weights[:, :-1] - weights[:, -1:] + 1e-9  # continuous when a candidate enters the top k
    batch_index, y, x = mask[:, 0].nonzero().T
    offset_x, offset_y = get_constant(SHADOW_OFFSETS, mask.device)[candidates[:, :-1]][batch_index].permute(2, 1, 0)
    elevation = (geometry.base_row[batch_index, 0, 0, x] - y + 0.5).clamp(min=0)
    pixel_pitch = pitch.flatten()[batch_index]
    chord = chords[batch_index, 0, y, x]
    world_height = elevation / (1 - pixel_pitch**2).sqrt()
    row = y + 0.5 + elevation + offset_y * world_height * pixel_pitch
    column = (x + offset_x * world_height).round().clamp(-1, width).long() + 1

    # Each chord adds +1 at its start and -1 at its end, so a cumulative sum counts the chords over a pixel.
    layer = batch_index * TOP_K + torch.arange(TOP_K, device=mask.device)[:, None]
    steps = mask.new_zeros(batch_size * TOP_K * (height + 1) * (width + 2))
    for sign in (1, -1):
        index = (layer * (height + 1) + (row - sign * chord).round().clamp(0, height).long()) * (width + 2) + column
        steps.index_add_(0, index.flatten(), mask.new_ones(()).expand(index.numel()), alpha=sign)
    shaded = steps.view(batch_size, TOP_K, height + 1, -1).cumsum_(2).clamp_(max=1).flatten(2)
    probability = (weights / weights.sum(1, keepdim=True))[:, None] @ shaded
    return probability.view(batch_size, 1, height + 1, -1)[..., :-1, 1:-1]
