"""The output directory of a run, its checkpoint, and the rules for resuming it."""

import json
import logging
import os
import pickle
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..models.atomic import write_atomically

logger = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 2  # releases up to 0.5.0 wrote format 1, which has no "format" key
MUTABLE_SETTINGS = ("steps", "minutes", "lr", "precision", "items", "photos", "ema")  # a change only warns


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint of any earlier format to `CHECKPOINT_FORMAT`."""
    if "format" in checkpoint:
        return checkpoint
    return {
        "format": CHECKPOINT_FORMAT,
        "step": checkpoint["step"],
        "elapsed_seconds": 0.0,
        "weights": checkpoint["weights"],
        "ema": {},
        "optimizer": checkpoint["optimiser"],
        "scaler": checkpoint["scaler"],
        "loss_buffers": {},
        "settings": {**checkpoint["settings"], "minutes": None, "ema": 0.0},
    }


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def settings_path(self) -> Path:
        return self.path / "run.json"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint" / "state.pt"

    @property
    def snapshot_path(self) -> Path:
        """The exported weights of an unfinished run."""
        return self.path / "checkpoint" / "latest.safetensors"

    def require_unused(self, *, resume: bool) -> None:
        """Raise if training could overwrite a run or weights that the user has not asked to continue."""
        if any(self.path.glob("*.safetensors")) and not self.checkpoint_path.exists():
            raise ValueError(
                f"{self.path} contains weights but no checkpoint. "
                "Choose another --out, and pass the weights as --init to continue from them."
            )
        if not resume and (self.settings_path.exists() or self.checkpoint_path.exists()):
            raise ValueError(
                f"{self.path} already contains a run. Add --resume to continue it, or choose another --out."
            )

    def load_checkpoint(self) -> dict[str, Any] | None:
        """The memory-mapped checkpoint in the current format, or None if the run has not saved one."""
        if not self.checkpoint_path.exists():
            return None
        try:
            checkpoint = upgrade_checkpoint(torch.load(self.checkpoint_path, "cpu", weights_only=True, mmap=True))
        except (RuntimeError, KeyError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"{self.checkpoint_path} is corrupt. Start a run with another --out, and the latest weights as --init."
            ) from error
        if checkpoint["format"] > CHECKPOINT_FORMAT:
            raise ValueError(
                f"{self.checkpoint_path} has format {checkpoint['format']}, and this version reads formats up to "
                f"{CHECKPOINT_FORMAT}. Update the package."
            )
        return checkpoint

    def validate_resume(self, checkpoint: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Raise unless `settings` equal the checkpoint's, apart from `MUTABLE_SETTINGS`."""
        stored = checkpoint["settings"]
        differences = {
            key: f"{key} is {value}, checkpoint has {stored.get(key)}"
            for key, value in settings.items()
            if stored.get(key) != value
        }
        if errors := [message for key, message in differences.items() if key not in MUTABLE_SETTINGS]:
            raise ValueError(
                f"cannot resume: {'; '.join(errors)}. Repeat the options in {self.settings_path}, "
                "or choose another --out."
            )
        if settings["steps"] is not None and checkpoint["step"] > settings["steps"]:
            raise ValueError(
                f"cannot resume: steps is {settings['steps']}, checkpoint is at step {checkpoint['step']}. "
                "Increase --steps."
            )
        if differences:
            logger.warning("Resuming with changed settings: %s.", "; ".join(differences.values()))

    def start_run(self, settings: Mapping[str, Any]) -> None:
        """Create the directory and write the settings, so that an unwritable path fails before the first step."""
        try:
            self.checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
            for directory in (self.path, self.checkpoint_path.parent):
                for interrupted_write in directory.glob(".partial-*"):
                    shutil.rmtree(interrupted_write)
            with write_atomically(self.settings_path) as temporary_path:
                temporary_path.write_text(json.dumps(settings, indent=2) + "\n")
        except OSError as error:
            raise OSError(f"cannot write to the output directory {self.path}: {error.strerror}") from error

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        try:
            with write_atomically(self.checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
                torch.save({"format": CHECKPOINT_FORMAT, **state}, file)
                file.flush()
                os.fsync(file.fileno())  # otherwise a power failure after the rename could leave an empty file
        except (RuntimeError, OSError) as error:
            raise OSError(
                f"cannot write {self.checkpoint_path} ({error}). "
                "The previous checkpoint is intact: free disk space, then add --resume."
            ) from error
