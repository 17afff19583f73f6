"""Prepares weights for sampling only, with the least memory."""

from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ...models.architectures import get_architecture
from ...models.serialization import SCALE_SUFFIX, Weights, get_float32_prefixes
from .networks import Networks

_CROSS_ATTENTION_SUFFIXES = (".attn2.to_k.weight", ".attn2.to_v.weight")


def _iterate_tensors(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Read a file's tensors one at a time, not through the mapping, whose pages would stay beside the copies."""
    if weights.path is None:
        yield from weights.tensors.items()
        return
    with safe_open(weights.path, "pt", backend="pread") as file:
        stored_keys = set(file.keys())
        for key, tensor in weights.tensors.items():
            is_dequantized = key + SCALE_SUFFIX in stored_keys
            yield key, tensor if is_dequantized else file.get_tensor(key)


def load_networks(weights: Weights, device: torch.device, dtype: torch.dtype | None) -> Networks:
    """Without a `dtype`, latent models run in float16 on a GPU, and all others in float32.

    The VAE overflows in float16, so it follows `dtype` only to bfloat16. An architecture that does not support half
    precision keeps float32 weights, and the backend applies `dtype` by autocast.

    Task embeddings are constant, and so are the keys and values of cross-attention. Those replace their projections'
    weights, an eighth of SDXL, and each task's context becomes the one-hot rows that select its own.
    """
    config = weights.config
    if not get_architecture(config).supports_half_precision:
        dtype = torch.float32
    dtype = dtype or (torch.float16 if device.type != "cpu" and config.vae else torch.float32)
    float32_prefixes = get_float32_prefixes(config)
    networks = Networks.from_weights(weights).requires_grad_(False)
    parameters = networks.state_dict(keep_vars=True)
    has_fixed_context = not config.genie and any(key.endswith(_CROSS_ATTENTION_SUFFIXES) for key in parameters)
    tasks: list[Any] = list(networks.tasks.values()) if has_fixed_context else []
    tokens = torch.cat([task.context[0] for task in tasks]).to(device, torch.float32) if tasks else None
    tensors = {}
    for key, tensor in _iterate_tensors(weights):
        tensor = tensor.to(device)
        if tokens is not None and key.endswith(_CROSS_ATTENTION_SUFFIXES):
            tensor = tensor.float() @ tokens.T
            parameters[key].data = parameters[key].new_empty(tensor.shape)
        layout = torch.channels_last if tensor.ndim == 4 and ".sam." not in key else torch.preserve_format
        is_float32 = key.startswith(float32_prefixes) and not (key.startswith("vae.") and dtype == torch.bfloat16)
        tensors[key] = tensor.to(torch.float32 if is_float32 else dtype, memory_format=layout)
    networks.load_state_dict(tensors, assign=True)
    if tokens is not None:
        one_hot_rows = torch.eye(len(tokens), device=device, dtype=dtype)[None].chunk(len(tasks), 1)
        for task, rows in zip(tasks, one_hot_rows, strict=True):
            task.context = rows
    if networks.vae:
        from .stable_diffusion import optimize_vae

        optimize_vae(networks.vae)
    return networks.to(device)
