"""Measures the stitch with a perfect model: the true crop itself or, with --vae, its round trip with a color drift.

python benchmarks/stitch.py PHOTO_DIRECTORY [--vae] [--output-directory DIRECTORY]
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from crimedit.image_io import list_images, read_image, write_image
from crimedit.imaging import Box, Window, plan_windows, stitch
from crimedit.imaging.stitching import StitchMethod
from stitch_cases import StitchCase, composite_vase
from torch import Tensor

VAE_REPOSITORY = "stabilityai/sdxl-vae"
MIN_PIXEL_COUNT = 6e6


@cache
def load_vae() -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(VAE_REPOSITORY).to("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def simulate_latent_model(image: Tensor) -> Tensor:
    """Encode and decode `image` [n,n,3], and add the lower contrast, color cast and slope of an inpainting model."""
    vae = load_vae()
    decoded = vae((2 * image - 1).permute(2, 0, 1)[None].to(vae.device)).sample[0].permute(1, 2, 0).cpu() / 2 + 0.5
    slope = torch.linspace(-0.005, 0.005, len(image))[:, None]
    return (decoded * 0.98 + torch.tensor([0.015, 0.005, 0.0]) + slope).clamp(0, 1)


def generate_cases(directory: Path, count: int) -> Iterator[tuple[str, str, StitchCase]]:
    """Yield (group, name, case) for the first `count` photographs of 6 MP or more, by name."""
    floors = ((path.stem, read_image(path).pixels[..., :3]) for path in list_images(directory))
    large_floors = ((name, floor) for name, floor in floors if floor[..., 0].numel() >= MIN_PIXEL_COUNT)
    for seed, (name, floor) in enumerate(islice(large_floors, count)):
        yield "shadow", name, composite_vase(floor, "remove", seed)
        yield "shadow", name, composite_vase(floor, "insert", seed)
        yield "reflection", name, composite_vase(floor, "remove", seed, has_reflection=True)


def measure_case(
    case: StitchCase, window: Window, prediction: Tensor, method: StitchMethod
) -> tuple[dict[str, float], Tensor]:
    """Return the PSNR on the effects, and a strip of the input, the pasted prediction, the stitch and the truth."""
    is_removal = case.task == "remove"
    mask, inserted = (case.mask, None) if is_removal else (None, case.mask)
    stitched = stitch(case.image, mask, window, prediction, inserted=inserted, method=method).image
    effects = case.find_effects()
    box = Box.from_mask((effects | (case.mask > 0)).float()).expand_by(60) & window.visible
    is_pasted = (effects | (case.mask > 0) & is_removal)[box.slices][..., None]
    images = {
        "untouched": case.image[box.slices],
        "pasted": torch.where(is_pasted, window.upsample_to_image(prediction, box).clamp(0, 1), case.image[box.slices]),
        "stitched": stitched[box.slices],
    }
    expected = case.expected[box.slices]
    errors = {name: (image - expected)[effects[box.slices]].square().mean() for name, image in images.items()}
    return {name: float(-10 * error.log10()) for name, error in errors.items()}, torch.cat(
        [*images.values(), expected], 1
    )


def print_row(label: str, figures: dict[str, float]) -> None:
    print(f"{label:48}", *(f"{name} {value:5.1f} " for name, value in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo_directory", type=Path)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--vae", action="store_true", help="measure the latent method instead of the pixel method")
    parser.add_argument("--output-directory", type=Path, help="write input, paste, stitch and truth side by side")
    args = parser.parse_args()

    groups = defaultdict(list)
    for group, name, case in generate_cases(args.photo_directory, args.count):
        (window,) = plan_windows(case.mask, args.size)
        prediction = window.cut(case.expected)
        if args.vae:
            prediction = simulate_latent_model(prediction)
        figures, strip = measure_case(case, window, prediction, method="latent" if args.vae else "pixel")
        groups[f"{group} {case.task}"].append(figures)
        print_row(f"{group} {case.task} {name[:24]}", figures)
        if args.output_directory:
            args.output_directory.mkdir(parents=True, exist_ok=True)
            write_image(args.output_directory / f"{group}-{case.task}-{name}.png", strip)
    for label, rows in groups.items():
        print_row(f"MEAN of {len(rows)}: {label}", {name: mean(row[name] for row in rows) for name in rows[0]})


if __name__ == "__main__":
    main()
