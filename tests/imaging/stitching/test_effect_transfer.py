"""Shadows that move with their object."""

import pytest
from crimedit.imaging.stitching import Crop, CropPrediction, apply_effects, compute_edit_patch, extract_effects
from stitch_scenes import MASK, WALL, add_object, plan_window


@pytest.mark.parametrize("strength", [1, 0.5])
def test_effects_are_applied_at_the_offset_without_small_components(strength):
    image = add_object(WALL)
    image[300:308, 230:238] = 0.3
    window = plan_window(128)
    crop = Crop.from_image(image, window, MASK)
    effects = extract_effects(crop, compute_edit_patch(crop, CropPrediction(window.cut(WALL), "pixel")))
    result = WALL.clone()
    apply_effects(effects, result, window.subject, offset=(40, -100), strength=strength).blend_into(result)
    assert float(result[272, 200, 0]) == pytest.approx((0.6 + 0.055) * 0.55**strength - 0.055, abs=0.005)
    assert (result[335:353, 125:143] - 0.6).abs().max() < 1 / 255
