"""Scores replace_region on photographs, for docs/replace.md.

    python benchmarks/replacement.py pairs DIRECTORY [--baseline NAME]
    python benchmarks/replacement.py shading DIRECTORY

DIRECTORY has one subdirectory per case, with photo.png and mask.png. For `pairs`, reference.png shows the masked
subject in another photograph, with transparency around it. For `shading`, the masked garment is of one plain color.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from crimedit import EditPipeline
from crimedit.image_io import read_image, read_mask, write_image
from crimedit.imaging import Box
from crimedit.imaging.color import to_log
from crimedit.imaging.filters import dilate_square, resize_bilinear
from PIL import Image, ImageDraw
from torch import Tensor
from transformers import AutoModel

DINO_NAME = "facebook/dinov2-small"
DINO_SIDE = 224
PATCH_SIDE = 14
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])
OUTLINE_MARGIN = 4
LOGO_INKS = {"black": (0.05, 0.05, 0.05), "white": (0.97, 0.97, 0.97), "red": (0.8, 0.1, 0.1)}


@torch.inference_mode()
def compute_similarities(model: torch.nn.Module, truth: Tensor, results: list[Tensor], mask: Tensor) -> Tensor:
    """Return two cosine similarities [N,2] to `truth`: of the mask's box as a whole, and of the patches in the mask."""
    slices = Box.from_mask(mask, 0.5).slices
    crops = torch.stack([resize_bilinear(image[slices], DINO_SIDE, DINO_SIDE) for image in (truth, *results)])
    tokens = model(pixel_values=((crops - IMAGENET_MEAN) / IMAGENET_STD).movedim(-1, 1)).last_hidden_state
    similarities = F.cosine_similarity(tokens[1:], tokens[:1], dim=2)
    is_masked = resize_bilinear(mask[slices], DINO_SIDE // PATCH_SIDE, DINO_SIDE // PATCH_SIDE).flatten() > 0.5
    return torch.stack([similarities[:, 0], similarities[:, 1:][:, is_masked].mean(1)], 1)


def score_pairs(pipeline: EditPipeline, cases: list[Path], baseline_name: str | None) -> None:
    """The baseline is the file `baseline_name` in each case, or else the alignment "model"."""
    model = AutoModel.from_pretrained(DINO_NAME).eval()
    rows = []
    print("case: whole (baseline, auto), patches (baseline, auto)")
    for case in cases:
        truth = read_image(case / "photo.png").pixels
        mask = read_mask(case / "mask.png")
        result = pipeline.replace_region(truth, mask, case / "reference.png").image
        write_image(case / "result.png", result)
        if baseline_name is None:
            baseline = pipeline.replace_region(truth, mask, case / "reference.png", alignment="model").image
        else:
            baseline = read_image(case / baseline_name).pixels
        rows.append(compute_similarities(model, truth, [baseline, result], mask).T)
        print(f"{case.name}: {rows[-1].double().numpy().round(3).tolist()}", flush=True)
    for name, scores in zip(("whole", "patches"), torch.stack(rows).unbind(1), strict=True):
        baseline_mean, mean = scores.mean(0).tolist()
        win_count = int((scores[:, 1] > scores[:, 0]).sum())
        closed_share = (mean - baseline_mean) / (1 - baseline_mean)
        print(f"{name}: {baseline_mean:.3f} -> {mean:.3f}, {closed_share:.0%} of the gap, {win_count}/{len(rows)} wins")


def create_plaid() -> Tensor:
    """Return a pattern whose green channel is constant, so that a result's green channel is its shading alone."""
    stripes = (torch.arange(256) // 16 % 2).float()
    red, blue = torch.meshgrid(0.15 + 0.7 * stripes, 0.15 + 0.7 * stripes, indexing="ij")
    return torch.stack([red, torch.full_like(red, 0.55), blue], 2)


def draw_logo(mask: Tensor) -> Tensor:
    """Return the opacity [H,W] of lettering across the middle of `mask`."""
    box = Box.from_mask(mask, 0.5)
    canvas = Image.new("L", (mask.shape[1], mask.shape[0]))
    ImageDraw.Draw(canvas).text(box.center[::-1], "LOGO", 255, font_size=box.width // 6, anchor="mm", stroke_width=2)
    return torch.from_numpy(np.array(canvas)) / 255 * mask


def score_shading(pipeline: EditPipeline, cases: list[Path]) -> None:
    """Print the shading's correlation with the original's, and the trace of a logo in levels of 255.

    The trace is the change that a logo on the old garment makes to the result: its mean under the letters, less its
    mean in the 6 pixels around them.
    """
    plaid = create_plaid()
    gray = torch.full_like(plaid, 0.55)
    for case in cases:
        photo = read_image(case / "photo.png").pixels
        mask = read_mask(case / "mask.png")
        is_inside = ~dilate_square(mask < 0.5, OUTLINE_MARGIN)
        shading = to_log(photo.mean(2))[is_inside]
        report = f"{case.name}: correlation"
        for alignment in ("model", "auto"):
            green = pipeline.replace_region(photo, mask, plaid, alignment=alignment).image[..., 1]
            report += f" {alignment} {torch.stack([shading, to_log(green)[is_inside]]).corrcoef()[0, 1]:.3f},"
        logo = draw_logo(mask)
        is_beside_logo = dilate_square(logo > 0, 6) & (logo == 0) & is_inside
        expected = pipeline.replace_region(photo, mask, gray).image
        for name, ink in LOGO_INKS.items():
            printed = photo.lerp(torch.tensor(ink).expand_as(photo), logo[..., None])
            change = 255 * (pipeline.replace_region(printed, mask, gray).image - expected).mean(2)
            contrast = 255 * (printed - photo).abs().amax(2)[logo > 0.5].mean()
            trace = (change[logo > 0.5].mean() - change[is_beside_logo].mean()).abs()
            report += f" {name} logo {contrast:.0f} -> {trace:.1f},"
        print(report.rstrip(","), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=["pairs", "shading"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--baseline", metavar="NAME", help="each case's stored result to compare with")
    arguments = parser.parse_args()
    cases = sorted(path.parent for path in arguments.directory.glob("*/photo.png"))
    if not cases:
        parser.error(f"{arguments.directory} has no subdirectory with a photo.png.")
    pipeline = EditPipeline.from_pretrained()
    if arguments.figure == "pairs":
        score_pairs(pipeline, cases, arguments.baseline)
    else:
        score_shading(pipeline, cases)


if __name__ == "__main__":
    main()
