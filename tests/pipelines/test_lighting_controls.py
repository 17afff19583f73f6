"""The lighting controls, and where "auto" takes its values from."""

from dataclasses import replace

import pytest
import torch
from crimedit.imaging.boxes import Patch
from crimedit.imaging.filters import resize_bilinear
from crimedit.imaging.lighting import Lighting
from crimedit.models.effect_detector import Detection
from crimedit.models.light_encoding import SceneLight
from crimedit.pipelines.lighting import (
    LIGHTING_CONTROLS,
    LightingControls,
    SceneAnalyzer,
    is_blank_backdrop,
    resolve_lighting,
)
from product_cutouts import (
    ELEVATION,
    FRAME,
    ROWS,
    composite_with_effects,
    make_backdrop,
    make_can_mask,
    make_patch,
    measure_angle_error,
)

AUTO = LightingControls()
PRODUCT = make_patch(make_can_mask(base_row=230, axis_column=310))
NEIGHBOR_MASK = make_can_mask(axis_column=150)
NOISE = torch.randn(FRAME.height, FRAME.width, 1, generator=torch.Generator().manual_seed(0))
FLOOR = make_backdrop((0.7, 0.65, 0.55)) + 0.02 * NOISE + 0.03 * (ROWS[..., None] / 4).sin()
SUN = Lighting(
    shadow_angle=240, shadow_length=1.1, shadow_softness=0.05, shadow_opacity=0.7, camera_elevation=ELEVATION
)


def fail_if_called(*arguments):
    pytest.fail("The model must not run.")


def make_analyzer(light):
    def detect_effects(images, masks):
        assert images.shape == (1, 3, 64, 64)
        assert images[0, :, masks[0, 0] > 0].median(1).values.tolist() == pytest.approx([0.8, 0.2, 0.1], abs=0.01)
        return Detection(masks, effect_map=0 * masks, conditioning=masks, light=light)

    return SceneAnalyzer(64, detect_effects)


def test_every_control_has_a_spec_and_a_reported_value():
    assert list(LIGHTING_CONTROLS) == list(vars(AUTO)) == list(SUN.get_control_values())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("shadow_length", -1),
        ("reflection", 1.2),
        ("camera_elevation", 91),
        ("shadow_angle", float("inf")),
        ("reflection", "1"),
    ],
)
def test_invalid_control_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        LightingControls(**{name: value})


def test_colors_gradients_and_transparency_are_blank_but_a_floor_or_a_neighbor_is_not():
    gradient = make_backdrop() * (0.5 + ROWS[..., None] / 600)
    transparent = torch.cat([FLOOR, 0 * NOISE], 2)
    with_neighbor = composite_with_effects(make_backdrop(), make_patch(NEIGHBOR_MASK), SUN)
    assert all(is_blank_backdrop(image, PRODUCT) for image in (make_backdrop((0.1, 0.4, 0.2)), gradient, transparent))
    assert not any(is_blank_backdrop(image, PRODUCT) for image in (FLOOR, with_neighbor))


def test_blank_backdrop_gets_the_studio_look_without_a_model():
    analyzer = SceneAnalyzer(64, fail_if_called)
    lighting = resolve_lighting(make_backdrop(), PRODUCT, AUTO, analyzer, paint_effects=fail_if_called)
    assert lighting == Lighting(camera_elevation=lighting.camera_elevation, is_studio=True)


def test_six_given_controls_need_no_model():
    controls = LightingControls(**SUN.get_control_values())
    assert resolve_lighting(FLOOR, PRODUCT, controls, paint_effects=fail_if_called) == SUN


def test_given_control_overrides_only_its_own_estimate():
    light = SceneLight(120, shadow_length=1.2, softness=0.07, key_share=0.7, reflectivity=0.3, camera_pitch=25)
    lighting = resolve_lighting(FLOOR, PRODUCT, LightingControls(shadow_angle=-90), make_analyzer(light.to_vector()))
    assert list(lighting.get_control_values().values()) == pytest.approx([270, 1.2, 0.1, 0.7, 0.3, 25], abs=0.01)


@pytest.mark.parametrize("zoom", [1, 8])
def test_auto_recovers_the_light_of_effects_painted_on_a_small_draft(zoom):
    def paint_effects(draft, patch):
        assert patch.box.longer_side < 640
        return composite_with_effects(draft, patch, SUN)

    floor = resize_bilinear(FLOOR, zoom * FRAME.height, zoom * FRAME.width)
    box = PRODUCT.box.scale_by(zoom)
    product = Patch(box, *(resize_bilinear(values, box.height, box.width) for values in (PRODUCT.color, PRODUCT.alpha)))
    assert (box.longer_side > 640) == (zoom > 1)
    lighting = resolve_lighting(floor, product, AUTO, paint_effects=paint_effects)
    assert measure_angle_error(lighting.shadow_angle, SUN.shadow_angle) < 10
    assert lighting.shadow_opacity == pytest.approx(SUN.shadow_opacity, abs=0.12)


def test_auto_grounds_the_object_when_the_model_paints_nothing():
    assert resolve_lighting(FLOOR, PRODUCT, AUTO, paint_effects=lambda draft, patch: draft).shadow_opacity > 0.5


@pytest.mark.parametrize(
    "expected",
    [
        SUN,
        replace(SUN, shadow_angle=70, shadow_length=0.7, shadow_softness=0.4),
        replace(SUN, shadow_angle=100, reflection=0.4, shadow_tint=(1.15, 1.0, 0.85)),
    ],
)
def test_match_recovers_the_light_of_a_neighbor(expected):
    image = composite_with_effects(FLOOR, make_patch(NEIGHBOR_MASK, color=(0.3, 0.4, 0.6)), expected)
    lighting = resolve_lighting(image, PRODUCT, AUTO, match_mask=NEIGHBOR_MASK)
    assert measure_angle_error(lighting.shadow_angle, expected.shadow_angle) < 10
    assert lighting.shadow_length == pytest.approx(expected.shadow_length, rel=0.25)
    assert lighting.shadow_softness == pytest.approx(expected.shadow_softness, abs=0.15)
    assert lighting.shadow_opacity == pytest.approx(expected.shadow_opacity, abs=0.15)
    assert lighting.reflection == pytest.approx(expected.reflection, abs=0.15)
    assert lighting.shadow_tint == pytest.approx(expected.shadow_tint, abs=0.07)


@pytest.mark.parametrize("index", [(0, 0), (150, slice(None)), (slice(None), 399), (slice(None), slice(None))])
def test_match_accepts_a_degenerate_mask(index):
    mask = torch.zeros(FRAME.height, FRAME.width)
    mask[index] = 1
    assert LightingControls(**resolve_lighting(FLOOR, PRODUCT, AUTO, match_mask=mask).get_control_values()) != AUTO


def test_empty_match_mask_is_refused():
    with pytest.raises(ValueError, match="match_shadow is empty"):
        resolve_lighting(FLOOR, PRODUCT, AUTO, match_mask=0 * NEIGHBOR_MASK)


def test_match_does_not_take_a_dark_wall_for_a_shadow():
    room = torch.where(ROWS[..., None] < 110, 0.4 * FLOOR, FLOOR)
    expected = replace(SUN, shadow_length=0.7, shadow_opacity=0.5)
    image = composite_with_effects(room, make_patch(NEIGHBOR_MASK), expected)
    lighting = resolve_lighting(image, PRODUCT, AUTO, match_mask=NEIGHBOR_MASK)
    assert measure_angle_error(lighting.shadow_angle, expected.shadow_angle) < 15
