"""Named training configurations."""

from dataclasses import replace
from typing import Any

from ..models.config import (
    SD15_INPAINTING,
    SD_VAE,
    SDXL_INPAINTING,
    SDXL_VAE,
    GenieConfig,
    InferenceConfig,
    ModelConfig,
    VitConfig,
)
from ..models.legacy.config import PatchUNetConfig
from ..models.noise_schedule import SIGMAS, make_sigmas
from ..models.pixel_config import PixelUNetConfig
from .config import GENIE_NETWORKS, AugmentationConfig, LossConfig, TrainingConfig
from .optimizers import OptimizerConfig
from .schedule import Schedule

FIFTY_TIMESTEPS = list(range(981, 0, -20))
PROJECT_LICENCE = "GPL-3.0-or-later"


def _make_inference_config(timesteps: list[int], **fields: Any) -> InferenceConfig:
    fields.setdefault("noise_scale", float((1 + SIGMAS[timesteps[0]] ** 2).sqrt()))
    return InferenceConfig(sigmas=make_sigmas(timesteps), **fields)


_CRIMEDIT_BASE = TrainingConfig(
    preset_name="base",
    model=ModelConfig(
        unet=PixelUNetConfig(),
        inference=_make_inference_config(
            [999, 500, 150],
            size=256,
            scales={"remove": 0.0, "insert": 0.0},
            prediction="sample",
            dilation=1,
            guidance_region="effects",
            new_effects="carried",
            licence=PROJECT_LICENCE,
            origin="train_crimedit, preset base",
        ),
    ),
    schedule=Schedule(
        steps=40_000, batch_size=96, micro_batch_size=192, learning_rate=1.5e-3, warmup_steps=200, cooldown_fraction=0.6
    ),
    optimizer=OptimizerConfig(
        algorithm="muon", max_grad_norm=5.0, ema_decay=0.999, muon_momentum=0.95, muon_weight_decay=0.05
    ),
    augmentation=AugmentationConfig(
        color_error_std=0.05,
        shadow_probability=0.15,
        max_dilation=3,
        second_object_probability=0.12,
        loose_mask_probability=0.12,
        simulate_camera=True,
    ),
    compile_modules=True,
    save_every_steps=None,
    save_every_minutes=2,
    preview_count=0,
    quantize=True,
)

_CRIMEDIT_MINI = replace(
    _CRIMEDIT_BASE,
    preset_name="mini",
    model=ModelConfig(
        unet=PixelUNetConfig(widths=(24, 48, 96, 192), depths=(1, 1, 1, 3)),
        inference=replace(_CRIMEDIT_BASE.model.inference, size=128, origin="train_crimedit, preset mini"),
    ),
    schedule=Schedule(
        steps=5400, batch_size=24, micro_batch_size=24, learning_rate=2e-3, warmup_steps=50, cooldown_fraction=0.7
    ),
    optimizer=OptimizerConfig(algorithm="muon", ema_decay=0.999),
    augmentation=replace(_CRIMEDIT_BASE.augmentation, max_dilation=1),
    # This loss applies when the initial weights have the 64 px `patch_unet` architecture.
    loss=LossConfig(high_noise_bias=6, low_noise_fraction=0.15, use_sqrt_loss=True),
    compile_modules=False,
    save_every_steps=100,
    save_every_minutes=None,
    preview_count=6,
    quantize=False,
)

_CRIMEDIT_PAPER = TrainingConfig(
    preset_name="paper",
    model=ModelConfig(
        unet=SDXL_INPAINTING,
        vae=SDXL_VAE,
        inference=_make_inference_config(
            FIFTY_TIMESTEPS,
            size=512,
            scales={"remove": 1.5, "insert": 1.5},
            dilation=10,
            rule="time switch",  # Eq. 6
            guide_inserted_object=True,  # Eq. 4 applies to the inserted object's pixels too
            licence="CreativeML Open RAIL++-M",
            origin="train_crimedit",
        ),
    ),
    # The paper gives no number of steps.
    schedule=Schedule(steps=10_000, batch_size=512, micro_batch_size=8, learning_rate=1e-5),
)

_CRIMEDIT_LORA = replace(
    _CRIMEDIT_PAPER,
    preset_name="lora",
    schedule=Schedule(steps=10_000, batch_size=32, micro_batch_size=4, learning_rate=1e-4, warmup_steps=100),
    lora_rank=32,
)

_GENIE_MINI = TrainingConfig(
    preset_name="mini",
    model=ModelConfig(
        unet=PatchUNetConfig(
            in_channels=7,
            out_channels=3,
            widths=(64, 64),
            depths=(1, 1),
            layers=1,
            context_dim=64,
            head_dim=32,
            linear_projection=True,
            patch_size=4,
            use_wiener_skip=True,
        ),
        genie=GenieConfig(image_encoder=VitConfig(size=32, patch=8, width=64, layers=1, heads=2, hidden=128)),
        inference=_make_inference_config(
            [999, 850],
            size=48,
            scales={"replace": 1.0},
            prediction="sample",
            mask_fill_value=0.5,
            noise_scale=1.0,  # far below the first sigma: this network turns full noise into low-frequency artifacts
            licence=PROJECT_LICENCE,
            origin="train_genie, preset mini",
        ),
    ),
    schedule=Schedule(
        steps=2000, batch_size=16, micro_batch_size=16, learning_rate=2e-3, warmup_steps=50, cooldown_fraction=0.6
    ),
    optimizer=OptimizerConfig(algorithm="muon"),
    loss=LossConfig(high_noise_bias=6, low_noise_fraction=0.25),
    augmentation=AugmentationConfig(max_dilation=2),
    trained_networks=tuple(GENIE_NETWORKS),
    save_every_steps=100,
)

_GENIE_PAPER = TrainingConfig(
    preset_name="paper",
    model=ModelConfig(
        unet=SD15_INPAINTING,
        vae=SD_VAE,
        genie=GenieConfig(image_encoder=VitConfig()),
        inference=_make_inference_config(
            FIFTY_TIMESTEPS,
            size=512,
            scales={"replace": 5.0},
            mask_fill_value=0.5,
            licence="CreativeML Open RAIL-M",
            origin="train_genie",
        ),
    ),
    schedule=Schedule(steps=5200, batch_size=112, micro_batch_size=14, learning_rate=1e-5),
    epochs=10,
)

_GENIE_LORA = replace(
    _GENIE_PAPER,
    preset_name="lora",
    schedule=Schedule(steps=10_000, batch_size=16, micro_batch_size=2, learning_rate=1e-4, warmup_steps=100),
    epochs=None,
    lora_rank=32,
)

CRIMEDIT_PRESETS = {
    config.preset_name: config for config in (_CRIMEDIT_BASE, _CRIMEDIT_MINI, _CRIMEDIT_PAPER, _CRIMEDIT_LORA)
}
GENIE_PRESETS = {config.preset_name: config for config in (_GENIE_MINI, _GENIE_PAPER, _GENIE_LORA)}
