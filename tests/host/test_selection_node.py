"""Select Object with the real segmenter, and the page's preview routes, through the server's API."""

import base64
import io
import sys

import numpy as np
import pytest
import torch
from comfyui_server import get_node_inputs, load_api_workflow
from crimedit.imaging.examples import load_example
from crimedit.nodes import selection
from crimedit.nodes.selection import CrimEditSelect
from PIL import Image

WINE_SOURCE = {"class_type": "CrimEditExample", "slot": 0, "inputs": {"picture": "wine"}}
BOTTLE_POINT = '[{"x": 345, "y": 460}]'
IMAGE = torch.rand(1, 30, 40, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def use_temporary_directories(monkeypatch, tmp_path):
    monkeypatch.setattr("folder_paths.temp_directory", str(tmp_path))
    monkeypatch.setattr("folder_paths.get_folder_paths", lambda name: [str(tmp_path)])


def compute_iou(first, second):
    return float(((first > 0.5) & (second > 0.5)).sum() / ((first > 0.5) | (second > 0.5)).sum())


@pytest.mark.parametrize(
    "prompt",
    [{"positive_coords": BOTTLE_POINT}, {"box": '{"x": 295, "y": 75, "width": 105, "height": 440}'}],
    ids=["click", "box"],
)
def test_select_finds_bottle_and_preview_agrees(server, prompt):
    inputs = {"positive_coords": "[]", "negative_coords": "[]", "box": "", "download": True, **prompt}
    graph = {
        "photo": {"class_type": "CrimEditExample", "inputs": {"picture": "wine"}},
        "select": {"class_type": "CrimEditSelect", "inputs": {"image": ["photo", 0], **inputs}},
        "image": {"class_type": "MaskToImage", "inputs": {"mask": ["select", 0]}},
        "save": {"class_type": "SaveImage", "inputs": {"images": ["image", 0], "filename_prefix": "mask"}},
    }
    mask = server.run_and_get_images(graph)[0][..., 0]
    assert compute_iou(mask, load_example("wine")[1]) > 0.9
    scene = server.post("/crimedit/selection-scene", json={"image": WINE_SOURCE}).json()["result"]
    overlay = server.post("/crimedit/selection-overlay", json=scene | inputs).json()["result"]["overlay"]
    alpha = np.array(Image.open(io.BytesIO(base64.b64decode(overlay.split(",")[1]))))[..., 3]
    assert compute_iou(torch.tensor(alpha) / 255, mask) > 0.99


def test_click_move_template_keeps_second_selection_in_front(server):
    graph = load_api_workflow("click-move")
    graph["3"]["inputs"]["download"] = True
    graph["4"]["inputs"].update(positive_coords='[{"x": 440, "y": 330}]', download=True)  # the second hen
    get_node_inputs(graph, "CrimEditMove").update(dx=290, dy=-110)
    image, _ = load_example("hens")
    (result,) = server.run_and_get_images(graph)
    torch.testing.assert_close(result[290:350, 410:470], image[290:350, 410:470])
    torch.testing.assert_close(result[60:130, 410:450], image[170:240, 120:160], atol=0.02, rtol=0)  # the moved neck


def test_clicks_pass_through_for_sam3_without_loading_segmenter(monkeypatch):
    monkeypatch.delattr(selection, "load_selector")
    box = '{"x": 1, "y": 2, "width": 3, "height": 4}'
    mask, *prompt = CrimEditSelect.execute(IMAGE, '[{"x": 5, "y": 6}]', "[]", box, segmenter="none").args
    assert prompt == ['[{"x": 5, "y": 6}]', "[]", {"x": 1, "y": 2, "width": 3, "height": 4}]
    assert torch.equal(mask, torch.zeros(1, 30, 40))
    assert torch.equal(CrimEditSelect.execute(IMAGE)[0], mask)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("positive_coords", "10, 20"),
        ("positive_coords", '{"x": 1, "y": 2}'),
        ("negative_coords", '[{"x": NaN, "y": 2}]'),
        ("box", '{"x": 1, "y": 2}'),
    ],
)
def test_malformed_json_error_names_input(name, text):
    with pytest.raises(ValueError, match=f"{name} must be JSON such as"):
        CrimEditSelect.execute(IMAGE, **{name: text})


def test_missing_segmenter_error_gives_size_and_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    with pytest.raises(ValueError, match=r"GB download.*turn"):
        CrimEditSelect.execute(IMAGE, '[{"x": 5, "y": 6}]')
    assert list(tmp_path.iterdir()) == []


def test_old_transformers_error_names_required_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", type(sys)("transformers"))
    with pytest.raises(ValueError, match=r"transformers.*4\.56"):
        CrimEditSelect.execute(IMAGE, '[{"x": 5, "y": 6}]', download=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"class_type": "SaveImage", "slot": 0, "inputs": {}}, "class_type must be one of"),
        ({"class_type": "LoadImage", "slot": 0, "inputs": {"image": "../log"}}, "Invalid file path"),
        ({"class_type": "LoadImage", "slot": 0, "inputs": {"image": "absent.png"}}, "absent.png"),
    ],
)
def test_preview_route_reports_bad_source(server, source, cause):
    assert cause in server.post("/crimedit/selection-scene", json={"image": source}).json()["error"]


def test_preview_route_rejects_malformed_request(server):
    assert server.post("/crimedit/placement-scene", json={}).status_code == 400
