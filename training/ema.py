"""An exponential moving average (EMA) of the trained parameters.

`torch.optim.swa_utils.AveragedModel` would copy the frozen networks too, and cannot copy an FSDP module.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

WARMUP_STEPS = 10


class ExponentialMovingAverage:
    def __init__(self, parameters: Iterable[Tensor], decay: float) -> None:
        if not 0 < decay < 1:
            raise ValueError(f"ema_decay must be in (0, 1), got {decay}")
        self.parameters = list(parameters)
        self.decay = decay
        self.averages = [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def update_averages(self, step: int) -> None:
        """The decay warms up, so that the average spans about a tenth of a short run and not its initial weights."""
        decay = min(self.decay, step / (step + WARMUP_STEPS))
        torch._foreach_lerp_(self.averages, self.parameters, 1 - decay)

    @torch.no_grad()
    def _swap_values(self) -> None:
        for parameter, average in zip(self.parameters, self.averages, strict=True):
            value = parameter.clone()
            parameter.copy_(average)
            average.copy_(value)

    @contextmanager
    def swap_into_parameters(self) -> Iterator[None]:
        """Within the block the parameters hold the averages, and writing to them sets the averages."""
        self._swap_values()
        try:
            yield
        finally:
            self._swap_values()
