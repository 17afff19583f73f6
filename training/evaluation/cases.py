"""Evaluation cases, from generated scenes or a dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from ...imaging.filters import resize_image
from ..data.datasets.items import DatasetItem, DatasetKind, Split
from ..data.datasets.layouts import open_dataset
from ..data.pair_streams import get_scene_seed
from ..data.reference_pairs.generator import render_reference_pair

DATASET_KINDS: dict[str, DatasetKind] = {
    "remove": "counterfactual",
    "insert": "counterfactual",
    "move": "move",
    "replace": "reference",
}


@dataclass(frozen=True, kw_only=True)
class GroundTruth:
    """An image [H, W, 3] with an object, its mask [H, W], and whichever related images the source has."""

    image: Tensor
    mask: Tensor
    background: Tensor | None = None  # the image without the object
    moved_image: Tensor | None = None  # the image after the object has moved by `shift`
    moved_mask: Tensor | None = None
    shift: tuple[int, int] = (0, 0)  # (dx, dy) in pixels
    reference: Tensor | None = None  # another view of the object, of any size


@dataclass(frozen=True)
class EvaluationCase:
    name: str
    load_truth: Callable[[], GroundTruth]  # raises ValueError if the case's files are invalid


def _to_channels_last(image: Tensor) -> Tensor:
    return image.movedim(0, -1).contiguous()


def generate_scene(split: str, index: int, size: int, photo_directory: Path | None = None) -> GroundTruth:
    """A rendered scene that training never draws. Choose settings on "tuning", and report figures on "held-out"."""
    from ..data.synthetic.pairs import render_pair  # imports numba

    pair = render_pair(get_scene_seed(split, index), size, photo_directory)
    return GroundTruth(
        image=_to_channels_last(pair.photo),
        mask=pair.mask[0],
        background=_to_channels_last(pair.empty),
        moved_image=_to_channels_last(pair.moved_photo),
        moved_mask=pair.moved_mask[0],
        shift=(round(pair.shift[0]), round(pair.shift[1])),
    )


def generate_reference_scene(split: str, index: int, size: int) -> GroundTruth:
    pair = render_reference_pair(f"{split}/{index}", size)
    return GroundTruth(
        image=_to_channels_last(pair.image), mask=pair.mask[0], reference=_to_channels_last(pair.reference)
    )


def list_generated_cases(job: str, count: int, size: int) -> list[EvaluationCase]:
    generate = generate_reference_scene if job == "replace" else generate_scene
    return [EvaluationCase(f"scene {index}", partial(generate, "held-out", index, size)) for index in range(count)]


def _load_item(item: DatasetItem, kind: DatasetKind, size: int) -> GroundTruth:
    """Downscale the item until its shorter side is `size`. A `size` of 0 keeps the original."""
    sample = item.read_sample()
    scale = min(size / min(sample.mask.shape), 1) if size else 1
    height, width = (round(length * scale) for length in sample.mask.shape)

    def downscale_values(values: Tensor) -> Tensor:
        return resize_image(values, height, width).clamp(0, 1)

    make_truth = partial(GroundTruth, image=downscale_values(sample.image), mask=downscale_values(sample.mask))
    if kind == "reference":
        return make_truth(reference=sample.paired_image)
    if kind == "counterfactual":
        return make_truth(background=downscale_values(sample.paired_image))
    dx, dy = sample.shift
    return make_truth(moved_image=downscale_values(sample.paired_image), shift=(round(dx * scale), round(dy * scale)))


def list_dataset_cases(
    job: str, root: Path, split: Split, limit: int | None, size: int
) -> tuple[str, list[EvaluationCase]]:
    """The layout's name and the cases. A `limit` selects evenly spaced items, because adjacent ones are often alike."""
    dataset = open_dataset(root, split)
    if dataset.kind != DATASET_KINDS[job]:
        supported_jobs = " or ".join(name for name, kind in DATASET_KINDS.items() if kind == dataset.kind)
        raise ValueError(
            f"{root} ({dataset.layout}) has no ground truth for {job}. Use it to evaluate {supported_jobs}."
        )
    count = min(limit or len(dataset.items), len(dataset.items))
    items = [dataset.items[index * len(dataset.items) // count] for index in range(count)]
    return dataset.layout, [EvaluationCase(item.name, partial(_load_item, item, dataset.kind, size)) for item in items]
