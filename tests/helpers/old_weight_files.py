"""Weight files in formats 1 to 4, and the outputs that release 0.5.0 gives for them.

Each file in fixtures/weights was written by the first commit of its format. Its tensors repeat one table of 509 random
numbers, so that it compresses to a few kilobytes.
"""

import lzma
from pathlib import Path

import numpy as np
import torch
from crop_predictions import assert_images_match, predict_crop
from tiny_models import make_scene

FIXTURES = Path(__file__).parents[1] / "fixtures" / "weights"
OLD_FILE_ARCHITECTURES = {
    "format-1": "patch_unet",
    "format-2": "patch_unet",
    "format-3": "patch_unet",
    "format-4": "patch_unet",
    "format-1-genie": "latent_unet",
    "format-4-osor": "latent_unet",
}


def extract_old_file(name, directory):
    path = directory / f"{name}.safetensors"
    path.write_bytes(lzma.decompress((FIXTURES / f"{name}.safetensors.xz").read_bytes()))
    return path


def assert_stored_output(name, backend, outputs_path=FIXTURES / "outputs.npz"):
    inference = backend.config.inference
    image, left, right = make_scene(inference.size, inference.size)
    reference, _, _ = make_scene(inference.size, inference.size, seed=1)
    prediction = predict_crop(backend, image, left, right if "insert" in inference.scales else None, reference)
    with np.load(outputs_path) as outputs:
        assert_images_match(prediction.image, torch.from_numpy(outputs[name]), tolerance=2e-4)
