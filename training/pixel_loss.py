"""The loss of the pixel-space CrimEdit model: denoising for both tasks, and the detector's map and light."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.light_encoding import LIGHT_WIDTH, append_light_token
from ..models.noise_schedule import SIGMAS, timestep_to_sigma
from ..models.pixel_config import LATENT_SCALE
from ..models.pixel_layers import ConvBlock, TransformerBlock
from ..models.vision_transformer import TransformerLayer

LAST_TIMESTEP = len(SIGMAS) - 1
PURE_NOISE_RATE = 0.65
"""The share of examples at the last timestep, where the edit is decided."""
_HOLE_WEIGHT = 1.0
_EFFECT_WEIGHT = 5.0
_ABSOLUTE_ERROR_WEIGHT = 5.0
_DETECTOR_WEIGHT = 0.25
_LIGHT_WEIGHT = 0.12
_METRIC_NAMES = ("hole_db", "removed_db", "inserted_db", "detector_loss", "light_mse")


def sample_timesteps(insert: Tensor) -> Tensor:
    """Timesteps [B] for the boolean task flags `insert` [B]. A new shadow needs few low noise levels."""
    position = (torch.rand(len(insert), device=insert.device) / (1 - PURE_NOISE_RATE)).clamp(max=1)
    return (torch.where(insert, position, position**2) * LAST_TIMESTEP).long()


def compute_denoising_losses(
    prediction: Tensor, truth: Tensor, mask: Tensor, insert: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Per-example losses, and mean squared errors inside and outside the mask, for images in [-1, 1].

    Each region's error is rooted, so that holes which cannot be predicted do not drown the easy examples. The absolute
    error keeps a removal off unaffected pixels. Insertion stays nearly squared, as both would favor weak shadows.
    """
    difference = prediction - truth
    squared = difference.square().mean(1, keepdim=True)
    inside = (squared * mask).sum((1, 2, 3)) / (mask.sum((1, 2, 3)) + 300)
    outside = (squared * (1 - mask)).mean((1, 2, 3))
    absolute = ((difference.square() + 1e-5).sqrt() * (1 - mask)).mean((1, 2, 3))
    removal = _HOLE_WEIGHT * (inside + 2e-4).sqrt() + _EFFECT_WEIGHT * (outside + 2e-5).sqrt()
    removal = removal + _ABSOLUTE_ERROR_WEIGHT * absolute
    insertion = 0.3 * (inside + 1e-3).sqrt() + 1.3 * _EFFECT_WEIGHT * (outside + 3e-3).sqrt() + absolute
    return torch.where(insert, insertion, removal), inside.detach(), outside.detach()


def compute_detector_loss(logits: Tensor, image: Tensor, truth: Tensor, mask: Tensor, insert: Tensor) -> Tensor:
    """Cross-entropy and Dice loss against the pixels that a removal changes. A pasted object has no effects."""
    change = F.avg_pool2d(image - truth, 3, 1, 1).abs().amax(1, keepdim=True)
    effects = ((change - 0.015) / 0.04).clamp(0, 1) * (1 - mask) * ~insert.view(-1, 1, 1, 1)
    cross_entropy = (2 * effects * F.softplus(-logits) + (1 - effects) * F.softplus(logits)) * (1 - mask)
    predicted = logits.sigmoid() * (1 - mask)
    dice = (2 * (predicted * effects).sum((1, 2, 3)) + 100) / ((predicted + effects).sum((1, 2, 3)) + 100)
    return 3 * cross_entropy.mean() + 0.5 * (1 - dice.mean())


def _sample_known_light(insert: Tensor) -> Tensor:
    """Which components [B, LIGHT_WIDTH] of the light the denoiser is told. The direction's three go together."""
    is_given = torch.rand(len(insert), 1, device=insert.device) < 0.35 * insert[:, None]
    components = torch.rand(len(insert), LIGHT_WIDTH - 2, device=insert.device) < 0.85
    return (is_given & torch.cat([components[:, :1], components[:, :1], components], 1)).float()


class PixelLoss(nn.Module):
    """A batch has `image`, `truth`, `mask` and `insert`, and optionally the encoded `light` and a `timestep`."""

    def __init__(self, networks: Any) -> None:
        super().__init__()
        self.networks = networks
        self.compute_denoising_losses = compute_denoising_losses
        self.compute_detector_loss = compute_detector_loss
        self.metric_sums: Any = 0

    def compile_modules(self) -> None:
        """Regional compilation, which takes a fraction of the whole model's time."""
        for module in self.networks.modules():
            if isinstance(module, ConvBlock | TransformerBlock | TransformerLayer):
                module.compile(dynamic=False)
        for owner, name in (
            (self.networks.unet, "build_level_inputs"),
            (self.networks.unet, "compose_prediction"),
            (self.networks.detector, "build_pixel_input"),
            (self, "compute_denoising_losses"),
            (self, "compute_detector_loss"),
        ):
            setattr(owner, name, torch.compile(getattr(owner, name), dynamic=False))

    def get_metrics(self) -> dict[str, float]:
        """Means since the last call. The PSNRs are of single steps from pure noise."""
        if not isinstance(self.metric_sums, Tensor):
            return {}
        totals, counts = self.metric_sums.cpu()
        self.metric_sums = 0
        means = totals / counts.clamp(min=1)
        means[:3] = 10 * (4 / means[:3]).log10()
        rows = zip(_METRIC_NAMES, means.tolist(), counts.tolist(), strict=True)
        return {name: mean for name, mean, count in rows if count}

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        image, truth, mask, insert = (batch[key] for key in ("image", "truth", "mask", "insert"))
        timestep = batch["timestep"] if "timestep" in batch else sample_timesteps(insert)
        detection = self.networks.detector(image, mask)
        light = batch.get("light", detection.light.detach())
        tasks = self.networks.tasks
        context = torch.where(insert.view(-1, 1, 1), tasks["insert"].context, tasks["remove"].context)
        context = append_light_token(context, light, _sample_known_light(insert) * ("light" in batch))

        sigma = timestep_to_sigma(timestep)
        clean = 2 * truth - 1
        noisy = torch.addcmul(clean * LATENT_SCALE, sigma, torch.randn_like(clean)) / (1 + sigma**2).sqrt()
        x = torch.cat([noisy, mask, (2 * image - 1) * LATENT_SCALE, detection.conditioning], 1)
        prediction = self.networks.unet(x, timestep, context) / LATENT_SCALE
        losses, inside, outside = self.compute_denoising_losses(prediction, clean, mask, insert)
        detector_loss = self.compute_detector_loss(detection.logits, image, truth, mask, insert)
        light_loss = F.mse_loss(detection.light, light)

        is_last = timestep == LAST_TIMESTEP
        selections = torch.stack([is_last & ~insert, is_last & ~insert, is_last & insert]).float()
        errors = (torch.stack([inside, outside, outside]) * selections).sum(1)
        totals = torch.cat([errors, torch.stack([detector_loss, light_loss]).detach()])
        self.metric_sums = self.metric_sums + torch.stack([totals, F.pad(selections.sum(1), (0, 2), value=1)])
        return losses.mean() + _DETECTOR_WEIGHT * detector_loss + _LIGHT_WEIGHT * light_loss
