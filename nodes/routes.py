"""HTTP routes with which the page's widgets get previews without queueing the graph.

A request describes an input as a *source*: `{"class_type", "slot", "inputs"}`, in which each input is a widget value
or another source. Only the nodes in `SOURCE_NODES` are evaluated, with the code that a run uses.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import torch
from aiohttp import web
from torch import Tensor

import nodes as host_nodes

from ..backends.comfyui.model_paths import resolve_weights_path
from ..imaging.examples import load_example
from ..models.segmenter import SEGMENTER_NAME
from ..models.serialization import read_model_config
from ..pipelines.selection import SelectionPrompt
from .preview import SELECTION_PREVIEW_SIZE, create_placement_scene, encode_data_url, save_selection_preview
from .selection import compute_selection, parse_prompt

type Json = dict[str, Any]

SELECTION_COLOR = (0.18, 0.55, 1.0)


def _select_first_item(
    image: Tensor, positive_coords: str, negative_coords: str, box: str, segmenter: str, download: bool
) -> list[Tensor]:
    return [compute_selection(image[0], parse_prompt(positive_coords, negative_coords, box), segmenter, download)[None]]


# Keep the keys equal to SOURCE_INPUTS in web/sources.js.
SOURCE_NODES: dict[str, Callable[..., Sequence[Tensor]]] = {
    "LoadImage": host_nodes.LoadImage().load_image,
    "LoadImageMask": host_nodes.LoadImageMask().load_image_mask,
    "EmptyImage": host_nodes.EmptyImage().generate,
    "CrimEditExample": lambda picture: [tensor[None] for tensor in load_example(picture)],
    "CrimEditSelect": _select_first_item,
}


def evaluate_source(source: Json) -> Tensor:
    """The first item, as a batch of one, of the output that `source` describes."""
    if source["class_type"] not in SOURCE_NODES:
        raise ValueError(f"class_type must be one of {', '.join(SOURCE_NODES)}, got {source['class_type']!r}")
    inputs = {
        name: evaluate_source(value) if isinstance(value, dict) else value for name, value in source["inputs"].items()
    }
    return SOURCE_NODES[source["class_type"]](**inputs)[source["slot"]][:1]


def get_placement_scene(body: Json) -> Json | None:
    cutout, mask = (evaluate_source(body[name]) if body.get(name) else None for name in ("cutout", "mask"))
    return create_placement_scene(evaluate_source(body["image"]), cutout, mask, body["mask_marks"])


def get_selection_scene(body: Json) -> Json:
    return save_selection_preview(evaluate_source(body["image"]))


def _scale_prompt(prompt: SelectionPrompt, x_factor: float, y_factor: float) -> SelectionPrompt:
    def scale_points(points: Sequence[tuple[float, float]]) -> tuple[tuple[float, float], ...]:
        return tuple((x * x_factor, y * y_factor) for x, y in points)

    box = prompt.box
    if box is not None:
        box = (box[0] * x_factor, box[1] * y_factor, box[2] * x_factor, box[3] * y_factor)
    return SelectionPrompt(points=scale_points(prompt.points), exclude=scale_points(prompt.exclude), box=box)


def get_selection_overlay(body: Json) -> Json:
    """The mask for the clicks, computed on the preview that `save_selection_preview` wrote."""
    image = host_nodes.LoadImage().load_image(f"{body['filename']} [temp]")[0][0]
    width, height = body["size"]
    prompt = parse_prompt(body["positive_coords"], body["negative_coords"], body["box"])
    prompt = _scale_prompt(prompt, image.shape[1] / width, image.shape[0] / height)
    mask = compute_selection(image, prompt, body.get("segmenter", SEGMENTER_NAME), body.get("download", False))
    overlay = torch.cat([mask.new_tensor(SELECTION_COLOR).expand(*mask.shape, 3), mask[..., None]], dim=2)
    return {"overlay": encode_data_url(overlay, SELECTION_PREVIEW_SIZE)}


def get_auto_values(body: Json) -> Json:
    """The weights' default guidance scale for each task. Only the file's header is read."""
    scales = read_model_config(resolve_weights_path(body["weights"], body["kind"])).inference.scales
    return {str(task): scale for task, scale in scales.items()}


def _create_handler(function: Callable[[Json], Json | None]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle_request(request: web.Request) -> web.Response:
        try:
            # In a thread, so that the server keeps answering while an image is encoded.
            result = await asyncio.to_thread(torch.inference_mode()(function), await request.json())
        except (ValueError, OSError) as error:  # the widget displays it; the user is still editing the graph
            return web.json_response({"error": str(error)})
        except (LookupError, TypeError) as error:
            raise web.HTTPBadRequest(text=f"malformed request: {error!r}") from error
        return web.json_response({"result": result})

    return handle_request


def register_routes(routes: web.RouteTableDef) -> None:
    routes.post("/crimedit/placement-scene")(_create_handler(get_placement_scene))
    routes.post("/crimedit/selection-scene")(_create_handler(get_selection_scene))
    routes.post("/crimedit/selection-overlay")(_create_handler(get_selection_overlay))
    routes.post("/crimedit/auto-values")(_create_handler(get_auto_values))
