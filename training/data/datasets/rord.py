"""RORD (Sagong et al., 2022), as released and as flattened by its authors' script."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from .files import FileMatches, ImageDirectory, read_aligned_images, read_region_mask
from .items import Dataset, DatasetItem, Sample, Split, get_split_names

BACKGROUND_SUFFIX = "G0001"  # of the name of a scene's frame without objects
MAX_OUTSIDE_FRACTION = 0.02  # of an object's area that may lie outside the coarse mask
MIN_POLYGON_VERTICES = 3
COARSE_MASK_WARNING = (
    "This copy of RORD has no label directory, so its masks stay coarse and include the shadows. "
    "A model cannot learn to add or detect effects from those: use the release that has labels."
)


def is_rord(root: Path) -> bool:
    return any((root / name / "img").is_dir() for name in get_split_names("all", "val", "test"))


def _read_foreground_polygons(label_path: str, width: int, height: int) -> list[np.ndarray]:
    """The vertices [N, 2] of each foreground object, in pixels of an image of the given size."""
    label = json.loads(Path(label_path).read_bytes())
    resolution = np.array(label["Raw_Data_Info."]["Resolution"].split(","), dtype=float)
    if not (np.isfinite(resolution).all() and (resolution > 0).all()):
        raise ValueError(f"Resolution must be finite and positive, got {resolution.tolist()}")
    polygons = []
    for annotation in label["Learning_Data_Info."]["Annotation"]:
        if not annotation["Class_ID"].startswith("F") or len(annotation["segmentation"]) < 2 * MIN_POLYGON_VERTICES:
            continue
        vertices = np.array(annotation["segmentation"], dtype=float).reshape(-1, 2)
        if not np.isfinite(vertices).all():
            raise ValueError(f"the segmentation of {annotation['Class_ID']} has a non-finite coordinate")
        polygons.append(vertices * (np.array([width, height]) / resolution))
    return polygons


def compute_tight_mask(label_path: str, coarse_mask: Tensor) -> Tensor:
    """The union of the foreground objects that lie within `coarse_mask` [H, W] (CrimEdit, section 3.1.3)."""
    height, width = coarse_mask.shape
    try:
        polygons = _read_foreground_polygons(label_path, width, height)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{label_path} cannot be read ({error!r})") from error

    is_outside = coarse_mask.numpy() <= 0.5
    tight_mask = np.zeros_like(is_outside)
    for polygon in polygons:
        canvas = Image.new("1", (width, height))
        ImageDraw.Draw(canvas).polygon(polygon.ravel().tolist(), fill=1)
        region = np.asarray(canvas)
        if np.count_nonzero(region & is_outside) <= MAX_OUTSIDE_FRACTION * np.count_nonzero(region):
            tight_mask |= region
    if not tight_mask.any():
        raise ValueError(f"{label_path} has no foreground polygon within the mask")
    return torch.from_numpy(tight_mask).float()


def _read_frame(
    image_files: FileMatches, mask_files: FileMatches, background_files: FileMatches, label_path: str | None
) -> Sample:
    image, background = read_aligned_images(image_files, background_files)
    mask = read_region_mask(mask_files, image, inverted=True)
    if label_path:
        mask = compute_tight_mask(label_path, mask)
    return Sample(image=image, mask=mask, paired_image=background)


def _list_items(directory: Path) -> list[DatasetItem]:
    images = ImageDirectory(directory / "img")
    masks = ImageDirectory(directory / "mask", role="m")
    backgrounds = ImageDirectory(directory / "gt")
    scene_backgrounds = {
        name.rpartition("/")[0]: images.find_files(name) for name in images.names if name.endswith(BACKGROUND_SUFFIX)
    }
    has_labels = (directory / "label").is_dir()
    items = []
    for name in images.names:
        if name.endswith(BACKGROUND_SUFFIX):
            continue
        scene = name.rpartition("/")[0]
        background_files = backgrounds.find_files(name)
        if name not in backgrounds:
            background_files = scene_backgrounds.get(scene, background_files)
        label_path = f"{directory}/label/{name}.json" if has_labels else None
        item = DatasetItem(
            name=f"{directory.name}/{name}",
            scene=scene or name.rpartition("_")[0] or name,
            reader=_read_frame,
            files=(images.find_files(name), masks.find_files(name), background_files, label_path),
        )
        items.append(item)
    return items


def open_rord(root: Path, split: Split) -> Dataset:
    """RORD's own splits are disjoint by scene."""
    directories = [root / name for name in get_split_names(split, "val", "test") if (root / name).is_dir()]
    has_labels = all((directory / "label").is_dir() for directory in directories)
    return Dataset(
        layout="RORD",
        kind="counterfactual",
        items=[item for directory in directories for item in _list_items(directory)],
        warnings=[] if has_labels else [COARSE_MASK_WARNING],
    )
