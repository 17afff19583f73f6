"""Single rendered scenes with their counterfactuals, for evaluation and for the presets that read pairs."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import layout
from .assets import SceneAssets, load_assets
from .backgrounds import compose_albedo
from .lighting import light_scene
from .pool import sample_background_images
from .raytracer import render_layers
from .scenes import SceneDescription, is_position_free, sample_scene

_OBJECT_RATIOS = (0.24, 0.38)
_SHIFT_RANGE = (0.12, 0.3)  # in frame widths
_MAX_OFFSET = 0.55  # of the target's center from the frame's, in half-widths
_FOOTPRINT_RATIO = 0.6  # of an instance's bounding radius


class RenderedPair(NamedTuple):
    """Images are [3, H, W] and soft masks [1, H, W], in [0, 1]."""

    photo: Tensor
    empty: Tensor
    mask: Tensor
    moved_photo: Tensor
    moved_mask: Tensor
    shift: tuple[float, float]  # of the target, in pixels


@cache
def _get_assets(photo_directory: Path | None) -> SceneAssets:
    return load_assets(photo_directory, torch.device("cpu"))


def _sample_move(rng: np.random.Generator, assets: SceneAssets) -> tuple[SceneDescription, np.ndarray, float]:
    """A scene, its instances after a sideways move of the target within the frame, and the shift in frame widths."""
    while True:
        description = sample_scene(rng, len(assets.images), assets.cutout_extents, rng.uniform(*_OBJECT_RATIOS))
        scene, instances, _ = description
        camera, right, up, forward = scene[: layout.KEY_LIGHT].reshape(4, 3)
        to_target = np.array([0, instances[0, layout.BOUNDING_CENTER_Y], 0]) - camera
        depth = to_target @ forward
        x, y = (to_target @ axis / (axis @ axis) / depth for axis in (right, up))
        shift = rng.uniform(*_SHIFT_RANGE) * rng.choice([-1, 1])
        position = np.array([2 * shift * depth * np.linalg.norm(right), 0, 0])
        occupied = [
            (row[layout.POSITION : layout.POSITION + 3], row[layout.BOUNDING_RADIUS] * _FOOTPRINT_RATIO)
            for row in instances[1:]
            if row[layout.PRIMITIVE_COUNT]
        ]
        is_in_frame = max(abs(x), abs(y), abs(x + 2 * shift)) < _MAX_OFFSET
        footprint = instances[0, layout.BOUNDING_RADIUS] * _FOOTPRINT_RATIO
        if is_in_frame and is_position_free(scene, position, footprint, occupied):
            moved = instances.copy()
            moved[0, layout.POSITION] = position[0]
            return description, moved, shift


def render_pair(seed: int, size: int, photo_directory: Path | None = None) -> RenderedPair:
    """The scene that `seed` names, with no camera degradation. It leaves torch's global generator as it was."""
    assets = _get_assets(photo_directory)
    rng = np.random.default_rng([seed, 0, 1])  # the pool's seeds have two entries
    description, moved_instances, shift = _sample_move(rng, assets)
    scene, primitives = (torch.from_numpy(array)[None] for array in (description.scene, description.primitives))
    torch_seed = int(rng.integers(2**62))
    views = []
    for instances in (description.instances, moved_instances):
        layers = render_layers(
            scene, torch.from_numpy(instances)[None], primitives, assets.images, assets.cutouts, size
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(torch_seed)
            albedo = compose_albedo(layers, scene, sample_background_images(assets, 1), torch.tensor(0.15))
            views.append(light_scene(layers, scene, albedo, torch.tensor(1.0)))
    original, moved = views
    photo, empty, moved_photo = (
        linear[0].clamp(0, 1) ** (1 / 2.2)
        for linear in (original.with_target, original.without_target, moved.with_target)
    )
    return RenderedPair(photo, empty, original.alpha[0], moved_photo, moved.alpha[0], (shift * size, 0.0))
