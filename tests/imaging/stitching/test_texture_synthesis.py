"""The texture that a smooth fill receives from its surroundings."""

import numpy as np
import pytest
import torch
from crimedit.imaging import plan_windows, stitch
from crimedit.imaging.filters import gaussian_blur
from PIL import Image, ImageDraw
from stitch_scenes import (
    COLUMNS,
    MASK,
    OBJECT,
    ROWS,
    SHAPE,
    WALL,
    add_object,
    blank_hole,
    compute_rms,
    generate_noise,
    plan_window,
    stitch_removal,
)

INTERIOR = slice(150, 240), slice(208, 242)


def blur_hole(prediction):
    return prediction.lerp(gaussian_blur(prediction, 2), plan_window(len(prediction)).cut_mask(MASK)[..., None])


def fill_floor(floor, size=128, corrupt=blur_hole):
    return stitch_removal(floor, "pixel", size, corrupt, image=add_object(floor, has_shadow=False)).image


def extract_band(image, sigma):
    return gaussian_blur(image, sigma / 2) - gaussian_blur(image, sigma)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_fill_has_the_contrast_of_its_surroundings_at_each_scale(size):
    floor = WALL + sum(
        0.04 * sigma * gaussian_blur(generate_noise(*SHAPE, 1, seed=sigma), sigma) for sigma in (1, 2, 4)
    )
    result = fill_floor(floor, size)
    for sigma in (1, 2, 4):
        expected = compute_rms(extract_band(floor, sigma))
        assert compute_rms(extract_band(result, sigma)[INTERIOR]) == pytest.approx(expected, rel=0.3)


def test_each_material_receives_its_own_texture():
    sky = torch.tensor([0.4, 0.6, 0.9]).expand(*SHAPE, 3)
    grass = torch.tensor([0.2, 0.5, 0.2]) + 0.1 * gaussian_blur(generate_noise(*SHAPE, 1), 0.7)
    floor = torch.where(ROWS[..., None] < 195, sky, grass)
    detail = extract_band(fill_floor(floor), 1.5)
    assert compute_rms(detail[145:170, 205:245]) < 0.3 / 255
    assert compute_rms(detail[215:245, 205:245]) == pytest.approx(compute_rms(extract_band(grass, 1.5)), rel=0.25)


@pytest.mark.parametrize("slope", [0, 0.2])
def test_blurred_edge_is_sharpened_in_position(slope):
    height = ROWS - 195 - slope * (COLUMNS - 225)
    floor = WALL - 0.3 * (height + 0.5).clamp(0, 1)[..., None]
    smooth = plan_window(128).upsample_to_image(blur_hole(plan_window(128).cut(floor)), plan_window().subject)
    assert compute_rms((fill_floor(floor) - floor)[OBJECT]) < 0.65 * compute_rms(smooth - floor[OBJECT])


@pytest.mark.parametrize(("method", "size"), [("legacy", 64), ("pixel", 64), ("latent", 256)])
def test_strokes_beside_a_plain_hole_are_not_copied(size, method):
    sign = Image.new("RGB", SHAPE[::-1], "white")
    draw = ImageDraw.Draw(sign)
    draw.ellipse((165, 110, 285, 280), outline="black", width=3)
    for top in range(60, 340, 30):
        draw.text((60, top), "PARKING", fill="black", font_size=22)
        draw.text((295, top), "NO ENTRY", fill="black", font_size=22)
    floor = torch.tensor(np.asarray(sign)) / 255
    result = stitch_removal(floor, method, size, image=add_object(floor, has_shadow=False)).image
    assert result[INTERIOR].min() > 252 / 255


@pytest.mark.parametrize(("size", "min_level"), [(64, 245), (256, 253)])
def test_outline_of_a_speech_bubble_is_not_copied_over_its_text(size, min_level):
    page = Image.new("RGB", (384, 288), "gray")
    ImageDraw.Draw(page).ellipse((100, 70, 284, 218), fill="white", outline="black", width=3)
    empty = torch.tensor(np.asarray(page)) / 255
    mask = torch.zeros(288, 384)
    for top in (108, 134, 160):
        mask[top : top + 20, 140:244] = 1
    (window,) = plan_windows(mask, size)
    result = stitch(empty * (1 - mask[..., None]), mask, window, window.cut(empty)).image
    assert result[mask > 0].min() > min_level / 255


def test_other_masked_objects_are_no_source():
    mask = MASK.clone()
    mask[140:250, 300:340] = 1
    image = torch.where(mask[..., None] > 0, (generate_noise(*SHAPE, 1) > 0).float(), WALL)
    window = next(window for window in plan_windows(mask, 128) if window.subject.left == 200)
    prediction = blank_hole(window.cut(image))
    assert (stitch(image, mask, window, prediction, method="pixel").image - WALL)[OBJECT].abs().max() < 2 / 255


def test_large_hole_receives_grain_finer_than_the_searched_levels():
    floor = 0.5 + 0.03 * generate_noise(900, 1000, 1).expand(-1, -1, 3)
    mask = torch.zeros(900, 1000)
    mask[250:650, 380:620] = 1
    (window,) = plan_windows(mask, 128)
    result = stitch(floor * (1 - mask[..., None]), mask, window, window.cut(floor), method="pixel").image
    assert float(result[mask > 0].diff(dim=0).std()) == pytest.approx(0.03 * 2**0.5, rel=0.1)
