"""Mask normalization: layouts, levels, noise, glow and specks."""

import io

import numpy as np
import pytest
import torch
from crimedit.imaging import Box, merge_masks, normalize_mask
from crimedit.imaging.filters import dilate_square, gaussian_blur
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mask_shapes import HEIGHT, WIDTH, make_boxes, make_ellipse, make_noise, make_texture
from PIL import Image

PHOTO = make_texture((0.5, 0.45, 0.4))
MASK = make_boxes((60, 90, 120, 132))
ELLIPSES = st.builds(make_ellipse, st.integers(20, 160), st.integers(20, 220), st.integers(8, 70), st.integers(8, 70))
SEEDS = st.integers(0, 1000)
quick_property = settings(max_examples=25, deadline=None, derandomize=True)


def count_differences(mask, expected):
    return int(((mask > 0) != (expected > 0)).sum())


@pytest.mark.parametrize(
    "mask",
    [
        MASK[None],
        MASK[None, None],
        MASK[..., None],
        MASK.bool(),
        MASK.half(),
        MASK.byte(),
        MASK.byte() * 255,
        MASK.long() * 255,
        MASK * 255,
        MASK * 12 - 6,
    ],
)
def test_any_layout_or_type_gives_the_same_mask(mask):
    assert normalize_mask(mask, PHOTO).equal(MASK)


@pytest.mark.parametrize("level", [1 / 65535, 1 / 255, 3 / 255, 0.1, 0.3, 0.7, 0.98])
def test_label_or_translucent_brush_counts_in_full(level):
    assert normalize_mask(MASK * level, PHOTO).equal(MASK)


def test_all_instance_labels_are_objects():
    second = make_boxes((10, 10, 40, 40))
    assert normalize_mask((MASK + 7 * second).byte(), PHOTO).equal(MASK + second)


def test_empty_mask_of_any_size_is_empty_at_the_image_size():
    assert normalize_mask(torch.zeros(1, 64, 64), PHOTO).equal(torch.zeros(HEIGHT, WIDTH))


@pytest.mark.parametrize("mask", [torch.ones(HEIGHT, WIDTH), 0.97 + 0.03 * make_noise(HEIGHT, WIDTH)])
def test_white_mask_is_the_whole_image(mask):
    assert normalize_mask(mask, PHOTO).all()


def test_smaller_mask_is_rescaled():
    assert (normalize_mask(MASK[::2, ::2], PHOTO) > 0.5).equal(MASK > 0.5)


def test_other_aspect_ratio_names_both_sizes_and_detects_rotation():
    with pytest.raises(ValueError, match=r"150×180.*240×180") as error:
        normalize_mask(MASK[:, :150], PHOTO)
    assert "rotate" not in str(error.value)
    with pytest.raises(ValueError, match="rotate"):
        normalize_mask(MASK.T, PHOTO)


@pytest.mark.parametrize("mask", [MASK * torch.nan, torch.ones(2, HEIGHT, WIDTH), torch.ones(5)])
def test_unusable_mask_is_refused(mask):
    with pytest.raises(ValueError, match="mask"):
        normalize_mask(mask, PHOTO)


@quick_property
@given(ELLIPSES, st.floats(0, 0.3), st.floats(0, 0.1), st.floats(0.7, 1), SEEDS)
@example(make_ellipse(20, 20, 8, 8), 0.0, 0.0625, 0.9375, 0)
def test_gray_background_and_noise_give_the_clean_mask(mask, background_level, noise_level, object_level, seed):
    noise = noise_level * (make_noise(HEIGHT, WIDTH, seed=seed) - 0.5)
    noisy = (background_level + mask * (object_level - background_level) + noise).clamp(0, 1)
    normalized = normalize_mask(noisy, PHOTO)
    assert count_differences(normalized, mask) <= 0.02 * mask.sum()
    assert (normalized[mask > 0] == 1).float().mean() > 0.98


@quick_property
@given(ELLIPSES, st.floats(6, 40), st.floats(0.1, 0.8))
def test_glow_gives_the_clean_mask(mask, radius, strength):
    normalized = normalize_mask(torch.maximum(mask, gaussian_blur(mask, radius) * strength), PHOTO)
    assert (normalized[mask > 0] == 1).all()
    # A glow that ends within two pixels is an antialiased edge.
    assert not normalized[dilate_square(mask, 2) == 0].any()


@quick_property
@given(ELLIPSES, st.floats(0.002, 0.03), st.booleans(), SEEDS)
def test_salt_noise_gives_the_clean_mask(mask, density, has_random_levels, seed):
    salt = (make_noise(HEIGHT, WIDTH, seed=seed) < density).float()
    if has_random_levels:
        salt *= make_noise(HEIGHT, WIDTH, seed=seed + 1)
    normalized = normalize_mask(torch.maximum(mask, salt), PHOTO)
    assert count_differences(normalized, mask) <= 8
    assert Box.from_mask(normalized).longer_side <= Box.from_mask(mask).longer_side + 2


@quick_property
@given(st.integers(1, 60), st.sampled_from([0, 0, 1, 6]), st.integers(0, 20), SEEDS)
def test_noise_without_an_object_is_empty(amplitude, blur_radius, background_level, seed):
    noise = make_noise(HEIGHT, WIDTH, seed=seed)
    if blur_radius:
        amplitude = 8 + amplitude // 2  # smooth noise of fewer levels is a label image
        noise = gaussian_blur(noise, blur_radius)
        noise = (noise - noise.min()) / (noise.max() - noise.min())
    assert not normalize_mask((background_level + noise * amplitude).round() / 255, PHOTO).any()


@pytest.mark.parametrize("quality", [30, 75])
def test_jpeg_ringing_does_not_grow_the_mask(quality):
    mask = make_ellipse()
    file = io.BytesIO()
    Image.fromarray((mask * 255).byte().numpy()).save(file, "JPEG", quality=quality)
    normalized = normalize_mask(torch.from_numpy(np.array(Image.open(file))), PHOTO)
    assert Box.from_mask(normalized).longer_side <= Box.from_mask(mask).longer_side + 4
    assert (normalized > 0.5).equal(mask > 0.5)
    assert quality < 75 or normalized.equal(mask)


@pytest.mark.parametrize(("radius", "strength"), [(5, 0.6), (12, 1), (30, 0.4)])
def test_hard_edge_in_a_glow_is_restored_exactly(radius, strength):
    mask = torch.maximum(make_ellipse(), make_boxes((80, 140, 100, 200)))
    assert normalize_mask(torch.maximum(mask, strength * gaussian_blur(mask, radius)), PHOTO).equal(mask)


def test_antialiasing_with_few_levels_keeps_its_values():
    mask = torch.nn.functional.avg_pool2d(make_ellipse()[None], 2)[0]
    assert normalize_mask(mask, PHOTO[::2, ::2]).equal(mask)


def test_sparse_salt_does_not_cost_the_object_its_protrusions():
    mask = MASK.clone()
    mask[59, 92:130:4] = 1
    salt = (make_noise(HEIGHT, WIDTH) < 0.001) & (dilate_square(mask, 2) == 0)
    assert normalize_mask(mask + salt, PHOTO).equal(mask)


@pytest.mark.parametrize("radius", [0.6, 2, 8])
def test_feathered_edge_keeps_its_values(radius):
    soft = gaussian_blur(make_ellipse(), radius)
    is_edge = (soft > 0.1) & (soft < 0.9)
    assert torch.allclose(normalize_mask(soft, PHOTO)[is_edge], soft[is_edge], atol=0.01)


@pytest.mark.parametrize("stroke", [(70, 120, 90, 200), (10, 10, 30, 60), (80, 120, 82, 240)])
def test_translucent_stroke_beside_an_opaque_one_is_kept(stroke):
    mask = torch.maximum(MASK, 0.35 * make_boxes(stroke))
    assert normalize_mask(mask, PHOTO).equal(mask)


def test_dense_pattern_is_not_noise():
    fence = torch.zeros(HEIGHT, WIDTH)
    fence[:, ::3] = 1
    assert normalize_mask(fence, PHOTO).equal(fence)


@pytest.mark.parametrize("speck_count", [5, 300])
@pytest.mark.parametrize("has_object", [False, True])
def test_marked_dust_is_kept(speck_count, has_object):
    dust = (make_noise(HEIGHT, WIDTH, seed=3) < speck_count / (HEIGHT * WIDTH)).float()
    mask = torch.maximum(dust, MASK) if has_object else dust
    assert normalize_mask(mask, PHOTO + 0.3 * dust[..., None]).equal(mask)


def test_salt_in_an_enlarged_mask_is_dropped():
    salt = (make_noise(HEIGHT // 2, WIDTH // 2) < 0.015).float().repeat_interleave(2, 0).repeat_interleave(2, 1)
    assert not normalize_mask(torch.maximum(MASK, salt), PHOTO)[dilate_square(MASK, 4) == 0].any()


def test_loosely_marked_dust_is_kept():
    dust = (make_noise(HEIGHT, WIDTH, seed=3) < 0.005).float()
    mask = dilate_square(dust, 1)
    assert normalize_mask(mask, PHOTO + 0.3 * dust[..., None]).equal(mask)


def test_dim_object_on_dimmer_noise_is_kept():
    assert normalize_mask(0.15 * MASK + 0.02 * make_noise(HEIGHT, WIDTH), PHOTO).equal(MASK)


def test_dust_among_salt_noise_is_kept():
    dust = make_boxes((20, 20, 22, 22), (150, 200, 151, 201))
    salt = (make_noise(HEIGHT, WIDTH, seed=4) < 0.01).float()
    normalized = normalize_mask(torch.maximum(dust, salt), PHOTO.lerp(torch.ones(3), dust[..., None]))
    assert normalized[dust > 0].all()
    assert normalized.sum() <= dust.sum() + 2


def test_merge_masks_joins_masks_with_different_levels():
    second = make_boxes((10, 10, 40, 40))
    assert merge_masks(torch.stack([MASK, second / 255, torch.zeros_like(MASK)])).equal(MASK + second)
