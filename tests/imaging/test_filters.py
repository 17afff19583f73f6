"""Filters, compared with SciPy's."""

import numpy as np
import torch
from crimedit.imaging.color import linear_to_srgb, srgb_to_linear
from crimedit.imaging.filters import dilate_square, gaussian_blur
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

SIDES = st.integers(1, 30)


def generate_values(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(SIDES, SIDES, st.sampled_from([(), (3,)]), st.floats(0.1, 2.9))
def test_gaussian_blur_matches_scipy(height, width, channels, sigma):
    values = generate_values(height, width, *channels)
    expected = ndimage.gaussian_filter(values.numpy(), sigma, truncate=3, axes=(0, 1))
    assert np.allclose(gaussian_blur(values, sigma), expected, atol=1e-6)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SIDES, SIDES, st.integers(0, 35))
def test_dilate_square_matches_scipy(height, width, radius):
    values = generate_values(height, width)
    assert np.array_equal(dilate_square(values, radius), ndimage.maximum_filter(values.numpy(), 2 * radius + 1))


def test_srgb_conversion_has_the_standard_values_and_inverts():
    values = torch.tensor([0, 0.02, 0.5, 1])
    assert torch.allclose(srgb_to_linear(values), torch.tensor([0, 0.001548, 0.214041, 1]), atol=1e-6)
    assert torch.allclose(linear_to_srgb(srgb_to_linear(values)), values, atol=1e-6)
