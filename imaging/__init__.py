"""Masks, placement, windows and stitching: float 0..1 tensors in and out, images [H,W,C] and masks [H,W]."""

from .boxes import Box
from .cutouts import Cutout, prepare_cutout, prepare_reference_cutout
from .layers import Layer
from .mask_images import extract_mask
from .masks import MASK_POLARITIES, MaskPolarity, merge_masks, normalize_mask
from .object_masks import prepare_object_mask
from .placement import ANCHORS, Anchor, Placement, place, resolve_placement
from .stitching import Stitched, stitch
from .validation import normalize_image, split_batches, to_2d_mask
from .windows import Window, plan_windows

__all__ = [
    "ANCHORS",
    "MASK_POLARITIES",
    "Anchor",
    "Box",
    "Cutout",
    "Layer",
    "MaskPolarity",
    "Placement",
    "Stitched",
    "Window",
    "extract_mask",
    "merge_masks",
    "normalize_image",
    "normalize_mask",
    "place",
    "plan_windows",
    "prepare_cutout",
    "prepare_object_mask",
    "prepare_reference_cutout",
    "resolve_placement",
    "split_batches",
    "stitch",
    "to_2d_mask",
]
