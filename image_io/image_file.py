"""A decoded image file."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .metadata import Metadata
from .tone_mapping import ToneCurve


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageFile:
    """The upright frames of a file, in its own RGB space, and what `write_image` needs to write them back.

    Attributes:
        frames: arrays [H,W,1 to 4] of one size, in uint8, uint16 or float32.
        tone_curve: for float frames, their mapping into 0..1.
        notices: what the user should be told about reading this file.
    """

    path: Path
    frames: tuple[np.ndarray, ...]
    metadata: Metadata = field(default_factory=Metadata)
    tone_curve: ToneCurve | None = None
    notices: tuple[str, ...] = ()

    @property
    def frame_count(self) -> int:
        return len(self.frames)

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.frames[0].shape[1], self.frames[0].shape[0]

    @property
    def is_grayscale(self) -> bool:
        return self.frames[0].shape[2] < 3

    @property
    def icc_profile(self) -> bytes | None:
        """The RGB profile of `pixels`. None means sRGB."""
        return None if self.is_grayscale or self.tone_curve else self.metadata.icc_profile

    @property
    def pixels(self) -> Tensor:
        """The first frame, as `get_frame` returns it."""
        return self.get_frame(0)

    def get_frame(self, index: int) -> Tensor:
        """Return a frame as a new float32 tensor [H,W,3 or 4] in 0..1."""
        values = self.frames[index]
        pixels = self.tone_curve.compress_range(values) if self.tone_curve else to_unit_range(values)
        return expand_to_rgb(torch.from_numpy(pixels))

    def get_compact_frame(self, index: int) -> Tensor:
        """Like `get_frame`, but an 8-bit frame stays uint8 and may share its memory."""
        values = self.frames[index]
        return expand_to_rgb(torch.from_numpy(values)) if values.dtype == np.uint8 else self.get_frame(index)


def to_unit_range(values: np.ndarray) -> np.ndarray:
    """Convert unsigned integers to float32 in 0..1. Floats keep their values."""
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    return np.divide(values, np.iinfo(values.dtype).max, dtype=np.float32)


def expand_to_rgb(pixels: Tensor) -> Tensor:
    """Repeat the gray channel of [H,W,1 or 2], and keep its alpha."""
    channel_count = pixels.shape[2]
    return pixels[..., [0, 0, 0, 1][: channel_count + 2]] if channel_count < 3 else pixels
