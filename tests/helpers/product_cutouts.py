"""Cut-outs of simple solids whose shadows can be worked out by hand."""

import math

import torch
from crimedit.imaging.boxes import Box, Patch, copy_to_box
from crimedit.imaging.lighting import cast_effects

FRAME = Box(0, 0, 300, 400)
ELEVATION = 30.0
RADIUS = 20
WALL_HEIGHT = 70
"""In pixels of the image; the can's true height is this over the cosine of `ELEVATION`."""
BASE_ROW = 150
AXIS_COLUMN = 200
ROWS = torch.arange(FRAME.height)[:, None] + 0.5
COLUMNS = torch.arange(FRAME.width) + 0.5


def make_backdrop(color=(1.0, 1.0, 1.0)):
    return torch.tensor(color).expand(FRAME.height, FRAME.width, -1).clone()


def make_patch(mask, color=(0.8, 0.2, 0.1)):
    box = Box.from_mask(mask)
    return Patch(box, make_backdrop(color)[box.slices], mask[box.slices].float())


def make_can_mask(base_row=BASE_ROW, axis_column=AXIS_COLUMN):
    """An upright cylinder seen from `ELEVATION`, with the middle of its base at the given pixel."""
    beyond_wall = (ROWS - ROWS.clamp(base_row - WALL_HEIGHT, base_row)) / math.sin(math.radians(ELEVATION))
    return (RADIUS + 0.5 - torch.hypot(beyond_wall, COLUMNS - axis_column)).clamp(0, 1)


def make_rectangles_mask(*boxes):
    mask = torch.zeros(FRAME.height, FRAME.width)
    for box in boxes:
        mask[Box(*box).slices] = 1
    return mask


def get_full_alpha(layer):
    return copy_to_box(layer.alpha, layer.box, FRAME)


def composite_with_effects(image, patch, lighting):
    effects = cast_effects(image, patch, lighting)
    result = image.clone()
    for layer in (effects.reflection, effects.shadow, patch):
        layer.blend_into(result)
    return result


def measure_angle_error(first, second):
    return abs((first - second + 180) % 360 - 180)
