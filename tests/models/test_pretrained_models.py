"""The public models against their authors' keys, shapes and outputs."""

import re
from functools import cache

import pytest
import torch
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.backends.diffusers.networks import Networks
from crimedit.backends.diffusers.stable_diffusion import DiffusersValidator
from crimedit.models.config import VitConfig
from crimedit.models.noise_schedule import sigma_to_timestep
from crimedit.models.pretrained.convert_components import convert_image_encoder
from crimedit.models.pretrained.install import convert_weights
from crimedit.models.pretrained.registry import PRETRAINED_MODELS
from crimedit.models.pretrained.state_dict import StateDict, get_shapes
from crimedit.models.vision_transformer import ImageEncoder
from crimedit.pipelines.editors import require_task
from crimedit.samplers.conditioning import prepare_conditioning
from crimedit.samplers.solvers import sample_ode
from tiny_models import SD15_GENIE, make_random_weights, make_scene
from upstream_checkpoints import (
    NARROW_SPECS,
    UPSTREAM_SHAPES,
    assert_upstream_output,
    get_clone_path,
    get_converted_weights,
    make_state_dicts,
    predict_upstream_case,
)


class CachedValidator(DiffusersValidator):
    """Building a full-size UNet takes a second, even on the meta device."""

    get_unet_shapes = staticmethod(cache(DiffusersValidator().get_unet_shapes))


def convert_files(spec, files):
    return convert_weights(spec, files, CachedValidator(), torch.float32)


def create_backend(name):
    return DiffusersBackend(Networks.from_weights(get_converted_weights(name)))


# The authors' code runs MimicBrush and GENIE only at 512 px, which is slow, so only GENIE covers shape control.
@pytest.mark.parametrize(
    "case", ["osor", "rorem", "sdxl-inpainting remove", "sdxl-inpainting insert", "mimicbrush", "genie"]
)
def test_output_matches_authors_code(case):
    prediction = predict_upstream_case(case, create_backend(case.split()[0]))
    assert_upstream_output(case, prediction.image)
    if case == "osor":
        assert_upstream_output("osor alpha", prediction.change_mask)


@pytest.mark.parametrize("name", PRETRAINED_MODELS)
def test_full_size_keys_match_networks(name, monkeypatch):
    def run_text_encoder(encoder, token_ids):
        hidden_states = torch.empty(*token_ids.shape, encoder.config.hidden_size)
        return hidden_states, getattr(encoder, "text_projection", torch.nn.Identity())(hidden_states[:, 0])

    # Transformer layers keep their input's shape, and are slow on the meta device.
    monkeypatch.setattr("crimedit.models.vision_transformer.TransformerLayer.forward", lambda self, x: x)
    monkeypatch.setattr("crimedit.models.pretrained.text_encoders._run_text_encoder", run_text_encoder)
    spec = PRETRAINED_MODELS[name]
    with torch.device("meta"):
        files = {}
        for role, source in spec.sources.items():
            shapes = UPSTREAM_SHAPES["full"][get_clone_path(source)]
            files[role] = StateDict(role, {key: torch.empty(shape) for key, shape in shapes.items()})
        tensors = convert_files(spec, files).tensors
        assert {key: tensor.shape for key, tensor in tensors.items()} == get_shapes(Networks(spec.config))
    assert any(re.search(spec.key_pattern, key) for key in files[spec.main_role].tensors)


@pytest.mark.parametrize(
    ("name", "role", "key"),
    [
        ("osor", "lora", "unet.mid_block.resnets.0.conv1.lora_B.default.weight"),
        ("osor", "lora", "unet.conv_out.bias"),
        ("rorem", "unet", "conv_in.weight"),
        ("rorem", "text_encoder_2", "text_projection.weight"),
        ("mimicbrush", "checkpoint", "referencenet.conv_in.bias"),
        ("mimicbrush", "checkpoint", "depth_guider.conv_out.bias"),
        ("mimicbrush", "depth", "pretrained.blocks.0.ls1.gamma"),
        ("genie", "checkpoint", "module.unet.mid_block.attentions.0.transformer_blocks.0.new_cross_attn.to_q.weight"),
        ("genie", "checkpoint", "module.stn.fc_loc.2.bias"),
        ("sd15-start", "vae", "encoder.mid_block.attentions.0.query.bias"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "extra", "shape"])
def test_missing_extra_or_misshapen_tensor_names_its_file(name, role, key, fault):
    files = make_state_dicts(name)
    tensors = files[role].tensors
    if fault == "missing":
        del tensors[key]
    else:
        tensors[f"{key}_extra" if fault == "extra" else key] = tensors[key][1:]
    with pytest.raises(ValueError, match=re.escape(files[role].name)):
        convert_files(NARROW_SPECS[name], files)


def test_osor_takes_the_prefixes_that_its_authors_strip():
    files = make_state_dicts("osor")
    files["lora"] = files["lora"].rename_keys({"^": "module._orig_mod."})
    torch.testing.assert_close(
        convert_files(NARROW_SPECS["osor"], files).tensors, get_converted_weights("osor").tensors
    )


def test_genie_skips_unused_networks_with_a_warning(caplog):
    files = make_state_dicts("genie")
    files["checkpoint"] = files["checkpoint"].rename_keys({"image_proj_model": "proj"})
    files["checkpoint"].tensors["module.referencenet.conv_in.bias"] = torch.zeros(32)
    assert convert_files(NARROW_SPECS["genie"], files).tensors.keys() == get_converted_weights("genie").tensors.keys()
    assert "referencenet" in caplog.text


@pytest.mark.parametrize("name", ["mimicbrush", "genie"])
def test_all_fifty_steps_are_those_of_ddim(name):
    from diffusers import DDIMScheduler

    scheduler = DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", None, False, False, steps_offset=1)
    scheduler.set_timesteps(50)

    def predict_noise(x, timestep):
        return 0.9 * x + 0.1 * (x + timestep / 100).sin()

    def denoise_sample(x, sigma):
        return x - sigma * predict_noise(x / (1 + sigma**2) ** 0.5, sigma_to_timestep(sigma))

    expected = noise = torch.linspace(-2, 2, 9)
    for timestep in scheduler.timesteps:
        expected = scheduler.step(predict_noise(expected, timestep), timestep, expected).prev_sample
    inference = PRETRAINED_MODELS[name].config.inference
    actual = sample_ode(denoise_sample, noise * inference.noise_scale, inference.sigmas, inference.sampler)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_image_encoder_is_transformers_clip():
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    library_encoder = CLIPVisionModelWithProjection(
        CLIPVisionConfig(**sizes, image_size=28, patch_size=14, hidden_act="gelu")
    )
    config = VitConfig(size=28, patch=14, width=32, layers=2, heads=4, hidden=48)
    pixels = torch.randn(2, 3, 28, 28)
    encoder = ImageEncoder(config)
    tensors = convert_image_encoder(StateDict("clip", library_encoder.state_dict()), config)
    StateDict("encoder", tensors).filter_prefix("reference_encoder.image_encoder").load_into_module(encoder)
    torch.testing.assert_close(encoder(pixels), library_encoder(pixels, output_hidden_states=True).hidden_states[-2])


@pytest.mark.parametrize(("name", "default"), [("mimicbrush", False), ("genie", True)])
def test_depth_comes_from_the_photo_only_with_shape_control(name, default):
    backend = create_backend(name)
    masks = torch.ones(2, 1, 48, 72)
    images = torch.stack([make_scene(44, 72, seed)[0].movedim(-1, 0) for seed in (0, 1)])
    for shape_control, depends_on_image in ((None, default), (not default, not default)):
        depth = prepare_conditioning(backend, images, masks, None, shape_control=shape_control).concat_latent[:, 5:]
        assert depth.shape == (2, 4, 6, 9)
        assert depth.any()
        assert torch.equal(depth[0], depth[1]) != depends_on_image


def test_shape_control_needs_weights_with_depth():
    backend = DiffusersBackend(Networks.from_weights(make_random_weights(SD15_GENIE)))
    with pytest.raises(ValueError, match="take no depth"):
        prepare_conditioning(backend, torch.zeros(1, 3, 8, 8), torch.ones(1, 1, 8, 8), None, shape_control=True)


def test_a_task_that_weights_lack_names_those_that_have_it():
    with pytest.raises(ValueError, match=r"can remove, but not insert.*bundled CrimEdit.*sdxl-inpainting.*remover"):
        require_task(PRETRAINED_MODELS["osor"].config, "insert")
    with pytest.raises(ValueError, match=r"not replace.*mimicbrush.*genie") as error:
        require_task(PRETRAINED_MODELS["osor"].config, "replace")
    assert "sd15-start" not in str(error.value)
    with pytest.raises(ValueError, match=r"not remove.*osor.*rorem"):
        require_task(SD15_GENIE, "remove")
