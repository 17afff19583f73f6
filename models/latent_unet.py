"""The `latent_unet` architecture: a Stable Diffusion or SDXL inpainting UNet, with OSOR's optional alpha head."""

import torch
from torch import Tensor

from .denoiser import Denoiser, DenoiserOutput, UNetCall
from .noise_schedule import timestep_to_sigma

LATENT_CHANNELS = 4


class LatentDenoiser(Denoiser):
    def forward(self, run_unet: UNetCall, x: Tensor, timestep: Tensor) -> DenoiserOutput:
        """An output channel after the latent's is OSOR's alpha.

        Where alpha is 0, the prediction is the noise that leads back to the conditioning latent.
        """
        output = run_unet(x)
        if self.config.out_channels != LATENT_CHANNELS + 1:
            return DenoiserOutput(output)
        noise, logits = output.float().split([LATENT_CHANNELS, 1], 1)
        noisy_latent, _, image_latent = x.split([LATENT_CHANNELS, 1, LATENT_CHANNELS], 1)
        alpha = logits.sigmoid()
        sigma = timestep_to_sigma(timestep)
        identity_noise = (noisy_latent * (1 + sigma**2).sqrt() - image_latent) / sigma
        return DenoiserOutput(torch.lerp(identity_noise, noise, alpha), alpha)
