"""Times each job through its node, ComfyUI's API and the command line, on the bundled weights. Linux only.

It prints the rows of docs/speed.md, and finds ComfyUI as the tests do.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from crimedit.image_io import read_image, read_mask, write_image
from crimedit.imaging.boxes import Box
from crimedit.imaging.examples import load_example
from crimedit.imaging.filters import resize_bilinear
from crimedit.models.pretrained.install import get_weights_directory
from crimedit.models.segmenter import find_segmenter
from crimedit.pipelines.selection import SelectionPrompt, load_selector
from measuring import add_comfyui_to_path, read_memory_bytes, reset_peak_memory

NODE_IDS = {"remove": "CrimEditRemove", "insert": "CrimEditInsert", "move": "CrimEditMove", "replace": "GenieReplace"}
PROGRAM = Path(sys.executable).with_name("crimedit")
TILE_HEIGHT = 480
TILE_WIDTH = 640
BYTES_PER_FLOAT_PIXEL = 12
POLL_SECONDS = 0.02


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The 640×480 still life, scaled by `zoom` and repeated `tile_counts` times (down, across)."""

    name: str
    zoom: float
    tile_counts: tuple[int, int] = (1, 1)
    masks_every_tile: bool = False
    batch_size: int = 1

    @property
    def pixel_count(self) -> float:
        return TILE_HEIGHT * TILE_WIDTH * self.zoom**2 * self.tile_counts[0] * self.tile_counts[1]

    def write_inputs(self, directory: Path) -> None:
        height, width = round(self.zoom * TILE_HEIGHT), round(self.zoom * TILE_WIDTH)
        photo, mask = (resize_bilinear(values, height, width) for values in load_example("still-life"))
        tiled_mask = mask.repeat(*self.tile_counts)
        if not self.masks_every_tile:
            tiled_mask[height:] = 0
            tiled_mask[:, width:] = 0
        write_image(directory / "photo.jpg", photo.repeat(*self.tile_counts, 1))
        write_image(directory / "mask.png", tiled_mask)
        write_image(directory / "cutout.png", torch.cat([photo, mask[..., None]], 2)[Box.from_mask(mask).slices])
        (directory / "photos").mkdir()
        for index in range(self.batch_size):
            (directory / "photos" / f"{index}.jpg").hardlink_to(directory / "photo.jpg")

    def get_placement(self, job: str) -> dict[str, int]:
        offsets = {"insert": {"x": 150, "y": 150}, "move": {"dx": -210, "dy": 20}}.get(job, {})
        return {name: round(self.zoom * value) for name, value in offsets.items()}


WORKLOADS = [
    Workload(name="0.2 MP", zoom=0.8),
    Workload(name="12 MP", zoom=1.4, tile_counts=(5, 4)),
    Workload(name="12 MP, close-up", zoom=6.25),
    Workload(name="12 MP, 20 objects", zoom=1.4, tile_counts=(5, 4), masks_every_tile=True),
    Workload(name="48 MP", zoom=2.8, tile_counts=(5, 4)),
    Workload(name="10 of 0.2 MP", zoom=0.8, batch_size=10),
    Workload(name="120 MP", zoom=4.42, tile_counts=(5, 4)),
    Workload(name="120 MP, close-up", zoom=19.76),
    Workload(name="199 MP", zoom=5.69, tile_counts=(5, 4)),
]
DEFAULT_WORKLOAD_INDICES = {"node": range(6), "api": [0, 1], "command": [0, 1, 2, 4]}


@cache
def load_node_model(is_genie: bool) -> Sequence[Any]:
    from crimedit.nodes import loaders

    return (loaders.GenieLoader if is_genie else loaders.CrimEditLoader).execute("bundled").args


def time_node(job: str, workload: Workload, directory: Path) -> Cost:
    """With the model loaded and the images in memory. The peak is what the node adds."""
    from crimedit.nodes import editing, placement

    model, vae = load_node_model(job == "replace")
    cutout = read_image(directory / "cutout.png").pixels[None]
    inputs = {"cutout": cutout} if job == "insert" else {"mask": read_mask(directory / "mask.png")[None]}
    if job == "replace":
        inputs["reference"] = cutout
    image = read_image(directory / "photo.jpg").pixels.expand(workload.batch_size, -1, -1, -1)
    node_class = getattr(placement if job in ("insert", "move") else editing, NODE_IDS[job])
    reset_peak_memory()
    initial_bytes = read_memory_bytes("VmRSS")
    start_time = time.perf_counter()
    node_class.execute(model=model, vae=vae, image=image, **inputs, **workload.get_placement(job))
    return Cost(time.perf_counter() - start_time, read_memory_bytes("VmHWM") - initial_bytes)


def time_api(server: Any, job: str, workload: Workload, directory: Path) -> Cost:
    """From queueing to the saved file, with the images not cached."""

    def make_node(class_type: str, **inputs: Any) -> dict[str, Any]:
        return {"class_type": class_type, "inputs": inputs}

    prefix = time.time_ns()
    for name in ("photo.jpg", "mask.png", "cutout.png"):
        server.post("/upload/image", files={"image": (f"{prefix}-{name}", (directory / name).read_bytes())})
    inputs: dict[str, Any] = {"model": ["model", 0], "vae": ["model", 1], "image": ["batch", 0]}
    if source_name := {"insert": "cutout", "replace": "reference"}.get(job):
        inputs |= {source_name: ["cutout", 0], f"{source_name}_mask": ["cutout", 1]}
    if job != "insert":
        inputs["mask"] = ["mask", 0]
    graph = {
        "model": make_node("GenieLoader" if job == "replace" else "CrimEditLoader", weights="bundled"),
        "photo": make_node("LoadImage", image=f"{prefix}-photo.jpg"),
        "batch": make_node("RepeatImageBatch", image=["photo", 0], amount=workload.batch_size),
        "mask": make_node("LoadImageMask", image=f"{prefix}-mask.png", channel="red"),
        "cutout": make_node("LoadImage", image=f"{prefix}-cutout.png"),
        "job": make_node(NODE_IDS[job], **inputs, **workload.get_placement(job)),
        "save": make_node("SaveImage", images=["job", 0], filename_prefix="timed"),
    }
    start_time = time.perf_counter()
    server.run_graph(graph)
    return Cost(time.perf_counter() - start_time)


def time_process(argv: Sequence[str | Path], directory: Path) -> Cost:
    # The peak is polled, because a child's ru_maxrss starts at its parent's.
    start_time = time.perf_counter()
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(argv, cwd=directory, stderr=log) as process:
        while process.poll() is None:
            peak_bytes = read_memory_bytes("VmHWM", process.pid) or peak_bytes
            time.sleep(POLL_SECONDS)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{argv} failed: {log.read()}")
    return Cost(time.perf_counter() - start_time, peak_bytes)


def time_command(job: str, workload: Workload, directory: Path) -> Cost:
    """The whole process, from JPEG to JPEG."""
    photo, output = ("photos", f"{job}-results") if workload.batch_size > 1 else ("photo.jpg", "out.jpg")
    inputs = {"insert": ["cutout.png"], "replace": ["mask.png", "cutout.png"]}.get(job, ["mask.png"])
    options = [f"--{name}={value}" for name, value in workload.get_placement(job).items()]
    return time_process([PROGRAM, job, photo, *inputs, "-o", output, *options], directory)


def print_command_ratios(removals: dict[Workload, Cost], directory: Path) -> None:
    """Print the smallest removal's time beside `import torch`, and each larger removal's additional memory."""
    if WORKLOADS[0] not in removals:
        return
    smallest = removals.pop(WORKLOADS[0])
    torch_seconds = time_process([sys.executable, "-c", "import torch"], directory).seconds
    print(f"| Removal at 0.2 MP, in bare imports of torch | {smallest.seconds / torch_seconds:.1f} |")
    for workload, cost in removals.items():
        copy_count = (cost.peak_bytes - smallest.peak_bytes) / (workload.pixel_count * BYTES_PER_FLOAT_PIXEL)
        print(f"| Memory added at {workload.name}, in float copies | {copy_count:.1f} |")


def print_other_commands(directory: Path) -> None:
    write_image(directory / "white.png", torch.ones(2000, 2000, 3))
    commands = {
        "`effect-mask` at 12 MP": "effect-mask photo.jpg mask.png -o effects.png",
        "A 4 MP packshot": "insert white.png cutout.png --reflection 0.3 -o packshot.png",
        "The same with a PSD": "insert white.png cutout.png --reflection 0.3 -o packshot.png --layers layers.psd",
    }
    has_segmenter = find_segmenter([get_weights_directory()]) is not None
    if has_segmenter:
        commands["`select` at 12 MP"] = "select photo.jpg --point 450,450 -o selected.png"
    for name, command in commands.items():
        print(f"| {name}, seconds | {time_process([PROGRAM, *command.split()], directory).seconds:.1f} |", flush=True)
    if has_segmenter:
        selector = load_selector([get_weights_directory()])
        image = read_image(directory / "photo.jpg").pixels
        for name in ("first", "further"):
            start_time = time.perf_counter()
            selector.select_object(image, SelectionPrompt(points=((450, 450),)))
            print(f"| A {name} click at 12 MP in Python, seconds | {time.perf_counter() - start_time:.2f} |")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interfaces", nargs="+", choices=list(DEFAULT_WORKLOAD_INDICES))
    parser.add_argument("--loads", type=int, nargs="+", choices=range(len(WORKLOADS)), help="indices of WORKLOADS")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        @cache
        def prepare_directory(workload: Workload) -> Path:
            directory = root / str(WORKLOADS.index(workload))
            directory.mkdir()
            workload.write_inputs(directory)
            return directory

        timers: dict[str, Callable[[str, Workload, Path], Cost]] = {"node": time_node, "command": time_command}
        if set(arguments.interfaces) != {"command"}:
            comfyui_directory = add_comfyui_to_path()
        if "api" in arguments.interfaces:
            from comfyui_server import start_server

            timers["api"] = partial(time_api, stack.enter_context(start_server(comfyui_directory, root / "comfyui")))

        removals = {}
        print("| Through | Photo | Remove | Insert | Move | Replace | Peak GB |\n|---|---|---|---|---|---|---|")
        for interface in arguments.interfaces:
            for job in ("remove",) if interface == "command" else ("remove", "replace"):  # warm-up
                timers[interface](job, WORKLOADS[0], prepare_directory(WORKLOADS[0]))
            for index in arguments.loads or DEFAULT_WORKLOAD_INDICES[interface]:
                workload = WORKLOADS[index]
                costs = [timers[interface](job, workload, prepare_directory(workload)) for job in NODE_IDS]
                peak_bytes = max(cost.peak_bytes for cost in costs)
                cells = [*(f"{cost.seconds:.1f}" for cost in costs), f"{peak_bytes / 1e9:.1f}" if peak_bytes else ""]
                print(f"| {interface} | {workload.name} | {' | '.join(cells)} |", flush=True)
                if interface == "command" and workload.batch_size == 1:
                    removals[workload] = costs[0]
        if "command" in arguments.interfaces:
            print("\n| On the command line | |\n|---|---|")
            print_command_ratios(removals, root)
            print_other_commands(prepare_directory(WORKLOADS[1]))


if __name__ == "__main__":
    main()
