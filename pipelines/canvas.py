"""The working copy of a photo, which every stage of an edit changes in place."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from ..imaging.boxes import EMPTY_BOX, Box, Patch, allocate_zeros, copy_image, copy_to_box
from ..imaging.stitching import EditPatch
from ..imaging.transparency import (
    TRANSPARENT_LEVEL,
    composite_over,
    fill_alpha,
    flatten_on_white,
    has_transparency,
    unflatten_from_white,
)
from .results import Edit, PastedObject, Snapshot

_ALPHA_CONTEXT = 16  # pixels around a hole from which its opacity is continued


class Canvas:
    """An opaque photo.

    Attributes:
        pixels: [H,W,C], the result so far. The canvas takes ownership of this tensor.
        image: [H,W,C], what models and the stitch see. Here it is `pixels` itself.
        protect: [H,W], the pixels that must not change.
    """

    def __init__(self, pixels: Tensor, protect: Tensor | None = None) -> None:
        self.pixels = pixels
        self.image = pixels
        self.protect = protect
        self.frame = Box.from_image(pixels)
        self._base_snapshots: list[Snapshot] = []
        self._pasted: PastedObject | None = None

    @cached_property
    def effect_mask(self) -> Tensor:
        """[H,W], what has changed. It is allocated on first use, because an `UndoableCanvas` needs none."""
        return allocate_zeros(self.frame.height, self.frame.width)

    def to_edit(self, *notices: str) -> Edit:
        return Edit(
            image=self.pixels,
            effect_mask=self.effect_mask,
            notices=notices,
            base_snapshots=tuple(self._base_snapshots),
            pasted=self._pasted,
        )

    def exclude_protected(self, patch: Patch) -> Patch:
        return patch if self.protect is None else patch.protect_region(self.protect)

    def apply_fill(self, patch: Patch, hole: Tensor, is_replacement: bool = False) -> None:
        """Apply a removal or a repainting, whose `patch` replaces the content of `hole` [h,w]."""
        self.exclude_protected(patch).blend_into(self.image, self.effect_mask)

    def apply_pixels(self, patch: Patch) -> None:
        """Apply a `patch` that was computed from `pixels`, and has all its channels."""
        self.exclude_protected(patch).blend_into(self.pixels, self.effect_mask)

    def apply_new_effects(self, edit: EditPatch) -> None:
        """Apply a model's edit around a pasted object, and record the result without its new effects."""
        patch = self.exclude_protected(edit.patch)
        base = self._take_snapshot(patch.box)
        if edit.hole.any():
            base.pixels[..., :3].lerp_(patch.color, (patch.alpha * edit.removal_share)[..., None])
        self._base_snapshots.append(base)
        self._blend_effect(patch)

    def paste_object(
        self, patch: Patch, *, carried_effects: Iterable[Patch] = (), cast_effects: tuple[Patch, ...] = ()
    ) -> Tensor:
        """Paste an object over its effects and behind whatever is protected. Returns its opacity [H,W].

        `carried_effects` hold new colors for `image`, and may be computed lazily from it. `cast_effects` are layers.
        """
        patch = self.exclude_protected(patch)
        cast_effects = tuple(self.exclude_protected(effect) for effect in cast_effects)
        snapshots = []
        for effect in carried_effects:
            snapshots.append(self._take_snapshot(effect.box))
            self._blend_effect(self.exclude_protected(effect))
        is_layered = not snapshots
        for layer in (*cast_effects, patch):
            snapshots.append(self._take_snapshot(layer.box))
            self._composite_layer(layer)
        self._pasted = PastedObject(patch, cast_effects if is_layered else (), backdrop_snapshots=tuple(snapshots))
        return copy_to_box(patch.alpha, patch.box, self.frame)

    def _take_snapshot(self, box: Box) -> Snapshot:
        box = EMPTY_BOX if box.is_empty else box
        return Snapshot(box, copy_image(self.pixels[box.slices]))

    def _blend_effect(self, patch: Patch) -> None:
        patch.blend_into(self.image, self.effect_mask)

    def _composite_layer(self, patch: Patch) -> None:
        patch.blend_into(self.image, self.effect_mask)


class TransparentCanvas(Canvas):
    """A photo with transparency. Models see it over white, and every change is mapped back to color and alpha."""

    def __init__(self, pixels: Tensor, protect: Tensor | None = None) -> None:
        super().__init__(pixels, protect)
        self.image = flatten_on_white(pixels)

    def clear_area(self, is_cleared: Tensor) -> None:
        """Make the boolean area [H,W] transparent."""
        box = Box.from_mask(is_cleared.float())
        patch = Patch(box, color=torch.ones(box.height, box.width, 3), alpha=is_cleared[box.slices].float())
        patch = self.exclude_protected(patch)
        patch.blend_into(self.image)
        self._update_pixels(patch, self.pixels[box.slices][..., 3] * (1 - patch.alpha))

    def apply_fill(self, patch: Patch, hole: Tensor, is_replacement: bool = False) -> None:
        if patch.box.is_empty:
            return
        patch = self.exclude_protected(patch)
        patch.blend_into(self.image)
        alpha = self.pixels[patch.box.slices][..., 3]
        if not is_replacement:
            context = patch.box.expand_by(_ALPHA_CONTEXT) & self.frame
            filled = fill_alpha(self.pixels[context.slices][..., 3], copy_to_box(hole, patch.box, context) > 0)
            alpha = alpha.lerp(filled[patch.box.get_slices_in(context)], patch.alpha)
        elif (alpha * hole).sum() < 0.1 * hole.sum():
            # A repainted object keeps its outline, but a repainted empty area has only the mask's.
            alpha = torch.maximum(alpha, hole * patch.alpha)
        self._update_pixels(patch, alpha)

    def apply_pixels(self, patch: Patch) -> None:
        super().apply_pixels(patch)
        pixels = self.pixels[patch.box.slices]
        pixels[(self.effect_mask[patch.box.slices] > 0) & (pixels[..., 3] < TRANSPARENT_LEVEL)] = 0
        self.image[patch.box.slices] = flatten_on_white(pixels)

    def _blend_effect(self, patch: Patch) -> None:
        """A shadow on transparency is partial alpha: the least that explains the darkening of white."""
        if patch.box.is_empty:
            return
        before = self.image[patch.box.slices].clone()
        patch.blend_into(self.image)
        transmittance = (self.image[patch.box.slices] / before.clamp(min=1e-6)).amin(2).clamp_(max=1)
        self._update_pixels(patch, 1 - (1 - self.pixels[patch.box.slices][..., 3]) * transmittance)

    def _composite_layer(self, patch: Patch) -> None:
        patch.blend_into(self.image, self.effect_mask)
        composite_over(self.pixels, patch)

    def _update_pixels(self, patch: Patch, alpha: Tensor) -> None:
        """Set `pixels` from `image` and `alpha` [h,w] where `patch` was blended."""
        if patch.box.is_empty:
            return
        pixels = self.pixels[patch.box.slices]
        alpha = alpha.masked_fill(alpha < TRANSPARENT_LEVEL, 0)
        updated = unflatten_from_white(self.image[patch.box.slices], alpha)
        is_changed = (patch.alpha > 0) & (updated != pixels).any(2)
        pixels[is_changed] = updated[is_changed]
        self.image[patch.box.slices] = flatten_on_white(pixels)
        self.effect_mask[patch.box.slices].clamp_(min=patch.alpha * is_changed)


class UndoableCanvas(Canvas):
    """An opaque photo whose removals can be undone. It costs only the edited area, unlike a copy of the photo."""

    def __init__(self, pixels: Tensor) -> None:
        super().__init__(pixels)
        self._undo_snapshots: list[Snapshot] = []

    def apply_fill(self, patch: Patch, hole: Tensor, is_replacement: bool = False) -> None:
        self.apply_pixels(patch)

    def apply_pixels(self, patch: Patch) -> None:
        self._undo_snapshots.append(self._take_snapshot(patch.box))
        patch.blend_into(self.pixels)

    def undo_changes(self) -> None:
        while self._undo_snapshots:
            box, pixels = self._undo_snapshots.pop()
            self.pixels[box.slices] = pixels


def create_canvas(pixels: Tensor, protect: Tensor | None = None) -> Canvas:
    """A canvas that edits `pixels` [H,W,C] in place."""
    return TransparentCanvas(pixels, protect) if has_transparency(pixels) else Canvas(pixels, protect)
