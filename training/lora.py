"""Low-rank adaptation (LoRA) of the target UNet, and merging of the adapters."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# Convolutions are adapted too: an inpainting UNet must learn to read the pixels under its mask, which it never saw.
TARGET_MODULES = "conv_in conv1 conv2 proj_in proj_out to_q to_k to_v to_out.0 ff.net.0.proj ff.net.2"
DOWN_SUFFIX = ".lora_A.default.weight"
UP_SUFFIX = ".lora_B.default.weight"


def add_lora(unet: Any, rank: int) -> None:
    """Add adapters to a diffusers UNet and freeze the rest. Alpha equals `rank`, so a layer changes by up @ down."""
    from peft import LoraConfig  # imports transformers, which takes seconds

    unet.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=TARGET_MODULES.split()))


def get_merged_tensor(key: str, initial_value: Tensor, trained: Mapping[str, Tensor]) -> Tensor:
    """The value of the weight file's tensor `key` after training, with its adapter merged if it has one."""
    layer = key.removesuffix(".weight")
    if layer + DOWN_SUFFIX not in trained:
        return trained.get(key, initial_value)
    delta = trained[layer + UP_SUFFIX].flatten(1) @ trained[layer + DOWN_SUFFIX].flatten(1)
    return initial_value + delta.view(initial_value.shape)
