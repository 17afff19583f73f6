"""The templates on bundled weights, and the nodes' messages, through the server's API."""

import json
import subprocess
import sys

import pytest
import skimage.io
import torch
from comfyui_server import PACK_NAME, ROOT, find_node_id, get_node_inputs, load_api_workflow
from crimedit.imaging.examples import get_example_paths, load_example
from crimedit.models.serialization import save_weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import PIXEL, make_random_weights, make_scene

SAVED_BY_0_5_0 = json.loads((ROOT / "tests" / "fixtures" / "workflows-saved-by-0.5.0.json").read_text())
ONE_LEVEL = 1.01 / 255
HEN_SHADOW_REGION = (slice(480, 530), slice(215, 290))


def use_uploaded_image(server, graph, name, pixels):
    """Replace the first example with Load Image, as a user would."""
    inputs = {"image": server.upload_image(name, pixels)}
    graph[find_node_id(graph, "CrimEditExample")] = {"class_type": "LoadImage", "inputs": inputs}
    return graph


def compute_mean_error(first, second, mask):
    return float((first - second)[mask > 0.99].abs().mean())


def compute_changed_fraction(result, image):
    return float(((result - image).abs().amax(2) > ONE_LEVEL).float().mean())


@pytest.mark.parametrize("name", ["remove", "remove-parts"])
def test_remove_template_replaces_hen_and_shadow_with_grass(server, name):
    image, mask = load_example("hens")
    (result,) = server.run_and_get_images(load_api_workflow(name))
    assert (image[..., 1] > image[..., 0])[mask == 1].float().mean() < 0.05
    assert (result[..., 1] > result[..., 0])[mask == 1].float().mean() > 0.95
    assert result[HEN_SHADOW_REGION].mean() > 1.15 * image[HEN_SHADOW_REGION].mean()
    assert compute_changed_fraction(result, image) < 0.5


@pytest.mark.parametrize("name", ["move", "move-parts"])
def test_move_template_moves_object_pixels(server, name):
    graph = load_api_workflow(name)
    image, mask = load_example(get_node_inputs(graph, "CrimEditExample")["picture"])
    inputs = graph["3"]["inputs"]
    shift = (inputs["dy"], inputs["dx"]) if name == "move" else (inputs["y"], inputs["x"])
    (result,) = server.run_and_get_images(graph)
    assert compute_mean_error(result, image.roll(shift, (0, 1)), mask.roll(shift, (0, 1))) < 0.03
    assert compute_mean_error(result, image, mask - mask.roll(shift, (0, 1))) > 0.1


@pytest.mark.parametrize("name", ["insert", "insert-parts"])
def test_insert_template_pastes_cutout_and_darkens_floor(server, name):
    graph = load_api_workflow(name)
    image, _ = load_example(graph["2"]["inputs"]["picture"])
    cutout, cutout_mask = load_example(graph["3"]["inputs"]["picture"])
    inputs = graph["4"]["inputs"]
    inputs["scale"] = 1
    (result,) = server.run_and_get_images(graph)
    region = (slice(inputs["y"], inputs["y"] + cutout.shape[0]), slice(inputs["x"], inputs["x"] + cutout.shape[1]))
    assert compute_mean_error(result[region], cutout, cutout_mask) < 0.03
    darkening = (image - result).mean(2)
    darkening[region] *= cutout_mask == 0
    assert (darkening > 0.03).sum() > 300
    assert compute_changed_fraction(result, image) < 0.35


def test_effect_mask_template_covers_fig_and_its_shadow(server):
    _, mask = load_example("fig")
    combined_mask = server.run_and_get_images(load_api_workflow("effect-mask"))[0][..., 0]
    assert (combined_mask[mask == 1] == 1).all()
    assert combined_mask[355:385, 445:475].mean() > 0.9  # inside the fig's shadow
    assert combined_mask.mean() < 0.35


def test_effects_sweep_template_darkens_in_order(server):
    graph = load_api_workflow("effects-sweep")
    outputs = server.run_graph(graph)
    save_ids = [node_id for node_id, node in graph.items() if node["class_type"] == "SaveImage"]
    weak, medium, strong = (float(server.download_images(outputs[node_id])[0].mean()) for node_id in save_ids)
    assert weak > medium > strong


@pytest.mark.parametrize("name", ["replace", "replace-parts"])
def test_replace_template_paints_reference_inside_mask(server, name):
    image, mask = load_example("drum")
    (result,) = server.run_and_get_images(load_api_workflow(name))
    # Only the kingfisher has blue.
    assert not (image[..., 2] > image[..., 0] + 0.1)[mask == 1].any()
    assert (result[..., 2] > result[..., 0] + 0.1)[mask == 1].float().mean() > 0.03
    assert compute_changed_fraction(result, image) < 1.3 * mask.mean()


def test_packshot_template_keeps_backdrop_white_and_layers_recombine(server):
    graph = load_api_workflow("packshot")
    outputs = server.run_graph(graph)
    (result,) = server.download_images(outputs[find_node_id(graph, "SaveImage")])
    assert (result[:100] == 1).all()
    assert result[580:620, 390:410].mean() < 0.5  # the bottle
    (flattened,) = server.download_images(outputs[find_node_id(graph, "ImageCompositor")])
    # The host rounds opacity to 8 bits, which shows on a few dark edge pixels over white.
    assert compute_changed_fraction(flattened, result) < 0.001
    assert (flattened - result).abs().max() < 12 * ONE_LEVEL
    assert outputs[find_node_id(graph, "CrimEditInsert")]["lighting"][0]["reflection"] == 0.3


@pytest.mark.parametrize("name", SAVED_BY_0_5_0)
def test_api_graph_saved_by_0_5_0_runs(server, name):
    graph = SAVED_BY_0_5_0[name]["prompt"]
    image, _ = load_example(get_node_inputs(graph, "CrimEditExample")["picture"])
    (result,) = server.run_and_get_images(graph)
    assert 0.01 < compute_changed_fraction(result, image) < 0.5


@pytest.mark.parametrize("name", ["remove", "move", "replace", "remove-parts", "replace-parts"])
def test_unpainted_mask_returns_photo_with_notice_on_every_run(server, name):
    image = (make_scene(90, 120)[0] * 255).round() / 255
    graph = use_uploaded_image(server, load_api_workflow(name), "unpainted.png", image)
    graph = {key: node for key, node in graph.items() if node["class_type"] not in ("PreviewImage", "ImageCompare")}
    for _ in range(2):  # the second run is cached
        outputs = server.run_graph(graph)
        assert any(text.startswith("No mask") for output in outputs.values() for text in output.get("text", []))
    torch.testing.assert_close(server.download_images(outputs[find_node_id(graph, "SaveImage")])[0], image)


def test_stitch_gives_three_photos_for_three_predictions_of_one_window(server):
    graph = {
        "photo": {"class_type": "CrimEditExample", "inputs": {"picture": "teacup"}},
        "crop": {"class_type": "CrimEditCrop", "inputs": {"image": ["photo", 0], "mask": ["photo", 1], "size": 64}},
        "batch": {"class_type": "RepeatImageBatch", "inputs": {"image": ["crop", 1], "amount": 3}},
        "stitch": {"class_type": "CrimEditStitch", "inputs": {"windows": ["crop", 0], "image": ["batch", 0]}},
        "save": {"class_type": "SaveImage", "inputs": {"images": ["stitch", 0], "filename_prefix": "variants"}},
    }
    assert [image.shape for image in server.run_and_get_images(graph)] == [load_example("teacup")[0].shape] * 3


def test_missing_weights_error_names_directory_and_download(server):
    graph = load_api_workflow("move")
    get_node_inputs(graph, "CrimEditLoader")["weights"] = "../gone.safetensors"
    response = server.post("/prompt", json={"prompt": graph})
    assert response.status_code == 400
    assert all(part in response.text for part in ("gone.safetensors", "models/crimedit", "crimedit weights"))


@pytest.mark.parametrize(
    ("key", "value"), [("unet", None), ("recipe", None), ("unet.widths", []), ("recipe.size", "64")]
)
def test_malformed_weight_file_is_refused_by_name_and_removes_no_node(server, tmp_path, key, value):
    valid_path = tmp_path / "valid.safetensors"
    save_weights(make_random_weights(PIXEL), valid_path)
    with safe_open(valid_path, "pt") as file:
        metadata = file.metadata()
    config = json.loads(metadata["crimedit"])
    section, _, field = key.rpartition(".")
    (config[section] if section else config)[field] = value
    path = server.models_directory / "crimedit" / f"malformed-{key}.safetensors"
    save_file(load_file(valid_path), path, metadata | {"crimedit": json.dumps(config)})
    try:
        for node_id in ("CrimEditLoader", "GenieLoader"):
            assert node_id in server.get(f"/object_info/{node_id}").json()
        graph = load_api_workflow("remove")
        get_node_inputs(graph, "CrimEditLoader")["weights"] = path.name
        assert path.name in server.run_and_get_error(graph)
    finally:
        path.unlink()


def test_get_weights_reports_size_and_licence_without_failing(server):
    graph = {"1": {"class_type": "CrimEditGetWeights", "inputs": {"family": "osor", "download": False}}}
    (report,) = server.run_graph(graph)["1"]["text"]
    assert all(part in report for part in ("10.1 GB", "RAIL", "download"))
    assert not list((server.models_directory / "crimedit").glob("osor*"))


def test_api_example_script_matches_template(server, tmp_path):
    output_path = tmp_path / "out.png"
    image_path = tmp_path / "hens.png"  # lossless, because JPEG decoders differ
    skimage.io.imsave(image_path, (load_example("hens")[0] * 255).round().byte().numpy())
    arguments = [image_path, get_example_paths("hens")[1], output_path, server.url]
    subprocess.run([sys.executable, ROOT / "docs" / "api_example.py", *arguments], check=True)
    (expected,) = server.run_and_get_images(load_api_workflow("remove"))
    torch.testing.assert_close(torch.tensor(skimage.io.imread(output_path)) / 255, expected, atol=ONE_LEVEL, rtol=0)


def test_nothing_is_written_into_pack(server):
    server.run_graph(load_api_workflow("packshot"))
    pack_directory = server.base_directory / "custom_nodes" / PACK_NAME
    files = [path.relative_to(pack_directory) for path in pack_directory.rglob("*.*") if path.suffix != ".pyc"]
    assert [path for path in files if not (ROOT / path).exists()] == []
