"""Reads third-party checkpoints without running their code, and validates their keys and shapes."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..serialization import Tensors, filter_prefix

type Shapes = dict[str, tuple[int, ...]]

_RETRY_HINT = "Download it again."


def get_shapes(module: nn.Module) -> Shapes:
    return {key: tuple(tensor.shape) for key, tensor in module.state_dict().items()}


@dataclass(frozen=True)
class StateDict:
    name: str  # starts every error message about these tensors
    tensors: Tensors

    def filter_prefix(self, prefix: str) -> Self:
        return replace(self, name=f"{self.name} ({prefix})", tensors=filter_prefix(self.tensors, prefix))

    def drop_keys(self, pattern: str) -> Self:
        """Drop the keys in which `pattern` is found."""
        return replace(self, tensors={key: self.tensors[key] for key in self.tensors if not re.search(pattern, key)})

    def rename_keys(self, rules: Mapping[str, Any]) -> Self:
        """Apply `re.sub` to every key with each pattern and its replacement, in order."""
        keys = list(self.tensors)
        for pattern, replacement in rules.items():
            keys = [re.sub(pattern, replacement, key) for key in keys]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{self.name} holds some tensors twice, under different keys. Use the authors' own file.")
        return replace(self, tensors=dict(zip(keys, self.tensors.values(), strict=True)))

    def validate_shapes(self, expected: Shapes) -> Tensors:
        """Return the tensors if they have exactly the `expected` keys and shapes."""
        found = {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}
        differences = {
            "missing keys": [key for key in expected if key not in found],
            "unexpected keys": [key for key in found if key not in expected],
            "mismatched shapes": [
                f"{key} is {found[key]}, expected {shape}"
                for key, shape in expected.items()
                if found.get(key, shape) != shape
            ],
        }
        errors = [f"{label} ({len(keys)}): {keys[0]}" for label, keys in differences.items() if keys]
        if errors:
            raise ValueError(
                f"{self.name} is not the expected checkpoint: {'; '.join(errors)}. "
                "Check the file and the family's name."
            )
        return self.tensors

    def load_into_module(self, module: nn.Module) -> None:
        """Assign the tensors, in float32, to a module that was built on the meta device."""
        tensors = self.validate_shapes(get_shapes(module))
        module.load_state_dict({key: tensor.float() for key, tensor in tensors.items()}, assign=True)
        module.requires_grad_(False).eval()


def _flatten_tensors(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of nested dictionaries under dotted keys. Other values, such as step counts, are skipped."""
    if isinstance(content, Tensor):
        yield ".".join(path), content.detach()
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flatten_tensors(value, (*path, str(key)))


def _load_pickle(path: Path, is_zip: bool) -> Any:
    if is_zip and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated. {_RETRY_HINT}")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds more than tensors, and opening it could run code, so it is refused. "
            "Use the authors' own file, or a safetensors copy of its tensors."
        ) from error
    except (RuntimeError, EOFError) as error:
        raise ValueError(
            f"{path} is damaged, or is an archive and not a checkpoint. Unpack it, or download it again."
        ) from error


def read_state_dict(path: Path) -> StateDict:
    """Memory-map a safetensors or PyTorch file. The format is detected from the content."""
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{":
        try:
            return StateDict(str(path), load_file(path))
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged ({error}). {_RETRY_HINT}") from error
    if start.startswith((b"PK", b"\x80")):
        return StateDict(str(path), dict(_flatten_tensors(_load_pickle(path, is_zip=start.startswith(b"PK")))))
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise ValueError(f"{path} is a web page, not weights. Open its link in a browser, and download the file there.")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull` in its repository.")
    raise ValueError(f"{path} is neither a safetensors file nor a PyTorch checkpoint. {_RETRY_HINT}")
