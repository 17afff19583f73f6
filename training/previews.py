"""Image grids of training examples and of the model's predictions for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..backends.diffusers.backend import DiffusersBackend
from ..backends.diffusers.networks import Networks
from ..imaging.image_grid import make_image_grid
from ..models.atomic import write_atomically
from ..models.config import InferenceConfig, Task
from ..pipelines.editors import CrimEditEditor, GenieEditor
from ..pipelines.types import CropRequest, EditOptions
from ..samplers.conditioning import apply_mask_fill

type Example = dict[str, Any]
MAX_STEPS = 20
CELL_WIDTH = 256
JPEG_QUALITY = 92


class _PreviewBackend(DiffusersBackend):
    """Decodes outside the run's autocast context. A diverging model's NaNs are shown, and do not stop the run."""

    def decode_latents(self, latents: Tensor) -> Tensor:
        with torch.autocast(latents.device.type, enabled=False):  # SDXL's VAE overflows in float16
            return super().decode_latents(latents.float()).nan_to_num()


def _get_task(example: Example) -> Task:
    if "reference" in example:
        return "replace"
    return "insert" if example["insert"] else "remove"


def _get_input_image(example: Example) -> Tensor:
    return example["truth" if "reference" in example else "image"]


def _make_row(example: Example, inference: InferenceConfig) -> list[tuple[str, Tensor]]:
    cells = {
        _get_task(example): apply_mask_fill(_get_input_image(example), example["mask"], inference),
        "mask": example["mask"],
        "reference": example.get("reference"),
        "truth": example["truth"],
    }
    return [(name, cell.expand(3, -1, -1).movedim(0, -1)) for name, cell in cells.items() if cell is not None]


def _make_request(example: Example) -> CropRequest:
    task = _get_task(example)
    mask = example["mask"][0]
    return CropRequest(
        task=task,
        image=_get_input_image(example).movedim(0, -1),
        remove_mask=None if task == "insert" else mask,
        insert_mask=mask if task == "insert" else None,
        reference=example["reference"].movedim(0, -1) if task == "replace" else None,
    )


def render_example_grid(examples: Sequence[Example], inference: InferenceConfig) -> Tensor:
    """An image [H, W, 3] with one row per augmented example, as the model receives it."""
    return make_image_grid([_make_row(example, inference) for example in examples], CELL_WIDTH)


def render_prediction_grid(examples: Sequence[Example], networks: Networks) -> Tensor:
    """The example grid with a column of predictions, always sampled from the same noise."""
    inference = networks.config.inference
    editor_class = GenieEditor if networks.config.genie else CrimEditEditor
    editor = editor_class(_PreviewBackend(networks))
    options = EditOptions(steps=min(MAX_STEPS, len(inference.sigmas) - 1))
    rows = []
    with torch.compiler.set_stance("force_eager"):  # a new batch size would recompile every block
        for example in examples:
            prediction = editor.predict(_make_request(example), options, on_step=lambda done, total: None)
            rows.append([*_make_row(example, inference), ("result", prediction.image)])
    return make_image_grid(rows, CELL_WIDTH)


def write_jpeg(path: Path, image: Tensor) -> None:
    """Write an image [H, W, 3] in 0..1."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = (image.clamp(0, 1) * 255).round().byte().numpy()
    with write_atomically(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, "JPEG", quality=JPEG_QUALITY, subsampling=0)
