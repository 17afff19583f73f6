"""Converts trained tensors to a weight file."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..models.serialization import Weights
from .lora import get_merged_tensor

FLOAT32_PREFIXES = ("vae.", "depth.")


def _convert_for_storage(key: str, tensor: Tensor) -> Tensor:
    extremes = torch.stack(tensor.aminmax())  # finite only if the whole tensor is, and needs no copy
    if not extremes.isfinite().all():
        raise ValueError(f"{key} is not finite, so no weight file is written. Check the file passed as --init.")
    fits_float16 = not key.startswith(FLOAT32_PREFIXES) and extremes.half().isfinite().all()
    return tensor.to(torch.float16 if fits_float16 else torch.float32)


def export_weights(initial: Weights, trained: Mapping[str, Tensor]) -> Weights:
    """The weights in float16, except for `FLOAT32_PREFIXES` and any tensor that would overflow.

    Frozen tensors come from `initial`, so they keep the precision that bfloat16 drops during the run.
    """
    tensors = {
        key: _convert_for_storage(key, get_merged_tensor(key, value, trained)) for key, value in initial.tensors.items()
    }
    return Weights(initial.config, tensors)
