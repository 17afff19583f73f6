"""Augmentation, example sequences and generated pairs."""

from dataclasses import replace

import pytest
import torch
from crimedit.training.config import AugmentationConfig
from crimedit.training.data.augmentation import (
    EditExample,
    apply_camera_augmentation,
    make_insertion_example,
    make_removal_example,
    perturb_colors,
)
from crimedit.training.data.examples import CrimEditExamples, GenieExamples
from crimedit.training.data.pairs import CounterfactualPair, ReferencePair
from crimedit.training.data.reference_pairs.generator import render_reference_pair
from crimedit.training.data.seeded_random import SeededRandom
from training_helpers import make_experiment


def make_flat_pair(index=0):
    """A floor of 0.8, an 8×8 object of 0.5, and below it a shadow of 0.4."""
    background = torch.full((3, 32, 32), 0.8)
    mask = torch.zeros(1, 32, 32)
    mask[:, 8:16, 8:16] = 1
    image = torch.where(mask > 0, 0.5, background)
    image[:, 16:20, 8:16] = 0.4
    return CounterfactualPair(image=image, background=background, mask=mask)


def test_removal_example_has_the_whole_image_and_a_dilated_mask():
    pair = make_flat_pair()
    config = AugmentationConfig(max_dilation=2)
    examples = [make_removal_example(pair, SeededRandom(str(seed)), config) for seed in range(30)]
    assert all(example.image.equal(pair.image) and example.target.equal(pair.background) for example in examples)
    assert {int(example.mask.sum()) for example in examples} == {8 * 8, 10 * 10, 12 * 12}


def test_insertion_example_perturbs_the_object_and_shades_input_and_target_alike():
    pair = make_flat_pair()
    image, mask, target = make_insertion_example(pair, SeededRandom("a"), AugmentationConfig(shadow_probability=1))
    shadow = target / pair.image
    is_outside = (mask == 0).expand(3, -1, -1)
    assert 0.55 <= shadow.min() < 0.95 and shadow.max() <= 1 + 1e-6 and shadow.std() > 0.01
    torch.testing.assert_close(image[is_outside], (pair.background * shadow)[is_outside])
    pasted = image[:, 8:16, 8:16].flatten(1)
    assert pasted.std(1).max() == 0, "the model must apply the shadow to the object"
    assert (pasted != 0.5).all()


def test_color_perturbation_scales_intensity_or_mixes_channels():
    red = torch.tensor([0.5, 0, 0]).view(3, 1, 1)
    results = [perturb_colors(red, SeededRandom(str(seed)), 0.15).flatten() for seed in range(200)]
    assert 50 < sum(bool(result[1:].any()) for result in results) < 100  # half mix, and a quarter of those clip to 0
    assert all(result[0] != 0.5 for result in results)


def test_camera_augmentation_treats_image_and_target_alike_and_keeps_the_mask():
    pair = make_flat_pair()
    for seed in range(100):
        example = apply_camera_augmentation(EditExample(pair.image, pair.mask, pair.image), SeededRandom(str(seed)))
        assert example.image.equal(example.target) and not example.image.equal(pair.image)
        assert example.image.min() >= 0 and example.image.max() <= 1
        assert example.mask.equal(pair.mask)


@pytest.mark.parametrize(("options", "has_shadows"), [("", True), ("--no-light-augmentation", False)])
def test_light_augmentation_option_controls_eq_2(options, has_shadows, tmp_path):
    experiment = make_experiment("crimedit", tmp_path, f"--preset paper --data scenes --dry-run {options}")
    examples = replace(experiment.build_examples(), get_pair=make_flat_pair)
    assert any(len(examples[index]["truth"].unique()) > 3 for index in range(2, 60, 3)) == has_shadows


def test_examples_are_two_removals_per_insertion_in_any_access_order():
    examples = CrimEditExamples(make_flat_pair, AugmentationConfig(), seed=0)
    ascending = [examples[index] for index in range(30)]
    descending = [examples[index] for index in reversed(range(30))]
    assert sum(example["insert"] for example in ascending) == 10
    torch.testing.assert_close(ascending, descending[::-1], rtol=0, atol=0)


def test_a_tenth_of_genie_examples_have_no_reference():
    flat = make_flat_pair()
    pair = ReferencePair(image=flat.image, mask=flat.mask, reference=flat.image)
    examples = GenieExamples(lambda _: pair, AugmentationConfig(max_dilation=0), seed=0)
    assert 25 <= sum(not examples[index]["has_reference"] for index in range(400)) <= 55


def test_reference_pair_depends_only_on_its_key_and_shows_one_object_twice():
    pairs = [render_reference_pair(str(seed), 32) for seed in range(20)]
    assert render_reference_pair("0", 32).reference.equal(pairs[0].reference)
    image_colors = torch.stack([pair.image[:, 10:22, 10:22].mean((1, 2)) for pair in pairs])
    reference_colors = torch.stack([pair.reference[:, 10:22, 10:22].mean((1, 2)) for pair in pairs])
    assert (image_colors - reference_colors).abs().mean() < 0.4 * (
        image_colors - reference_colors.roll(1, 0)
    ).abs().mean()
