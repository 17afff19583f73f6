"""The shipped workflows on a GPU, with the host's own choice of precision and memory management, beside the CPU."""

import pytest
import torch
from comfyui_path import COMFYUI_DIRECTORY
from comfyui_server import load_api_workflow, start_server
from crimedit.models.serialization import save_weights
from upstream_checkpoints import get_converted_weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE_ARGUMENTS = {
    "default": (),
    "offloading": ("--novram",),
    "gpu_only": ("--gpu-only",),
    "float32_vae": ("--fp32-vae",),
}
JOBS = ("remove", "insert", "move", "replace")
TEMPLATES = [*JOBS, *(f"{job}-parts" for job in JOBS), "effects-sweep", "osor-remove", "osor-move", "mimicbrush"]


@pytest.fixture(scope="module", params=DEVICE_ARGUMENTS.values(), ids=DEVICE_ARGUMENTS)
def gpu_server(request, tmp_path_factory, server):
    with start_server(COMFYUI_DIRECTORY, tmp_path_factory.mktemp("comfyui"), request.param) as running_server:
        for name in ("osor", "mimicbrush"):
            for directory in (server.models_directory, running_server.models_directory):
                save_weights(get_converted_weights(name, size=64), directory / "crimedit" / f"{name}.safetensors")
        yield running_server


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_matches_cpu(server, gpu_server, name, request):
    if name == "osor-move" and "float32_vae" not in request.node.name:
        reason = "the random model's change is at the stitch's threshold, which a bfloat16 VAE crosses on a CPU too"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    [expected] = server.run_and_get_images(load_api_workflow(name))
    [actual] = gpu_server.run_and_get_images(load_api_workflow(name))
    assert gpu_server.get("/system_stats").json()["devices"][0]["type"] == "cuda"
    assert (actual - expected).abs().mean() < 0.5 / 255
