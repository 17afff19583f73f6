"""The interface between a backend's UNet and the samplers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

type UNetCall = Callable[[Tensor], Tensor]  # a UNet with its timestep and context already bound


class DenoiserOutput(NamedTuple):
    prediction: Tensor  # [B, C, h, w]: noise or x0, as `InferenceConfig.prediction` says
    alpha: Tensor | None = None  # [B, 1, h, w]: the edited region, if the model predicts it


class Denoiser(nn.Module):
    """An architecture's computation around its UNet; the base class adds none.

    The UNet is an argument of `forward`, not a child, because ComfyUI's LoRAs and diffusers' adapters address its
    tensors by path. Child modules are stored in the weight file under their attribute names, and run in float32.
    """

    def __init__(self, config: Any, operations: Any = nn) -> None:
        super().__init__()
        self.config = config

    @staticmethod
    def get_unet_channels(config: Any) -> tuple[int, int]:
        """Return the input and output channel counts of the wrapped UNet."""
        return config.in_channels, config.out_channels

    @staticmethod
    def get_part_names(config: Any) -> list[str]:
        """Return the names of the child modules."""
        return []

    def forward(self, run_unet: UNetCall, x: Tensor, timestep: Tensor) -> DenoiserOutput:
        """`x` [B, C, h, w] is the noisy latent at unit variance, followed by the conditioning channels."""
        return DenoiserOutput(run_unet(x))
