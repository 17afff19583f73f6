"""The photographs, materials and cut-outs that scenes are textured with."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage
from torch import Tensor

IMAGE_SIZE = 384
CUTOUT_SIZE = 160
_PROCEDURAL_IMAGE_COUNT = 48
_GROUND_CROP_SHARE = 0.25


@dataclass(frozen=True)
class SceneAssets:
    images: Tensor  # uint8 [N, 3, IMAGE_SIZE, IMAGE_SIZE]: the photographs, then the materials
    photo_count: int
    cutouts: Tensor  # uint8 [max(M, 1), 4, CUTOUT_SIZE, CUTOUT_SIZE]: RGB and half-thickness, stretched to a square
    cutout_extents: np.ndarray  # [M, 3]: half extents, in pixels of the source


def _list_images(directory: Path) -> list[Path]:
    extensions = Image.registered_extensions()
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in extensions)


def _load_square_image(path: Path) -> Tensor:
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE))
    return torch.tensor(np.asarray(square)).permute(2, 0, 1)


def _load_cutout(path: Path) -> tuple[Tensor, list[float]]:
    """Inflate the silhouette: each part is about as thick as it is wide."""
    with Image.open(path) as image:
        rgba = ImageOps.contain(image.convert("RGBA"), (CUTOUT_SIZE, CUTOUT_SIZE))
    rgba = rgba.crop(rgba.getbbox())
    inside = np.asarray(rgba)[..., 3] > 127
    if not inside.any():
        raise ValueError(f"cut-out {path} has no opaque pixel")
    distance = ndimage.distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1]
    radius = np.maximum(ndimage.gaussian_filter(ndimage.maximum_filter(distance, 17), 4), distance)
    thickness = np.sqrt(distance * (2 * radius - distance))
    normalized = np.where(inside, np.maximum(thickness / thickness.max(), 0.2), 0)
    channels = np.dstack([np.asarray(rgba)[..., :3], normalized * 255]).astype(np.uint8)
    square = F.interpolate(torch.from_numpy(channels).permute(2, 0, 1)[None], CUTOUT_SIZE, mode="nearest-exact")
    return square[0], [rgba.width / 2, rgba.height / 2, thickness.max()]


def _draw_procedural_image(seed: int) -> Tensor:
    """A dead-leaves image under fractal noise, which has the edge and contrast statistics of photographs."""
    rng = np.random.default_rng(seed)
    base_color = rng.uniform(50, 220) + rng.normal(0, 25, 3)
    contrast = rng.uniform(3, 45)
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), tuple(base_color.clip(0, 255).astype(int)))
    draw = ImageDraw.Draw(image)
    for radius in np.geomspace(rng.uniform(10, 120), 2, 400):
        color = base_color + rng.normal(0, contrast) + rng.normal(0, contrast / 3, 3)
        circle = (*rng.uniform(0, IMAGE_SIZE, 2), radius)
        draw.regular_polygon(
            circle, int(rng.integers(3, 9)), rng.uniform(0, 360), tuple(color.clip(0, 255).astype(int))
        )
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None].float()
    for cell_count in (6, 24, 96, IMAGE_SIZE):
        noise = torch.from_numpy(rng.normal(0, rng.uniform(0, 0.06), (1, 1, cell_count, cell_count))).float()
        pixels *= F.interpolate(noise, IMAGE_SIZE, mode="bilinear").exp()
    return pixels[0].clamp(0, 255).byte()


def _extract_ground_crops(photos: Tensor) -> Tensor:
    """The most uniform, yet textured, half-size squares of the lower part of `photos`, mirrored up to full size."""
    cell = IMAGE_SIZE // 16
    crops = []
    scores = []
    for photo in photos[:, :, 6 * cell :]:
        coarse = F.avg_pool2d(photo[None].float(), cell)
        variance = (F.avg_pool2d(coarse.square(), 8, 1) - F.avg_pool2d(coarse, 8, 1).square()).sum(1)[0]
        y, x = divmod(int(variance.argmin()), variance.shape[1])
        crop = photo[:, cell * y : cell * (y + 8), cell * x : cell * (x + 8)]
        is_blank = float(crop.float().diff().abs().mean()) < 1.2
        crops.append(crop)
        scores.append(np.inf if is_blank else float(variance.min()))
    best = torch.stack([crops[index] for index in np.argsort(scores)[: int(_GROUND_CROP_SHARE * len(photos)) + 1]])
    best = torch.cat([best, best.flip(2)], 2)
    return torch.cat([best, best.flip(3)], 3)


def load_assets(photo_directory: Path | None, device: torch.device) -> SceneAssets:
    """Read photographs from `photo_directory` and its `scenes/`, and its optional `textures/` and `cutouts/`.

    With no directory, the images are procedural and there are no cut-outs.
    """
    cutouts = []
    with ThreadPoolExecutor() as executor:
        if photo_directory is None:
            photos = list(executor.map(_draw_procedural_image, range(_PROCEDURAL_IMAGE_COUNT)))
            materials = photos
        else:
            photo_paths = _list_images(photo_directory) + _list_images(photo_directory / "scenes")
            if not photo_paths:
                raise ValueError(f"no photographs in {photo_directory} or in its subdirectory 'scenes'")
            photos = list(executor.map(_load_square_image, photo_paths))
            materials = list(executor.map(_load_square_image, _list_images(photo_directory / "textures")))
            cutouts = list(executor.map(_load_cutout, _list_images(photo_directory / "cutouts")))
    images = torch.stack(photos + materials).to(device)
    images = torch.cat([images, _extract_ground_crops(images[: len(photos)])]).contiguous()
    textures = [texture for texture, _ in cutouts] or [torch.zeros(4, CUTOUT_SIZE, CUTOUT_SIZE, dtype=torch.uint8)]
    extents = np.array([extent for _, extent in cutouts])
    return SceneAssets(images, len(photos), torch.stack(textures).to(device).contiguous(), extents)
