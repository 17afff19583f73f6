"""The public models in ComfyUI."""

import json
from pathlib import Path

import comfy.sd1_clip
import pytest
import torch
from comfyui_server import get_node_inputs, load_api_workflow
from crimedit.backends.comfyui.backend import ComfyUIBackend
from crimedit.backends.comfyui.loader import ComfyUIValidator, load_model
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.backends.diffusers.networks import Networks
from crimedit.imaging.examples import load_example
from crimedit.models.config import SD15_INPAINTING, SDXL_INPAINTING, VitConfig
from crimedit.models.pretrained.convert_components import convert_vae
from crimedit.models.pretrained.install import convert_weights
from crimedit.models.pretrained.registry import PRETRAINED_MODELS
from crimedit.models.pretrained.spec import Conversion
from crimedit.models.pretrained.state_dict import StateDict
from crimedit.models.pretrained.text_encoders import CLIP_G, CLIP_L, END_TOKEN, START_TOKEN
from crimedit.models.serialization import save_weights
from upstream_checkpoints import (
    NARROW_SPECS,
    UPSTREAM_SHAPES,
    assert_upstream_output,
    get_clone_path,
    get_converted_weights,
    make_state_dicts,
    predict_upstream_case,
)


@pytest.mark.parametrize("case", ["osor", "sdxl-inpainting remove"])
def test_output_matches_authors_code(case):
    backend = ComfyUIBackend(*load_model(get_converted_weights(case.split()[0])))
    assert_upstream_output(case, predict_upstream_case(case, backend).image)


@pytest.mark.parametrize("name", ["mimicbrush", "genie"])
def test_backends_agree_with_depth(name):
    weights = get_converted_weights(name, size=64)
    actual = predict_upstream_case(name, ComfyUIBackend(*load_model(weights))).image
    expected = predict_upstream_case(name, DiffusersBackend(Networks.from_weights(weights))).image
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["osor", "genie"])
def test_conversion_with_the_hosts_networks_is_the_same(name):
    weights = convert_weights(NARROW_SPECS[name], make_state_dicts(name), ComfyUIValidator(), torch.float32)
    torch.testing.assert_close(weights.tensors, get_converted_weights(name).tensors)
    files = make_state_dicts(name)
    del files["vae"].tensors["decoder.conv_in.bias"]
    with pytest.raises(ValueError, match=f"{files['vae'].name}.*missing keys"):
        convert_weights(NARROW_SPECS[name], files, ComfyUIValidator())


@pytest.mark.parametrize(("name", "config"), [("sdxl-inpainting", SDXL_INPAINTING), ("sd15-start", SD15_INPAINTING)])
def test_hosts_networks_accept_the_full_size_files(name, config, monkeypatch):
    monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)  # as on a GPU, where layers load lazily
    spec = PRETRAINED_MODELS[name]
    shapes = UPSTREAM_SHAPES["full"][get_clone_path(spec.sources["unet"])]
    assert ComfyUIValidator().get_unet_shapes(config) == {key: tuple(shape) for key, shape in shapes.items()}
    shapes = UPSTREAM_SHAPES["full"][get_clone_path(spec.sources["vae"])]
    vae = StateDict("vae", {key: torch.empty(shape, device="meta") for key, shape in shapes.items()})
    conversion = Conversion(spec=spec, files={"vae": vae}, validator=ComfyUIValidator(), dtype=torch.float16)
    assert len(convert_vae(conversion)) == len(shapes)


def test_prompts_have_the_tokens_of_their_text():
    tokenizer = comfy.sd1_clip.SDTokenizer().tokenizer
    for spec in PRETRAINED_MODELS.values():
        for prompt in spec.prompts.values():
            assert tokenizer(prompt.text)["input_ids"] == [START_TOKEN, *prompt.tokens, END_TOKEN]


@pytest.mark.parametrize(
    ("file_name", "heads", "activation"),
    [
        ("sd1_clip_config", CLIP_L.heads, CLIP_L.activation),
        ("clip_config_bigg", CLIP_G.heads, CLIP_G.activation),
        ("clip_vision_config_h", VitConfig().heads, "gelu"),
    ],
)
def test_head_counts_and_activations_match_the_host(file_name, heads, activation):
    config = json.loads(Path(comfy.sd1_clip.__file__).with_name(f"{file_name}.json").read_text())
    assert (config["num_attention_heads"], config["hidden_act"]) == (heads, activation)


def create_get_weights_graph(**inputs):
    return {"1": {"class_type": "CrimEditGetWeights", "inputs": {"download": False, **inputs}}}


@pytest.mark.parametrize(("template", "name"), [("osor-remove", "osor"), ("osor-move", "osor"), ("mimicbrush",) * 2])
def test_template_runs_once_its_weights_are_installed(server, template, name):
    save_weights(get_converted_weights(name, size=64), server.models_directory / "crimedit" / f"{name}.safetensors")
    assert "is ready" in server.run_graph(create_get_weights_graph(family=name))["1"]["text"][0]
    graph = load_api_workflow(template)
    image, mask = load_example(get_node_inputs(graph, "CrimEditExample")["picture"])
    [result] = server.run_and_get_images(graph)
    change = (result - image).abs().amax(2)
    assert change[mask == 1].mean() > 0.02
    assert (change < 1e-3).float().mean() > 0.3


def test_get_weights_reports_the_download_and_writes_nothing(server):
    before = set(server.models_directory.rglob("*"))
    assert "GB from Hugging Face" in server.run_graph(create_get_weights_graph(family="sd15-start"))["1"]["text"][0]
    assert set(server.models_directory.rglob("*")) == before


@pytest.mark.parametrize(
    ("local_path", "message"),
    [("", "drive.google.com"), ("page.pt", "web page"), ("../log", "give local_path from there")],
)
def test_get_weights_refuses_a_bad_local_path(server, local_path, message):
    (server.models_directory / "page.pt").write_text("<html></html>")
    before = set(server.models_directory.rglob("*"))
    assert message in server.run_and_get_error(create_get_weights_graph(family="genie", local_path=local_path))
    assert set(server.models_directory.rglob("*")) == before
