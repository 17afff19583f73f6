"""Third-party models as inpainters and under the guider, against graphs of the host's own nodes."""

from dataclasses import replace
from functools import cache

import comfy.hooks
import comfy.model_management
import comfy.samplers
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_cfg import CFGNorm
from comfy_extras.nodes_custom_sampler import BasicGuider, CFGGuider, KSamplerSelect, RandomNoise, SamplerCustomAdvanced
from comfy_extras.nodes_differential_diffusion import DifferentialDiffusion
from comfy_extras.nodes_edit_model import ReferenceLatent
from comfy_extras.nodes_flux import (
    EmptyFlux2LatentImage,
    Flux2Scheduler,
    FluxGuidance,
    FluxKontextMultiReferenceLatentMethod,
)
from comfy_extras.nodes_model_advanced import ModelSamplingAuraFlow
from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus
from crimedit.backends.comfyui.guider import CrossTaskGuider
from crimedit.backends.comfyui.host_model_editor import HostModelEditor, mark_object
from crimedit.backends.comfyui.host_models import HOST_MODEL_KINDS
from crimedit.backends.comfyui.loader import load_model
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.samplers.backend import ignore_step
from crimedit.samplers.guidance import Guidance
from custom_nodes.tiny_host_models import HashTextEncoder, create_tiny_model
from tiny_models import PIXEL, make_random_weights, make_scene

import nodes

SIZE = 64
STEPS = 3
SEED = 5
PROMPT = "a bare table"
IMAGE, LEFT, RIGHT = make_scene(SIZE, SIZE)
REFERENCE, _, _ = make_scene(SIZE, SIZE, seed=1)
REMOVAL = CropRequest(task="remove", image=IMAGE, remove_mask=LEFT)
REPLACEMENT = CropRequest(task="replace", image=IMAGE, remove_mask=LEFT, reference=REFERENCE)

get_tiny_model = cache(create_tiny_model)


def create_editor(name, model=None, **options):
    tiny_model, clip, vae = get_tiny_model(name)
    options = {"kind": name, "prompt": PROMPT, "steps": STEPS, "size": SIZE} | options
    return HostModelEditor.create(model or tiny_model, clip, vae, **options)


def encode_text(clip, text):
    return nodes.CLIPTextEncode().encode(clip, text)[0]


def add_references(conditioning, vae, images):
    for image in images:
        conditioning = ReferenceLatent.execute(conditioning, nodes.VAEEncode().encode(vae, image)[0])[0]
    return conditioning


def run_ksampler(model, cfg, scheduler, positive, negative, latent):
    return nodes.KSampler().sample(model, SEED, STEPS, cfg, "euler", scheduler, positive, negative, latent)[0]


def run_sd_graph(model, clip, vae, images):
    prompts = encode_text(clip, PROMPT), encode_text(clip, "")
    return run_ksampler(model, 8, "normal", *nodes.InpaintModelConditioning().encode(*prompts, IMAGE[None], vae, LEFT))


def run_fill_graph(model, clip, vae, images):
    text = encode_text(clip, PROMPT)
    prompts = FluxGuidance.execute(text, 30)[0], nodes.ConditioningZeroOut().zero_out(text)[0]
    conditioning = nodes.InpaintModelConditioning().encode(*prompts, IMAGE[None], vae, LEFT, True)
    return run_ksampler(DifferentialDiffusion.execute(model, 1)[0], 1, "normal", *conditioning)


def run_kontext_graph(model, clip, vae, images):
    text = encode_text(clip, PROMPT)
    positive = FluxGuidance.execute(add_references(text, vae, images), 2.5)[0]
    negative = nodes.ConditioningZeroOut().zero_out(text)[0]
    return run_ksampler(model, 1, "simple", positive, negative, nodes.VAEEncode().encode(vae, images[0])[0])


def run_klein_graph(model, clip, vae, images):
    prompts = [add_references(encode_text(clip, text), vae, images) for text in (PROMPT, "")]
    return run_flux2_sampler(CFGGuider.execute(model, *prompts, 5)[0])


def run_flux2_dev_graph(model, clip, vae, images):
    positive = add_references(FluxGuidance.execute(encode_text(clip, PROMPT), 4)[0], vae, images)
    return run_flux2_sampler(BasicGuider.execute(model, positive)[0])


def run_flux2_sampler(guider):
    return SamplerCustomAdvanced.execute(
        RandomNoise.execute(SEED)[0],
        guider,
        KSamplerSelect.execute("euler")[0],
        Flux2Scheduler.execute(STEPS, SIZE, SIZE)[0],
        EmptyFlux2LatentImage.execute(SIZE, SIZE)[0],
    )[0]


def run_qwen_graph(model, clip, vae, images, shift=3, method=None):
    prompts = [TextEncodeQwenImageEditPlus.execute(clip, text, None, *images)[0] for text in (PROMPT, "")]
    prompts = [add_references(prompt, vae, images) for prompt in prompts]
    if method:
        prompts = [FluxKontextMultiReferenceLatentMethod.execute(prompt, method)[0] for prompt in prompts]
    model = CFGNorm.execute(ModelSamplingAuraFlow().patch_aura(model, shift)[0], 1)[0]
    return run_ksampler(model, 4, "simple", *prompts, nodes.VAEEncode().encode(vae, images[0])[0])


STOCK_GRAPHS = {
    "sd15-inpainting": run_sd_graph,
    "sdxl-inpainting": run_sd_graph,
    "flux-fill": run_fill_graph,
    "flux-kontext": run_kontext_graph,
    "flux2-klein": run_klein_graph,
    "flux2-dev": run_flux2_dev_graph,
    "qwen-image-edit": run_qwen_graph,
    "qwen-image-edit-2511": lambda *inputs: run_qwen_graph(*inputs, shift=3.1, method="index_timestep_zero"),
}


@pytest.mark.parametrize("crop_request", [REMOVAL, REPLACEMENT], ids=["remove", "replace"])
@pytest.mark.parametrize("name", HOST_MODEL_KINDS)
def test_latent_equals_stock_graph(name, crop_request):
    images = [mark_object(IMAGE, LEFT)[None], *([REFERENCE[None]] if crop_request is REPLACEMENT else [])]
    expected = STOCK_GRAPHS[name](*get_tiny_model(name), images)["samples"]
    editor = create_editor(name)
    assert expected.std() > 0.1
    torch.testing.assert_close(editor.sample_latent(crop_request, SEED, ignore_step), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", HOST_MODEL_KINDS)
def test_prediction_is_an_image_that_depends_on_the_prompt(name):
    steps = []
    first = create_editor(name).predict(REMOVAL, EditOptions(), lambda *step: steps.append(step)).image
    second = create_editor(name, prompt="").predict(REMOVAL, EditOptions(), ignore_step).image
    assert first.shape == IMAGE.shape
    assert steps == [(1, STEPS), (2, STEPS), (3, STEPS)]
    assert (first - second).abs().max() > 1e-3


def test_mark_stays_inside_the_mask():
    assert torch.equal((mark_object(IMAGE, LEFT) != IMAGE).any(2), LEFT > 0)


def test_prompts_are_encoded_once_for_all_windows():
    model, _, vae = get_tiny_model("sd15-inpainting")
    clip = HashTextEncoder()
    editor = HostModelEditor.create(model, clip, vae, prompt=PROMPT, negative_prompt="a cup", steps=1, size=SIZE)
    for seed in range(2):
        editor.sample_latent(REMOVAL, seed, ignore_step)
    assert clip.encoded_texts == [PROMPT, "a cup"]


def test_lora_applies_and_the_source_model_is_unchanged():
    model = get_tiny_model("flux-fill")[0]
    key = "diffusion_model.double_blocks.0.img_attn.proj"
    lora = {f"{key}.lora_up.weight": torch.randn(128, 4), f"{key}.lora_down.weight": torch.randn(4, 128)}
    patched, _ = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)
    before, changed, after = (
        create_editor("flux-fill", each).sample_latent(REMOVAL, 0, ignore_step) for each in (model, patched, model)
    )
    assert (changed - before).abs().max() > 0.01
    assert torch.equal(after, before)
    assert "denoise_mask_function" not in model.model_options


def test_workflow_shift_overrides_the_default():
    [shifted] = ModelSamplingAuraFlow().patch_aura(get_tiny_model("qwen-image-edit")[0], 7.0)
    assert create_editor("qwen-image-edit", shifted).model.get_model_object("model_sampling").shift == 7.0


def test_cancel_stops_after_one_step():
    steps = []

    def cancel_processing(*step):
        steps.append(step)
        comfy.model_management.interrupt_current_processing()

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        create_editor("flux2-klein").predict(REMOVAL, EditOptions(), cancel_processing)
    assert len(steps) == 1


@pytest.mark.parametrize("name", HOST_MODEL_KINDS)
def test_kind_is_detected_or_requested(name):
    if name in ("flux-kontext", "qwen-image-edit"):
        with pytest.raises(ValueError, match=f"does not edit.*set kind to {name}"):
            create_editor(name, kind=None)
    else:
        assert create_editor(name, kind=None).settings.name == name


def test_unsupported_inputs_are_named():
    model, clip, vae = get_tiny_model("flux-fill")
    with pytest.raises(ValueError, match=r"SD15.*SDXL inpainting, FLUX\.1 Fill.*klein.*LaMa"):
        create_editor("sd15-text-to-image", kind=None)
    with pytest.raises(ValueError, match="kind is flux2-klein, but the connected model can only be flux-fill"):
        create_editor("flux-fill", kind="flux2-klein")
    for other in ("sd15-inpainting", "qwen-image-edit", "flux2-klein"):
        with pytest.raises(ValueError, match=r"FLUX\.1 Fill needs 16 channels, 2 dimensions.*supported kinds"):
            HostModelEditor.create(model, clip, get_tiny_model(other)[2])
    with pytest.raises(ValueError, match=r"width 8, but FLUX\.1 Fill needs 32"):
        HostModelEditor.create(model, HashTextEncoder(width=8), vae).sample_latent(REMOVAL, 0, ignore_step)
    with pytest.raises(ValueError, match="multiple of 16, got 72"):
        create_editor("flux-fill", size=72)
    with pytest.raises(ValueError, match="cannot see the reference"):
        create_editor("flux-fill", prompt="").sample_latent(REPLACEMENT, 0, ignore_step)
    with pytest.raises(ValueError, match="reference or a prompt"):
        create_editor("flux2-klein", prompt="").sample_latent(replace(REPLACEMENT, reference=None), 0, ignore_step)
    with pytest.raises(ValueError, match="own loader"):
        HostModelEditor.create(load_model(make_random_weights(PIXEL))[0], clip, vae)


GUIDED_KINDS = ["sdxl-inpainting", "flux-kontext", "flux2-klein", "qwen-image-edit"]


class PromptPair:
    """A model with a removal and an insertion prompt, sampled for a batch of two."""

    def __init__(self, name):
        self.model, clip, vae = get_tiny_model(name)
        self.removal = add_references(encode_text(clip, "remove"), vae, [IMAGE[None]])
        self.insertion = add_references(encode_text(clip, "insert"), vae, [IMAGE[None]])
        self.latent = torch.cat([vae.encode(IMAGE[None])] * 2)

    def sample_latents(self, guider, sigmas):
        noise = torch.randn(self.latent.shape, generator=torch.Generator().manual_seed(0))
        sampler = comfy.samplers.sampler_object("euler")
        return guider.sample(noise, self.latent, sampler, torch.tensor(sigmas), disable_pbar=True)

    def sample_cfg(self, positive, negative, cfg, sigmas=(0.9, 0)):
        return self.sample_latents(CFGGuider.execute(self.model, positive, negative, cfg)[0], sigmas)

    def sample_ctg(self, guidance, sigmas=(0.9, 0)):
        return self.sample_latents(CrossTaskGuider(self.model, self.removal, self.insertion, guidance), sigmas)


@pytest.mark.parametrize("name", GUIDED_KINDS)
def test_ctg_equals_cfg_between_the_two_prompts(name):
    pair = PromptPair(name)
    sigmas = (0.9, 0.5, 0)
    expected = pair.sample_cfg(pair.removal, pair.insertion, 2.5, sigmas)
    actual = pair.sample_ctg(Guidance(LEFT[None, None], None, remove_scale=1.5), sigmas)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("rule", ["nearer mask", "larger change"])
@pytest.mark.parametrize("name", GUIDED_KINDS)
def test_sctg_gives_each_mask_its_own_task(name, rule):
    pair = PromptPair(name)
    masks = torch.stack([LEFT, RIGHT])[:, None]
    actual = pair.sample_ctg(Guidance(masks, masks.flip(0), remove_scale=1, insert_scale=2, rule=rule))
    removal = pair.sample_cfg(pair.removal, pair.insertion, 2)
    insertion = pair.sample_cfg(pair.insertion, pair.removal, 3)
    cells = torch.nn.functional.adaptive_max_pool2d(masks, actual.shape[-2:])[:, 0] > 0
    assert (removal - insertion).abs().mean() > 0.01
    for index in range(2):
        for expected, own_cells in ((removal, cells[index]), (insertion, cells[1 - index])):
            difference = (actual - expected)[index][..., own_cells]
            assert difference.abs().max() < 1e-3


@pytest.mark.parametrize(("sigma", "follows_removal"), [(0.81, True), (0.79, False)])
def test_time_switch_follows_a_flow_models_time(sigma, follows_removal):
    pair = PromptPair("flux-kontext")
    guidance = Guidance(LEFT[None, None], RIGHT[None, None], rule="time switch", switch=800)
    prompt = pair.removal if follows_removal else pair.insertion
    expected = pair.sample_cfg(prompt, prompt, 1, (sigma, 0))
    torch.testing.assert_close(pair.sample_ctg(guidance, (sigma, 0))[..., 0, :], expected[..., 0, :], atol=1e-3, rtol=0)


def test_ctg_between_two_hooked_loras():
    pair = PromptPair("flux-kontext")
    key = "diffusion_model.double_blocks.0.img_attn.proj"
    conditionings = []
    predictions = []
    for seed in range(2):
        up, down = torch.randn(2, 128, 4, generator=torch.Generator().manual_seed(seed))
        lora = {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down.T}
        hooks = comfy.hooks.create_hook_lora(lora, strength_model=1.0, strength_clip=0.0)
        conditionings.append(comfy.hooks.set_hooks_for_conditioning(pair.removal, hooks))
        patched, _ = comfy.sd.load_lora_for_models(pair.model, None, lora, 1.0, 0.0)
        predictions.append(pair.sample_latents(BasicGuider.execute(patched, pair.removal)[0], (0.9, 0)))
    guider = CrossTaskGuider(pair.model.clone(), *conditionings, Guidance(LEFT[None, None], None, remove_scale=1))
    assert (predictions[0] - predictions[1]).abs().mean() > 0.01
    expected = 2 * predictions[0] - predictions[1]
    torch.testing.assert_close(pair.sample_latents(guider, (0.9, 0)), expected, atol=1e-3, rtol=0)
