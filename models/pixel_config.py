"""The shapes of the pixel-space CrimEdit model: its denoiser and its effect detector."""

from dataclasses import dataclass
from typing import ClassVar

MAX_LAYER_COUNT = 64
MAX_WIDTH = 4096
LATENT_SCALE = 1 / 8
"""The latent is `(2 * image - 1) * LATENT_SCALE`.

At 256 px a shadow shows through noise of up to 40 times the pixel range's half-width. The scale lets Stable
Diffusion's schedule, which ends at 14.6, reach 117.
"""


@dataclass(frozen=True, kw_only=True)
class PixelUNetConfig:
    """The defaults are the bundled model's. Its detector's backbone is the first nine layers of DINOv2 ViT-S/14."""

    architecture: ClassVar[str] = "pixel_unet"
    latent_scale: ClassVar[float] = LATENT_SCALE

    widths: tuple[int, ...] = (48, 96, 192, 384)  # at 1/2, 1/4, 1/8 and 1/16 resolution
    depths: tuple[int, ...] = (1, 2, 2, 6)  # convolutional blocks per level; the last is transformer blocks
    context_dim: int = 32
    detector_depth: int = 4
    backbone_width: int = 384
    backbone_layers: int = 9

    def __post_init__(self) -> None:
        if len(self.widths) != 4 or len(self.depths) != 4:
            raise ValueError(f"widths and depths must have 4 entries, got {self.widths} and {self.depths}")
        layer_counts = (*self.depths, self.detector_depth, self.backbone_layers)
        channel_counts = (*self.widths, self.context_dim, self.backbone_width)
        if not all(0 < count <= MAX_LAYER_COUNT for count in layer_counts):
            raise ValueError(f"depths and layer counts must be in [1, {MAX_LAYER_COUNT}], got {layer_counts}")
        if not all(0 < count <= MAX_WIDTH for count in channel_counts):
            raise ValueError(f"widths must be in [1, {MAX_WIDTH}], got {channel_counts}")
        if self.widths[-1] % 64 or self.backbone_width % 64:
            raise ValueError(
                "widths[-1] and backbone_width must be multiples of 64, "
                f"got {self.widths[-1]} and {self.backbone_width}"
            )
        if self.backbone_layers < 3 or self.context_dim < 14:
            raise ValueError(
                f"backbone_layers must be at least 3 and context_dim at least 14, "
                f"got {self.backbone_layers} and {self.context_dim}"
            )
