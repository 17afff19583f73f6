"""Maps the steps of an edit's stages and windows to one increasing fraction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

type ProgressCallback = Callable[[float], object]


@dataclass
class Progress:
    """The interval from `start` to `end` of an edit's progress, which runs from 0 to 1."""

    callback: ProgressCallback | None = None
    start: float = 0.0
    end: float = 1.0
    _reported: float = 0.0

    def split_evenly(self, count: int) -> list[Self]:
        width = (self.end - self.start) / max(count, 1)
        return [
            type(self)(self.callback, start=self.start + index * width, end=self.start + (index + 1) * width)
            for index in range(count)
        ]

    def report_step(self, completed_steps: int, total_steps: int) -> None:
        """A window that is sampled again holds the fraction where it is."""
        self._reported = max(self._reported, self.start + (self.end - self.start) * completed_steps / total_steps)
        if self.callback is not None:
            self.callback(min(self._reported, 1.0))
