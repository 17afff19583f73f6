"""A low-resolution repainting, redrawn with the reference's own pixels."""

import math

import pytest
import torch
import torch.nn.functional as F
from crimedit.imaging import plan_windows, stitch
from crimedit.imaging.filters import gaussian_blur, resize_image
from hypothesis import given, settings
from hypothesis import strategies as st

WALL = torch.full((300, 300, 3), 0.5)
MASK = F.pad(torch.ones(160, 120), (90, 90, 70, 70))


def draw_print(height, width):
    """Patches of color that a 48 px model resolves, under lines that it cannot."""
    patches = resize_image(0.25 + 0.5 * torch.rand(5, 4, 3, generator=torch.Generator().manual_seed(0)), height, width)
    return (patches + 0.15 * (torch.arange(height) * math.tau / 8).sin()[:, None, None]).clamp(0, 0.95)


def pad_with_white(image):
    return F.pad(image, (0, 0, 20, 20, 25, 25), value=1)


def stitch_repaint(expected, reference, size=48, mask=MASK):
    (window,) = plan_windows(mask, size, 0.7)
    return stitch(WALL, mask, window, window.cut(gaussian_blur(expected, 3)), effects=False, reference=reference)


EXPECTED = WALL.clone()
EXPECTED[70:230, 90:210] = draw_print(160, 120)
INNER = slice(85, 215), slice(105, 195)


def measure_fine_detail(image):
    return float((image - gaussian_blur(image, 3))[INNER].std())


@pytest.mark.parametrize(
    "reference", [pad_with_white(draw_print(160, 120)), resize_image(draw_print(160, 120), 480, 360)]
)
def test_fine_print_of_the_reference_is_restored_in_position(reference):
    plain = stitch_repaint(EXPECTED, None)
    sharp = stitch_repaint(EXPECTED, reference)
    assert measure_fine_detail(plain.image) < 0.2 * measure_fine_detail(EXPECTED)
    assert measure_fine_detail(sharp.image) == pytest.approx(measure_fine_detail(EXPECTED), rel=0.15)
    assert (gaussian_blur(sharp.image - EXPECTED, 4))[INNER].abs().mean() < 0.025
    assert torch.equal(sharp.image[sharp.effect_mask == 0], WALL[sharp.effect_mask == 0])
    assert torch.equal(sharp.effect_mask > 0, plain.effect_mask > 0)


def test_prediction_sets_the_illumination():
    reference = pad_with_white(draw_print(160, 120))
    bright = stitch_repaint(EXPECTED, reference).image
    dim = stitch_repaint(torch.lerp(WALL, 0.93 * EXPECTED, MASK[..., None]), reference).image
    assert float(dim[INNER].mean() / bright[INNER].mean()) == pytest.approx(0.93, abs=0.015)


def test_white_background_is_not_copied_into_a_mask_of_another_shape():
    y, x = torch.meshgrid(torch.linspace(-1, 1, 160), torch.linspace(-1, 1, 120), indexing="ij")
    disc = pad_with_white(torch.where((x**2 + y**2 < 1)[..., None], 0.6 * draw_print(160, 120), 1))
    assert stitch_repaint(torch.lerp(WALL, 0.6 * EXPECTED, MASK[..., None]), disc).image.max() < 0.7


def test_letters_on_white_keep_their_white():
    label = torch.ones(160, 120, 3)
    for left in (20, 50, 80):
        label[50:110, left : left + 16] = 0.05
    expected = WALL.clone()
    expected[70:230, 90:210] = label
    result = stitch_repaint(expected, label).image[INNER]
    assert float((result > 0.9).float().mean()) == pytest.approx(
        float((expected[INNER] > 0.9).float().mean()), abs=0.06
    )


def test_large_prediction_and_one_in_other_colors_are_kept():
    red = torch.tensor([0.9, 0.1, 0.1]).expand(50, 50, 3)
    assert torch.equal(stitch_repaint(EXPECTED, red).image, stitch_repaint(EXPECTED, None).image)
    assert torch.equal(
        stitch_repaint(EXPECTED, draw_print(160, 120), 256).image, stitch_repaint(EXPECTED, None, 256).image
    )


@settings(max_examples=15, deadline=None, derandomize=True)
@given(*[st.integers(1, 280)] * 2, *[st.sampled_from([1, 2, 9, 70, 900])] * 2, st.booleans())
def test_smoke_any_mask_and_reference_give_finite_values(height, width, rows, columns, framed):
    mask = F.pad(torch.ones(height, width), (10, 290 - width, 10, 290 - height))
    reference = pad_with_white(draw_print(rows, columns)) if framed else draw_print(rows, columns)
    result = stitch_repaint(EXPECTED + 0.05, reference, mask=mask).image
    assert 0 <= result.min() <= result.max() <= 1
