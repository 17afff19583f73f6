"""The ComfyUI and diffusers backends give the same image from the same weights and noise."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from crimedit.backends.comfyui.backend import ComfyUIBackend
from crimedit.backends.comfyui.loader import load_model, load_model_file
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.light_encoding import LIGHT_WIDTH
from crimedit.models.noise_schedule import SIGMAS
from crimedit.models.serialization import BUNDLED_WEIGHTS, Weights, load_weights
from crimedit.samplers.backend import SamplingInputs
from crimedit.samplers.conditioning import prepare_conditioning
from crimedit.samplers.guidance import Guidance
from crop_predictions import assert_images_match, predict_crop
from old_weight_files import OLD_FILE_ARCHITECTURES, assert_stored_output, extract_old_file
from tiny_models import INFERENCE_CONFIG, OSOR_LAYOUT, PATCH, PIXEL, SD15_GENIE, SDXL, make_random_weights, make_scene

GUIDED = {"seed": 7, "guidance": 1.0, "effects": 2.0}
DDIM = replace(
    INFERENCE_CONFIG,
    sigmas=(*INFERENCE_CONFIG.sigmas[:-1], float(SIGMAS[0])),
    mask_fill_value=0.5,
    start_from_image=True,
)
CONFIGS = {
    "pixel": PIXEL,
    "patch": PATCH,
    "sdxl": SDXL,
    "sdxl-ddim": replace(SDXL, inference=DDIM),
    "sdxl-dpmpp": replace(SDXL, inference=replace(INFERENCE_CONFIG, sampler="dpmpp_2m")),
    "osor": OSOR_LAYOUT,
    "sd15-genie": SD15_GENIE,
}


@cache
def get_backends(name):
    weights = load_weights(BUNDLED_WEIGHTS[name]) if name in BUNDLED_WEIGHTS else make_random_weights(CONFIGS[name])
    return ComfyUIBackend(*load_model(weights)), DiffusersBackend(Networks.from_weights(weights).float())


def predict_with_both(name, *inputs, **options):
    host, reference = (predict_crop(backend, *inputs, **options) for backend in get_backends(name))
    assert_images_match(host.image, reference.image)
    return host, reference


@pytest.mark.parametrize("task", ["remove", "insert", "move"])
@pytest.mark.parametrize("options", [{}, GUIDED, GUIDED | {"rule": "time switch"}, GUIDED | {"rule": "larger change"}])
def test_pixel_unet(task, options):
    image, left, right = make_scene()
    masks = (None if task == "insert" else left, None if task == "remove" else right)
    host, _ = predict_with_both("pixel", image, *masks, **options)
    assert (host.image - image).abs().mean() > 0.005


def test_pixel_unet_with_a_light_token():
    image, _, mask = make_scene(40, 56)
    images = image.movedim(-1, 0).expand(2, -1, -1, -1)
    masks = mask.expand(2, 1, -1, -1)

    def sample_images(backend, light):
        conditioning = prepare_conditioning(backend, images, None, masks, light=light)
        inputs = SamplingInputs(conditioning, torch.zeros_like(images), PIXEL.inference.sigmas, "euler")
        return backend.decode_latents(backend.sample_tasks(inputs, Guidance(None, masks, insert_scale=1)).latents)

    light = torch.linspace(-3, 3, 2 * LIGHT_WIDTH).view(2, -1)
    host, reference = (sample_images(backend, light) for backend in get_backends("pixel"))
    assert_images_match(host, reference, tolerance=1e-4)
    assert (host - sample_images(get_backends("pixel")[0], None)).abs().max() > 5e-4


def test_bundled_crimedit():
    image, mask, _ = make_scene()
    predict_with_both("CrimEdit", image, mask)


@pytest.mark.parametrize("name", ["patch", "sdxl", "sdxl-ddim", "sdxl-dpmpp"])
def test_guided_move(name):
    predict_with_both(name, *make_scene(), **GUIDED)


def test_fast_schedule():
    predict_with_both("sdxl", *make_scene(), **GUIDED, steps=4, fast=True)


@pytest.mark.parametrize("fast", [False, True])
def test_alpha_channel(fast):
    image, mask, _ = make_scene()
    host, reference = predict_with_both("osor", image, mask, fast=fast)
    assert_images_match(host.change_mask, reference.change_mask)


@pytest.mark.parametrize("cfg", [1.0, 3.0])
@pytest.mark.parametrize("options", [{}, {"reference_strength": 0.5, "sam": False, "arsm": False, "paf": False}])
@pytest.mark.parametrize("name", ["GENIE", "sd15-genie"])
def test_genie(name, options, cfg):
    size = get_backends(name)[0].config.inference.size
    image, mask, _ = make_scene(size, size)
    predict_with_both(name, image, mask, reference=make_scene(40, 90, seed=1)[0], seed=3, cfg=cfg, **options)


@pytest.mark.parametrize("name", OLD_FILE_ARCHITECTURES)
def test_old_file_gives_stored_output_in_the_host(tmp_path, name):
    assert_stored_output(name, ComfyUIBackend(*load_model_file(extract_old_file(name, tmp_path))))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (SDXL, "unet.conv_in.bias"),
        (SDXL, "vae.decoder.conv_in.bias"),
        (SDXL, "tasks.insert.pooled"),
        (SD15_GENIE, "reference_unet.conv_in.bias"),
        (SD15_GENIE, "fusion.0.mix"),
        (PIXEL, "unet.head.bias"),
        (PIXEL, "detector.light_head.bias"),
        (PATCH, "light.mix.bias"),
    ],
)
def test_missing_and_unexpected_keys_are_errors(config, key):
    tensors = make_random_weights(config).tensors
    incomplete = {name: tensor for name, tensor in tensors.items() if name != key}
    for load_networks in (load_model, Networks.from_weights):
        with pytest.raises(ValueError, match=r"odd\.safetensors .* unexpected keys \(1\)"):
            load_networks(Weights(config, tensors | {f"{key}_extra": tensors[key]}, "odd.safetensors"))
        with pytest.raises(ValueError, match=r"odd\.safetensors .* missing keys \(1\)"):
            load_networks(Weights(config, incomplete, "odd.safetensors"))
