"""All windows of a photo at once, for graphs in which a model runs between cropping and stitching."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ..imaging import Box, Window, normalize_image, normalize_mask, plan_windows
from ..imaging.filters import resize_image
from ..imaging.mask_holes import fill_object_holes
from ..imaging.stitching import Crop, CropPrediction, compute_edit_patch, compute_repaint_patch, infer_stitch_method
from ..imaging.stitching.types import StitchMethod
from ..imaging.transparency import flatten_on_white, has_transparency
from . import notices
from .canvas import create_canvas
from .results import Edit


@dataclass(frozen=True, kw_only=True)
class CropPlan:
    """A photo [H,W,C], its masks [H,W] (None if empty), and their windows."""

    image: Tensor
    visible_image: Tensor  # what a model sees: `image`, over white if it has transparency
    mask: Tensor | None
    insert_mask: Tensor | None
    windows: list[Window]

    @classmethod
    def create(cls, image: Tensor, mask: Tensor | None, insert_mask: Tensor | None, size: int, fill: float) -> Self:
        """Both masks together are a move, and share one window."""
        image = normalize_image(image)
        mask = _normalize_optional_mask(mask, image)
        insert_mask = _normalize_optional_mask(insert_mask, image)
        if mask is not None:
            fill_object_holes(mask, image)
        if mask is not None and insert_mask is not None:
            frame = Box.from_image(image)
            windows = [Window.from_move(Box.from_mask(mask), Box.from_mask(insert_mask), frame, size, fill)]
        else:
            subject_mask = insert_mask if mask is None else mask
            windows = [] if subject_mask is None else plan_windows(subject_mask, size, fill)
        visible_image = flatten_on_white(image) if has_transparency(image) else image
        return cls(image=image, visible_image=visible_image, mask=mask, insert_mask=insert_mask, windows=windows)

    @property
    def notices(self) -> tuple[str, ...]:
        return () if self.windows else (notices.NO_MASK,)

    def crop_window(self, window: Window) -> tuple[Tensor, Tensor, Tensor]:
        """The image [size,size,3], the mask and the insertion mask [size,size] in `window`."""
        crop = Crop.from_image(self.visible_image, window, self.mask, self.insert_mask)
        return crop.image, crop.remove_mask, crop.insert_mask

    def stitch_predictions(
        self,
        predictions: list[Tensor],
        *,
        protect: Tensor | None = None,
        effects: bool = True,
        reference: Tensor | None = None,
        method: StitchMethod | None = None,
        register: bool = False,
    ) -> Edit:
        """Apply one prediction [n,n,C] per window. The options are those of `imaging.stitch`."""
        canvas = create_canvas(self.image.clone(), None if protect is None else normalize_mask(protect, self.image))
        for window, predicted_image in zip(self.windows, predictions, strict=True):
            crop = Crop.from_image(canvas.image, window, self.mask, self.insert_mask)
            predicted_image = normalize_image(predicted_image)[..., :3]
            # The model saw the photo before the other windows' edits, so its output would bring their shadows back.
            earlier_change = crop.image - window.crop_image(self.visible_image)
            prediction = CropPrediction(
                predicted_image + resize_image(earlier_change, *predicted_image.shape[:2]),
                method=method or infer_stitch_method(len(predicted_image)),
                reference=reference,
                needs_registration=register,
            )
            edit = compute_edit_patch(crop, prediction) if effects else compute_repaint_patch(crop, prediction)
            if crop.has_removal:
                canvas.apply_fill(edit.patch, edit.hole, is_replacement=not effects)
            else:
                canvas.apply_new_effects(edit)
        return canvas.to_edit(*self.notices)


def _normalize_optional_mask(mask: Tensor | None, image: Tensor) -> Tensor | None:
    if mask is None:
        return None
    mask = normalize_mask(mask, image)
    return mask if mask.any() else None
