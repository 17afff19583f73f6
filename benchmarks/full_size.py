"""Runs the full-size models, on random weights, through ComfyUI's API on a GPU. See docs/speed.md."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from crimedit.models.serialization import save_weights
from measuring import add_comfyui_to_path
from recipes import CONFIGS, make_random_weights

TEMPLATES = {
    "crimedit": ["remove", "insert", "move"],
    "osor": ["osor-remove"],
    "genie": ["replace"],
    "mimicbrush": ["mimicbrush"],
}
MAX_BLACK_FRACTION = 0.01


def time_graph(server: Any, graph: dict[str, Any], **inputs: Any) -> float:
    """Return the seconds from queueing to the saved image, with `inputs` set on each node that has them."""
    for node in graph.values():
        node["inputs"] |= {name: value for name, value in inputs.items() if name in node["inputs"]}
    start_time = time.perf_counter()
    [image] = server.run_and_get_images(graph)
    if (image.amax(2) == 0).float().mean() > MAX_BLACK_FRACTION:
        raise ValueError("The image has a black area, which is how ComfyUI saves an overflow.")
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to ComfyUI.")
    parser.add_argument("models", nargs="+", choices=list(CONFIGS))
    arguments, host_arguments = parser.parse_known_args()
    comfyui_directory = add_comfyui_to_path()
    from comfyui_server import load_api_workflow, start_server

    print("| Model | Template | First run | Next run | `fast` |", flush=True)
    with tempfile.TemporaryDirectory() as base, start_server(comfyui_directory, Path(base), host_arguments) as server:
        for model in arguments.models:
            path = server.models_directory / "crimedit" / f"{model}.safetensors"
            save_weights(make_random_weights(CONFIGS[model], torch.float16, torch.device("cpu")), path)
            for template in TEMPLATES[model]:
                durations = [
                    time_graph(server, load_api_workflow(template), weights=path.name, seed=seed, fast=fast)
                    for seed, fast in enumerate((False, False, True))
                ]
                print(f"| {model} | {template} |", " | ".join(f"{each:.1f}" for each in durations), "|", flush=True)
            path.unlink()


if __name__ == "__main__":
    main()
