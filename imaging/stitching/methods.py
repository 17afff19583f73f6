"""The stages that each `StitchMethod` runs."""

from dataclasses import replace

from . import hole_filling, legacy, model_estimates, outline_removal, relighting, repainting
from .compositing import composite_object
from .context import StitchStages
from .types import StitchMethod

_REPAINT_STAGES = StitchStages(
    get_source_margin=repainting.get_grain_margin,
    select_objects=repainting.select_repainted_objects,
    estimate_edit=repainting.estimate_repaint,
    relight_background=repainting.keep_illumination,
    remove_outlines=repainting.keep_illumination,
    fill_hole=repainting.fill_with_prediction,
    composite_object=composite_object,
)

_PIXEL_STAGES = StitchStages(
    get_source_margin=hole_filling.get_source_margin,
    select_objects=hole_filling.select_objects,
    estimate_edit=model_estimates.estimate_pixel_edit,
    relight_background=relighting.relight_background,
    remove_outlines=outline_removal.remove_outlines,
    fill_hole=hole_filling.fill_hole,
    composite_object=composite_object,
)

EDIT_STAGES: dict[StitchMethod, StitchStages] = {
    "pixel": _PIXEL_STAGES,
    "latent": replace(_PIXEL_STAGES, estimate_edit=model_estimates.estimate_latent_edit),
    "legacy": legacy.EDIT_STAGES,
}
REPAINT_STAGES: dict[StitchMethod, StitchStages] = {
    "pixel": _REPAINT_STAGES,
    "latent": _REPAINT_STAGES,
    "legacy": legacy.REPAINT_STAGES,
}
