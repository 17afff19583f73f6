"""Matches an inserted object's color, focus and grain to its backdrop."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .boxes import Box, Patch, copy_to_box
from .filters import average_channels, compute_gradient, gaussian_blur, resize_bilinear
from .premultiplied_alpha import premultiply_patch, unpremultiply_layer

_CONTEXT_MARGIN = 0.5
"""Focus and grain are measured within this many object sizes of the object's foot."""
_MAX_SAMPLE_SIDE = 768
_PREVIEW_SIDE = 128
_TONE_QUANTILES = (0.01, 0.99)
_MAX_CAST = 0.12
"""The largest change of one channel against the others, as a log ratio."""
_MIN_EXPOSURE = 0.55
_MAX_BLACK_LIFT = 0.08
_EDGE_SIGMAS = (1.0, 2.5)
_MIN_EDGE_GRADIENT = 0.008
_EDGE_SHARE = 0.02
_SHARP_EDGE_BLUR = 1.0
"""What `_estimate_blur` gives for a sharp edge, which the finite differences widen."""
_MAX_BLUR = 4.0
_MAX_BLUR_SHARE = 0.006
"""The largest blur, as a share of the object's size."""
_GRAIN_BLOCK = 8
_MAX_GRAIN = 0.05


def harmonize_patch(patch: Patch, image: Tensor, amount: float) -> Patch:
    """Return the object `patch`, moved by `amount` (0 to 1) towards the look of the backdrop `image` [H,W,3|4].

    With an `amount` of 0, or on a transparent backdrop, `patch` itself is returned. The grain has a fixed seed.
    """
    if not 0 <= amount <= 1:
        raise ValueError(f"harmonize must be between 0 and 1, got {amount}.")
    if amount == 0 or not patch.alpha.any():
        return patch
    frame = Box.from_image(image)
    margin = min(math.ceil(_CONTEXT_MARGIN * patch.box.longer_side), _MAX_SAMPLE_SIDE // 2)
    foot_row = min(patch.box.bottom, frame.bottom)
    foot_column = round(patch.box.center[1])
    context = image[(Box(foot_row, foot_column, foot_row + 1, foot_column + 1).expand_by(margin) & frame).slices]
    if min(context.shape[:2]) < _GRAIN_BLOCK + 2 or (image.shape[2] == 4 and float(context[..., 3].mean()) < 0.5):
        return patch
    color = patch.color[..., :3]
    patch = Patch(patch.box, color.lerp(match_color(color, patch.alpha, image), amount), patch.alpha)
    patch = _match_focus(patch, context[..., :3], amount, frame)
    return _match_grain(patch, context[..., :3], amount)


def match_color(color: Tensor, alpha: Tensor, image: Tensor) -> Tensor:
    """Give `color` the white point and black level of `image`.

    The white point comes from bright, unsaturated pixels, so that a colored floor is not taken for colored light.
    """
    stride = math.ceil(max(image.shape[:2]) / (4 * _PREVIEW_SIDE))
    pixels = resize_bilinear(image[::stride, ::stride, :3], _PREVIEW_SIDE, _PREVIEW_SIDE).flatten(0, 1)
    if image.shape[2] == 4:
        opacity = resize_bilinear(image[::stride, ::stride, 3], _PREVIEW_SIDE, _PREVIEW_SIDE).flatten()
        pixels = pixels[opacity >= opacity.max() / 2]
    brightness = pixels.amax(1).clamp(min=1e-3)
    black, white = brightness.quantile(pixels.new_tensor(_TONE_QUANTILES)).tolist()
    saturation = 1 - pixels.amin(1) / brightness
    weights = (brightness / white).clamp(max=1) ** 8 * (-((saturation / 0.3) ** 2)).exp()
    # The added grey is the estimate where no pixel is evidence.
    illuminant = weights @ pixels + 0.002 * len(pixels) * white
    cast = (illuminant / illuminant.max()).log().clamp(min=-2 * _MAX_CAST)

    # A backdrop without contrast says nothing about the exposure or the black level.
    evidence = min((white - black) / 0.3, 1.0)
    object_white = float((color.amax(2) * alpha).max().clamp(min=1e-3))
    exposure = 1 + evidence * (min(max(white / object_white, _MIN_EXPOSURE), 1.0) - 1)
    lift = evidence * min(black / 2, _MAX_BLACK_LIFT)
    return (lift + color * (cast.exp() * exposure - lift)).clamp_(0, 1)


def _estimate_blur(gray: Tensor, is_valid: Tensor) -> float | None:
    """Return the standard deviation, in pixels, of the sharper edges in `gray` [h,w]; None if it has no edges.

    The gradient of an edge with blur s, blurred again by t, is proportional to 1 / sqrt(s**2 + t**2).
    """
    if min(gray.shape) < 3:
        return None
    fine, coarse = (torch.hypot(*compute_gradient(gaussian_blur(gray, sigma))) for sigma in _EDGE_SIGMAS)
    strongest = (coarse * is_valid).flatten().topk(math.ceil(_EDGE_SHARE * gray.numel()))
    indices = strongest.indices[strongest.values > _MIN_EDGE_GRADIENT]
    if not len(indices):
        return None
    ratio = float((fine.flatten()[indices] / coarse.flatten()[indices]).quantile(0.8)) ** 2
    variance = (_EDGE_SIGMAS[1] ** 2 - ratio * _EDGE_SIGMAS[0] ** 2) / max(ratio - 1, 1e-3)
    return min(math.sqrt(max(variance, 0)), _MAX_BLUR)


def _match_focus(patch: Patch, context: Tensor, amount: float, frame: Box) -> Patch:
    """Blur the object, outline included, by `amount` of what makes its edges as soft as those in `context`."""
    gray = average_channels(context)
    backdrop_blur = _estimate_blur(gray, torch.ones_like(gray))
    if backdrop_blur is None:
        return patch
    color, alpha = _crop_center(patch)
    object_blur = _estimate_blur(average_channels(color) * alpha, alpha) or _SHARP_EDGE_BLUR
    sigma = math.sqrt(max(backdrop_blur**2 - object_blur**2, 0))
    sigma = amount * min(sigma, max(_MAX_BLUR_SHARE * patch.box.longer_side, 0.6))
    if sigma < 0.2:
        return patch
    box = patch.box.expand_by(math.ceil(3 * sigma)) & (frame | patch.box)
    blurred = gaussian_blur(copy_to_box(premultiply_patch(patch), patch.box, box), sigma)
    return unpremultiply_layer(box, blurred)


def _crop_center(patch: Patch) -> tuple[Tensor, Tensor]:
    """Return the color and alpha of the middle of `patch`, at most `_MAX_SAMPLE_SIDE` wide and high."""
    row, column = (length // 2 for length in patch.alpha.shape)
    box = Box(row, column, row + 1, column + 1).expand_by(_MAX_SAMPLE_SIDE // 2) & Box.from_image(patch.alpha)
    return patch.color[box.slices], patch.alpha[box.slices]


def _estimate_grain(color: Tensor, alpha: Tensor) -> float:
    """Return the standard deviation of the noise in the flatter blocks of `color` [h,w,3] where `alpha` is opaque."""
    if min(alpha.shape) < _GRAIN_BLOCK + 2:
        return 0.0
    # A second difference along both axes removes shading, and multiplies white noise by 6.
    residual = average_channels(color).diff(n=2, dim=0).diff(n=2, dim=1) / 6
    energy = F.avg_pool2d(residual.square()[None], _GRAIN_BLOCK)[0]
    is_opaque = F.avg_pool2d(alpha[None, 1:-1, 1:-1], _GRAIN_BLOCK)[0] > 0.99
    return min(math.sqrt(energy[is_opaque].quantile(0.3)), _MAX_GRAIN) if is_opaque.any() else 0.0


def _match_grain(patch: Patch, context: Tensor, amount: float) -> Patch:
    """Add `amount` of the noise that `context` has and the object lacks."""
    variance = (
        _estimate_grain(context, torch.ones_like(context[..., 0])) ** 2 - _estimate_grain(*_crop_center(patch)) ** 2
    )
    if variance <= 0:
        return patch
    noise = torch.randn(*patch.alpha.shape, 1, generator=torch.Generator().manual_seed(0)).to(patch.color)
    return Patch(patch.box, patch.color.add(noise, alpha=amount * math.sqrt(variance)).clamp_(0, 1), patch.alpha)
