"""The options of an edit, and the crop editor: the one interface between the pipeline and a model."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol, get_args

from torch import Tensor

from ..imaging import Window
from ..imaging.stitching import CropPrediction
from ..models.config import InferenceConfig, NewEffects, Region, Rule, Task
from ..models.effect_detector import Detection
from ..samplers.backend import StepCallback
from ..samplers.guidance import DEFAULT_SWITCH

type InpainterKind = Literal["mask", "instruction"]


@dataclass(frozen=True, kw_only=True)
class EditOptions:
    """Sampling options. None takes the value from the weights' inference config."""

    seed: int = 0
    steps: int | None = None
    fast: bool = False  # trade the exact configured result for speed: see `get_schedule` and `get_changed_cells`
    guidance: float | None = None  # w for removal
    effects: float | None = None  # w for insertion
    rule: Rule | None = None
    switch: int = DEFAULT_SWITCH
    region: Region | None = None
    guide_inserted_object: bool | None = None
    new_effects: NewEffects | None = None
    cfg: float | None = None  # this and the following are GENIE's
    shape_control: bool | None = None
    reference_strength: float = 1.0
    sam: bool = True
    arsm: bool = True
    paf: bool = True

    def __post_init__(self) -> None:
        for name in ("guidance", "effects", "cfg", "reference_strength"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and 0 or more, got {value}.")
        for name, choices in (("rule", Rule), ("region", Region), ("new_effects", NewEffects)):
            value = getattr(self, name)
            if value is not None and value not in get_args(choices):
                raise ValueError(f"{name} must be one of {get_args(choices)} or None, got {value!r}.")

    def get_scale(self, inference: InferenceConfig, task: Task) -> float:
        """The guidance scale of `task`."""
        scale = {"remove": self.guidance, "insert": self.effects, "replace": self.cfg}[task]
        if scale is not None:
            return scale
        if task == "remove" and self.steps == 1 and inference.guided_until:
            return 0.0  # the default scale relies on an unguided last step, and leaves a bright patch without one
        return inference.scales.get(task, 0.0)


@dataclass(frozen=True, kw_only=True)
class CropRequest:
    """One window for a crop editor. An inserted or moved object is already pasted into `image`."""

    task: Literal["remove", "insert", "move", "replace"]
    image: Tensor  # [size,size,3]
    remove_mask: Tensor | None = None  # [size,size], soft: what to remove or repaint
    insert_mask: Tensor | None = None  # [size,size], the pasted object's opacity
    reference: Tensor | None = None  # [h,w,3], for "replace"
    window: Window | None = None  # where `image` lies in the photo; the pipeline always sets it
    detection: Detection | None = None  # the editor's own detector's output for this window, if it has run


class CropDetector(Protocol):
    """Finds the shadows and reflections of a masked object in a window."""

    @property
    def size(self) -> int: ...

    def __call__(self, image: Tensor, mask: Tensor) -> Detection:
        """`image` is [size,size,3] and `mask` [size,size]. The result is a batch of one, on the CPU."""
        ...


class CropEditor(Protocol):
    """A model that edits one square window. If it also has a `detector` attribute, that sizes its windows."""

    @property
    def size(self) -> int:
        """The side of its windows, in pixels."""
        ...

    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction: ...


class Inpainter(CropEditor, Protocol):
    """A general-purpose model. A "mask" model fills the mask; an "instruction" model redraws the whole window."""

    @property
    def kind(self) -> InpainterKind: ...


def get_detector(editor: CropEditor) -> CropDetector | None:
    return getattr(editor, "detector", None)
