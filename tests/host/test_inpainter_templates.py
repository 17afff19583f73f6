"""The templates on host-loaded models, through the server's API, with tiny random models in the loaders' place."""

import pytest
import torch
from comfyui_page import load_template
from comfyui_server import find_node_id, get_node_inputs, load_api_workflow
from crimedit.models.serialization import save_weights
from tiny_lama import write_lama_file
from tiny_models import PIXEL, make_random_weights, make_scene

TEMPLATE_KINDS = {
    "sdxl-remove": "sdxl-inpainting",
    "flux-fill-remove": "flux-fill",
    "flux-fill-move": "flux-fill",
    "klein-remove": "flux2-klein",
    "qwen-replace": "qwen-image-edit-2511",
}
HOST_LOADERS = ("UNETLoader", "CLIPLoader", "DualCLIPLoader", "VAELoader", "CheckpointLoaderSimple")
TINY_WEIGHTS_NAME = "inpainter-tiny.safetensors"
BACKGROUND, MASK, _ = make_scene(240, 480)
IMAGE = (torch.lerp(BACKGROUND, torch.tensor([0.9, 0.1, 0.1]), MASK[..., None]) * 255).round() / 255


@pytest.fixture(scope="module", autouse=True)
def install_tiny_files(server):
    save_weights(make_random_weights(PIXEL), server.models_directory / "crimedit" / TINY_WEIGHTS_NAME)
    write_lama_file(server.models_directory / "inpaint" / "big-lama.pt")
    server.upload_image("inpainter-photo.png", torch.cat([IMAGE, 1 - MASK[..., None]], 2))


def create_graph(name, tiny_kind=None):
    graph = {key: node for key, node in load_api_workflow(name).items() if node["class_type"] not in HOST_LOADERS}
    graph["2"] = {"class_type": "LoadImage", "inputs": {"image": "inpainter-photo.png"}}
    if graph["1"]["class_type"] == "CrimEditLoader":
        graph["1"]["inputs"]["weights"] = TINY_WEIGHTS_NAME
    if tiny_kind:
        graph["tiny"] = {"class_type": "TinyHostModel", "inputs": {"kind": tiny_kind}}
        tiny_outputs = {"model": ["tiny", 0], "clip": ["tiny", 1], "vae": ["tiny", 2]}
        get_node_inputs(graph, "CrimEditInpainter").update(tiny_outputs, size=64, steps=2)
    return graph


@pytest.mark.parametrize("name", [*TEMPLATE_KINDS, "lama-remove"])
def test_template_paints_with_inpainter_and_keeps_other_pixels(server, name):
    graph = create_graph(name, TEMPLATE_KINDS.get(name))
    edit_id = get_node_inputs(graph, "SaveImage")["images"][0]
    graph["effect_mask"] = {"class_type": "MaskPreview", "inputs": {"mask": [edit_id, 1]}}
    outputs = server.run_graph(graph)
    (result,) = server.download_images(outputs[find_node_id(graph, "SaveImage")])
    is_unchanged = server.download_images(outputs["effect_mask"])[0][..., 0] == 0
    assert is_unchanged.float().mean() > 0.1
    torch.testing.assert_close(result[is_unchanged], IMAGE[is_unchanged], atol=2.01 / 255, rtol=0)

    del graph[edit_id]["inputs"]["inpainter"]
    (without_inpainter,) = server.run_and_get_images(graph)
    assert (result - without_inpainter)[MASK > 0].abs().mean() > 0.01
    assert (result - IMAGE)[MASK > 0].abs().mean() > 0.05


@pytest.mark.parametrize("name", [*TEMPLATE_KINDS, "lama-remove"])
def test_each_loader_links_its_files_for_missing_model_dialog(name):
    loaders = [node for node in load_template(name)["nodes"] if node["type"] in (*HOST_LOADERS, "CrimEditLamaLoader")]
    assert loaders
    for loader in loaders:
        file_names = [value for value in loader["widgets_values"] if value.endswith((".safetensors", ".pt"))]
        models = loader["properties"]["models"]
        assert [model["name"] for model in models] == file_names
        assert all(model["url"].startswith("https://huggingface.co/") and model["directory"] for model in models)


def test_inpainter_error_for_ambiguous_model_names_kinds(server):
    message = server.run_and_get_error(create_graph("flux-fill-remove", "flux-kontext"))
    assert "kind" in message
    assert "flux-kontext" in message


def test_guider_on_host_model_defaults_to_paper_scale(server):
    def sample_removal(remove_scale):
        def create_node(class_type, **inputs):
            return {"class_type": class_type, "inputs": inputs}

        model, clip, vae = (["tiny", slot] for slot in range(3))
        graph = {
            "tiny": create_node("TinyHostModel", kind="flux2-klein"),
            "photo": create_node("LoadImage", image="inpainter-photo.png"),
            "remove": create_node("CLIPTextEncode", clip=clip, text="remove the box"),
            "insert": create_node("CLIPTextEncode", clip=clip, text="add a shadow"),
            "guider": create_node(
                "CrimEditGuider",
                model=model,
                removal=["remove", 0],
                insertion=["insert", 0],
                remove_mask=["photo", 1],
                remove_scale=remove_scale,
            ),
            "noise": create_node("RandomNoise", noise_seed=0),
            "sampler": create_node("KSamplerSelect", sampler_name="euler"),
            "sigmas": create_node("BasicScheduler", model=model, scheduler="simple", steps=2, denoise=1),
            "latent": create_node("EmptyFlux2LatentImage", width=128, height=64, batch_size=1),
            "sample": create_node(
                "SamplerCustomAdvanced",
                latent_image=["latent", 0],
                **{name: [name, 0] for name in ("noise", "guider", "sampler", "sigmas")},
            ),
            "decode": create_node("VAEDecode", samples=["sample", 0], vae=vae),
            "save": create_node("SaveImage", images=["decode", 0], filename_prefix="guider"),
        }
        return server.run_and_get_images(graph)[0]

    automatic = sample_removal(-1)
    assert torch.equal(automatic, sample_removal(1.5))
    assert not torch.equal(automatic, sample_removal(0))
