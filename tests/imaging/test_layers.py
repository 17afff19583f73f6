"""Layers of an image that spans several tiles and holds several objects."""

import torch
from crimedit.imaging.boxes import TILE_SIDE, Box, Patch, find_tiles
from crimedit.imaging.filters import gaussian_blur
from crimedit.imaging.layers import separate_effects, split_layer

FRAME = Box(0, 0, 2 * TILE_SIDE + 30, 2 * TILE_SIDE + 70)
BACKGROUND = 0.3 + 0.4 * torch.rand(FRAME.height, FRAME.width, 3, generator=torch.Generator().manual_seed(0))


def make_edit():
    """Return a result, its objects and its changed area: two objects on tile corners, a shadow and a reflection."""
    alpha = torch.zeros(FRAME.height, FRAME.width)
    alpha[230:280, 240:270] = 1
    alpha[490:, 500:530] = 1
    objects = Patch(FRAME, torch.tensor([0.9, 0.2, 0.0]).expand_as(BACKGROUND), gaussian_blur(alpha, 1.5).clamp(0, 1))
    result = BACKGROUND.clone()
    result[250:300, 200:400] *= 0.5
    result[480:, 470:] += 0.1
    objects.blend_into(result)
    return result, objects, (result != BACKGROUND).any(2).float()


def test_tiles_cover_each_marked_pixel_once_and_skip_empty_areas():
    mask = make_edit()[2]
    counts = torch.zeros_like(mask)
    for tile in find_tiles(mask):
        assert tile.longer_side <= TILE_SIDE
        counts[tile.slices] += 1
    assert counts.max() == 1
    assert counts[mask > 0].all()
    assert not counts[300:, :TILE_SIDE].any()


def test_overlay_recombines_and_is_empty_outside_the_change():
    result, _, changed_mask = make_edit()
    layer = split_layer(BACKGROUND, result, changed_mask)
    torch.testing.assert_close(BACKGROUND.lerp(layer.colour, layer.alpha[..., None]), result)
    assert not layer.alpha[changed_mask == 0].any()
    assert not layer.colour[changed_mask == 0].any()


def test_separated_effects_recombine_and_continue_under_each_object():
    result, objects, changed_mask = make_edit()
    reflection, shadow, pasted = separate_effects(BACKGROUND, result, objects, changed_mask)
    composite = BACKGROUND.clone()
    for box, pixels in (reflection, shadow, pasted):
        Patch(box, pixels[..., :3], pixels[..., 3]).blend_into(composite)
    torch.testing.assert_close(composite, result, atol=1e-3, rtol=0)
    assert pasted.pixels[..., 3].equal(objects.alpha)
    assert shadow.pixels[275, 255, 3] > 0.3
    assert reflection.pixels[520, 515, 3] > 0.1
    assert reflection.pixels[260:290, 300:390, 3].max() == 0
