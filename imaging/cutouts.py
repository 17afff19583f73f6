"""Finds the object in a cut-out or a reference: the polarity of its mask, its opacity, and its rim's true color."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from .boxes import Box
from .masks import MASK_NOISE, MaskPolarity, get_border_mean, normalize_levels, validate_polarity
from .specks import remove_noise_specks
from .validation import normalize_image, resize_mask, to_2d_mask

REFERENCE_MARGIN = 1.3
"""The side of the white frame around a masked reference, in the object's own sizes."""
MIN_FLAT_SHARE = 0.9
_LEVEL_TOLERANCE = 2.5 / 255
_MIN_OPENING_SHARE = 0.35
_OPACITY_BANDS = (0.1, 0.2, 0.4, 0.8)
_MIN_MATTE_GROWTH = 1.3
_MAX_SHADOW_GROWTH = 1.1
_SHAPE_GRID_SIZE = 256
_MAX_SAMPLES = 20_000

MISSING_MASK_NOTICE = (
    "The {role} has no transparency and a plain {color} background, which is used as part of it. "
    "If its file is transparent, also connect Load Image's MASK to {role}_mask."
)
AMBIGUOUS_POLARITY_NOTICE = (
    "It is unclear which part of {role}_mask is the object, so white was taken as the {assumed}. "
    "If the wrong part was used, set mask_marks to '{alternative}'."
)


@dataclass(frozen=True)
class Cutout:
    """An object's straight `color` [h,w,3] and its opacity `alpha` [h,w], with `notices` for the user."""

    color: Tensor
    alpha: Tensor
    notices: tuple[str, ...] = ()


def prepare_cutout(
    cutout: Tensor, mask: Tensor | None = None, mask_marks: MaskPolarity = "auto", *, role: str = "cutout"
) -> Cutout:
    """The object in `cutout` [h,w,C], from its alpha channel and from `mask`, if it has them.

    Load Image's mask marks the background, and a segmenter's marks the object: "auto" decides which `mask` is. With no
    alpha and nothing masked, the whole image is the object. `role` is the input's name in notices.
    """
    validate_polarity(mask_marks)
    cutout = normalize_image(cutout)
    color = cutout[..., :3]
    alpha = cutout[..., 3] if cutout.shape[2] == 4 else torch.ones(cutout.shape[:2])
    if mask is None:
        notices = _check_missing_mask(color, role) if alpha.min() == 1 else ()
        return Cutout(remove_matte(color, alpha), alpha, notices)

    mask = to_2d_mask(mask)
    if mask.max() < 0.5:
        mask = normalize_levels(mask)  # labels, or nothing but noise
    if not mask.any():
        alpha = torch.zeros_like(alpha) if mask_marks == "object" else alpha
        return Cutout(remove_matte(color, alpha), alpha)
    mask = resize_mask(mask, *alpha.shape)
    notices = ()
    if mask_marks == "auto":
        marks_background, is_certain = _infer_polarity(color, alpha, mask)
        mask_marks = "background" if marks_background else "object"
        if not is_certain:
            alternative = "object" if marks_background else "background"
            notices = (AMBIGUOUS_POLARITY_NOTICE.format(role=role, assumed=mask_marks, alternative=alternative),)
    # The minimum and not the product, because the mask is often this same alpha channel.
    alpha = torch.minimum(alpha, _convert_to_opacity(mask, mask_marks == "background", color))
    return Cutout(remove_matte(color, alpha), alpha, notices)


def _convert_to_opacity(mask: Tensor, marks_background: bool, color: Tensor) -> Tensor:
    """The object's opacity [h,w], without a gray ground or noise."""
    if marks_background:
        # Load Image's mask is a true opacity, so a translucent object stays translucent.
        opacity = 1 - mask
        peak = float(opacity.max())
        return normalize_levels(opacity) * (1 if peak >= 1 - MASK_NOISE else peak)
    frame = Box.from_image(mask)
    return remove_noise_specks(normalize_levels(mask), frame, frame, color)


def _check_missing_mask(color: Tensor, role: str) -> tuple[str, ...]:
    """A notice if the border shows the color that Load Image leaves where a file is transparent."""
    if get_border_mean(color.amax(2) == 0) > 0.3:
        return (MISSING_MASK_NOTICE.format(role=role, color="black"),)
    # A reference is shown to the model on white anyway.
    if role == "cutout" and get_border_mean(color.amin(2) == 1) > 0.3:
        return (MISSING_MASK_NOTICE.format(role=role, color="white"),)
    return ()


def _infer_polarity(color: Tensor, alpha: Tensor, mask: Tensor) -> tuple[bool, bool]:
    """Whether `mask` [h,w] marks the background, and whether the evidence is conclusive."""
    minimum, maximum = mask.aminmax()
    if maximum - minimum <= MASK_NOISE:
        return False, True
    mask = (mask - minimum) / (maximum - minimum)
    is_white = mask > 0.5
    if alpha.min() < 0.5:
        # The object cannot be where the cut-out itself is transparent.
        white_opacity = float(alpha[is_white].mean())
        black_opacity = float(alpha[~is_white].mean())
        if min(white_opacity, black_opacity) < 0.25 < 0.5 < max(white_opacity, black_opacity):
            return white_opacity < black_opacity, True

    by_shape, is_shape_certain = _infer_polarity_from_shape(mask)
    white_score = _score_as_background(color, mask >= 1 - _LEVEL_TOLERANCE / 2)
    black_score = _score_as_background(color, mask <= _LEVEL_TOLERANCE / 2)
    if white_score == black_score:
        return by_shape, is_shape_certain and not _may_be_opening(is_white != by_shape)
    by_color = white_score > black_score
    if by_color == by_shape or not is_shape_certain:
        return by_color, True
    # A flat area enclosed by a textured one is a picture frame's opening, or a plain object that a segmenter marked.
    is_hidden_color = max(white_score, black_score) == 2
    return (by_color if is_hidden_color else by_shape), False


def _may_be_opening(region: Tensor) -> bool:
    """Whether the boolean `region` [h,w] is a large rectangle, as a picture frame or a desk encloses one."""
    bounds = Box.from_mask(region.float())
    return bool(region.float().mean() > _MIN_OPENING_SHARE and region[bounds.slices].float().mean() > 0.95)


def _score_as_background(color: Tensor, region: Tensor) -> int:
    """2 if `region` is pure black or white, as encoders leave transparent pixels; 1 if another flat color; else 0."""
    stride = math.ceil(math.sqrt(int(region.sum()) / _MAX_SAMPLES))
    samples = color[::stride, ::stride][region[::stride, ::stride]]
    if not len(samples):
        return 0
    median = samples.median(0).values
    if ((samples - median).abs().amax(1) < _LEVEL_TOLERANCE).float().mean() < MIN_FLAT_SHARE:
        return 0
    return 2 if median.max() < _LEVEL_TOLERANCE or median.min() > 1 - _LEVEL_TOLERANCE else 1


def _infer_polarity_from_shape(mask: Tensor) -> tuple[bool, bool]:
    """`_infer_polarity` from the outline alone."""
    stride = math.ceil(max(mask.shape) / _SHAPE_GRID_SIZE)
    is_white = F.avg_pool2d(mask[None], stride, ceil_mode=True)[0].numpy() > 0.5
    if _is_tightly_cropped_object(is_white):
        return False, True
    if _is_tightly_cropped_object(~is_white):
        return True, True
    border_share = get_border_mean(mask)
    return border_share > float(mask.mean()) + 1e-6, not 0.2 < border_share < 0.8


def _is_tightly_cropped_object(region: np.ndarray) -> bool:
    """Whether `region` is one piece that reaches all four sides, and cuts the rest into pieces on three or more."""

    def count_touched_sides(part: np.ndarray) -> int:
        return sum(bool(side.any()) for side in (part[0], part[-1], part[:, 0], part[:, -1]))

    if get_border_mean(torch.from_numpy(region)) > 0.65 and region.mean() < 0.85:
        return False  # the background around several objects that touch the border
    labels, component_count = ndimage.label(region, np.ones((3, 3)))
    if not component_count or count_touched_sides(labels == np.bincount(labels[region]).argmax()) < 4:
        return False
    rest_labels, _ = ndimage.label(~region)
    border_labels = np.concatenate([rest_labels[0], rest_labels[-1], rest_labels[:, 0], rest_labels[:, -1]])
    border_labels = np.unique(border_labels[border_labels > 0])
    if len(border_labels) < 2 or count_touched_sides(~region) < 3:
        return False
    # Specks on the border do not make a background of the object in the middle.
    areas = np.bincount(rest_labels.ravel())
    return bool(areas[border_labels].sum() > areas[1:].sum() / 2)


def remove_matte(color: Tensor, alpha: Tensor) -> Tensor:
    """The true `color` [h,w,3] of a rim that was blended with black or white, as premultiplied exports leave it.

    Such a rim never lies further from the matte than its opacity allows, and either that distance is
    proportional to the opacity, or dividing by it makes the rim match the opaque pixels beside it.
    Any other cut-out is returned as it is.
    """
    is_rim = (alpha > MASK_NOISE) & (alpha < 1 - MASK_NOISE)
    if is_rim.sum() < 16:
        return color
    rim_color = color[is_rim]
    rim_alpha = alpha[is_rim][:, None]
    for matte in (0.0, 1.0):
        if ((rim_color - matte).abs().amax(1) <= rim_alpha[:, 0] + 2 * _LEVEL_TOLERANCE).float().mean() < 0.97:
            continue
        unmatted = (matte + (color - matte) / alpha.clamp(min=1 / 255)[..., None]).clamp_(0, 1)
        interior_color = _get_nearest_interior_color(color, alpha, is_rim)
        # Pixels of the matte's own color, such as a baked-in black shadow, are the same either way.
        weight = rim_alpha * (rim_color != matte).any(1, keepdim=True)
        unmatted_error = (weight * (unmatted[is_rim] - interior_color).abs()).sum()
        matches_interior = unmatted_error < 0.9 * (weight * (rim_color - interior_color).abs()).sum()
        growth = _measure_matte_growth((rim_color - matte).abs().amax(1), rim_alpha[:, 0])
        is_proportional = growth is not None and growth > _MIN_MATTE_GROWTH
        is_constant = growth is not None and growth < _MAX_SHADOW_GROWTH
        if is_proportional or (matches_interior and not is_constant):
            return torch.where(alpha[..., None] < 1, unmatted, color)
    return color


def _measure_matte_growth(matte_distance: Tensor, opacity: Tensor) -> float | None:
    """The least factor by which `matte_distance` [N] grows when `opacity` [N] doubles. None if too few levels occur.

    It is about 2 on a matted rim, even one that includes some of the old background, and 1 in a shadow of one color.
    """
    bands = [(opacity > low) & (opacity <= high) & (matte_distance > 0) for low, high in pairwise(_OPACITY_BANDS)]
    if not all(band.any() for band in bands):
        return None
    means = [float(matte_distance[band].mean()) for band in bands]
    return min(stronger / fainter for fainter, stronger in pairwise(means))


def _get_nearest_interior_color(color: Tensor, alpha: Tensor, is_rim: Tensor) -> Tensor:
    """The color [N,3] of the most opaque pixel nearest to each pixel of `is_rim`."""
    is_interior = (alpha >= alpha.max() - MASK_NOISE).numpy()
    nearest = ndimage.distance_transform_cdt(~is_interior, return_distances=False, return_indices=True)
    rows, columns = torch.from_numpy(nearest[:, is_rim.numpy()]).long()
    return color[rows, columns]


def prepare_reference_cutout(
    reference: Tensor, mask: Tensor | None = None, mask_marks: MaskPolarity = "auto"
) -> Cutout:
    """`prepare_cutout` for a reference. Raises ValueError if no part of it is visible."""
    # Load Image gives an all-white mask for a fully transparent file.
    if mask is not None and mask_marks == "auto" and bool((to_2d_mask(mask) > 0.5).all()):
        mask_marks = "background"
    cutout = prepare_cutout(reference, mask, mask_marks, role="reference")
    if not cutout.alpha.any():
        raise ValueError(
            "The reference is fully masked or transparent, so there is nothing to paint from. "
            "To use all of it, give no reference_mask."
        )
    return cutout


def frame_on_white(cutout: Cutout) -> Tensor:
    """The object of `cutout` on white with a margin, as an image [h,w,3]. An opaque image is returned as it is."""
    if cutout.alpha.min() == 1:
        return cutout.color
    box = Box.from_mask(cutout.alpha)
    on_white = 1 + (cutout.color[box.slices] - 1) * cutout.alpha[box.slices][..., None]
    pad_y = round(box.height * (REFERENCE_MARGIN - 1) / 2)
    pad_x = round(box.width * (REFERENCE_MARGIN - 1) / 2)
    return F.pad(on_white, (0, 0, pad_x, pad_x, pad_y, pad_y), value=1)
