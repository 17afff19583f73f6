"""The training pairs that datasets and generators yield. Images are float in 0..1, channels first."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class CounterfactualPair:
    """An image with an object and the same image without it: the CrimEdit paper's (I_o, I_b, m)."""

    image: Tensor  # [3, H, W]
    background: Tensor  # [3, H, W]
    mask: Tensor  # [1, H, W]


@dataclass(frozen=True, kw_only=True)
class ReferencePair:
    """An image, the region to repaint, and another image of that region's content."""

    image: Tensor  # [3, H, W]
    mask: Tensor  # [1, H, W]
    reference: Tensor  # [3, H, W]
