"""The four edits, with an editor that follows a rule on a plain floor."""

import pytest
import torch
from crimedit import EditPipeline
from crimedit.imaging import Box
from crimedit.imaging.filters import dilate_square
from fake_editors import (
    FLOOR,
    LETTERING,
    FakeEditor,
    composite_layers,
    is_floor,
    load_stored_scene,
    make_floor_scene,
    premultiply_alpha,
)
from hypothesis import given, settings
from hypothesis import strategies as st


def move_on_floor(editor=None, **options):
    return EditPipeline(editor or FakeEditor()).move_object(*make_floor_scene(), **options)


def insert_lettering(photo, editor=None, **options):
    """A plain floor is a blank backdrop, on which effects are cast unless they are asked to be painted."""
    return EditPipeline(editor or FakeEditor()).insert_object(photo, LETTERING, new_effects="painted", **options)


def test_remove_takes_the_shadow_and_does_not_modify_its_input():
    photo, mask = make_floor_scene()
    result = EditPipeline(FakeEditor()).remove_object(photo, mask)
    assert is_floor(result.image)
    assert result.notices == ()
    assert photo.equal(make_floor_scene()[0])


@pytest.mark.parametrize(
    ("method", "options"), [("remove_object", {}), ("replace_region", {}), ("move_object", {"dx": 5})]
)
def test_empty_mask_runs_no_model_and_gives_a_notice(method, options):
    photo, _ = make_floor_scene()
    editor = FakeEditor()
    result = getattr(EditPipeline(editor), method)(photo, torch.zeros(1, 64, 64), **options)
    assert result.image.equal(photo)
    assert result.notices[0].startswith("No mask")
    assert not editor.requests


def test_window_widens_when_the_shadow_leaves_it():
    editor = FakeEditor()
    assert is_floor(EditPipeline(editor).remove_object(*make_floor_scene(shadow_length=90)).image)
    assert len(editor.requests) == 2


def test_window_widens_at_most_twice():
    editor = FakeEditor()
    EditPipeline(editor).remove_object(*make_floor_scene(shadow_length=370))
    assert len(editor.requests) == 3


def test_each_request_masks_only_its_own_object():
    photo, mask = make_floor_scene()
    photo[60:72, 150:162] = 0.1
    photo[66:72, 162:168] = 0.5
    mask[60:72, 150:162] = 1
    editor = FakeEditor()
    assert is_floor(EditPipeline(editor).remove_object(photo, mask).image)
    first = editor.requests[0]
    is_neighbor = first.image.amax(2) < 0.2
    assert is_neighbor.any()
    assert not first.remove_mask[is_neighbor].any()


def test_wire_is_filled_at_full_resolution_and_nothing_else_changes():
    empty = load_stored_scene(2).photo
    mask = torch.zeros(128, 128)
    mask[torch.arange(128) // 3 + 30, torch.arange(128)] = 1
    mask = torch.maximum(mask, mask.roll(1, 0))
    editor = FakeEditor()
    result = EditPipeline(editor).remove_object(empty.lerp(torch.ones(3), mask[..., None]), mask)
    assert not editor.requests
    assert result.image[dilate_square(mask, 2) == 0].equal(empty[dilate_square(mask, 2) == 0])
    assert (result.image - empty)[mask > 0].abs().mean() < 0.02


def make_sign_scene():
    """Lettering on a white sign with a black outline, and a loose mask of it."""
    sign = torch.full((160, 200, 3), FLOOR)
    sign[40:120, 50:150] = 0
    sign[43:117, 53:147] = 1
    photo = sign.clone()
    photo[60:100, 70:130:6] = 0
    mask = torch.zeros(160, 200)
    mask[56:104, 66:134] = 1
    return photo, mask, sign


def test_text_on_a_flat_sign_becomes_its_color():
    photo, mask, sign = make_sign_scene()
    assert EditPipeline(FakeEditor()).remove_object(photo, mask).image.equal(sign)


def test_object_on_a_flat_color_with_a_detached_soft_shadow_goes_to_the_model():
    photo, mask = make_floor_scene(shadow_length=0)
    photo[150:160, 95:130] = FLOOR - 0.1
    assert is_floor(EditPipeline(FakeEditor()).remove_object(photo, mask).image)


def test_list_of_masks_is_merged():
    photo, mask = make_floor_scene()
    photo[10:30, 470:490] = 0.1
    second_mask = torch.zeros(120, 250, dtype=torch.uint8)
    second_mask[5:15, 235:245] = 1
    assert is_floor(EditPipeline(FakeEditor()).remove_object(photo, [mask, second_mask]).image)


def test_replace_uses_a_tight_window_and_keeps_the_shadow():
    photo, mask = make_floor_scene()
    editor = FakeEditor()
    result = EditPipeline(editor).replace_region(photo, mask)
    assert Box.from_mask(editor.requests[0].remove_mask).longer_side / 64 == pytest.approx(0.7, abs=0.07)
    assert Box.from_mask(result.effect_mask) == Box(100, 100, 140, 124).expand_by(2)
    assert result.image[125:140, 127:149].equal(photo[125:140, 127:149])
    assert is_floor(EditPipeline(editor).replace_region(*make_floor_scene(shadow_length=0)).image)


def test_insert_applies_the_predicted_shadow_and_keeps_the_object():
    floor = torch.full((200, 200, 3), FLOOR)
    light = insert_lettering(floor, FakeEditor(shadow_depth=0.2), x=80, y=70).image
    dark = insert_lettering(floor, FakeEditor(shadow_depth=0.6), x=80, y=70).image
    assert light[70:110, 80:104].equal(LETTERING)
    assert dark[70:110, 80:104].equal(LETTERING)
    assert dark[90, 112, 0] < light[90, 112, 0] < FLOOR - 0.1


@pytest.mark.parametrize("x", [510, 6000])
def test_insert_outside_the_photo_changes_nothing(x):
    photo, _ = make_floor_scene()
    editor = FakeEditor()
    result = insert_lettering(photo, editor, x=x)
    assert result.image.equal(photo)
    assert "outside" in result.notices[0]
    assert not editor.requests


@pytest.mark.parametrize(("dx", "tasks"), [(10, ["move"]), (-70, ["move"]), (300, ["remove", "insert"])])
def test_painted_move_keeps_the_object_and_paints_its_shadow(dx, tasks):
    editor = FakeEditor()
    image = move_on_floor(editor, dx=dx, new_effects="painted").image
    assert editor.tasks == tasks
    assert image[100:140, 100 + dx : 124 + dx].equal(LETTERING)
    assert image[112, 134 + dx, 0] < 0.45
    assert is_floor(image[:, : 92 + dx])
    assert is_floor(image[:, 165 + dx :])


def test_remover_clears_the_old_position():
    editor = FakeEditor()
    remover = FakeEditor(size=96)
    move_on_floor(editor, dx=40, remover=EditPipeline(remover), new_effects="painted")
    assert remover.tasks == ["remove"]
    assert editor.tasks == ["insert"]


@pytest.mark.parametrize("dx", [10, -70, 300])
def test_carried_shadow_keeps_its_shape_and_takes_one_removal(dx):
    editor = FakeEditor()
    image = move_on_floor(editor, dx=dx, new_effects="carried").image
    assert editor.tasks == ["remove"]
    assert image[100:140, 100 + dx : 124 + dx].equal(LETTERING)
    is_wrong = (image - make_floor_scene()[0].roll(dx, 1)).abs().amax(2) > 0.05
    assert is_wrong.sum() < 0.3 * 15 * 25


def test_carried_effects_drop_small_components():
    photo, mask = make_floor_scene()
    photo[98:104, 93:100] = 0.45
    result = EditPipeline(FakeEditor()).move_object(photo, mask, dx=300, new_effects="carried")
    assert is_floor(result.image[90:110, 380:399])


def test_carried_shadow_follows_scale_and_the_effects_option():
    doubled = move_on_floor(dx=200, scale=2, new_effects="carried").image
    assert float(doubled[145, 375, 0]) == pytest.approx(0.35, abs=0.02)
    assert is_floor(doubled[:, 395:])
    assert move_on_floor(dx=200, new_effects="carried", effects=1).image[132, 338, 0] < 0.3


def test_carried_shadow_is_a_gain_on_another_floor_and_respects_protect():
    photo, mask = make_floor_scene()
    photo[:, 350:] = 0.3
    protect = torch.zeros(240, 500)
    protect[:, 440:] = 1
    result = EditPipeline(FakeEditor()).move_object(photo, mask, dx=300, protect=protect, new_effects="carried")
    assert float(result.image[132, 434, 0]) == pytest.approx(0.165, abs=0.02)
    assert result.image[:, 440:].equal(photo[:, 440:])
    assert (result.image == photo)[result.effect_mask == 0].all()
    assert result.edit.base[:, 426:].equal(photo[:, 426:])


def test_zero_move_changes_nothing():
    editor = FakeEditor()
    assert move_on_floor(editor).image.equal(make_floor_scene()[0])
    assert not editor.requests


def test_move_beyond_the_border_is_clipped_or_a_removal():
    assert move_on_floor(dx=-112).image[100:140, :12].equal(LETTERING[:, 12:])
    result = move_on_floor(dx=-200)
    assert is_floor(result.image)
    assert "only removed" in result.notices[0]


def test_flip_mirrors_the_object_exactly():
    assert move_on_floor(flip=True).image[100:140, 100:124].equal(LETTERING.flip(1))


@pytest.mark.parametrize("speck_count", [3, 100, 3000])
def test_specks_add_no_model_calls_and_do_not_shift_a_scaled_move(speck_count):
    photo, mask = make_floor_scene()
    generator = torch.Generator().manual_seed(0)
    noisy_mask = mask.clone()
    rows = torch.randint(240, (speck_count,), generator=generator)
    noisy_mask[rows, torch.randint(200, 500, (speck_count,), generator=generator)] = 1
    editor = FakeEditor()
    result = EditPipeline(editor).move_object(photo, noisy_mask, dx=40, scale=1.5)
    assert result.image.equal(move_on_floor(dx=40, scale=1.5).image)
    assert len(editor.requests) == 1


def test_move_refuses_an_object_that_a_mask_editor_blacked_out():
    photo, mask = make_floor_scene()
    with pytest.raises(ValueError, match="pixels are missing"):
        EditPipeline(FakeEditor()).move_object(photo * (1 - mask[..., None]), mask, dx=30)


@pytest.mark.parametrize("dx", [-70, 300])
def test_effects_layer_holds_the_new_shadow_and_recombines(dx):
    edit = move_on_floor(dx=dx, new_effects="painted").edit
    layer = edit.effects
    assert torch.allclose(layer.base.lerp(layer.colour, layer.alpha[..., None]), edit.image, atol=1e-5)
    assert is_floor(layer.base[:, 128 + dx :])
    assert is_floor(layer.base[:, : 96 + dx])
    assert float(layer.alpha[112, 134 + dx]) == pytest.approx(0.4, abs=0.03)
    assert layer.colour[112, 134 + dx].max() < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"dx": 10, "new_effects": "painted"},
        {"dx": 300, "new_effects": "painted", "rotation": 20},
        {"dx": 200, "new_effects": "carried", "scale": 1.3},
        {"dx": 200, "shadow_angle": 90, "shadow_opacity": 0.5, "reflection": 0.5},
    ],
)
def test_layers_recombine_and_separate_background_shadow_and_object(options):
    result = move_on_floor(**options)
    assert list(result.layers) == ["background", "reflection", "shadow", "object"]
    assert (composite_layers(result.layers.values()) - premultiply_alpha(result.image)).abs().max() < 1 / 255
    assert is_floor(result.layers["background"][:, 150:, :3])
    assert result.layers["shadow"][..., 3].max() > 0.3
    assert result.layers["object"][..., 3].sum() == pytest.approx(40 * 24 * options.get("scale", 1) ** 2, rel=0.03)


@pytest.mark.parametrize(("angle", "shadow_column", "lit_column"), [(90, 115, 68), (270, 68, 115)])
def test_shadow_angle_directs_a_cast_shadow(angle, shadow_column, lit_column):
    photo = FLOOR + 0.05 * torch.rand(200, 200, 3, generator=torch.Generator().manual_seed(0))
    result = EditPipeline(FakeEditor()).insert_object(photo, LETTERING, x=80, y=70, shadow_angle=angle, shadow_length=1)
    darkening = (photo - result.image)[100:115].mean((0, 2))
    assert darkening[shadow_column] > darkening[lit_column] + 0.02
    assert result.image[70:110, 80:104].equal(LETTERING)
    assert result.controls["shadow_angle"] == angle


def test_lighting_control_with_new_effects_is_refused():
    with pytest.raises(ValueError, match=r"new_effects.*shadow_angle"):
        move_on_floor(dx=30, shadow_angle=90, new_effects="carried")


def test_protect_hides_the_object_and_its_shadow():
    photo = torch.full((200, 200, 3), FLOOR)
    protect = torch.zeros(200, 200)
    protect[85:95] = 1
    assert insert_lettering(photo, x=80, y=70, protect=protect).image[85:95].equal(photo[85:95])


def test_seven_edits_leave_unreported_pixels_exact():
    original = FLOOR + 0.01 * torch.rand(150, 400, 4, generator=torch.Generator().manual_seed(0))
    original[..., 3] = 1
    image = original
    is_touched = torch.zeros(150, 400, dtype=torch.bool)
    for index in range(7):
        result = insert_lettering(image, x=50 * index, y=50, scale=0.7, rotation=10 * index)
        image = result.image
        is_touched |= result.effect_mask > 0
    assert is_touched.float().mean() < 0.5
    assert (image == original)[~is_touched].all()
    assert image[..., 3].equal(original[..., 3])


def test_tiny_photo_keeps_its_size():
    photo = torch.full((5, 7, 3), FLOOR)
    mask = torch.zeros(5, 7)
    photo[2, 3] = 0.1
    mask[2, 3] = 1
    result = EditPipeline(FakeEditor()).remove_object(photo, mask)
    assert result.image.shape == photo.shape
    assert is_floor(result.image)


@pytest.mark.parametrize("dx", [10, 300])
def test_nan_prediction_is_refused(dx):
    with pytest.raises(ValueError, match="NaN"):
        move_on_floor(FakeEditor(shadow_depth=torch.nan), dx=dx, new_effects="painted")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.data())
def test_move_of_any_shape_changes_only_what_it_reports(data):
    height = data.draw(st.integers(1, 150))
    width = data.draw(st.integers(1, 150))
    top = data.draw(st.integers(0, height - 1))
    left = data.draw(st.integers(0, width - 1))
    channel_count = data.draw(st.sampled_from([3, 4]))
    photo = FLOOR + 0.1 * torch.rand(height, width, channel_count, generator=torch.Generator().manual_seed(0))
    photo[top:, : left + 3, :3] *= 0.5
    photo[:2, :, 3:] = 0
    mask = torch.zeros(height, width)
    mask[top : top + data.draw(st.integers(1, height)), left : left + data.draw(st.integers(1, width))] = 1
    result = EditPipeline(FakeEditor()).move_object(
        photo,
        mask,
        dx=data.draw(st.floats(-width / 2, width / 2)),
        dy=data.draw(st.floats(-height / 2, height / 2)),
        scale=data.draw(st.sampled_from([0.05, 1, 3])),
        mask_marks="object",
        **data.draw(st.sampled_from([{"new_effects": "carried"}, {"new_effects": "painted"}, {"shadow_angle": 45}])),
    )
    assert result.image.isfinite().all()
    assert (result.image == photo)[result.effect_mask == 0].all()
    assert result.layers["object"].isfinite().all()
