"""Crop editors that follow a rule instead of running a model, and the scenes that tests give them."""

from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from crimedit.imaging.stitching import CropPrediction

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"
FLOOR = 0.6
LETTERING = torch.zeros(40, 24, 3)
LETTERING[..., 0] = 0.9
LETTERING[..., 1] = torch.rand(40, 24, generator=torch.Generator().manual_seed(0)).round() * 0.4


@dataclass
class FakeEditor:
    """Removal clears the whole window to `floor`. Insertion darkens the floor to the object's right."""

    size: int = 64
    shadow_depth: float = 0.4
    floor: float = FLOOR
    method: str = "legacy"
    requests: list = field(default_factory=list)

    def predict(self, request, options, on_step):
        self.requests.append(request)
        image = request.image if request.remove_mask is None else torch.full_like(request.image, self.floor)
        if request.insert_mask is not None:
            shadow = F.max_pool2d(F.pad(request.insert_mask, (9, 0))[None], (1, 10), 1)[0]
            shadowed = image * (1 - self.shadow_depth * shadow[..., None])
            image = torch.where(request.insert_mask[..., None] > 0, request.image, shadowed)
        on_step(1, 2)
        on_step(2, 2)
        return CropPrediction(image, self.method)

    @property
    def tasks(self):
        return [request.task for request in self.requests]


def make_floor_scene(shadow_length=25):
    """A lettered box with a shadow to its right on a plain floor, and the box's mask."""
    photo = torch.full((240, 500, 3), FLOOR)
    mask = torch.zeros(240, 500)
    photo[100:140, 100:124] = LETTERING
    mask[100:140, 100:124] = 1
    photo[125:140, 124 : 124 + shadow_length] = 0.35
    return photo, mask


def is_floor(pixels):
    return (pixels - FLOOR).abs().max() < 3 / 255


def load_stored_scene(index):
    """One of three rendered 128 px scenes: `photo`, `empty`, `moved` (by `dx`, `dy`) and `mask`."""
    scenes = np.load(FIXTURES_DIRECTORY / "edit-scenes.npz")
    photo = scenes["photo"][index]
    dx, dy = scenes["shift"][index].tolist()
    return SimpleNamespace(
        photo=torch.from_numpy(photo) / 255,
        empty=torch.from_numpy(photo + scenes["empty"][index]) / 255,
        moved=torch.from_numpy(photo + scenes["moved"][index]) / 255,
        mask=torch.from_numpy(scenes["mask"][index]) / 255,
        dx=dx,
        dy=dy,
    )


def composite_layers(layers):
    """Composite RGBA layers [H,W,4], bottom first, to premultiplied RGBA."""
    result = 0
    for layer in layers:
        result = premultiply_alpha(layer) + result * (1 - layer[..., 3:])
    return result


def premultiply_alpha(image):
    if image.shape[2] == 3:
        return torch.cat([image, torch.ones_like(image[..., :1])], 2)
    return torch.cat([image[..., :3] * image[..., 3:], image[..., 3:]], 2)
