"""Runs a backend's crop editor on one window."""

import torch
from crimedit.pipelines.editors import CrimEditEditor, GenieEditor
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.samplers.backend import ignore_step


def predict_crop(backend, image, remove_mask, insert_mask=None, reference=None, **options):
    if backend.config.genie:
        request = CropRequest(task="replace", image=image, remove_mask=remove_mask, reference=reference)
        return GenieEditor(backend).predict(request, EditOptions(**options), ignore_step)
    task = "insert" if remove_mask is None else "remove" if insert_mask is None else "move"
    request = CropRequest(task=task, image=image, remove_mask=remove_mask, insert_mask=insert_mask)
    return CrimEditEditor(backend).predict(request, EditOptions(**options), ignore_step)


def assert_images_match(actual, expected, tolerance=1e-3):
    assert expected.std() > 0.02
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
