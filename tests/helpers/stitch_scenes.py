"""A box with a hard shadow on synthetic floors, and a stand-in model that knows the true image."""

import torch
from crimedit.imaging import plan_windows, stitch
from crimedit.imaging.filters import gaussian_blur

SHAPE = 400, 480
OBJECT = slice(140, 250), slice(200, 250)
SHADOW = slice(215, 250), slice(250, 350)
REFLECTION = slice(250, 320), slice(200, 250)
MASK = torch.zeros(SHAPE)
MASK[OBJECT] = 1
WALL = torch.full((*SHAPE, 3), 0.6)
GRADIENT = WALL + torch.linspace(-0.2, 0.2, SHAPE[1])[:, None]
ROWS, COLUMNS = torch.meshgrid(torch.arange(SHAPE[0]).float(), torch.arange(SHAPE[1]).float(), indexing="ij")


def generate_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


GRAVEL = WALL + 0.15 * gaussian_blur(generate_noise(*SHAPE, 1), 1)


def add_object(floor, has_shadow=True):
    image = floor.clone()
    image[OBJECT] = torch.tensor([0.8, 0.2, 0.1])
    if has_shadow:
        image[SHADOW] = (image[SHADOW] + 0.055) * 0.55 - 0.055
    return image


def plan_window(size=64):
    (window,) = plan_windows(MASK, size)
    return window


def stitch_removal(floor, method, size=64, corrupt=lambda prediction: prediction, image=None, **options):
    """Stitch the crop of the empty `floor`, changed by `corrupt`, into `image`: by default, floor and object."""
    window = plan_window(size)
    image = add_object(floor) if image is None else image
    return stitch(image, MASK, window, corrupt(window.cut(floor)), method=method, **options)


def blank_hole(prediction):
    """Return `prediction` with the wall's color in the hole, as from a model that paints no structure."""
    hole = gaussian_blur(plan_window(len(prediction)).cut_mask(MASK), 1) > 0.2
    return torch.where(hole[..., None], 0.6, prediction)


def draw_plank_gap(slope, end_column=SHAPE[1]):
    """Return a floor with one dark line, and the line's pixels behind the object."""
    gap = ((ROWS - 185 - slope * (COLUMNS - 225)).abs() < 2) & (end_column > COLUMNS)
    return gaussian_blur(GRAVEL.lerp(WALL, 0.7) - 0.3 * gap[..., None], 0.7), gap & (MASK > 0)


def compute_rms(values):
    return float(values.square().mean().sqrt())
