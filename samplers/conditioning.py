"""The channels that an inpainting UNet receives beside its noisy latent. Shared by training and both backends."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.config import InferenceConfig, ModelConfig
from ..models.effect_detector import Detection


@dataclass(frozen=True)
class Conditioning:
    """Latents are [B, C, h, w], at the UNet's scale."""

    concat_latent: Tensor  # concatenated to the noisy latent
    initial_latent: Tensor  # the initial noise is added to it
    light: Tensor | None = None  # [B, LIGHT_WIDTH], for a pixel_unet's context; None lets the model infer it


class ConditioningEncoder(Protocol):
    """The part of a backend that encodes its input. Images are [B, 3, H, W] in 0..1, on the CPU."""

    @property
    def config(self) -> ModelConfig: ...

    def encode_images(self, images: Tensor) -> Tensor: ...

    def encode_depth(self, images: Tensor, shape_control: bool) -> Tensor:
        """The last four input channels of a model whose config has `depth`."""
        ...

    def detect_effects(self, images: Tensor, masks: Tensor) -> Detection:
        """Run a pixel_unet's effect detector with binary `masks` [B, 1, H, W]."""
        ...


def has_effect_detector(config: ModelConfig) -> bool:
    return config.architecture == "pixel_unet"


def dilate_mask(mask: Tensor, radius: int = 0) -> Tensor:
    """Every pixel that a soft mask [B, 1, H, W] touches, dilated by `radius` pixels."""
    kernel_size = 2 * radius + 1
    dilated_rows = F.max_pool2d((mask > 0).float(), (1, kernel_size), stride=1, padding=(0, radius))
    return F.max_pool2d(dilated_rows, (kernel_size, 1), stride=1, padding=(radius, 0))


def downsample_mask(mask: Tensor, size: tuple[int, ...]) -> Tensor:
    """A mask [B, 1, H, W] on the latent grid. A cell is masked if any of its pixels is, so thin strokes survive."""
    if mask.shape[-2:] == tuple(size):
        return mask
    return F.adaptive_max_pool2d(mask, size)


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pad [B, C, H, W] at the right and the bottom by replication, so that encoding neither crops nor shifts it."""
    return F.pad(x, (0, -x.shape[-1] % multiple, 0, -x.shape[-2] % multiple), mode="replicate")


def combine_masks(*masks: Tensor | None) -> Tensor:
    """The union of the masks that are not None."""
    return torch.stack([mask for mask in masks if mask is not None]).amax(0)


def prepare_masks(
    config: ModelConfig, remove_mask: Tensor | None, insert_mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Pad and binarize soft masks [B, 1, H, W]. Only `remove_mask` is dilated, as a pasted object's mask is exact."""
    if remove_mask is not None:
        remove_mask = dilate_mask(pad_to_multiple(remove_mask, config.downscale), config.inference.dilation)
    if insert_mask is not None:
        insert_mask = dilate_mask(pad_to_multiple(insert_mask, config.downscale))
    return remove_mask, insert_mask


def apply_mask_fill(images: Tensor, mask: Tensor, inference: InferenceConfig) -> Tensor:
    """The conditioning images [B, 3, H, W]: unchanged, or with `inference.mask_fill_value` under the mask."""
    if inference.mask_fill_value is None:
        return images
    return torch.where(mask > 0, inference.mask_fill_value, images)


def build_concat_latent(mask: Tensor, latent: Tensor, inference: InferenceConfig | None = None) -> Tensor:
    """The channels that follow the noisy latent: the mask, then the conditioning image's latent."""
    size = latent.shape[-2:]
    if inference is not None and inference.mask_downsample_mode == "corner":
        latent_mask = F.interpolate(mask, size)
    else:
        latent_mask = downsample_mask(mask, size)
    return torch.cat([latent_mask.to(latent), latent], 1)


def prepare_conditioning(
    backend: ConditioningEncoder,
    images: Tensor,
    remove_mask: Tensor | None,
    insert_mask: Tensor | None,
    *,
    shape_control: bool | None = None,
    detection: Detection | None = None,
    light: Tensor | None = None,
) -> Conditioning:
    """Encode `images` [B, 3, H, W] with masks from `prepare_masks`. In a move, both branches see the masks' union.

    A model with an effect detector uses `detection` if it is given, and runs the detector otherwise.
    """
    config = backend.config
    inference = config.inference
    if shape_control and not config.depth:
        raise ValueError(
            "shape_control is on, but these weights take no depth input. Turn it off, or use weights that have one."
        )
    images = pad_to_multiple(images, config.downscale)
    mask = combine_masks(remove_mask, insert_mask)
    latent = backend.encode_images(apply_mask_fill(images, mask, inference))
    if not inference.start_from_image:
        initial_latent = torch.zeros_like(latent)
    elif inference.mask_fill_value is None:
        initial_latent = latent
    else:
        initial_latent = backend.encode_images(images)

    channels = [build_concat_latent(mask, latent, inference)]
    if config.depth:
        use_depth = inference.shape_control if shape_control is None else shape_control
        channels.append(backend.encode_depth(images, use_depth).to(latent))
    if has_effect_detector(config):
        if detection is None:
            detection = backend.detect_effects(images, mask)
        channels.append(detection.conditioning.to(latent))
    return Conditioning(concat_latent=torch.cat(channels, 1), initial_latent=initial_latent, light=light)
