"""Takes masked objects and their effects out of a canvas. Removal and the first half of a move share it."""

from dataclasses import dataclass

from torch import Tensor

from ..imaging.boxes import allocate_zeros
from ..imaging.flat_fill import split_flat_mask
from ..imaging.stitching import ExtractedEffects, extract_effects, fill_thin_mask, split_thin_mask
from .canvas import Canvas
from .effect_masks import add_repaint_area
from .inpainting import INPAINT_FILL, InstructionEditor
from .progress import Progress
from .types import CropEditor, EditOptions, Inpainter, get_detector
from .window_runner import WindowRunner


@dataclass(frozen=True)
class Remover:
    """A model that removes, and optionally an `inpainter` that paints what was behind the object."""

    editor: CropEditor
    options: EditOptions
    inpainter: Inpainter | None = None

    def remove_objects(
        self, canvas: Canvas, mask: Tensor, progress: Progress, *, keep_effects: bool = False
    ) -> list[ExtractedEffects]:
        """Remove the objects in `mask` [H,W]. With `keep_effects`, returns the effects that were taken away.

        Wires, text and dust are too thin for a model's window, and marks on a flat color need no model. Both are
        filled at the photo's own resolution.
        """
        mask, thin_mask = split_thin_mask(mask)
        for patch in fill_thin_mask(canvas.pixels, thin_mask, mask):
            canvas.apply_pixels(patch)
        mask, flat_patches = split_flat_mask(canvas.pixels, mask)
        for patch in flat_patches:
            canvas.apply_pixels(patch)

        editor = self.editor
        mask_inpainter = None
        if self.inpainter is not None and self.inpainter.kind == "instruction":
            editor = InstructionEditor(self.inpainter, detector=get_detector(self.editor))
        elif self.inpainter is not None:
            mask_inpainter = self.inpainter
        stages = progress.split_evenly(1 if mask_inpainter is None else 2)

        extracted = []
        repaint_mask = None if mask_inpainter is None else allocate_zeros(*mask.shape)
        for removal in WindowRunner(canvas, editor, self.options).predict_removals(mask, stages[0]):
            if repaint_mask is not None:
                add_repaint_area(repaint_mask, removal)
            if keep_effects and not removal.edit.patch.box.is_empty:
                edit = removal.edit if canvas.protect is None else removal.edit.protect_region(canvas.protect)
                extracted.append(extract_effects(removal.crop, edit))
            canvas.apply_fill(removal.edit.patch, removal.edit.hole)
        if mask_inpainter is not None and repaint_mask is not None:
            # It sees the window with the effects already lifted: a shadow would prompt it to paint a new object.
            runner = WindowRunner(canvas, mask_inpainter, self.options)
            runner.repaint_region(repaint_mask, stages[1], is_replacement=False, fill=INPAINT_FILL)
        return extracted
