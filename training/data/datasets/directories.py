"""Directories of images that pair by name: custom pairs, and RemovalBench."""

import zlib
from collections.abc import Collection
from pathlib import Path

from .files import FileMatches, ImageDirectory
from .items import Dataset, DatasetItem, Split
from .readers import read_counterfactual_pair, read_reference_pair

HASH_BUCKET_COUNT = 20  # the scenes in bucket 0 are held out


def is_custom_layout(root: Path) -> bool:
    return (root / "photo").is_dir() and any((root / name).is_dir() for name in ("empty", "reference"))


def is_removalbench(root: Path) -> bool:
    return all((root / name).is_dir() for name in ("images", "masks", "gt"))


def select_held_out_scenes(scenes: Collection[str]) -> set[str]:
    """About one scene in 20, and at least one of two or more.

    The choice is by a hash of the name, so adding scenes never moves a training scene into the held-out split.
    """
    buckets = {scene: zlib.crc32(scene.encode(errors="replace")) % HASH_BUCKET_COUNT for scene in scenes}
    held_out = {scene for scene, bucket in buckets.items() if bucket == 0}
    if held_out or len(buckets) < 2:
        return held_out
    return {min(buckets, key=lambda scene: (buckets[scene], scene))}


def open_custom_layout(root: Path, split: Split) -> Dataset:
    """The images in one subdirectory form one scene."""
    is_counterfactual = (root / "empty").is_dir()
    paired_role = "empty" if is_counterfactual else "reference"
    photos = ImageDirectory(root / "photo")
    masks = ImageDirectory(root / "mask", role="mask")
    paired_images = ImageDirectory(root / paired_role, role=paired_role)
    reference_masks = ImageDirectory(root / "reference_mask", role="mask")
    scenes = {name: name.partition("/")[0] for name in photos.names}
    held_out = select_held_out_scenes(set(scenes.values()))

    items = []
    for name, scene in scenes.items():
        if split not in ("all", "held-out" if scene in held_out else "train"):
            continue
        files: list[FileMatches | None] = [directory.find_files(name) for directory in (photos, masks, paired_images)]
        if not is_counterfactual:
            files.append(reference_masks.find_files(name) if name in reference_masks else None)
        reader = read_counterfactual_pair if is_counterfactual else read_reference_pair
        items.append(DatasetItem(name=name, scene=scene, reader=reader, files=tuple(files)))
    return Dataset(layout="own pairs", kind="counterfactual" if is_counterfactual else "reference", items=items)


def open_removalbench(root: Path, split: Split) -> Dataset:
    if split == "train":
        raise ValueError(
            f"{root} has the layout of RemovalBench, which is for evaluation only. "
            "For custom pairs, name the directories photo, mask and empty."
        )
    images = ImageDirectory(root / "images")
    directories = (images, ImageDirectory(root / "masks", role="mask"), ImageDirectory(root / "gt"))
    items = [
        DatasetItem(
            name=name,
            scene=name,
            reader=read_counterfactual_pair,
            files=tuple(directory.find_files(name) for directory in directories),
        )
        for name in images.names
    ]
    return Dataset(layout="RemovalBench", kind="counterfactual", items=items)
