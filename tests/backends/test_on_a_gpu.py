"""The diffusers backend gives the CPU's images on a GPU."""

import pytest
import torch
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.models.serialization import BUNDLED_WEIGHTS, save_weights
from crop_predictions import predict_crop
from tiny_models import OSOR_LAYOUT, PIXEL, SD15_GENIE, SDXL, make_random_weights, make_scene

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CONFIGS = {"sdxl": SDXL, "osor": OSOR_LAYOUT, "sd15": SD15_GENIE, "pixel": PIXEL}


def predict_images(backend):
    """Run two removals or replacements, then a move if the model can."""
    inference = backend.config.inference
    images = []
    for seed in range(3):
        image, left, right = make_scene(inference.size, inference.size, seed)
        insert_mask = right if seed == 2 and "insert" in inference.scales else None
        reference, _, _ = make_scene(40, 90, seed + 5)
        images.append(
            predict_crop(backend, image, right if seed == 1 else left, insert_mask, reference, seed=seed).image
        )
    return torch.stack(images)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, None) for name in (*BUNDLED_WEIGHTS, *CONFIGS)), ("CrimEdit", torch.float16)]
)
def test_gpu_matches_cpu(tmp_path, name, dtype):
    path = BUNDLED_WEIGHTS.get(name, tmp_path / "weights")
    if name in CONFIGS:
        save_weights(make_random_weights(CONFIGS[name]), path)
    backend = DiffusersBackend.from_file(path, device=torch.device("cuda"), dtype=dtype)
    assert backend.dtype == (torch.float16 if backend.config.vae else torch.float32)
    expected = predict_images(DiffusersBackend.from_file(path, device=torch.device("cpu")))
    assert (predict_images(backend) - expected).abs().mean() < 0.02 * expected.std()
