"""Detects a dataset's layout from its directories."""

import logging
from collections.abc import Callable
from pathlib import Path

from . import anyinsertion, directories, res, rord
from .items import Dataset, Split

logger = logging.getLogger(__name__)

LAYOUTS: tuple[tuple[Callable[[Path], bool], Callable[[Path, Split], Dataset]], ...] = (
    (directories.is_custom_layout, directories.open_custom_layout),
    (directories.is_removalbench, directories.open_removalbench),
    (rord.is_rord, rord.open_rord),
    (res.is_res, res.open_res),
    (anyinsertion.is_unpacked, anyinsertion.open_unpacked),
    (anyinsertion.is_parquet, anyinsertion.open_parquet),
)
ARCHIVE_ROOTS = ("", "RORD", "data")  # the datasets' archives unpack into these subdirectories


def _open_first_matching_layout(root: Path, split: Split) -> Dataset:
    for matches_layout, open_layout in LAYOUTS:
        for subdirectory in ARCHIVE_ROOTS:
            if matches_layout(root / subdirectory):
                return open_layout(root / subdirectory, split)
    raise ValueError(
        f"{root} does not have the layout of RORD, AnyInsertion, RemovalBench or ReS. For custom pairs, create the "
        "directories photo, mask, and either empty or reference: see docs/training.md."
    )


def open_dataset(root: Path, split: Split) -> Dataset:
    """List the items of `split` without reading them, in an order that is the same on every machine."""
    if not root.is_dir():
        raise ValueError(f"--data must be the directory of an unpacked dataset, got {root}")
    dataset = _open_first_matching_layout(root, split)
    for warning in dataset.warnings:
        logger.warning("%s", warning)
    if not dataset.items:
        hint = "To score pairs that were not trained on, pass --split all." if split == "held-out" else "Add scenes."
        raise ValueError(f"{root} ({dataset.layout}) has no items in its {split} split. {hint}")
    return dataset
