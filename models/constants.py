"""Small constant tensors, cached per device because a host-to-device copy synchronizes the GPU."""

from functools import cache

import torch
from torch import Tensor


@cache
@torch.inference_mode(False)  # autograd cannot use a tensor that was created in inference mode
def get_constant(values: tuple[object, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(values, device=device, dtype=dtype)
