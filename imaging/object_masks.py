"""The mask of an object in a photo: checks its polarity, and selects its main components."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from .boxes import Box
from .mask_holes import MAX_PINHOLE_AREA, compute_hull_area, compute_solidity, fill_object_holes
from .masks import MaskPolarity, get_border_mean, normalize_mask, validate_polarity

_SHAPE_GRID_SIZE = 128
_MIN_NOTCH_SHARE = 0.3  # of the unmarked area, inside the convex hull of the marked area


def prepare_object_mask(mask: Tensor, image: Tensor, mask_marks: MaskPolarity = "auto") -> Tensor:
    """The mask [H,W] of the objects to remove or move in `image` [H,W,C].

    With `mask_marks` "auto", a mask that marks the background is refused: only the user knows if that is intended.
    """
    validate_polarity(mask_marks)
    mask = normalize_mask(mask, image)
    if mask_marks == "background" and mask.any():
        mask = normalize_mask(1 - mask, image)
    if mask_marks == "auto" and is_mask_inverted(mask):
        raise ValueError(
            f"The mask looks inverted: it is white on {float(mask.mean()):.0%} of the image and on "
            f"{get_border_mean(mask):.0%} of its border. Invert it, or set mask_marks to 'background'. "
            "If the white area is what you mean, set mask_marks to 'object'."
        )
    fill_object_holes(mask, image)
    return mask


def is_mask_inverted(mask: Tensor) -> bool:
    """Whether `mask` [H,W] surrounds something, and is not a corner, a strip, a thin frame or the whole image."""
    border_share = get_border_mean(mask)
    if border_share < 0.55 or mask.min() > 0.5:
        return False
    area_share = float(mask.mean())
    stride = math.ceil(max(mask.shape) / _SHAPE_GRID_SIZE)
    coverage = F.avg_pool2d(mask[None], stride, ceil_mode=True)[0].numpy()
    is_marked = coverage > 0.5
    if area_share > 0.9:
        # A close-up leaves out corners, and a sky leaves out a strip. Any other notch or hole is an object.
        has_strip = any(side.mean() < 0.1 for side in (mask[0], mask[-1], mask[:, 0], mask[:, -1]))
        notch_area = compute_hull_area(is_marked) - coverage.sum()
        return not has_strip and bool(notch_area > _MIN_NOTCH_SHARE * (coverage.size - coverage.sum()))
    if border_share > 0.85 and area_share > 0.5:
        return True
    if area_share <= 0.25:
        return False
    if is_marked[[0, 0, -1, -1], [0, -1, 0, -1]].all() and border_share > area_share:
        return True
    # A small object at the border takes only a small notch out of its inverted mask.
    margin = min(0.1, (1 - area_share) / 4)
    return compute_solidity(~is_marked) > compute_solidity(is_marked) + margin


def select_main_components(mask: Tensor) -> Tensor:
    """`mask` [H,W] without stray specks: the isolated components under a thousandth of its largest."""
    bounds = Box.from_mask(mask)
    labels, component_count = ndimage.label(mask[bounds.slices].numpy() > 0, np.ones((3, 3)))
    if component_count < 2:
        return mask
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    max_area = int(areas.max())
    is_main = areas >= min(max(max_area / 1000, MAX_PINHOLE_AREA), max_area)
    # Fragments close to a main component, such as hair or a thin leg, belong to it.
    reach = max(round(math.sqrt(max_area) / 20), 2)
    is_main[labels[ndimage.maximum_filter(is_main[labels], 2 * reach + 1)]] = True
    if is_main[1:].all():
        return mask
    selected = mask.clone()
    selected[bounds.slices] *= torch.from_numpy(is_main[labels])
    return selected
