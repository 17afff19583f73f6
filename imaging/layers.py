"""Splits an edited image into layers that recombine to it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .boxes import Box, Patch, allocate_zeros, copy_image, copy_to_box, find_tiles
from .filters import inpaint_push_pull
from .transparency import flatten_on_white
from .windows import find_clusters

_GROUND_MARGIN = 16
"""The effects that an object hides are continued from this many pixels around its bounding box."""


@dataclass(frozen=True)
class Layer:
    """`colour` [H,W,3] at opacity `alpha` [H,W], blended normally over `base` [H,W,C], gives the edited photo."""

    base: Tensor
    colour: Tensor
    alpha: Tensor


class CroppedLayer(NamedTuple):
    """Straight RGBA `pixels` [h,w,4] at `box` in an image. They are black where they are transparent."""

    box: Box
    pixels: Tensor


def to_planar(pixels: Tensor) -> Tensor:
    """`pixels` [h,w,C], stored channel by channel. Only in this layout does broadcasting over C vectorize."""
    return pixels.permute(2, 0, 1).contiguous().permute(1, 2, 0)


def to_rgba(pixels: Tensor) -> Tensor:
    """`pixels` [h,w,3 or 4] with an alpha channel. They are not copied if they have one."""
    if pixels.shape[2] == 4:
        return pixels
    rgba = allocate_zeros(*pixels.shape[:2], 4, device=pixels.device).fill_(1)
    rgba[..., :3] = pixels
    return rgba


def split_layer(base: Tensor, result: Tensor, changed_mask: Tensor) -> Layer:
    """The most transparent layer that turns `base` into `result`, both [H,W,C], within `changed_mask` [H,W].

    A shadow comes out as near-black at partial opacity, so it can be faded or painted out in an editor.
    """
    color = allocate_zeros(*changed_mask.shape, 3, device=base.device)
    alpha = allocate_zeros(*changed_mask.shape, 1, device=base.device)
    for tile in find_tiles(changed_mask):
        below = base[tile.slices]
        above = result[tile.slices]
        if not below.equal(above):
            color[tile.slices], alpha[tile.slices] = solve_overlay(_read_colors(below), _read_colors(above))
    return Layer(base, colour=color, alpha=alpha[..., 0])


def solve_overlay(below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
    """The color [h,w,3] and the least opacity [h,w,1] that turn the colors `below` into `above`, both [h,w,3]."""
    step = above - below
    alpha = compute_required_alpha(below, step)
    color = step.div_(alpha.clamp(min=1e-30)).add_(below).mul_(alpha.sign())
    return color.clamp_(0, 1), alpha


def compute_required_alpha(below: Tensor, step: Tensor) -> Tensor:
    """The least opacity [...,1] at which a color within 0..1 changes `below` by `step`, both [...,3]."""
    lightening = step / (1 - below).clamp_(min=1e-6)
    darkening = step / (-below).clamp_(max=-1e-6)
    return torch.maximum(lightening, darkening).amax(-1, keepdim=True).clamp_(0, 1)


def separate_effects(background: Tensor, result: Tensor, pasted: Patch, changed_mask: Tensor) -> list[CroppedLayer]:
    """The reflection, shadow and object that turn `background` into `result`, both [H,W,C].

    The two differ only within `changed_mask` [H,W] and the object `pasted`. Whatever else got lighter is the
    reflection, and whatever got darker is the shadow.
    """
    box = Box.from_mask(changed_mask) | pasted.box
    below = background[box.slices]
    ground = copy_image(flatten_on_white(result[box.slices]))
    is_changed = changed_mask[box.slices] > 0
    object_layer = convert_to_layer(pasted)
    clusters = [] if pasted.box.is_empty else find_clusters(pasted.alpha.sign(), min_gap=_GROUND_MARGIN)
    for cluster in clusters:
        cluster = cluster.shift_by(pasted.box.top, pasted.box.left)
        context = cluster.expand_by(_GROUND_MARGIN) & box
        object_pixels = object_layer.pixels[cluster.get_slices_in(pasted.box)]
        context_pixels = copy_to_box(object_pixels, cluster, context)
        slices = context.get_slices_in(box)
        _separate_object(flatten_on_white(below[slices]), ground[slices], context_pixels)
        object_pixels.copy_(context_pixels[cluster.get_slices_in(context)])
        is_changed[slices] |= context_pixels[..., 3] > 0

    reflection = allocate_zeros(box.height, box.width, 4, device=ground.device)
    shadow = allocate_zeros(box.height, box.width, 4, device=ground.device)
    for tile in find_tiles(is_changed.view(torch.uint8)):
        tile_below = _read_colors(below[tile.slices])
        tile_ground = to_planar(ground[tile.slices])
        lightened = torch.maximum(tile_below, tile_ground)
        for layer, lower, upper in ((reflection, tile_below, lightened), (shadow, lightened, tile_ground)):
            if (upper - lower).abs_().max() > 0:
                layer[tile.slices][..., :3], layer[tile.slices][..., 3:] = solve_overlay(lower, upper)
    return [CroppedLayer(box, reflection), CroppedLayer(box, shadow), object_layer]


def _separate_object(below: Tensor, ground: Tensor, object_pixels: Tensor) -> None:
    """Take the RGBA `object_pixels` [h,w,4] out of `ground` [h,w,3], in place, and adjust their color to recombine.

    `below` [h,w,3] is the ground without effects.
    """
    color = object_pixels[..., :3]
    alpha = object_pixels[..., 3:]
    rim = ((alpha > 0) & (alpha < 1))[..., 0].nonzero(as_tuple=True)
    rim_alpha = alpha[rim]
    rim_above = ground[rim]
    rim_color = color[rim]
    color.lerp_(ground, alpha.floor())
    ground[rim] = ((rim_above - rim_alpha * rim_color) / (1 - rim_alpha).clamp(min=0.5)).clamp(0, 1)
    # The effects continue under the object's rim, so that nudging the object's layer shows no gap.
    is_ground_visible = alpha < 0.5
    hidden_change = inpaint_push_pull(ground - below, is_ground_visible[..., 0].float())
    ground.lerp_(hidden_change.add_(below).clamp_(0, 1), (~is_ground_visible).float())

    rim_ground = ground[rim]
    solved_color = torch.where(
        is_ground_visible[rim], rim_color, (rim_above - (1 - rim_alpha) * rim_ground) / rim_alpha
    )
    rim_color = solved_color.clamp(0, 1)
    color[rim] = rim_color
    # What the object's color cannot take up goes back to the ground.
    ground[rim] = (rim_ground + rim_alpha * (solved_color - rim_color) / (1 - rim_alpha).clamp(min=1e-3)).clamp(0, 1)


def convert_to_layer(patch: Patch) -> CroppedLayer:
    """A copy of `patch` as a layer."""
    pixels = allocate_zeros(*patch.alpha.shape, 4, device=patch.alpha.device)
    for tile in find_tiles(patch.alpha):
        alpha = patch.alpha[tile.slices][..., None]
        pixels[tile.slices] = torch.cat([patch.color[tile.slices] * alpha.sign(), alpha], 2)
    return CroppedLayer(patch.box, pixels)


def _read_colors(pixels: Tensor) -> Tensor:
    return flatten_on_white(to_planar(pixels))
