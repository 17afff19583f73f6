"""The backend's optimizations and precisions give the plain computation's result, on any device."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from crimedit import EditPipeline
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.noise_schedule import make_sigmas
from crimedit.models.pretrained.registry import OSOR
from crimedit.models.serialization import BUNDLED_WEIGHTS, load_weights, save_weights
from crimedit.pipelines.types import EditOptions
from crimedit.samplers.schedules import get_schedule
from crimedit.samplers.solvers import sample_ode
from crop_predictions import assert_images_match, predict_crop
from tiny_models import INFERENCE_CONFIG, PATCH, PIXEL, SDXL, make_random_weights, make_scene
from torch.utils._python_dispatch import TorchDispatchMode

CPU = torch.device("cpu")
FIFTY_STEPS = replace(INFERENCE_CONFIG, sigmas=make_sigmas(list(range(981, 0, -20))))


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("config", [SDXL, PIXEL], ids=["sdxl", "pixel"])
def test_optimized_loading_changes_no_result(tmp_path, config, quantize):
    save_weights(make_random_weights(config), tmp_path / "weights", quantize=quantize)
    plain = DiffusersBackend(Networks.from_weights(load_weights(tmp_path / "weights")))
    optimized = DiffusersBackend.from_file(tmp_path / "weights", device=CPU)
    expected = predict_crop(plain, *make_scene()).image
    assert_images_match(predict_crop(optimized, *make_scene()).image, expected, tolerance=1e-4)


@pytest.mark.parametrize(
    ("config", "dtype", "unet_dtype", "vae_dtype"),
    [
        (SDXL, torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (SDXL, torch.float16, torch.float16, torch.float32),
        (PIXEL, torch.bfloat16, torch.float32, None),
        (PIXEL, torch.float16, torch.float32, None),
    ],
)
def test_half_precision_is_close_to_float32(tmp_path, config, dtype, unet_dtype, vae_dtype):
    save_weights(make_random_weights(config), tmp_path / "weights")
    full = DiffusersBackend.from_file(tmp_path / "weights", device=CPU)
    half = DiffusersBackend.from_file(tmp_path / "weights", device=CPU, dtype=dtype)
    assert (half.dtype, half.networks.vae and half.networks.vae.dtype) == (unet_dtype, vae_dtype)
    expected = predict_crop(full, *make_scene(32, 32), steps=1).image
    actual = predict_crop(half, *make_scene(32, 32), steps=1).image
    assert 0 < (actual - expected).abs().mean() < 0.1 * expected.std()


def test_pixel_latent_is_the_scaled_image():
    backend = DiffusersBackend(Networks.from_weights(make_random_weights(PIXEL)))
    images = torch.tensor([0.0, 0.5, 1.0]).view(1, 3, 1, 1)
    latents = backend.encode_images(images)
    assert latents.flatten().tolist() == [-0.125, 0, 0.125]
    assert torch.equal(backend.decode_latents(latents), images)


def test_fast_schedule_takes_ten_steps_over_the_same_range():
    sigmas, sampler = get_schedule(FIFTY_STEPS, fast=True)
    assert (len(sigmas), sampler) == (11, "dpmpp_2m")
    assert (sigmas[0], sigmas[-1]) == pytest.approx((FIFTY_STEPS.sigmas[0], 0))
    assert FIFTY_STEPS.sigmas[-2] < sigmas[-2] < FIFTY_STEPS.sigmas[-3]


def test_fast_schedule_leaves_short_recipes_unchanged():
    for inference in (OSOR.config.inference, PIXEL.inference):
        assert get_schedule(inference, fast=True) == (inference.sigmas, inference.sampler)
    assert get_schedule(OSOR.config.inference, 4, fast=True)[0] == pytest.approx(OSOR.config.inference.sigmas)


def test_fast_schedule_is_accurate_for_gaussian_data():
    """Data of unit variance has the denoiser x / (1 + sigma²), and its flow scales x by sqrt(1 + sigma²)."""

    def measure_error(steps, fast):
        sigmas, sampler = get_schedule(FIFTY_STEPS, steps, fast)
        start = torch.tensor((1 + sigmas[0] ** 2) ** 0.5)
        return abs(sample_ode(lambda x, sigma: x / (1 + sigma**2), start, sigmas, sampler) - 1)

    assert measure_error(None, fast=True) < 0.1 < measure_error(10, fast=False)


def test_fast_removal_decodes_only_the_alpha_region():
    inference = replace(INFERENCE_CONFIG, size=256, scales={"remove": 0.0}, start_from_image=True, sigmas=(1.0, 0.0))
    config = replace(SDXL, unet=replace(SDXL.unet, out_channels=5), inference=inference)
    networks = Networks.from_weights(make_random_weights(config))
    networks.unet.conv_out.bias.data[4] = -20
    pixel_counts = []
    networks.vae.decoder.register_forward_hook(lambda _, inputs, output: pixel_counts.append(output.shape[2:].numel()))
    image, mask, _ = make_scene(256, 256)
    result = EditPipeline.from_backend(DiffusersBackend(networks)).remove_object(image, mask, fast=True)
    assert sum(pixel_counts) < 256**2 / 2
    assert (result.image - image)[mask == 1].abs().mean() > 0.02
    assert (result.effect_mask > 0).sum() < 150**2


def test_single_step_drops_a_scale_that_needs_an_unguided_last_step():
    assert EditOptions(steps=1).get_scale(PATCH.inference, "remove") == 0
    assert EditOptions().get_scale(PATCH.inference, "remove") == 1.5
    assert EditOptions(steps=1, guidance=2).get_scale(PATCH.inference, "remove") == 2
    assert EditOptions(steps=1).get_scale(FIFTY_STEPS, "remove") == 1.5


class OperatorRecorder(TorchDispatchMode):
    """Records the operators and dtypes that run inside the forward passes of `networks`' children."""

    def __init__(self, networks):
        super().__init__()
        self.names = set()
        self.depth = 0
        for module in [*networks.children(), *networks._denoisers.values()]:
            module.register_forward_pre_hook(lambda *_: self.change_depth(1))
            module.register_forward_hook(lambda *_: self.change_depth(-1), always_call=True)

    def change_depth(self, step):
        self.depth += step

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if self.depth:
            self.names |= {str(operator), str(getattr(result, "dtype", ""))}
        return result


@pytest.mark.parametrize("source", [BUNDLED_WEIGHTS["GENIE"], PIXEL, PATCH], ids=["genie", "pixel", "patch"])
def test_pixel_space_models_use_no_operator_that_mps_lacks(source):
    weights = load_weights(source) if isinstance(source, Path) else make_random_weights(source)
    backend = DiffusersBackend(Networks.from_weights(weights).float())
    image, left, right = make_scene(backend.config.inference.size, backend.config.inference.size)
    with OperatorRecorder(backend.networks) as recorder:
        predict_crop(backend, image, left, right, reference=image)
    assert "aten.convolution.default" in recorder.names
    assert not [name for name in recorder.names if re.search("cummax|cummin|adaptive|float64|scatter_reduce", name)]
