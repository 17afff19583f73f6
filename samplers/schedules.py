"""The sigma schedules and the initial noise of an inference configuration."""

import numpy as np
import torch
from torch import Tensor

from ..models.config import InferenceConfig
from ..models.noise_schedule import SIGMAS, sigma_to_timestep

MAX_STEPS = 1000
FAST_STEPS = 10
KARRAS_RHO = 7


def _get_unique_sigmas(timesteps: list[int]) -> list[float]:
    return SIGMAS[list(dict.fromkeys(timesteps))].tolist()


def get_sigmas(inference: InferenceConfig, steps: int | None = None) -> tuple[float, ...]:
    """The configured sigmas, or the same range of timesteps resampled to `steps` steps."""
    *sigmas, last_sigma = inference.sigmas
    if steps is None or steps == len(sigmas):
        return inference.sigmas
    if not 1 <= steps <= MAX_STEPS:
        raise ValueError(f"steps must be in [1, {MAX_STEPS}], got {steps}.")
    timesteps = [sigma_to_timestep(sigma) for sigma in sigmas]
    resampled = np.interp(np.linspace(0, len(sigmas) - 1, steps), range(len(sigmas)), timesteps)
    return (*_get_unique_sigmas(resampled.round().astype(int).tolist()), last_sigma)


def get_schedule(
    inference: InferenceConfig, steps: int | None = None, fast: bool = False
) -> tuple[tuple[float, ...], str]:
    """The sigmas and the solver's name. `fast` is DPM-Solver++ on the spacing of Karras et al. (2022), in few steps."""
    *sigmas, last_sigma = inference.sigmas
    is_already_short = len(sigmas) <= FAST_STEPS if steps is None else steps <= 1
    if not fast or is_already_short:
        return get_sigmas(inference, steps), inference.sampler
    step_count = len(get_sigmas(inference, steps or FAST_STEPS)) - 1
    # The configured schedule's coarse last steps smooth away some grain; ending at its lowest sigma would keep it all.
    min_sigma = sigmas[-1] ** 0.25 * max(sigmas[-2:]) ** 0.75
    spaced = np.linspace(sigmas[0] ** (1 / KARRAS_RHO), min_sigma ** (1 / KARRAS_RHO), step_count) ** KARRAS_RHO
    return (*_get_unique_sigmas([sigma_to_timestep(sigma) for sigma in spaced.tolist()]), last_sigma), "dpmpp_2m"


def generate_noise(shape: torch.Size, seed: int) -> Tensor:
    """The noise that ComfyUI's RandomNoise gives for `seed`."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
