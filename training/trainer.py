"""One optimizer step, and all the state that the next one depends on."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor

from .distributed import DistributedContext, defer_gradient_sync
from .ema import ExponentialMovingAverage
from .optimizers import OptimizerConfig, build_optimizers, step_optimizers
from .schedule import Schedule

type Batch = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """The tensors are scalars on the training device: reading one synchronizes it."""

    step: int
    loss: Tensor
    gradient_norm: Tensor  # before clipping
    learning_rate: float


class Trainer:
    """Optimizes `loss`, an `nn.Module` that maps a batch to a scalar and holds the model as `loss.networks`.

    A step never reads a value from the device. If its loss or gradient is not finite, the device skips the update.
    """

    def __init__(self, loss: Any, schedule: Schedule, config: OptimizerConfig, context: DistributedContext) -> None:
        if context.is_sharded and config.algorithm == "muon":
            raise ValueError("this preset uses Muon, which needs unsharded matrices. Use DDP instead of FSDP.")
        self.loss = loss.to(context.device)
        self.config = config
        self.context = context
        self.micro_batch_sizes = schedule.get_micro_batch_sizes(context.process_count)
        self.model = context.wrap_model(loss)
        self.parameters = {name: value for name, value in loss.networks.named_parameters() if value.requires_grad}
        self.optimizers = build_optimizers(self.parameters, config)
        self.ema = ExponentialMovingAverage(self.parameters.values(), config.ema_decay) if config.ema_decay else None
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=context.precision == "fp16")
        self.step = 0
        self.consecutive_skip_count = torch.zeros((), dtype=torch.long, device=context.device)

    def _accumulate_gradients(self, batches: Iterator[Batch]) -> Tensor:
        """Backpropagate one step's micro-batches, and return their mean loss over all processes."""
        local_batch_size = sum(self.micro_batch_sizes)
        total_loss = torch.zeros((), device=self.context.device)
        for index, size in enumerate(self.micro_batch_sizes):
            batch = next(batches)
            with defer_gradient_sync(self.model, enabled=index < len(self.micro_batch_sizes) - 1):
                with self.context.autocast():
                    loss = self.model(batch) * (size / local_batch_size)
                self.scaler.scale(loss).backward()
            total_loss += loss.detach()
        return self.context.reduce_mean(total_loss)

    def run_step(self, batches: Iterator[Batch], learning_rate: float) -> StepResult:
        loss = self._accumulate_gradients(batches)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.max_grad_norm)
        if isinstance(gradient_norm, DTensor):
            gradient_norm = gradient_norm.full_tensor()
        should_skip = ~(loss + gradient_norm).isfinite()
        step_optimizers(self.optimizers, learning_rate, should_skip)
        self.scaler.update()
        self.consecutive_skip_count.add_(1).mul_(should_skip)
        self.step += 1
        if self.ema:
            self.ema.update_averages(self.step)
        return StepResult(step=self.step, loss=loss, gradient_norm=gradient_norm, learning_rate=learning_rate)

    def use_averaged_weights(self) -> AbstractContextManager[None]:
        """Within the block, the networks hold the weights that are exported."""
        return self.ema.swap_into_parameters() if self.ema else nullcontext()

    def _get_options(self, **options: Any) -> StateDictOptions:
        return StateDictOptions(full_state_dict=self.context.is_sharded, **options)

    def _gather_weights(self) -> dict[str, Tensor]:
        options = self._get_options(cpu_offload=True, ignore_frozen_params=True)
        tensors: dict[str, Any] = get_model_state_dict(self.loss.networks, options=options)
        return {name: tensor for name, tensor in tensors.items() if name in self.parameters}

    def _get_loss_buffers(self) -> dict[str, Tensor]:
        """The loss's own state, such as running statistics."""
        return {name: buffer for name, buffer in self.loss.named_buffers() if not name.startswith("networks.")}

    def state_dict(self) -> dict[str, Any]:
        """Unsharded CPU tensors by parameter name, so that any number of processes can resume from them.

        Under FSDP every process must call this, and only the main one receives the tensors.
        """
        averages = {}
        if self.ema:
            with self.use_averaged_weights():
                averages = {name: tensor.clone() for name, tensor in self._gather_weights().items()}
        options = self._get_options(cpu_offload=True)
        return {
            "step": self.step,
            "weights": self._gather_weights(),
            "ema": averages,
            "optimizer": get_optimizer_state_dict(self.loss.networks, self.optimizers, options=options).get("state"),
            "scaler": self.scaler.state_dict(),
            "loss_buffers": {name: buffer.cpu() for name, buffer in self._get_loss_buffers().items()},
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Optimizer hyperparameters come from the config and not from `state`. A new EMA starts at the weights."""
        if differing := sorted(self.parameters.keys() ^ state["weights"].keys()):
            raise ValueError(
                f"cannot resume: {len(differing)} trained parameters differ in the checkpoint, such as {differing[0]}"
            )
        networks = self.loss.networks
        self.step = state["step"]
        if self.ema:
            with self.use_averaged_weights():
                averages = dict(state["ema"] or state["weights"])
                set_model_state_dict(networks, averages, options=self._get_options(strict=False))
        set_model_state_dict(networks, dict(state["weights"]), options=self._get_options(strict=False))

        optimizer_state: dict[str, Any] = get_optimizer_state_dict(networks, self.optimizers)
        optimizer_state["state"] = state["optimizer"]
        set_optimizer_state_dict(networks, self.optimizers, optimizer_state, options=self._get_options())
        for optimizer in self.optimizers:
            for parameter, moments in optimizer.state.items():
                # Fused kernels need the parameter's memory format, and the checkpoint's memory map must be released.
                for key, moment in moments.items():
                    moments[key] = torch.empty_like(parameter).copy_(moment) if moment.ndim else moment.clone()

        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for name, buffer in self._get_loss_buffers().items():
            buffer.copy_(state["loss_buffers"].get(name, buffer))
