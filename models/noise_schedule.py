"""Stable Diffusion's discrete noise schedule, shared by all architectures. A noisy latent is x0 + sigma * noise."""

import torch
from torch import Tensor

from .constants import get_constant

_BETAS = torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64) ** 2
SIGMAS = (1 / (1 - _BETAS).cumprod(0) - 1).sqrt().float()
_SIGMA_VALUES = tuple(SIGMAS.tolist())


def timestep_to_sigma(timestep: Tensor) -> Tensor:
    """Return sigmas [B, 1, 1, 1] for integer timesteps [B]."""
    return get_constant(_SIGMA_VALUES, timestep.device)[timestep.long()].view(-1, 1, 1, 1)


def sigma_to_timestep(sigma: float) -> int:
    """Return the timestep that is nearest in log sigma, as ComfyUI does."""
    return int((SIGMAS / sigma).log().abs().argmin())


def make_sigmas(timesteps: list[int]) -> tuple[float, ...]:
    """Return the sigmas of `timesteps`, followed by 0."""
    return (*SIGMAS[timesteps].tolist(), 0.0)
