"""Alpha compositing, and the edits of an image's alpha channel. Images are [H,W,4] with straight color."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .boxes import Box, Patch, allocate_zeros
from .filters import inpaint_push_pull, smoothstep

OPAQUE_LEVEL = 0.98
TRANSPARENT_LEVEL = 0.5 / 255
_RIM_WIDTH = 3
"""A mask may miss this many pixels of its object's rim."""


def has_transparency(image: Tensor) -> bool:
    return image.shape[2] == 4 and bool(image[..., 3].min() < 1)


def flatten_on_white(image: Tensor) -> Tensor:
    """The color [H,W,3] of `image` [H,W,3 or 4] over a white backdrop."""
    if image.shape[2] == 3:
        return image
    return torch.lerp(image.new_ones(()), image[..., :3], image[..., 3:])


def unflatten_from_white(flattened: Tensor, alpha: Tensor) -> Tensor:
    """The image [H,W,4] with opacity `alpha` [H,W] that `flatten_on_white` maps to `flattened` [H,W,3].

    Transparent pixels become black, so that nothing that was removed stays hidden in them.
    """
    alpha = alpha[..., None]
    color = ((flattened - (1 - alpha)) / alpha.clamp(min=TRANSPARENT_LEVEL)).clamp_(0, 1)
    return torch.cat([color * (alpha > 0), alpha], 2)


def composite_over(image: Tensor, patch: Patch) -> None:
    """Composite `patch` over `image` [H,W,3 or 4] in place (Porter and Duff, 1984)."""
    if patch.box.is_empty:
        return
    pixels = image[patch.box.slices]
    if image.shape[2] == 3:
        pixels.lerp_(patch.color, patch.alpha[..., None])
        return
    alpha = torch.lerp(pixels[..., 3], pixels.new_ones(()), patch.alpha)
    pixels[..., :3].lerp_(patch.color, (patch.alpha / alpha.clamp(min=1e-12))[..., None])
    pixels[..., 3] = alpha


def fill_alpha(alpha: Tensor, is_hole: Tensor) -> Tensor:
    """Continue `alpha` [h,w] into the boolean `is_hole`. Where the surroundings are binary, so is the result."""
    if is_hole.all():
        return alpha
    is_partial = (alpha > TRANSPARENT_LEVEL) & (alpha < OPAQUE_LEVEL)
    filled = inpaint_push_pull(torch.stack([alpha, is_partial.float()], 2), (~is_hole).float())
    smooth, partial_share = filled.unbind(2)
    sharpened = torch.lerp(smoothstep(smooth, 0.4, 0.6), smooth, smoothstep(partial_share, 0.3, 0.7))
    return torch.where(is_hole, sharpened, alpha)


def find_isolated_objects(alpha: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Find what belongs to the masked objects on a transparent backdrop, from `alpha` and `mask`, both [H,W].

    Returns:
        The part of `mask` that touches no other opaque content, and so needs no inpainting.
        The boolean area to clear: that part, its rim, and the translucent shadows and reflections of all the masked
        objects. A translucent pixel belongs to the nearest opaque one.
    """
    isolated_mask = allocate_zeros(*mask.shape)
    is_cleared = torch.zeros(mask.shape, dtype=torch.bool)
    if not ((alpha <= TRANSPARENT_LEVEL) & (mask == 0)).any():
        return isolated_mask, is_cleared
    box = (Box.from_mask(alpha, TRANSPARENT_LEVEL) | Box.from_mask(mask)).expand_by(1) & Box.from_image(mask)
    opacity = alpha[box.slices].numpy()
    is_visible = opacity > TRANSPARENT_LEVEL
    is_object = ndimage.maximum_filter(mask[box.slices].numpy() > 0, 2 * _RIM_WIDTH + 1)
    visible_labels, _ = ndimage.label(is_visible | is_object, np.ones((3, 3)))
    is_connected = np.isin(visible_labels, np.unique(visible_labels[is_object]))
    is_other = is_connected & ~is_object & (opacity >= OPAQUE_LEVEL)
    is_owned = is_connected
    if is_other.any():
        is_nearer = ndimage.distance_transform_edt(~is_object) < ndimage.distance_transform_edt(~is_other)
        is_owned = is_connected & is_nearer
    object_labels, _ = ndimage.label(is_object, np.ones((3, 3)))
    is_attached = is_object & np.isin(object_labels, np.unique(object_labels[ndimage.maximum_filter(is_other, 3)]))
    isolated_mask[box.slices] = mask[box.slices] * torch.from_numpy(~is_attached)
    is_cleared[box.slices] = torch.from_numpy(is_owned & ~is_attached & (is_visible | (mask[box.slices].numpy() > 0)))
    return isolated_mask, is_cleared
