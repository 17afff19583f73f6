"""The corrections that only the `legacy` method makes."""

import pytest
import torch
from crimedit.imaging import plan_windows, stitch
from crimedit.imaging.stitching.legacy.contact_shadows import estimate_contact_correction
from stitch_scenes import (
    COLUMNS,
    GRAVEL,
    MASK,
    OBJECT,
    ROWS,
    SHAPE,
    WALL,
    add_object,
    blank_hole,
    compute_rms,
    draw_plank_gap,
    plan_window,
    stitch_removal,
)


def remove_without_structure(floor):
    return stitch_removal(floor, "legacy", corrupt=blank_hole, image=add_object(floor, has_shadow=False)).image


def darken_rows(image, rows, factor):
    image = image.clone()
    image[rows, 195:255] *= factor
    return image


def test_wide_soft_shadow_is_not_taken_for_drift():
    shaded = WALL - 0.06 * torch.linspace(-0.7, 1, SHAPE[1])[:, None].clamp(min=0)
    image = add_object(shaded, has_shadow=False)
    errors = {
        method: (stitch_removal(WALL, method, image=image).image - WALL)[200, 350] for method in ("legacy", "latent")
    }
    assert errors["legacy"].abs().max() < 0.005
    assert errors["latent"].abs().max() > 0.02


@pytest.mark.parametrize("slope", [0, 0.13, -0.4, 0.9])
def test_line_continues_through_the_hole(slope):
    floor, gap = draw_plank_gap(slope)
    result = remove_without_structure(floor)
    assert result[gap].mean() < 0.42
    assert compute_rms((result - floor)[OBJECT]) < 0.03


def test_line_that_ends_behind_the_object_is_not_continued():
    floor, _ = draw_plank_gap(0.13, end_column=205)
    assert remove_without_structure(floor)[160:210, 230:250].min() > 0.45


@pytest.mark.parametrize("colors", [[(0.7, 0.1, 0.3), (0.1, 0.7, 0.3)], [(0.1, 0.1, 0.5)] * 2])
def test_neighbors_of_equal_height_are_not_joined(colors):
    floor = GRAVEL.lerp(WALL, 0.9)
    for left, color in zip((120, 275), colors, strict=True):
        floor[180:250, left : left + 55] = torch.tensor(color)
    assert (remove_without_structure(floor) - floor)[OBJECT].abs().max() < 0.08


def test_faint_tail_of_a_new_shadow_fades_before_the_window_edge():
    image = add_object(WALL, has_shadow=False)
    shaded = image.clone()
    shaded[215:250, 250:] -= 0.04
    window = plan_window()
    row = stitch(image, None, window, window.cut(shaded), inserted=MASK, method="legacy").image[232, :, 0]
    assert row[300] < 0.57
    assert row[window.square.right :].equal(image[232, window.square.right :, 0])
    assert (row[290:] - row[280:-10]).abs().max() < 0.015


@pytest.mark.parametrize("floor", [WALL, GRAVEL], ids=["wall", "gravel"])
def test_half_removed_contact_shadow_leaves_no_line(floor):
    predicted = darken_rows(floor, slice(250, 258), 0.85)
    image = darken_rows(add_object(predicted, has_shadow=False), slice(250, 275), 0.6)
    result = stitch_removal(predicted, "legacy", image=image).image
    assert (result - floor)[240:268, 210:240].mean((1, 2)).abs().max() < 0.05


def test_groove_beside_the_hole_is_kept_where_no_shadow_was():
    grooved = darken_rows(darken_rows(WALL, slice(134, 140), 0.8), slice(250, 256), 0.8)
    log_gain = torch.zeros(SHAPE)
    log_gain[200:] = 0.5
    correction = estimate_contact_correction(grooved, MASK, log_gain, cell_size=6)
    assert not correction[:180].any()
    assert correction[253, 225].min() > 0.12


def test_narrow_shadow_on_a_plain_patch_of_a_patterned_floor_is_removed():
    floor = WALL + 0.2 * ((ROWS // 12 + COLUMNS // 12) % 2 - 0.5)[..., None]
    floor[195:270, 180:380] = 0.6
    image = add_object(floor, has_shadow=False)
    image[228:238, 250:340] *= 0.6
    assert (stitch_removal(floor, "legacy", image=image).image - floor)[228:238, 265:330].abs().mean() < 0.01


def test_hard_shadow_leaves_no_outline_in_a_region_that_is_sampled():
    wall = torch.full((1100, 1200, 3), 0.6)
    mask = torch.zeros(1100, 1200)
    mask[150:900, 150:400] = 1
    image = wall * (1 - mask[..., None])
    image[701:900, 400:1051] *= 0.6
    (window,) = plan_windows(mask, 64)
    assert (stitch(image, mask, window, window.cut(wall), method="legacy").image - wall).abs().max() < 3 / 255
