"""Lettering on a photographed sign, which has shading and grain, is filled without a model."""

import numpy as np
import pytest
import torch
from crimedit.imaging.filters import dilate_square
from crimedit.imaging.flat_fill import split_flat_mask
from mask_shapes import HEIGHT, WIDTH, make_boxes, make_ellipse, make_noise, make_texture, paint_object
from PIL import Image, ImageDraw

SURFACE = torch.linspace(0.75, 0.9, WIDTH)[None, :, None] + 0.04 * (make_noise(HEIGHT, WIDTH, 3) - 0.5)
SIGN = paint_object(make_texture((0.3, 0.5, 0.2)), make_boxes((30, 14, 150, 226)), SURFACE)
INK = torch.full((3,), 0.1)


def draw_text(text, top):
    image = Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(image).text((24, top), text, fill=255, font_size=34)
    return torch.tensor(np.asarray(image)) / 255


FIRST_LINE = draw_text("NO ENTRY.", 40)
SECOND_LINE = draw_text("Staff only", 82)


@pytest.mark.parametrize(
    "mask", [dilate_square((FIRST_LINE > 0).float(), 2), make_boxes((44, 20, 80, 220))], ids=["letters", "box"]
)
def test_lettering_becomes_the_shaded_surface_and_the_next_line_stays(mask):
    expected = paint_object(SIGN, SECOND_LINE, INK)
    image = paint_object(expected, FIRST_LINE, INK)
    remaining_mask, patches = split_flat_mask(image, mask)
    for patch in patches:
        patch.blend_into(image)
    assert not remaining_mask.any()
    assert (image - expected).abs().max() < 0.06
    assert abs(float((image - expected)[mask > 0].mean())) < 1 / 255
    assert image[dilate_square(mask, 2) == 0].equal(expected[dilate_square(mask, 2) == 0])
    grain = image.diff(dim=0)[mask[1:] * mask[:-1] > 0].std()
    assert float(grain) == pytest.approx(float(SURFACE.diff(dim=0).std()), rel=0.2)


@pytest.mark.parametrize(
    ("mask", "shadow"),
    [
        (make_boxes((40, 100, 130, 106)), make_boxes((126, 106, 131, 190))),
        (make_ellipse(60, 120, 20, 20), make_ellipse(140, 120, 6, 20)),
    ],
    ids=["post with its shadow", "ball above its shadow"],
)
def test_object_on_a_plain_surface_is_left_to_the_model(mask, shadow):
    image = paint_object(SURFACE * (1 - 0.3 * shadow[..., None]), mask, INK)
    assert split_flat_mask(image, mask)[1] == []


def test_lettering_on_a_texture_is_left_to_the_model():
    image = paint_object(make_texture((0.6, 0.6, 0.6), amplitude=0.3), FIRST_LINE, INK)
    assert split_flat_mask(image, make_boxes((44, 20, 80, 220)))[1] == []
