"""Scores the effect mask, and removal with an inpainter, on counterfactual pairs.

    python benchmarks/effect_masks.py PAIRS [--weights FILE]

Each directory in PAIRS has `photo.png`, the object's `mask.png` and `empty.png`. The true empty photo stands in for an
inpainter's output, so the figures measure what the pipeline lets an inpainter achieve, and not any real model.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from crimedit import EditOptions, EditPipeline
from crimedit.image_io import read_image, read_mask
from crimedit.imaging.filters import sample_grid
from crimedit.imaging.stitching import CropPrediction
from crimedit.pipelines import CropRequest
from crimedit.pipelines.types import InpainterKind
from crimedit.samplers.backend import StepCallback
from scipy import ndimage
from torch import Tensor

MIN_REGION_AREA = 150
CHANGE_THRESHOLD = 0.05


@dataclass(frozen=True)
class TruthInpainter:
    """Returns the window of `empty`: inside the mask only, or all of it, optionally shifted, zoomed and recolored."""

    empty: Tensor
    kind: InpainterKind
    is_distorted: bool = False
    size: int = 512

    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction:
        assert request.window is not None and request.remove_mask is not None
        truth = request.window.crop_image(self.empty)
        if self.kind == "mask":
            return CropPrediction(torch.where(request.remove_mask[..., None] > 0, truth, request.image), "latent")
        if self.is_distorted:
            zoom = 1 / 1.03
            transform = torch.tensor([[[zoom, 0, 2 * 12 / self.size], [0, zoom, -2 * 8 / self.size]]])
            grid = F.affine_grid(transform, [1, 3, self.size, self.size], align_corners=False)[0]
            truth = sample_grid(truth, grid, "bicubic", "border").clamp(0, 1) ** 1.08 * torch.tensor([1.0, 0.97, 0.93])
        return CropPrediction(truth, "latent")


def find_true_effects(photo: Tensor, empty: Tensor, is_object: Tensor) -> Tensor:
    """The changed pixels [H,W] that connect to the object, without the object and a 3 px rim."""
    difference = ndimage.gaussian_filter((photo - empty).numpy(), (1.5, 1.5, 0))
    is_changed = np.abs(difference - np.median(difference[~is_object.numpy()], 0)).max(-1) > CHANGE_THRESHOLD
    is_near_object = ndimage.binary_dilation(is_object.numpy(), iterations=3)
    labels, _ = ndimage.label(is_changed | is_near_object)
    return torch.from_numpy(np.isin(labels, np.unique(labels[is_object.numpy()])) & ~is_near_object)


def score_pair(pipeline: EditPipeline, directory: Path) -> dict[str, float]:
    """The figures of one pair by name. Empty if it has too few effect pixels to score."""
    photo = read_image(directory / "photo.png").pixels[..., :3]
    empty = read_image(directory / "empty.png").pixels[..., :3]
    mask = read_mask(directory / "mask.png")
    is_effect = find_true_effects(photo, empty, mask > 0.5)
    if is_effect.sum() <= MIN_REGION_AREA:
        return {}
    error = (photo - empty).square().sum(2) * is_effect
    effect_mask = pipeline.detect_effects(photo, mask).effect_mask
    scores = {
        "effect mask: % of squared error covered": float(100 * (error * effect_mask).sum() / error.sum()),
        "effect mask: area over the effects'": float(effect_mask.sum() / is_effect.sum()),
    }
    inpainters = {
        "no inpainter": None,
        "mask model": TruthInpainter(empty, "mask"),
        "instruction model": TruthInpainter(empty, "instruction"),
        "instruction model, distorted": TruthInpainter(empty, "instruction", is_distorted=True),
    }
    for name, inpainter in inpainters.items():
        image = pipeline.remove_object(photo, mask, inpainter=inpainter).image
        scores[f"effects, dB: {name}"] = float(10 * (error.sum() / (image - empty)[is_effect].square().sum()).log10())
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--weights")
    arguments = parser.parse_args()
    pipeline = EditPipeline.from_pretrained(arguments.weights)
    rows = []
    for directory in sorted(path.parent for path in arguments.pairs.glob("*/photo.png")):
        if scores := score_pair(pipeline, directory):
            rows.append(scores)
            print(f"{directory.name:28}", *(f"{value:6.1f}" for value in scores.values()), flush=True)
    if not rows:
        parser.error(f"no directory in {arguments.pairs} holds a pair with visible effects")
    print(f"\n| {len(rows)} pairs | Mean | Median |\n|---|---|---|")
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"| {name} | {statistics.mean(values):.1f} | {statistics.median(values):.1f} |")


if __name__ == "__main__":
    main()
