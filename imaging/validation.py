"""Converts the tensor layouts, types and batches that callers pass to the one form that the package uses."""

import torch
from torch import Tensor

from .filters import resize_bilinear

_INTEGER_MAXIMA = {torch.uint8: 255, torch.uint16: 65535}


def normalize_image(image: Tensor) -> Tensor:
    """One image ([H,W], [H,W,C] or [1,H,W,C]; uint8, uint16 or float) as float32 [H,W,3 or 4] on the CPU.

    The result may share memory with `image`.
    """
    if image.ndim == 4 and len(image) == 1:
        image = image[0]
    if image.ndim == 2:
        image = image[..., None]
    if image.ndim != 3 or not 1 <= image.shape[2] <= 4 or not image.numel():
        raise ValueError(f"Expected one image as [height, width, 1 to 4 channels], got {list(image.shape)}.")
    values = image.detach().cpu().float()
    if image.dtype in _INTEGER_MAXIMA:
        values.div_(_INTEGER_MAXIMA[image.dtype])
    if values.shape[2] < 3:
        values = values[..., [0, 0, 0, 1][: values.shape[2] + 2]]
    return values


def to_mask_batch(mask: Tensor) -> Tensor:
    """A view [B,H,W] of masks given as [B,H,W], [B,1,H,W], [B,H,W,1] or [H,W]."""
    if mask.ndim == 4 and 1 in (mask.shape[1], mask.shape[3]):
        mask = mask[:, 0] if mask.shape[1] == 1 else mask[..., 0]
    if mask.ndim not in (2, 3) or not mask.numel():
        raise ValueError(f"Expected a mask as [height, width] or [batch, height, width], got {list(mask.shape)}.")
    return mask if mask.ndim == 3 else mask[None]


def to_2d_mask(mask: Tensor) -> Tensor:
    """One mask in any layout and type as float32 [H,W] in 0..1 on the CPU. The result may share memory with `mask`."""
    has_channel_axis = mask.ndim == 3 and len(mask) > 1 and mask.shape[2] == 1
    batch = to_mask_batch(mask[..., 0] if has_channel_axis else mask)
    if len(batch) != 1:
        raise ValueError(f"Expected one mask, got shape {list(mask.shape)}. Pass several masks as a list.")
    values = batch[0].detach().cpu().float()
    minimum, maximum = values.aminmax()
    if not (minimum.isfinite() and maximum.isfinite()):
        raise ValueError("The mask contains NaN or infinity. Check the node or model that made it.")
    # Negative values are logits or resampling overshoot. Otherwise, values of 2 and more are 8 or 16-bit levels.
    if minimum >= 0 and maximum >= 2:
        return (values / (255 if maximum < 256 else 65535)).clamp_(max=1)
    return values.clamp(0, 1) if minimum < 0 or maximum > 1 else values


def resize_mask(mask: Tensor, height: int, width: int) -> Tensor:
    """Resize `mask` [h,w] to the image's `height` and `width`. Raises ValueError if the aspect ratios differ."""
    mask_height, mask_width = mask.shape
    if (mask_height, mask_width) == (height, width):
        return mask

    def has_image_aspect(row_count: int, column_count: int) -> bool:
        # Either size may be the other one, scaled and rounded to whole pixels.
        return abs(row_count * width - column_count * height) <= max(height, width, row_count, column_count)

    if has_image_aspect(mask_height, mask_width):
        return resize_bilinear(mask, height, width)
    if has_image_aspect(mask_width, mask_height):
        remedy = "One is rotated: rotate the mask to match."
    else:
        remedy = "Use the mask of this image."
    raise ValueError(
        f"The mask is {mask_width}×{mask_height} but the image is {width}×{height}, another aspect ratio. {remedy}"
    )


def split_batches(images: dict[str, Tensor], masks: dict[str, Tensor | None]) -> list[dict[str, Tensor]]:
    """Split named batches into items, each a dict with the same names. Masks that are None are omitted.

    Images are [B,H,W,C] or [H,W,C]. A batch of one is broadcast. Items are views ([H,W,C] and [H,W]), so that a long
    batch is converted one item at a time.
    """
    batches = {name: image if image.ndim == 4 else image[None] for name, image in images.items()}
    batches |= {name: to_mask_batch(mask) for name, mask in masks.items() if mask is not None}
    item_count = max(map(len, batches.values()))
    if any(len(batch) not in (1, item_count) for batch in batches.values()):
        counts = ", ".join(f"{name} has {len(batch)}" for name, batch in batches.items())
        raise ValueError(f"The batch sizes differ: {counts}. Give each input the same number of items, or one.")
    return [{name: batch[index % len(batch)] for name, batch in batches.items()} for index in range(item_count)]
