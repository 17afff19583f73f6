"""Finds and reads a dataset's image files, with the code that the command uses.

Every problem with a file is a ValueError that names it.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from ....image_io import convert_profile, index_by_stem, list_images, read_image, read_mask
from ....imaging.masks import normalize_mask
from ....imaging.object_masks import prepare_object_mask

type FileMatches = tuple[str, ...]  # the files that match one name; reading reports more than one as ambiguous


class ImageDirectory:
    """A directory tree whose images are looked up by relative path, without extension and in any letter case.

    With a `role` such as "mask", the name "scene/cup" also matches `scene/cup_mask.png`.
    """

    def __init__(self, directory: Path, role: str | None = None) -> None:
        self.directory = directory
        self._paths: dict[str, list[str]] = defaultdict(list)
        names: dict[str, str] = {}
        for parent, subdirectories, _ in os.walk(directory, followlinks=True):
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
            if role:
                matches = [(stem, path) for stem, paths in index_by_stem(Path(parent), role).items() for path in paths]
            else:
                matches = [(path.stem, path) for path in list_images(Path(parent))]
            for stem, path in matches:
                key = (prefix + stem).casefold()
                self._paths[key].append(str(path))
                names.setdefault(key, prefix + stem)
        self.names = sorted(names.values())

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._paths

    def find_files(self, name: str) -> FileMatches:
        """A missing image gets a path too, so that reading reports it."""
        return tuple(self._paths.get(name.casefold(), [os.path.join(self.directory, f"{name}.png")]))


@contextmanager
def _open_only_match(matches: FileMatches) -> Iterator[str]:
    if len(matches) > 1:
        raise ValueError(f"{' and '.join(matches)} have the same name. Rename or delete all but one.")
    try:
        yield matches[0]
    except OSError as error:
        raise ValueError(str(error)) from error
    except ValueError as error:
        if matches[0] in str(error):
            raise
        raise ValueError(f"{matches[0]}: {error}") from error


def read_images(*files: FileMatches) -> list[Tensor]:
    """Upright images [H, W, 3 or 4], all converted to the color profile of the first."""
    images = []
    profiles = []
    for matches in files:
        with _open_only_match(matches) as path:
            image_file = read_image(path)
            profiles.append(image_file.icc_profile)
            images.append(convert_profile(image_file.pixels, profiles[-1], profiles[0]))
    return images


def read_aligned_images(image_files: FileMatches, paired_files: FileMatches) -> tuple[Tensor, Tensor]:
    """Two RGB images [H, W, 3] of one view."""
    image, paired = read_images(image_files, paired_files)
    if image.shape[:2] != paired.shape[:2]:
        raise ValueError(
            f"{paired_files[0]} is {paired.shape[1]}×{paired.shape[0]}, "
            f"but {image_files[0]} is {image.shape[1]}×{image.shape[0]}"
        )
    return image[..., :3], paired[..., :3]


def _require_nonempty(mask: Tensor) -> Tensor:
    if not mask.any():
        raise ValueError("the mask is empty")
    return mask


def read_region_mask(matches: FileMatches, image: Tensor, *, inverted: bool = False) -> Tensor:
    """A normalized mask [H, W] at the size of `image`. If `inverted`, the file marks its region in black."""
    with _open_only_match(matches) as path:
        mask = read_mask(path, image)
        return _require_nonempty(normalize_mask(1 - mask if inverted else mask, image))


def read_object_mask(matches: FileMatches, image: Tensor) -> Tensor:
    """A mask [H, W] as a removal interprets it: outlines are filled, and an inverted mask is an error."""
    with _open_only_match(matches) as path:
        return _require_nonempty(prepare_object_mask(read_mask(path, image), image))
