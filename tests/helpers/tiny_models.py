"""Narrow random networks of each architecture, in the layouts of the full-size ones."""

from dataclasses import replace

import torch
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.config import GenieConfig, InferenceConfig, ModelConfig, UNetConfig, VaeConfig, VitConfig
from crimedit.models.legacy.config import PatchUNetConfig
from crimedit.models.noise_schedule import make_sigmas
from crimedit.models.pixel_config import PixelUNetConfig
from crimedit.models.serialization import Weights

INFERENCE_CONFIG = InferenceConfig(
    size=64,
    scales={"remove": 1.5, "insert": 1.5},
    sigmas=make_sigmas([901, 501, 101]),
    noise_scale=8.4,
    licence="none",
    origin="a test",
    dilation=2,
)
VAE_CONFIG = VaeConfig(scale=0.13025, widths=(32, 32, 32, 32), layers=1)
SDXL = ModelConfig(
    unet=UNetConfig(
        in_channels=9,
        out_channels=4,
        widths=(32, 64),
        depths=(0, 2),
        layers=2,
        context_dim=48,
        head_dim=16,
        linear_projection=True,
        pooled_dim=24,
    ),
    inference=INFERENCE_CONFIG,
    vae=VAE_CONFIG,
)
OSOR_LAYOUT = replace(
    SDXL,
    unet=replace(SDXL.unet, out_channels=5),
    inference=replace(INFERENCE_CONFIG, scales={"remove": 0.0}, start_from_image=True),
)
SD15_GENIE = ModelConfig(
    unet=UNetConfig(
        in_channels=9, out_channels=4, widths=(32, 64, 64), depths=(1, 1, 0), layers=2, context_dim=48, heads=4
    ),
    inference=replace(INFERENCE_CONFIG, scales={"replace": 5.0}, mask_fill_value=0.5),
    vae=replace(VAE_CONFIG, scale=0.18215),
    genie=GenieConfig(image_encoder=VitConfig(size=28, patch=14, width=32, layers=2, heads=2, hidden=64)),
)
PIXEL = ModelConfig(
    unet=PixelUNetConfig(
        widths=(8, 8, 16, 64), depths=(1, 1, 1, 1), detector_depth=1, backbone_width=64, backbone_layers=3
    ),
    inference=replace(
        INFERENCE_CONFIG,
        sigmas=make_sigmas([999, 500, 150]),
        noise_scale=14.65,
        prediction="sample",
        dilation=1,
        guidance_region="effects",
        new_effects="carried",
    ),
)
PATCH = ModelConfig(
    unet=PatchUNetConfig(
        in_channels=7,
        out_channels=3,
        widths=(32, 32),
        depths=(0, 1),
        layers=1,
        context_dim=32,
        head_dim=32,
        linear_projection=True,
        patch_size=4,
        use_geometry=True,
        use_light_estimator=True,
        use_wiener_skip=True,
        flip_average=True,
        use_refiner=True,
    ),
    inference=replace(PIXEL.inference, sigmas=make_sigmas([999, 700]), noise_scale=1.0, guided_until=800),
)


def make_random_weights(config, seed=0):
    """No module is left as the identity, so that a mistake in any of them changes the output."""
    torch.manual_seed(seed)
    networks = Networks(config)
    if config.genie and config.genie.sam:
        networks.reference_encoder.sam.fc_loc[2].bias.data += torch.tensor([1.0, 0, 0, 0, 1, 0])
    if config.architecture == "pixel_unet":
        for parameter in networks.parameters():
            if not parameter.any():
                parameter.data.normal_(std=0.05)
    return Weights(config, dict(networks.state_dict()))


def make_scene(height=64, width=64, seed=0):
    """Return a smooth image [H,W,3] and two masks [H,W] that do not touch."""
    coarse = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    image = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")[0].movedim(0, -1).contiguous()
    left, right = torch.zeros(2, height, width)
    left[height // 3 : height // 2, width // 8 : width // 4] = 1
    right[height // 2 : 3 * height // 4, 5 * width // 8 : 3 * width // 4] = 1
    return image, left, right
