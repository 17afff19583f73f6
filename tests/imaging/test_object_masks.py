"""The polarity, outlines and holes of an object's mask, and masks that come as images."""

import pytest
import skimage.data
import torch
from crimedit.imaging import extract_mask, normalize_mask, prepare_object_mask
from crimedit.imaging.filters import dilate_square, gaussian_blur
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mask_shapes import HEIGHT, WIDTH, make_boxes, make_ellipse, make_texture, paint_object

GROUND = make_texture((0.45, 0.55, 0.35))
SURFACE = make_texture((0.75, 0.3, 0.25), seed=5)
OBJECT = make_ellipse()
PHOTO = paint_object(GROUND, OBJECT, SURFACE)
BUST = torch.maximum(make_ellipse(70, 120, 50, 40), make_ellipse(190, 120, 80, 110))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(40, 180), st.integers(60, 180), st.integers(5, 75), st.integers(5, 75))
@example(161, 60, 24, 75)
def test_inverted_mask_is_refused_and_the_upright_one_is_not(center_y, center_x, radius_y, radius_x):
    mask = make_ellipse(center_y, center_x, radius_y, radius_x)
    assert prepare_object_mask(mask, GROUND).equal(mask)
    with pytest.raises(ValueError, match=r"inverted.*mask_marks"):
        prepare_object_mask(1 - mask, GROUND)
    assert prepare_object_mask(1 - mask, GROUND, "background").equal(mask)


@pytest.mark.parametrize(
    "mask",
    [BUST, make_boxes((20, 100, 180, 140), (120, 40, 180, 200), (50, 40, 70, 200)), make_ellipse(175, 235, 30, 20)],
    ids=["bust", "outstretched arms", "small in a corner"],
)
def test_inverted_mask_of_an_object_at_the_border_is_refused(mask):
    with pytest.raises(ValueError, match="inverted"):
        prepare_object_mask(1 - mask, GROUND)


@pytest.mark.parametrize(
    "mask",
    [
        make_boxes((0, 0, 60, 80)),
        make_boxes((0, 0, 140, WIDTH)),
        torch.ones(HEIGHT, WIDTH),
        1 - make_boxes((6, 6, HEIGHT - 6, WIDTH - 6)),
        make_ellipse(90, 120, 100, 125),
        make_ellipse(90, 120, 110, 150),
        make_boxes((0, 0, 170, WIDTH)),
        BUST,
    ],
    ids=["corner", "strip", "whole", "thin frame", "close-up", "extreme close-up", "sky", "bust"],
)
def test_mask_at_the_border_is_accepted_unchanged(mask):
    assert prepare_object_mask(mask, PHOTO).equal(mask)


def test_mask_marks_object_accepts_a_background_mask():
    assert prepare_object_mask(1 - OBJECT, PHOTO, "object").equal(1 - OBJECT)


@pytest.mark.parametrize(("inner", "outer"), [(-3, 3), (0, 4), (12, 16), (-12, 4)])
@pytest.mark.parametrize("softness", [0, 1])
def test_closed_outline_is_filled(inner, outer, softness):
    ring = make_ellipse(90, 120, 40 + outer, 30 + outer) - make_ellipse(90, 120, 40 + inner, 30 + inner)
    ring = gaussian_blur(ring, softness) if softness else ring
    mask = prepare_object_mask(ring, PHOTO)
    assert (mask[make_ellipse(90, 120, 38, 28) > 0] > 0.9).all()
    assert not mask[make_ellipse(90, 120, 44 + outer, 34 + outer) == 0].any()


@pytest.mark.parametrize("hole_color", [None, (0.1, 0.2, 0.9)], ids=["same surface", "label"])
def test_hole_that_shows_the_object_is_filled(hole_color):
    hole = make_ellipse(90, 120, 14, 10)
    photo = PHOTO if hole_color is None else paint_object(PHOTO, hole, torch.tensor(hole_color))
    assert prepare_object_mask(OBJECT - hole, photo).equal(OBJECT)


@pytest.mark.parametrize("gap_radius", [10, 26], ids=["handle", "hoop"])
@pytest.mark.parametrize("gap_brightness", [1, 0.8])
def test_real_gap_keeps_its_pixels(gap_radius, gap_brightness):
    gap = make_ellipse(90, 120, gap_radius + 10, gap_radius)
    photo = paint_object(paint_object(GROUND, gap, GROUND * gap_brightness), OBJECT - gap, SURFACE)
    assert prepare_object_mask(OBJECT - gap, photo).equal(OBJECT - gap)


def test_outline_closed_by_the_image_border_is_filled_and_an_arch_is_not():
    inside = make_ellipse(150, 120, 70, 40)
    stroke = make_ellipse(150, 120, 75, 45) - inside
    assert prepare_object_mask(stroke, paint_object(GROUND, make_ellipse(150, 120, 66, 36), SURFACE)).equal(
        stroke + inside
    )
    assert prepare_object_mask(stroke, paint_object(GROUND, stroke, SURFACE)).equal(stroke)


def test_cell_between_crossing_wires_is_not_filled():
    wires = make_boxes((40, 0, 42, WIDTH), (140, 0, 142, WIDTH), (0, 70, HEIGHT, 72), (0, 170, HEIGHT, 172))
    assert prepare_object_mask(wires, paint_object(PHOTO, wires, torch.zeros(3))).equal(wires)


def test_cell_between_loosely_painted_faint_wires_is_not_filled():
    wires = make_boxes((60, 0, 62, WIDTH), (120, 0, 122, WIDTH), (0, 90, HEIGHT, 92), (0, 150, HEIGHT, 152))
    strokes = dilate_square(wires, 4)
    assert prepare_object_mask(strokes, PHOTO - 0.03 * wires[..., None]).equal(strokes)


@pytest.mark.parametrize("width", [1, 2, 4])
def test_outline_along_a_blurred_edge_in_a_photograph_is_filled(width):
    ground = torch.from_numpy(skimage.data.coffee()[-HEIGHT:, -WIDTH:]) / 255
    photo = paint_object(ground, gaussian_blur(OBJECT, 1.5), make_texture((0.2, 0.4, 0.9)))
    ring = dilate_square(OBJECT, width) * dilate_square(1 - OBJECT, width)
    assert prepare_object_mask(ring, photo).equal(dilate_square(OBJECT, width))


def test_nearly_closed_outline_is_filled_and_a_visible_open_ring_is_not():
    stroke = (make_ellipse(90, 120, 54, 44) - make_ellipse(90, 120, 50, 40)) * (1 - make_boxes((0, 116, 60, 124)))
    mask = prepare_object_mask(stroke, PHOTO)
    assert mask[OBJECT > 0].all()
    assert not mask[make_ellipse(90, 120, 56, 46) == 0].any()
    assert prepare_object_mask(stroke, paint_object(PHOTO, stroke, torch.zeros(3))).equal(stroke)
    assert prepare_object_mask(stroke, GROUND).equal(stroke)


def add_alpha(color, alpha):
    return torch.cat([color.expand(HEIGHT, WIDTH, 3), alpha[..., None]], 2)


@pytest.mark.parametrize("mask", [OBJECT, BUST], ids=["centered", "bust"])
@pytest.mark.parametrize("image", [None, PHOTO], ids=["alone", "with photo"])
def test_extract_mask_reads_each_file_convention(mask, image):
    gray = mask[..., None].expand(-1, -1, 3)
    files = {
        "white on black": gray,
        "opaque RGBA": add_alpha(gray, torch.ones_like(mask)),
        "red on black": gray * torch.tensor([1.0, 0, 0]),
        "red on white": 1 - gray * torch.tensor([0.0, 1, 1]),
        "black strokes on transparency": add_alpha(torch.zeros(3), mask),
        "white with a transparent hole": add_alpha(torch.ones(3), 1 - mask),
        "cut-out": add_alpha(PHOTO, mask),
        "mask editor": add_alpha(PHOTO, 1 - mask),
        "mask editor, translucent brush": add_alpha(PHOTO, 1 - 0.3 * mask),
    }
    wrong = [name for name, file in files.items() if not normalize_mask(extract_mask(file, image), PHOTO).equal(mask)]
    assert wrong == []


def test_extract_mask_recognizes_a_photograph():
    assert not extract_mask(add_alpha(PHOTO, torch.ones_like(OBJECT))).any()
    with pytest.raises(ValueError, match="photograph"):
        extract_mask(PHOTO)
