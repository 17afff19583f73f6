"""The documented Python API: its names, input and output types, progress and errors."""

import importlib
import inspect
import re
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from crimedit import EditOptions, EditPipeline
from crimedit.imaging import Placement, place, plan_windows, stitch
from crimedit.pipelines.lighting import LIGHTING_CONTROLS
from fake_editors import FLOOR, LETTERING, FakeEditor, is_floor, make_floor_scene
from PIL import Image, ImageCms

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
PHOTO, MASK = make_floor_scene()
PHOTO_BYTES = (PHOTO * 255).round().byte().numpy()
MASK_BYTES = (MASK * 255).byte().numpy()


def test_every_import_in_the_docs_resolves():
    text = "\n".join(path.read_text(encoding="utf-8") for path in DOCS_DIRECTORY.glob("*.md"))
    imports = re.findall(r"^from (crimedit[\w.]*) import ([\w, ]+)", text, re.MULTILINE)
    assert ("crimedit", "EditPipeline") in imports
    for module_name, names in imports:
        module = importlib.import_module(module_name)
        assert [name for name in names.split(",") if not hasattr(module, name.strip())] == []


def test_python_api_page_and_code_have_the_same_names():
    page = (DOCS_DIRECTORY / "python-api.md").read_text(encoding="utf-8")
    methods = [method for name, method in vars(EditPipeline).items() if not name.startswith("_")]
    functions = [getattr(method, "__func__", method) for method in methods]
    names = {function.__name__ for function in functions} | {field.name for field in fields(EditOptions)}
    names |= {name for function in functions for name in inspect.signature(function).parameters} | {*LIGHTING_CONTROLS}
    assert {name for name in names - {"self", "cls"} if not re.search(rf"\b{name}\b", page)} == set()
    assert set(re.findall(r"pipeline\.(\w+)\(", page)) <= names
    result = EditPipeline(FakeEditor()).move_object(PHOTO, MASK, dx=30)
    assert [name for name in re.findall(r"result\.(\w+)", page) if not hasattr(result, name)] == []


def test_stitch_api_of_0_5_0_keeps_its_names():
    (window,) = plan_windows(MASK, size=64, fill=0.3)
    assert window.cut(PHOTO).shape[:2] == window.cut_mask(MASK).shape == (64, 64)
    options = {"inserted": None, "protect": None, "hint": None, "effects": True, "reference": None}
    result = stitch(PHOTO, MASK, window, torch.full((64, 64, 3), FLOOR), **options)
    assert is_floor(result.image)
    assert result.effect_mask[MASK > 0].all()
    composite, inserted = place(result.image, LETTERING, None, Placement(100, 100))
    assert composite[100:140, 100:124].equal(LETTERING)
    assert inserted.equal(MASK)


def test_all_input_types_give_the_same_pixels_in_their_own_type(tmp_path):
    pipeline = EditPipeline(FakeEditor())
    expected = pipeline.remove_object(PHOTO_BYTES, MASK_BYTES).image
    assert expected.dtype == np.uint8
    assert (expected == round(FLOOR * 255)).mean() > 0.99

    Image.fromarray(PHOTO_BYTES).save(tmp_path / "photo.png")
    Image.fromarray(MASK_BYTES).save(tmp_path / "mask.png")
    for photo, mask in [
        (tmp_path / "photo.png", str(tmp_path / "mask.png")),
        (Image.fromarray(PHOTO_BYTES), Image.fromarray(MASK_BYTES).convert("1")),
        (Image.fromarray(PHOTO_BYTES), Image.fromarray(MASK_BYTES).convert("RGBA")),
    ]:
        result = pipeline.remove_object(photo, mask)
        assert (result.image.mode, result.effect_mask.mode) == ("RGB", "L")
        assert np.array_equal(result.image, expected)

    batch = pipeline.remove_object(torch.from_numpy(PHOTO_BYTES)[None] / 255, MASK[None])
    assert batch.effect_mask.shape == (1, 240, 500)
    assert np.array_equal((batch.image[0] * 255).round(), expected)
    deep = pipeline.remove_object(PHOTO_BYTES.astype(np.uint16) * 257, MASK_BYTES > 0).image
    assert deep.dtype == np.uint16
    assert np.abs(deep / 257 - expected).max() <= 0.51


def test_float_array_is_not_modified_and_may_be_a_reversed_view():
    photo = PHOTO.numpy().copy()
    pipeline = EditPipeline(FakeEditor())
    assert is_floor(torch.from_numpy(pipeline.remove_object(photo, MASK.numpy()).image))
    assert is_floor(torch.from_numpy(pipeline.remove_object(photo[..., ::-1], MASK.numpy()).image))
    assert np.array_equal(photo, PHOTO.numpy())


def test_pil_image_is_edited_upright():
    photo = Image.fromarray(PHOTO_BYTES).transpose(Image.Transpose.ROTATE_90)
    photo.getexif()[0x0112] = 6
    image = EditPipeline(FakeEditor()).remove_object(photo, MASK).edit.image
    assert image.shape == PHOTO.shape
    assert is_floor(image)


def test_save_keeps_the_profile_of_a_pil_image_and_the_depth_of_an_array(tmp_path):
    from crimedit.image_io import read_image

    photo = Image.fromarray(PHOTO_BYTES)
    photo.info["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    result = EditPipeline(FakeEditor()).remove_object(photo, MASK)
    result.save(tmp_path / "pil.png")
    with Image.open(tmp_path / "pil.png") as saved:
        assert saved.info["icc_profile"] == photo.info["icc_profile"]
        assert np.array_equal(saved, result.image)
    deep = EditPipeline(FakeEditor()).remove_object(PHOTO_BYTES.astype(np.uint16) * 256, MASK)
    deep.save(str(tmp_path / "deep.png"))
    assert np.array_equal(read_image(tmp_path / "deep.png").frames[0], deep.image)


def test_cutout_file_is_converted_to_the_profile_of_the_photo(tmp_path):
    import pyvips

    color = np.full((40, 24, 3), (200, 60, 40), dtype=np.uint8)
    pyvips.Image.new_from_array(color, interpretation="srgb").icc_transform("p3", input_profile="srgb").write_to_file(
        tmp_path / "cutout.png"
    )
    image = EditPipeline(FakeEditor()).insert_object(PHOTO_BYTES, tmp_path / "cutout.png", x=300, y=50).image
    assert np.abs(image[50:90, 300:324].astype(int) - color).max() <= 2


def test_file_with_several_frames_is_refused_by_name(tmp_path):
    frames = [Image.fromarray(PHOTO_BYTES), Image.fromarray(255 - PHOTO_BYTES)]
    frames[0].save(tmp_path / "pages.tif", save_all=True, append_images=frames[1:])
    with pytest.raises(ValueError, match=r"pages\.tif has 2 frames"):
        EditPipeline(FakeEditor()).remove_object(tmp_path / "pages.tif", MASK)


def test_progress_increases_to_one_across_stages_and_can_cancel():
    fractions = []
    pipeline = EditPipeline(FakeEditor())
    pipeline.move_object(PHOTO, MASK, dx=300, new_effects="painted", progress=fractions.append)
    assert all(earlier <= later for earlier, later in pairwise(fractions))
    assert sorted(set(fractions)) == [0.25, 0.5, 0.75, 1]

    def cancel(fraction):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        pipeline.remove_object(PHOTO, MASK, progress=cancel)
    assert PHOTO.equal(make_floor_scene()[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"image": None}, TypeError, "image must be a PIL image"),
        ({"image": PHOTO * 255}, ValueError, "Divide it by 255"),
        ({"image": PHOTO * torch.nan}, ValueError, "image contains NaN"),
        ({"image": PHOTO.long()}, ValueError, "uint8, uint16 or floating point"),
        ({"mask": 1 - MASK}, ValueError, "inverted"),
        ({"mask": []}, ValueError, "empty list"),
        ({"mask_marks": "white"}, ValueError, "mask_marks must be"),
        ({"guidance": -1}, ValueError, "guidance must be"),
        ({"rule": "nearest"}, ValueError, "rule must be"),
        ({"guidence": 1}, TypeError, "guidence"),
    ],
)
def test_invalid_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        EditPipeline(FakeEditor()).remove_object(**{"image": PHOTO, "mask": MASK, **arguments})
