"""What an edit returns: `Edit` holds float tensors, and `EditResult` gives them in the caller's image type."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ..imaging import Box, Layer, Placement
from ..imaging.boxes import EMPTY_PATCH, Patch, copy_image, copy_to_box
from ..imaging.layers import CroppedLayer, convert_to_layer, separate_effects, split_layer, to_rgba
from ..imaging.transparency import composite_over
from .inputs import ImageFormat

LAYER_NAMES = ("background", "reflection", "shadow", "object")


class Snapshot(NamedTuple):
    """The `pixels` [h,w,C] of `box` before a change. Snapshots cost only the edited area, unlike copies of a photo."""

    box: Box
    pixels: Tensor


@dataclass(frozen=True)
class PastedObject:
    """An inserted or moved object, its reflection and shadow if they were cast as layers, and what they cover."""

    patch: Patch
    cast_effects: tuple[Patch, ...]
    backdrop_snapshots: tuple[Snapshot, ...]


def restore_snapshots(image: Tensor, snapshots: Iterable[Snapshot]) -> Tensor:
    """A copy of `image` with the changes undone that followed each of `snapshots`, which are in the order taken."""
    restored = copy_image(image)
    for box, pixels in reversed(list(snapshots)):
        restored[box.slices] = pixels
    return restored


@dataclass(frozen=True, kw_only=True)
class Edit:
    """The edited `image` [H,W,C], equal to the original wherever `effect_mask` [H,W] is 0. All tensors are float32.

    `placement` and `controls` are the values that an insertion or a move used, with automatic ones resolved.
    """

    image: Tensor
    effect_mask: Tensor
    notices: tuple[str, ...] = ()
    placement: Placement | None = None
    controls: dict[str, float] = field(default_factory=dict)
    base_snapshots: tuple[Snapshot, ...] = field(default=(), repr=False)
    pasted: PastedObject | None = field(default=None, repr=False)

    @cached_property
    def base(self) -> Tensor:
        """The result without the new shadows and reflections. It is `image` itself if no object was pasted."""
        if self.pasted is None:
            return self.image
        if self.base_snapshots:
            return restore_snapshots(self.image, self.base_snapshots)
        base = restore_snapshots(self.image, self.pasted.backdrop_snapshots)
        composite_over(base, self.pasted.patch)
        return base

    @cached_property
    def effects(self) -> Layer:
        """The new shadows and reflections as one layer over `base`."""
        return split_layer(self.base, self.image, self.effect_mask)

    @cached_property
    def layers(self) -> dict[str, Tensor]:
        """RGBA images [H,W,4] by `LAYER_NAMES`, bottom to top. Composited in that order, they give `image`."""
        frame = Box.from_image(self.image)
        background, upper_layers = self.split_into_layers()
        images = [to_rgba(background), *(copy_to_box(pixels, box, frame) for box, pixels in upper_layers)]
        return dict(zip(LAYER_NAMES, images, strict=True))

    def split_into_layers(self) -> tuple[Tensor, list[CroppedLayer]]:
        """The background [H,W,C], and new tensors of the upper `layers`, which cover only the edited area."""
        if self.pasted is None:
            return self.image, [convert_to_layer(EMPTY_PATCH) for _ in LAYER_NAMES[1:]]
        background = self._restore_background(self.pasted)
        if not self.pasted.cast_effects:
            return background, separate_effects(background, self.image, self.pasted.patch, self.effect_mask)
        return background, [convert_to_layer(patch) for patch in (*self.pasted.cast_effects, self.pasted.patch)]

    def _restore_background(self, pasted: PastedObject) -> Tensor:
        if not self.base_snapshots:
            return restore_snapshots(self.image, pasted.backdrop_snapshots)
        # A one-pass move clears the old position after pasting, so only the object's own pixels are restored.
        background = restore_snapshots(self.image, self.base_snapshots)
        box, backdrop = pasted.backdrop_snapshots[-1]
        is_covered = pasted.patch.alpha > 0
        background[box.slices][is_covered] = backdrop[is_covered]
        return background


@dataclass(frozen=True)
class EditResult[ImageT]:
    """An edit in the type of the image that was passed in. A path gives PIL images. `edit` has the float tensors."""

    edit: Edit
    image_format: ImageFormat = field(repr=False)

    @cached_property
    def image(self) -> ImageT:
        return self.image_format.convert_image(self.edit.image)

    @cached_property
    def effect_mask(self) -> ImageT:
        """What changed. Where it is 0, `image` equals the input bit for bit."""
        return self.image_format.convert_mask(self.edit.effect_mask)

    @cached_property
    def layers(self) -> dict[str, ImageT]:
        """The RGBA layers "background", "reflection", "shadow" and "object", bottom to top."""
        return {name: self.image_format.convert_image(layer) for name, layer in self.edit.layers.items()}

    @property
    def notices(self) -> tuple[str, ...]:
        """Messages for the user: what was assumed, or why less was done than asked."""
        return self.edit.notices

    @property
    def controls(self) -> dict[str, float]:
        """The lighting controls with which the effects were cast. Empty if a model painted or carried them."""
        return self.edit.controls

    def save(self, path: str | os.PathLike[str], **write_options: Any) -> list[str]:
        """Write the image with the input's bit depth, color profile and metadata. Returns notices about the file."""
        return self.image_format.write_image(path, self.edit.image, **write_options)


@dataclass(frozen=True)
class EffectMasks[ImageT]:
    """The shadows and reflections of the masked objects, alone and joined with the objects' mask."""

    effect_mask: ImageT
    combined_mask: ImageT
    notices: tuple[str, ...] = ()
