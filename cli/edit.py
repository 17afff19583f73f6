"""`crimedit remove`, `insert`, `move`, `replace` and `effect-mask`: files to EditPipeline and back."""

import logging
import stat
from argparse import Namespace
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..image_io import (
    ImageFile,
    check_frame_count,
    check_output_path,
    convert_profile,
    read_image,
    read_mask,
    read_mask_frames,
    write_image,
)
from ..image_io.encoding import check_output_location
from ..image_io.layer_files import write_layers
from ..models.config import Task
from ..pipelines.catalog import complete_placement
from ..pipelines.pipeline import EditPipeline
from .arguments import LIGHTING_OPTIONS
from .file_pairing import EditItem, get_output_paths, is_batch_run, plan_items

logger = logging.getLogger(__name__)

type ProgressCallback = Callable[[float], None]

_METHOD_NAMES = {
    "remove": "remove_object",
    "insert": "insert_object",
    "move": "move_object",
    "replace": "replace_region",
}
_REQUIRED_TASKS: dict[str, Task] = {"insert": "insert", "replace": "replace"}
"""The other commands need "remove"."""
_PIPELINE_KEYWORDS = (
    *("seed", "steps", "fast", "guidance", "effects", "cfg", "rule", "new_effects", "sam", "shape_control"),
    *("mask_marks", "x", "y", "dx", "dy", "scale", "rotation", "flip", "fit", "anchor", "harmonize"),
    *("alignment", "keep_shading", "material_scale"),
    *LIGHTING_OPTIONS,
)
"""Options that the pipeline's methods take under the same name."""


def get_pipeline_options(arguments: Namespace, item: EditItem) -> dict[str, Any]:
    """Merge the command's options with the item's, and center and fit a cut-out that has no position."""
    values = vars(arguments) | dict(item.settings)
    options = {name: values[name] for name in _PIPELINE_KEYWORDS if values.get(name) is not None}
    return complete_placement(options) if arguments.command == "insert" else options


class FileEditor:
    """Runs a command's items. Weights load on first use, so that a bad photo is refused before they do."""

    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments

    def _load_pipeline(self, weights: str | None, task: Task) -> EditPipeline:
        dtype = getattr(torch, self.arguments.precision) if self.arguments.precision else None
        pipeline = EditPipeline.from_pretrained(weights, dtype=dtype)
        pipeline.require_task(task)
        return pipeline

    @cached_property
    def models(self) -> tuple[EditPipeline, dict[str, Any]]:
        """The pipeline, and the further models that its method takes by keyword."""
        keywords: dict[str, Any] = {}
        if getattr(self.arguments, "remover", None):
            keywords["remover"] = self._load_pipeline(self.arguments.remover, "remove")
        if getattr(self.arguments, "inpainter", None):
            from ..backends.lama import LamaInpainter

            keywords["inpainter"] = LamaInpainter.from_file(self.arguments.inpainter)
        task = _REQUIRED_TASKS.get(self.arguments.command, "remove")
        return self._load_pipeline(self.arguments.weights, task), keywords

    def run_item(self, item: EditItem, progress: ProgressCallback) -> list[str]:
        """Edit every frame of the item's photo, write the outputs, and return the notices."""
        if item.error:
            raise ValueError(item.error)
        self._check_outputs(item)
        options = get_pipeline_options(self.arguments, item)
        photo = read_image(item.photo)
        check_frame_count(item.outputs["out"], photo)
        if "layers" in item.outputs and photo.frame_count > 1:
            raise ValueError(f"--layers needs a photo with one frame, and {item.photo} has {photo.frame_count}.")
        notices: list[str] = []
        frame_inputs = _read_inputs(item, photo, notices)
        if self.arguments.command == "effect-mask":
            return notices + self._write_effect_masks(item, photo, frame_inputs, options)
        return notices + self._write_edit(item, photo, frame_inputs, options, progress)

    def _check_outputs(self, item: EditItem) -> None:
        for path in item.output_files:
            if self.arguments.overwrite and path.is_file():
                path.chmod(path.stat().st_mode | stat.S_IWUSR)
        for role, path in item.outputs.items():
            if role != "layers":
                check_output_path(path)
            elif not path.is_dir():
                if path.exists() and path not in item.output_files:
                    raise OSError(f"Cannot write layers to {path}: it is neither a directory nor a .psd file.")
                check_output_location(path)

    def _write_edit(
        self,
        item: EditItem,
        photo: ImageFile,
        frame_inputs: list[dict[str, Any]],
        options: dict[str, Any],
        progress: ProgressCallback,
    ) -> list[str]:
        pipeline, models = self.models
        edit_image = getattr(pipeline, _METHOD_NAMES[self.arguments.command])
        notices = list(photo.notices)
        images = []
        effect_masks = []
        for index, inputs in enumerate(frame_inputs):
            result = edit_image(
                photo.get_compact_frame(index),
                **inputs,
                **models,
                **options,
                progress=lambda fraction, index=index: progress((index + fraction) / photo.frame_count),
            )
            notices += result.notices
            images.append(result.image)
            if "effect_mask" in item.outputs:
                effect_masks.append(_quantize_mask(result.edit.effect_mask))
            if "layers" in item.outputs:
                write_layers(item.outputs["layers"], result.edit.layers, source=photo)
            if index == 0 and result.controls:
                flags = (f"--{name.replace('_', '-')} {value:.3g}" for name, value in result.controls.items())
                logger.info("%s: used %s", item.label, " ".join(flags))
            del result  # frees its float copy of the photo before encoding
        notices += write_image(item.outputs["out"], images, source=photo, quality=self.arguments.quality)
        if effect_masks:
            write_image(item.outputs["effect_mask"], effect_masks)
        return notices

    def _write_effect_masks(
        self, item: EditItem, photo: ImageFile, frame_inputs: list[dict[str, Any]], options: dict[str, Any]
    ) -> list[str]:
        pipeline, _ = self.models
        results = [
            pipeline.detect_effects(photo.get_compact_frame(index), **inputs, **options)
            for index, inputs in enumerate(frame_inputs)
        ]
        write_image(item.outputs["out"], [result.effect_mask for result in results])
        if "combined" in item.outputs:
            write_image(item.outputs["combined"], [result.combined_mask for result in results])
        return [notice for result in results for notice in result.notices]


def _quantize_mask(mask: Tensor) -> Tensor:
    """Round up to uint8, so that a black pixel is always an unedited one."""
    return (mask * 255).ceil_().to(torch.uint8)


def _read_inputs(item: EditItem, photo: ImageFile, notices: list[str]) -> list[dict[str, Any]]:
    """Return the pipeline's image arguments for each frame of `photo`, and append to `notices`.

    A mask with as many frames as the photo is paired with them. Any other input applies to every frame.
    """
    first_frame = photo.get_compact_frame(0)
    shared: dict[str, Any] = {}
    mask_files = []
    for role, paths in item.inputs.items():
        if role == "mask":
            mask_files = [read_mask_frames(path, first_frame) for path in paths]
        elif role in ("cutout", "reference"):
            source = read_image(paths[0])
            shared[role] = convert_profile(source.get_compact_frame(0), source.icc_profile, photo.icc_profile)
            if source.frame_count > 1:
                notices.append(f"Only the first of the {source.frame_count} frames of {paths[0]} is used.")
        else:
            shared[role] = read_mask(paths[0], first_frame)
    if not mask_files:
        return [shared] * photo.frame_count
    for path, frames in zip(item.inputs["mask"], mask_files, strict=True):
        if 1 < photo.frame_count != len(frames) > 1:
            raise ValueError(f"{path} has {len(frames)} frames, expected 1 or the photo's {photo.frame_count}.")

    def select_masks(index: int) -> Tensor | list[Tensor]:
        if photo.frame_count == 1:
            masks = [mask for frames in mask_files for mask in frames]
        else:
            masks = [frames[index % len(frames)] for frames in mask_files]
        return masks if len(masks) > 1 else masks[0]

    return [shared | {"mask": select_masks(index)} for index in range(photo.frame_count)]


def _find_existing_output(item: EditItem) -> Path | None:
    return None if item.error else next((path for path in item.output_files if path.exists()), None)


def run_command(arguments: Namespace) -> int:
    items = plan_items(arguments)
    editor = FileEditor(arguments)
    is_batch = is_batch_run(arguments)
    if is_batch:
        # A bad weight file or backdrop is reported once, and not for each item.
        if not arguments.photo.is_dir():
            read_image(arguments.photo)
        _ = editor.models
        for directory in get_output_paths(arguments).values():
            directory.mkdir(parents=True, exist_ok=True)

    failed_count = 0
    skipped_count = 0
    bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    bar = tqdm(total=len(items), desc=arguments.command, bar_format=bar_format, leave=False, disable=None)
    with bar, logging_redirect_tqdm():
        for index, item in enumerate(items):
            if is_batch and not arguments.overwrite and (existing := _find_existing_output(item)):
                logger.warning("%s: skipped, because %s exists. Add --overwrite to replace it.", item.label, existing)
                skipped_count += 1
                continue
            try:
                notices = editor.run_item(item, lambda fraction, index=index: bar.update(index + fraction - bar.n))  # type: ignore[misc]
            except (ValueError, OSError) as error:
                if not is_batch:
                    raise
                logger.error("%s: %s", item.label, error)
                failed_count += 1
                continue
            for notice in dict.fromkeys(notices):
                logger.warning("%s: %s", item.label, notice)
    if is_batch:
        edited_count = len(items) - failed_count - skipped_count
        logger.info(
            "Edited %d of %d into %s: %d skipped, %d failed.",
            *(edited_count, len(items), arguments.out, skipped_count, failed_count),
        )
    return 1 if failed_count else 0
