"""Pastes an object and gives it new shadows and reflections. Insertion and the second half of a move share it."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from ..imaging.boxes import EMPTY_PATCH, Box, Patch
from ..imaging.harmonization import harmonize_patch
from .canvas import Canvas, create_canvas
from .editors import BackendEditor, CrimEditEditor, require_task
from .lighting import Lighting, LightingControls, SceneAnalyzer, cast_effects, is_blank_backdrop, resolve_lighting
from .progress import Progress
from .results import Edit
from .types import CropEditor, EditOptions
from .window_runner import WindowRunner


@dataclass(frozen=True)
class Inserter:
    """The model and the settings that make an object's new effects.

    They are cast from the object's silhouette at the photo's resolution, or painted by the model.

    Attributes:
        match_mask: [H,W], an object in the photo whose shadow the new one should match.
        harmonize: from 0 to 1, how far the object's color, focus and grain follow the backdrop's.
    """

    editor: CropEditor
    options: EditOptions
    controls: LightingControls = field(default_factory=LightingControls)
    match_mask: Tensor | None = None
    harmonize: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.harmonize <= 1:
            raise ValueError(f"harmonize must be in [0, 1], got {self.harmonize}.")
        if self.is_directed and self.options.new_effects is not None:
            names = ", ".join(self.controls.get_given_values()) or "match_shadow"
            raise ValueError(
                f"new_effects is {self.options.new_effects!r}, but {names} asks for a cast shadow. "
                "Set one of them to auto."
            )

    @property
    def is_directed(self) -> bool:
        """Whether any lighting control or a match mask is set."""
        return not self.controls.is_auto or self.match_mask is not None

    @property
    def effect_strength(self) -> float:
        """The `effects` option as a factor, which is 1 at the weights' default."""
        if self.options.effects is None:
            return 1.0
        default_scale = 0.0
        if isinstance(self.editor, BackendEditor):
            default_scale = self.editor.config.inference.scales.get("insert", 0.0)
        return (1 + self.options.effects) / (1 + default_scale)

    def require_insertion(self) -> None:
        if isinstance(self.editor, BackendEditor):
            require_task(self.editor.config, "insert")

    def prepare_patch(self, canvas: Canvas, patch: Patch) -> Patch:
        """The part of the object `patch` within the canvas, harmonized."""
        return harmonize_patch(clip_patch(patch, canvas.frame), canvas.pixels, self.harmonize)

    def resolve_lighting(
        self, canvas: Canvas, patch: Patch, own_mask: Tensor | None = None, progress: Progress | None = None
    ) -> Lighting:
        """The values of the controls. A moved object passes `own_mask` [H,W], so that "auto" keeps its own light."""
        analyzer = None
        if isinstance(self.editor, CrimEditEditor) and self.editor.detector is not None:
            analyzer = SceneAnalyzer(self.editor.size, self.editor.backend.detect_effects)

        def paint_draft(draft: Tensor, draft_patch: Patch) -> Tensor:
            draft_inserter = Inserter(self.editor, replace(self.options, effects=None))
            return draft_inserter.paint_patch(create_canvas(draft), draft_patch, progress or Progress()).image

        can_insert = not isinstance(self.editor, BackendEditor) or "insert" in self.editor.config.inference.scales
        match_mask = own_mask if self.match_mask is None else self.match_mask
        paint_effects = paint_draft if can_insert else None
        return resolve_lighting(canvas.pixels, patch, self.controls, analyzer, match_mask, paint_effects)

    def insert_patch(self, canvas: Canvas, patch: Patch, progress: Progress, *, is_moved: bool = False) -> Edit:
        """Insert the object `patch`, which may extend beyond the canvas."""
        if self._should_paint(canvas, patch, is_moved):
            return self.paint_patch(canvas, patch, progress)
        return self.insert_with_lighting(canvas, patch, self.resolve_lighting(canvas, patch, progress=progress))

    def _should_paint(self, canvas: Canvas, patch: Patch, is_moved: bool) -> bool:
        if self.options.new_effects == "painted":
            return True
        if self.is_directed or is_blank_backdrop(canvas.pixels, patch):
            return False
        # A small model's effects are too coarse for a photo, and only tell where the light is.
        is_small_model = isinstance(self.editor, BackendEditor) and self.editor.config.architecture != "latent_unet"
        return is_moved or not is_small_model

    def paint_patch(self, canvas: Canvas, patch: Patch, progress: Progress) -> Edit:
        self.require_insertion()
        insert_mask = canvas.paste_object(self.prepare_patch(canvas, patch))
        WindowRunner(canvas, self.editor, self.options).paint_effects(insert_mask, progress)
        return canvas.to_edit()

    def insert_with_lighting(self, canvas: Canvas, patch: Patch, lighting: Lighting) -> Edit:
        effects = cast_effects(canvas.pixels, patch, lighting, self.effect_strength)
        canvas.paste_object(self.prepare_patch(canvas, patch), cast_effects=(effects.reflection, effects.shadow))
        return replace(canvas.to_edit(), controls=lighting.get_control_values())


def clip_patch(patch: Patch, frame: Box) -> Patch:
    box = patch.box & frame
    if box.is_empty:
        return EMPTY_PATCH
    slices = box.get_slices_in(patch.box)
    return Patch(box, patch.color[slices], patch.alpha[slices])
