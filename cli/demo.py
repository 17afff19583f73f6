"""`crimedit demo`: every job on the example photos, and a before-and-after sheet."""

import hashlib
import logging
from argparse import Namespace
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ..image_io import write_image
from ..imaging.examples import DEMO_EDITS, load_example
from ..imaging.image_grid import make_image_grid
from ..pipelines.pipeline import EditPipeline

logger = logging.getLogger(__name__)

CHECKSUM_FILE_NAME = ".crimedit-demo"
"""Lists the SHA-256 of each file that the demo wrote. Only such files are ever replaced."""
SHEET_CELL_WIDTH = 400


def _compute_checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _load_rgba_example(name: str | None) -> Tensor:
    assert name is not None
    image, mask = load_example(name)
    return torch.cat([image, mask[..., None]], dim=2)


def _load_inputs() -> dict[str, Tensor]:
    """Return the demo's inputs by file stem. `photo` and `mask` are the move's, which the manual's examples use."""
    inputs = {
        "cutout": _load_rgba_example(DEMO_EDITS["insert"].source),
        "reference": _load_rgba_example(DEMO_EDITS["replace"].source),
    }
    for job, edit in DEMO_EDITS.items():
        prefix = "" if edit.image == DEMO_EDITS["move"].image else f"{job}-"
        inputs[f"{prefix}photo"], inputs[f"{prefix}mask"] = load_example(edit.image)
    return inputs


def _run_job(pipeline: EditPipeline, job: str, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the job's photo and its result."""
    edit = DEMO_EDITS[job]
    photo, mask = load_example(edit.image)
    if job == "remove":
        result = pipeline.remove_object(photo, mask)
    elif job == "insert":
        result = pipeline.insert_object(
            photo, inputs["cutout"], x=edit.x, y=edit.y, scale=edit.scale, effects=edit.effects
        )
    elif job == "move":
        result = pipeline.move_object(photo, mask, dx=edit.x, dy=edit.y, scale=edit.scale, effects=edit.effects)
    else:
        result = pipeline.replace_region(photo, mask, inputs["reference"])
    return photo, result.edit.image


def run_command(arguments: Namespace) -> int:
    directory: Path = arguments.out
    inputs = _load_inputs()
    checksum_path = directory / CHECKSUM_FILE_NAME
    known_checksums = checksum_path.read_text(encoding="ascii").split() if checksum_path.exists() else []
    for stem in (*inputs, *DEMO_EDITS, "sheet"):
        path = directory / f"{stem}.png"
        if path.exists() and _compute_checksum(path) not in known_checksums:
            raise ValueError(f"{path} exists and was not written by the demo. Choose another directory, or move it.")
    directory.mkdir(parents=True, exist_ok=True)

    pipeline = EditPipeline.from_pretrained()
    pairs = {job: _run_job(pipeline, job, inputs) for job in tqdm(DEMO_EDITS, "demo", leave=False, disable=None)}
    rows = [
        [(f"{job}: before", before) for job, (before, _) in pairs.items()],
        [("after", after) for _, after in pairs.values()],
    ]
    results = {job: after for job, (_, after) in pairs.items()}
    with checksum_path.open("a", encoding="ascii") as checksum_file:
        for stem, image in (inputs | results | {"sheet": make_image_grid(rows, SHEET_CELL_WIDTH)}).items():
            write_image(directory / f"{stem}.png", image)
            print(_compute_checksum(directory / f"{stem}.png"), file=checksum_file)
    logger.info("Wrote %s, with each job's inputs and result beside it.", directory / "sheet.png")
    return 0
