"""Converts ComfyUI's IMAGE and MASK batches to the conditioning of one sampler run."""

from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...imaging import normalize_image, normalize_mask, split_batches
from ...imaging.validation import to_mask_batch
from ...models.config import ModelConfig
from ...samplers.conditioning import dilate_mask, prepare_conditioning, prepare_masks
from .backend import ComfyUIBackend


def prepare_mask_batches(
    config: ModelConfig | None, remove: Tensor | None, insert: Tensor | None, images: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return images [B, 3, H, W] and binary masks [B, 1, H, W] of one batch size and one image size.

    An empty mask counts as not given, unless both are empty. Without `images`, the largest mask sets the size.
    Without `config`, for a model from another loader, the masks are neither padded nor dilated.
    """
    masks = {name: mask for name, mask in (("remove_mask", remove), ("insert_mask", insert)) if mask is not None}
    if not masks:
        raise ValueError("Connect remove_mask, insert_mask or both.")
    masks = {name: mask for name, mask in masks.items() if mask.any()} or dict([next(iter(masks.items()))])
    if images is None:
        images = torch.zeros(1).expand(1, *max(to_mask_batch(mask).shape[-2:] for mask in masks.values()), 3)
    items = split_batches({"image": images}, {**masks})
    rgb_images = torch.stack([normalize_image(item["image"])[..., :3] for item in items])

    def stack_masks(name: str) -> Tensor | None:
        if name not in masks:
            return None
        return dilate_mask(torch.stack([normalize_mask(item[name], rgb_images[0]) for item in items])[:, None])

    remove = stack_masks("remove_mask")
    insert = stack_masks("insert_mask")
    if config:
        remove, insert = prepare_masks(config, remove, insert)
    return rgb_images.movedim(-1, 1), remove, insert


def prepare_batch_conditioning(
    backend: ComfyUIBackend,
    images: Tensor,
    remove: Tensor | None,
    insert: Tensor | None = None,
    shape_control: bool | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """Return the UNet's conditioning channels and the initial LATENT, on the host's intermediate device.

    The LATENT has no noise mask, which would keep the old shadow.
    """
    batches = prepare_mask_batches(backend.config, remove, insert, images)
    conditioning = prepare_conditioning(backend, *batches, shape_control=shape_control)
    device = comfy.model_management.intermediate_device()
    samples = backend.model.model.process_latent_out(conditioning.initial_latent)
    return conditioning.concat_latent.to(device), {"samples": samples.to(device)}
