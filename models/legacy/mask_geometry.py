"""Shadows, reflections and hole filling computed from a mask. Masks are [B, 1, H, W] and images [B, C, H, W]."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..constants import get_constant

# Candidate shadows: (x offset, y offset, 1 if the object is upright). Offsets are in object heights.
SHADOW_PROJECTIONS = tuple(
    (length * math.cos(index * math.tau / count), length * aspect * math.sin(index * math.tau / count), upright)
    for upright, aspect, count, lengths in ((1.0, 0.65, 14, (0.4, 0.8, 1.4)), (0.0, 1.0, 8, (0.1, 0.3)))
    for length in lengths
    for index in range(count)
)


def build_blur_matrix(size: int, sigma: Tensor) -> Tensor:
    """Return matrices [..., size, size] for a 1D Gaussian blur of `sigma` [..., 1, 1]."""
    positions = torch.arange(size, device=sigma.device)
    # The clamp avoids denormal numbers, which are very slow in matrix products.
    return (-0.5 * ((positions[:, None] - positions) / sigma) ** 2).clamp(min=-30).softmax(-1)


def blur_image(image: Tensor, sigma: float) -> Tensor:
    """Gaussian blur of [..., H, W] as two matrix products, which are faster than a convolution on small images."""
    sigma_tensor = image.new_full((1, 1), sigma)
    return build_blur_matrix(image.shape[-2], sigma_tensor) @ image @ build_blur_matrix(image.shape[-1], sigma_tensor).T


def fill_holes(image: Tensor, known: Tensor) -> Tensor:
    """Push-pull interpolation of `image` wherever `known` is below 1."""
    if max(image.shape[-2:]) == 1:
        return image * (known > 0)
    total = F.avg_pool2d(image * known, 2, ceil_mode=True)
    weight = F.avg_pool2d(known, 2, ceil_mode=True)
    coarse = fill_holes(total / weight.clamp(min=1e-4), (weight * 2).clamp(max=1))
    return torch.lerp(F.interpolate(coarse, image.shape[-2:], mode="bilinear"), image, known)


def compute_running_max(x: Tensor, dim: int) -> Tensor:
    """Equals `x.cummax(dim).values`, which MPS lacks in some releases."""
    size = x.shape[dim]
    shift = 1
    while shift < size:
        x = torch.maximum(x, torch.cat([x.narrow(dim, 0, shift), x.narrow(dim, 0, size - shift)], dim))
        shift *= 2
    return x


def fill_rows(image: Tensor, known: Tensor) -> Tensor:
    """Interpolate each row between its known pixels, which continues horizontal edges through a hole."""
    width = image.shape[-1]
    blur_matrix = build_blur_matrix(width, image.new_full((1, 1), 2.0))
    values = (image * known) @ blur_matrix / (known @ blur_matrix).clamp(min=1e-4)
    columns = torch.arange(width, device=image.device).expand_as(known)
    sentinel = 100 * width
    left = compute_running_max(columns.masked_fill(known < 1, -sentinel), -1)
    right = -compute_running_max(-columns.masked_fill(known < 1, sentinel).flip(-1), -1).flip(-1)
    ends = [values.gather(-1, end.clamp(0, width - 1).expand_as(values)) for end in (left, right)]
    interpolated = torch.lerp(ends[0], ends[1], (columns - left) / (right - left).clamp(min=1))
    return torch.where((known < 1) & (right - left < 2 * sentinel), interpolated, image)


@dataclass(frozen=True)
class MaskGeometry:
    """Ground contact of the masked objects. Each run of masked columns is one object."""

    mask: Tensor
    bottom_row: Tensor  # [B, 1, 1, W]: the first row below the column's object
    base_row: Tensor  # [B, 1, 1, W]: the row of the center of that object's base
    object_width: Tensor  # [B, 1, 1, 1]: mean width of the masked rows

    @classmethod
    def from_mask(cls, mask: Tensor) -> Self:
        rows = torch.arange(1, mask.shape[2] + 1, device=mask.device)[:, None]
        lowest_row = (mask * rows).amax(2, keepdim=True)
        labels = (lowest_row == 0).cumsum(3)
        bottom_row = ((labels == labels.mT) * lowest_row.mT).amax(2, keepdim=True)
        object_count = (F.pad(lowest_row > 0, (1, 0)).int().diff() == 1).sum(3, keepdim=True)
        row_count = mask.amax(3, keepdim=True).sum(2, keepdim=True)
        width = mask.sum((2, 3), keepdim=True) / (row_count * object_count).clamp(min=1)
        return cls(mask, bottom_row, base_row=bottom_row - 1 - 0.2 * width, object_width=width.clamp(min=1))

    def with_base_offset(self, offset: Tensor) -> Self:
        """Place each base's center `offset` [B] object widths above the object's lowest point."""
        return replace(self, base_row=self.bottom_row - 0.5 - offset.view(-1, 1, 1, 1) * self.object_width)

    def compute_offsets(self) -> Tensor:
        """Return each pixel's position [B, 2, H, W] relative to the mask's centroid, in units of the mask's size."""
        axes = [torch.arange(size, device=self.mask.device) for size in self.mask.shape[2:]]
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"))
        area = self.mask.sum((2, 3), keepdim=True).clamp(min=1)
        return ((grid - (grid * self.mask).sum((2, 3), keepdim=True) / area) / area.sqrt() / 2).tanh() * 2

    def render_reflection(self, image: Tensor) -> Tensor:
        """Flip the objects about their base row. The channels are premultiplied color, then coverage."""
        height = image.shape[2]
        rows = torch.arange(height, device=image.device)[:, None]
        source = (2 * self.base_row - rows).round().long()
        layers = torch.cat([image * self.mask, self.mask], 1)
        flipped = layers.gather(2, source.clamp(0, height - 1).expand_as(layers)) * ((source >= 0) & (source <= rows))
        return blur_image(flipped, 0.7) * (1 - self.mask)

    def _project_pixels(self) -> tuple[Tensor, Tensor]:
        """Return each masked pixel's batch index [N] and its shadows' indices [projections, N] in the padded batch."""
        height, width = self.mask.shape[2:]
        batch_index, y, x = self.mask[:, 0].nonzero().T
        offset_x, offset_y, upright = get_constant(SHADOW_PROJECTIONS, self.mask.device).T[..., None]
        elevation = self.base_row[batch_index, 0, 0, x] - y
        length = torch.lerp(self.object_width.flatten()[batch_index], elevation.clamp(min=0), upright)
        row = (y + upright * elevation + offset_y * length).round().long().clamp(-1, height) + 1
        column = (x + offset_x * length).round().long().clamp(-1, width) + 1
        return batch_index, (batch_index * (height + 2) + row) * (width + 2) + column

    def render_shadows(self, weights: Tensor) -> Tensor:
        """Return a thin and a thick shadow [B, 2, H, W] in 0..1, for `weights` [B, projections]."""
        batch_size, _, height, width = self.mask.shape
        batch_index, indices = self._project_pixels()
        density = weights.new_zeros(batch_size * (height + 2) * (width + 2))
        density = density.index_add(0, indices.flatten(), weights.T[:, batch_index].flatten())
        density = density.view(batch_size, 1, height + 2, -1)
        # The object's depth is assumed to equal its width, which gives a sideways shadow its thickness.
        sigma_y = 0.5 + self.object_width * get_constant((0.07, 0.25), density.device).view(2, 1, 1)
        sigma_x = 0.5 + self.object_width * get_constant((0.02, 0.1), density.device).view(2, 1, 1)
        blurred = 2 * build_blur_matrix(height, sigma_y) @ density[..., 1:-1, 1:-1]
        return (blurred @ build_blur_matrix(width, sigma_x).mT).tanh() * (1 - self.mask)
