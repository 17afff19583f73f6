"""Combines a general-purpose inpainter, which paints structure, with this package's model, which knows the effects."""

from dataclasses import dataclass, replace

import torch

from ..imaging.filters import resize_bilinear
from ..imaging.stitching import CropPrediction
from ..samplers.backend import StepCallback
from .types import CropDetector, CropEditor, CropRequest, EditOptions, Inpainter

INPAINT_FILL = 0.6
"""The share of a mask model's window that the repainted area spans."""


@dataclass(frozen=True)
class InstructionEditor:
    """An instruction model as a crop editor. It redraws the whole window, so its output must be registered."""

    inpainter: Inpainter
    detector: CropDetector | None = None

    @property
    def size(self) -> int:
        return self.inpainter.size

    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction:
        prediction = replace(self.inpainter.predict(request, options, on_step), needs_registration=True)
        if request.detection is None or request.remove_mask is None:
            return prediction
        effect_map = request.detection.effect_map[0, 0]
        object_mask = resize_bilinear(request.remove_mask, *effect_map.shape)
        return replace(prediction, change_mask=torch.maximum(effect_map, (object_mask > 0).float()))


def wrap_inpainter(inpainter: Inpainter) -> CropEditor:
    """The crop editor that repaints a region with `inpainter`."""
    return InstructionEditor(inpainter) if inpainter.kind == "instruction" else inpainter
