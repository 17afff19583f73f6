"""Applies a model's prediction for one window to the full-resolution image. `patches.py` lists the stages."""

from .effect_transfer import ExtractedEffects, apply_effects, extract_effects
from .patches import compute_edit_patch, compute_repaint_patch, infer_stitch_method, stitch
from .thin_fill import fill_thin_mask
from .thin_masks import split_thin_mask
from .types import Crop, CropPrediction, EditPatch, Stitched, StitchMethod

__all__ = [
    "Crop",
    "CropPrediction",
    "EditPatch",
    "ExtractedEffects",
    "StitchMethod",
    "Stitched",
    "apply_effects",
    "compute_edit_patch",
    "compute_repaint_patch",
    "extract_effects",
    "fill_thin_mask",
    "infer_stitch_method",
    "split_thin_mask",
    "stitch",
]
