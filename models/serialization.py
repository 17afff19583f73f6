"""Reads and writes weight files: one safetensors file whose metadata holds the model's config. See docs/weights.md."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .architectures import get_float32_prefixes, list_part_names
from .atomic import write_atomically
from .config import ModelConfig
from .metadata import FORMAT_VERSION, NewerFormatError, config_from_dict, config_to_dict, upgrade_metadata

__all__ = [
    "BUNDLED_WEIGHTS",
    "DOWNLOAD_HINT",
    "FORMAT_VERSION",
    "Weights",
    "config_from_dict",
    "config_to_dict",
    "get_float32_prefixes",
    "load_weights",
    "read_model_config",
    "save_weights",
    "upgrade_metadata",
]

type Tensors = dict[str, Tensor]

BUNDLED_WEIGHTS = {
    "CrimEdit": Path(__file__).parent / "bundled" / "crimedit-mini.safetensors",
    "GENIE": Path(__file__).parent / "bundled" / "genie-mini.safetensors",
}
DOWNLOAD_HINT = "Use the bundled weights, or get others with `crimedit weights` or the Get Weights node."
METADATA_KEY = "crimedit"
SCALE_SUFFIX = ":scale"  # appended to an int8 tensor's key for its row scales
MIN_QUANTIZED_ELEMENTS = 2**14
_UNQUANTIZED_SUFFIXES = ("position_embedding", ".context")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def filter_prefix(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    """Return the tensors under `prefix`, with it removed from their keys."""
    return {key.removeprefix(f"{prefix}."): tensors[key] for key in tensors if key.startswith(f"{prefix}.")}


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


@dataclass(frozen=True)
class Weights:
    config: ModelConfig
    tensors: Tensors
    name: str = "the weights"  # for error messages
    path: Path | None = None  # the file that they were read from

    def get_part(self, prefix: str) -> Tensors:
        """Return the tensors of one network, without their prefix."""
        return filter_prefix(self.tensors, prefix)

    def validate_keys(self, expected: Iterable[str], found: Iterable[str]) -> None:
        """Raise ValueError unless the two sets of keys are equal."""
        expected = set(expected)
        found = set(found)
        differences = {"missing": sorted(expected - found), "unexpected": sorted(found - expected)}
        errors = [f"{label} keys ({len(keys)}): {', '.join(keys[:3])}" for label, keys in differences.items() if keys]
        if errors:
            raise ValueError(f"{self.name} does not match its own config: {'; '.join(errors)}. {DOWNLOAD_HINT}")

    def load_into_module(self, module: nn.Module, tensors: Mapping[str, Tensor], assign: bool = True) -> None:
        """Load `tensors`, which must have exactly the keys and shapes of `module`."""
        try:
            result = module.load_state_dict(tensors, strict=False, assign=assign)
        except RuntimeError as error:
            reason = str(error).splitlines()[-1].strip()
            raise ValueError(f"{self.name} does not match its own config: {reason} {DOWNLOAD_HINT}") from error
        self.validate_keys(result.missing_keys, result.unexpected_keys)


def quantize_tensors(tensors: Mapping[str, Tensor]) -> Tensors:
    """Store each large matrix or kernel as int8, with one float32 scale per row of its first dimension."""
    stored = dict(tensors)
    for key, tensor in tensors.items():
        if tensor.ndim < 2 or tensor.numel() < MIN_QUANTIZED_ELEMENTS or key.endswith(_UNQUANTIZED_SUFFIXES):
            continue
        tensor = tensor.detach().float()
        scale = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True) / 127
        if not scale.isfinite().all():
            raise ValueError(f"{key} is not finite and cannot be quantized")
        stored[key] = (tensor / scale.clamp(min=torch.finfo(torch.float32).tiny)).round().to(torch.int8)
        stored[key + SCALE_SUFFIX] = scale.flatten()
    return stored


def dequantize_tensors(stored: Mapping[str, Tensor]) -> Tensors:
    """Invert `quantize_tensors`, to float32."""
    tensors = dict(stored)
    for key, tensor in stored.items():
        if tensor.is_floating_point():
            continue
        scale = tensors.pop(key + SCALE_SUFFIX, None)
        if tensor.dtype != torch.int8 or scale is None or scale.shape != tensor.shape[:1]:
            raise ValueError(f"{key} is {tensor.dtype}, expected floating point, or int8 with a scale per row")
        tensors[key] = tensor.float().mul_(scale.view(-1, *[1] * (tensor.ndim - 1)))
    return tensors


def _read_header(path: Path) -> dict[str, Any]:
    """Read the safetensors header alone. `safe_open` maps the whole file, which fails when little memory is free."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > min(file_size - 8, _MAX_HEADER_BYTES):
            raise ValueError("it has no complete header")
        header = json.loads(file.read(header_size))
    offsets = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
    expected_size = 8 + header_size + max(offsets, default=0)
    if file_size != expected_size:
        raise ValueError(f"it has {file_size} bytes, expected {expected_size}")
    return dict(header.get("__metadata__") or {})


def read_model_config(path: Path) -> ModelConfig:
    """Read and validate a file's config from its header. Any problem is a ValueError that names the file."""
    try:
        if not path.is_file():
            raise FileNotFoundError
        text = _read_header(path).get(METADATA_KEY)
    except FileNotFoundError as error:
        raise ValueError(f"There is no weight file at {path}. {DOWNLOAD_HINT}") from error
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error}). {DOWNLOAD_HINT}") from error
    if text is None:
        raise ValueError(f"{path} is not a CrimEdit or GENIE weight file: it has no recipe. {DOWNLOAD_HINT}")
    try:
        return config_from_dict(json.loads(text))
    except NewerFormatError as error:
        raise ValueError(f"{path} {error}. Update the pack.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} has invalid metadata: {error}. {DOWNLOAD_HINT}") from error


def load_weights(path: Path, kind: str | None = None, read_tensors: Callable[[Path], Tensors] = load_file) -> Weights:
    """Load a weight file, which must be of `kind` ("CrimEdit" or "GENIE") if that is given.

    The default `read_tensors` memory-maps the file.
    """
    config = read_model_config(path)
    if kind and config.kind != kind:
        raise ValueError(f"{path} holds {config.kind} weights, and this job needs {kind} weights. {DOWNLOAD_HINT}")
    try:
        tensors = dequantize_tensors(read_tensors(path))
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{path} has invalid tensors: {error}. {DOWNLOAD_HINT}") from error
    weights = Weights(config, tensors, name=str(path), path=path)
    weights.validate_keys(list_part_names(config), {key.split(".")[0] for key in tensors})
    return weights


def save_weights(weights: Weights, path: Path, *, quantize: bool = False) -> None:
    """Write the current format atomically. Tensors keep their dtype, except those that `quantize` stores as int8."""
    tensors = quantize_tensors(weights.tensors) if quantize else weights.tensors
    metadata = {METADATA_KEY: json.dumps(config_to_dict(weights.config))}
    with write_atomically(path) as temporary_path:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, temporary_path, metadata)
