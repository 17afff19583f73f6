"""Times the bundled CrimEdit model on a CPU, on several windows at once and on one at a time. See docs/speed.md."""

import time
from collections.abc import Callable
from functools import partial

import torch
from crimedit import EditPipeline
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.imaging import plan_windows
from crimedit.imaging.examples import load_example
from crimedit.models.serialization import BUNDLED_WEIGHTS
from crimedit.samplers.conditioning import prepare_conditioning
from torch import Tensor

WINDOW_COUNTS = (1, 4, 20)
ROWS_PER_STEP = (2, 1)  # a default removal takes one guided step and one unguided step
TIMESTEP = 999.0
ROUNDS = 3


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(ROUNDS):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return min(durations)


@torch.inference_mode()
def main() -> None:
    backend = DiffusersBackend.from_file(BUNDLED_WEIGHTS["CrimEdit"], device=torch.device("cpu"))
    photo, mask = load_example("still-life")
    (window,) = plan_windows(mask, backend.config.inference.size)
    image = window.cut(photo).movedim(-1, 0)[None]
    conditioning = prepare_conditioning(backend, image, window.cut_mask(mask)[None, None].ceil(), None)
    model_input = torch.cat([conditioning.initial_latent, conditioning.concat_latent], 1)

    def run_model(window_count: int) -> Tensor:
        for row_count in (window_count * rows for rows in ROWS_PER_STEP):
            context, _ = backend.networks.get_task_embeddings(["remove"] * row_count)
            rows = model_input.repeat(row_count, 1, 1, 1)
            output = backend.networks.run_denoiser(rows, torch.full((row_count,), TIMESTEP), context)
        return output.prediction[0]

    edit_seconds = measure_cpu_seconds(partial(EditPipeline.from_backend(backend).remove_object, photo, mask))
    print(f"A whole removal: {1000 * edit_seconds:.0f} ms")
    print("| Windows in a call | Model, ms per window | Largest difference from a single window |\n|---|---|---|")
    for window_count in WINDOW_COUNTS:
        seconds = measure_cpu_seconds(partial(run_model, window_count)) / window_count
        difference = float((run_model(window_count) - run_model(1)).abs().max())
        print(f"| {window_count} | {1000 * seconds:.0f} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
