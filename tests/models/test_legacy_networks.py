"""The geometry of the frozen `patch_unet` architecture. test_old_formats.py checks its outputs."""

import pytest
import torch
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.legacy.light_estimator import SHADOW_OFFSETS, LightEstimate, compute_shadow_probability
from crimedit.models.legacy.mask_geometry import SHADOW_PROJECTIONS, MaskGeometry, compute_running_max, fill_rows
from tiny_models import PATCH, make_random_weights

POST = torch.zeros(1, 1, 64, 64)
POST[..., 20:40, 30:36] = 1


def get_bounds(values):
    """Return (top, left, bottom, right) of the values above 0.5."""
    indices = (values > 0.5).nonzero()
    return (*indices.amin(0).tolist(), *(indices.amax(0) + 1).tolist())


def cast_shadow(mask, *offsets):
    is_chosen = [
        any(candidate == pytest.approx(offset, abs=1e-6) for offset in offsets) for candidate in SHADOW_OFFSETS
    ]
    light = LightEstimate(20.0 * torch.tensor([is_chosen]), *torch.tensor([0.5, 0.5, 0, 0.5, 0.25])[:, None])
    return compute_shadow_probability(MaskGeometry.from_mask(mask).with_base_offset(light.base_offset), light)[0, 0]


@pytest.mark.parametrize("size", [1, 2, 7, 64, 65])
@pytest.mark.parametrize("dim", [0, -1])
def test_running_max_equals_cummax(size, dim):
    values = torch.randn(size, size, generator=torch.Generator().manual_seed(size))
    assert torch.equal(compute_running_max(values, dim), values.cummax(dim).values)


def test_fill_rows_continues_a_horizontal_edge():
    horizon = (torch.arange(64) > 30).float()[:, None].expand(1, 3, 64, 64)
    torch.testing.assert_close(fill_rows(torch.where(POST > 0, 0.3, horizon), 1 - POST), horizon)


def test_each_object_is_reflected_about_its_own_base():
    mask = POST.roll(-10, 2) + POST.roll((2, 20), (2, 3))
    coverage = MaskGeometry.from_mask(mask).render_reflection(torch.ones(1, 3, 64, 64))[0, 3]
    assert get_bounds(coverage[:, :45]) == pytest.approx((30, 30, 47, 36), abs=1)
    assert get_bounds(coverage[:, 45:]) == pytest.approx((42, 5, 59, 11), abs=1)


def test_shadow_starts_at_the_base_and_is_foreshortened():
    world_height = 18.5 / 0.75**0.5
    top, left, bottom, right = get_bounds(cast_shadow(POST, (0.85, 0)))
    assert (left, right, (top + bottom) / 2) == pytest.approx((30, 36 + 0.85 * world_height, 38.5), abs=1.5)
    _, left, bottom, right = get_bounds(cast_shadow(POST, (0, 1.25)))
    assert (left, right, bottom) == pytest.approx((30, 36, 39 + 1.25 * world_height / 2), abs=1.5)


def test_two_equally_likely_lights_halve_the_probability():
    probability = cast_shadow(POST, (0.85, 0), (-0.85, 0))
    assert (probability[38, 20], probability[38, 45]) == pytest.approx((0.5, 0.5), abs=0.01)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_empty_or_full_mask_gives_finite_features(value):
    mask = torch.full((1, 1, 13, 22), value)
    geometry = MaskGeometry.from_mask(mask)
    assert geometry.compute_offsets().isfinite().all()
    assert geometry.render_reflection(torch.ones(1, 3, 13, 22)).isfinite().all()
    assert geometry.render_shadows(torch.ones(1, len(SHADOW_PROJECTIONS))).isfinite().all()
    assert cast_shadow(mask, (0.85, 0)).isfinite().all()


def test_flip_averaging_depends_on_eval_mode_and_not_on_autograd():
    networks = Networks.from_weights(make_random_weights(PATCH))
    x = torch.cat([torch.rand(1, 3, 64, 64), POST, torch.rand(1, 3, 64, 64)], 1)

    def predict_image(x):
        return networks.run_denoiser(x, torch.tensor([900]), *networks.get_task_embeddings(["insert"])).prediction

    averaged = predict_image(x)
    networks.train()
    with torch.no_grad():
        single = predict_image(x)
        torch.testing.assert_close(averaged, (single + predict_image(x.flip(3)).flip(3)) / 2, atol=1e-4, rtol=0)
    assert (single - averaged).abs().max() > 0.01
