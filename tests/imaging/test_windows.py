"""Windows and placement."""

import pytest
import torch
from crimedit.imaging import Box, Placement, place, plan_windows, stitch
from hypothesis import given, settings
from hypothesis import strategies as st

METHODS = ["pixel", "latent", "legacy"]


def generate_pixels(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@st.composite
def draw_masks(draw):
    height = draw(st.integers(1, 150))
    width = draw(st.integers(1, 150))
    mask = torch.zeros(height, width)
    for _ in range(draw(st.integers(1, 3))):
        top = draw(st.integers(0, height - 1))
        left = draw(st.integers(0, width - 1))
        mask[top : top + draw(st.integers(1, 60)), left : left + draw(st.integers(1, 60))] = 1
    return mask


@settings(max_examples=60, deadline=None, derandomize=True)
@given(draw_masks(), st.sampled_from([16, 64, 100]), st.sampled_from([0.3, 0.7]))
def test_windows_partition_the_mask_and_an_unchanged_crop_changes_nothing(mask, size, fill):
    image = generate_pixels(*mask.shape, 3)
    window_counts = torch.zeros_like(mask)
    for window in plan_windows(mask, size, fill):
        assert window.square & window.subject == window.subject
        assert window.square.height == window.square.width
        assert window.cut(image).shape == (size, size, 3)
        assert window.cut_mask(mask).max() > 0
        window_counts[window.subject.slices] += 1
        result = stitch(image, mask, window, window.cut(image))
        assert result.image.equal(image)
        assert not result.effect_mask.any()
    assert (window_counts[mask > 0] == 1).all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(draw_masks(), st.sampled_from([16, 64]), st.booleans(), st.booleans(), st.sampled_from(METHODS))
def test_any_prediction_gives_a_valid_image_that_is_exact_outside_the_effect_mask(
    mask, size, insertion, effects, method
):
    image = generate_pixels(*mask.shape, 4)
    window = plan_windows(mask, size)[0]
    edited = window.cut(image) * (1 - 0.6 * window.cut_mask(mask).roll(2, 1))[..., None]
    hole, inserted = (None, mask) if insertion else (mask, None)
    result = stitch(image, hole, window, edited, inserted=inserted, effects=effects, method=method)
    assert ((result.image >= 0) & (result.image <= 1)).all()
    assert (result.image == image)[result.effect_mask == 0].all()
    assert result.image[..., 3].equal(image[..., 3])


@pytest.mark.parametrize("size", [32, 64, 300])
def test_crop_and_upsample_shift_nothing(size):
    y, x = torch.meshgrid(torch.arange(333) / 600, torch.arange(517) / 600, indexing="ij")
    image = torch.stack([y, x, x], 2)
    mask = torch.zeros(333, 517)
    mask[150:201, 240:277] = 1
    (window,) = plan_windows(mask, size)
    restored = window.upsample_to_image(window.cut(image), window.subject)
    assert (restored - image[window.subject.slices]).abs().max() < 0.1 / 600


@pytest.mark.parametrize("fill", [0.3, 0.7])
def test_object_is_centered_and_spans_the_fill_ratio(fill):
    mask = torch.zeros(1000, 1200)
    mask[400:610, 500:580] = 1
    (window,) = plan_windows(mask, 64, fill)
    assert window.side == round(210 / fill)
    assert window.square.center == (505, 540)


def test_zoom_is_bounded_for_a_tiny_mask():
    mask = torch.zeros(4096, 4096)
    mask[2000:2003, 2000:2003] = 1
    assert [window.side for window in plan_windows(mask, 512)] == [256]


def test_distant_components_get_separate_windows_and_close_ones_share():
    mask = torch.zeros(4000, 6000)
    mask[:50, :50] = mask[10:40, 55:70] = mask[-40:, -40:] = 1
    assert [window.subject for window in plan_windows(mask)] == [Box(0, 0, 50, 70), Box(3960, 5960, 4000, 6000)]


@pytest.mark.parametrize("speck_count", [100, 3000])
def test_window_count_follows_the_area_of_specks(speck_count):
    mask = torch.zeros(3000, 4000)
    rows, columns = (generate_pixels(2, speck_count) * torch.tensor([[3000], [4000]])).long()
    mask[rows, columns] = 1
    windows = plan_windows(mask, 64)
    assert len(windows) <= 16 + speck_count / 64
    assert sum(mask[window.subject.slices].sum() for window in windows) == mask.sum()


def test_many_real_objects_keep_separate_windows():
    mask = torch.zeros(10, 100, 10, 100)
    mask[:, :12, :, :12] = 1
    assert len(plan_windows(mask.view(1000, 1000), 64)) == 100


def test_hairline_survives_downsampling():
    mask = torch.zeros(2000, 2000)
    mask[1000, 600:1400] = 1
    (window,) = plan_windows(mask, 64)
    assert (window.cut_mask(mask) > 0).sum() >= 25


def test_window_refuses_an_image_of_another_size():
    (window,) = plan_windows(torch.ones(20, 30))
    with pytest.raises(ValueError, match=r"30×20.*40×20"):
        window.cut(torch.zeros(20, 40, 3))


def test_integer_shift_is_exact_and_clipped():
    cutout = generate_pixels(10, 12, 3)
    composite, mask = place(torch.zeros(30, 40, 3), cutout, None, Placement(-4, 25))
    assert composite[25:, :8].equal(cutout[:5, 4:])
    assert mask.sum() == 40


def test_rotation_is_clockwise_about_the_object_and_never_mirrors():
    cutout = generate_pixels(20, 20, 3)
    alpha = torch.zeros(20, 20)
    alpha[2:8, 4:14] = 1
    composite, mask = place(torch.zeros(40, 40, 3), cutout, alpha, Placement(10, 10, rotation=90))
    assert Box.from_mask(mask) == Box(10, 16, 20, 22)
    assert torch.allclose(composite[10:20, 16:22], cutout[2:8, 4:14].rot90(-1), atol=1e-4)


@pytest.mark.parametrize("scale", [0.3, 1, 2.5])
def test_resampling_keeps_the_area_and_leaves_no_halo(scale):
    alpha = torch.zeros(60, 60)
    alpha[10:50, 10:50] = 1
    alpha[10:50, 10] = 0.5
    white_on_black = (alpha > 0).float()[..., None].expand(-1, -1, 3)
    composite, mask = place(torch.ones(200, 200, 3), white_on_black, alpha, Placement(70.5, 70, scale, 20))
    assert composite.min() > 0.999
    assert float(mask.sum()) == pytest.approx(float(alpha.sum()) * scale**2, rel=0.03)


def test_placement_needs_a_positive_scale():
    with pytest.raises(ValueError, match="scale"):
        Placement(0, 0, -1)
