"""An invertible mapping of linear float images into the range that the models were trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from ..imaging.color import linear_to_srgb, srgb_to_linear

WHITE_QUANTILE = 0.99
KNEE = 0.9
"""The encoded value of the white level. Brighter values share the range above it."""
_SAMPLE_STRIDE = 4


def count_color_channels(values: np.ndarray) -> int:
    """Return how many channels of [H,W,1 to 4] come before alpha."""
    return 1 if values.shape[2] < 3 else 3


@dataclass(frozen=True)
class ToneCurve:
    """The sRGB curve of `value / white`, with a linear shoulder that reaches 1 at `peak`. Alpha is not mapped."""

    white: float
    peak: float

    @classmethod
    def from_frames(cls, frames: Sequence[np.ndarray]) -> Self:
        colors = [np.nan_to_num(frame[..., : count_color_channels(frame)], posinf=0, neginf=0) for frame in frames]
        white = max(np.quantile(color[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE], WHITE_QUANTILE) for color in colors)
        peak = max(color.max() for color in colors)
        return cls(white=max(float(white), 1.0), peak=max(float(peak), 1.0))

    def _get_knots(self) -> tuple[list[float], list[float]]:
        """Return the shoulder's knots: sRGB-encoded values, and their values in 0..1."""
        if self.peak <= self.white:
            return [0, 1], [0, 1]
        encoded_peak = float(linear_to_srgb(torch.tensor(self.peak / self.white)))
        return [0, 1, max(encoded_peak, 1 / KNEE)], [0, KNEE, 1]

    def compress_range(self, values: np.ndarray) -> np.ndarray:
        """Map linear values [H,W,C] to a new float32 array in 0..1."""
        result = np.nan_to_num(values).clip(0, self.peak)
        color = result[..., : count_color_channels(values)]
        color[:] = np.interp(linear_to_srgb(torch.from_numpy(color / self.white)).numpy(), *self._get_knots())
        return result.clip(0, 1, out=result)

    def restore_range(self, pixels: np.ndarray, original: np.ndarray) -> np.ndarray:
        """Invert `compress_range` for edited `pixels` [H,W,3 or 4]. Unedited pixels are copied from `original`."""
        result = pixels.copy()
        encoded, compressed = self._get_knots()
        expanded = np.interp(pixels[..., :3], compressed, encoded).astype(np.float32)
        result[..., :3] = srgb_to_linear(torch.from_numpy(expanded)).numpy() * self.white
        if (pixels[..., 1:3] == pixels[..., :1]).all():
            result[..., 1:3] = result[..., :1]  # Vectorized powers can differ in the last bit between channels.
        if original.shape[:2] == pixels.shape[:2]:
            color_count = count_color_channels(original)
            is_unedited = pixels[..., :3] == self.compress_range(original)[..., :color_count]
            np.copyto(result[..., :3], original[..., :color_count], where=is_unedited.all(axis=2, keepdims=True))
        return result
