import pytest
import torch
import torch.nn.functional as F
from crimedit.models.effect_detector import EffectDetector
from crimedit.models.light_encoding import LIGHT_WIDTH, SceneLight, append_light_token
from crimedit.models.pixel_config import LATENT_SCALE
from crimedit.models.pixel_unet import PixelUNet
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import PIXEL


def randomize_parameters(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.1
    return module.requires_grad_(False)


def make_input(noise_seed, height=32, width=32):
    generator = torch.Generator().manual_seed(0)
    image_latent = (torch.rand(1, 3, height, width, generator=generator) * 2 - 1) * LATENT_SCALE
    mask = torch.zeros(1, 1, height, width)
    mask[..., 8:20, 10:18] = 1
    detection = torch.rand(1, 2, height, width, generator=generator)
    noisy = torch.randn(1, 3, height, width, generator=torch.Generator().manual_seed(noise_seed))
    return torch.cat([noisy, mask, image_latent, detection], 1)


CONTEXT = torch.linspace(-1, 1, PIXEL.unet.context_dim).view(1, 1, -1)


def test_untrained_denoiser_returns_the_image_outside_the_mask():
    x = make_input(0, height=37, width=50)
    prediction = PixelUNet(PIXEL.unet)(x, torch.tensor([999]), CONTEXT)
    outside = 1 - x[:, 3:4]
    assert torch.allclose(prediction * outside, x[:, 4:7] * outside, atol=1e-6)


@pytest.mark.parametrize(("timestep", "depends_on_noise"), [(999, False), (998, True), (100, True)])
def test_only_the_last_timestep_ignores_the_noise(timestep, depends_on_noise):
    unet = randomize_parameters(PixelUNet(PIXEL.unet))
    first, second = (unet(make_input(seed), torch.tensor([timestep]), CONTEXT) for seed in (0, 1))
    assert (not torch.equal(first, second)) == depends_on_noise


def test_light_token_acts_only_through_known_components():
    unet = randomize_parameters(PixelUNet(PIXEL.unet))
    light = torch.full((1, LIGHT_WIDTH), 0.7)
    contexts = CONTEXT, append_light_token(CONTEXT, light, torch.zeros_like(light)), append_light_token(CONTEXT, light)
    without, unknown, known = (unet(make_input(0), torch.tensor([999]), context) for context in contexts)
    assert torch.equal(without, unknown)
    assert not torch.allclose(without, known, atol=1e-5)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(angle=st.floats(1, 359), length=st.floats(0.1, 5), softness=st.floats(0.004, 0.8), share=st.floats(0, 1))
def test_light_survives_encoding(angle, length, softness, share):
    decoded = SceneLight.from_vector(SceneLight(angle, length, softness, share, 0.3, 25).to_vector()[0])
    expected = (angle, length, softness, share, 0.3, 25, 1)
    assert tuple(vars(decoded).values()) == pytest.approx(expected, abs=2e-3)


def test_shadow_to_the_right_comes_from_a_light_on_the_left():
    x, _, z = SceneLight(90, 1, 0.1, 0.5, 0, 20).to_vector()[0, :3].tolist()
    assert (x, z) == pytest.approx((-1.5 * 0.5**0.5, 0), abs=1e-6)


def test_detector_keeps_any_size_and_marks_nothing_inside_the_mask():
    x = make_input(0, height=37, width=50)
    detection = randomize_parameters(EffectDetector(PIXEL.unet))(x[:, 4:7] * 4 + 0.5, x[:, 3:4])
    assert detection.conditioning.shape == (1, 2, 37, 50)
    assert torch.equal(detection.effect_map == 0, x[:, 3:4] == 1)


def test_backbone_matches_the_transformers_implementation(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=64, num_hidden_layers=3, num_attention_heads=1, image_size=280)
    reference = randomize_parameters(Dinov2Model(config)).eval()
    backbone = EffectDetector(PIXEL.unet).backbone
    reference.save_pretrained(tmp_path)
    backbone.load_pretrained(load_file(tmp_path / "model.safetensors"))
    image = torch.rand(1, 3, 256, 256, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pixels = (F.interpolate(image, 224, mode="bilinear") - mean) / std
    expected = F.layer_norm(reference(pixels, output_hidden_states=True).hidden_states[3][:, 1:], (64,))
    assert torch.allclose(backbone(image).flatten(2).mT, expected, atol=1e-4)
