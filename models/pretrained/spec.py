"""The description of a public model: its config, its upstream files and its converter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch

from ..config import ModelConfig, Task, UNetConfig, VaeConfig
from ..serialization import Tensors
from .state_dict import Shapes, StateDict
from .text_encoders import CLIP_G, CLIP_L, Prompt, TextEncoderConfig


@dataclass(frozen=True, kw_only=True)
class Source:
    """One upstream file."""

    repository: str | None  # on the Hugging Face Hub; None for a file that the user must download
    path: str  # in the repository, or else the URL of its download page
    gigabytes: float = 0.0
    # A glob for the end of its path in a local directory, in lower case and without the extension. It includes the
    # parent directories where only those distinguish two files, such as two UNets.
    local_pattern: str = ""
    revision: str = "main"


class NetworkValidator(Protocol):
    """Checks third-party tensors, under diffusers' keys, against the networks of the active backend."""

    def get_unet_shapes(self, config: UNetConfig) -> Shapes: ...

    def validate_vae(self, state_dict: StateDict, config: VaeConfig) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The input of a converter."""

    spec: "PretrainedModelSpec"
    files: Mapping[str, StateDict]  # by role in `spec.sources`
    validator: NetworkValidator
    dtype: torch.dtype  # for tensors that the converter computes


@dataclass(frozen=True, kw_only=True)
class PretrainedModelSpec:
    name: str
    summary: str
    config: ModelConfig
    sources: Mapping[str, Source]  # by role; the first is the model's main checkpoint
    key_pattern: str  # a regular expression that some key of the main checkpoint matches
    converter: Callable[[Conversion], Tensors]
    prompts: Mapping[Task, Prompt] = field(default_factory=dict)
    text_encoders: tuple[TextEncoderConfig, TextEncoderConfig] = (CLIP_L, CLIP_G)
    trained: bool = True  # False for an initialization for training, which cannot edit

    @property
    def main_role(self) -> str:
        return next(iter(self.sources))

    @property
    def gigabytes(self) -> float:
        return sum(source.gigabytes for source in self.sources.values())
