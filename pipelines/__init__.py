"""The four edits, written once for the nodes, the command line, evaluation and Python callers."""

from .pipeline import EditPipeline
from .results import Edit, EditResult, EffectMasks
from .types import CropEditor, CropRequest, EditOptions, Inpainter

__all__ = [
    "CropEditor",
    "CropRequest",
    "Edit",
    "EditOptions",
    "EditPipeline",
    "EditResult",
    "EffectMasks",
    "Inpainter",
]
