"""Given the predictions of release 0.5.0's models, the pipeline gives that release's results."""

import numpy as np
import pytest
import torch
from crimedit import EditPipeline
from crimedit.imaging.stitching import CropPrediction
from fake_editors import FIXTURES_DIRECTORY, load_stored_scene


class ReplayEditor:
    def __init__(self, predictions):
        self.predictions = list(torch.from_numpy(predictions) / 255)
        self.size = len(self.predictions[0])

    def predict(self, request, options, on_step):
        return CropPrediction(self.predictions.pop(0), "legacy", reference=request.reference)


def run_job(pipeline, job):
    scene = load_stored_scene(2)
    source = load_stored_scene(1)
    if job == "remove":
        return pipeline.remove_object(scene.photo, scene.mask)
    if job == "insert":
        placement = {"x": 32, "y": 45, "scale": 0.8, "rotation": 10}
        return pipeline.insert_object(scene.photo, source.photo, cutout_mask=source.mask, **placement)
    if job == "replace":
        return pipeline.replace_region(
            scene.photo, scene.mask, source.photo, reference_mask=source.mask, alignment="model"
        )
    return pipeline.move_object(scene.photo, scene.mask, dx=22, dy=3, new_effects=job)


@pytest.mark.parametrize(
    ("job", "min_decibels"), [("insert", 55), ("replace", 55), ("remove", 21), ("carried", 24), ("painted", 27)]
)
def test_replayed_predictions_give_the_stored_result(job, min_decibels):
    """The limit is on the stored change over the deviation from it. 55 dB is the fixture's rounding.

    A removal's hole has another texture synthesis and margin than in 0.5.0, so its limits are lower.
    """
    stored = np.load(FIXTURES_DIRECTORY / "edit-outputs-by-0.5.0.npz")
    editor = ReplayEditor(stored[f"{job}_predictions"])
    result = run_job(EditPipeline(editor), job)
    expected_change = torch.from_numpy(stored[job]) / 1020
    deviation = result.image - load_stored_scene(2).photo - expected_change
    assert not editor.predictions
    assert 10 * (expected_change.square().sum() / deviation.square().sum()).log10() > min_decibels


def test_bundled_genie_gives_the_stored_result():
    stored = np.load(FIXTURES_DIRECTORY / "edit-outputs-by-0.5.0.npz")
    result = run_job(EditPipeline.from_pretrained(device="cpu"), "replace")
    error = (result.image - load_stored_scene(2).photo - torch.from_numpy(stored["replace"]) / 1020).abs()
    # The stored result came from a prediction rounded to 8 bits, which shifts the fitted warp slightly.
    assert error[result.effect_mask > 0].mean() < 1 / 255
