"""GENIE's Spatial Alignment Module (Eq. 2)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

LOCALIZER_SIZE = 64


class SpatialAlignment(nn.Module):
    """Warps a reference latent by an affine transform that it predicts from that latent."""

    def __init__(self, channels: int, operations: Any = nn) -> None:
        super().__init__()
        self.localization = nn.Sequential(
            operations.Conv2d(channels, 32, 7),
            nn.MaxPool2d(2),
            nn.ReLU(),
            operations.Conv2d(32, 64, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
        )
        self.fc_loc = nn.Sequential(operations.Linear(64 * 12 * 12, 32), nn.ReLU(), operations.Linear(32, 6))

    def reset_to_identity(self) -> None:
        weight, bias = self.fc_loc[2].parameters()
        weight.data.zero_()
        bias.data.copy_(bias.new_tensor([1, 0, 0, 0, 1, 0]))

    def forward(self, latent: Tensor) -> Tensor:
        """Return the affine transform [B, 2, 3] for latents [B, C, H, W] of any shape."""
        resized = F.interpolate(latent, (LOCALIZER_SIZE, LOCALIZER_SIZE), mode="bilinear")
        return self.fc_loc(self.localization(resized).flatten(1)).view(-1, 2, 3)


def warp_affine(x: Tensor, affine: Tensor) -> Tensor:
    """Apply SAM's transform to a latent or an image [B, C, H, W]."""
    grid = F.affine_grid(affine.float(), list(x.shape), align_corners=True)
    return F.grid_sample(x.float(), grid, align_corners=True).to(x.dtype)
