"""The `crimedit` command, on real files."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import pyvips
import tifffile
from command_line import input_directory, read_pixels, run_crimedit  # noqa: F401
from crimedit import EditPipeline
from crimedit.backends.lama import LamaInpainter
from crimedit.cli.arguments import LIGHTING_OPTIONS, RULES
from crimedit.imaging.examples import DEMO_EDITS, load_example
from crimedit.models.config import Rule
from crimedit.models.serialization import BUNDLED_WEIGHTS
from crimedit.pipelines.lighting import LIGHTING_CONTROLS
from imagecodecs import cms_profile
from PIL import Image, ImageSequence
from tiny_lama import write_lama_file

pytestmark = pytest.mark.usefixtures("input_directory")


@pytest.fixture(scope="module")
def pipeline():
    return EditPipeline.from_pretrained()


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "method", "inputs", "options"),
    [
        ("remove photo.png mask.png --seed 3 --guidance 0.5", "remove_object", ["mask"], {"seed": 3, "guidance": 0.5}),
        (
            "insert photo.png cutout.png --x 20 --y 200 --effects 1 --scale 0.8 --rotation 10 --new-effects painted",
            "insert_object",
            ["cutout"],
            {"x": 20, "y": 200, "effects": 1, "scale": 0.8, "rotation": 10, "new_effects": "painted"},
        ),
        ("move photo.png mask.png --dx -250 --dy 0", "move_object", ["mask"], {"dx": -250, "dy": 0}),
        (
            "move photo.png mask.png --dx -100 --dy 0 --new-effects painted --steps 2 --rule time-switch",
            "move_object",
            ["mask"],
            {"dx": -100, "dy": 0, "new_effects": "painted", "steps": 2, "rule": "time switch"},
        ),
        ("replace photo.png mask.png cutout.png --no-sam", "replace_region", ["mask", "cutout"], {"sam": False}),
        (
            "replace photo.png mask.png cutout.png --alignment material --material-scale 0.5 --no-keep-shading",
            "replace_region",
            ["mask", "cutout"],
            {"alignment": "material", "material_scale": 0.5, "keep_shading": False},
        ),
    ],
)
def test_command_equals_the_python_api_and_changes_only_what_it_reports(pipeline, command, method, inputs, options):
    assert run_crimedit(f"{command} -o out.png --effect-mask changed.png") == 0
    expected = getattr(pipeline, method)(*(Image.open(f"{name}.png") for name in ["photo", *inputs]), **options)
    photo, result, changed = map(read_pixels, ("photo.png", "out.png", "changed.png"))
    assert np.array_equal(result, np.asarray(expected.image))
    assert (result == photo)[changed == 0].all()
    assert np.abs(result - photo).max() > 50
    assert (changed == 0).mean() > 0.3


def test_option_tables_match_the_pipeline():
    assert list(LIGHTING_OPTIONS) == list(LIGHTING_CONTROLS)
    assert set(RULES) == set(get_args(getattr(Rule, "__value__", Rule)))


def test_demo_can_be_repeated_and_never_replaces_other_files(capsys):
    assert run_crimedit("demo -o demo") == 0
    photo, mask = load_example(DEMO_EDITS["remove"].image)
    difference = np.abs(read_pixels("demo/remove.png") - photo.numpy() * 255).mean(2)
    assert difference[mask > 0.5].mean() > 15
    assert np.median(difference) < 0.01
    assert run_crimedit("demo -o demo") == 0

    shutil.copy("photo.png", "demo/photo.png")
    files_before = read_all_files()
    assert run_crimedit("demo -o demo") == 1
    assert str(Path("demo/photo.png")) in capsys.readouterr().err
    assert read_all_files() == files_before


def test_other_encodings_of_photo_and_mask_give_the_clean_result():
    run_crimedit("remove photo.png mask.png -o clean.png")
    photo, mask = read_pixels("photo.png"), read_pixels("mask.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open("photo.png").rotate(90, expand=True).save("ünï [1].webp", lossless=True, exif=exif)
    pyvips.Image.new_from_array((photo * 257).astype(np.uint16), interpretation="rgb16").pngsave("deep.png")
    Image.fromarray(np.dstack([photo, 255 - mask]).astype(np.uint8)).save("editor.png")
    Image.fromarray((mask // 255).astype(np.uint8)).save("labels.bmp")
    for photo_name, mask_name in (("ünï [1].webp", "editor.png"), ("deep.png", "labels.bmp")):
        assert run_crimedit("remove -o out.png", photo_name, mask_name) == 0
        assert np.abs(read_pixels("out.png") - read_pixels("clean.png")).max() <= 1
    assert pyvips.Image.new_from_file("out.png").format == "ushort"


def test_several_masks_are_merged():
    mask = read_pixels("mask.png").astype(np.uint8)
    Image.fromarray(mask * (np.arange(517) < 360)).save("left.png")
    Image.fromarray(mask * (np.arange(517) >= 360) // 255).save("right.png")
    assert run_crimedit("remove photo.png left.png right.png -o merged.png") == 0
    assert run_crimedit("remove photo.png mask.png -o single.png") == 0
    assert np.array_equal(read_pixels("merged.png"), read_pixels("single.png"))


def test_every_frame_is_edited_with_its_own_mask():
    photo, mask = Image.open("photo.png"), Image.open("mask.png")
    photo.save("pages.tif", save_all=True, append_images=[photo.copy()])
    Image.new("L", mask.size).save("masks.tif", save_all=True, append_images=[mask])
    assert run_crimedit("remove pages.tif masks.tif -o out.tif") == 0
    first, second = (np.asarray(frame).astype(int) for frame in ImageSequence.Iterator(Image.open("out.tif")))
    assert np.array_equal(first, photo)
    assert np.abs(second - np.asarray(photo))[np.asarray(mask) > 0].mean() > 10


def test_float_photo_is_exact_outside_the_edit():
    linear = (read_pixels("photo.png") / 255).astype(np.float32) ** 2.2 * 6
    tifffile.imwrite("hdr.tif", linear, photometric="rgb")
    assert run_crimedit("remove hdr.tif mask.png -o out.tif --effect-mask changed.png") == 0
    result, is_changed = tifffile.imread("out.tif"), read_pixels("changed.png") > 0
    assert np.array_equal(result[~is_changed], linear[~is_changed])
    assert np.abs(result - linear)[is_changed].mean() > 0.05


def test_cutout_is_converted_to_the_profile_of_the_photo():
    Image.open("photo.png").save("p3.png", icc_profile=bytes(cms_profile("displayp3")))
    Image.new("RGBA", (40, 40), "red").save("red.png")
    assert run_crimedit("insert p3.png red.png --x 100 --y 100 -o out.png") == 0
    assert read_pixels("out.png")[120, 120].tolist() == pytest.approx([234, 51, 35], abs=1)


def test_empty_mask_returns_the_photo_with_a_notice(caplog):
    Image.new("L", (64, 64)).save("mask.png")
    assert run_crimedit("replace photo.png mask.png cutout.png -o out.png") == 0
    assert np.array_equal(read_pixels("out.png"), read_pixels("photo.png"))
    assert "No mask" in caplog.text


def test_directory_run_reports_every_file_that_it_does_not_edit(caplog):
    for name in ("photos", "masks"):
        Path(name).mkdir()
    for name in ("a.png", "b.bmp", "c.jfif", "unpaired.png"):
        Image.open("photo.png").save(f"photos/{name}")
    for name in ("a", "B_mask", "c", "truncated"):
        shutil.copy("mask.png", f"masks/{name}.png")
    Path("photos/truncated.png").write_bytes(Path("photo.png").read_bytes()[:5000])
    Path("photos/raw.cr3").write_bytes(b"raw")
    assert run_crimedit("remove photos masks -o out") == 1
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.png", "b.png", "c.jfif"]
    assert np.array_equal(read_pixels("out/a.png"), read_pixels("out/b.png"))
    assert all(text in caplog.text for text in ("stem 'unpaired'", "truncated.png", "raw.cr3", "3 of 5"))


def test_photos_can_share_a_directory_with_their_masks():
    Path("shoot").mkdir()
    shutil.copy("photo.png", "shoot/caf\u00e9.png")
    Image.new("L", (64, 64)).save("shoot/cafe\u0301_mask.png")
    assert run_crimedit("remove shoot shoot -o out") == 0
    assert [path.name for path in Path("out").iterdir()] == ["caf\u00e9.png"]


def test_effect_mask_equals_the_python_api(pipeline):
    assert run_crimedit("effect-mask photo.png mask.png -o effects.png --combined combined.png") == 0
    expected = pipeline.detect_effects("photo.png", "mask.png")
    effects, combined, mask = map(read_pixels, ("effects.png", "combined.png", "mask.png"))
    assert np.array_equal(effects, np.asarray(expected.effect_mask))
    assert effects.any()
    assert not effects[mask > 0].any()
    assert np.array_equal(combined, np.maximum(effects, mask))


def test_lama_fills_the_hole_as_in_the_python_api(pipeline):
    write_lama_file(Path("lama.safetensors"))
    assert run_crimedit("remove photo.png mask.png -o out.png --inpainter lama.safetensors") == 0
    inpainter = LamaInpainter.from_file(Path("lama.safetensors"))
    expected = pipeline.remove_object("photo.png", "mask.png", inpainter=inpainter)
    assert np.array_equal(read_pixels("out.png"), np.asarray(expected.image))


def test_directory_run_replaces_outputs_only_with_overwrite_and_inputs_never(caplog):
    for name in ("photos", "out"):
        Path(name).mkdir()
    shutil.copy("photo.png", "photos/a.png")
    Path("out/a.png").write_bytes(b"earlier result")
    Path("out/a.png").chmod(0o444)
    files_before = read_all_files()
    assert run_crimedit("remove photos mask.png -o out") == 0
    assert "a.png exists" in caplog.text
    assert run_crimedit("remove photos mask.png -o photos --overwrite") == 1
    assert read_all_files() == files_before
    assert run_crimedit("remove photos mask.png -o out --overwrite") == 0
    assert read_pixels("out/a.png").shape == (333, 517, 3)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("remove photo.png mask.png -o ./photo.png", "overwrite an input"),
        ("remove photo.png mask.png -o link.png", "overwrite an input"),
        ("remove photo.png mask.png -o out.png --effect-mask out.png", "another result"),
        ("remove photo.png mask.png -o nowhere/out.png", "does not exist"),
        ("remove truncated.png mask.png -o out.png", "truncated.png"),
        ("remove photo.png cutout.png -o out.png", "100×110"),
        ("remove mask.png photo.png -o out.png", "photo.png as a mask"),
        ("remove photo.png inverted.png -o out.png", "inverted"),
        ("remove photo.png mask.png -o out.png --weights genie", "but not remove"),
        ("remove photo.png mask.png -o out.png --steps 0", "steps must be"),
        ("insert photo.png cutout.png --x 0 --y 0 --effects -1 -o out.png", "effects must be"),
        ("insert photo.png cutout.png --x 0 -o out.png", "both x and y"),
        ("remove photo.png mask.png -o out.png --inpainter mask.png", "mask.png"),
        ("replace photo.png mask.png gone.png -o out.png", "gone.png"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(capsys, command, cause):
    Path("truncated.png").write_bytes(Path("photo.png").read_bytes()[:5000])
    Path("link.png").hardlink_to("mask.png")
    Path("genie").symlink_to(BUNDLED_WEIGHTS["GENIE"])
    Image.fromarray(255 - read_pixels("mask.png").astype(np.uint8)).save("inverted.png")
    files_before = read_all_files()
    assert run_crimedit(command) == 1
    last_line = capsys.readouterr().err.strip().splitlines()[-1]
    assert last_line.startswith("crimedit: ")
    assert cause in last_line
    assert read_all_files() == files_before


def test_help_imports_no_torch():
    code = "import sys, crimedit.cli.main as m; m.build_parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("command", "status", "last_line"),
    [
        ("eval --no", 2, "crimedit eval: error"),
        ("remove photo.png gone.png -o out.png", 1, "crimedit: Cannot read gone.png"),
        ("remove . mask.png -o out --steps 1", 1, "Edited 1 of 2"),  # cutout.png has another aspect ratio
    ],
)
def test_installed_program_exits_with_its_status_and_message(command, status, last_line):
    program = Path(sys.executable).with_name("crimedit")
    process = subprocess.run([program, *command.split()], capture_output=True, text=True)
    assert process.returncode == status
    assert process.stderr.splitlines()[-1].startswith(last_line)
