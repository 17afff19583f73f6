"""Measures the CPU time and peak memory of `stitch`, in plain copies of a 12 MP photo, on one thread. Linux only.

python benchmarks/stitch_speed.py PHOTO
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from crimedit.image_io import read_image
from crimedit.imaging import plan_windows, stitch
from crimedit.imaging.filters import resize_image
from crimedit.imaging.stitching import StitchMethod
from measuring import read_memory_bytes, reset_peak_memory
from stitch_cases import composite_vase

OBJECT_HEIGHTS = (200, 2000)
MODEL_SIZES: dict[StitchMethod, int] = {"legacy": 64, "pixel": 256, "latent": 512}
RUN_COUNT = 2


def measure_cost(function: Callable[[], object]) -> tuple[float, int]:
    """Return the smallest CPU time, in seconds, and the largest extra memory, in bytes, of `RUN_COUNT` calls."""
    reset_peak_memory()
    initial_memory = read_memory_bytes("VmRSS")
    durations = []
    for _ in range(RUN_COUNT):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations), read_memory_bytes("VmHWM") - initial_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path, help="it is resized to 4000×3000")
    floor = resize_image(read_image(parser.parse_args().photo).pixels[..., :3], 3000, 4000).clamp(0, 1)
    torch.set_num_threads(1)
    copy_seconds, _ = measure_cost(floor.clone)
    print(f"one copy: {copy_seconds:.3f} s, {floor.nbytes / 1e6:.0f} MB")
    for height in OBJECT_HEIGHTS:
        case = composite_vase(floor, "remove", seed=0, height=height)
        for method, size in MODEL_SIZES.items():
            (window,) = plan_windows(case.mask, size)
            prediction = window.cut(case.expected)
            seconds, peak = measure_cost(partial(stitch, case.image, case.mask, window, prediction, method=method))
            print(
                f"{height} px object, {method} at {size} px: {seconds:.2f} s = {seconds / copy_seconds:.0f} copies, "
                f"memory {peak / floor.nbytes:.1f} copies",
                flush=True,
            )


if __name__ == "__main__":
    main()
