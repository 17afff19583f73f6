"""Splits a node's input batches into items, and joins the items' results into outputs."""

import logging
from collections.abc import Iterable, Sequence

import comfy.model_management
import torch
from torch import Tensor

from ..imaging.masks import MaskPolarity, merge_masks

logger = logging.getLogger(__name__)


def merge_if_enabled(masks: Tensor, is_enabled: bool, mask_marks: MaskPolarity = "auto") -> Tensor:
    """The batch `masks`, or one mask of all its objects, with the same polarity."""
    if not is_enabled:
        return masks
    return 1 - merge_masks(1 - masks.float()) if mask_marks == "background" else merge_masks(masks)


def to_output_device(tensor: Tensor) -> Tensor:
    return tensor.to(comfy.model_management.intermediate_device())


def stack_outputs(items: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    """One batch per output, from each item's outputs. A single item is not copied."""
    batches = (torch.stack(parts) if len(parts) > 1 else parts[0][None] for parts in zip(*items, strict=True))
    return [to_output_device(batch) for batch in batches]


def report_notices(notices_per_item: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Log each item's notices, and return them as UI output for the page and the API's history."""
    lines = []
    for index, notices in enumerate(notices_per_item):
        prefix = f"Item {index + 1}: " if len(notices_per_item) > 1 else ""
        lines += [prefix + notice for notice in notices]
    for line in lines:
        logger.warning("CrimEdit: %s", line)
    return {"text": lines}
