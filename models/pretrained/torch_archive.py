"""Reads the tensors of a TorchScript or PyTorch zip archive without importing or running anything that it names.

`torch.jit.load` runs an archive's code, and `torch.load(weights_only=True)` refuses TorchScript and any checkpoint
that also holds a configuration object.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .state_dict import StateDict

_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
}
_MAX_COMPRESSION_RATIO = 10  # PyTorch stores tensors uncompressed


class _InertObject(dict[Any, Any]):
    """Takes the place of any class or function in the pickle. It keeps items and attributes, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def extend(self, items: Any) -> None:
        """Called by the unpickler for a subclass of list."""


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(io.BytesIO(archive.read(f"{root}data.pkl")))
        self.archive = archive
        self.root = root
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each result is a new object, because a pickle can set attributes on what it is given.
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda data, offset, size, stride, *_: (
                None if data is None else data.as_strided(size, stride, offset)
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type(name, (_InertObject,), {})

    def persistent_load(self, persistent_id: Any) -> Tensor | None:
        _, storage_type, key, _, element_count = persistent_id
        dtype = _STORAGE_DTYPES.get(storage_type.__name__)
        if dtype is None or not element_count:
            return None
        if key not in self.storages:
            self.storages[key] = torch.frombuffer(bytearray(self.archive.read(f"{self.root}data/{key}")), dtype=dtype)
        return self.storages[key]


def _collect_tensors(value: Any, path: tuple[str, ...], visited_ids: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(path), value
    elif isinstance(value, dict) and id(value) not in visited_ids:
        visited_ids.add(id(value))
        for key, child in value.items():
            yield from _collect_tensors(child, (*path, str(key)), visited_ids)


def read_torch_archive(path: Path) -> StateDict:
    """Return the tensors under their dotted attribute paths, which for a module are its state dict's keys."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_COMPRESSION_RATIO * path.stat().st_size:
                raise ValueError("it is compressed too much to be a checkpoint")
            root = archive.namelist()[0].split("/")[0] + "/"
            return StateDict(str(path), dict(_collect_tensors(_InertUnpickler(archive, root).load(), (), set())))
    except OSError:
        raise
    except Exception as error:  # a malformed pickle can raise nearly any type
        raise ValueError(
            f"{path} is damaged, or is an archive and not a checkpoint ({error}). Unpack it, or download it again."
        ) from error
