"""Load Catalogue, with its template, through the server's API."""

from pathlib import Path

import pytest
import torch
from comfyui_server import find_node_id, get_node_inputs, load_api_workflow
from crimedit.imaging.examples import CUTOUT_NAMES
from PIL import Image

BACKDROP_SIZE = 120


@pytest.fixture
def shop_directory(server, tmp_path):
    """A directory in the host's input, with two red cutouts of different sizes and one damaged file."""
    directory = server.base_directory / "input" / tmp_path.name
    directory.mkdir(exist_ok=True)
    for name, size in (("tall", (20, 40)), ("wide", (300, 100))):
        cutout = Image.new("RGBA", (size[0] + 10, size[1] + 10))
        cutout.paste((255, 0, 0, 255), (5, 5, size[0] + 5, size[1] + 5))
        cutout.save(directory / f"{name}.png")
    (directory / "damaged.png").write_bytes(b"not an image")
    return directory


def create_graph(path):
    graph = load_api_workflow("catalog")
    get_node_inputs(graph, "CrimEditLoadCatalog")["path"] = path
    get_node_inputs(graph, "EmptyImage").update(width=BACKDROP_SIZE, height=BACKDROP_SIZE)
    return graph


def run_catalog(server, path):
    """The saved images by name, and the notices."""
    graph = create_graph(path)
    outputs = server.run_graph(graph)
    saved = outputs[find_node_id(graph, "SaveImage")]
    names = [Path(image["filename"]).stem.rsplit("_", 2)[0] for image in saved["images"]]
    notices = outputs[find_node_id(graph, "CrimEditLoadCatalog")]["text"]
    return dict(zip(names, server.download_images(saved), strict=True)), notices


def get_red_bounds(image):
    """[left, top, right, bottom]"""
    rows, columns = ((image - torch.tensor([1.0, 0, 0])).abs().amax(2) < 0.3).nonzero().T
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


def test_empty_path_gives_one_packshot_per_example(server):
    images, notices = run_catalog(server, "")
    assert (tuple(images), notices) == (CUTOUT_NAMES, [])


def test_directory_fits_each_cutout_and_names_damaged_file(server, shop_directory):
    images, notices = run_catalog(server, shop_directory.name)
    assert get_red_bounds(images["tall"]) == pytest.approx([42, 24, 78, 96], abs=1)
    assert get_red_bounds(images["wide"]) == pytest.approx([24, 48, 96, 72], abs=1)
    assert [notice.split(":")[0] for notice in notices] == ["damaged.png was skipped"]


def test_csv_rows_override_node_and_bad_rows_lose_no_other(server, shop_directory):
    rows = [
        "cutout;output;x;y;shadow_length;fit;harmonize",
        "tall.png;Größe 1.5;10;20;0,5;;",
        "missing.png;;;;;;",
        "tall.png;;;;99;;",
        "tall.png;;;;;2;",
        "tall.png;;;;;;7",
        "../../log;;;;;;",
        "wide.png;;;;;;",
    ]
    (shop_directory / "items.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    images, notices = run_catalog(server, f"{shop_directory.name}/items.csv")
    assert list(images) == ["Größe 1.5", "wide"]
    assert get_red_bounds(images["Größe 1.5"]) == [15, 25, 35, 65]
    causes = ["does not exist", "shadow_length", "fit", "harmonize", "outside ComfyUI's input directory"]
    for row_number, (notice, cause) in enumerate(zip(notices, causes, strict=True), start=3):
        assert notice.startswith(f"Row {row_number} was skipped")
        assert cause in notice


@pytest.mark.parametrize(("path", "cause"), [("..", "outside ComfyUI's input"), ("absent", "is neither")])
def test_bad_path_is_refused(server, path, cause):
    assert cause in server.run_and_get_error(create_graph(path))
