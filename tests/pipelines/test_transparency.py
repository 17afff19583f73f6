"""A photo's alpha channel is edited with its color."""

import pytest
import torch
from crimedit import EditPipeline
from fake_editors import FLOOR, LETTERING, FakeEditor, composite_layers, make_floor_scene, premultiply_alpha


def make_transparent_scene():
    """The lettered box with a translucent shadow, and a second object with its own, on transparency."""
    _, mask = make_floor_scene()
    photo = torch.zeros(240, 500, 4)
    for left in (100, 400):
        photo[125:140, left + 24 : left + 50, 3] = 0.4
        photo[100:140, left : left + 24] = premultiply_alpha(LETTERING)
    return photo, mask


def test_removal_leaves_transparency_and_no_hidden_color():
    photo, mask = make_transparent_scene()
    editor = FakeEditor()
    image = EditPipeline(editor).remove_object(photo, mask).image
    assert not image[:, :300].any()
    assert image[:, 300:].equal(photo[:, 300:])
    assert not editor.requests


def test_removal_continues_the_opaque_content_that_the_object_overlapped():
    photo, mask = make_transparent_scene()
    photo[120:, :300] = torch.tensor([FLOOR, FLOOR, FLOOR, 1])
    photo[100:140, 100:124] = premultiply_alpha(LETTERING)
    result = EditPipeline(FakeEditor()).remove_object(photo, mask)
    assert not result.image[:116, :300].any()
    assert (result.image[124:, :300] - photo[-1, 0]).abs().max() < 0.05
    assert (result.image == photo)[result.effect_mask == 0].all()


def test_mask_editor_file_as_the_photo_becomes_opaque():
    photo, mask = make_floor_scene()
    editor_file = torch.cat([photo, 1 - mask[..., None]], 2)
    pipeline = EditPipeline(FakeEditor())
    assert pipeline.remove_object(editor_file, editor_file).image[..., 3].min() == 1
    moved = pipeline.move_object(editor_file, editor_file, dx=200, new_effects="carried").image
    assert moved[100:140, 300:324].equal(premultiply_alpha(LETTERING))


def test_carried_move_takes_the_translucent_shadow_along_exactly():
    photo, mask = make_transparent_scene()
    result = EditPipeline(FakeEditor()).move_object(photo, mask, dx=120, dy=30, new_effects="carried")
    assert torch.allclose(
        result.image[:, :390], photo.roll((30, 120), (0, 1))[:, :390] * (torch.arange(390) > 200)[:, None]
    )
    assert result.layers["shadow"][160, 250, 3] == pytest.approx(0.4)


@pytest.mark.parametrize("options", [{}, {"new_effects": "painted"}], ids=["cast", "painted"])
def test_inserted_object_is_opaque_and_its_shadow_is_partial_alpha(options):
    result = EditPipeline(FakeEditor()).insert_object(torch.zeros(200, 200, 4), LETTERING, x=80, y=70, **options)
    assert torch.allclose(result.image[70:110, 80:104], premultiply_alpha(LETTERING), atol=1e-6)
    shadow = premultiply_alpha(result.image)
    shadow[70:110, 80:104] = 0
    assert 0.2 < shadow[..., 3].max() < 1
    assert shadow[..., :3].max() < 0.1
    assert not result.image[:20].any()
    assert (composite_layers(result.layers.values()) - premultiply_alpha(result.image)).abs().max() < 2 / 255


def test_replacement_keeps_the_outline_of_an_object_on_transparency():
    photo, _ = make_transparent_scene()
    loose_mask = torch.zeros(240, 500)
    loose_mask[95:145, 95:124] = 1
    image = EditPipeline(FakeEditor()).replace_region(photo, loose_mask).image
    assert image[..., 3].equal(photo[..., 3])
    assert (image[100:140, 100:124, :3] - photo[100:140, 100:124, :3]).abs().mean() > 0.2
