"""The node that lists a catalog's cutouts and their settings."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import folder_paths
import torch
from comfy_api.latest import io
from torch import Tensor

import nodes as host_nodes

from ..imaging import Box, Placement
from ..imaging.examples import CUTOUT_NAMES, load_example
from ..imaging.placement import resolve_placement
from ..pipelines.catalog import CATALOG_SUFFIXES, CatalogRow, complete_placement, read_catalog
from ..pipelines.lighting import LIGHTING_CONTROLS, LightingControls
from ..pipelines.types import EditOptions
from . import schema_helpers as schema
from .batches import report_notices

NEUTRAL_PLACEMENT = {"x": 0, "y": 0, "scale": 1, "fit": None, "anchor": "corner"}


class CatalogItem(NamedTuple):
    cutout: Tensor  # [1,h,w,3 or 4]
    settings: Mapping[str, Any]
    name: str


def _resolve_input_path(relative_path: str) -> Path:
    """Raises ValueError for a path outside the host's input directory."""
    input_directory = folder_paths.get_input_directory()
    path = os.path.abspath(os.path.join(input_directory, relative_path))
    if not folder_paths.is_within_directory(input_directory, path):
        raise ValueError(f"{relative_path!r} is outside ComfyUI's input directory, {input_directory}.")
    return Path(path)


def _load_cutout(path: Path) -> Tensor:
    if not path.is_file():
        raise ValueError(f"{path} does not exist.")
    try:
        images, masks = host_nodes.LoadImage().load_image(str(path))
    except Exception as error:  # the host's decoders share no exception type
        raise ValueError(f"{path} cannot be read as an image: {error}") from error
    if masks.shape[1:] != images.shape[1:3]:  # the host's placeholder for a file without alpha
        return images[:1]
    return torch.cat([images[:1], 1 - masks[:1, ..., None]], dim=3)


def _resolve_settings(row_settings: Mapping[str, Any]) -> dict[str, Any]:
    """A row's `insert_object` keywords. They are validated here, so that a bad row cannot stop the later nodes."""
    has_auto = ("effects", *LIGHTING_CONTROLS)
    settings = {name: value for name, value in row_settings.items() if value is not None or name in has_auto}
    if settings.keys() & NEUTRAL_PLACEMENT.keys():
        # A row's position means what it does on the command line, whatever the node's own placement is.
        settings |= NEUTRAL_PLACEMENT | complete_placement(settings)
    LightingControls(**{name: settings[name] for name in LIGHTING_CONTROLS if name in settings})
    EditOptions(effects=settings.get("effects"))
    placement = Placement(**{name: settings.get(name, 1) for name in ("x", "y", "scale", "rotation")})
    resolve_placement(placement, torch.ones(1, 1), Box(0, 0, 1, 1), fit=settings.get("fit"))
    for name, maximum in (("harmonize", 1), ("seed", schema.MAX_SEED)):
        if not 0 <= settings.get(name, 0) <= maximum:
            raise ValueError(f"{name} must be in [0, {maximum}], got {settings[name]}.")
    return settings


def _load_row(row: CatalogRow, directory: Path) -> CatalogItem:
    if row.cutout_name is None:
        raise ValueError(row.error)
    settings = _resolve_settings(row.settings)
    cutout = _load_cutout(_resolve_input_path(str(directory / row.cutout_name)))
    name = PurePosixPath(row.output_name or row.cutout_name)
    is_image_suffix = bool(folder_paths.filter_files_content_types([name.name], ["image"]))
    return CatalogItem(cutout, settings, name.stem if is_image_suffix else name.name)


def load_catalog_items(relative_path: str) -> tuple[list[CatalogItem], list[str]]:
    """The items of a directory or a CSV file, and one notice for each row or file that was skipped."""
    path = _resolve_input_path(relative_path)
    if path.is_dir():
        ignored_suffixes = (*CATALOG_SUFFIXES, ".db", ".ini")  # and Windows' Thumbs.db and desktop.ini
        files = [file for file in sorted(path.iterdir()) if file.is_file() and not file.name.startswith(".")]
        names = [file.name for file in files if file.suffix.lower() not in ignored_suffixes]
        rows = [(name, CatalogRow(number=index + 1, cutout_name=name)) for index, name in enumerate(names)]
        directory = path
        notices = []
    elif path.is_file() and path.suffix.lower() in CATALOG_SUFFIXES:
        catalog = read_catalog(path)
        rows = [(f"Row {row.number}", row) for row in catalog.rows]
        directory = path.parent
        notices = list(catalog.notices)
    else:
        raise ValueError(f"path must be a directory or a CSV file in ComfyUI's input directory, and {path} is neither.")
    items = []
    for label, row in rows:
        try:
            items.append(_load_row(row, directory))
        except ValueError as error:
            notices.append(f"{label} was skipped: {error}")
    if not items:
        raise ValueError(" ".join([f"{path} has no usable cut-out.", *notices]))
    return items, notices


def load_example_items() -> list[CatalogItem]:
    examples = {name: load_example(name) for name in CUTOUT_NAMES}
    return [
        CatalogItem(torch.cat([image, mask[..., None]], dim=2)[None], {}, name)
        for name, (image, mask) in examples.items()
    ]


class CrimEditLoadCatalog(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        path_tooltip = "A directory of cut-outs or a CSV file, relative to ComfyUI's input. Empty gives the examples."
        return io.Schema(
            node_id="CrimEditLoadCatalog",
            display_name="CrimEdit Load Catalogue",
            category=schema.EDIT_CATEGORY,
            description="Lists cut-outs of any sizes, with their settings. The following nodes run once for each.",
            search_aliases=["catalog", "csv", "batch of products"],
            inputs=[
                io.String.Input("path", default="", tooltip=path_tooltip),
                io.String.Input(
                    "output_directory",
                    default="crimedit/catalog",
                    optional=True,
                    tooltip="The start of filename_prefix: a directory inside ComfyUI's output.",
                ),
            ],
            outputs=[
                io.Image.Output("cutout", display_name="cutout", is_output_list=True, tooltip="With its transparency."),
                schema.SettingsType.Output(
                    display_name="settings", is_output_list=True, tooltip="For CrimEdit Insert."
                ),
                io.String.Output(display_name="filename_prefix", is_output_list=True, tooltip="For Save Image."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, path: str | None = None, **other_inputs: Any) -> Any:
        """A catalog's files may have changed, so only the examples are cached."""
        return "" if path == "" else float("nan")

    @classmethod
    def execute(cls, path: str, output_directory: str = "crimedit/catalog") -> io.NodeOutput:
        items, notices = load_catalog_items(path.strip()) if path.strip() else (load_example_items(), [])
        return io.NodeOutput(
            [item.cutout for item in items],
            [item.settings for item in items],
            [str(PurePosixPath(output_directory, item.name)) for item in items],
            ui=report_notices([notices]),
        )
