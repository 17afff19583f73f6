"""Infinite sequences of training pairs, read or generated. A pair depends only on the seed and its index."""

import logging
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...imaging.boxes import Box
from ...imaging.windows import Window
from ...samplers.reference_attention import letterbox_images
from .datasets.items import Dataset, DatasetKind, Sample
from .pairs import CounterfactualPair, ReferencePair
from .reference_pairs.generator import render_reference_pair
from .seeded_random import SeededRandom

logger = logging.getLogger(__name__)

# The ratio of the object's longer side to the window's side, in a range around the value that edits use.
OBJECT_SIZE_RATIOS = {"counterfactual": (0.15, 0.6), "reference": (0.5, 0.9)}
UNPADDED_PROBABILITY = 0.75  # of limiting a window to the image, where its object allows that
MAX_OFFSET_FRACTION = 0.25  # of the free space around the object
RINGING_THRESHOLD = 0.05  # resampling leaves values up to this beside a mask's edge


def get_scene_seed(split: str, index: int) -> int:
    """A renderer seed. Different splits, such as "held-out" and "0/train", give unrelated scenes."""
    return SeededRandom(f"{split}/{index}").getrandbits(62)


def generate_counterfactual_pair(
    index: int, *, seed: int, size: int, photo_directory: Path | None
) -> CounterfactualPair:
    from .synthetic.pairs import render_pair  # imports numba

    pair = render_pair(get_scene_seed(f"{seed}/train", index), size, photo_directory)
    return CounterfactualPair(image=pair.photo, background=pair.empty, mask=pair.mask)


def generate_reference_pair(index: int, *, seed: int, size: int) -> ReferencePair:
    return render_reference_pair(f"{seed}/train/{index}", size)


def crop_random_window(
    sample: Sample, kind: DatasetKind, size: int, rng: SeededRandom
) -> CounterfactualPair | ReferencePair:
    """A random square around the whole object, cropped as an edit crops its window: scaled, but never stretched."""
    frame = Box.from_image(sample.mask)
    subject = Box.from_mask(sample.mask)
    side = subject.longer_side / rng.sample_log_uniform(*OBJECT_SIZE_RATIOS[kind])
    if rng.sample_bernoulli(UNPADDED_PROBABILITY):
        side = min(side, frame.height, frame.width)
    side = Window.from_subject(subject, frame, size, side).side
    dy = int(rng.uniform(-MAX_OFFSET_FRACTION, MAX_OFFSET_FRACTION) * (side - subject.height))
    dx = int(rng.uniform(-MAX_OFFSET_FRACTION, MAX_OFFSET_FRACTION) * (side - subject.width))
    window = Window.from_subject(subject.shift_by(dy, dx), frame, size, side)

    def crop_channels(values: Tensor) -> Tensor:
        return window.downsample_to_grid(values, frame, size).clamp(0, 1).movedim(-1, 0).contiguous()

    image = crop_channels(sample.image)
    mask = crop_channels(sample.mask[..., None])
    mask = torch.where(mask > RINGING_THRESHOLD, mask, 0)
    if kind == "reference":
        reference = letterbox_images(sample.paired_image.movedim(-1, 0)[None], (size, size))[0]
        return ReferencePair(image=image, mask=mask, reference=reference)
    return CounterfactualPair(image=image, background=crop_channels(sample.paired_image), mask=mask)


@lru_cache(2)
def _get_permutation(item_count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(item_count, generator=SeededRandom(f"{seed}/epoch/{epoch}").generator)


@dataclass
class ShuffledPairs:
    """Visits every item once per epoch, in a new order each time. The next valid item replaces an invalid one."""

    dataset: Dataset
    size: int
    seed: int
    skipped_path: Path | None = None  # the file that lists invalid items
    _reported_errors: set[str] = field(default_factory=set)

    def __call__(self, index: int) -> Any:
        items = self.dataset.items
        epoch, position = divmod(index, len(items))
        permutation = _get_permutation(len(items), self.seed, epoch)
        for offset in range(len(items)):
            item = items[permutation[(position + offset) % len(items)]]
            try:
                sample = item.read_sample()
            except ValueError as error:
                self._report_error(f"{item.name}: {error}")
            else:
                rng = SeededRandom(f"{self.seed}/frame/{index}")
                return crop_random_window(sample, self.dataset.kind, self.size, rng)
        raise ValueError(f"none of the dataset's {len(items)} items can be read. Run with --dry-run for the reasons.")

    def _report_error(self, message: str) -> None:
        if message in self._reported_errors:
            return
        self._reported_errors.add(message)
        logger.warning("Skipped %s", message)
        if self.skipped_path:
            with self.skipped_path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{message}\n")
