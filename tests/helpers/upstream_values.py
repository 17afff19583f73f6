"""The weights and images on which the authors' code gave the outputs in fixtures/. Changing them invalidates those."""

import math
import zlib

import numpy as np
import torch

SEED = 3
DDIM_STEPS = 2


def make_tensor(file, key, shape):
    """A tensor that depends only on its file's name, its own name and its shape. Nothing is left as the identity."""
    if key.endswith("position_ids"):
        return torch.arange(shape[-1]).view(*shape)
    uniform = np.random.RandomState(zlib.crc32(f"{file} {key}".encode())).random_sample(math.prod(shape))
    tensor = (torch.from_numpy(uniform).float().view(*shape) - 0.5) * 12**0.5
    if len(shape) > 1 and key.endswith("weight") and "token_embedding" not in key:
        return tensor / math.prod(shape[1:]) ** 0.5 * (0.2 if "lora_B" in key or "fc_loc.2" in key else 1)
    if key.endswith("fc_loc.2.bias"):
        return tensor * 0.1 + torch.tensor([1, 0, 0, 0, 1, 0])
    if key.endswith("output_conv2.2.bias"):
        return tensor + 5  # or the last ReLU might leave no depth
    return tensor * 0.1 + key.endswith(("weight", "gamma"))


def make_images(size):
    """An 8-bit image and reference [size, size, 3], and a mask [size, size] that is not on the latent grid."""
    y, x = np.mgrid[:size, :size][..., None] / size
    image = (
        0.5 + 0.3 * np.sin([5, 9, 13] * x + [7, 3, 11] * y) + 0.2 * np.sign(np.sin(23 * x + 0.1) * np.sin(17 * y + 0.1))
    )
    reference = 0.5 + 0.5 * np.sin([19, 4, 8] * x * y + [2, 15, 6] * y)
    mask = ((x - 0.43) ** 2 + (y - 0.56) ** 2)[..., 0] < 0.22**2
    return (image * 255).round().astype(np.uint8), (reference * 255).round().astype(np.uint8), mask


def subsample_image(image):
    """About 32 × 32 of a image's pixels, on a grid that covers every offset within a latent cell."""
    step = len(image) // 32 | 1
    return image[::step, ::step]
