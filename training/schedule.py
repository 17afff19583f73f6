"""The length of a run, its learning rate, and the examples that each process receives."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A run ends after `steps` optimizer steps or `minutes` of wall-clock time, whichever comes first.

    The learning rate is a function of the step and the elapsed time, so a checkpoint needs no scheduler state.
    """

    steps: int | None = None
    minutes: float | None = None  # includes set-up, compilation and the time before a resume
    batch_size: int  # examples per optimizer step, over all processes
    micro_batch_size: int  # maximum number of examples in one forward pass
    learning_rate: float
    warmup_steps: int = 0
    cooldown_fraction: float = 0.0  # final fraction of the run, over which the learning rate decays linearly to 0

    def __post_init__(self) -> None:
        if self.steps is None and self.minutes is None:
            raise ValueError("a schedule needs steps or minutes, got None for both")
        for name in ("steps", "minutes", "batch_size", "micro_batch_size"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, got {value}")

    def get_progress(self, step: int, elapsed_seconds: float) -> float:
        """The completed fraction of the run, in [0, 1]."""
        step_progress = 0.0 if self.steps is None else step / self.steps
        time_progress = 0.0 if self.minutes is None else elapsed_seconds / (60 * self.minutes)
        return min(1.0, max(step_progress, time_progress))

    def get_learning_rate(self, step: int, elapsed_seconds: float = 0.0) -> float:
        """The learning rate of the update that follows `step` completed steps."""
        factor = min(1.0, (step + 1) / (self.warmup_steps + 1))
        if self.cooldown_fraction:
            factor = min(factor, (1 - self.get_progress(step, elapsed_seconds)) / self.cooldown_fraction)
        return self.learning_rate * factor

    def get_local_batch_size(self, process_count: int) -> int:
        """The number of examples that one process receives in a step."""
        if self.batch_size % process_count:
            next_multiple = process_count * math.ceil(self.batch_size / process_count)
            raise ValueError(
                f"batch size {self.batch_size} is not divisible by the process count, {process_count}. "
                f"Pass a multiple, such as --batch {next_multiple}."
            )
        return self.batch_size // process_count

    def get_micro_batch_sizes(self, process_count: int) -> list[int]:
        """The sizes of the forward passes that each process accumulates in a step."""
        local_size = self.get_local_batch_size(process_count)
        return [min(self.micro_batch_size, local_size - start) for start in range(0, local_size, self.micro_batch_size)]

    def iterate_micro_batches(self, start_step: int, process_index: int, process_count: int) -> Iterator[range]:
        """The global example indices of one process's micro-batches, from `start_step` onwards."""
        sizes = self.get_micro_batch_sizes(process_count)
        steps = itertools.count(start_step) if self.steps is None else range(start_step, self.steps)
        for step in steps:
            start = step * self.batch_size + process_index * sum(sizes)
            for size in sizes:
                yield range(start, start + size)
                start += size
