"""The training loop of every preset."""

import gc
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from ..models.serialization import save_weights
from .config import TrainingConfig
from .distributed import DistributedContext, unshard_parameters
from .experiment import Experiment
from .export import export_weights
from .initialization import cast_parameters
from .monitoring import Monitor
from .trainer import Trainer

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 15
MAX_CONSECUTIVE_SKIPS = 25  # float16 needs up to 16 steps to find its loss scale
RECOMPILE_LIMIT = 64
DIVERGENCE_HINT = "The last checkpoint is unchanged: add --resume with a lower --lr, or --precision bf16 or fp32."


class TrainingLoop:
    """Construction builds the model and restores the checkpoint. `start_time` is a value of `time.monotonic`."""

    def __init__(self, experiment: Experiment, context: DistributedContext, start_time: float) -> None:
        self.experiment = experiment
        self.config = experiment.config
        self.context = context
        self.start_time = start_time
        self.run_directory = experiment.run_directory
        self.settings = experiment.get_settings(context.precision)
        self.monitor: Monitor | None = None

        checkpoint = self.run_directory.load_checkpoint()
        if checkpoint:
            self.run_directory.validate_resume(checkpoint, self.settings)
        self.networks, self.initial_weights = experiment.build_networks()
        self.trainer = Trainer(self._build_loss(), experiment.schedule, self.config.optimizer, context)
        if checkpoint:
            self.trainer.load_state_dict(checkpoint)
            self.start_time -= checkpoint["elapsed_seconds"]
            logger.info("Resuming after step %d.", self.trainer.step)

    def _build_loss(self) -> Any:
        is_cuda = self.context.device.type == "cuda"
        cast_parameters(self.networks, self.context.dtype)
        if is_cuda and self.experiment.is_pixel_unet:
            torch.backends.cudnn.benchmark = True
            self.networks.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        loss: Any = self.experiment.build_loss(self.networks)
        if is_cuda and self.config.compile_modules:
            # Blocks of one class share a cache with an entry per shape. Past the limit they would run uncompiled.
            torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
            loss.compile_modules()
        return loss

    def get_elapsed_seconds(self) -> float:
        """Equal in all processes, so that they make the same decisions."""
        return self.context.broadcast_float(time.monotonic() - self.start_time)

    def _write_log(self) -> None:
        skip_count = int(self.trainer.consecutive_skip_count)  # waits for the device, so the clock is read after it
        metrics = self.trainer.loss.get_metrics()
        if self.monitor:
            self.monitor.write_log(time.monotonic() - self.start_time, metrics)
        if skip_count >= MAX_CONSECUTIVE_SKIPS:
            raise ValueError(
                f"training diverged: the {skip_count} steps up to step {self.trainer.step} had a non-finite loss or "
                f"gradient. {DIVERGENCE_HINT}"
            )

    def save_checkpoint(self, *, is_final: bool) -> Mapping[str, Tensor]:
        """Returns the tensors to export, which under FSDP are empty in all processes but the main one."""
        if is_final and int(self.trainer.consecutive_skip_count) == self.trainer.step:
            raise ValueError(f"all {self.trainer.step} steps had a non-finite loss or gradient. {DIVERGENCE_HINT}")
        if not (self.context.is_main_process or self.context.is_sharded):
            return {}
        state = self.trainer.state_dict()
        exported = state["ema"] or state["weights"]
        if not self.context.is_main_process:
            return {}
        for name, tensor in state["weights"].items():
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise ValueError(f"training diverged: {name} is not finite at step {state['step']}. {DIVERGENCE_HINT}")
        if not is_final:
            snapshot = export_weights(self.initial_weights, exported)
            save_weights(snapshot, self.run_directory.snapshot_path, quantize=self.config.quantize)
        elapsed_seconds = time.monotonic() - self.start_time
        self.run_directory.save_checkpoint({**state, "elapsed_seconds": elapsed_seconds, "settings": self.settings})
        return exported

    def _write_previews(self) -> None:
        if not self.config.preview_count or not (self.context.is_main_process or self.context.is_sharded):
            return

        from .previews import render_prediction_grid, write_jpeg

        examples = self.experiment.build_examples(record_skipped=False)
        preview_examples = [examples[index] for index in range(self.config.preview_count)]
        with self.trainer.use_averaged_weights(), unshard_parameters(self.trainer.model), self.context.autocast():
            grid = render_prediction_grid(preview_examples, self.networks)
        if self.monitor:
            self.monitor.log_preview(self.trainer.step, grid)
            write_jpeg(self.run_directory.path / "previews" / f"step-{self.trainer.step:06}.jpg", grid)

    def _is_checkpoint_due(self, seconds_since_checkpoint: float) -> bool:
        steps = self.config.save_every_steps
        minutes = self.config.save_every_minutes
        return bool(
            (steps and self.trainer.step % steps == 0) or (minutes and seconds_since_checkpoint >= 60 * minutes)
        )

    def _run_steps(self) -> None:
        schedule = self.experiment.schedule
        trainer = self.trainer
        batches = self.experiment.iterate_batches(trainer.step, self.context)
        elapsed_seconds = self.get_elapsed_seconds()
        last_checkpoint_seconds = elapsed_seconds
        next_log_seconds = 0.0  # the first step is logged, which shows the duration of set-up and compilation
        is_finished = schedule.get_progress(trainer.step, elapsed_seconds) >= 1
        if is_finished and trainer.step == 0:
            raise ValueError(f"--minutes is {schedule.minutes}, and set-up alone took {elapsed_seconds:.0f} s")

        while not is_finished:
            result = trainer.run_step(batches, schedule.get_learning_rate(trainer.step, elapsed_seconds))
            if self.monitor:
                self.monitor.record_step(result)
            elapsed_seconds = self.get_elapsed_seconds()
            is_finished = schedule.get_progress(trainer.step, elapsed_seconds) >= 1
            is_checkpoint_due = self._is_checkpoint_due(elapsed_seconds - last_checkpoint_seconds)
            if is_finished or is_checkpoint_due or elapsed_seconds >= next_log_seconds:
                self._write_log()
                next_log_seconds = elapsed_seconds + LOG_INTERVAL_SECONDS
            if is_checkpoint_due and not is_finished:
                self.save_checkpoint(is_final=False)
                self._write_previews()
                last_checkpoint_seconds = elapsed_seconds

    def run_to_completion(self) -> Mapping[str, Tensor]:
        """Train to the end of the schedule, and return the trained tensors to export."""
        context = self.context
        parameter_count = sum(parameter.numel() for parameter in self.trainer.parameters.values())
        logger.info(
            "Training %.1f million parameters on %s in %s: %d process(es), micro-batches of %s.",
            parameter_count / 1e6,
            context.device,
            context.precision,
            context.process_count,
            self.trainer.micro_batch_sizes,
        )
        context.wait_for_everyone()  # every process has read the directory before it changes
        with ExitStack() as cleanup:
            if context.is_main_process:
                self.run_directory.start_run(self.settings)
                elapsed_seconds = time.monotonic() - self.start_time
                schedule = self.experiment.schedule
                self.monitor = Monitor(self.run_directory.path, schedule, self.trainer.step, elapsed_seconds)
                cleanup.callback(self.monitor.close)
            context.wait_for_everyone()
            self._run_steps()
            # Previews come first: on a CPU the returned tensors alias the parameters, which previews swap.
            self._write_previews()
            return self.save_checkpoint(is_final=True)


def create_context(experiment: Experiment) -> DistributedContext:
    """The `patch_unet` networks are too small to gain from half precision."""
    prefer_half_precision = experiment.model_config.architecture != "patch_unet"
    return DistributedContext(experiment.config.precision, prefer_half_precision=prefer_half_precision)


def train(config: TrainingConfig) -> Path:
    """Start or resume the run in `config.output_directory`, and return the path of its weight file."""
    start_time = time.monotonic()
    experiment = Experiment(config)
    experiment.run_directory.require_unused(resume=config.resume)
    experiment.validate_options()
    _ = experiment.dataset  # unpacking may outlast the process group's timeout, so it precedes the group
    context = create_context(experiment)
    logging.getLogger(__package__).setLevel(logging.INFO if context.is_main_process else logging.WARNING)

    torch.set_flush_denormal(True)  # denormal numbers make a CPU many times slower
    try:
        loop = TrainingLoop(experiment, context, start_time)
        trained = loop.run_to_completion()
    finally:
        torch.set_flush_denormal(False)
    initial_weights = loop.initial_weights
    del loop
    gc.collect()  # frees the networks and the optimizer state before the export allocates its tensors

    if context.is_main_process:
        save_weights(export_weights(initial_weights, trained), config.output_path, quantize=config.quantize)
        experiment.run_directory.snapshot_path.unlink(missing_ok=True)
        logger.info("Wrote %s", config.output_path)
    context.wait_for_everyone()
    context.state.destroy_process_group()
    return config.output_path
