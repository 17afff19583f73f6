"""A cut-out's polarity, opacity and rim."""

import pytest
import torch
from crimedit.imaging import Box, Placement, place, prepare_cutout, prepare_reference_cutout, resolve_placement
from crimedit.imaging.filters import gaussian_blur
from hypothesis import given, settings
from hypothesis import strategies as st
from mask_shapes import HEIGHT, WIDTH, make_boxes, make_ellipse, make_noise, make_texture, paint_object

SURFACE = make_texture((0.75, 0.6, 0.45))
SCENERY = make_texture((0.3, 0.5, 0.6), seed=7)
SOFT_ALPHA = gaussian_blur(make_ellipse(), 1.5)
SOFT_ALPHA = SOFT_ALPHA.masked_fill(SOFT_ALPHA <= 0.06, 0).masked_fill(SOFT_ALPHA >= 0.94, 1)
SHAPES = {
    "centered": SOFT_ALPHA,
    "bust": make_boxes((15, 60, HEIGHT, 180), (135, 0, HEIGHT, WIDTH)),
    "card": 1 - make_boxes((0, 0, 3, 3), (0, 237, 3, WIDTH), (177, 0, HEIGHT, 3), (177, 237, HEIGHT, WIDTH)),
    "table": make_boxes((0, 0, 25, WIDTH), (0, 10, HEIGHT, 25), (0, 215, HEIGHT, 230)),
    "stool": make_boxes((0, 0, 25, WIDTH), (0, 0, HEIGHT, 15), (0, 225, HEIGHT, WIDTH)),
    "picture frame": 1 - make_boxes((20, 20, 160, 220)),
}


@pytest.mark.parametrize("shape", list(SHAPES))
@pytest.mark.parametrize("hidden_level", [0.0, 1.0])
def test_cutout_is_found_however_it_is_wired(shape, hidden_level):
    alpha = SHAPES[shape]
    color = torch.where(alpha[..., None] > 0, SURFACE, hidden_level)
    rgba = torch.cat([color, alpha[..., None]], 2)
    for cutout, mask in [(rgba, None), (color, alpha), (color, 1 - alpha), (rgba, 1 - alpha), (rgba, alpha)]:
        assert torch.allclose(prepare_cutout(cutout, mask).alpha, alpha, atol=1e-6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(4, 40), st.integers(3, 60), st.integers(4, 30), st.integers(0, 3), st.booleans(), st.booleans())
def test_tightly_cropped_table_is_found_from_its_shape(top, inset, leg_width, turns, is_inverted, has_margin):
    left_leg = (0, inset, HEIGHT, inset + leg_width)
    right_leg = (0, WIDTH - inset - leg_width, HEIGHT, WIDTH - inset)
    alpha = make_boxes((0, 0, top, WIDTH), left_leg, right_leg)
    if has_margin:
        alpha *= make_boxes((2, 2, HEIGHT - 2, WIDTH - 2))
    color = paint_object(SCENERY, alpha, SURFACE).rot90(turns)
    alpha = alpha.rot90(turns)
    cutout = prepare_cutout(color, 1 - alpha if is_inverted else alpha)
    assert cutout.alpha.equal(alpha)
    assert cutout.notices == ()


def test_ambiguous_polarity_gives_a_notice_that_names_the_assumption():
    half = make_boxes((90, 0, HEIGHT, WIDTH))
    cutout = prepare_cutout(paint_object(SCENERY, half, SURFACE), half)
    assert cutout.alpha.equal(half)
    assert "white was taken as the object" in cutout.notices[0]


def test_picture_frame_that_hides_a_scene_in_its_opening_gives_a_notice():
    alpha = SHAPES["picture frame"]
    assert "mask_marks" in prepare_cutout(paint_object(SCENERY, alpha, SURFACE), 1 - alpha).notices[0]


def test_tightly_cropped_reference_keeps_its_object():
    color = SURFACE * SHAPES["stool"][..., None]
    assert prepare_reference_cutout(color, 1 - SHAPES["stool"]).alpha.equal(SHAPES["stool"])


def test_cutout_without_transparency_is_all_object():
    cutout = prepare_cutout(SURFACE, torch.zeros(1, 64, 64))
    assert cutout.alpha.all()
    assert cutout.notices == prepare_cutout(SURFACE).notices == ()


@pytest.mark.parametrize("hidden_level", [0.0, 1.0])
def test_transparent_file_without_its_mask_gives_a_notice(hidden_level):
    color = torch.where(SOFT_ALPHA[..., None] > 0, SURFACE, hidden_level)
    assert "connect Load Image's MASK to cutout_mask" in prepare_cutout(color).notices[0]


def test_mask_marks_overrides_the_evidence():
    assert torch.allclose(prepare_cutout(SURFACE, SOFT_ALPHA, "background").alpha, 1 - SOFT_ALPHA)
    assert torch.allclose(prepare_cutout(SURFACE, 1 - SOFT_ALPHA, "object").alpha, 1 - SOFT_ALPHA)


@pytest.mark.parametrize(
    "mask",
    [make_ellipse() / 255, make_ellipse().clamp(min=18 / 255), 1 - make_ellipse().clamp(min=18 / 255)],
    ids=["labels", "gray", "inverted gray"],
)
def test_cutout_mask_levels_are_normalized(mask):
    assert prepare_cutout(SURFACE, mask).alpha.equal(make_ellipse())


def test_salt_noise_in_a_cutout_mask_is_dropped():
    salt = (make_noise(HEIGHT, WIDTH, seed=9) < 0.01).float()
    alpha = prepare_cutout(SURFACE, torch.maximum(make_ellipse(), salt)).alpha
    assert (alpha != make_ellipse()).sum() <= 4


def test_wispy_object_through_load_image_keeps_its_opacity():
    alpha = make_ellipse() * (0.1 + 0.8 * make_noise(HEIGHT, WIDTH))
    assert torch.allclose(prepare_cutout(SURFACE, 1 - alpha).alpha, alpha, atol=0.06)


def test_translucent_object_through_load_image_keeps_its_opacity():
    alpha = 0.4 * make_ellipse()
    assert torch.allclose(prepare_cutout(SURFACE * make_ellipse()[..., None], 1 - alpha).alpha, alpha, atol=1e-6)


@pytest.mark.parametrize("matte", [0.0, 1.0])
def test_rim_blended_with_a_matte_is_restored(matte):
    matted = (paint_object(torch.full_like(SURFACE, matte), SOFT_ALPHA, SURFACE) * 255).round() / 255
    composite, _ = place(SCENERY, matted, SOFT_ALPHA, Placement(0, 0))
    assert (composite - paint_object(SCENERY, SOFT_ALPHA, SURFACE)).abs().max() < 1 / 255


def test_matted_rim_that_includes_a_brighter_background_is_restored():
    original = paint_object(torch.full_like(SURFACE, 0.9), (SOFT_ALPHA > 0.9).float(), SURFACE * 0.3)
    matted = torch.cat([original * SOFT_ALPHA[..., None], SOFT_ALPHA[..., None]], 2)
    assert (prepare_cutout(matted).color - original)[SOFT_ALPHA > 0.1].abs().max() < 1 / 255


def test_baked_gray_shadow_is_not_taken_for_a_matte():
    shadow = 0.5 * gaussian_blur(make_ellipse(130, 150, 25, 70), 12)
    color = paint_object(torch.full_like(SURFACE, 0.07), (SOFT_ALPHA > 0.5).float(), SURFACE)
    alpha = torch.maximum((SOFT_ALPHA > 0.5).float(), shadow)
    assert prepare_cutout(torch.cat([color, alpha[..., None]], 2)).color.equal(color)


@pytest.mark.parametrize("brightness", [0.05, 0.3, 1])
def test_clean_rim_and_baked_shadow_are_not_changed(brightness):
    color = SURFACE * brightness * (SOFT_ALPHA[..., None] > 0)
    alpha = torch.maximum(SOFT_ALPHA, 0.4 * gaussian_blur(make_ellipse(130, 150, 12, 60), 4))
    assert prepare_cutout(torch.cat([color, alpha[..., None]], 2)).color.equal(color)


def place_box(placement, **options):
    alpha = make_boxes((20, 30, 100, 70))
    placement = resolve_placement(placement, alpha, Box(0, 0, 400, 600), **options)
    return Box.from_mask(place(torch.zeros(400, 600, 3), SURFACE, alpha, placement)[1], 0.5)


def test_fit_and_center_anchor():
    assert place_box(Placement(0, 0), fit=0.8, anchor="center") == Box(40, 220, 360, 380)
    assert place_box(Placement(10, -20, rotation=90), fit=0.5, anchor="center") == Box(105, 160, 255, 460)


@pytest.mark.parametrize("options", [{}, {"scale": 2}, {"rotation": 30, "flip": True}])
def test_foot_anchor_is_the_middle_of_the_bottom_edge(options):
    box = place_box(Placement(300, 350, **options), anchor="foot")
    assert box.bottom == pytest.approx(350, abs=1)
    assert box.center[1] == pytest.approx(300, abs=1)


@pytest.mark.parametrize("options", [{"fit": 0}, {"fit": 80}, {"anchor": "top"}])
def test_invalid_fit_or_anchor_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        place_box(Placement(0, 0), **options)
