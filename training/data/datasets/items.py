"""The types that every dataset reader yields."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

DatasetKind = Literal["counterfactual", "reference", "move"]
Split = Literal["train", "held-out", "all"]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One decoded item at its original size."""

    image: Tensor  # [H, W, 3]
    mask: Tensor  # [H, W]
    paired_image: Tensor  # the background or the scene after a move [H, W, 3], or a reference of any size
    shift: tuple[float, float] = (0, 0)  # (dx, dy) of a move, in pixels


@dataclass(frozen=True, slots=True, kw_only=True)
class DatasetItem:
    """Files that have not been read yet."""

    name: str
    scene: str
    reader: Callable[..., Sample]
    files: tuple[Any, ...]  # the arguments of `reader`

    def read_sample(self) -> Sample:
        """Raises ValueError if a file is missing, corrupt or inconsistent with the others."""
        return self.reader(*self.files)


@dataclass(frozen=True, kw_only=True)
class Dataset:
    layout: str
    kind: DatasetKind
    items: list[DatasetItem]
    warnings: list[str] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        names = "\n".join(item.name for item in self.items)
        return f"{len(self.items)} ({zlib.crc32(names.encode(errors='replace')):08x})"


def get_split_names(split: Split, *held_out_names: str) -> tuple[str, ...]:
    """The dataset's own split names that make up `split`."""
    return {"train": ("train",), "held-out": held_out_names, "all": ("train", *held_out_names)}[split]
