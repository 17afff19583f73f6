"""A training run's weight file gives the same prediction in ComfyUI as on diffusers."""

import pytest
import torch
from crimedit.backends.comfyui.backend import ComfyUIBackend
from crimedit.backends.comfyui.loader import load_model_file
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.pipelines.editors import CrimEditEditor, GenieEditor
from crimedit.pipelines.types import CropRequest, EditOptions
from tiny_models import SD15_GENIE, SDXL, make_scene
from training_helpers import run_training, save_initial_weights


@pytest.mark.parametrize(("script", "config"), [("crimedit", SDXL), ("genie", SD15_GENIE)], ids=["crimedit", "genie"])
def test_lora_run_weights_predict_equally_on_both_backends(script, config, tmp_path):
    with torch.inference_mode(False):
        initial_path = save_initial_weights(tmp_path, config)
        path = run_training(script, tmp_path / "run", "--preset lora --data scenes --steps 1", init=initial_path)
    image, mask, _ = make_scene(32, 32)
    request = CropRequest(task="replace" if config.genie else "remove", image=image, remove_mask=mask, reference=image)
    editor_class = GenieEditor if config.genie else CrimEditEditor
    backends = [
        ComfyUIBackend(*load_model_file(path, config.kind)),
        DiffusersBackend.from_file(path, device=torch.device("cpu")),
    ]
    in_host, on_diffusers = (
        editor_class(backend).predict(request, EditOptions(steps=2), lambda done, total: None).image
        for backend in backends
    )
    assert in_host.std() > 0.02
    torch.testing.assert_close(in_host, on_diffusers, atol=2e-3, rtol=0)
