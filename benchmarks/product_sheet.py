"""Draws the sheet of docs/product-photography.md: python benchmarks/product_sheet.py CUTOUTS BACKDROPS SHEET.jpg

CUTOUTS is a directory of cut-outs with transparency, and BACKDROPS one of square photographs of a floor. Every control
is auto, except in the last row, which shows the controls on the first cut-out. Cells are shown at 100%.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from crimedit import EditPipeline
from crimedit.image_io import list_images, read_image, write_image
from crimedit.imaging.filters import resize_bilinear
from torch import Tensor

CELL_SIDE = 240
COLUMN_COUNT = 8
HARD_LIGHT = {"shadow_softness": 0.02, "shadow_length": 0.6}
CONTROL_EXAMPLES: list[dict[str, Any]] = [
    *({**HARD_LIGHT, "shadow_angle": angle} for angle in (45, 135, 225)),
    *({"shadow_angle": 120, "shadow_length": 0.7, "shadow_softness": softness} for softness in (0.15, 0.8)),
    *({"reflection": reflection} for reflection in (0.3, 0.9)),
    {"camera_elevation": 90, "shadow_angle": 135},
]


def render_cell(pipeline: EditPipeline, backdrop: Tensor, cutout: Tensor, foot: float, **options: Any) -> Tensor:
    """`cutout` on `backdrop`, with its foot at the share `foot` of the height."""
    backdrop = resize_bilinear(backdrop, CELL_SIDE, CELL_SIDE)
    return pipeline.insert_object(backdrop, cutout, anchor="foot", x=CELL_SIDE / 2, y=foot * CELL_SIDE, **options).image


def draw_sheet(cutout_directory: Path, backdrop_directory: Path) -> Tensor:
    pipeline = EditPipeline.from_pretrained(device="cpu")
    cutouts = [read_image(path).pixels for path in list_images(cutout_directory)]
    backdrops = [torch.ones(1, 1, 3), *(read_image(path).pixels for path in list_images(backdrop_directory))]
    cells = [render_cell(pipeline, backdrop, cutout, foot=0.8, fit=0.6) for cutout in cutouts for backdrop in backdrops]
    cells += [
        render_cell(pipeline, backdrops[0], cutouts[0], 0.65, fit=0.55, **options) for options in CONTROL_EXAMPLES
    ]
    return torch.cat(
        [torch.cat(cells[start : start + COLUMN_COUNT], 1) for start in range(0, len(cells), COLUMN_COUNT)]
    )


if __name__ == "__main__":
    write_image(Path(sys.argv[3]), draw_sheet(Path(sys.argv[1]), Path(sys.argv[2])), quality=62)
