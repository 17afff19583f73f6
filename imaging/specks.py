"""Tells salt noise in a mask from dust that the user marked, by what the image shows under the specks."""

import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .boxes import Box

MAX_SPECK_AREA = 4
MAX_DELIBERATE_SPECKS = 16
"""Up to this many specks are taken as clicks, and are kept without evidence."""
MAX_ENLARGED_SPECK_AREA = 16
MIN_ENLARGED_SPECKS = 100
"""This many components of up to `MAX_ENLARGED_SPECK_AREA` may be salt in a mask that was enlarged."""
MIN_DUST_CONTRAST = 0.01
_MAX_PROTRUSION_RATIO = 4
_RING_DIRECTIONS = torch.tensor([(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx])


def remove_noise_specks(mask: Tensor, box: Box, mask_frame: Box, image: Tensor) -> Tensor:
    """`mask` [h,w], the part `box` of a mask of `image` [H,W,C], without the specks that mark nothing visible."""
    is_marked = mask.numpy() > 0
    labels, component_count = ndimage.label(is_marked, np.ones((3, 3)))
    if component_count <= MAX_DELIBERATE_SPECKS:
        return mask
    rows, columns = np.nonzero(is_marked)
    pixel_labels = labels[rows, columns] - 1
    areas = np.bincount(pixel_labels)
    grain_area = _estimate_grain_area(areas)
    is_speck = areas <= max(grain_area, MAX_SPECK_AREA)
    speck_count = int(is_speck.sum())
    if speck_count <= MAX_DELIBERATE_SPECKS:
        return mask
    density = areas[is_speck].sum() / (is_marked.size - areas[~is_speck].sum())
    is_candidate = areas <= grain_area * _get_max_cluster_size(speck_count, float(density))

    selection = is_candidate[pixel_labels]
    scale = torch.tensor(image.shape[:2]) / torch.tensor([mask_frame.height, mask_frame.width])
    points = torch.from_numpy(np.stack([rows[selection] + box.top, columns[selection] + box.left], 1))
    points = ((points + 0.5) * scale).long()
    radius = math.ceil((math.sqrt(grain_area) + 1) * float(scale.max())) + 1

    def measure_components(shift: int) -> np.ndarray:
        maxima = np.zeros(component_count, dtype=np.float32)
        np.maximum.at(maxima, pixel_labels[selection], _measure_contrast(image, points + shift, radius).numpy())
        return maxima

    contrast = measure_components(0)
    control = np.concatenate([measure_components(sign * (2 * radius + 1))[is_speck] for sign in (-1, 1)])
    if np.median(contrast[is_speck]) > max(2 * float(np.median(control)), MIN_DUST_CONTRAST):
        return mask

    # The specks lie on ordinary pixels, so they are noise, except those that stand out more than any control does.
    is_dust = contrast > 1.5 * control.max() + 2 * MIN_DUST_CONTRAST
    is_marked[rows, columns] = (~is_candidate | is_dust)[pixel_labels]
    is_object = np.zeros_like(is_marked)
    is_object[rows, columns] = ~selection
    # An object has protrusions of its own. They are dropped only if salt is dense and bright enough to explain them.
    salt_level = mask.numpy()[rows[selection], columns[selection]].max()
    is_protrusion = _find_protrusions(is_object) & (mask.numpy() <= salt_level)
    expected_count = density * np.count_nonzero(ndimage.maximum_filter(is_object, 3) & ~is_object)
    if np.count_nonzero(is_protrusion) <= _MAX_PROTRUSION_RATIO * expected_count:
        is_marked &= ~is_protrusion
    return mask * torch.from_numpy(is_marked)


def _estimate_grain_area(areas: np.ndarray) -> int:
    """The area of one grain of salt: 1 pixel, or the median of the components' `areas` in an enlarged mask."""
    median_area = int(np.median(areas))
    return median_area if len(areas) >= MIN_ENLARGED_SPECKS and median_area <= MAX_ENLARGED_SPECK_AREA else 1


def _find_protrusions(is_object: np.ndarray) -> np.ndarray:
    """The one-pixel-wide protrusions of `is_object` [h,w] that are too short to be wires."""
    is_thick = ndimage.maximum_filter(ndimage.minimum_filter(is_object, 2), 2, origin=-1)
    labels, _ = ndimage.label(is_object & ~is_thick, np.ones((3, 3)))
    is_short = np.bincount(labels.ravel()) <= 2 * MAX_SPECK_AREA
    is_short[0] = False
    return is_short[labels]


def _get_max_cluster_size(speck_count: int, density: float) -> int:
    """The largest expected cluster of salt, in grains. Each further one is about 7·density times as likely."""
    growth_probability = min(7 * density, 0.6)
    return MAX_SPECK_AREA + math.ceil(math.log(speck_count) / -math.log(growth_probability))


def _measure_contrast(image: Tensor, points: Tensor, radius: int) -> Tensor:
    """How far [N] the pixels at `points` [N,2] (row, column) are from the median of a ring around each."""
    if not image.shape[2]:
        return torch.zeros(len(points))
    last_index = torch.tensor(image.shape[:2]) - 1

    def read_pixels(coordinates: Tensor) -> Tensor:
        coordinates = coordinates.clamp(min=0).minimum(last_index)
        return image[coordinates[..., 0], coordinates[..., 1]]

    surroundings = read_pixels(points[:, None] + _RING_DIRECTIONS * radius).median(1).values
    return (read_pixels(points) - surroundings).abs().amax(1)
