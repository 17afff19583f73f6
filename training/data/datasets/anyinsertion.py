"""AnyInsertion's mask-prompt pairs (Song et al., 2025), unpacked or as parquet shards."""

import hashlib
import logging
import re
import shutil
from pathlib import Path
from urllib.parse import quote

import pyarrow
import pyarrow.parquet
from filelock import FileLock
from huggingface_hub import cached_assets_path

from .files import ImageDirectory
from .items import Dataset, DatasetItem, Split, get_split_names
from .readers import read_reference_pair

logger = logging.getLogger(__name__)

IMAGE_COLUMNS = ("tar_image", "tar_mask", "ref_image", "ref_mask")
COLUMNS = ("split", "category", "id", *IMAGE_COLUMNS)
MAX_SHARD_DEPTH = 3  # subdirectories below the root
ROWS_PER_READ = 16


def _list_shards(root: Path) -> list[Path]:
    """All parquet files but those of the dataset's text-prompt half, which are not reference pairs."""
    paths = (path for depth in range(MAX_SHARD_DEPTH + 1) for path in root.glob("*/" * depth + "[!.]*.parquet"))
    return sorted(path for path in paths if not re.search("text.prompt", str(path.relative_to(root)), re.IGNORECASE))


def is_unpacked(root: Path) -> bool:
    return any(any(root.glob(f"{name}/*/tar_image")) for name in get_split_names("all", "test"))


def is_parquet(root: Path) -> bool:
    return bool(_list_shards(root))


def _list_items(split_directory: Path) -> list[DatasetItem]:
    items = []
    for category in sorted(path.parent for path in split_directory.glob("*/tar_image")):
        directories = [ImageDirectory(category / column) for column in IMAGE_COLUMNS]
        for stem in directories[0].names:
            name = f"{split_directory.name}/{category.name}/{stem}"
            files = tuple(directory.find_files(stem) for directory in directories)
            items.append(DatasetItem(name=name, scene=name, reader=read_reference_pair, files=files))
    return items


def _make_dataset(items: list[DatasetItem], warnings: list[str]) -> Dataset:
    items = sorted(items, key=lambda item: item.name)
    return Dataset(layout="AnyInsertion", kind="reference", items=items, warnings=warnings)


def open_unpacked(root: Path, split: Split) -> Dataset:
    return _make_dataset([item for name in get_split_names(split, "test") for item in _list_items(root / name)], [])


def _sanitize_file_name(name: object) -> str:
    """Convert a value from the data to a file name that cannot leave its directory."""
    return quote(str(name).rpartition("/")[2], safe=" ").lstrip(".") or "_"


def _extract_shard(shard: Path, split_name: str, directory: Path) -> None:
    with pyarrow.parquet.ParquetFile(shard) as file:
        if missing_columns := set(COLUMNS) - set(file.schema_arrow.names):
            raise ValueError(f"missing column {min(missing_columns)}")
        if split_name not in file.read(["split"])["split"].to_pylist():
            return
        logger.info("Unpacking %s into %s", shard.name, directory.parent)
        for rows in file.iter_batches(ROWS_PER_READ, columns=list(COLUMNS)):
            for row in rows.to_pylist():
                if row["split"] != split_name:
                    continue
                category = directory / _sanitize_file_name(row["category"])
                for column in IMAGE_COLUMNS:
                    path = category / column / f"{_sanitize_file_name(row['id'])}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes((row[column] or {}).get("bytes") or b"")


def _get_extracted_directory(shard: Path, split_name: str) -> Path:
    """Reading one parquet row reads its whole row group, so each shard's files are extracted once and cached."""
    status = shard.stat()
    key = hashlib.sha256(f"{shard.resolve()} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()[:16]
    directory = cached_assets_path("crimedit", "anyinsertion", key) / split_name
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            partial_directory = directory.with_suffix(".partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            partial_directory.mkdir()
            _extract_shard(shard, split_name, partial_directory)
            partial_directory.rename(directory)
    return directory


def open_parquet(root: Path, split: Split) -> Dataset:
    items = []
    warnings = []
    for shard in _list_shards(root):
        try:
            for split_name in get_split_names(split, "test"):
                items += _list_items(_get_extracted_directory(shard, split_name))
        except (ValueError, OSError, pyarrow.ArrowException) as error:
            if getattr(error, "errno", None):  # a system error such as a full disk; Arrow's own errors have no errno
                raise
            warnings.append(f"Skipped {shard}: {error}")
    return _make_dataset(items, warnings)
