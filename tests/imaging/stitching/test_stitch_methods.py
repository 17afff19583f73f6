"""What every stitch method must do, given a model that knows the true image at a low resolution."""

import pytest
import torch
from crimedit.imaging import plan_windows, stitch
from crimedit.imaging.filters import gaussian_blur, resize_image
from stitch_scenes import (
    COLUMNS,
    GRADIENT,
    GRAVEL,
    MASK,
    OBJECT,
    REFLECTION,
    ROWS,
    SHADOW,
    SHAPE,
    WALL,
    add_object,
    compute_rms,
    generate_noise,
    plan_window,
    stitch_removal,
)

all_methods = pytest.mark.parametrize("method", ["pixel", "latent", "legacy"])
denoising_methods = pytest.mark.parametrize("method", ["latent", "legacy"])
plain_floors = pytest.mark.parametrize("floor", [WALL, GRADIENT], ids=["wall", "gradient"])


@all_methods
@plain_floors
@pytest.mark.parametrize("size", [24, 64, 256])
def test_hard_shadow_leaves_no_outline(method, floor, size):
    assert (stitch_removal(floor, method, size).image - floor).abs().max() < 3 / 255


@pytest.mark.parametrize("size", [40, 64])
def test_slanted_shadow_on_texture_leaves_no_outline(size):
    across = ROWS - 235 - 0.35 * (COLUMNS - 250)
    shadow = gaussian_blur(((across.abs() < 25) & (COLUMNS > 240) & (COLUMNS < 370)).float(), 0.7)
    floor = GRAVEL.lerp(WALL, 0.5)
    image = add_object((floor + 0.055) * (1 - 0.5 * shadow[..., None]) - 0.055, has_shadow=False)
    result = stitch_removal(floor, "pixel", size, image=image).image
    along_edge = (COLUMNS > 275) & (COLUMNS < 345)
    for distance in range(15, 35):
        line = along_edge & ((across - distance).abs() < 0.5)
        assert (result - floor)[line].mean().abs() < 3 / 255
    assert result[along_edge & ((across - 25).abs() < 6)].std() == pytest.approx(float(floor.std()), rel=0.3)


def test_perfect_prediction_at_full_resolution_is_kept():
    assert (stitch_removal(GRAVEL, "pixel", size=plan_window().side).image - GRAVEL).abs().max() < 1 / 255


def test_hole_extends_little_beyond_the_mask():
    result = stitch_removal(GRAVEL, "pixel", size=128, image=add_object(GRAVEL, has_shadow=False)).image
    result[134:256, 194:256] = GRAVEL[134:256, 194:256]
    assert (result - GRAVEL).abs().max() < 2 / 255


@denoising_methods
@pytest.mark.parametrize("slope", [0, 0.03])
@pytest.mark.parametrize("effects", [True, False])
def test_drift_leaves_no_seam(method, slope, effects):
    def add_drift(prediction):
        return prediction - 0.02 + slope * torch.linspace(-1, 1, 64)[:, None]

    image = add_object(WALL, has_shadow=False)
    result = stitch_removal(WALL, method, corrupt=add_drift, image=image, effects=effects)
    assert (result.image - WALL).abs().max() < 0.5 / 255


@all_methods
@plain_floors
def test_drift_in_the_hole_is_removed_but_a_painted_object_is_kept(method, floor):
    shape = plan_window().cut_mask(MASK)[..., None]
    drifted = stitch_removal(floor, method, corrupt=lambda prediction: prediction + 0.03 * shape).image
    assert (drifted - floor).abs().max() < 1.5 / 255
    painted = stitch_removal(floor, method, corrupt=lambda prediction: prediction + 0.2 * shape).image
    assert float((painted - floor)[195, 225, 0]) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("drift", [(8, 8, 8), (-5, -5, -5), (6, 0, -4)])
def test_drift_in_the_hole_of_a_large_grainy_prediction_is_removed(drift):
    floor = GRADIENT + 0.01 * generate_noise(*SHAPE, 3)
    offset = plan_window(256).cut_mask(MASK)[..., None] * torch.tensor(drift) / 255
    result = stitch_removal(floor, "auto", size=256, corrupt=lambda prediction: prediction + offset).image
    assert (result - floor)[OBJECT].mean((0, 1)).abs().max() < 1.5 / 255


@denoising_methods
def test_floor_texture_survives_a_noisy_prediction(method):
    noise = 0.02 * generate_noise(128, 128, 3, seed=1)
    result = stitch_removal(GRAVEL, method, size=128, corrupt=lambda prediction: prediction + noise)
    assert compute_rms((result.image - GRAVEL)[222:243, 262:340]) < 0.3 * compute_rms(GRAVEL - WALL)
    assert not result.effect_mask[:110].any()


@all_methods
@pytest.mark.parametrize("effects", [True, False])
def test_fill_has_the_grain_of_its_surroundings(method, effects):
    floor = WALL + 0.03 * generate_noise(*SHAPE, 1)
    result = stitch_removal(floor, method, image=add_object(floor, has_shadow=False), effects=effects).image
    assert float(result[OBJECT].std()) == pytest.approx(0.03, rel=0.2)


@all_methods
def test_tight_mask_leaves_no_fringe(method):
    image = add_object(WALL)
    image[138:252, 198:252] = 0.1
    assert (stitch_removal(WALL, method, image=image).image - WALL).abs().max() < 3 / 255


@all_methods
def test_faint_distant_blotch_is_ignored(method):
    def add_blotch(prediction):
        prediction[4:12, 6:14] += 0.04
        return prediction

    assert not stitch_removal(WALL, method, corrupt=add_blotch).effect_mask[:110].any()


@all_methods
def test_strong_detached_shadow_is_removed(method):
    image = add_object(WALL, has_shadow=False)
    image[300:330, 230:300] = 0.35
    assert (stitch_removal(WALL, method, image=image).image - WALL).abs().max() < 3 / 255


@denoising_methods
def test_hint_admits_a_faint_change(method):
    image = add_object(WALL, has_shadow=False)
    image[SHADOW] -= 1.6 / 255
    assert stitch_removal(WALL, method, image=image).effect_mask[230, 320] == 0
    assert stitch_removal(WALL, method, image=image, hint=torch.ones(8, 8)).effect_mask[230, 320] == 1


def test_effect_probability_protects_another_shadow():
    other_shadow = slice(300, 330), slice(100, 170)
    image = add_object(WALL)
    image[other_shadow] = 0.35
    probability = torch.zeros(SHAPE)
    probability[SHADOW] = 0.9
    hint = plan_window(128).downsample_to_grid(probability, plan_window().frame, 128)
    result = stitch_removal(WALL, "pixel", size=128, image=image, hint=hint).image
    assert result[other_shadow].equal(image[other_shadow])
    assert (result - WALL)[SHADOW].abs().max() < 3 / 255


@all_methods
def test_protected_pixels_never_change(method):
    protect = torch.zeros(SHAPE)
    protect[200:240, 230:300] = 1
    result = stitch_removal(WALL, method, protect=protect)
    assert (result.image == add_object(WALL))[protect > 0].all()
    assert not result.effect_mask[protect > 0].any()


@all_methods
def test_without_effects_only_the_mask_changes(method):
    result = stitch_removal(WALL, method, effects=False)
    assert result.effect_mask[OBJECT].all()
    result.effect_mask[137:253, 197:253] = 0
    assert not result.effect_mask.any()


@all_methods
@pytest.mark.parametrize("side", [40, 150])
def test_prediction_may_have_another_size(method, side):
    result = stitch_removal(GRADIENT, method, corrupt=lambda prediction: resize_image(prediction, side, side)).image
    assert compute_rms((result - GRADIENT)[130:260, 190:360]) < 1 / 255


@all_methods
@pytest.mark.parametrize("area", [(slice(0, 30), slice(0, 30)), (slice(20, 30), slice(None)), (slice(None),) * 2])
def test_mask_on_the_border_is_filled_up_to_it(method, area):
    mask = torch.zeros(60, 110)
    mask[area] = 1
    wall = torch.full((60, 110, 3), 0.6)
    (window,) = plan_windows(mask, 32)
    result = stitch(wall * (1 - mask[..., None]), mask, window, window.cut(wall), method=method)
    assert (result.image - wall).abs().max() < 2 / 255


@pytest.mark.parametrize(("method", "drift"), [("pixel", 0), ("latent", 0.01), ("legacy", 0.01)])
def test_inserted_object_stays_exact_and_its_shadow_keeps_the_texture(method, drift):
    image = add_object(GRAVEL, has_shadow=False)
    expected = add_object(GRAVEL)
    image[OBJECT] = expected[OBJECT] = (generate_noise(110, 50, 1) > 0).float()
    window = plan_window()
    result = stitch(image, None, window, window.cut(expected) - drift, inserted=MASK, method=method).image
    assert result[OBJECT].equal(image[OBJECT])
    assert compute_rms((result - expected)[225:240, 265:340]) < 2 / 255


@all_methods
def test_only_legacy_relights_the_inserted_object(method):
    expected = add_object(WALL)
    expected[OBJECT] = (expected[OBJECT] + 0.055) * 0.8 - 0.055
    window = plan_window()
    result = stitch(
        add_object(WALL, has_shadow=False), None, window, window.cut(expected), inserted=MASK, method=method
    )
    if method == "legacy":
        assert compute_rms((result.image - expected)[OBJECT]) < 2 / 255
    else:
        assert result.image[OBJECT].equal(add_object(WALL)[OBJECT])


@all_methods
def test_reflection_does_not_amplify_the_noise_of_a_dark_floor(method):
    image = add_object(0.03 + 0.005 * generate_noise(*SHAPE, 3), has_shadow=False)
    expected = image.clone()
    expected[REFLECTION] += 0.3
    window = plan_window()
    reflection = stitch(image, None, window, window.cut(expected), inserted=MASK, method=method).image[270:305, 215:235]
    assert float(reflection.mean()) == pytest.approx(0.33, abs=0.01)
    assert reflection.std() < 0.006


def test_pattern_of_a_bright_reflection_survives_denoising():
    image = add_object(torch.full((*SHAPE, 3), 0.03), has_shadow=False)
    expected = image.clone()
    expected[REFLECTION] += 0.4 + 0.05 * (torch.arange(70) / 2).sin()[:, None, None]
    window = plan_window(256)
    prediction = window.cut(expected) + 0.01 * generate_noise(256, 256, 3)
    result = stitch(image, None, window, prediction, inserted=MASK).image
    assert compute_rms((result - expected)[262:308, 212:238]) < 0.01


@all_methods
def test_fill_takes_no_tint_from_a_colored_neighbor(method):
    floor = GRAVEL.lerp(WALL, 0.8)
    floor[140:165, 130:210] *= 0.6  # the neighbor's shadow reaches behind the object
    floor = gaussian_blur(floor, 1)
    floor[100:160, 110:160] = torch.tensor([0.7, 0.1, 0.1])
    fill = stitch_removal(floor, method, image=add_object(floor, has_shadow=False)).image[OBJECT]
    assert (fill[..., 0] - fill[..., 1]).abs().quantile(0.99) < 0.01


@pytest.mark.parametrize(("size", "expected_method"), [(128, "legacy"), (129, "latent")])
def test_default_method_follows_the_size_of_an_unknown_models_output(size, expected_method):
    assert stitch_removal(GRAVEL, "auto", size).image.equal(stitch_removal(GRAVEL, expected_method, size).image)


@pytest.mark.parametrize(
    ("method", "corrupt", "message"),
    [
        ("pixel", lambda prediction: prediction * torch.nan, "NaN"),
        ("pixel", lambda prediction: prediction[:40], "square, got 64×40"),
        ("best", lambda prediction: prediction, "method must be one of .* got 'best'"),
    ],
)
def test_invalid_prediction_is_refused(method, corrupt, message):
    with pytest.raises(ValueError, match=message):
        stitch_removal(WALL, method, corrupt=corrupt)


def test_drift_in_a_small_hole_at_the_photos_own_resolution_is_removed():
    floor = GRADIENT[:256, :256]
    y, x = torch.meshgrid(torch.arange(256), torch.arange(256), indexing="ij")
    disc = (torch.hypot(y - 128.0, x - 128.0) < 30).float()
    photo = floor * (1 - disc[..., None])
    (window,) = plan_windows(disc, 512)
    result = stitch(photo, disc, window, window.cut(floor + 8 / 255 * disc[..., None])).image
    assert (result - floor)[disc > 0].mean().abs() < 0.5 / 255
