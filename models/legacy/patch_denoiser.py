"""Runs a small UNet on pixel patches. Its output heads parameterize an edit of the conditioning image."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..constants import get_constant
from ..denoiser import Denoiser, DenoiserOutput, UNetCall
from ..noise_schedule import timestep_to_sigma
from .config import PatchUNetConfig
from .geometry_features import GeometryFeatures, LightFeatures, compute_log_ratio, pad_to_patches, upsample_heads
from .light_estimator import LightEstimator
from .mask_geometry import MaskGeometry, blur_image, fill_holes
from .refiner import Refiner

IMAGE_CHANNELS = 3
PIXEL_FEATURE_COUNT = 10
PIXEL_HEAD_COUNT = 6
COORDINATE_COUNT = 2
BAND_STDS = (0.02, 0.05, 0.1) * 2  # prior error of three frequency bands, for luminance and for color


def _get_head_counts(config: PatchUNetConfig) -> list[int]:
    return [
        PIXEL_HEAD_COUNT * config.patch_size**2,
        GeometryFeatures.HEAD_COUNT if config.use_geometry else 0,
        LightFeatures.HEAD_COUNT if config.use_light_estimator else 0,
        len(BAND_STDS) if config.use_wiener_skip else 0,
    ]


def _patchify_input(x: Tensor, patch_size: int, *patch_features: Tensor) -> Tensor:
    """Fold pixels into patches, and append the patches' coordinates and `patch_features`."""
    x = F.pixel_unshuffle(pad_to_patches(x, patch_size), patch_size)
    axes = [torch.linspace(-1.5, 1.5, size, device=x.device, dtype=x.dtype) for size in x.shape[-2:]]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij")).expand(len(x), -1, -1, -1)
    channels = [x, coordinates, *(features.to(x) for features in patch_features)]
    return torch.cat(channels, 1).contiguous(memory_format=torch.channels_last)


def _apply_wiener_skip(prediction: Tensor, noisy: Tensor, sigma: Tensor, uncertainty: Tensor) -> Tensor:
    """Add the Wiener-filtered difference to `noisy`, so that the result tends to `noisy` as sigma tends to 0.

    `uncertainty` [B, 6, H, W] is the UNet's estimate of its own error in each band, relative to `BAND_STDS`.
    """
    residual = noisy - prediction
    smooth = blur_image(residual, 1)
    coarse = blur_image(residual, 2.5)
    band_stds = get_constant(BAND_STDS, uncertainty.device).view(-1, 1, 1)
    gains = (4 * uncertainty + 2 * (band_stds / sigma).log()).sigmoid().split(1, 1)
    bands = (residual - smooth, smooth - coarse, coarse)
    for band, gray_gain, color_gain in zip(bands, gains[:3], gains[3:], strict=True):
        prediction = prediction + color_gain * band + (gray_gain - color_gain) * band.mean(1, keepdim=True)
    return prediction


class PatchDenoiser(Denoiser):
    """Predicts x0 [B, 3, H, W] in -1..1 from x [B, 7, H, W]: noisy image, mask and conditioning image.

    With `in_channels` 3 it is GENIE's reference UNet, which takes a clean image and is run for its features only.
    """

    def __init__(self, config: PatchUNetConfig, operations: Any = nn) -> None:
        super().__init__(config, operations)
        self.light = LightEstimator(operations) if config.use_light_estimator else None
        self.retoucher = Refiner(operations) if config.use_refiner else None

    @staticmethod
    def get_unet_channels(config: PatchUNetConfig) -> tuple[int, int]:
        pixel_features = IMAGE_CHANNELS if config.in_channels == IMAGE_CHANNELS else PIXEL_FEATURE_COUNT
        in_channels = pixel_features * config.patch_size**2 + COORDINATE_COUNT
        in_channels += GeometryFeatures.FEATURE_COUNT if config.use_geometry else 0
        in_channels += LightFeatures.FEATURE_COUNT if config.use_light_estimator else 0
        return in_channels, sum(_get_head_counts(config))

    @staticmethod
    def get_part_names(config: PatchUNetConfig) -> list[str]:
        enabled = {"light": config.use_light_estimator, "retoucher": config.use_refiner}
        return [name for name in enabled if enabled[name]]

    def forward(self, run_unet: UNetCall, x: Tensor, timestep: Tensor) -> DenoiserOutput:
        if self.config.in_channels == IMAGE_CHANNELS:
            return DenoiserOutput(run_unet(_patchify_input(x * 2, self.config.patch_size)))
        prediction = self._predict_image(run_unet, x, timestep)
        if self.config.flip_average and not self.training:
            prediction = (prediction + self._predict_image(run_unet, x.flip(3), timestep).flip(3)) / 2
        return DenoiserOutput(prediction)

    def _predict_image(self, run_unet: UNetCall, x: Tensor, timestep: Tensor) -> Tensor:
        """The pixel heads are a weight for the hole's interpolation, a gain, a median color blend and an offset."""
        config = self.config
        patch_size = config.patch_size
        noisy, mask, image = x.float().split([3, 1, 3], 1)
        geometry = MaskGeometry.from_mask(mask) if config.use_geometry or self.light else None
        light = self.light(image, geometry) if self.light else None
        with torch.autocast(x.device.type, enabled=False):
            sigma = timestep_to_sigma(timestep)
            noisy = noisy * (1 + sigma**2).sqrt()
            change = (noisy - image) / (1 + sigma**2)  # Wiener scaling, so that strong noise does not dominate
            filled = fill_holes(image, 1 - mask)
            median_color = filled.flatten(2).median(2).values[..., None, None]
            features = torch.cat([change, mask * 2, image * 1.5, compute_log_ratio(filled, median_color) * 3], 1)
            geometry_features = light_features = None
            if geometry and light:
                geometry = geometry.with_base_offset(light.base_offset)
                light_features = LightFeatures(light, geometry, patch_size)
            if geometry and config.use_geometry:
                geometry_features = GeometryFeatures(image, geometry, patch_size)
            patch_features = geometry_features.compute_features(filled) if geometry_features else []
            patch_features += light_features.compute_features() if light_features else []
        output = run_unet(_patchify_input(features.to(x.dtype), patch_size, *patch_features)).float()
        with torch.autocast(x.device.type, enabled=False):
            pixel_heads, geometry_heads, light_heads, uncertainty = output.split(_get_head_counts(config), 1)
            pixel_heads = F.pixel_shuffle(pixel_heads, patch_size)[..., : x.shape[-2], : x.shape[-1]]
            fill, gain, blend, offset = pixel_heads.split([1, 1, 1, 3], 1)
            fill_weight = (9 * fill).sigmoid() if config.use_geometry else 0.5 + fill
            base = image + mask * fill_weight * (filled - image)
            relit = (base + 1) * (0.5 * gain).clamp(max=3).exp() - 1
            prediction = torch.lerp(relit, median_color, blend) + 0.3 * offset
            if light_features:
                prediction = light_features.apply_heads(prediction, light_heads)
            if geometry_features:
                prediction = geometry_features.apply_heads(prediction, geometry_heads)
        if self.retoucher:
            prediction = self.retoucher(image, mask, prediction)
        if not config.use_wiener_skip:
            return prediction
        with torch.autocast(x.device.type, enabled=False):
            return _apply_wiener_skip(prediction, noisy, sigma, upsample_heads(uncertainty, patch_size, prediction))
