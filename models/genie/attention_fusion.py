"""GENIE's Adaptive Residual Scaling (Eq. 3) and Progressive Attention Fusion (Eq. 4), for one transformer block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..config import GenieConfig, ModelConfig
from ..vision_transformer import compute_attention
from .sites import list_fusion_sites

type Attention = Callable[[Tensor, Tensor], Tensor]  # (queries' source, keys' and values' source), each [B, N, C]
type AttentionHook = Callable[[int, Tensor, Attention], Tensor]  # (site index, normalized features, self-attention)


class ResidualScaling(nn.Module):
    def __init__(self, width: int, operations: Any) -> None:
        super().__init__()
        self.spatial_convs = nn.ModuleList(
            operations.Conv2d(in_channels, out_channels, 3, padding=1)
            for in_channels, out_channels in ((width * 2, width // 4), (width // 4, width // 16), (width // 16, 1))
        )

    def reset_to_identity(self) -> None:
        for parameter in self.spatial_convs[-1].parameters():
            parameter.data.zero_()

    def forward(self, target: Tensor, reference: Tensor, grid: tuple[int, int]) -> Tensor:
        """Eq. 3's alpha [B, 1, h, w] from features [B, h * w, C]."""
        x = torch.cat([target, reference], -1).unflatten(1, grid).permute(0, 3, 1, 2)
        first, second, last = self.spatial_convs
        return last(nn.functional.gelu(second(nn.functional.gelu(first(x))))).tanh()


class AppearanceAttention(nn.Module):
    """Has projections of its own: with the block's, it would equal the synergistic attention."""

    def __init__(self, width: int, heads: int, operations: Any) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = operations.Linear(width, width, bias=False)
        self.to_k = operations.Linear(width, width, bias=False)
        self.to_v = operations.Linear(width, width, bias=False)
        self.to_out = nn.Sequential(operations.Linear(width, width))

    def forward(self, target: Tensor, joint: Tensor, kernel: Callable[..., Tensor]) -> Tensor:
        return self.to_out(kernel(self.to_q(target), self.to_k(joint), self.to_v(joint), self.heads))


class AttentionFusion(nn.Module):
    def __init__(self, width: int, heads: int, config: GenieConfig, operations: Any = nn) -> None:
        super().__init__()
        self.arsm = ResidualScaling(width, operations) if config.arsm else None
        self.appearance = AppearanceAttention(width, heads, operations) if config.paf else None
        if config.paf:
            # β, γ, λ. While the appearance attention is a copy, these equal the baseline's equal weights.
            self.mix = nn.Parameter(torch.tensor([0.5, 0.25, 0.25]))

    def forward(
        self,
        target: Tensor,
        structural: Tensor,
        reference: Tensor,
        grid: tuple[int, int],
        attention: Attention,
        kernel: Callable[..., Tensor] = compute_attention,
        *,
        arsm: bool = True,
        paf: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Eq. 4's output [B, N, C], and ARSM's alpha if it ran.

        `target` and `reference` are the two UNets' normalised features, `attention` is the block's self-attention and
        `structural` its result on the target alone.
        """
        alpha = None
        if arsm and self.arsm:
            alpha = self.arsm(target, reference, grid)
            reference = reference * (1 + alpha.flatten(2).mT)
        joint = torch.cat([target, reference], 1)
        # The paper attends from every row of `joint`, but only the target's rows are used.
        synergistic = attention(target, joint)
        if not (paf and self.appearance):
            return (structural + synergistic) / 2, alpha
        beta, gamma, lambda_ = self.mix.to(structural)
        return beta * structural + gamma * synergistic + lambda_ * self.appearance(target, joint, kernel), alpha


def build_fusion_blocks(config: ModelConfig, operations: Any = nn) -> nn.ModuleList:
    """Build one `AttentionFusion` per fusion site."""
    assert config.genie
    return nn.ModuleList(
        AttentionFusion(site.width, config.sd_unet.get_head_count(site.width), config.genie, operations)
        for site in list_fusion_sites(config.sd_unet)
    )
