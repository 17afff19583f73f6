"""The public models' files, rebuilt from the keys and shapes that their authors' classes have.

fixtures/upstream-keys.json.xz lists those for each file, at full and at reduced width. fixtures/upstream-outputs.npz
holds the float32 outputs of the authors' code for the narrow files and the images of upstream_values.py.
"""

import json
import lzma
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from crimedit.backends.diffusers.stable_diffusion import DiffusersValidator
from crimedit.models.config import DepthConfig, VitConfig
from crimedit.models.pretrained.install import convert_weights
from crimedit.models.pretrained.registry import PRETRAINED_MODELS, get_ddim_fields
from crimedit.models.pretrained.state_dict import StateDict
from crop_predictions import assert_images_match, predict_crop
from safetensors.torch import save_file
from upstream_values import DDIM_STEPS, SEED, make_images, make_tensor, subsample_image

FIXTURES = Path(__file__).parents[1] / "fixtures"
UPSTREAM_SHAPES = json.loads(lzma.decompress((FIXTURES / "upstream-keys.json.xz").read_bytes()))
NARROW_DEPTH = DepthConfig(
    encoder=VitConfig(size=518, patch=14, width=16, layers=5, heads=2, hidden=64), widths=(4, 6, 8, 10), features=8
)


def make_narrow_spec(spec):
    config = replace(spec.config, vae=replace(spec.config.vae, widths=(32, 32, 32, 64), layers=1))
    if config.genie:
        encoder = replace(config.genie.image_encoder, layers=1, hidden=16)  # the authors' code fixes its width
        config = replace(
            config,
            unet=replace(config.unet, widths=(32, 32, 64, 64), context_dim=48, heads=2),
            inference=replace(config.inference, **get_ddim_fields(DDIM_STEPS)),
            genie=replace(config.genie, image_encoder=encoder),
            depth=config.depth and NARROW_DEPTH,
        )
    else:
        unet = replace(config.unet, widths=(32, 64, 64), depths=(0, 1, 2), context_dim=48, head_dim=16, pooled_dim=24)
        config = replace(config, unet=unet, inference=replace(config.inference, size=64))
    text_encoders = (
        replace(spec.text_encoders[0], width=16, layers=3, heads=2, hidden=32),
        replace(spec.text_encoders[1], width=32, layers=3, heads=4, hidden=64, pooled_dim=24),
    )
    return replace(spec, config=config, text_encoders=text_encoders)


NARROW_SPECS = {name: make_narrow_spec(spec) for name, spec in PRETRAINED_MODELS.items()}


def get_clone_path(source):
    """Return the file's path in a clone of its repository."""
    return f"{source.repository.split('/')[1]}/{source.path}" if source.repository else "GENIE.pt"


@cache
@torch.inference_mode(False)
def make_narrow_tensors(file):
    return {key: make_tensor(file, key, shape) for key, shape in UPSTREAM_SHAPES["narrow"][file].items()}


def make_state_dicts(name):
    """Return a model's narrow upstream files by role."""
    files = {role: get_clone_path(source) for role, source in PRETRAINED_MODELS[name].sources.items()}
    return {role: StateDict(file, dict(make_narrow_tensors(file))) for role, file in files.items()}


def save_upstream_file(tensors, path):
    """Use the authors' container: two of the PyTorch files nest a dictionary per first component of the keys."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        return save_file(tensors, path, {"format": "pt"})
    if path.suffix == ".pth":
        return torch.save(tensors, path)
    nested = {}
    for key, tensor in tensors.items():
        first, rest = key.split(".", 1)
        nested.setdefault(first, {})[rest] = tensor
    return torch.save(nested, path)


def write_upstream_files(name, directory):
    """Return the written paths by role."""
    files = make_state_dicts(name)
    for state_dict in files.values():
        save_upstream_file(state_dict.tensors, directory / state_dict.name)
    return {role: directory / state_dict.name for role, state_dict in files.items()}


@cache
@torch.inference_mode(False)  # the host tests run in inference mode, and share this cache with tests that do not
def get_converted_weights(name, size=None):
    """Return a narrow model's weights, optionally with another window `size`."""
    if size is None:
        return convert_weights(NARROW_SPECS[name], make_state_dicts(name), DiffusersValidator(), torch.float32)
    weights = get_converted_weights(name)
    return replace(weights, config=replace(weights.config, inference=replace(weights.config.inference, size=size)))


def predict_upstream_case(case, backend):
    """Run the input that the authors' code had. A case is a model's name, followed by a task if it has two."""
    image, reference, mask = (torch.tensor(array) for array in make_images(backend.config.inference.size))
    masks = (None, mask.float()) if case.endswith("insert") else (mask.float(), None)
    return predict_crop(backend, image / 255, *masks, reference=reference / 255, seed=SEED)


def assert_upstream_output(case, image):
    with np.load(FIXTURES / "upstream-outputs.npz") as outputs:
        assert_images_match(subsample_image(image), torch.from_numpy(outputs[case]))
