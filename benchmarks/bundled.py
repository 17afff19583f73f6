"""Region PSNR of the bundled weights, through `EditPipeline`, on scenes that training never saw.

See docs/model-card.md.
"""

import argparse
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from crimedit import EditPipeline
from crimedit.image_io import read_image, read_mask, write_image
from crimedit.imaging.image_grid import make_image_grid
from crimedit.models.serialization import BUNDLED_WEIGHTS
from crimedit.training.evaluation.cases import GroundTruth, generate_reference_scene, generate_scene
from crimedit.training.evaluation.edits import evaluate_edit
from crimedit.training.evaluation.regions import RegionPSNR
from torch import Tensor

DEFAULT_SIZES = {"CrimEdit": 256, "GENIE": 192}
GRID_SCENE_COUNT = 10
CELL_WIDTH = 150
type GridColumn = list[tuple[str, Tensor]]


def read_scene(directory: Path) -> GroundTruth:
    image, background, moved = (read_image(directory / f"{name}.png").pixels for name in ("photo", "empty", "moved"))
    shift = json.loads((directory / "move.json").read_text())
    return GroundTruth(
        image=image[..., :3],
        mask=read_mask(directory / "mask.png"),
        background=background[..., :3],
        moved_image=moved[..., :3],
        shift=(shift["dx"], shift["dy"]),
    )


def score_crimedit(pipeline: EditPipeline, scenes: Iterable[GroundTruth], region_psnr: RegionPSNR) -> list[GridColumn]:
    columns = []
    for scene in scenes:
        outcomes = {job: evaluate_edit(job, scene, pipeline, region_psnr) for job in ("remove", "insert", "move")}
        columns.append([("photo", scene.image), *((job, outcome.result) for job, outcome in outcomes.items())])
    return columns


def score_genie(pipeline: EditPipeline, scenes: list[GroundTruth], region_psnr: RegionPSNR) -> list[GridColumn]:
    """Gains are over a flat fill with the object's true mean color, which is the best possible flat fill."""
    columns = []
    for index, scene in enumerate(scenes):
        region = scene.mask > 0.5
        flat_fill = scene.image[region].mean(0).expand_as(scene.image)
        mismatched_scene = replace(scene, reference=scenes[index - 1].reference)
        matched = evaluate_edit("replace", scene, pipeline, RegionPSNR(), seed=index)
        mismatched = evaluate_edit("replace", mismatched_scene, pipeline, RegionPSNR(), seed=index)
        results = {"right reference": matched.result, "another reference": mismatched.result, "flat fill": flat_fill}
        for name, result in results.items():
            region_psnr.add_errors(name, region, flat_fill, result, scene.image)
        assert scene.reference is not None
        columns.append([("reference", scene.reference), ("result", matched.result), ("truth", scene.image)])
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=list(BUNDLED_WEIGHTS))
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--split", choices=["held-out", "tuning"], default="held-out")
    parser.add_argument("--count", type=int, default=100, help="number of generated scenes")
    parser.add_argument("--size", type=int, help=f"side of the generated scenes (default: {DEFAULT_SIZES})")
    parser.add_argument("--scenes", type=Path, help="CrimEdit: directories of {photo,mask,empty,moved}.png, move.json")
    parser.add_argument("--sheet", type=Path, help="write the first scenes as an image grid")
    arguments = parser.parse_args()

    pipeline = EditPipeline.from_pretrained(arguments.weights)
    size = arguments.size or DEFAULT_SIZES[arguments.kind]
    region_psnr = RegionPSNR()
    if arguments.kind == "GENIE":
        scenes = [generate_reference_scene(arguments.split, index, size) for index in range(arguments.count)]
        columns = score_genie(pipeline, scenes, region_psnr)
    elif arguments.scenes:
        directories = sorted(path for path in arguments.scenes.iterdir() if path.is_dir())
        columns = score_crimedit(pipeline, map(read_scene, directories), region_psnr)
    else:
        generated = (generate_scene(arguments.split, index, size) for index in range(arguments.count))
        columns = score_crimedit(pipeline, generated, region_psnr)

    for name, gain in region_psnr.get_gains().items():
        print(f"{name}: {region_psnr.get_result_psnr(name):.1f} dB ({gain:+.1f})")
    if arguments.sheet:
        rows = list(zip(*columns[:GRID_SCENE_COUNT], strict=True))
        write_image(arguments.sheet, make_image_grid(rows, CELL_WIDTH))


if __name__ == "__main__":
    main()
