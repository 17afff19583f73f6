"""CrimEdit's fixed task embeddings."""

import torch
from torch import Tensor, nn

from .architectures import get_architecture
from .config import ModelConfig


class TaskEmbedding(nn.Module):
    """Replaces a text prompt: context tokens, and for SDXL a pooled vector. Random until weights are loaded."""

    context: Tensor
    pooled: Tensor | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        token_count = get_architecture(config).context_length
        self.register_buffer("context", torch.randn(1, token_count, config.unet.context_dim))
        self.register_buffer("pooled", torch.randn(1, config.pooled_dim) if config.pooled_dim else None)


def build_task_embeddings(config: ModelConfig) -> nn.ModuleDict:
    """Build one embedding per supported task."""
    return nn.ModuleDict({task: TaskEmbedding(config) for task in sorted(config.inference.scales)})
