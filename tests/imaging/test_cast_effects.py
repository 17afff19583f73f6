"""Shadows and reflections cast from a silhouette."""

import math
from dataclasses import replace

import pytest
import torch
from crimedit.imaging.boxes import Box, Patch
from crimedit.imaging.lighting import Lighting, cast_effects, estimate_camera_elevation
from crimedit.imaging.lighting.parameters import sample_light
from hypothesis import given, settings
from hypothesis import strategies as st
from product_cutouts import (
    AXIS_COLUMN,
    BASE_ROW,
    COLUMNS,
    ELEVATION,
    FRAME,
    RADIUS,
    ROWS,
    WALL_HEIGHT,
    composite_with_effects,
    get_full_alpha,
    make_backdrop,
    make_can_mask,
    make_patch,
    make_rectangles_mask,
)

WHITE = make_backdrop()
CAN = make_patch(make_can_mask())
CAN_HEIGHT = WALL_HEIGHT / math.cos(math.radians(ELEVATION))
HARD_LIGHT = Lighting(
    shadow_angle=90, shadow_length=1, shadow_softness=0, shadow_opacity=0.8, camera_elevation=ELEVATION, is_studio=True
)
FULL_SHADOW = 1 - 0.2 ** (1 / 2.2)


def cast_shadow(patch=CAN, **changes):
    return get_full_alpha(cast_effects(WHITE, patch, replace(HARD_LIGHT, **changes)).shadow)


def test_light_samples_average_to_the_central_shadow():
    offsets, weights = sample_light(angle=90, length=1.5, radius=3, sample_count=64)
    assert float(weights.sum()) == pytest.approx(1)
    assert (weights @ offsets).tolist() == pytest.approx([1.5, 0], abs=0.02)


@pytest.mark.parametrize("angle", [45, 90, 180, 270])
def test_hard_shadow_of_a_cylinder_is_its_swept_base(angle):
    x = COLUMNS - AXIS_COLUMN
    z = (BASE_ROW - ROWS) / math.sin(math.radians(ELEVATION))
    sine = math.sin(math.radians(angle))
    cosine = math.cos(math.radians(angle))
    along = (x * sine + z * cosine).clamp(0, 0.7 * CAN_HEIGHT)
    is_visible = make_can_mask() == 0
    expected = (torch.hypot(x - along * sine, z - along * cosine) < RADIUS) & is_visible
    # In a very tall image the object is far from the camera, which makes the projection parallel.
    lighting = replace(HARD_LIGHT, shadow_angle=angle, shadow_length=0.7, is_studio=False)
    shadow = cast_effects(torch.ones(3).expand(6000, FRAME.width, 3), CAN, lighting).shadow
    actual = (get_full_alpha(shadow) > FULL_SHADOW / 2) & is_visible
    assert (expected & actual).sum() / (expected | actual).sum() > 0.8


def test_shadow_length_is_in_object_heights():
    short, long = (Box.from_mask(cast_shadow(shadow_length=length), FULL_SHADOW / 2).right for length in (1, 2))
    assert long - short == pytest.approx(CAN_HEIGHT, rel=0.15)


def test_shadow_opacity_is_the_share_of_linear_light_that_is_blocked():
    assert float(cast_shadow()[BASE_ROW, AXIS_COLUMN + 70]) == pytest.approx(FULL_SHADOW, abs=0.01)


def test_penumbra_widens_with_the_distance_from_the_foot():
    shadow = cast_shadow(shadow_length=2, shadow_softness=0.1, shadow_opacity=1)
    darkness = 1 - (1 - shadow) ** 2.2
    near, far = (((darkness[:, AXIS_COLUMN + dx] - 0.5).abs() < 0.4).sum() for dx in (35, 130))
    assert far > 2 * near


def test_hard_shadow_is_sharp_on_a_large_object():
    alpha = torch.ones(1000, 300)
    patch = Patch(Box(100, 100, 1100, 400), torch.zeros(1000, 300, 3), alpha)
    shadow = cast_effects(torch.ones(1400, 1400, 3), patch, replace(HARD_LIGHT, shadow_opacity=1)).shadow
    darkness = 1 - (1 - shadow.alpha[:, 900 - shadow.box.left]) ** 2.2
    assert (darkness > 0.9).sum() > 50
    assert ((darkness - 0.5).abs() < 0.4).sum() <= 8


def test_shadow_keeps_the_hole_of_an_arch():
    arch = make_patch(make_rectangles_mask((60, 150, 150, 162), (60, 238, 150, 250), (60, 150, 75, 250)))
    shadow = cast_shadow(arch, shadow_angle=180)
    assert shadow[170, AXIS_COLUMN] < 0.05
    assert shadow[170:, AXIS_COLUMN].max() > 0.8 * FULL_SHADOW


def test_contact_shadow_is_under_each_leg_and_not_under_a_handle():
    legs = ((100, 150, 180, 160), (100, 240, 174, 250), (100, 195, 160, 205))
    stool = make_patch(make_rectangles_mask((90, 150, 102, 250), *legs, (95, 250, 100, 290), (95, 285, 112, 290)))
    shadow = cast_shadow(stool, shadow_opacity=0)
    assert all(shadow[bottom, left + 5] > 0.15 for _, left, bottom, _ in legs)
    assert shadow[112, 287] < 0.02


def test_speck_below_the_object_is_not_its_foot():
    mask = make_can_mask()
    mask[220, 100] = 1
    assert torch.allclose(cast_shadow(make_patch(mask)), cast_shadow(), atol=0.02)


def test_flat_lay_shadow_is_the_shifted_outline():
    square = make_patch(make_rectangles_mask((100, 150, 200, 250)))
    shadow = cast_shadow(square, camera_elevation=90, shadow_angle=0)
    assert shadow[94, 200] > 0.9 * FULL_SHADOW
    assert shadow[206, 200] < 0.2 * FULL_SHADOW


def test_translucent_object_casts_a_lighter_shadow():
    glass = cast_shadow(replace(CAN, alpha=0.3 * CAN.alpha))
    assert 0.05 < glass[BASE_ROW, AXIS_COLUMN + 70] < FULL_SHADOW / 2


def test_studio_look_leaves_white_pure_and_has_no_ring():
    result = composite_with_effects(WHITE, CAN, Lighting(is_studio=True))
    changed = Box.from_mask((result < 1).any(2))
    assert changed == changed & CAN.box.expand_by(CAN.box.height)
    below_foot = result[CAN.box.bottom :, AXIS_COLUMN, 0]
    assert below_foot[0] < 0.85
    assert (below_foot.diff() >= -1e-4).all()


def test_soft_studio_shadow_ends_before_the_frame():
    patch = make_patch(make_can_mask(base_row=275, axis_column=350))
    shadow = get_full_alpha(
        cast_effects(WHITE, patch, Lighting(shadow_length=1, reflection=0.3, is_studio=True)).shadow
    )
    assert shadow[275, 375] > 0.05
    assert not shadow[:, -1].any()
    assert not shadow[-1].any()


def test_studio_shadow_does_not_depend_on_the_position():
    moved = replace(CAN, box=CAN.box.shift_by(20, -90))
    assert torch.allclose(cast_shadow(moved).roll((-20, 90), (0, 1)), cast_shadow(), atol=0.02)


def test_reflection_mirrors_the_label_at_the_curved_contact_line():
    bottom = BASE_ROW + RADIUS / 2 * (1 - ((COLUMNS - AXIS_COLUMN) / RADIUS) ** 2).clamp(min=0).sqrt()
    is_label = ((bottom - ROWS - 15).abs() < 4)[CAN.box.slices]
    patch = replace(CAN, color=torch.where(is_label[..., None], torch.tensor([0.0, 0.0, 1.0]), CAN.color))
    reflection = cast_effects(WHITE, patch, replace(HARD_LIGHT, reflection=1)).reflection
    result = WHITE.clone()
    reflection.blend_into(result)
    for column in (AXIS_COLUMN - 13, AXIS_COLUMN, AXIS_COLUMN + 13):
        row = int(bottom[column])
        assert result[row + 4, column].tolist() == pytest.approx([0.8, 0.2, 0.1], abs=0.02)
        assert result[row + 14, column].tolist() == pytest.approx([0, 0, 1], abs=0.02)


def test_reflection_starts_at_its_amount_and_fades():
    alpha = get_full_alpha(cast_effects(WHITE, CAN, replace(HARD_LIGHT, reflection=0.4)).reflection)
    profile = alpha[CAN.box.bottom + 1 :, AXIS_COLUMN]
    assert float(profile[0]) == pytest.approx(0.4, abs=0.05)
    assert (profile.diff() <= 1e-4).all()
    assert not profile[WALL_HEIGHT:].any()


def test_strength_scales_the_effects():
    lighting = replace(HARD_LIGHT, reflection=0.3)
    none, normal, double = (cast_effects(WHITE, CAN, lighting, strength) for strength in (0, 1, 2))
    assert none.shadow.box.is_empty
    assert none.reflection.box.is_empty
    assert double.shadow.alpha.sum() > 1.3 * normal.shadow.alpha.sum()
    assert double.reflection.alpha.sum() > 1.8 * normal.reflection.alpha.sum()


def test_elevation_is_read_from_the_base():
    level_view = make_patch(make_rectangles_mask((60, 180, 150, 220)))
    assert estimate_camera_elevation(CAN) == pytest.approx(ELEVATION, abs=6)
    assert estimate_camera_elevation(level_view) < 15


def test_box_seen_from_high_above_stands_on_both_front_edges():
    rise = 0.75 * (COLUMNS - AXIS_COLUMN).abs()
    box = make_patch((200 - rise > ROWS) & (70 + rise < ROWS) & (rise < 0.75 * 60))
    elevation = estimate_camera_elevation(box)
    assert elevation == pytest.approx(math.degrees(math.asin(0.75)), abs=4)
    shadow = cast_shadow(box, shadow_opacity=0, camera_elevation=20)
    assert min(shadow[164, AXIS_COLUMN - 50], shadow[164, AXIS_COLUMN + 49]) > 0.2


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    corner=st.tuples(st.integers(-60, FRAME.height + 20), st.integers(-60, FRAME.width + 20)),
    density=st.sampled_from([0.02, 0.5, 1.0]),
    opacity=st.sampled_from([0.004, 0.5, 1.0]),
    lighting=st.builds(
        Lighting,
        shadow_angle=st.floats(0, 360),
        shadow_length=st.floats(0, 8),
        shadow_softness=st.floats(0, 1),
        shadow_opacity=st.floats(0, 1),
        reflection=st.floats(0, 1),
        camera_elevation=st.floats(0, 90),
        is_studio=st.booleans(),
    ),
)
def test_any_mask_and_lighting_give_valid_layers(shape, corner, density, opacity, lighting):
    generator = torch.Generator().manual_seed(0)
    alpha = opacity * (torch.rand(shape, generator=generator) < density)
    patch = Patch(Box.from_image(alpha).shift_by(*corner), torch.rand(*shape, 3, generator=generator), alpha)
    effects = cast_effects(WHITE, patch, lighting)
    for layer in (effects.shadow, effects.reflection):
        assert layer.box == layer.box & FRAME
        assert layer.color.shape == (*layer.alpha.shape, 3) == (layer.box.height, layer.box.width, 3)
        assert ((layer.alpha >= 0) & (layer.alpha <= 1)).all()
        assert ((layer.color >= 0) & (layer.color <= 1)).all()
