"""The command-line options that both training scripts share, and their conversion to a `TrainingConfig`."""

import logging
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .config import TrainingConfig
from .distributed import PRECISIONS
from .experiment import GENERATED_SCENES
from .loop import train

SIZE_MULTIPLE = 8
INTERRUPTED_EXIT_CODE = 130


def make_range_parser(number_type: type, minimum: float, maximum: float = math.inf) -> Callable[[str], Any]:
    """An argparse `type` for finite numbers in [`minimum`, `maximum`]."""

    def parse_number(text: str) -> Any:
        value = number_type(text)
        if not (minimum <= value <= maximum and math.isfinite(value)):
            expected = f"at least {minimum}" if maximum == math.inf else f"in [{minimum}, {maximum}]"
            raise ArgumentTypeError(f"must be {expected}, got {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse shows it in "invalid int value"
    return parse_number


def build_common_parser(description: str, presets: Mapping[str, TrainingConfig]) -> ArgumentParser:
    parser = ArgumentParser(description=description, epilog="Defaults come from the preset. See docs/training.md.")
    add = parser.add_argument
    positive_int = make_range_parser(int, 1)
    non_negative_int = make_range_parser(int, 0)
    positive_float = make_range_parser(float, 0.001)
    add("--preset", choices=list(presets), required=True)
    add("-o", "--out", type=Path, required=True, metavar="DIR", help="output directory for the run and its weights")
    add("--data", metavar="DIR", help=f"a dataset directory, or '{GENERATED_SCENES}' (default for base and mini)")
    add("--init", metavar="WEIGHTS", help="start from a file, a name in `crimedit weights list`, or 'bundled'")
    add("--resume", action="store_true", help="continue the run in DIR, or start it if there is none")
    add("--dry-run", action="store_true", help="validate the data and write a grid of examples, without training")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=positive_int, help="optimizer steps")
    length.add_argument("--epochs", type=positive_float, help="passes over the dataset")
    add("--minutes", type=positive_float, help="wall-clock budget, set-up included; drives the learning rate decay")
    add("--batch", type=positive_int, help="examples per step, over all processes")
    add("--micro-batch", type=positive_int, help="maximum examples per forward pass; lower it to save memory")
    add("--lr", type=make_range_parser(float, 0), help="peak learning rate")
    add("--ema", type=make_range_parser(float, 0, 0.99999), metavar="DECAY", help="EMA decay; 0 disables the EMA")
    add("--size", type=make_range_parser(int, 32), help=f"side of the training images, a multiple of {SIZE_MULTIPLE}")
    add("--lora", type=non_negative_int, metavar="RANK", help="train adapters of this rank; 0 trains the whole UNet")
    add("--precision", choices=list(PRECISIONS), help="default: bf16 on a GPU (GENIE mini: fp32), fp32 on a CPU")
    add("--gradient-checkpointing", action=BooleanOptionalAction, help="default: on for models with a VAE")
    add("--compile", action=BooleanOptionalAction, help="use torch.compile on CUDA (default: on for base)")
    add("--storage", choices=["int8", "float16"], help="of the exported matrices (default: int8 for base)")
    interval = parser.add_mutually_exclusive_group()
    interval.add_argument("--save-every", type=positive_int, metavar="STEPS", help="checkpoint interval")
    interval.add_argument("--save-minutes", type=positive_float, metavar="MINUTES", help="checkpoint interval")
    add("--previews", type=non_negative_int, metavar="N", help="examples to sample at each checkpoint")
    add("--workers", type=non_negative_int, help="data loader processes per training process (default: 0 on a CPU)")
    add("--seed", type=make_range_parser(int, 0, 2**62), default=0)
    return parser


def override_fields(record: Any, **values: Any) -> Any:
    """`dataclasses.replace` that ignores values of None."""
    return replace(record, **{name: value for name, value in values.items() if value is not None})


def _validate_arguments(parser: ArgumentParser, arguments: Namespace, preset: TrainingConfig) -> None:
    has_initial_weights = arguments.init or arguments.dry_run
    if preset.model.vae and not arguments.data:
        parser.error(f"--preset {arguments.preset} requires --data, a dataset directory")
    if preset.model.vae and not has_initial_weights:
        name = "mimicbrush" if preset.model.genie else "sdxl-inpainting"
        parser.error(
            f"--preset {arguments.preset} requires --init. Run `crimedit weights get {name}`, then pass --init {name}"
        )
    if arguments.lora and not has_initial_weights:
        parser.error("--lora adapts trained weights, so it requires --init")
    if arguments.epochs and arguments.data in (None, GENERATED_SCENES):
        parser.error("--epochs requires a dataset: generated scenes never repeat. Pass --steps or --minutes")
    if arguments.size and arguments.size % SIZE_MULTIPLE:
        parser.error(f"--size must be a multiple of {SIZE_MULTIPLE}, got {arguments.size}")


def apply_common_arguments(parser: ArgumentParser, arguments: Namespace, preset: TrainingConfig) -> TrainingConfig:
    _validate_arguments(parser, arguments, preset)
    config = preset
    if arguments.steps or arguments.minutes:  # either replaces the preset's length
        schedule = replace(preset.schedule, steps=arguments.steps, minutes=arguments.minutes)
        config = replace(config, schedule=schedule, epochs=None)
    if arguments.save_every or arguments.save_minutes:
        config = replace(config, save_every_steps=arguments.save_every, save_every_minutes=arguments.save_minutes)
    return override_fields(
        config,
        schedule=override_fields(
            config.schedule,
            batch_size=arguments.batch,
            micro_batch_size=arguments.micro_batch,
            learning_rate=arguments.lr,
        ),
        optimizer=override_fields(config.optimizer, ema_decay=arguments.ema),
        output_directory=arguments.out,
        resume=arguments.resume,
        seed=arguments.seed,
        initial_weights=arguments.init,
        dataset_directory=None if arguments.data in (None, GENERATED_SCENES) else Path(arguments.data),
        epochs=arguments.epochs,
        image_size=arguments.size,
        worker_count=arguments.workers,
        lora_rank=arguments.lora,
        precision=arguments.precision,
        gradient_checkpointing=arguments.gradient_checkpointing,
        compile_modules=arguments.compile,
        preview_count=arguments.previews,
        quantize=arguments.storage and arguments.storage == "int8",
    )


def run_script(config: TrainingConfig, *, dry_run: bool) -> None:
    """Train or dry-run, and report errors that the user can fix in one line, without a traceback."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        if dry_run:
            from .dry_run import perform_dry_run

            perform_dry_run(config)
        else:
            train(config)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the GPU is out of memory. Add --resume and a lower --micro-batch, or use LoRA or FSDP.")
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command with --resume to continue from the last checkpoint.", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)
