"""Photographs for backgrounds and printed patterns. docs/model-card.md has their credits."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..seeded_random import SeededRandom

ATLAS_PATH = Path(__file__).with_name("photos.jpg")  # a column of square tiles
TILE_SIZE = 128
MATERIAL_COUNT = 20  # the first tiles are tileable materials, and the rest are photographs of scenes


@cache
def _load_tiles() -> Tensor:
    with Image.open(ATLAS_PATH) as image:
        atlas = torch.from_numpy(np.array(image))
    return atlas.unflatten(0, (-1, TILE_SIZE)).movedim(-1, 1) / 255


def sample_material(rng: SeededRandom) -> Tensor:
    """Wood, stone, tiles or similar, as [3, TILE_SIZE, TILE_SIZE] in sRGB."""
    return _load_tiles()[rng.randrange(MATERIAL_COUNT)]


def sample_photo_crop(rng: SeededRandom, size: int) -> Tensor:
    """A random crop [3, size, size] of a photograph, rotated, desaturated and with its channels permuted."""
    tiles = _load_tiles()
    crop_size = rng.randint(TILE_SIZE // 3, TILE_SIZE)
    top = rng.randint(0, TILE_SIZE - crop_size)
    left = rng.randint(0, TILE_SIZE - crop_size)
    tile = tiles[rng.randrange(MATERIAL_COUNT, len(tiles))]
    crop = tile[rng.sample(range(3), 3), top : top + crop_size, left : left + crop_size]
    crop = F.interpolate(crop.rot90(rng.randrange(4), (1, 2))[None], size, mode="bilinear", antialias=True)[0]
    return crop.lerp(crop.mean(0), rng.uniform(0, 0.9))
