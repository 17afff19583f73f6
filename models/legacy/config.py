"""Configuration of the `patch_unet` architecture."""

from dataclasses import dataclass
from typing import ClassVar

from ..config import UNetConfig, check_range


@dataclass(frozen=True, kw_only=True)
class PatchUNetConfig(UNetConfig):
    """A small Stable Diffusion UNet on pixel patches. The channel counts are those of the whole denoiser."""

    architecture: ClassVar[str] = "patch_unet"

    patch_size: int
    use_geometry: bool = False  # add the shadow and reflection features that follow from the mask
    use_light_estimator: bool = False  # add the shadow that the estimated light casts
    use_wiener_skip: bool = False  # blend the noisy input into the output with a learned per-band Wiener gain
    flip_average: bool = False  # in eval mode, average with the horizontally flipped prediction
    use_refiner: bool = False  # correct the prediction with a second network

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1, 16, patch_size=self.patch_size)
