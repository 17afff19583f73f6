"""An on-device source of training batches, from a ring buffer of rendered scenes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...pixel_loss import LAST_TIMESTEP, sample_timesteps
from . import layout
from .assets import SceneAssets, load_assets
from .backgrounds import BackgroundImages, compose_albedo
from .compositing import compose_examples
from .lighting import light_scene
from .raytracer import render_layers
from .scenes import SceneDescription, sample_scene

INSERTION_RATE = 0.25
USES_PER_SCENE = 12
_CUDA_CAPACITY = 1024
_CPU_CAPACITY = 16
_MAX_RENDER_BATCH = 32
_MAX_WORKERS = 8


class _SceneDataset(Dataset[SceneDescription]):
    def __init__(self, seed: int, assets: SceneAssets) -> None:
        self.seed = seed
        self.texture_count = len(assets.images)
        self.cutout_extents = assets.cutout_extents

    def __getitem__(self, index: int) -> SceneDescription:
        return sample_scene(np.random.default_rng([self.seed, index]), self.texture_count, self.cutout_extents)


def sample_background_images(assets: SceneAssets, count: int) -> BackgroundImages:
    """Floors and walls are mostly materials, and sometimes photographs."""

    def sample_images(low: int, high: int) -> Tensor:
        return torch.randint(low, high, (count,), device=assets.images.device)

    def sample_surfaces() -> Tensor:
        materials = sample_images(assets.photo_count, len(assets.images))
        return torch.where(sample_images(0, 10) < 9, materials, sample_images(0, assets.photo_count))

    indices = sample_images(0, assets.photo_count), sample_surfaces(), sample_surfaces(), sample_surfaces()
    return BackgroundImages(*(assets.images[index] for index in indices))


class ScenePool:
    """Each use of a scene gets new textures, tones and masks. A batch depends only on the seed, step and batch size."""

    def __init__(
        self, photo_directory: Path | None, size: int, seed: int, device: torch.device, capacity: int | None = None
    ) -> None:
        if size % 16:
            raise ValueError(f"size must be a multiple of 16, got {size}")
        self.seed = seed
        self.device = device
        self.assets = load_assets(photo_directory, device)
        capacity = capacity or (_CUDA_CAPACITY if device.type == "cuda" else _CPU_CAPACITY)
        self.render_batch_size = int(np.gcd(capacity, _MAX_RENDER_BATCH if device.type == "cuda" else 1))
        self.layers = torch.empty(capacity, layout.LAYER_COUNT, size, size, dtype=torch.float16, device=device)
        self.scenes = torch.empty(capacity, layout.SCENE_WIDTH, device=device)
        self.next_index = -1
        self.descriptions: Iterator[Any] = iter(())
        self.compose_albedo = compose_albedo
        self.light_scene = light_scene
        self.compose_examples = compose_examples

    def compile_functions(self) -> None:
        self.compose_albedo = torch.compile(compose_albedo, dynamic=False)
        self.light_scene = torch.compile(light_scene, dynamic=False)
        self.compose_examples = torch.compile(compose_examples, dynamic=False)

    def _seek_scene(self, index: int) -> None:
        on_cuda = self.device.type == "cuda"
        loader = DataLoader(
            _SceneDataset(self.seed, self.assets),
            batch_size=self.render_batch_size,
            sampler=range(index, 2**62),
            num_workers=min(_MAX_WORKERS, os.cpu_count() or 1) if on_cuda else 0,
            pin_memory=on_cuda,
        )
        self.descriptions = iter(loader)
        self.next_index = index

    def _fill_buffer(self, first_index: int) -> None:
        """Make the buffer hold the scenes from `first_index`, which is a multiple of the render batch size."""
        capacity = len(self.layers)
        if not first_index <= self.next_index <= first_index + capacity:
            self._seek_scene(first_index)
        while self.next_index < first_index + capacity:
            scenes, instances, primitives = (
                field.to(self.device, non_blocking=True) for field in next(self.descriptions)
            )
            rows = slice(self.next_index % capacity, self.next_index % capacity + len(scenes))
            textures = self.assets.images, self.assets.cutouts
            self.layers[rows] = render_layers(scenes, instances, primitives, *textures, self.layers.shape[-1])
            self.scenes[rows] = scenes
            self.next_index += len(scenes)

    @torch.no_grad()
    def sample_batch(self, step: int, batch_size: int) -> dict[str, Tensor]:
        """A batch for `PixelLoss`. This reseeds torch's global generator."""
        render_count = step * batch_size // (USES_PER_SCENE * self.render_batch_size)
        self._fill_buffer(render_count * self.render_batch_size)
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step]).generate_state(1)[0]))
        rows = torch.randint(len(self.layers), (batch_size,), device=self.device)
        layers = self.layers[rows]
        scenes = self.scenes[rows]
        images = sample_background_images(self.assets, batch_size)
        insert = torch.rand(batch_size, device=self.device) < INSERTION_RATE
        timestep = sample_timesteps(insert)
        is_insertion = insert.float().view(-1, 1, 1, 1)
        # A photograph's own shadows contradict the rendered light, so insertion sees fewer photographs.
        albedo = self.compose_albedo(layers, scenes, images, 0.32 - 0.2 * is_insertion)
        lit = self.light_scene(layers, scenes, albedo, 0.96 + is_insertion)
        hole_rate = torch.where(timestep < LAST_TIMESTEP, 0.45, 0.06).view(-1, 1, 1, 1)
        batch = self.compose_examples(lit, images.photo.roll(1, 0), is_insertion, hole_rate)
        return batch | {"insert": insert, "timestep": timestep, "light": lit.light}
