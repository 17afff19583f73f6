"""The cost of each part of a training step, relative to a bare forward and backward pass.

    python benchmarks/training_loop.py --preset mini --steps 5
    python benchmarks/training_loop.py --preset lora --init sdxl-inpainting --data scenes --batch 4 --steps 10

The options are those of train_crimedit. Read the CPU time on a busy CPU, and the wall time on a GPU.
"""

import itertools
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from crimedit.training.experiment import Experiment
from crimedit.training.loop import TrainingLoop, create_context
from crimedit.training.train_crimedit import parse_arguments

DURATIONS: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # CPU and wall-clock seconds


def read_clocks() -> np.ndarray:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return np.array([time.process_time(), time.perf_counter()])


@contextmanager
def measure_duration(name: str) -> Iterator[None]:
    start = read_clocks()
    yield
    DURATIONS[name] += read_clocks() - start


def main(output_directory: str) -> None:
    config, _ = parse_arguments([*sys.argv[1:], "--out", output_directory])
    if config.schedule.steps is None or config.schedule.steps < 2:
        sys.exit("error: --steps must be at least 2: the first step is not measured")
    torch.set_flush_denormal(True)
    experiment = Experiment(config)
    loop = TrainingLoop(experiment, create_context(experiment), time.monotonic())
    loop.run_directory.start_run(loop.settings)
    trainer = loop.trainer
    batches = experiment.iterate_batches(0, loop.context)
    learning_rate = config.schedule.get_learning_rate(0)
    trainer.run_step(batches, learning_rate)  # compiles and warms up

    step_count = config.schedule.steps - 1
    for _ in range(step_count):
        with measure_duration("data"):
            micro_batches = list(itertools.islice(batches, len(trainer.micro_batch_sizes)))
        with measure_duration("bare"):
            for batch in micro_batches:
                with loop.context.autocast():
                    loss = trainer.loss(batch)
                loss.backward()
            trainer.loss.zero_grad()
        with measure_duration("step"):
            trainer.run_step(iter(micro_batches), learning_rate)
    with measure_duration("checkpoint"):
        loop.save_checkpoint(is_final=False)

    bare = DURATIONS["bare"] / step_count
    rows = {
        "Clipping, optimizer and EMA": DURATIONS["step"] / step_count - bare,
        "Making the batch": DURATIONS["data"] / step_count,
        "One checkpoint": DURATIONS["checkpoint"],
    }
    print(f"Forward and backward on {loop.context.device}: {bare[0]:.3f} s of CPU time, {bare[1]:.3f} s of wall time.")
    print("\n| Part | CPU time | Wall time |\n|---|---|---|")
    for name, seconds in rows.items():
        print(f"| {name} | {seconds[0] / bare[0]:.0%} | {seconds[1] / bare[1]:.0%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(temporary_directory)
