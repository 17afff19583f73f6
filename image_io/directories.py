"""Listing image files, and pairing them by name."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".gif", ".bmp", ".dib"}
    | {".heic", ".heif", ".hif", ".avif"}
)


def list_images(directory: Path) -> list[Path]:
    """Return the image files of `directory` in name order, without hidden files and subdirectories."""
    return sorted(
        path
        for path in directory.iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )


def index_by_stem(directory: Path, role: str = "mask") -> dict[str, list[Path]]:
    """Map each casefolded stem to its files. With the role "mask", `cup.png` and `Cup_mask.png` are under "cup"."""
    role_suffix = re.compile(rf"[-_. ]{re.escape(role)}$")
    index = defaultdict(list)
    for path in list_images(directory):
        stem = path.stem.casefold()
        # macOS stores accented letters decomposed, and other systems composed.
        spellings = {unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem)}
        for key in spellings | {role_suffix.sub("", spelling) for spelling in spellings}:
            index[key].append(path)
    return dict(index)
