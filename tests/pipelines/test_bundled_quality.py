"""A floor under each job's PSNR gain with the bundled weights, through the whole pipeline."""

from functools import partial

import pytest
import torch
from crimedit import EditPipeline
from crimedit.imaging.filters import dilate_square
from fake_editors import load_stored_scene

SCENES = [load_stored_scene(index) for index in range(3)]


@pytest.fixture(scope="module")
def pipeline():
    return EditPipeline.from_pretrained(device="cpu")


def measure_gain(before, after, truth, region):
    """The PSNR gain in dB of `after` over `before` within the boolean `region`."""
    return float(10 * torch.log10((before - truth)[region].square().sum() / (after - truth)[region].square().sum()))


def get_mean(gains):
    return sum(gains) / len(gains)


def test_remove_gain_on_the_object_and_on_its_effects(pipeline):
    object_gains = []
    effect_gains = []
    for scene in SCENES:
        image = pipeline.remove_object(scene.photo, scene.mask).image
        object_gains.append(measure_gain(scene.photo, image, scene.empty, scene.mask > 0))
        effect_gains.append(measure_gain(scene.photo, image, scene.empty, dilate_square(scene.mask, 1) == 0))
    assert get_mean(object_gains) > 15
    assert get_mean(effect_gains) > 10


@pytest.mark.parametrize("new_effects", [None, "painted"])
def test_insert_gain_on_the_effects(pipeline, new_effects):
    """Scenes 0 and 2 have a neighbor that shows the light."""
    gains = []
    for scene in (SCENES[0], SCENES[2]):
        image = pipeline.insert_object(scene.empty, scene.photo, cutout_mask=scene.mask, new_effects=new_effects).image
        gains.append(measure_gain(scene.empty, image, scene.photo, scene.mask == 0))
    assert get_mean(gains) > 3


def test_move_gain_outside_both_positions(pipeline):
    gains = []
    for scene in SCENES:
        image = pipeline.move_object(scene.photo, scene.mask, dx=scene.dx, dy=scene.dy).image
        objects = torch.maximum(scene.mask, scene.mask.roll((scene.dy, scene.dx), (0, 1)))
        gains.append(measure_gain(scene.photo, image, scene.moved, dilate_square(objects, 1) == 0))
    assert get_mean(gains) > 6


@pytest.mark.parametrize("alignment", ["auto", "model"])
def test_replace_gain_comes_from_the_reference(pipeline, alignment):
    replace_region = partial(pipeline.replace_region, alignment=alignment)
    gains = []
    for scene, other in ((SCENES[0], SCENES[1]), (SCENES[1], SCENES[2])):
        unrelated = scene.photo.lerp(other.empty, scene.mask[..., None])
        restored = replace_region(unrelated, scene.mask, scene.photo, reference_mask=scene.mask).image
        gains.append(measure_gain(unrelated, restored, scene.photo, scene.mask == 1))
    assert get_mean(gains) > 10
