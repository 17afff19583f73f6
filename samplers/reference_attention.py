"""Prepares GENIE's reference image, and fuses its features into the conditional rows of a batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..imaging import MaskPolarity, prepare_reference_cutout
from ..imaging.color import apply_diverging_colormap
from ..imaging.cutouts import frame_on_white
from ..models.constants import get_constant
from ..models.genie.attention_fusion import Attention
from ..models.genie.sites import get_token_grid
from ..models.vision_transformer import compute_attention
from .guidance import repeat_to_batch_size


def crop_reference(reference: Tensor, mask: Tensor | None = None, mask_marks: MaskPolarity = "auto") -> Tensor:
    """The reference [H, W, C] as [1, 3, h, w]; with a mask [H, W] or an alpha channel, its object on white."""
    return frame_on_white(prepare_reference_cutout(reference, mask, mask_marks)).movedim(-1, 0)[None]


def letterbox_images(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Fit [B, 3, H, W] into `size` (h, w) on white, keeping the aspect ratio."""
    scale = min(target / source for target, source in zip(size, images.shape[-2:], strict=True))
    fitted_size = [max(1, round(length * scale)) for length in images.shape[-2:]]
    images = F.interpolate(images, fitted_size, mode="bicubic", antialias=True).clamp(0, 1)
    pad_y = size[0] - fitted_size[0]
    pad_x = size[1] - fitted_size[1]
    return F.pad(images, (pad_x // 2, pad_x - pad_x // 2, pad_y // 2, pad_y - pad_y // 2), value=1)


@dataclass(frozen=True)
class FusionOptions:
    """The weight of the reference, and which of GENIE's modules are enabled (Table 2)."""

    strength: float = 1.0
    sam: bool = True
    arsm: bool = True
    paf: bool = True


@dataclass(frozen=True)
class FusionPass:
    """One forward pass of the target UNet. Rows other than `rows` are unconditional, and are not fused."""

    blocks: nn.ModuleList
    reference_features: list[Tensor]  # the reference UNet's features at each site; one row serves a whole batch
    rows: list[int]
    latent_size: tuple[int, int]
    patch: int
    options: FusionOptions
    scale_maps: list[Tensor] | None = None  # if given, ARSM's maps are appended to it

    def fuse_reference(
        self,
        site: int,
        target: Tensor,
        structural: Tensor,
        attention: Attention,
        kernel: Callable[..., Tensor] = compute_attention,
    ) -> Tensor:
        """The self-attention output `structural` [B, N, C] of one site, with the reference fused in."""
        rows = get_constant(tuple(self.rows), target.device, torch.long)
        features = repeat_to_batch_size(self.reference_features[site], len(rows)).expand(len(rows), -1, -1)
        conditional = structural[rows]
        grid = get_token_grid(target.shape[1], self.latent_size, self.patch)
        fused, scale_map = self.blocks[site](
            target[rows],
            conditional,
            features.to(target),
            grid,
            attention,
            kernel,
            arsm=self.options.arsm,
            paf=self.options.paf,
        )
        if self.scale_maps is not None and scale_map is not None:
            self.scale_maps.append(scale_map)
        return structural.index_copy(0, rows, conditional.lerp(fused, self.options.strength))


def render_scale_map(scale_maps: list[Tensor], size: tuple[int, ...]) -> Tensor:
    """ARSM's maps, averaged over the sites, as images [B, H, W, 3]: red amplifies the reference, blue suppresses it."""
    resized = [F.interpolate(scale_map.float(), size, mode="bilinear") for scale_map in scale_maps]
    mean_map = torch.stack(resized).mean(0).cpu().movedim(1, -1)
    return apply_diverging_colormap(mean_map / mean_map.abs().amax((1, 2), keepdim=True).clamp(min=1e-6))
