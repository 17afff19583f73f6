"""Matching an object's color, focus and grain to its backdrop."""

import pytest
import torch
from crimedit.imaging.filters import gaussian_blur
from crimedit.imaging.harmonization import harmonize_patch
from product_cutouts import COLUMNS, FRAME, ROWS, make_backdrop, make_patch, make_rectangles_mask

GRAY_BOX = make_patch(make_rectangles_mask((20, 100, 220, 300)), color=(0.7, 0.7, 0.7))
CHECKERBOARD = (((ROWS // 40 + COLUMNS // 40) % 2) * 0.9)[..., None].expand(-1, -1, 3)


def test_zero_amount_keeps_the_patch():
    assert harmonize_patch(GRAY_BOX, CHECKERBOARD * torch.tensor([1, 0.8, 0.6]), 0) is GRAY_BOX


@pytest.mark.parametrize("backdrop", [make_backdrop(), make_backdrop((0.0, 0.0, 0.0)), torch.zeros(300, 400, 4)])
def test_neutral_or_transparent_backdrop_changes_nothing(backdrop):
    harmonized = harmonize_patch(GRAY_BOX, backdrop, 1)
    assert torch.allclose(harmonized.color, GRAY_BOX.color, atol=1e-3)
    assert torch.equal(harmonized.alpha, GRAY_BOX.alpha)


def test_warm_light_warms_the_object_in_proportion_to_the_amount():
    backdrop = CHECKERBOARD * torch.tensor([1, 0.92, 0.82])
    half, full = (harmonize_patch(GRAY_BOX, backdrop, amount).color[100, 100] for amount in (0.5, 1))
    assert float(full[2] / full[0]) == pytest.approx(0.82, abs=0.03)
    assert torch.allclose(half, (full + 0.7) / 2, atol=0.01)


def test_green_floor_does_not_tint_the_object():
    backdrop = make_backdrop((0.2, 0.8, 0.3))
    backdrop[:40] = 0.9
    red, green, _ = harmonize_patch(GRAY_BOX, backdrop, 1).color[100, 100].tolist()
    assert red == pytest.approx(green, abs=0.01)


def test_only_a_blurred_backdrop_softens_the_outline():
    assert torch.equal(harmonize_patch(GRAY_BOX, CHECKERBOARD, 1).alpha, GRAY_BOX.alpha)
    softened = harmonize_patch(GRAY_BOX, gaussian_blur(CHECKERBOARD, 2.5), 1)
    assert ((softened.alpha[100] - 0.5).abs() < 0.45).sum() >= 6
    assert float(softened.alpha.sum()) == pytest.approx(float(GRAY_BOX.alpha.sum()), rel=1e-3)


def test_grain_matches_the_backdrop_and_is_repeatable():
    noise = torch.randn(FRAME.height, FRAME.width, 1, generator=torch.Generator().manual_seed(1))
    backdrop = make_backdrop((0.7, 0.7, 0.7)) + 0.02 * noise
    first, second = (harmonize_patch(GRAY_BOX, backdrop, 1).color for _ in range(2))
    assert float(first[20:-20, 20:-20].std()) == pytest.approx(0.02, rel=0.25)
    assert torch.equal(first, second)


@pytest.mark.parametrize("amount", [-0.1, 1.5, float("nan")])
def test_amount_out_of_range_is_refused(amount):
    with pytest.raises(ValueError, match="harmonize must be between 0 and 1"):
        harmonize_patch(GRAY_BOX, make_backdrop(), amount)
