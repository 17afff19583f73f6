"""The example images that the templates and the demo use. CREDITS.md, beside the files, has their licences."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "nodes" / "web" / "examples"
SCENE_NAMES = ("hens", "piglet", "fig", "wine", "drum")
CUTOUT_NAMES = ("pail", "teacup", "spray-bottle", "bottle")
RENDERED_NAMES = ("still-life", "glossy-floor", "cutout", "reference")  # saved workflows refer to them
EXAMPLE_NAMES = (*SCENE_NAMES, *CUTOUT_NAMES, "kingfisher", *RENDERED_NAMES)


@dataclass(frozen=True)
class ExampleEdit:
    """An edit of the example `image`. `source` is the cutout or the reference; in a move, `x` and `y` are the shift."""

    image: str
    source: str | None = None
    x: int = 0
    y: int = 0
    scale: float = 1.0
    effects: float | None = None


DEMO_EDITS = {
    "remove": ExampleEdit(image="hens"),
    "insert": ExampleEdit(image="drum", source="pail", x=780, y=200, scale=0.8, effects=2.0),
    "move": ExampleEdit(image="piglet", x=360, y=50),
    "replace": ExampleEdit(image="drum", source="kingfisher"),
}


def get_example_paths(name: str) -> tuple[Path, Path]:
    """The files of an example's image and mask."""
    if name not in EXAMPLE_NAMES:
        raise ValueError(f"example must be one of {', '.join(EXAMPLE_NAMES)}, got {name!r}")
    suffix = "png" if name in RENDERED_NAMES else "jpg"
    return EXAMPLES_DIRECTORY / f"{name}.{suffix}", EXAMPLES_DIRECTORY / f"{name}-mask.png"


def _read_pixels(path: Path) -> Tensor:
    with Image.open(path) as image:
        return torch.tensor(np.asarray(image)) / 255


def load_example(name: str) -> tuple[Tensor, Tensor]:
    """An example's image [H,W,3] and its object's mask [H,W]."""
    image_path, mask_path = get_example_paths(name)
    return _read_pixels(image_path), _read_pixels(mask_path)
