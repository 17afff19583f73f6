"""Prints the figures of docs/product-photography.md: python benchmarks/product.py SCENE_DIRECTORY [WEIGHTS]

SCENE_DIRECTORY is the `test` or `tuning` directory that `product_scenes.py` rendered.
"""

import json
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from crimedit import EditPipeline
from crimedit.image_io import read_image
from crimedit.imaging.filters import gaussian_blur, resize_bilinear
from crimedit.training.evaluation.regions import RegionPSNR, find_effect_region
from torch import Tensor

MIN_DARKENING = 0.1
MAX_ANGLE_ERROR = 30
PACKSHOT_SIDE = 2000


@dataclass
class Scores:
    """One method's results on one group of scenes."""

    psnr: RegionPSNR = field(default_factory=RegionPSNR)
    overlaps: list[float] = field(default_factory=list)
    angle_errors: list[float] = field(default_factory=list)

    def add_result(self, result: Tensor, photo: Tensor, empty: Tensor, mask: Tensor) -> None:
        self.psnr.add_errors("effects", find_effect_region(photo, empty, mask), empty, result, photo)
        self.psnr.add_errors("outside", mask == 0, empty, result, photo)
        actual, expected = (find_darkened_region(image, empty, mask) for image in (result, photo))
        self.overlaps.append(float((actual & expected).sum() / (actual | expected).sum()))

    def format_cells(self) -> str:
        gains = self.psnr.get_gains()
        correct_count = sum(error <= MAX_ANGLE_ERROR for error in self.angle_errors)
        direction = f"{correct_count} of {len(self.angle_errors)}" if self.angle_errors else ""
        overlap = statistics.mean(self.overlaps)
        return f"{gains['effects']:.1f} dB | {gains['outside']:.1f} dB | {overlap:.2f} | {direction}"


def find_darkened_region(image: Tensor, empty: Tensor, mask: Tensor) -> Tensor:
    """The pixels outside `mask` that are darker than in `empty`, after a blur against the renderer's noise."""
    darkening = (1 - image.mean(2) / empty.mean(2).clamp(min=0.01)) * (mask == 0)
    return (gaussian_blur(darkening, 0.8) > MIN_DARKENING) & (mask == 0)


def load_scene(directory: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The photo, the empty scene, the product's mask and the neighbour's."""
    photo, empty, mask, neighbor = (
        read_image(directory / f"{name}.png").pixels for name in ("photo", "empty", "mask", "neighbor")
    )
    return photo, empty, mask[..., 0], neighbor[..., 0]


def print_quality(pipeline: EditPipeline, directories: list[Path]) -> None:
    scores: dict[str, Scores] = defaultdict(Scores)
    for directory in directories:
        photo, empty, mask, neighbor = load_scene(directory)
        lighting = json.loads((directory / "lighting.json").read_text())
        methods: dict[str, dict[str, Any]] = {
            "true light": lighting,
            "match_shadow": {"match_shadow": neighbor},
            "auto": {},
            "painted": {"new_effects": "painted"},
        }
        for method, options in methods.items():
            edit = pipeline.insert_object(empty, photo, cutout_mask=mask, mask_marks="object", **options).edit
            groups = [method]
            if options is lighting:
                groups.append(f"{method}, {'glossy' if lighting['reflection'] else 'matt'} floor")
                groups.append(f"{method}, {directory.name.rpartition('-')[2]} light")
            elif edit.controls:
                difference = edit.controls["shadow_angle"] - lighting["shadow_angle"]
                scores[method].angle_errors.append(abs((difference + 180) % 360 - 180))
            for group in groups:
                scores[group].add_result(edit.image, photo, empty, mask)
    print("| Light | Gain on the effects | Gain outside the object | IoU | Direction within 30° |")
    print("|---|---|---|---|---|")
    for group in sorted(scores):
        print(f"| {group} | {scores[group].format_cells()} |")


def print_speed(pipeline: EditPipeline, directory: Path) -> None:
    """Time a packshot on white, whose product spans 70% of the frame."""
    photo, _, mask, _ = load_scene(directory)
    cutout = resize_bilinear(torch.cat([photo, mask[..., None]], 2), *(6 * length for length in mask.shape))
    backdrop = torch.ones(PACKSHOT_SIDE, PACKSHOT_SIDE, 3)
    variants: list[dict[str, Any]] = [{}, {"shadow_softness": 0.02, "shadow_length": 1}, {"reflection": 0.3}]
    for options in variants:
        timings = []
        for _ in range(3):
            start = (time.perf_counter(), time.process_time())
            pipeline.insert_object(backdrop, cutout, fit=0.7, anchor="center", **options)
            timings.append((time.perf_counter() - start[0], time.process_time() - start[1]))
        wall, cpu = map(statistics.median, zip(*timings, strict=True))
        print(f"4 MP packshot, {options or 'auto'}: {wall:.2f} s, {cpu:.2f} s of CPU")


if __name__ == "__main__":
    scene_directories = sorted(path.parent for path in Path(sys.argv[1]).glob("*/lighting.json"))
    edit_pipeline = EditPipeline.from_pretrained(*sys.argv[2:], device="cpu")
    print_speed(edit_pipeline, scene_directories[0])
    print_quality(edit_pipeline, scene_directories)
