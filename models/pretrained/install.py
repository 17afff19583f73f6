"""Converts a public model's upstream files to one weight file, and locates installed files."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from ..serialization import BUNDLED_WEIGHTS, Weights, get_float32_prefixes, read_model_config, save_weights
from .local_files import find_local_files
from .registry import PRETRAINED_MODELS, format_download_hint
from .spec import Conversion, NetworkValidator, PretrainedModelSpec, Source
from .state_dict import StateDict, read_state_dict

logger = logging.getLogger(__name__)

MODEL_DIRECTORY_NAME = "crimedit"  # among ComfyUI's model directories


def get_weights_directory() -> Path:
    """Return $CRIMEDIT_WEIGHTS, else ComfyUI's directory if the pack is in custom_nodes, else the user's cache."""
    if directory := os.environ.get("CRIMEDIT_WEIGHTS"):
        return Path(directory)
    package_parent = Path(__file__).parents[3]
    if package_parent.name == "custom_nodes":
        return package_parent.parent / "models" / MODEL_DIRECTORY_NAME
    return Path.home() / ".cache" / MODEL_DIRECTORY_NAME


def get_installed_path(directory: Path, spec: PretrainedModelSpec) -> Path:
    return directory / f"{spec.name}.safetensors"


def is_installed(directory: Path, spec: PretrainedModelSpec) -> bool:
    with suppress(ValueError):
        return read_model_config(get_installed_path(directory, spec)).kind == spec.config.kind
    return False


def find_weights(name: str | None, kind: str) -> Path:
    """Resolve a path, the name of an installed family, or None for the bundled weights of `kind`."""
    if name is None:
        logger.info("%s", format_download_hint(kind))
        return BUNDLED_WEIGHTS[kind]
    if name not in PRETRAINED_MODELS or Path(name).is_file():
        return Path(name)
    path = get_installed_path(get_weights_directory(), PRETRAINED_MODELS[name])
    if not path.is_file():
        raise ValueError(f"{name} is not installed in {path.parent}. Run: crimedit weights get {name}")
    return path


@torch.no_grad()
def convert_weights(
    spec: PretrainedModelSpec,
    files: Mapping[str, StateDict],
    validator: NetworkValidator,
    dtype: torch.dtype = torch.float16,
) -> Weights:
    """The files are memory-mapped, so only the tensors that are cast or merged occupy memory."""
    tensors = spec.converter(Conversion(spec=spec, files=files, validator=validator, dtype=dtype))
    float32_prefixes = get_float32_prefixes(spec.config)
    tensors = {key: tensor if key.startswith(float32_prefixes) else tensor.to(dtype) for key, tensor in tensors.items()}
    return Weights(spec.config, tensors, name=spec.name)


@dataclass(frozen=True)
class InstallPlan:
    """The upstream files that are already on disk, by role. Creating a plan does not use the network."""

    spec: PretrainedModelSpec
    found: Mapping[str, Path]

    @classmethod
    def create(cls, spec: PretrainedModelSpec, paths: Sequence[Path] = ()) -> Self:
        from .download import find_cached_file  # its imports would slow every command

        cached = {role: path for role, source in spec.sources.items() if (path := find_cached_file(source))}
        plan = cls(spec, cached | find_local_files(spec, paths))
        for source in plan.missing.values():
            if not source.repository:
                raise ValueError(
                    f"The checkpoint of {spec.name} is not on Hugging Face. Download it from {source.path} and give "
                    "its path: with --from on the command line, or as the node's local_path."
                )
        return plan

    @property
    def missing(self) -> dict[str, Source]:
        return {role: source for role, source in self.spec.sources.items() if role not in self.found}

    def format_summary(self) -> str:
        """Describe the download and the licence."""
        sources = self.missing.values()
        repositories = ", ".join(dict.fromkeys(str(source.repository) for source in sources))
        download = f"about {sum(source.gigabytes for source in sources):.1f} GB from Hugging Face ({repositories})"
        licence = self.spec.config.inference.licence
        return f"{self.spec.name} needs {download if sources else 'no download'}. Licence: {licence}."

    def _convert_and_save(
        self, paths: Mapping[str, Path], output_path: Path, validator: NetworkValidator, dtype: torch.dtype
    ) -> str | None:
        """Return the message of a ValueError. Its traceback would keep the files mapped, and Windows locks those."""
        try:
            files = {role: read_state_dict(path) for role, path in paths.items()}
            save_weights(convert_weights(self.spec, files, validator, dtype), output_path)
        except ValueError as error:
            return str(error)
        return None

    def execute(
        self,
        directory: Path,
        validator: NetworkValidator,
        dtype: torch.dtype = torch.float16,
        progress: Callable[[int, int], None] | None = None,
    ) -> Path:
        """Download the missing files, write the weight file into `directory`, and delete the downloads."""
        from .download import download_file, hold_file_lock

        logger.info("%s", self.format_summary())
        for path in self.found.values():
            read_state_dict(path)  # an unreadable local file must fail before any download
        name = self.spec.name
        output_path = get_installed_path(directory, self.spec)
        download_directory = directory / f".{name}.downloads"
        was_installed = is_installed(directory, self.spec)
        directory.mkdir(parents=True, exist_ok=True)
        with hold_file_lock(directory / f".{name}.lock", lambda: progress(0, 1) if progress else None):
            if is_installed(directory, self.spec) and not was_installed:
                return output_path  # a concurrent call installed it
            downloads = {
                role: download_file(source, download_directory, progress) for role, source in self.missing.items()
            }
            logger.info("Converting %s.", name)
            if message := self._convert_and_save({**self.found, **downloads}, output_path, validator, dtype):
                for path in downloads.values():
                    if message.startswith(str(path)):  # only the rejected file is downloaded again
                        path.unlink()
                raise ValueError(message)
            shutil.rmtree(download_directory, ignore_errors=True)
        return output_path
