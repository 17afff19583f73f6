"""Turns a placed object and a `Lighting` into a shadow layer and a reflection layer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..boxes import EMPTY_PATCH, Box, Patch
from ..filters import smoothstep
from .contact import estimate_base_elevation
from .parameters import Lighting
from .proxy import ObjectProxy
from .reflections import render_reflection
from .shadows import render_transmittance
from .silhouette import Silhouette

DISPLAY_GAMMA = 2.2
"""Layers blend on encoded values, where scaling the light by t scales a value by about t ** (1 / DISPLAY_GAMMA)."""
_VISIBLE_ALPHA = 1 / 255
_FRAME_FADE = 0.12
"""On a blank backdrop, soft effects fade out within this share of the frame from its edges."""
_UNDERSIDE_BRIGHTNESS = 0.8
"""The floor mirrors an object from below, where it gets less light."""
_SOFT_RANGE = (0.15, 0.35)


@dataclass(frozen=True)
class CastEffects:
    """Layers to blend normally, in this order, below the object. Both continue under it, and either may be empty."""

    reflection: Patch = EMPTY_PATCH
    shadow: Patch = EMPTY_PATCH


def move_patch(patch: Patch, device: torch.device | str) -> Patch:
    """Return `patch` in float32 on `device`."""
    return Patch(patch.box, patch.color.to(device, torch.float32), patch.alpha.to(device, torch.float32))


def estimate_camera_elevation(patch: Patch) -> float:
    """Estimate, in degrees above the floor, from where the object in `patch` was photographed."""
    if not patch.alpha.any():
        return Lighting.camera_elevation
    return estimate_base_elevation(Silhouette.from_patch(move_patch(patch, "cpu")))


def cast_effects(image: Tensor, patch: Patch, lighting: Lighting, strength: float = 1.0) -> CastEffects:
    """Return the effects of the object `patch` on the backdrop `image` [H,W,C], on the image's device.

    `patch` may extend outside the image. `strength` scales both effects; 0 gives none. The geometry needs SciPy, so the
    work runs on the CPU.
    """
    if strength <= 0 or not patch.alpha.any():
        return CastEffects()
    patch = move_patch(patch, "cpu")
    frame = Box.from_image(image)
    silhouette = Silhouette.from_patch(patch)
    proxy = ObjectProxy.from_silhouette(silhouette, lighting.camera_elevation, None if lighting.is_studio else frame)
    reflection = render_reflection(proxy, patch, lighting, frame)
    reflection = replace(reflection, alpha=(reflection.alpha * strength).clamp_(max=1))
    box, transmittance = render_transmittance(proxy, patch, lighting, frame)
    exponent = strength * max(lighting.shadow_tint) / DISPLAY_GAMMA
    alpha = 1 - transmittance.clamp_(min=1e-4).log_().mul_(exponent).exp_()
    shadow = Patch(box, torch.zeros(3).expand(*alpha.shape, 3), alpha)
    if lighting.is_studio:
        softness = float(smoothstep(torch.tensor(lighting.shadow_softness), *_SOFT_RANGE))
        shadow = _fade_at_frame(shadow, proxy.silhouette.box, frame, softness)
        reflection = _fade_at_frame(reflection, proxy.silhouette.box, frame, 1 - lighting.reflection**8)
    reflection, shadow = (move_patch(_trim_layer(layer), image.device) for layer in (reflection, shadow))
    if not lighting.is_studio:
        reflection = _blend_in_linear_light(reflection, image)
    return CastEffects(reflection, _tint_shadow(shadow, image, lighting.shadow_tint))


def _fade_at_frame(layer: Patch, subject: Box, frame: Box, amount: float) -> Patch:
    """Fade `layer` by `amount` towards each edge of `frame` that `subject` does not reach."""
    if layer.box.is_empty:
        return layer
    factors = []
    for axis, length in enumerate((frame.height, frame.width)):
        index = torch.arange(layer.box[axis], layer.box[axis + 2]).float()
        factor = torch.ones_like(index)
        for distance, gap in ((index, subject[axis]), (length - 1 - index, length - subject[axis + 2])):
            if gap > 1:
                factor *= 1 - amount * smoothstep(distance, min(gap, _FRAME_FADE * length), 0)
        factors.append(factor)
    return replace(layer, alpha=layer.alpha * factors[0][:, None] * factors[1])


def _trim_layer(layer: Patch) -> Patch:
    """Make `layer` wholly transparent where it is invisible, without a step, and crop it to the rest."""
    if layer.box.is_empty:
        return EMPTY_PATCH
    alpha = torch.minimum(layer.alpha, 2 * (layer.alpha - _VISIBLE_ALPHA)).clamp_(min=0)
    box = Box.from_mask(alpha)
    if box.is_empty:
        return EMPTY_PATCH
    return Patch(box.shift_by(layer.box.top, layer.box.left), layer.color[box.slices].contiguous(), alpha[box.slices])


def _blend_in_linear_light(reflection: Patch, image: Tensor) -> Patch:
    """Give `reflection` the color with which normal blending mixes light, as a floor does, and not encoded values."""
    if reflection.box.is_empty:
        return reflection
    floor = image[reflection.box.slices][..., :3]
    alpha = reflection.alpha[..., None].clamp(min=1e-3)
    light = (floor**DISPLAY_GAMMA).lerp_(_UNDERSIDE_BRIGHTNESS * reflection.color**DISPLAY_GAMMA, alpha)
    return replace(reflection, color=(floor + (light ** (1 / DISPLAY_GAMMA) - floor) / alpha).clamp_(0, 1))


def _tint_shadow(shadow: Patch, image: Tensor, tint: tuple[float, float, float]) -> Patch:
    """Give the black `shadow` the color that leaves more light in the channels with a lower `tint`."""
    if min(tint) == max(tint) or shadow.box.is_empty:
        return shadow
    alpha = shadow.alpha[..., None]
    gain = (1 - alpha) ** (alpha.new_tensor(tint) / max(tint))
    color = image[shadow.box.slices][..., :3] * (gain - 1 + alpha) / alpha.clamp(min=1e-6)
    return replace(shadow, color=color.clamp_(0, 1))
