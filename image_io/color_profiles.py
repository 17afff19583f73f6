"""ICC profiles, through Little CMS."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

SRGB_CHROMATICITIES = (0.3127, 0.3290, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
"""x and y of white, red, green and blue, in the order of PNG's cHRM chunk."""


def create_profile(chromaticities: Sequence[float], gamma: float | None, *, is_grayscale: bool = False) -> bytes:
    """Build a profile that decodes with the exponent `gamma`, or with sRGB's curve if that is None."""
    from imagecodecs import cms_profile

    return bytes(
        cms_profile(
            "gray" if is_grayscale else "rgb",
            whitepoint=chromaticities[:2],
            primaries=None if is_grayscale else chromaticities[2:],
            transferfunction=None if gamma else "srgb",
            gamma=gamma,
        )
    )


def create_adobe_rgb_profile() -> bytes:
    from imagecodecs import cms_profile

    return bytes(cms_profile("adobergb"))


def convert_profile(pixels: Tensor, source_profile: bytes | None, target_profile: bytes | None) -> Tensor:
    """Convert float or uint8 `pixels` [H,W,3 or 4] between RGB profiles. None means sRGB. Alpha is kept."""
    if source_profile == target_profile:
        return pixels
    from imagecodecs import CmsError, cms_profile, cms_transform

    result = pixels.cpu() / 255 if pixels.dtype == torch.uint8 else pixels.to("cpu", torch.float32, copy=True)
    srgb_profile = cms_profile("srgb")
    try:
        color = cms_transform(
            np.ascontiguousarray(result[..., :3].numpy()),
            source_profile or srgb_profile,
            target_profile or srgb_profile,
            colorspace="rgb",
            outcolorspace="rgb",
            intent="relative_colorimetric",
        )
    except CmsError as error:
        raise ValueError(f"Cannot convert between the images' ICC profiles: one is damaged ({error}).") from error
    result[..., :3] = torch.from_numpy(color).clamp_(0, 1)
    return result
