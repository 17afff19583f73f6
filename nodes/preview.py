"""The downscaled images that the page's widgets display."""

import base64
import hashlib
from io import BytesIO
from pathlib import Path
from typing import Any

import folder_paths
import torch
from PIL import Image
from scipy.spatial import ConvexHull
from torch import Tensor

from ..imaging import Box, MaskPolarity, normalize_image, prepare_cutout, prepare_object_mask, split_batches
from ..imaging.object_masks import select_main_components
from ..models.atomic import write_atomically

PLACEMENT_PREVIEW_SIZE = 640
SELECTION_PREVIEW_SIZE = 1024  # the segmenter's input size


def _to_thumbnail(pixels: Tensor, max_side: int) -> Image.Image:
    # Subsample first, so that the cost does not grow with the photo.
    stride = max(1, max(pixels.shape[:2]) // (2 * max_side))
    levels = (pixels[::stride, ::stride].clamp(0, 1) * 255).round().byte()
    thumbnail = Image.fromarray(levels.contiguous().cpu().numpy())
    thumbnail.thumbnail((max_side, max_side))
    return thumbnail


def encode_data_url(pixels: Tensor, max_side: int) -> str:
    encoded = BytesIO()
    _to_thumbnail(pixels, max_side).save(encoded, "WEBP", method=0)
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()


def _compute_convex_hull(alpha: Tensor) -> list[list[float]]:
    """The [x, y] vertices of the opaque pixels' convex hull, relative to the center of `alpha` [h,w]."""
    is_solid = (alpha > alpha.max() / 2).byte()
    height, width = is_solid.shape
    rows = is_solid.amax(1).nonzero()[:, 0]
    row_ends = (is_solid.argmax(1)[rows], width - is_solid.flip(1).argmax(1)[rows])
    corners = torch.cat(
        [torch.stack([x - width / 2, y - height / 2], dim=1) for x in row_ends for y in (rows, rows + 1)]
    )
    return corners[ConvexHull(corners.cpu().numpy()).vertices.tolist()].tolist()


def create_placement_scene(
    images: Tensor, cutouts: Tensor | None, masks: Tensor | None, mask_marks: MaskPolarity
) -> dict[str, Any] | None:
    """The first item's photo and object, for web/placement.js. Without `cutouts`, the object is in the photo.

    `size` is the photo's [width, height]; `box` is the object's [left, top, width, height] in its source image.
    """
    item = split_batches({"image": images, "cutout": images if cutouts is None else cutouts}, {"mask": masks})[0]
    image = normalize_image(item["image"])
    if cutouts is None:
        color = image[..., :3]
        alpha = select_main_components(prepare_object_mask(item["mask"], image, mask_marks))
    else:
        cutout = prepare_cutout(item["cutout"], item.get("mask"), mask_marks)
        color = cutout.color
        alpha = cutout.alpha
    box = Box.from_mask(alpha)
    if box.is_empty:
        return None
    sprite = torch.cat([color[box.slices], alpha[box.slices][..., None]], dim=2)
    return {
        "photo": encode_data_url(image, PLACEMENT_PREVIEW_SIZE),
        "object": encode_data_url(sprite, PLACEMENT_PREVIEW_SIZE),
        "size": [image.shape[1], image.shape[0]],
        "box": [box.left, box.top, box.width, box.height],
        "hull": _compute_convex_hull(alpha[box.slices]),
    }


def save_selection_preview(image: Tensor) -> dict[str, Any]:
    """Write the image that clicks are previewed on to the host's temporary directory, named by its content."""
    image = normalize_image(image)
    thumbnail = _to_thumbnail(image[..., :3], SELECTION_PREVIEW_SIZE)
    digest = hashlib.sha256(thumbnail.tobytes()).hexdigest()[:16]
    path = Path(folder_paths.get_temp_directory()) / f"crimedit-selection-{digest}.png"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            thumbnail.save(temporary_path, "PNG", compress_level=1)
    return {"filename": path.name, "size": [image.shape[1], image.shape[0]]}
