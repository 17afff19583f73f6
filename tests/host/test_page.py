"""The pack in ComfyUI's real page, in Chromium, with both node renderers."""

import json
import shutil

import pytest
import torch
from comfyui_page import ComfyPage, load_template
from comfyui_server import PACK_NAME, ROOT, TEMPLATE_NAMES, find_node_id, load_api_workflow, wait_until
from crimedit.imaging.examples import DEMO_EDITS, load_example
from crimedit.models.serialization import BUNDLED_WEIGHTS, read_model_config, save_weights
from playwright.sync_api import expect, sync_playwright
from tiny_models import PIXEL, make_random_weights

CHROMIUM_PATH = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="chromium is not on the PATH")
classic_renderer_only = pytest.mark.parametrize("tab", [False], ids=["classic"], indirect=True)
expect.set_options(timeout=120_000)

FIXTURES_DIRECTORY = ROOT / "tests" / "fixtures"
TINY_WEIGHTS_NAME = "page-tiny.safetensors"
MIN_READABLE_ZOOM = 0.8
POINTER_TOLERANCE = 6  # photo pixels; about one on screen
RED = torch.tensor([1.0, 0, 0])


@pytest.fixture(scope="module")
def browser(server):
    save_weights(make_random_weights(PIXEL), server.models_directory / "crimedit" / TINY_WEIGHTS_NAME)
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=arguments)


@pytest.fixture(scope="module", params=[False, True], ids=["classic", "nodes-2"])
def tab(browser, server, request):
    """One tab per renderer, because loading the page takes longer than most tests."""
    comfy_page = ComfyPage(browser, server, use_vue_nodes=request.param)
    yield comfy_page
    comfy_page.page.close()


@pytest.fixture(autouse=True)
def assert_no_page_errors(tab):
    tab.errors.clear()
    yield
    assert tab.errors == []


def open_with_tiny_weights(tab, name):
    """Returns the placement widget, once it shows the template's object."""
    tab.load_workflow(load_template(name))
    tab.set_widget_values("CrimEditLoader", weights=TINY_WEIGHTS_NAME)
    widget = tab.get_widget("placement")
    widget.wait_for_photo()
    return widget


def run_and_download(tab):
    outputs = tab.run_workflow()
    return tab.server.download_images(outputs[find_node_id(tab.get_prompt(), "SaveImage")])[0]


def is_on_photo(point, example_name):
    height, width = load_example(example_name)[1].shape
    return -1 <= point[0] <= width and -1 <= point[1] <= height


def get_red_center(image):
    rows, columns = ((image - RED).abs().amax(2) < 0.1).nonzero().T
    return float(columns.min() + columns.max() + 1) / 2, float(rows.min() + rows.max() + 1) / 2


def wait_for_object_width(widget, width):
    widget.wait_for_attribute("object", "width", lambda value: float(value) == pytest.approx(width, abs=2))


def test_click_then_remove(tab):
    tab.open_template_from_dialog("click-remove")
    tab.set_widget_values("CrimEditLoader", weights=TINY_WEIGHTS_NAME)
    tab.set_widget_values("CrimEditSelect", download=True)
    widget = tab.get_widget("selection")
    widget.wait_for_photo()
    tab.set_widget_values("CrimEditExample", picture="wine")
    widget.wait_for_attribute("photo", "height", lambda height: height == "768")
    assert tab.get_inputs("CrimEditSelect")["positive_coords"] == "[]"  # the previous photo's click is gone
    expect(widget.get_part("status")).to_contain_text("Click the object")
    empty_overlay = widget.get_part("overlay").get_attribute("href")

    widget.click_at(345, 460)
    widget.wait_for_attribute("overlay", "href", lambda href: href != empty_overlay)
    widget.click_at(900, 100, button="right")
    widget.click_at(100, 700)
    widget.click_at(100, 700)  # deletes that point
    widget.drag_between((290, 60), (410, 530))
    inputs = tab.get_inputs("CrimEditSelect")
    assert json.loads(inputs["positive_coords"]) == [pytest.approx({"x": 345, "y": 460}, abs=POINTER_TOLERANCE)]
    assert json.loads(inputs["negative_coords"]) == [pytest.approx({"x": 900, "y": 100}, abs=POINTER_TOLERANCE)]
    expected_box = {"x": 290, "y": 60, "width": 120, "height": 470}
    assert json.loads(inputs["box"]) == pytest.approx(expected_box, abs=POINTER_TOLERANCE)

    image, mask = load_example("wine")
    assert (run_and_download(tab) - image)[mask == 1].abs().mean() > 0.1
    widget.get_part("button").click()
    assert tab.get_inputs("CrimEditSelect") == inputs | {"positive_coords": "[]", "negative_coords": "[]", "box": ""}


def test_click_drag_run_save_and_reload(tab):
    workflow = load_template("click-move")
    tab.load_workflow(workflow)
    tab.set_widget_values("CrimEditLoader", weights=TINY_WEIGHTS_NAME)
    tab.set_widget_values("CrimEditSelect", download=True, positive_coords="[]")
    selection = tab.get_widget("selection")
    selection.wait_for_photo()
    selection.click_at(130, 330)
    placement = tab.get_widget("placement")
    placement.wait_for_photo()
    start = tab.get_inputs("CrimEditMove")
    placement.drag_part("object", -60, -70)
    moved = tab.get_inputs("CrimEditMove")
    assert (moved["dx"], moved["dy"]) == pytest.approx((start["dx"] - 60, start["dy"] - 70), abs=POINTER_TOLERANCE)

    image, mask = load_example("hens")
    shifted_back = run_and_download(tab).roll((-moved["dy"], -moved["dx"]), (0, 1))
    assert (shifted_back - image)[mask == 1].abs().mean() < 0.02

    placement.drag_part("scale", 15, 70)
    placement.drag_part("rotate", 150, 40)
    changed = tab.get_inputs("CrimEditMove")
    assert 1.2 < changed["scale"] < 1.5
    assert 15 < changed["rotation"] < 45

    prompt = tab.get_prompt()
    transform = placement.get_part("frame").get_attribute("transform")
    saved = tab.serialize_workflow()
    tab.reload_page()
    tab.load_workflow(saved)
    expect(placement.get_part("frame")).to_have_attribute("transform", transform)
    assert tab.get_prompt() == prompt


def test_oversized_cutout_arrives_fitted_and_in_view(tab):
    widget = open_with_tiny_weights(tab, "insert")
    cutout = torch.zeros(1550, 1450, 4)
    cutout[50:1500, 50:1400] = torch.tensor([1.0, 0, 0, 1])
    tab.connect_upload("oversized.png", cutout, "CrimEditInsert", {"cutout": 0, "cutout_mask": 1})
    wait_for_object_width(widget, 1350 * 0.33)
    assert widget.get_part_center("object") == pytest.approx((512, 407), abs=2)
    widget.drag_part("scale", -100, -100)
    assert 0.1 < tab.get_inputs("CrimEditInsert")["scale"] < 0.3
    tab.set_widget_values("CrimEditInsert", shadow_angle=90)  # a cast shadow is quicker than the model's
    assert get_red_center(run_and_download(tab)) == pytest.approx((512, 407), abs=2)


def test_object_out_of_view_keeps_handles_and_reset(tab):
    widget = open_with_tiny_weights(tab, "move")
    widget.drag_part("object", -1500, 0)  # released outside the widget
    assert tab.get_inputs("CrimEditMove")["dx"] < -1000
    assert all(is_on_photo(widget.get_part_center(name), "piglet") for name in ("move", "scale", "rotate"))
    widget.drag_part("move", 300, 0)
    assert widget.get_part_center("object")[0] == pytest.approx(300, abs=POINTER_TOLERANCE)
    widget.get_part("button").click()
    inputs = tab.get_inputs("CrimEditMove")
    assert [inputs[name] for name in ("dx", "dy", "scale", "rotation")] == [0, 0, 1, 0]


def test_new_object_is_not_moved_out_of_view_by_template_shift(tab):
    widget = open_with_tiny_weights(tab, "move")
    assert tab.get_inputs("CrimEditMove")["dx"] == DEMO_EDITS["move"].x
    painted = torch.full((200, 300, 4), 1.0)
    painted[100:140, 250:280] = torch.tensor([1.0, 0, 0, 0])  # as the mask editor saves it
    tab.connect_upload("near-edge.png", painted, "CrimEditMove", {"image": 0, "mask": 1})
    wait_for_object_width(widget, 30)
    assert widget.get_part_center("object") == pytest.approx((265, 120), abs=2)


def test_preview_of_mask_editor_cutout_shows_what_is_inserted(tab):
    widget = open_with_tiny_weights(tab, "insert")
    painted = torch.rand(200, 200, 4, generator=torch.Generator().manual_seed(0))
    painted[..., 3] = 1
    painted[60:140, 70:120] = torch.tensor([1.0, 0, 0, 0])
    tab.connect_upload("painted-cutout.png", painted, "CrimEditInsert", {"cutout": 0, "cutout_mask": 1})
    wait_for_object_width(widget, 50 * DEMO_EDITS["insert"].scale)
    center = widget.get_part_center("object")
    tab.set_widget_values("CrimEditInsert", shadow_angle=90)
    assert get_red_center(run_and_download(tab)) == pytest.approx(center, abs=2)


@classic_renderer_only
@pytest.mark.parametrize("anchor", ["corner", "foot", "center"])
def test_preview_follows_fit_anchor_flip_and_rotation(tab, anchor):
    widget = open_with_tiny_weights(tab, "packshot")
    cutout = torch.zeros(100, 100, 4)
    cutout[10:90, 20:35] = torch.tensor([0.0, 0, 1, 1])
    cutout[10:25, 20:80] = torch.tensor([0.0, 0, 1, 1])
    cutout[46:54, 46:54] = torch.tensor([1.0, 0, 0, 1])  # marks the center of the object's box
    cutout[46:54, 35:46] = torch.tensor([0.0, 0, 1, 1])
    tab.connect_upload("bracket.png", cutout, "CrimEditInsert", {"cutout": 0, "cutout_mask": 1})
    wait_for_object_width(widget, 0.6 * 800 * 60 / 80)
    position = {"x": 300, "y": 400} if anchor != "center" else {"x": -40, "y": 30}
    tab.set_widget_values("CrimEditInsert", anchor=anchor, fit=0.3, rotation=30, flip=True, reflection=0, **position)
    result = run_and_download(tab)
    expect(widget.get_part("status")).to_contain_text("reflection 0,")
    assert get_red_center(result) == pytest.approx(widget.get_part_center("object"), abs=2)


def test_preview_of_computed_photo_survives_undo_and_cached_run(tab):
    widget = open_with_tiny_weights(tab, "move")
    tab.connect_new_node("ImageInvert", {}, "CrimEditMove", {"image": 0})
    tab.evaluate_on_node("CrimEditExample", "node => node.connect(0, app.graph.findNodesByType('ImageInvert')[0], 0)")
    expect(widget.get_part("status")).to_contain_text("run once first")
    tab.run_workflow()
    widget.wait_for_photo()
    widget.drag_part("object", -100, 0)
    assert tab.get_inputs("CrimEditMove")["dx"] != DEMO_EDITS["move"].x
    tab.page.keyboard.press("Control+z")
    wait_until(lambda: tab.get_inputs("CrimEditMove")["dx"] == DEMO_EDITS["move"].x, "the undo")
    widget.wait_for_photo()

    tab.load_workflow(tab.serialize_workflow())  # a new tab, which has no outputs
    expect(widget.get_part("status")).to_contain_text("run once first")
    tab.run_workflow()
    widget.wait_for_photo()


def click_effects_increment(tab):
    if tab.page.locator(".lg-node").count():
        field = tab.page.locator(".lg-node-widget", has_text="effects (-1 = auto)")
        field.get_by_test_id("increment").click()
        return
    script = """() => {
        const node = app.graph.findNodesByType("CrimEditInsert")[0];
        const widget = node.widgets.find(widget => widget.name === "effects");
        return app.canvasPosToClientPos([node.pos[0] + node.size[0] - 24, node.pos[1] + widget.y + 10]);
    }"""
    tab.page.mouse.click(*tab.page.evaluate(script))


@pytest.mark.parametrize("weights", ["bundled", TINY_WEIGHTS_NAME])
def test_first_click_on_effects_exceeds_auto_value(tab, weights):
    config = read_model_config(BUNDLED_WEIGHTS["CrimEdit"]) if weights == "bundled" else PIXEL

    def is_auto_values_response(response):
        return response.url.endswith("/auto-values") and weights in response.request.post_data

    with tab.page.expect_response(is_auto_values_response):
        tab.load_workflow(load_template("insert"))
        tab.set_widget_values("CrimEditInsert", effects=-1)
        tab.set_widget_values("CrimEditLoader", weights=weights)
    tab.get_widget("placement").wait_for_photo()
    click_effects_increment(tab)
    assert 0 < tab.get_inputs("CrimEditInsert")["effects"] - config.inference.scales["insert"] < 0.11


@classic_renderer_only
def test_no_mask_notice_shows_on_every_run(tab):
    tab.load_workflow(load_template("remove"))
    tab.connect_upload("no-mask.png", torch.ones(40, 60, 3), "CrimEditRemove", {"image": 0, "mask": 1})
    for _ in range(2):
        tab.run_workflow()
        toast = tab.page.locator(".p-toast-message", has_text="No mask")
        toast.get_by_role("button").click()
        expect(toast).to_have_count(0)


@classic_renderer_only
def test_bypassed_crop_passes_each_mask_through(tab):
    tab.load_workflow(load_template("move-parts"))
    crop_inputs = tab.get_inputs("CrimEditCrop")
    for class_type in ("CrimEditCrop", "CrimEditStitch"):
        tab.evaluate_on_node(class_type, "node => node.mode = 4")
    inputs = tab.get_inputs("CrimEditConditioning")
    assert [inputs["image"], inputs["remove_mask"], inputs["insert_mask"]] == [
        crop_inputs[name] for name in ("image", "mask", "insert_mask")
    ]


@classic_renderer_only
def test_each_template_equals_its_api_graph_and_has_note_and_thumbnail(tab, server):
    assert sorted(server.get("/workflow_templates").json()[PACK_NAME]) == TEMPLATE_NAMES
    for name in TEMPLATE_NAMES:
        workflow = load_template(name)
        tab.load_workflow(workflow)
        assert tab.get_prompt() == load_api_workflow(name), name
        assert "Note" in [node["type"] for node in workflow["nodes"]]
        assert workflow["extra"]["ds"]["scale"] >= MIN_READABLE_ZOOM, name
        assert server.get(f"/api/workflow_templates/{PACK_NAME}/{name}.jpg").content.startswith(b"\xff\xd8")


def test_workflows_saved_by_earlier_releases_keep_values_and_links(tab, server):
    saved = json.loads((FIXTURES_DIRECTORY / "workflows-saved-by-0.5.0.json").read_text())
    first_release = json.loads((FIXTURES_DIRECTORY / "move-saved-by-0.1.0.json").read_text())
    cases = [(first_release, saved["move"]["prompt"]), *((case["workflow"], case["prompt"]) for case in saved.values())]
    for workflow, expected_prompt in cases:
        tab.load_workflow(workflow)
        prompt = tab.get_prompt()
        assert prompt.keys() == expected_prompt.keys()
        for node_id, expected_node in expected_prompt.items():
            class_type = expected_node["class_type"]
            optional_inputs = server.get(f"/object_info/{class_type}").json()[class_type]["input"].get("optional", {})
            new_inputs = {
                name: options.get("default", options.get("options", [None])[0])
                for name, (_, options) in optional_inputs.items()
                if name in prompt[node_id]["inputs"]
            }
            assert prompt[node_id]["inputs"] == new_inputs | expected_node["inputs"]
