"""`--dry-run`: validates a run's data and shows its examples, without training."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .config import TrainingConfig
from .data.batches import create_data_loader
from .data.datasets.items import Dataset, DatasetItem
from .data.datasets.layouts import open_dataset
from .distributed import DistributedContext
from .experiment import Experiment
from .previews import render_example_grid, write_jpeg

logger = logging.getLogger(__name__)

EXAMPLE_COUNT = 12
MAX_LOGGED_ERRORS = 20


@dataclass(frozen=True)
class _ItemErrors:
    """A map-style dataset of each item's error message, which is empty for a valid item."""

    items: list[DatasetItem]

    def __getitem__(self, index: int) -> str:
        try:
            self.items[index].read_sample()
        except ValueError as error:
            return f"{self.items[index].name}: {error}"
        return ""


def _format_counts(dataset: Dataset) -> str:
    return f"{len(dataset.items)} items in {len({item.scene for item in dataset.items})} scenes"


def _validate_items(dataset: Dataset, report_path: Path, worker_count: int) -> None:
    indices = range(len(dataset.items))
    loader = create_data_loader(_ItemErrors(dataset.items), worker_count=worker_count, batch_size=None, sampler=indices)
    errors = [error for error in tqdm(loader, "Checking", unit="item", mininterval=2) if error]
    report_path.write_text("".join(f"{error}\n" for error in errors), "utf-8", "replace")
    for error in errors[:MAX_LOGGED_ERRORS]:
        logger.warning("Invalid item %s", error)
    valid_count = len(dataset.items) - len(errors)
    logger.info("%d valid, %d invalid. Training skips the invalid items in %s.", valid_count, len(errors), report_path)


def _get_examples(experiment: Experiment, context: DistributedContext) -> list[dict[str, Any]]:
    if not experiment.uses_scene_pool:
        examples = experiment.build_examples(record_skipped=False)
        return [examples[index] for index in range(EXAMPLE_COUNT)]
    batch_size = EXAMPLE_COUNT * context.process_count
    schedule = replace(experiment.schedule, batch_size=batch_size, micro_batch_size=EXAMPLE_COUNT)
    config = replace(experiment.config, schedule=schedule, compile_modules=False)
    batch = next(Experiment(config).iterate_batches(0, context))
    return [{key: values[index].cpu() for key, values in batch.items()} for index in range(EXAMPLE_COUNT)]


def perform_dry_run(config: TrainingConfig) -> None:
    """Write `examples.jpg` and, for a dataset, `bad-items.txt` to the output directory."""
    experiment = Experiment(config)
    experiment.validate_options()
    dataset = experiment.dataset
    context = DistributedContext(config.precision)
    if context.is_main_process:
        micro_batch_sizes = experiment.schedule.get_micro_batch_sizes(context.process_count)
        logger.info(
            "%s; %d process(es), micro-batches of %s.", experiment.schedule, context.process_count, micro_batch_sizes
        )
        config.output_directory.mkdir(parents=True, exist_ok=True)
        if dataset and config.dataset_directory:
            logger.info("%s, for training: %s.", dataset.layout, _format_counts(dataset))
            with suppress(ValueError):  # the split may be empty
                logger.info("Held out: %s.", _format_counts(open_dataset(config.dataset_directory, "held-out")))
            worker_count = experiment.get_worker_count(trains_on_cpu=False)
            _validate_items(dataset, config.output_directory / "bad-items.txt", worker_count)
        path = config.output_directory / "examples.jpg"
        write_jpeg(path, render_example_grid(_get_examples(experiment, context), experiment.model_config.inference))
        logger.info("Wrote %s", path)
    context.state.destroy_process_group()
