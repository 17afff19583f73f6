"""Runs a crop editor on the windows of a canvas: plan, size, crop, predict, stitch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from ..imaging import Window, plan_windows
from ..imaging.object_masks import select_main_components
from ..imaging.stitching import Crop, EditPatch, compute_edit_patch, compute_repaint_patch
from ..models.effect_detector import Detection
from .canvas import Canvas
from .detection import MAX_WIDENINGS, WIDENING_FACTOR, fit_window_to_effects
from .progress import Progress
from .types import CropEditor, CropRequest, EditOptions, get_detector

REPLACE_FILL = 0.7
"""The share of its window that a repainted region spans. Repainting needs detail more than context."""


@dataclass(frozen=True)
class WindowEdit:
    """The `edit` of one `crop`, not yet applied. `detection` is the effect detector's output for that crop."""

    crop: Crop
    edit: EditPatch
    detection: Detection | None = None


@dataclass(frozen=True)
class WindowRunner:
    """One editor at work on one canvas."""

    canvas: Canvas
    editor: CropEditor
    options: EditOptions

    def predict_removals(self, mask: Tensor, progress: Progress) -> Iterator[WindowEdit]:
        """Yield the removal of each cluster of `mask` [H,W]. Apply each before asking for the next."""
        detector = get_detector(self.editor)
        windows = plan_windows(mask, self.editor.size)
        for window, window_progress in zip(windows, progress.split_evenly(len(windows)), strict=True):
            if detector is None:
                yield self._predict_with_widening(window, mask, None, window_progress)
            else:
                crop, detection = fit_window_to_effects(self.canvas.image, mask, window, detector)
                if detector.size != self.editor.size:
                    crop = Crop.from_image(self.canvas.image, replace(crop.window, size=self.editor.size), mask)
                yield WindowEdit(crop, self._predict_edit(crop, window_progress, detection), detection)

    def paint_effects(self, insert_mask: Tensor, progress: Progress) -> None:
        """Give the pasted objects in `insert_mask` [H,W] their shadows and reflections."""
        windows = plan_windows(select_main_components(insert_mask), self.editor.size)
        for window, window_progress in zip(windows, progress.split_evenly(len(windows)), strict=True):
            self.canvas.apply_new_effects(self._predict_with_widening(window, None, insert_mask, window_progress).edit)

    def paint_move(self, window: Window, remove_mask: Tensor, insert_mask: Tensor, progress: Progress) -> None:
        """Clear the old position and paint the new effects in one S-CTG pass."""
        self.canvas.apply_new_effects(self._predict_with_widening(window, remove_mask, insert_mask, progress).edit)

    def repaint_region(
        self,
        mask: Tensor,
        progress: Progress,
        *,
        reference: Tensor | None = None,
        is_replacement: bool = True,
        fill: float = REPLACE_FILL,
    ) -> None:
        """Repaint `mask` [H,W] and nothing else: with new content, or with background if not `is_replacement`."""
        windows = plan_windows(mask, self.editor.size, fill)
        for window, window_progress in zip(windows, progress.split_evenly(len(windows)), strict=True):
            crop = Crop.from_image(self.canvas.image, window, remove_mask=mask)
            request = CropRequest(
                task="replace" if is_replacement else "remove",
                image=crop.image,
                remove_mask=crop.remove_mask,
                reference=reference,
                window=window,
            )
            edit = compute_repaint_patch(crop, self.editor.predict(request, self.options, window_progress.report_step))
            self.canvas.apply_fill(edit.patch, edit.hole, is_replacement)

    def _predict_with_widening(
        self, window: Window, remove_mask: Tensor | None, insert_mask: Tensor | None, progress: Progress
    ) -> WindowEdit:
        """Predict again in a wider window while the change runs over the window's edge."""
        for _ in range(MAX_WIDENINGS + 1):
            crop = Crop.from_image(self.canvas.image, window, remove_mask=remove_mask, insert_mask=insert_mask)
            edit = self._predict_edit(crop, progress)
            if edit.overflow.is_empty:
                break
            window = window.widen_towards(edit.overflow, WIDENING_FACTOR)
        return WindowEdit(crop, edit)

    def _predict_edit(self, crop: Crop, progress: Progress, detection: Detection | None = None) -> EditPatch:
        request = CropRequest(
            task="remove", image=crop.image, remove_mask=crop.remove_mask, window=crop.window, detection=detection
        )
        if crop.has_insertion:
            request = replace(request, task="move", insert_mask=crop.insert_mask)
            if not crop.has_removal:
                request = replace(request, task="insert", remove_mask=None)
        return compute_edit_patch(crop, self.editor.predict(request, self.options, progress.report_step))
