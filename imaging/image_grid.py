"""Grids of captioned images."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from .validation import normalize_image

CELL_GAP = 4


def make_image_grid(rows: Sequence[Sequence[tuple[str, Tensor]]], cell_width: int) -> Tensor:
    """Lay out rows of (caption, image [H,W,C] or mask [H,W]) as one image. Cells have the first image's aspect."""
    first_image = rows[0][0][1]
    cell_height = round(cell_width * first_image.shape[0] / first_image.shape[1])
    grid_width = max(map(len, rows)) * (cell_width + CELL_GAP) - CELL_GAP
    grid_height = len(rows) * (cell_height + CELL_GAP) - CELL_GAP
    grid = Image.new("RGB", (grid_width, grid_height), "white")
    draw = ImageDraw.Draw(grid)
    for row_index, row in enumerate(rows):
        for column_index, (caption, image) in enumerate(row):
            left = column_index * (cell_width + CELL_GAP)
            top = row_index * (cell_height + CELL_GAP)
            pixels = (normalize_image(image)[..., :3].clamp(0, 1) * 255).round().byte().contiguous().cpu().numpy()
            grid.paste(ImageOps.pad(Image.fromarray(pixels), (cell_width, cell_height), color="white"), (left, top))
            draw.text(
                (left + 6, top + 4),
                caption,
                fill="white",
                font_size=max(11, cell_width // 22),
                stroke_width=2,
                stroke_fill="black",
            )
    return torch.tensor(np.asarray(grid)) / 255
