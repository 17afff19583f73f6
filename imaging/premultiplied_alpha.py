"""Premultiplied RGBA, in which a patch can be filtered without the color of its transparent pixels bleeding in."""

import torch
from torch import Tensor

from .boxes import Box, Patch


def premultiply_patch(patch: Patch) -> Tensor:
    """Return the premultiplied layer [h,w,4] of `patch`."""
    alpha = patch.alpha[..., None]
    return torch.cat([patch.color[..., :3] * alpha, alpha], 2)


def unpremultiply_layer(box: Box, layer: Tensor) -> Patch:
    """Return the patch of a premultiplied `layer` [h,w,4] that covers `box`."""
    color = (layer[..., :3] / layer[..., 3:].clamp(min=1e-4)).clamp_(0, 1)
    return Patch(box, color, layer[..., 3].clamp(0, 1))
