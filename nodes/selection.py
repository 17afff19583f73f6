"""The node that turns clicks into a mask."""

import json
import math
import threading
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io
from torch import Tensor

from ..backends.comfyui.model_paths import create_progress_callback
from ..imaging import normalize_image, split_batches
from ..models.pretrained.install import MODEL_DIRECTORY_NAME
from ..models.segmenter import SEGMENTER_NAME, SEGMENTER_SUMMARY
from ..pipelines.selection import ObjectSelector, SelectionPrompt, load_selector
from .batches import stack_outputs
from .preview import save_selection_preview
from .schema_helpers import EDIT_CATEGORY, define_advanced_combo

NO_SEGMENTER = "none"
POINTS_EXAMPLE = '[{"x": 10, "y": 20}]'
BOX_EXAMPLE = '{"x": 10, "y": 20, "width": 30, "height": 40}'

_selector: ObjectSelector | None = None
_selector_lock = threading.Lock()


def get_selector(download: bool, progress: Any = None) -> ObjectSelector:
    """The selector that the node and the page share. It stays on the CPU, so a click never evicts a running model."""
    global _selector
    with _selector_lock:
        if _selector is None:
            directories = [Path(directory) for directory in folder_paths.get_folder_paths(MODEL_DIRECTORY_NAME)]
            _selector = load_selector(directories, download=download, progress=progress)
        return _selector


def _read_numbers(value: Any, keys: tuple[str, ...]) -> list[float]:
    numbers = [float(value[key]) for key in keys]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("coordinates must be finite")
    return numbers


def parse_points(name: str, text: str) -> tuple[tuple[float, float], ...]:
    try:
        points = [_read_numbers(point, ("x", "y")) for point in json.loads(text.strip() or "[]")]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{name} must be JSON such as {POINTS_EXAMPLE}, got {text[:80]!r}") from error
    return tuple((x, y) for x, y in points)


def parse_box(text: str) -> tuple[float, float, float, float] | None:
    if not text.strip():
        return None
    try:
        x, y, width, height = _read_numbers(json.loads(text), ("x", "y", "width", "height"))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"box must be JSON such as {BOX_EXAMPLE}, got {text[:80]!r}") from error
    return (x, y, x + width, y + height)


def parse_prompt(positive_coords: str, negative_coords: str, box: str) -> SelectionPrompt:
    return SelectionPrompt(
        points=parse_points("positive_coords", positive_coords),
        exclude=parse_points("negative_coords", negative_coords),
        box=parse_box(box),
    )


def compute_selection(
    image: Tensor, prompt: SelectionPrompt, segmenter: str, download: bool, progress: Any = None
) -> Tensor:
    """The mask [H,W] for one image. Nothing is loaded for an empty prompt."""
    image = normalize_image(image)
    if prompt.is_empty or segmenter == NO_SEGMENTER:
        return image.new_zeros(image.shape[:2])
    return get_selector(download, progress).select_object(image, prompt)


class CrimEditSelect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def define_json_input(name: str, tooltip: str, default: str) -> io.Input:
            return io.String.Input(name, default=default, optional=True, advanced=True, tooltip=tooltip)

        download_tooltip = f"Allow the segmenter's download, if it is not installed. {SEGMENTER_SUMMARY}"
        segmenter_tooltip = "With none, the mask is empty: use that to send only the clicks to SAM3 Detect."
        return io.Schema(
            node_id="CrimEditSelect",
            display_name="CrimEdit Select Object",
            category=EDIT_CATEGORY,
            description="Click an object, or draw a box around it, to get its mask.",
            search_aliases=["click to select", "segment", "points", "SAM 2"],
            has_intermediate_output=True,
            inputs=[
                io.Image.Input("image", tooltip="The photo. Every image of a batch gets the same clicks."),
                define_json_input("positive_coords", f"Points on the object, in pixels: {POINTS_EXAMPLE}", "[]"),
                define_json_input("negative_coords", "Points that are not on the object.", "[]"),
                define_json_input("box", f"A box around the object, in pixels: {BOX_EXAMPLE}", ""),
                define_advanced_combo("segmenter", [SEGMENTER_NAME, NO_SEGMENTER], segmenter_tooltip),
                io.Boolean.Input("download", default=False, optional=True, tooltip=download_tooltip),
            ],
            outputs=[
                io.Mask.Output("mask", display_name="mask", tooltip="White on the object, with soft edges."),
                io.String.Output("positive", display_name="positive_coords", tooltip="For SAM3 Detect."),
                io.String.Output("negative", display_name="negative_coords", tooltip="For SAM3 Detect."),
                io.BoundingBox.Output("bboxes", display_name="bboxes", tooltip="For SAM3 Detect."),
            ],
        )

    @classmethod
    def execute(
        cls,
        image: Tensor,
        positive_coords: str = "[]",
        negative_coords: str = "[]",
        box: str = "",
        segmenter: str = SEGMENTER_NAME,
        download: bool = False,
    ) -> io.NodeOutput:
        prompt = parse_prompt(positive_coords, negative_coords, box)
        images = [item["image"] for item in split_batches({"image": image}, {})]
        masks = [[compute_selection(item, prompt, segmenter, download, create_progress_callback())] for item in images]
        return io.NodeOutput(
            *stack_outputs(masks),
            positive_coords.strip(),
            negative_coords.strip(),
            json.loads(box) if prompt.box else None,
            ui={"selection": [save_selection_preview(images[0])]},
        )
