"""Encodes the fixed task prompts with SDXL's two CLIP text encoders, once, during conversion."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .state_dict import StateDict

CONTEXT_LENGTH = 77
START_TOKEN = 49406
END_TOKEN = 49407


@dataclass(frozen=True)
class Prompt:
    """The CLIP tokens are listed, so that no tokenizer files must be downloaded. A host test checks them."""

    text: str
    tokens: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class TextEncoderConfig:
    width: int
    layers: int
    heads: int
    hidden: int
    activation: str
    padding_token: int
    pooled_dim: int = 0


CLIP_L = TextEncoderConfig(
    width=768, layers=12, heads=12, hidden=3072, activation="quick_gelu", padding_token=END_TOKEN
)
CLIP_G = TextEncoderConfig(
    width=1280, layers=32, heads=20, hidden=5120, activation="gelu", padding_token=0, pooled_dim=1280
)


def _load_text_encoder(state_dict: StateDict, config: TextEncoderConfig) -> Any:
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection  # takes seconds

    arguments: dict[str, Any] = {
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "intermediate_size": config.hidden,
        "hidden_act": config.activation,
        "projection_dim": config.pooled_dim,
    }
    with torch.device("meta"):
        encoder = (CLIPTextModelWithProjection if config.pooled_dim else CLIPTextModel)(CLIPTextConfig(**arguments))
    # Only some classes and releases of transformers nest the layers under this attribute.
    prefix = "text_model." if hasattr(encoder, "text_model") else ""
    rules = {r"^(text_model\.)?(?=embeddings|encoder|final_layer_norm)": prefix}
    state_dict.drop_keys("position_ids").rename_keys(rules).load_into_module(encoder)
    return encoder


def _run_text_encoder(encoder: Any, token_ids: Tensor) -> tuple[Tensor, Tensor | None]:
    output = encoder(token_ids, position_ids=torch.arange(CONTEXT_LENGTH)[None], output_hidden_states=True)
    return output.hidden_states[-2], output.get("text_embeds")


def encode_prompts(
    state_dict: StateDict, config: TextEncoderConfig, prompts: list[Prompt]
) -> tuple[Tensor, Tensor | None]:
    """Return the penultimate hidden states [prompts, 77, width] and any pooled vectors [prompts, pooled_dim]."""
    rows = [[START_TOKEN, *prompt.tokens, END_TOKEN] for prompt in prompts]
    token_ids = torch.tensor([row + [config.padding_token] * (CONTEXT_LENGTH - len(row)) for row in rows])
    return _run_text_encoder(_load_text_encoder(state_dict, config), token_ids)
