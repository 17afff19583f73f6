"""ODE solvers that integrate a denoiser down a sigma schedule. ComfyUI has its own under the same sampler names."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

type Denoiser = Callable[[Tensor, float], Tensor]
"""Maps a noisy latent and its sigma to the denoised estimate."""


def rescale_to_unit_variance(x: Tensor, last_sigma: float) -> Tensor:
    """DDIM schedules stop just above zero noise, and read their result in the variance-preserving scale."""
    return x / math.sqrt(1 + last_sigma**2)


def sample_euler(denoise: Denoiser, x: Tensor, sigmas: tuple[float, ...]) -> Tensor:
    """Euler's method, which equals DDIM (Song et al., 2021)."""
    for sigma, next_sigma in pairwise(sigmas):
        x = torch.lerp(denoise(x, sigma), x, next_sigma / sigma)
    return x


def sample_dpmpp_2m(denoise: Denoiser, x: Tensor, sigmas: tuple[float, ...]) -> Tensor:
    """DPM-Solver++(2M) (Lu et al., 2022). The first step, and a last step to zero noise, are first order."""
    previous_denoised = None
    previous_sigma = sigmas[0]
    for sigma, next_sigma in pairwise(sigmas):
        denoised = denoise(x, sigma)
        denoised_estimate = denoised
        if previous_denoised is not None and next_sigma > 0:
            step_ratio = math.log(sigma / next_sigma) / math.log(previous_sigma / sigma)
            denoised_estimate = denoised + (denoised - previous_denoised) * (step_ratio / 2)
        x = torch.lerp(denoised_estimate, x, next_sigma / sigma)
        previous_denoised = denoised
        previous_sigma = sigma
    return x


SOLVERS = {"euler": sample_euler, "dpmpp_2m": sample_dpmpp_2m}


def sample_ode(denoise: Denoiser, x: Tensor, sigmas: tuple[float, ...], sampler: str) -> Tensor:
    """Run the solver named `sampler` from the noisy latent `x`."""
    return rescale_to_unit_variance(SOLVERS[sampler](denoise, x, sigmas), sigmas[-1])
