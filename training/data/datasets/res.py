"""ReS (Wang et al., 2024): pairs of photos in which one object has moved."""

import re
from pathlib import Path

import numpy as np
from scipy import ndimage
from torch import Tensor

from .files import FileMatches, ImageDirectory, read_aligned_images, read_region_mask
from .items import Dataset, DatasetItem, Sample, Split


def is_res(root: Path) -> bool:
    return any(root.glob("p[0-9]*_[12]_mask.*"))


def _get_centroid(mask: Tensor) -> np.ndarray:
    """The (row, column) of the centroid of the largest connected component."""
    labels, _ = ndimage.label(ndimage.binary_fill_holes(mask.numpy() > 0.5), np.ones((3, 3)))
    areas = np.bincount(labels.ravel(), minlength=2)[1:]
    return np.array(ndimage.center_of_mass(labels == areas.argmax() + 1))


def _read_move(
    image_files: FileMatches,
    mask_files: FileMatches,
    moved_files: FileMatches,
    moved_mask_files: FileMatches,
    amodal_mask_files: FileMatches | None,
) -> Sample:
    image, moved_image = read_aligned_images(image_files, moved_files)
    mask = read_region_mask(mask_files, image)
    amodal_mask = read_region_mask(amodal_mask_files, image) if amodal_mask_files else mask
    dy, dx = _get_centroid(read_region_mask(moved_mask_files, moved_image)) - _get_centroid(amodal_mask)
    return Sample(image=image, mask=mask, paired_image=moved_image, shift=(float(dx), float(dy)))


def open_res(root: Path, split: Split) -> Dataset:
    """A pair gives one move in each direction. If the object is occluded in a view, only that view is a source."""
    if split == "train":
        raise ValueError(f"{root} contains ReS, which is for evaluation only. Train on RORD or on custom pairs.")
    directory = ImageDirectory(root)
    pair_indices = {int(match[1]) for name in directory.names if (match := re.match(r"p(\d+)_[12]", name))}
    items = []
    for pair_index in sorted(pair_indices):
        scene = f"p{pair_index}"
        targets = {f"{scene}_1": f"{scene}_2", f"{scene}_2": f"{scene}_1"}
        occluded_views = [view for view in targets if f"{view}_amodal" in directory]
        for source in occluded_views[:1] or targets:
            names = (source, f"{source}_mask", targets[source], f"{targets[source]}_mask")
            amodal_files = directory.find_files(f"{source}_amodal") if occluded_views else None
            files = (*map(directory.find_files, names), amodal_files)
            items.append(DatasetItem(name=source, scene=scene, reader=_read_move, files=files))
    return Dataset(layout="ReS", kind="move", items=items)
