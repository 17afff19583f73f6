"""CrimEdit's Eq. 3 to 6 against values worked by hand."""

from dataclasses import replace

import pytest
import torch
from crimedit.models.noise_schedule import SIGMAS
from crimedit.pipelines import EditOptions
from crimedit.pipelines.editors import create_guidance
from crimedit.samplers.guidance import Guidance, combine_predictions, render_guidance_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import SDXL

EARLY = float(SIGMAS[900])
LATE = float(SIGMAS[100])


def make_mask(*columns, width=8):
    mask = torch.zeros(1, 1, 1, width)
    mask[..., list(columns)] = 1
    return mask


def get_matrix_row(guidance, sigma=EARLY):
    return guidance.get_weights(sigma, (1, 8)).matrix.flatten().tolist()


def test_one_mask_is_ctg():
    removal = torch.full((1, 1, 1, 8), 2.0)
    insertion = torch.full((1, 1, 1, 8), 5.0)
    for guidance, expected in (
        (Guidance(make_mask(0), None, 1.5, 9), 2.5 * 2 - 1.5 * 5),
        (Guidance(None, make_mask(0), 9, 1.5), 2.5 * 5 - 1.5 * 2),
    ):
        assert (combine_predictions(removal, insertion, guidance.get_weights(EARLY, (1, 8)).matrix) == expected).all()
        assert guidance.max_scale == 1.5


def test_the_time_switch_is_eq_6_and_insertion_wins_an_overlap():
    guidance = Guidance(make_mask(0, 1), make_mask(1, 2), 1.5, 2, "time switch", 500)
    assert get_matrix_row(guidance, EARLY) == [1.5, -3, -3, 1.5, 1.5, 1.5, 1.5, 1.5]
    assert get_matrix_row(guidance, LATE) == [1.5, -3, -3, -3, -3, -3, -3, -3]


def test_the_nearer_mask_takes_each_pixel():
    assert get_matrix_row(Guidance(make_mask(0), make_mask(6), 1, 1)) == pytest.approx(
        [1, 1, 1, -0.5, -2, -2, -2, -2], abs=1e-3
    )


def test_the_larger_change_takes_a_shadow_that_lies_nearer_to_the_other_mask():
    weights = Guidance(make_mask(0, width=16), make_mask(15, width=16), rule="larger change").get_weights(
        EARLY, (1, 16)
    )
    old_shadow = make_mask(11, 12, width=16)
    new_shadow = make_mask(3, 4, 14, width=16)
    photo = -old_shadow
    removal = photo + old_shadow
    insertion = photo - new_shadow
    removal[..., 15] = 9  # removal erases the pasted object too, which must not cost it its contact shadow
    assigned = weights.assign_by_change(removal, insertion, torch.cat([photo * 0, photo], 1))
    torch.testing.assert_close(combine_predictions(removal, insertion, assigned.matrix), -new_shadow, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("options", "inside", "outside"),
    [({"region": "effects"}, -1, -3), ({"region": "object"}, -3, -1), ({"guide_inserted_object": False}, -1, -3)],
)
def test_guidance_can_keep_to_a_region(options, inside, outside):
    assert get_matrix_row(Guidance(None, make_mask(0), 0, 2, **options)) == [inside] + [outside] * 7


@pytest.mark.parametrize(
    ("guidance", "branches"),
    [
        (Guidance(make_mask(0), None), (True, False)),
        (Guidance(None, make_mask(0)), (False, True)),
        (Guidance(make_mask(0), None, 0.1), (True, True)),
        (Guidance(make_mask(0), make_mask(5)), (True, True)),
        (Guidance(make_mask(0), make_mask()), (True, False)),
    ],
)
def test_a_branch_without_weight_is_not_needed(guidance, branches):
    assert guidance.get_weights(EARLY, (1, 8)).required_branches == branches


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 127), st.integers(0, 191), st.sampled_from(["nearer mask", "time switch", "larger change"]))
def test_a_single_pixel_survives_downsampling(y, x, rule):
    insert = torch.zeros(1, 1, 128, 192)
    insert[..., y, x] = 1
    matrix = Guidance(1 - insert, insert, 1, 1, rule).get_weights(EARLY, (16, 24)).matrix[0, 0]
    assert (matrix == -2).nonzero().tolist() == [[y // 8, x // 8]]


def test_guidance_can_stop_early_and_then_needs_one_branch():
    guidance = Guidance(None, make_mask(0), 0, 2, guided_until=500)
    assert (get_matrix_row(guidance, EARLY), get_matrix_row(guidance, LATE)) == ([-3] * 8, [-1] * 8)
    assert guidance.get_weights(LATE, (1, 8)).required_branches == (False, True)


@pytest.mark.parametrize("scale", [-0.5, float("nan"), float("inf")])
def test_bad_scales_are_refused(scale):
    with pytest.raises(ValueError, match="0 or more"):
        Guidance(make_mask(0), None, scale)


def test_w_is_drawn_red_for_removal_and_blue_for_insertion():
    red, blue = render_guidance_matrix(torch.tensor([1.5, -2.5]).view(1, 1, 1, 2))[0, 0]
    assert (red.argmax(), blue.argmax()) == (0, 2)


def test_config_selects_the_time_switch_and_eq_4_on_the_inserted_object_and_options_override_it():
    config = replace(SDXL, inference=replace(SDXL.inference, rule="time switch", guide_inserted_object=True))
    guidance = create_guidance(config, make_mask(0), make_mask(7), EditOptions())
    assert get_matrix_row(guidance, EARLY) == [1.5] * 7 + [-2.5]
    assert get_matrix_row(guidance, LATE) == [1.5] + [-2.5] * 7
    options = EditOptions(rule="nearer mask", guide_inserted_object=False)
    guidance = create_guidance(config, make_mask(0), make_mask(7), options)
    assert get_matrix_row(guidance, LATE) == pytest.approx([1.5] * 4 + [-2.5] * 3 + [-1], abs=0.01)
