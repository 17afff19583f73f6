"""Infinite sequences of training examples.

An example depends only on the seed and its index, so resuming and the process count do not change the data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ...samplers.conditioning import dilate_mask
from ..config import AugmentationConfig
from .augmentation import apply_camera_augmentation, make_insertion_example, make_removal_example
from .pairs import CounterfactualPair, ReferencePair
from .seeded_random import SeededRandom

type Example = dict[str, Any]


@dataclass
class CrimEditExamples:
    """Each pair gives two removals and then one insertion: the paper's 2:1 ratio, for one read or render."""

    EXAMPLES_PER_PAIR: ClassVar[int] = 3

    get_pair: Callable[[int], CounterfactualPair]
    augmentation: AugmentationConfig
    seed: int
    _cached_pair: tuple[int, CounterfactualPair] | None = None

    def __getitem__(self, index: int) -> Example:
        pair_index, offset = divmod(index, self.EXAMPLES_PER_PAIR)
        if self._cached_pair is None or self._cached_pair[0] != pair_index:
            self._cached_pair = pair_index, self.get_pair(pair_index)
        rng = SeededRandom(f"{self.seed}/example/{index}")
        is_insertion = offset == self.EXAMPLES_PER_PAIR - 1
        make_example = make_insertion_example if is_insertion else make_removal_example
        example = make_example(self._cached_pair[1], rng, self.augmentation)
        if self.augmentation.simulate_camera:
            example = apply_camera_augmentation(example, rng)
        flip_dims = [-1] if (pair_index + offset) % 2 else []
        return {
            "image": example.image.flip(flip_dims),
            "mask": example.mask.flip(flip_dims),
            "truth": example.target.flip(flip_dims),
            "insert": is_insertion,
            "seed": rng.getrandbits(62),
        }


@dataclass
class GenieExamples:
    EXAMPLES_PER_PAIR: ClassVar[int] = 1

    get_pair: Callable[[int], ReferencePair]
    augmentation: AugmentationConfig
    seed: int

    def __getitem__(self, index: int) -> Example:
        pair = self.get_pair(index)
        rng = SeededRandom(f"{self.seed}/example/{index}")
        dilation = rng.choice([0, rng.randint(0, self.augmentation.max_dilation)])
        return {
            "truth": pair.image,
            "mask": dilate_mask(pair.mask[None], dilation)[0],
            "reference": pair.reference,
            "has_reference": not rng.sample_bernoulli(self.augmentation.reference_dropout),
            "seed": rng.getrandbits(62),
        }
