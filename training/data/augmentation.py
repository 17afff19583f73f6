"""Converts counterfactual pairs to removal and insertion examples (CrimEdit, section 3.2)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from kornia.enhance import jpeg_codec_differentiable
from torch import Tensor

from ...samplers.conditioning import dilate_mask
from ..config import AugmentationConfig
from .pairs import CounterfactualPair
from .random_fields import blur_image, sample_spectral_noise
from .seeded_random import SeededRandom

SHADOW_STRENGTH_RANGE = (0.1, 0.45)
MAX_PADDING_FRACTION = 0.2  # of the image's side, at each of two opposite borders


class EditExample(NamedTuple):
    image: Tensor  # [3, H, W]: the conditioning image
    mask: Tensor  # [1, H, W]
    target: Tensor  # [3, H, W]


def perturb_colors(image: Tensor, rng: SeededRandom, std: float) -> Tensor:
    """The paper's C: an intensity scaling, or a correlated color transform.

    The paper does not define the latter. Here it is a random 3×3 matrix near the identity, which mixes the channels.
    """
    if rng.sample_bernoulli(0.5):
        return (image * (std * rng.sample_normal(1)).exp()).clamp(0, 1)
    matrix = torch.eye(3) + std / 2 * rng.sample_normal(3, 3)
    return torch.einsum("oc,chw->ohw", matrix, image).clamp(0, 1)


def _resize_field(field: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(field[None, None], size, mode="bilinear")[0]


def sample_local_shadow(rng: SeededRandom, size: tuple[int, ...]) -> Tensor:
    """Eq. 2 as a factor [1, H, W]: below 1 inside a randomly shaped, blurred region, and 1 outside."""
    region = sample_spectral_noise(rng, 64, 3) > rng.uniform(0, 0.8)
    soft_region = blur_image(region.float(), rng.uniform(0.7, 4))
    return 1 - _resize_field(soft_region, size) * rng.uniform(*SHADOW_STRENGTH_RANGE)


def make_removal_example(pair: CounterfactualPair, rng: SeededRandom, config: AugmentationConfig) -> EditExample:
    image = pair.image
    mask = pair.mask
    height, width = mask.shape[-2:]
    if rng.sample_bernoulli(config.second_object_probability):
        dy = round(rng.uniform(-0.2, 0.2) * height)
        dx = round(rng.uniform(-0.5, 0.5) * width)
        shifted_image, shifted_mask = F.pad(torch.cat([image, mask]), (dx, -dx, dy, -dy)).split([3, 1])
        image = torch.lerp(image, shifted_image, shifted_mask)
        mask = torch.maximum(mask, shifted_mask)
    mask = dilate_mask(mask[None], rng.randint(0, config.max_dilation))[0]
    if rng.sample_bernoulli(config.loose_mask_probability):
        threshold = 0.15 * (0.7 * _resize_field(sample_spectral_noise(rng, 16, 2), (height, width))).exp()
        brush_mask = blur_image(mask, width * rng.uniform(0.015, 0.04)) > threshold
        mask = torch.maximum(mask, brush_mask.float())
    return EditExample(image, mask, pair.background)


def make_insertion_example(pair: CounterfactualPair, rng: SeededRandom, config: AugmentationConfig) -> EditExample:
    has_shadow = rng.sample_bernoulli(config.shadow_probability)
    shadow = sample_local_shadow(rng, pair.mask.shape[-2:]) if has_shadow else 1
    pasted_object = perturb_colors(pair.image, rng, config.color_error_std)
    image = torch.lerp(pair.background * shadow, pasted_object, pair.mask)
    return EditExample(image, dilate_mask(pair.mask[None], 0)[0], pair.image * shadow)


def _replicate_borders(images: Tensor, mask: Tensor, rng: SeededRandom) -> tuple[Tensor, Tensor]:
    """Imitate a window that extends past its photo, without covering the mask [1, H, W]."""
    dim, other_dim = rng.choice([(-2, -1), (-2, -1), (-1, -2)])
    length = mask.shape[dim]
    max_padding = int(MAX_PADDING_FRACTION * length)
    masked_indices = mask[0].any(other_dim).nonzero()[:, 0].tolist() or [0, length - 1]
    first = min(rng.randint(0, max_padding), masked_indices[0])
    last = max(length - 1 - rng.randint(0, max_padding), masked_indices[-1])
    indices = torch.arange(length).clamp(first, last)
    return images.index_select(dim, indices), mask.index_select(dim, indices)


def apply_camera_augmentation(example: EditExample, rng: SeededRandom) -> EditExample:
    """Apply the same random tone curve, blur, noise, JPEG compression and padding to the image and the target."""
    images = torch.stack([example.image, example.target])
    mask = example.mask
    if rng.sample_bernoulli(0.4):
        images = images[:, rng.sample(range(3), 3)]
    images = (images * rng.sample_log_uniform(0.85, 1.12)).clamp(0, 1)
    images = images.lerp(images * images * (3 - 2 * images), rng.uniform(-0.2, 0.5))
    if rng.sample_bernoulli(0.1):
        images = blur_image(images, rng.uniform(0.35, 0.6))
    if rng.sample_bernoulli(0.1):
        images = images + rng.uniform(0, 0.015) * rng.sample_normal(*example.image.shape)
    images = images.clamp(0, 1)
    if rng.sample_bernoulli(0.05):
        images = jpeg_codec_differentiable(images, torch.tensor([rng.uniform(75, 95)])).clamp(0, 1)
    if rng.sample_bernoulli(0.2):
        images, mask = _replicate_borders(images, mask, rng)
    return EditExample(images[0], mask, images[1])
