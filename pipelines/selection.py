"""Click-to-select: points and a box to a soft mask at the image's size."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..imaging.boxes import Box
from ..imaging.edge_refinement import refine_mask_edges
from ..imaging.filters import dilate_square, label_components, select_components
from ..imaging.validation import normalize_image
from ..models.segmenter import (
    SEGMENTER_NAME,
    SEGMENTER_SUMMARY,
    MaskCandidates,
    Segmenter,
    download_segmenter,
    find_segmenter,
    import_model_classes,
)

type Point = tuple[float, float]

CERTAIN_STABILITY = 0.75
"""Stability is the ratio of a candidate's areas at logits 1 and -1. A less stable candidate is checked by its box."""
MIN_REPEATED_STABILITY = 0.85
MIN_REPEATED_COVERAGE = 0.9
"""The mask that a candidate's bounding box gives must cover this share of it, and of the top-scoring candidate."""
MIN_REPEATED_IOU = 0.65
CERTAIN_REPEATED_IOU = 0.9
_MIN_STABILITY = 0.1
_FAIR_STABILITY = 0.4
_CERTAIN_SCORE = 0.85
_CONFIDENT_SCORE = 0.68
_MAX_APPENDAGE_CONTACT = 0.3
_MAX_APPENDAGE_RATIO = 3
_SMALL_ADDITION_RATIO = 1.5
MAX_POINT_COUNT = 64
CACHED_IMAGE_COUNT = 4
_MIN_ISLAND_SHARE = 0.05
"""Of the largest component's area. A smaller component without a click is dropped."""
_MAX_PINHOLE_CELLS = 6
_CLEANED_LOGIT = 2.0
_FINGERPRINT_SIDE = 700
_TRANSPARENT_GRAY = 0.5


@dataclass(frozen=True)
class SelectionPrompt:
    """In pixels of the image: `points` on the object and `exclude` off it as (x, y), and `box` as (x0, y0, x1, y1)."""

    points: tuple[Point, ...] = ()
    exclude: tuple[Point, ...] = ()
    box: tuple[float, float, float, float] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.points and self.box is None

    def validate_bounds(self, width: int, height: int) -> None:
        """Raise ValueError for a point outside the image, or a box that covers none of it."""
        if (point_count := len(self.points) + len(self.exclude)) > MAX_POINT_COUNT:
            raise ValueError(f"A selection takes at most {MAX_POINT_COUNT} points, got {point_count}.")
        for x, y in (*self.points, *self.exclude):
            if not (0 <= x <= width and 0 <= y <= height):
                raise ValueError(f"The point ({x:g}, {y:g}) is outside the {width}×{height} image.")
        if (box := self.get_unit_box(width, height)) and not (box[0] < box[2] and box[1] < box[3]):
            raise ValueError(f"The box {self.box} covers no area of the {width}×{height} image.")

    def get_unit_box(self, width: int, height: int) -> tuple[float, ...] | None:
        """Return `box` as shares of the image, with ordered corners and clipped to the frame."""
        if self.box is None:
            return None
        x0, x1 = sorted(min(max(x / width, 0.0), 1.0) for x in self.box[0::2])
        y0, y1 = sorted(min(max(y / height, 0.0), 1.0) for y in self.box[1::2])
        return x0, y0, x1, y1


def _sample_points(maps: Tensor, points: Sequence[Point]) -> Tensor:
    """Return the values [...,P] of `maps` [...,h,w] at `points`, which are shares of the width and height."""
    height, width = maps.shape[-2:]
    rows = [min(int(y * height), height - 1) for _, y in points]
    columns = [min(int(x * width), width - 1) for x, _ in points]
    return maps[..., rows, columns]


def choose_candidate(
    candidates: MaskCandidates,
    points: Sequence[Point],
    exclude: Sequence[Point],
    predict_from_box: Callable[[Sequence[float]], Tensor],
) -> Tensor:
    """Return the logits of the whole object: the largest credible candidate of those that satisfy the most clicks.

    The top-scoring candidate is often a part, and the largest is often a group of objects. A group has weak logits,
    but so has an object of many parts, such as a motorcycle. Only the object is found again from its bounding box.
    """
    click_counts = _count_satisfied_clicks(candidates.logits, points, exclude)
    is_consistent = click_counts == click_counts.max()
    logits = candidates.logits[is_consistent]
    scores = candidates.scores[is_consistent]
    top_index = scores.argmax()
    for index in (logits > 0).sum((1, 2)).argsort(descending=True):
        candidate = logits[index]
        if index == top_index:
            break
        stability = _compute_stability(candidate)
        is_top_preferred = scores[top_index] >= (
            _CERTAIN_SCORE if stability >= MIN_REPEATED_STABILITY else _CONFIDENT_SCORE
        )
        if is_top_preferred and _adds_appendage(logits[top_index], candidate, scores[index]):
            continue
        if stability >= CERTAIN_STABILITY:
            break
        if stability >= _MIN_STABILITY:
            box = Box.from_mask(remove_speckle(candidate, points, exclude))
            height, width = candidate.shape
            repeated = predict_from_box((box.left / width, box.top / height, box.right / width, box.bottom / height))
            satisfies_clicks = _count_satisfied_clicks(repeated, points, exclude) >= click_counts.max()
            if satisfies_clicks and _confirms_candidate(repeated, candidate, logits[top_index]):
                return repeated
    return candidate


def _compute_stability(logits: Tensor) -> float:
    return float((logits > 1).sum() / (logits > -1).sum().clamp(min=1))


def _confirms_candidate(repeated: Tensor, candidate: Tensor, top_logits: Tensor) -> bool:
    """Return whether the logits `repeated` are the whole of `candidate`, which a click on a detail leaves patchy.

    A surface that the clicked object only lies on is found again too, but without that object.
    """
    region = repeated > 0
    iou = (region & (candidate > 0)).sum() / (region | (candidate > 0)).sum()
    if iou >= CERTAIN_REPEATED_IOU and _compute_stability(candidate) >= _FAIR_STABILITY:
        return True
    is_covering = all(region[logits > 0].float().mean() >= MIN_REPEATED_COVERAGE for logits in (candidate, top_logits))
    return bool(is_covering and iou >= MIN_REPEATED_IOU and _compute_stability(repeated) >= MIN_REPEATED_STABILITY)


def _adds_appendage(top_logits: Tensor, logits: Tensor, score: Tensor) -> bool:
    """Return whether `logits` is the top-scoring candidate plus its shadow, its reflection or a separate object.

    These touch little of the object's outline and are about its size, whereas the rest of an object encloses a part
    or is much larger. A small addition with a high `score`, such as a lid or a stem, is not an appendage.
    """
    core = top_logits > 0
    region = logits > 0
    if score >= _CONFIDENT_SCORE and region.sum() < _SMALL_ADDITION_RATIO * core.sum():
        return False
    attached = select_components(region, core)
    outline = dilate_square(core, 3) & ~dilate_square(core, 1)
    has_little_contact = (attached & outline).sum() < _MAX_APPENDAGE_CONTACT * outline.sum()
    return bool(has_little_contact and attached.sum() < _MAX_APPENDAGE_RATIO * core.sum())


def _count_satisfied_clicks(logits: Tensor, points: Sequence[Point], exclude: Sequence[Point]) -> Tensor:
    return (_sample_points(logits, points) > 0).sum(-1) + (_sample_points(logits, exclude) <= 0).sum(-1)


def remove_speckle(logits: Tensor, points: Sequence[Point], exclude: Sequence[Point]) -> Tensor:
    """Drop small islands and fill pinholes in `logits` [h,w], unless a click is on them."""
    islands, _ = label_components(logits > 0)
    areas = islands.flatten().bincount()
    areas[0] = 0
    is_dropped = areas < _MIN_ISLAND_SHARE * areas.max()
    is_dropped[_sample_points(islands, points).long()] = False
    is_dropped[0] = False
    holes, _ = label_components(logits <= 0)
    is_filled = holes.flatten().bincount() <= _MAX_PINHOLE_CELLS
    is_filled[_sample_points(holes, exclude).long()] = False
    is_filled[0] = False
    return logits.masked_fill(is_dropped[islands], -_CLEANED_LOGIT).masked_fill_(is_filled[holes], _CLEANED_LOGIT)


class ObjectSelector:
    """Selects objects with a segmenter. It is thread-safe, and encodes each of the latest images only once."""

    def __init__(self, segmenter: Segmenter) -> None:
        self.segmenter = segmenter
        self._embeddings: OrderedDict[bytes, list[Tensor]] = OrderedDict()
        self._lock = threading.Lock()

    def encode_image(self, image: Tensor) -> list[Tensor]:
        """Return the embedding of `image` [H,W,C], from the cache if possible."""
        color = _get_visible_color(normalize_image(image))
        stride = math.ceil(math.sqrt(color.shape[0] * color.shape[1]) / _FINGERPRINT_SIDE)
        sample = color[::stride, ::stride].contiguous()
        key = hashlib.sha256(str(color.shape).encode() + sample.numpy().tobytes()).digest()
        with self._lock:
            if key not in self._embeddings:
                self._embeddings[key] = self.segmenter.encode_image(color)
                if len(self._embeddings) > CACHED_IMAGE_COUNT:
                    self._embeddings.popitem(last=False)
            self._embeddings.move_to_end(key)
            return self._embeddings[key]

    def select_object(self, image: Tensor, prompt: SelectionPrompt) -> Tensor:
        """Return the mask [H,W] of the object that `prompt` indicates in `image` [H,W,C]. Zeros for an empty prompt."""
        image = normalize_image(image)
        height, width = image.shape[:2]
        prompt.validate_bounds(width, height)
        if prompt.is_empty:
            return torch.zeros(height, width)
        color = _get_visible_color(image)
        points = [(x / width, y / height) for x, y in prompt.points]
        exclude = [(x / width, y / height) for x, y in prompt.exclude]
        logits = self._predict_logits(self.encode_image(color), points, exclude, prompt.get_unit_box(width, height))
        mask = refine_mask_edges(remove_speckle(logits, points, exclude), color)
        return torch.minimum(mask, image[..., 3]) if image.shape[2] == 4 else mask

    def _predict_logits(
        self, embedding: list[Tensor], points: list[Point], exclude: list[Point], box: Sequence[float] | None
    ) -> Tensor:
        def predict_from_box(box: Sequence[float]) -> Tensor:
            return self.segmenter.predict_masks(embedding, points=[], labels=[], box=box, multimask=False).logits[0]

        def predict_object(points: list[Point], exclude: list[Point], box: Sequence[float] | None = None) -> Tensor:
            labels = [1] * len(points) + [0] * len(exclude)
            # A box leaves no doubt between a part and the whole.
            candidates = self.segmenter.predict_masks(
                embedding, points=points + exclude, labels=labels, box=box, multimask=box is None
            )
            return choose_candidate(candidates, points, exclude, predict_from_box)

        logits = predict_object(points, exclude, box)
        if len(points) + len(exclude) + (box is not None) == 1:
            return logits
        # SAM predicts one object, and can overrule a click. Each overruled click adds or removes an object of its own.
        for point in points:
            if _sample_points(logits, [point]) <= 0:
                logits = torch.maximum(logits, predict_object([point], exclude))
        for point in exclude:
            if _sample_points(logits, [point]) > 0:
                parts = self.segmenter.predict_masks(embedding, points=[point], labels=[1]).logits
                smallest_part = parts[(parts > 0).sum((1, 2)).argmin()]
                if not (_sample_points(smallest_part, points) > 0).any():
                    logits = torch.minimum(logits, -smallest_part)
        return logits


def _get_visible_color(image: Tensor) -> Tensor:
    """Return [H,W,3]: `image`, over gray if it has alpha, so that hidden colors have no influence."""
    if image.shape[2] == 3:
        return image
    return (image[..., :3] - _TRANSPARENT_GRAY).mul_(image[..., 3:]).add_(_TRANSPARENT_GRAY)


def load_selector(
    weights_directories: Iterable[Path],
    *,
    device: str | torch.device = "cpu",
    download: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> ObjectSelector:
    """Load SAM 2.1. If it is not installed, `download` fetches it into the first of `weights_directories`."""
    directories = list(weights_directories)
    path = find_segmenter(directories)
    if path is None and not download:
        raise ValueError(
            f"Selection needs weights that are not in {directories[0] / SEGMENTER_NAME}. {SEGMENTER_SUMMARY} "
            "To get them, turn on `download` (on the command line, --download)."
        )
    import_model_classes()  # An unusable transformers is reported before the download.
    path = path or download_segmenter(directories[0], progress)
    return ObjectSelector(Segmenter.from_directory(path, device))
