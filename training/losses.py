"""The two papers' denoising losses (Eq. 1 in each), for Stable Diffusion UNets."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.diffusers.backend import DiffusersBackend
from ..backends.diffusers.networks import Networks
from ..models.genie.attention_fusion import Attention
from ..models.genie.sites import get_token_grid
from ..models.genie.spatial_alignment import warp_affine
from ..models.noise_schedule import SIGMAS, timestep_to_sigma
from ..samplers.conditioning import prepare_conditioning
from .config import LossConfig
from .data.seeded_random import SeededRandom
from .trainer import Batch

MAX_LOW_NOISE_TIMESTEP = 700
WIENER_SKIP_SIGMA = 0.15  # below this sigma a Wiener skip connection shrinks the error, so the loss weights it up
SQRT_EPSILON = 1e-3
MASKED_REGION_WEIGHT = 0.6
INSERTION_WEIGHT = 8  # of the insertion MSE: the slope of the square root at a typical insertion error


def compute_sqrt_loss(squared_error: Tensor, mask: Tensor, is_insertion: Tensor) -> Tensor:
    """Take the square root of each removal's MSE, inside and outside the mask separately.

    The few masked regions that cannot be predicted then dominate neither the batch nor their own shadows. Insertion
    keeps the MSE, because the root would favor examples without a shadow, and so produce weak shadows.
    """
    inside = (squared_error * mask).mean((1, 2, 3))
    outside = (squared_error * (1 - mask)).mean((1, 2, 3))
    removal = MASKED_REGION_WEIGHT * (inside + SQRT_EPSILON).sqrt() + (outside + SQRT_EPSILON).sqrt()
    return torch.where(is_insertion, INSERTION_WEIGHT * (inside + outside), removal).mean()


def sample_timestep(config: LossConfig, rng: SeededRandom) -> int:
    if rng.sample_bernoulli(config.low_noise_fraction):
        return int(MAX_LOW_NOISE_TIMESTEP * rng.random() ** 1.5)
    return int(len(SIGMAS) * rng.random() ** (1 / config.high_noise_bias))


class DenoisingLoss(nn.Module):
    """Each example's timestep and noise depend only on its seed, and not on its batch or process."""

    def __init__(self, networks: Networks, config: LossConfig) -> None:
        super().__init__()
        self.networks: Any = networks
        self.config = config

    def compile_modules(self) -> None:
        self.networks.unet.compile(dynamic=False)

    def get_metrics(self) -> dict[str, float]:
        """Figures for the log besides the loss, of which Eq. 1 has none."""
        return {}

    def run_denoiser(self, x: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        networks = self.networks
        target_image = batch["truth"]
        with torch.no_grad(), torch.autocast(target_image.device.type, enabled=False):
            clean = networks.encode_images(target_image)
            image = batch.get("image", target_image)
            conditioning = prepare_conditioning(DiffusersBackend(networks), image, batch["mask"], None)

        rngs = [SeededRandom(str(seed)) for seed in batch["seed"].tolist()]
        timestep = torch.tensor([sample_timestep(self.config, rng) for rng in rngs], device=clean.device)
        noise = torch.stack([rng.sample_normal(*clean.shape[1:]) for rng in rngs]).to(clean.device)
        sigma = timestep_to_sigma(timestep)
        scaled_noisy = (clean + sigma * noise) / (1 + sigma**2).sqrt()

        prediction = self.run_denoiser(torch.cat([scaled_noisy, conditioning.concat_latent], 1), timestep, batch)
        target = noise if networks.config.inference.prediction == "epsilon" else clean
        squared_error = F.mse_loss(prediction, target, reduction="none")
        if getattr(networks.config.unet, "use_wiener_skip", False):
            squared_error = squared_error * (1 + (WIENER_SKIP_SIGMA / sigma) ** 2)
        if self.config.use_sqrt_loss:
            return compute_sqrt_loss(squared_error, conditioning.concat_latent[:, :1], batch["insert"])
        return squared_error.mean()


class CrimEditLoss(DenoisingLoss):
    def run_denoiser(self, x: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        tasks = ["insert" if is_insertion else "remove" for is_insertion in batch["insert"].tolist()]
        return self.networks.run_denoiser(x, timestep, *self.networks.get_task_embeddings(tasks)).prediction


class GenieLoss(DenoisingLoss):
    def run_denoiser(self, x: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        networks = self.networks
        has_reference = batch["has_reference"].view(-1, 1, 1)
        with torch.no_grad():
            latent = networks.encode_images(batch["reference"])
        reference = networks.reference_encoder(batch["reference"], latent, sam=False)
        if networks.reference_encoder.sam:
            with torch.autocast(x.device.type, enabled=False):  # in 16 bits, an identity warp would blur the latent
                latent = warp_affine(latent, networks.reference_encoder.sam(latent))
        context = torch.where(has_reference, reference.context, reference.null_context)
        features = networks.extract_reference_features(replace(reference, latent=latent, context=context), timestep)

        # Rows without a reference are fused and then discarded, because DDP requires every parameter in every step.
        def fuse_reference(site: int, target: Tensor, attention: Attention) -> Tensor:
            structural = attention(target, target)
            grid = get_token_grid(target.shape[1], (x.shape[2], x.shape[3]), networks.config.patch_size)
            fused, _ = networks.fusion[site](target, structural, features[site], grid, attention)
            return torch.where(has_reference, fused, structural)

        return networks.run_denoiser(x, timestep, context, attention_hook=fuse_reference).prediction
