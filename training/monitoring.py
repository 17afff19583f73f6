"""Progress reporting: log lines, TensorBoard scalars and preview images."""

import logging
import math
import statistics
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from .schedule import Schedule
from .trainer import StepResult

logger = logging.getLogger(__name__)


class Monitor:
    """Buffers step results on the device, and reads them in one transfer per log line. For the main process only."""

    def __init__(self, output_directory: Path, schedule: Schedule, start_step: int, elapsed_seconds: float) -> None:
        self.schedule = schedule
        self.pending_results: list[StepResult] = []
        self.last_log_seconds = elapsed_seconds
        # purge_step discards what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(output_directory / "logs"), purge_step=start_step + 1)

    def close(self) -> None:
        self.writer.close()

    def record_step(self, result: StepResult) -> None:
        self.pending_results.append(result)

    def write_log(self, elapsed_seconds: float, metrics: Mapping[str, float]) -> None:
        """Report the steps recorded since the last call, and the loss's current `metrics`."""
        results = self.pending_results
        self.pending_results = []
        losses = torch.stack([result.loss for result in results]).tolist()
        gradient_norms = torch.stack([result.gradient_norm for result in results]).tolist()
        finite_losses = []
        for result, loss, gradient_norm in zip(results, losses, gradient_norms, strict=True):
            self.writer.add_scalar("rate", result.learning_rate, result.step)
            if math.isfinite(loss + gradient_norm):
                finite_losses.append(loss)
                self.writer.add_scalar("loss", loss, result.step)
                self.writer.add_scalar("gradient length", gradient_norm, result.step)

        step = results[-1].step
        for name, value in metrics.items():
            self.writer.add_scalar(f"metrics/{name}", value, step)
        self.writer.flush()

        examples_per_second = len(results) * self.schedule.batch_size / (elapsed_seconds - self.last_log_seconds)
        self.last_log_seconds = elapsed_seconds
        fields = [
            f"step {step} ({self.schedule.get_progress(step, elapsed_seconds):.0%})",
            f"{elapsed_seconds:.0f} s",
            f"{examples_per_second:.1f} examples/s",
            f"lr {results[-1].learning_rate:.2e}",
            f"loss {statistics.fmean(finite_losses or [math.nan]):.5f}",
            f"gradient norm {gradient_norms[-1]:.3g}",
            *(f"{name} {value:.4g}" for name, value in metrics.items()),
        ]
        if len(finite_losses) < len(results):
            fields.append(f"{len(results) - len(finite_losses)} non-finite steps skipped")
        logger.info("%s", " | ".join(fields))

    def log_preview(self, step: int, grid: Tensor) -> None:
        """`grid` is an image [H, W, 3]."""
        self.writer.add_image("previews", grid, step, dataformats="HWC")
