"""Builds the model, the loss and the data that a `TrainingConfig` describes.

Some modules are imported where they are used, because they load libraries that the `base` preset does not need.
"""

import math
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..backends.diffusers.networks import Networks
from ..models.config import ModelConfig
from ..models.serialization import BUNDLED_WEIGHTS, Weights, load_weights, read_model_config
from .checkpointing import RunDirectory
from .config import GENIE_MODULES, GENIE_NETWORKS, TrainingConfig
from .data.batches import iterate_example_batches, iterate_scene_batches
from .distributed import DistributedContext
from .initialization import create_random_networks, inherit_model_config, load_initial_networks
from .lora import UP_SUFFIX, add_lora, get_merged_tensor
from .pixel_loss import PixelLoss
from .schedule import Schedule
from .trainer import Batch

if TYPE_CHECKING:
    from .data.datasets.items import Dataset
    from .data.examples import CrimEditExamples, GenieExamples

GENERATED_SCENES = "scenes"  # the value of --data, and of "data" in run.json, that means no dataset
MAX_WORKER_COUNT = 8
FINGERPRINT_VALUE_COUNT = 16  # per tensor


class Experiment:
    def __init__(self, config: TrainingConfig) -> None:
        self.config = config
        self.run_directory = RunDirectory(config.output_directory)

    @cached_property
    def legacy_run_weights(self) -> Weights | None:
        """The last export of a resumed run of the 64 px CrimEdit architecture, with its adapters removed.

        A checkpoint holds trained parameters only. Such a run took its architecture and frozen networks from the
        preset and the bundled weights of its release, and its own export is their only remaining copy.
        """
        paths = [path for path in (self.run_directory.snapshot_path, self.config.output_path) if path.exists()]
        if not (self.config.resume and paths) or self.config.model.genie:
            return None
        checkpoint = self.run_directory.load_checkpoint()
        if not checkpoint or read_model_config(paths[0]).architecture != "patch_unet":
            return None
        weights = load_weights(paths[0])
        exported = checkpoint["ema"] or checkpoint["weights"]
        negated = {name: -value if name.endswith(UP_SUFFIX) else value for name, value in exported.items()}
        # The tensors are copied, because the run overwrites the file that they are mapped from.
        tensors = {key: get_merged_tensor(key, value, negated).clone() for key, value in weights.tensors.items()}
        return replace(weights, tensors=tensors)

    @cached_property
    def source_weights(self) -> Weights | None:
        """The weights that the networks are built from, or None for a run from scratch."""
        name = self.config.initial_weights
        if self.legacy_run_weights or name is None:
            return self.legacy_run_weights
        kind = self.config.model.kind
        path = BUNDLED_WEIGHTS[kind] if name == "bundled" else Path(name)
        if not path.is_file():
            from ..models.pretrained.install import find_weights

            path = find_weights(str(name), kind)
        return load_weights(path, kind)

    @cached_property
    def model_config(self) -> ModelConfig:
        model = self.config.model
        if self.legacy_run_weights:
            model = self.legacy_run_weights.config
        elif self.source_weights:
            model = inherit_model_config(model, self.source_weights)
        return replace(model, inference=replace(model.inference, size=self.config.image_size or model.inference.size))

    @property
    def is_pixel_unet(self) -> bool:
        return self.model_config.architecture == "pixel_unet"

    @property
    def uses_scene_pool(self) -> bool:
        """Whether batches are rendered on the training device, without a data loader."""
        return self.is_pixel_unet and self.config.dataset_directory is None

    @cached_property
    def dataset(self) -> "Dataset | None":
        directory = self.config.dataset_directory
        if directory is None:
            return None

        from .data.datasets.layouts import open_dataset

        dataset = open_dataset(directory, "train")
        if (dataset.kind == "reference") != bool(self.config.model.genie):
            script = "train_crimedit" if self.config.model.genie else "train_genie"
            raise ValueError(f"{directory} contains {dataset.kind} pairs, which are for {script}. Run that instead.")
        return dataset

    def build_examples(self, *, record_skipped: bool = True) -> "CrimEditExamples | GenieExamples":
        from .data.examples import CrimEditExamples, GenieExamples
        from .data.pair_streams import ShuffledPairs, generate_counterfactual_pair, generate_reference_pair

        config = self.config
        size = self.model_config.inference.size
        get_pair: Any
        if self.dataset:
            skipped_path = config.output_directory / "skipped.txt" if record_skipped else None
            get_pair = ShuffledPairs(self.dataset, size, config.seed, skipped_path)
        elif config.model.genie:
            get_pair = partial(generate_reference_pair, seed=config.seed, size=size)
        else:
            get_pair = partial(
                generate_counterfactual_pair, seed=config.seed, size=size, photo_directory=config.photo_directory
            )
        examples_class = GenieExamples if config.model.genie else CrimEditExamples
        return examples_class(get_pair, config.augmentation, config.seed)

    @cached_property
    def schedule(self) -> Schedule:
        schedule = self.config.schedule
        if not (self.config.epochs and self.dataset):
            return schedule
        example_count = self.config.epochs * len(self.dataset.items) * self.build_examples().EXAMPLES_PER_PAIR
        return replace(schedule, steps=math.ceil(example_count / schedule.batch_size))

    def get_worker_count(self, *, trains_on_cpu: bool) -> int:
        """On a CPU, data loader processes would only take cores from the model."""
        if self.config.worker_count is not None:
            return self.config.worker_count
        core_count = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return 0 if trains_on_cpu else min(MAX_WORKER_COUNT, max(core_count - 1, 0))

    def validate_options(self) -> None:
        """Raise for options that the architecture would otherwise ignore."""
        config = self.config
        if self.is_pixel_unet and (config.lora_rank or config.gradient_checkpointing):
            raise ValueError("--lora and --gradient-checkpointing are not supported by the pixel_unet architecture")
        if self.uses_scene_pool and not config.augmentation.shadow_probability:
            raise ValueError("--no-light-augmentation requires a dataset in --data with the pixel_unet architecture")
        if config.photo_directory and not config.photo_directory.is_dir():
            raise ValueError(f"--photos must be a directory, got {config.photo_directory}")

    def iterate_batches(self, start_step: int, context: DistributedContext) -> Iterator[Batch]:
        """This process's micro-batches on its device, from `start_step` onwards."""
        config = self.config
        if self.uses_scene_pool:
            return iterate_scene_batches(config, self.model_config.inference.size, start_step, context)
        return iterate_example_batches(
            self.build_examples(),
            self.schedule.iterate_micro_batches(start_step, context.process_index, context.process_count),
            worker_count=self.get_worker_count(trains_on_cpu=context.device.type == "cpu"),
            device=context.device,
        )

    def build_networks(self) -> tuple[Networks, Weights]:
        """The networks, with frozen parts marked and adapters added, and their initial weights without adapters."""
        config = self.config
        torch.manual_seed(config.seed)
        networks: Any
        if self.source_weights:
            networks = load_initial_networks(self.model_config, self.source_weights)
        else:
            networks = create_random_networks(self.model_config)
        initial_weights = Weights(self.model_config, networks.state_dict())

        frozen_paths = [path for name, path in GENIE_NETWORKS.items() if name not in config.trained_networks]
        if config.model.genie:
            for path in frozen_paths:
                networks.get_submodule(path).requires_grad_(False)
        if config.lora_rank and "unet" not in frozen_paths:
            add_lora(networks.unet, config.lora_rank)
        if bool(config.model.vae) if config.gradient_checkpointing is None else config.gradient_checkpointing:
            networks.unet.enable_gradient_checkpointing()
        return networks, initial_weights

    def build_loss(self, networks: Networks) -> nn.Module:
        if self.is_pixel_unet:
            return PixelLoss(networks)

        from .losses import CrimEditLoss, GenieLoss

        loss_class = GenieLoss if self.config.model.genie else CrimEditLoss
        return loss_class(networks, self.config.loss)

    def _get_initial_fingerprint(self) -> str | None:
        """Identifies the initial weights by a few values of each UNet tensor, so that the file may be moved."""
        if self.legacy_run_weights and (checkpoint := self.run_directory.load_checkpoint()):
            return checkpoint["settings"]["init"]
        if not self.source_weights:
            return None
        tensors = sorted(self.source_weights.get_part("unet").items())
        values = torch.cat([tensor.flatten()[:FINGERPRINT_VALUE_COUNT].float() for _, tensor in tensors])
        return f"weights {zlib.crc32(values.numpy().tobytes()):08x}"

    def get_settings(self, precision: str) -> dict[str, Any]:
        """The settings that determine the result. Checkpoints store these keys, so they must not be renamed."""
        config = self.config
        settings = {
            "model": config.model.kind,
            "preset": config.preset_name,
            "init": self._get_initial_fingerprint(),
            "data": self.dataset.layout if self.dataset else GENERATED_SCENES,
            "items": self.dataset and self.dataset.fingerprint,
            "photos": config.photo_directory and str(config.photo_directory),
            "steps": self.schedule.steps,
            "minutes": self.schedule.minutes,
            "batch": self.schedule.batch_size,
            "lr": self.schedule.learning_rate,
            "ema": config.optimizer.ema_decay,
            "size": self.model_config.inference.size,
            "lora": config.lora_rank,
            "precision": precision,
            "seed": config.seed,
        }
        if not config.model.genie:
            return {**settings, "light augmentation": config.augmentation.shadow_probability > 0}
        return {
            **settings,
            "train": sorted(config.trained_networks),
            "without": sorted(name for name in GENIE_MODULES if not getattr(config.model.genie, name)),
            "dropout": config.augmentation.reference_dropout,
            "depth": config.model.inference.shape_control,
        }
