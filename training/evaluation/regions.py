"""PSNR over the regions of an edit, with errors pooled over images. Images are [H, W, 3] and masks [H, W]."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

EFFECT_THRESHOLD = 0.03  # a larger change in any channel belongs to an effect
MIN_SQUARED_ERROR = 1e-12


def find_effect_region(with_object: Tensor, without_object: Tensor, object_mask: Tensor | None = None) -> Tensor:
    """The pixels outside `object_mask` that the object changes: its shadows and reflections."""
    is_changed = (with_object - without_object).abs().amax(-1) > EFFECT_THRESHOLD
    return is_changed if object_mask is None else torch.logical_and(is_changed, object_mask == 0)


@dataclass
class _ErrorSums:
    input: float = 0.0
    result: float = 0.0
    value_count: int = 0

    def to_psnr(self, squared_error: float) -> float:
        return 10 * math.log10(self.value_count / max(squared_error, MIN_SQUARED_ERROR))


class RegionPSNR:
    """Accumulates the squared errors of an edit's input and result, by region name."""

    def __init__(self) -> None:
        self._sums: dict[str, _ErrorSums] = defaultdict(_ErrorSums)

    def add_errors(self, name: str, region: Tensor, input_image: Tensor, result: Tensor, target: Tensor) -> None:
        sums = self._sums[name]
        sums.input += float((input_image - target)[region].square().sum())
        sums.result += float((result - target)[region].square().sum())
        sums.value_count += target[region].numel()

    def get_input_psnr(self, name: str) -> float:
        return self._sums[name].to_psnr(self._sums[name].input)

    def get_result_psnr(self, name: str) -> float:
        return self._sums[name].to_psnr(self._sums[name].result)

    def get_gains(self) -> dict[str, float]:
        """The result's PSNR minus the input's, for each region that has pixels."""
        names = [name for name, sums in self._sums.items() if sums.value_count]
        return {name: self.get_result_psnr(name) - self.get_input_psnr(name) for name in names}
