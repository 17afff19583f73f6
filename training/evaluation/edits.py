"""Runs one edit through `EditPipeline`, and adds the errors of its regions to a `RegionPSNR`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...imaging.placement import Placement, place
from ...pipelines.pipeline import EditPipeline
from .cases import GroundTruth
from .regions import RegionPSNR, find_effect_region

MASKED_PIXEL_VALUE = 0.5


@dataclass(frozen=True, kw_only=True)
class EditOutcome:
    """Images [H, W, 3], and the boolean masks [H, W] of the regions to score."""

    input_image: Tensor  # after pasting, and before the model runs
    result: Tensor
    target: Tensor
    regions: dict[str, Tensor]
    reference: Tensor | None = None


def _run_removal(truth: GroundTruth, pipeline: EditPipeline, **options: Any) -> EditOutcome:
    assert truth.background is not None
    return EditOutcome(
        input_image=truth.image,
        result=pipeline.remove_object(truth.image, truth.mask, **options).image,
        target=truth.background,
        regions={
            "removed object": truth.mask > 0.5,
            "its effects": find_effect_region(truth.image, truth.background, truth.mask),
        },
    )


def _run_insertion(truth: GroundTruth, pipeline: EditPipeline, **options: Any) -> EditOutcome:
    assert truth.background is not None
    return EditOutcome(
        input_image=torch.lerp(truth.background, truth.image, truth.mask[..., None]),
        result=pipeline.insert_object(truth.background, truth.image, cutout_mask=truth.mask, **options).image,
        target=truth.image,
        regions={"inserted effects": find_effect_region(truth.image, truth.background, truth.mask)},
    )


def _run_move(truth: GroundTruth, pipeline: EditPipeline, **options: Any) -> EditOutcome:
    assert truth.moved_image is not None
    dx, dy = truth.shift
    pasted, new_mask = place(truth.image, truth.image, truth.mask, Placement(dx, dy))
    if truth.moved_mask is not None:  # perspective changes the outline a little
        new_mask = torch.maximum(new_mask, truth.moved_mask)
    regions = {"move: old place": (truth.mask > 0.5) & (new_mask == 0)}
    if truth.background is not None:
        both_masks = torch.maximum(truth.mask, new_mask)
        old_effects = find_effect_region(truth.image, truth.background, both_masks)
        new_effects = find_effect_region(truth.moved_image, truth.background, both_masks)
        # In a short move the two overlap. The input is already correct there, so only "all" includes the overlap.
        regions["move: old effects"] = old_effects & ~new_effects
        regions["move: new effects"] = new_effects & ~old_effects
        regions["move: all effects"] = old_effects | new_effects
    result = pipeline.move_object(truth.image, truth.mask, dx=dx, dy=dy, **options).image
    return EditOutcome(input_image=pasted, result=result, target=truth.moved_image, regions=regions)


def _run_replacement(truth: GroundTruth, pipeline: EditPipeline, **options: Any) -> EditOutcome:
    assert truth.reference is not None
    # The image is its own target, so its masked pixels must reach neither the model nor the stitch.
    is_masked = truth.mask > 0
    masked_image = torch.where(is_masked[..., None], MASKED_PIXEL_VALUE, truth.image)
    # Other alignments draw the reference itself, and would not score the model.
    options.setdefault("alignment", "model")
    return EditOutcome(
        input_image=masked_image,
        result=pipeline.replace_region(masked_image, is_masked.float(), truth.reference, **options).image,
        target=truth.image,
        regions={"repainted object": truth.mask > 0.5},
        reference=truth.reference,
    )


_JOB_RUNNERS = {"remove": _run_removal, "insert": _run_insertion, "move": _run_move, "replace": _run_replacement}


def evaluate_edit(
    job: str, truth: GroundTruth, pipeline: EditPipeline, region_psnr: RegionPSNR, **options: Any
) -> EditOutcome:
    """`options` are keywords of the pipeline's method for `job`."""
    outcome = _JOB_RUNNERS[job](truth, pipeline, mask_marks="object", **options)
    for name, region in outcome.regions.items():
        region_psnr.add_errors(name, region, outcome.input_image, outcome.result, outcome.target)
    return outcome
