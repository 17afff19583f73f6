"""The extra outputs of the nodes that place an object: its effects, its layers and its lighting."""

from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..imaging import Box
from ..imaging.boxes import Patch, copy_to_box, find_tiles
from ..imaging.color import linear_to_srgb, srgb_to_linear
from ..imaging.layers import CroppedLayer, compute_required_alpha, to_planar, to_rgba
from ..imaging.transparency import composite_over
from ..pipelines.results import LAYER_NAMES, Edit
from .batches import stack_outputs, to_output_device

LAYERS_VERSION = 1
EPSILON = 1e-6


def define_object_outputs() -> list[io.Output]:
    return [
        io.Image.Output("base", display_name="without_effects", tooltip="The result without its new effects."),
        io.Image.Output("layer", display_name="effects_layer", tooltip="The colour of the new effects."),
        io.Mask.Output(
            "opacity",
            display_name="effects_opacity",
            tooltip="Image Composite Masked gives the result from without_effects, effects_layer and this mask.",
        ),
        # A list, because the host reads a batch inside a LAYERS document as further layers.
        io.Layers.Output(
            "layers",
            display_name="layers",
            tooltip="Background, reflection, shadow and object, for Create Layered Image.",
            is_output_list=True,
        ),
    ]


def convert_to_linear_blending(layer: Tensor, backdrop: Tensor) -> Tensor:
    """The layer that gives in linear light what the translucent `layer` gives in sRGB over `backdrop`.

    All are straight RGBA [...,4]. The pipeline blends in sRGB, as image editors do, but the host in linear light.
    """
    color, alpha = layer.split([3, 1], dim=-1)
    backdrop_color, backdrop_alpha = backdrop.split([3, 1], dim=-1)
    composite_alpha = alpha + backdrop_alpha * (1 - alpha)
    composite_color = torch.lerp(backdrop_color, color, alpha / composite_alpha.clamp(min=EPSILON))
    below = srgb_to_linear(backdrop_color) * backdrop_alpha
    change = srgb_to_linear(composite_color) * composite_alpha - below
    # Raise the opacity until the color that makes this change is within 0..1. Over transparency, the opacity is fixed.
    new_alpha = torch.maximum(alpha, compute_required_alpha(below, change) * backdrop_alpha.floor())
    new_color = linear_to_srgb((below + change / new_alpha.clamp(min=EPSILON)).clamp(0, 1))
    return torch.cat([new_color, new_alpha], dim=-1)


def _convert_layer_in_place(layer: CroppedLayer, background: Tensor, lower_layers: list[CroppedLayer]) -> None:
    """Convert the translucent pixels of `layer` to linear blending. Elsewhere the two kinds of blending agree."""
    for tile in find_tiles(layer.pixels[..., 3]):
        pixels = layer.pixels[tile.slices]
        indices = pixels[..., 3].frac().flatten().nonzero()[:, 0]
        if not len(indices):
            continue
        box = tile.shift_by(layer.box.top, layer.box.left)
        backdrop = _select_pixels(background[box.slices], indices)
        for lower in lower_layers:
            overlay = _select_pixels(copy_to_box(lower.pixels, lower.box, box), indices)
            composite_over(backdrop, Patch(Box.from_image(overlay), overlay[..., :3], overlay[..., 3]))
        converted = convert_to_linear_blending(_select_pixels(pixels, indices), to_planar(to_rgba(backdrop)))
        pixels[indices // tile.width, indices % tile.width] = converted[0]


def _select_pixels(pixels: Tensor, indices: Tensor) -> Tensor:
    """The pixels [1,N,C] of `pixels` [h,w,C] at the flat `indices` [N]."""
    return to_planar(pixels.flatten(0, 1).index_select(0, indices)[None])


def create_layers_document(edit: Edit) -> dict[str, Any]:
    """The host's LAYERS value. Each upper layer is cropped to its visible pixels, and an empty one is left out."""
    background, upper_layers = edit.split_into_layers()
    visible_layers = {}
    for name, (box, pixels) in zip(LAYER_NAMES[1:], upper_layers, strict=True):
        bounds = box if box.is_empty else Box.from_mask(pixels[..., 3])
        if not bounds.is_empty:
            visible_layers[name] = CroppedLayer(bounds.shift_by(box.top, box.left), pixels[bounds.slices])
    # From the top down, because each conversion reads the unconverted layers below it.
    unconverted = list(visible_layers.values())
    while unconverted:
        _convert_layer_in_place(unconverted.pop(), background, unconverted)
    layers = [(LAYER_NAMES[0], (Box.from_image(background), background)), *visible_layers.items()]
    items = [
        {
            "type": "raster",
            "name": name,
            "image": to_output_device(pixels[None]),
            "x": box.left,
            "y": box.top,
            "z_index": z_index,
        }
        for z_index, (name, (box, pixels)) in enumerate(layers)
    ]
    return {"version": LAYERS_VERSION, "canvas": (background.shape[1], background.shape[0]), "layers": items}


def create_object_outputs(edits: list[Edit]) -> list[Any]:
    batches = stack_outputs((edit.base, edit.effects.colour, edit.effects.alpha) for edit in edits)
    return [*batches, [create_layers_document(edit) for edit in edits]]


def report_lighting(edits: list[Edit]) -> dict[str, list[Any]]:
    """UI output: each item's lighting controls, with the automatic ones resolved. Empty where nothing was cast."""
    return {"lighting": [edit.controls for edit in edits]}
