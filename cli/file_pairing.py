"""The input and output files of each item of a command: one photo, a directory of photos, or a catalog."""

import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..image_io import IMAGE_SUFFIXES, index_by_stem, list_images
from ..image_io.layer_files import list_layer_paths
from ..pipelines.catalog import CATALOG_SUFFIXES, CatalogRow, read_catalog

logger = logging.getLogger(__name__)

INPUT_ROLES = ("mask", "cutout", "reference", "protect", "match_shadow")
OUTPUT_ROLES = ("out", "effect_mask", "combined", "layers")
_PRESERVED_SUFFIXES = {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp"}
"""In a directory run, a photo in another format is written as PNG."""


@dataclass(frozen=True, kw_only=True)
class EditItem:
    """One edit.

    Attributes:
        label: identifies the item in messages.
        inputs: files by role. Only "mask" can have several.
        settings: a catalog row's values, which take precedence over the command's options.
        error: why the item cannot run, if it cannot.
    """

    label: str
    photo: Path
    inputs: Mapping[str, list[Path]] = field(default_factory=dict)
    outputs: Mapping[str, Path] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def output_files(self) -> list[Path]:
        """The outputs, with a directory of layers expanded to its files."""
        return [
            file
            for role, path in self.outputs.items()
            for file in (list_layer_paths(path) if role == "layers" else [path])
        ]


def is_batch_run(arguments: Namespace) -> bool:
    """Return whether the outputs are directories."""
    cutout = getattr(arguments, "cutout", None)
    return arguments.photo.is_dir() or bool(cutout and (cutout.is_dir() or cutout.suffix.lower() in CATALOG_SUFFIXES))


def get_output_paths(arguments: Namespace) -> dict[str, Path]:
    return {role: path for role in OUTPUT_ROLES if (path := getattr(arguments, role, None))}


def _get_input_paths(arguments: Namespace) -> dict[str, list[Path]]:
    values = {role: getattr(arguments, role, None) for role in INPUT_ROLES}
    return {role: value if isinstance(value, list) else [value] for role, value in values.items() if value}


def plan_items(arguments: Namespace) -> list[EditItem]:
    """List the command's items. One that would overwrite an input or another item's output gets an error."""
    inputs = _get_input_paths(arguments)
    given_paths = [arguments.photo, *(path for paths in inputs.values() for path in paths)]
    if not is_batch_run(arguments):
        outputs = get_output_paths(arguments)
        items = [EditItem(label=str(arguments.photo), photo=arguments.photo, inputs=inputs, outputs=outputs)]
    elif "cutout" in inputs and arguments.cutout.suffix.lower() in CATALOG_SUFFIXES:
        items = _plan_catalog(arguments, inputs)
    elif arguments.photo.is_dir():
        items = _plan_photo_directory(arguments, inputs)
    else:
        items = [
            EditItem(
                label=str(path),
                photo=arguments.photo,
                inputs=inputs | {"cutout": [path]},
                outputs=_name_outputs(arguments, stem),
            )
            for path, stem in _list_with_unique_stems(arguments.cutout).items()
        ]
    input_files = [file for path in given_paths for file in (list_images(path) if path.is_dir() else [path])]
    input_files += [path for item in items for paths in item.inputs.values() for path in paths]
    return _mark_conflicts(items, input_files)


def _list_with_unique_stems(directory: Path) -> dict[Path, str]:
    """Map each image to the stem of its outputs, and report the entries that are not images."""
    images = list_images(directory)
    for path in sorted(set(directory.iterdir()) - set(images)):
        if not path.name.startswith("."):
            logger.warning(
                "%s: skipped, because it is %s.",
                path,
                "a directory" if path.is_dir() else "not a supported image format",
            )
    if not images:
        raise ValueError(f"There are no images in {directory}.")
    stem_counts = Counter(path.stem.casefold() for path in images)
    return {path: path.stem if stem_counts[path.stem.casefold()] == 1 else path.name for path in images}


def _name_outputs(arguments: Namespace, stem: str, image_name: str | None = None) -> dict[str, Path]:
    """Return an item's path in each output directory. All are PNG, unless `image_name` names the edited image."""
    names = {"out": image_name, "layers": f"{stem}.psd" if getattr(arguments, "layers_format", None) == "psd" else stem}
    return {role: path / (names.get(role) or f"{stem}.png") for role, path in get_output_paths(arguments).items()}


def _plan_photo_directory(arguments: Namespace, inputs: dict[str, list[Path]]) -> list[EditItem]:
    indices = {
        (role, path): index_by_stem(path, role) for role, paths in inputs.items() for path in paths if path.is_dir()
    }

    def find_input(role: str, path: Path, photo: Path) -> Path:
        if not path.is_dir():
            return path
        matches = indices[role, path].get(photo.stem.casefold(), [])
        if len(matches) > 1:  # The photos can share a directory with their masks.
            matches = [match for match in matches if not match.samefile(photo)]
        if not matches:
            raise ValueError(f"No {role} file with the stem {photo.stem!r} is in {path}.")
        if len(matches) > 1:
            raise ValueError(f"Several {role} files match: {', '.join(map(str, matches))}. Keep one.")
        return matches[0]

    items = []
    for photo, stem in _list_with_unique_stems(arguments.photo).items():
        keeps_name = arguments.command != "effect-mask" and photo.suffix.lower() in _PRESERVED_SUFFIXES
        outputs = _name_outputs(arguments, stem, photo.name if keeps_name else None)
        item = EditItem(label=str(photo), photo=photo, outputs=outputs)
        try:
            paired = {role: [find_input(role, path, photo) for path in paths] for role, paths in inputs.items()}
            items.append(replace(item, inputs=paired))
        except ValueError as error:
            items.append(replace(item, error=str(error)))
    used_as_inputs = {
        path.resolve()
        for item in items
        for paths in item.inputs.values()
        for path in paths
        if path.resolve() != item.photo.resolve()
    }
    for item in items:
        if item.photo.resolve() in used_as_inputs:
            logger.info("%s: not edited, because it is an input of another photo.", item.photo)
    return [item for item in items if item.photo.resolve() not in used_as_inputs]


def _plan_catalog(arguments: Namespace, inputs: dict[str, list[Path]]) -> list[EditItem]:
    if arguments.photo.is_dir():
        raise ValueError(f"A catalog takes one backdrop, and {arguments.photo} is a directory.")
    catalog = read_catalog(arguments.cutout)
    for notice in catalog.notices:
        logger.warning("%s", notice)
    unnamed_rows = (row for row in catalog.rows if not row.output_name)
    stem_counts = Counter(Path(row.cutout_name).stem.casefold() for row in unnamed_rows if row.cutout_name)

    def plan_row(row: CatalogRow) -> EditItem:
        item = EditItem(label=f"{arguments.cutout}, row {row.number}", photo=arguments.photo, error=row.error)
        if row.cutout_name is None:
            return item
        cutout = arguments.cutout.parent / row.cutout_name
        if row.output_name is None:
            is_unique = stem_counts[cutout.stem.casefold()] == 1
            outputs = _name_outputs(arguments, cutout.stem if is_unique else f"{cutout.stem}-row{row.number}")
        elif Path(row.output_name).suffix.lower() in IMAGE_SUFFIXES:
            outputs = _name_outputs(arguments, Path(row.output_name).stem, row.output_name)
        else:
            outputs = _name_outputs(arguments, row.output_name)
        return replace(item, inputs=inputs | {"cutout": [cutout]}, outputs=outputs, settings=row.settings)

    return [plan_row(row) for row in catalog.rows]


def get_file_identity(path: Path) -> object:
    """Return a key that is equal for links to one file, and for spellings that the file system treats as one."""
    try:
        status = path.stat()
    except OSError:
        return str(path.resolve()).casefold()
    return status.st_dev, status.st_ino


def _mark_conflicts(items: list[EditItem], input_files: Iterable[Path]) -> list[EditItem]:
    owners = dict.fromkeys(map(get_file_identity, input_files), "an input")
    checked = []
    for item in items:
        for path in [] if item.error else item.output_files:
            identity = get_file_identity(path)
            if identity in owners:
                item = replace(item, error=f"Writing {path} would overwrite {owners[identity]}. Choose another output.")
                break
            owners[identity] = "another result"
        checked.append(item)
    return checked
