"""Wires, text and dust, which are filled at full resolution."""

import numpy as np
import pytest
import torch
from crimedit.imaging.filters import dilate_square, gaussian_blur
from crimedit.imaging.stitching import fill_thin_mask, split_thin_mask
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from stitch_scenes import COLUMNS, GRAVEL, MASK, ROWS, SHAPE, WALL, compute_rms, generate_noise

WIRE = ((ROWS - 60 - 0.1 * COLUMNS).abs() < 1).float()
DUST = (generate_noise(*SHAPE) > 2.6).float()


def draw_text():
    image = Image.new("L", SHAPE[::-1])
    ImageDraw.Draw(image).text((30, 300), "Copyright 2027", fill=255, font_size=36)
    return (torch.tensor(np.asarray(image)) > 0).float()


TEXT = draw_text()


def fill_mask(image, mask):
    object_mask, thin_mask = split_thin_mask(mask)
    result = image.clone()
    for patch in fill_thin_mask(result, thin_mask, object_mask):
        patch.blend_into(result)
    return result


@pytest.mark.parametrize("thin", [WIRE, TEXT, DUST * ~dilate_square(MASK > 0, 8)], ids=["wire", "text", "dust"])
def test_split_separates_thin_components_from_an_object(thin):
    object_mask, thin_mask = split_thin_mask(MASK + thin)
    assert object_mask.equal(MASK)
    assert thin_mask.equal(thin)


@pytest.mark.parametrize("brush_radius", [1, 3, 6])
def test_split_finds_crossing_wires_under_a_wide_brush(brush_radius):
    wires = dilate_square(torch.maximum(WIRE, ((ROWS - 110 + 0.2 * COLUMNS).abs() < 1).float()), brush_radius)
    assert split_thin_mask(wires)[1].equal(wires)


def test_split_finds_bold_text_and_keeps_an_open_frame_of_the_same_thickness():
    text = dilate_square(TEXT, 2)
    frame = torch.zeros(SHAPE)
    frame[40:160, 100:220] = 1
    frame[49:95, 109:211] = frame[104:160, 109:211] = 0
    assert split_thin_mask(text + frame)[1].equal(text)


def test_split_separates_a_wire_from_the_object_that_it_touches():
    mask = MASK.clone()
    mask[199:202] = 1
    object_mask, thin_mask = split_thin_mask(mask)
    assert object_mask[MASK > 0].all()
    assert not object_mask[dilate_square(MASK, 12) == 0].any()
    assert (object_mask + thin_mask).equal(mask)


def test_split_keeps_a_figure_with_thin_limbs():
    mask = torch.zeros(SHAPE)
    mask[100:160, 100:126] = 1
    mask[160:240, 100:108] = mask[160:240, 118:126] = mask[100:107, 30:196] = 1
    assert not split_thin_mask(mask)[1].any()


def test_split_keeps_an_objects_antenna_and_fragment():
    mask = MASK.clone()
    mask[60:140, 225] = 1
    mask[252:254, 210:214] = 1
    assert not split_thin_mask(mask)[1].any()


def test_split_keeps_a_small_compact_object():
    mask = torch.zeros(SHAPE)
    mask[100:118, 100:106] = 1
    assert not split_thin_mask(mask)[1].any()


@pytest.mark.parametrize("mask", [WIRE, TEXT, DUST], ids=["wire", "text", "dust"])
def test_fill_changes_only_the_mask_and_matches_the_texture(mask):
    floor = WALL + 0.03 * generate_noise(*SHAPE, 1, seed=1)
    result = fill_mask(floor * (1 - mask[..., None]), mask)
    assert (result != floor).any(2)[mask == 0].float().mean() < 0.001
    assert float(result[mask > 0].mean()) == pytest.approx(0.6, abs=0.005)
    assert float(result[mask > 0].std()) == pytest.approx(0.03, rel=0.3)


@pytest.mark.parametrize("slope", [0, 0.5, -1])
def test_fill_continues_stripes_across_a_wire(slope):
    stripes = gaussian_blur(WALL - 0.4 * ((COLUMNS + slope * ROWS) % 16 < 6)[..., None], 0.8)
    result = fill_mask(stripes * (1 - WIRE[..., None]), WIRE)
    assert compute_rms((result - stripes)[WIRE > 0]) < 0.025
    assert result[WIRE == 0].equal(stripes[WIRE == 0])


def test_fill_on_white_copies_no_neighboring_strokes():
    sign = 1 - TEXT.roll(-38, 0)[..., None].expand(-1, -1, 3)
    assert fill_mask(sign * (1 - TEXT[..., None]), TEXT)[TEXT > 0].min() > 254 / 255


def test_fill_removes_the_blurred_fringe_of_a_tightly_masked_wire():
    result = fill_mask(WALL * (1 - gaussian_blur(WIRE, 0.7)[..., None]), WIRE)
    assert (result - WALL).abs().max() < 3 / 255


def test_fill_edits_the_alpha_channel():
    image = torch.cat([GRAVEL, WIRE[..., None]], 2)
    assert not fill_mask(image, WIRE)[..., 3].any()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(1, 60), st.floats(0, 3), st.integers(0, 99))
def test_any_speckle_on_a_plain_image_is_filled_with_its_color(height, width, threshold, seed):
    mask = (generate_noise(height, width, seed=seed) > threshold).float()
    object_mask, thin_mask = split_thin_mask(mask)
    assert (object_mask + thin_mask).equal(mask)
    result = fill_mask(0.6 * (1 - mask[..., None]).expand(-1, -1, 3), mask)
    assert torch.allclose(result[object_mask == 0], torch.tensor(0.6), atol=1e-3)
    assert not result[object_mask > 0].any()
