"""A LaMa file with random weights. The network has a fixed width, so its tensors are views of a few small tables."""

import math
from functools import cache

import torch


@cache
@torch.inference_mode(False)
def make_lama_tensors():
    from spandrel.architectures.LaMa import LaMa

    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in LaMa(in_nc=4, out_nc=3).state_dict().items()}
    table = torch.randn(8192, generator=torch.Generator().manual_seed(0))
    scale_table = cache(lambda fan_in: table / math.sqrt(fan_in))
    ones = torch.ones(1)
    tensors = {}
    for key, shape in shapes.items():
        if len(shape) == 4:
            tensors[key] = scale_table(math.prod(shape[1:])).as_strided(shape, (5, 7, 3, 1))
        elif key.endswith(("running_var", "weight")):
            tensors[key] = ones.expand(shape)
        elif shape:
            tensors[key] = scale_table(100)[: shape[0]]
    return tensors


def write_lama_file(path):
    torch.save(make_lama_tensors(), path)
    return path
