"""Seeded randomness for one training example."""

import math
import random

import torch
from torch import Tensor


class SeededRandom(random.Random):
    """Random numbers and CPU tensors that depend only on `key`."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.generator = torch.Generator().manual_seed(self.getrandbits(62))

    def sample_bernoulli(self, probability: float) -> bool:
        return self.random() < probability

    def sample_log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)
