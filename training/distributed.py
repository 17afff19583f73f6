"""The processes of a run, their precision, and data parallelism.

accelerate starts the processes and assigns their devices. DDP and FSDP are applied here, because accelerate's wrapper
skips FSDP on a CPU, where the tests run, and would cast the input images to half precision.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PROCESS_GROUP_TIMEOUT = timedelta(hours=2)  # the other processes wait while the main one writes tens of gigabytes


class DistributedContext:
    """`precision` defaults to accelerate's setting, then to 16 bits on CUDA if `prefer_half_precision`, else fp32."""

    def __init__(self, precision: str | None = None, *, prefer_half_precision: bool = False) -> None:
        self.state = PartialState(parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=PROCESS_GROUP_TIMEOUT)
        self.process_count: int = self.state.num_processes
        self.process_index: int = self.state.process_index
        self.device: torch.device = self.state.device
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        if self.process_count < world_size:
            raise ValueError(f"WORLD_SIZE is {world_size}, but no GPU was found. Set ACCELERATE_USE_CPU=true.")
        self.is_main_process = self.process_index == 0
        self.is_sharded = self.process_count > 1 and parse_flag_from_env("ACCELERATE_USE_FSDP")
        self.precision = precision or self._get_default_precision(prefer_half_precision)
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {self.precision}")
        self.dtype = PRECISIONS[self.precision]

    def _get_default_precision(self, prefer_half_precision: bool) -> str:
        launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if launcher_precision != "no":
            return launcher_precision
        if prefer_half_precision and self.device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return "fp32"

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def wait_for_everyone(self) -> None:
        self.state.wait_for_everyone()

    def reduce_mean(self, value: Tensor) -> Tensor:
        if self.process_count == 1:
            return value
        distributed.all_reduce(value)
        return value / self.process_count

    def broadcast_float(self, value: float) -> float:
        """The main process's `value`. With one process, this does not synchronize the device."""
        if self.process_count == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        distributed.broadcast(tensor, src=0)
        return tensor.item()

    def wrap_model(self, loss: Any) -> nn.Module:
        """The module to call in place of `loss`. FSDP replaces the parameters of `loss`."""
        if self.process_count == 1:
            return loss
        if not self.is_sharded:
            return DistributedDataParallel(loss, broadcast_buffers=False, gradient_as_bucket_view=True)

        from diffusers.models.attention import BasicTransformerBlock
        from diffusers.models.resnet import ResnetBlock2D

        mesh = init_device_mesh(self.device.type, (self.process_count,))
        frozen = {parameter for parameter in loss.parameters() if not parameter.requires_grad}
        # Only the target UNet's blocks are FSDP units: the reference UNet exits early, which would skip their hooks.
        block_types = (BasicTransformerBlock, ResnetBlock2D)
        blocks = [module for module in loss.networks.unet.modules() if isinstance(module, block_types)]
        for unit in (*blocks, loss):
            if not frozen.issuperset(unit.parameters()):
                fully_shard(unit, mesh=mesh, ignored_params=frozen)
        return loss


def defer_gradient_sync(model: nn.Module, *, enabled: bool) -> AbstractContextManager[Any]:
    """Suspend DDP's all-reduce. FSDP reduces in every pass, so that it never holds unsharded gradients."""
    return model.no_sync() if enabled and isinstance(model, DistributedDataParallel) else nullcontext()


@contextmanager
def unshard_parameters(model: nn.Module) -> Iterator[None]:
    """Allow direct calls to the submodules of `model`. Under FSDP every process must make the same calls."""
    if isinstance(model, FSDPModule):
        model.unshard()
    yield
    if isinstance(model, FSDPModule):
        model.reshard()
