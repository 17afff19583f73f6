"""The two sources of micro-batches: a data loader, and the on-device scene renderer."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..config import TrainingConfig
from ..distributed import DistributedContext
from ..trainer import Batch


def create_data_loader(dataset: Any, *, worker_count: int, **options: Any) -> DataLoader[Any]:
    """Workers are spawned: a forked one deadlocks in libvips if its parent has already decoded an image."""
    context = "spawn" if worker_count else None
    return DataLoader(dataset, num_workers=worker_count, multiprocessing_context=context, **options)


def iterate_example_batches(
    examples: Any, index_batches: Iterable[range], *, worker_count: int, device: torch.device
) -> Iterator[Batch]:
    """Collate `examples[index]` for each range of indices. The "seed" entry stays on the CPU."""
    loader = create_data_loader(
        examples, worker_count=worker_count, batch_sampler=index_batches, pin_memory=device.type == "cuda"
    )
    for batch in loader:
        seeds = batch.pop("seed")
        torch.manual_seed(int(seeds[0]))  # a loss that uses the global generator then resumes deterministically too
        # Collation's memory format depends on the examples and the worker count, and it changes a convolution's bits.
        tensors = {key: value.to(device, non_blocking=True).contiguous() for key, value in batch.items()}
        yield {"seed": seeds, **tensors}


def iterate_scene_batches(
    config: TrainingConfig, size: int, start_step: int, context: DistributedContext
) -> Iterator[Batch]:
    """Render each step's examples on the training device. Each process renders its own scenes."""
    from .synthetic.pool import ScenePool  # imports numba

    seed = config.seed * context.process_count + context.process_index
    pool = ScenePool(config.photo_directory, size, seed, context.device)
    if config.compile_modules and context.device.type == "cuda":
        pool.compile_functions()
    micro_batch_sizes = config.schedule.get_micro_batch_sizes(context.process_count)
    for step in itertools.count(start_step):
        batch = pool.sample_batch(step, sum(micro_batch_sizes))
        for values in zip(*(value.split(micro_batch_sizes) for value in batch.values()), strict=True):
            yield dict(zip(batch, values, strict=True))
