"""Per-patch input features of the UNet, and the image operations that its per-patch output heads control."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .light_estimator import LightEstimate, compute_shadow_probability
from .mask_geometry import SHADOW_PROJECTIONS, MaskGeometry, blur_image, fill_holes, fill_rows

BLACK_LEVEL = -1.15  # below the darkest value, so that ratios stay finite


def pad_to_patches(x: Tensor, patch_size: int) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % patch_size, 0, -x.shape[-2] % patch_size), mode="replicate")


def compute_log_ratio(image: Tensor, reference: Tensor) -> Tensor:
    """As a ratio, a shadow is independent of the floor's albedo."""
    return ((image - BLACK_LEVEL) / (reference - BLACK_LEVEL)).clamp(min=0.01).log()


def upsample_heads(heads: Tensor, patch_size: int, image: Tensor) -> Tensor:
    """Interpolate per-patch values to the size of `image`."""
    return F.interpolate(heads, scale_factor=patch_size, mode="bilinear")[..., : image.shape[2], : image.shape[3]]


def _pool_patches(maps: Tensor, patch_size: int) -> Tensor:
    return F.avg_pool2d(pad_to_patches(maps, patch_size), patch_size)


def _pool_quadrants(maps: Tensor, patch_size: int) -> Tensor:
    """Return four values of each map per patch."""
    return F.pixel_unshuffle(F.avg_pool2d(pad_to_patches(maps, patch_size), patch_size // 2), 2)


class LightFeatures:
    """The estimated light's shadow in three forms: sharp, soft, and under the mask's edge."""

    FEATURE_COUNT = 8
    HEAD_COUNT = 3

    def __init__(self, light: LightEstimate, geometry: MaskGeometry, patch_size: int) -> None:
        self.light = light
        self.patch_size = patch_size
        self.probability = compute_shadow_probability(geometry, light)
        mask = geometry.mask
        opacity = light.opacity.clamp(0.1, 0.8).view(-1, 1, 1, 1)
        sharp = (1 - opacity * blur_image(self.probability, 0.5)).log()
        soft = (1 - opacity * blur_image(self.probability, 1.6)).log()
        self.log_gains = torch.cat([sharp * (1 - mask), soft * (1 - mask), sharp * mask * blur_image(1 - mask, 0.7)], 1)

    def compute_features(self) -> list[Tensor]:
        shadow = _pool_quadrants(3 * self.probability, self.patch_size)
        scalars = torch.stack([self.light.opacity, self.light.softness, self.light.gloss, self.light.pitch], 1)
        return [shadow, (3 * scalars - 1)[..., None, None].expand_as(shadow)]

    def apply_heads(self, prediction: Tensor, heads: Tensor) -> Tensor:
        log_gain = (upsample_heads(heads, self.patch_size, prediction) * self.log_gains).sum(1, keepdim=True)
        return (prediction + 1) * log_gain.clamp(max=3).exp() - 1


class GeometryFeatures:
    """The object's projected silhouette, its reflection, and two interpolations of its hole."""

    FEATURE_COUNT = 14
    AMOUNT_COUNT = 7
    HEAD_COUNT = AMOUNT_COUNT + len(SHADOW_PROJECTIONS)

    def __init__(self, image: Tensor, geometry: MaskGeometry, patch_size: int) -> None:
        self.image = image
        self.mask = geometry.mask
        self.patch_size = patch_size
        self.geometry = geometry
        self.reflection, self.coverage = geometry.render_reflection(image).split(3, 1)

    def compute_features(self, filled: Tensor) -> list[Tensor]:
        row_contrast = compute_log_ratio(fill_rows(filled, 1 - self.mask), filled).mean(1, keepdim=True)
        reflection = (self.reflection - self.coverage * filled).mean(1, keepdim=True)
        maps = torch.cat([2 * self.coverage, 3 * reflection, 6 * row_contrast], 1)
        return [_pool_quadrants(maps, self.patch_size), _pool_patches(self.geometry.compute_offsets(), self.patch_size)]

    def apply_heads(self, prediction: Tensor, heads: Tensor) -> Tensor:
        amounts = upsample_heads(heads[:, : self.AMOUNT_COUNT], self.patch_size, prediction)
        shade, gloss, row_weight, hole_weight, change_weight, tone_weight = amounts.split([2, 1, 1, 1, 1, 1], 1)
        # The projection logits are averaged over the mask, so that the object has one shadow.
        coverage = _pool_patches(self.mask, self.patch_size)
        logits = (heads[:, self.AMOUNT_COUNT :] * coverage).sum((2, 3)) / coverage.sum((2, 3)).clamp(min=1e-3)
        log_gain = (shade * self.geometry.render_shadows(logits.softmax(1))).sum(1, keepdim=True)
        prediction = (prediction + 1) * log_gain.clamp(max=3).exp() - 1
        prediction = prediction + gloss * (self.reflection - self.coverage * prediction)

        # Changed pixels are matched to an interpolation of the unchanged ones, which removes residual shadows.
        change = compute_log_ratio(prediction.detach(), self.image).abs().mean(1, keepdim=True) * (1 - self.mask)
        changed = (blur_image(change, 0.8) / 0.08).square().clamp(max=1) * (1 - self.mask)
        known = 1 - self.mask - changed
        smooth = fill_holes(prediction, known)
        rows = fill_rows(prediction, (known > 0.5).float())
        residual = smooth + row_weight * (rows - smooth) - prediction
        tone = blur_image(residual * changed, 2.5) / blur_image(changed, 2.5).clamp(min=0.05)
        return (
            prediction + (hole_weight * self.mask + change_weight * changed) * residual + tone_weight * changed * tone
        )
