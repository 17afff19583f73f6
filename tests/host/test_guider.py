"""The component CrimEdit nodes with the host's own sampler."""

from dataclasses import replace

import comfy.model_management
import comfy.samplers
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_model_advanced import RescaleCFG
from crimedit.backends.comfyui.backend import ComfyUIBackend
from crimedit.backends.comfyui.loader import load_model
from crimedit.nodes.editing import CrimEditRemove
from crimedit.nodes.loaders import CrimEditLoader, GenieLoader
from crimedit.nodes.sampling import CrimEditConditioning, CrimEditGuider, CrimEditSchedule
from crimedit.samplers.schedules import generate_noise
from crop_predictions import predict_crop
from tiny_models import OSOR_LAYOUT, PIXEL, SDXL, make_random_weights, make_scene

IMAGE, LEFT, RIGHT = (tensor[None] for tensor in make_scene())
MOVE = {"remove_mask": LEFT, "insert_mask": RIGHT}


@pytest.fixture(scope="module")
def pixel_model():
    return load_model(make_random_weights(replace(PIXEL, inference=replace(PIXEL.inference, guided_until=300))))


def sample_images(model, vae, masks, image=IMAGE, sampler=None, steps=-1, **options):
    removal, insertion, latent = CrimEditConditioning.execute(model, vae, image, **masks).args
    assert "noise_mask" not in latent
    guider, _ = CrimEditGuider.execute(model, removal, insertion, **masks, **options).args
    recipe_sampler, sigmas = CrimEditSchedule.execute(model, steps).args
    noise = generate_noise(latent["samples"].shape, 0)
    return vae.decode(guider.sample(noise, latent["samples"], sampler or recipe_sampler, sigmas, seed=0))


def clone_with_call_log(model):
    """Return a clone, and a list that receives the batch size of each of its forward calls."""
    batch_sizes = []

    def log_call(apply_model, arguments):
        batch_sizes.append(len(arguments["input"]))
        return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(log_call)
    return model, batch_sizes


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"guidance_region": "everywhere"},
        {"guidance_region": "everywhere", "guide_inserted_object": True, "rule": "time switch"},
    ],
    ids=["effects", "everywhere", "paper"],
)
def test_component_nodes_match_the_crop_editor(fields):
    model, vae = load_model(make_random_weights(replace(PIXEL, inference=replace(PIXEL.inference, **fields))))
    expected = predict_crop(ComfyUIBackend(model, vae), IMAGE[0], LEFT[0], RIGHT[0]).image
    torch.testing.assert_close(sample_images(model, vae, MOVE)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("masks", "scale", "expected"),
    [
        ({"remove_mask": LEFT}, 0, [1, 1, 1]),
        ({"insert_mask": RIGHT}, 0, [1, 1, 1]),
        ({"remove_mask": LEFT}, 1, [2, 2, 1]),  # the last step is below `guided_until`
        (MOVE, 0, [2, 2, 2]),
    ],
)
def test_each_step_is_one_call_with_only_the_required_branches(pixel_model, masks, scale, expected):
    model, batch_sizes = clone_with_call_log(pixel_model[0])
    sample_images(model, pixel_model[1], masks, remove_scale=scale, insert_scale=scale)
    assert batch_sizes == expected


@pytest.fixture(scope="module")
def bundled_model():
    return CrimEditLoader.execute("bundled").args


@pytest.mark.parametrize("name", ["euler_ancestral", "euler_cfg_pp", "heun", "dpmpp_2m_sde", "uni_pc", "lcm", "ddim"])
def test_host_samplers_remove_the_object(bundled_model, name):
    floor = torch.full_like(IMAGE, 0.6)
    image = torch.lerp(floor, torch.tensor([0.9, 0.1, 0.1]), LEFT[..., None])
    result = sample_images(*bundled_model, {"remove_mask": LEFT}, image, comfy.samplers.sampler_object(name), steps=4)
    assert (result - floor)[LEFT > 0].abs().mean() < 0.06


def test_cfg_hooks_receive_both_branches_and_can_change_the_result(pixel_model):
    model, vae = pixel_model
    hooked = model.clone()
    received = {}
    hooked.set_model_sampler_pre_cfg_function(lambda args: received.setdefault("pre", args["conds_out"]))
    hooked.set_model_sampler_post_cfg_function(lambda args: received.setdefault("post", args)["denoised"] * 0)
    assert (
        sample_images(hooked, vae, {"insert_mask": RIGHT}, steps=1, insert_scale=2, region="everywhere").eq(0.5).all()
    )
    unguided = sample_images(model, vae, {"insert_mask": RIGHT}, steps=1, insert_scale=0)
    positive, negative = received["pre"]
    torch.testing.assert_close(vae.decode(model.model.process_latent_out(positive)), unguided, atol=1e-4, rtol=0)
    assert received["post"]["cond_scale"] == 3
    torch.testing.assert_close(received["post"]["denoised"], 3 * positive - 2 * negative)


def test_foreign_cfg_function_keeps_the_spatial_guidance(pixel_model):
    model, vae = pixel_model
    [neutral] = RescaleCFG().patch(model, 0.0)
    options = {"remove_scale": 1, "insert_scale": 2}
    expected = sample_images(model, vae, MOVE, **options)
    torch.testing.assert_close(sample_images(neutral, vae, MOVE, **options), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (PIXEL, "lora_unet_transformer_blocks_0_projection"),
        (SDXL, "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_v"),
    ],
    ids=["pixel", "sdxl"],
)
def test_lora_applies_and_the_source_model_is_unchanged(config, key):
    model, vae = load_model(make_random_weights(config))
    lora = {f"{key}.lora_up.weight": 10 * torch.randn(64, 4), f"{key}.lora_down.weight": torch.randn(4, 64)}
    before = sample_images(model, vae, MOVE)
    patched, _ = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)
    assert (sample_images(patched, vae, MOVE) - before).abs().max() > 1e-4
    assert torch.equal(sample_images(model, vae, MOVE), before)


def test_odd_sizes_are_padded_and_not_cropped(pixel_model):
    image, mask, _ = (tensor[None] for tensor in make_scene(37, 53))
    assert sample_images(*pixel_model, {"remove_mask": mask}, image).shape == image.shape
    assert sample_images(*load_model(make_random_weights(SDXL)), {"remove_mask": mask}, image).shape == (1, 40, 56, 3)


def test_cancel_stops_the_job_and_leaves_the_model_unchanged(pixel_model):
    model, vae = pixel_model
    before = sample_images(model, vae, MOVE)
    logged, batch_sizes = clone_with_call_log(model)
    logged.set_model_sampler_post_cfg_function(
        lambda args: comfy.model_management.interrupt_current_processing() or args["denoised"]
    )
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        CrimEditRemove.execute(model=logged, vae=vae, image=IMAGE.expand(50, -1, -1, -1), mask=LEFT, seed=0)
    assert len(batch_sizes) == 1
    assert torch.equal(sample_images(model, vae, MOVE), before)


def test_wrong_models_are_named(pixel_model):
    with pytest.raises(ValueError, match=r"CrimEdit loader.*holds GENIE"):
        sample_images(*GenieLoader.execute("bundled").args, MOVE)
    remover, latent_vae = load_model(make_random_weights(OSOR_LAYOUT))
    with pytest.raises(ValueError, match="not insert"):
        sample_images(remover, latent_vae, MOVE)
    with pytest.raises(ValueError, match=r"vae does not belong.*\(4, 8, 8\), expected \(3, 64, 64\)"):
        sample_images(pixel_model[0], latent_vae, MOVE)
