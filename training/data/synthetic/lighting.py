"""Lights a background with the ray tracer's layers, with and without the targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....models.light_encoding import encode_light
from . import layout
from .image_ops import BatchRandom, blur_binomial, blur_coarsely, get_screen_grid, sample_image


class LitScene(NamedTuple):
    """Images are linear RGB [B, 3, H, W]."""

    without_target: Tensor
    with_target: Tensor
    pasted: Tensor  # the target without its effects
    alpha: Tensor  # [B, 1, H, W]
    light: Tensor  # [B, LIGHT_WIDTH], encoded


def _displace_transport(random: BatchRandom, variants: Tensor, relief: Tensor) -> Tensor:
    """Real ground is uneven, so its relief displaces shadows and reflections; waves displace reflections only."""
    displacement = relief * random.sample_uniform(-0.15, 0.15, 2) * random.sample_bernoulli(0.7)
    displacement = displacement + random.sample_field(10, channels=2) * random.sample_uniform() ** 3 * 0.02
    grid = get_screen_grid(random.size, variants.device) + displacement
    waves = random.sample_field(70, 12) * random.sample_bernoulli(0.25) * random.sample_uniform(0, 0.025)
    shadows = sample_image(blur_binomial(variants[:, :, : layout.REFLECTION].flatten(1, 2)), grid, "bilinear")
    reflections = blur_binomial(variants[:, :, layout.REFLECTION : layout.OBJECTS].flatten(1, 2))
    reflections = sample_image(reflections, grid + waves, "bilinear")
    return torch.cat([shadows.unflatten(1, (2, -1)), reflections.unflatten(1, (2, -1))], 2)


def _sample_external_shade(random: BatchRandom) -> Tensor:
    """CrimEdit's Eq. 2: shade from outside the frame, of foliage or of a building's straight edge."""
    screen = get_screen_grid(random.size, random.table.device)
    foliage = random.sample_field(5, 4) + random.sample_field(30, 18) * random.sample_uniform(0, 0.8)
    edge = (screen * random.sample_uniform(-4, 4, 2)).sum(1, keepdim=True)
    field = foliage.lerp(edge, random.sample_bernoulli(0.35)) - random.sample_uniform(-0.3, 1.4)
    return random.sample_bernoulli(0.27) * (field * random.sample_uniform(1, 4).exp()).sigmoid()


def light_scene(layers: Tensor, scene: Tensor, albedo: Tensor, effect_rate: Tensor) -> LitScene:
    """With probability 1 - `effect_rate` [B, 1, 1, 1], the target has no effects at all."""
    random = BatchRandom(layers)
    scene = scene[..., None, None]
    variants = layers[:, : layout.TARGET_ALPHA].float().unflatten(1, (2, layout.VARIANT_LAYERS))
    alpha = layers[:, layout.TARGET_ALPHA :].float()
    smooth_albedo = blur_coarsely(albedo, 4)
    relief = (blur_binomial(albedo) - smooth_albedo).mean(1, keepdim=True)
    transport = _displace_transport(random, variants, relief)

    # Glass lets light through, and focuses some of it into caustics.
    transmission = random.sample_bernoulli(0.05) * random.sample_uniform(0.25, 0.8)
    caustics = (random.sample_field(22) * random.sample_uniform(0, 0.6)).exp()
    effect_strength = random.sample_bernoulli(effect_rate) * (1 - transmission * caustics).clamp(min=-0.4)
    key_share = scene[:, layout.KEY_SHARE, None]
    fill_share = scene[:, layout.FILL_SHARE, None]
    blueness = random.sample_uniform(-0.3, 0.65) * key_share
    tint = torch.cat([-blueness, torch.zeros_like(blueness), blueness * 1.1], 1) + random.sample_uniform(-0.08, 0.08, 3)
    ambient_share = (1 - key_share - fill_share) * (
        tint + random.sample_field(5) * random.sample_uniform(0, 0.25)
    ).exp()
    ambient_share = ambient_share.clamp(max=1 - fill_share)
    gloss = (
        random.sample_bernoulli(0.34 + 0.4 * scene[:, layout.WALL_GLOSSY, None]) * random.sample_uniform(0.2, 1) ** 2
    )
    shadow_visibility = 1 - gloss * random.sample_uniform(-1, 1.3).clamp(0, 1)  # a mirror or water shows no shadow
    reflection_gain = random.sample_uniform(0.25, 1)
    reflectivity = (gloss * (1 + relief * random.sample_uniform(-4, 4)).clamp(0.2, 1.3)).clamp(max=0.97)
    exposure = random.sample_uniform(-0.4, 0.6).exp()
    occlusion_power = random.sample_uniform(0.8, 2.3)
    flattening = random.sample_uniform(-0.1, 0.7) * random.sample_bernoulli(0.6)  # shade hides the relief's own shadows
    bounce_strength = random.sample_uniform(0, 0.6)
    shade = _sample_external_shade(random)
    object_shade = 1 - shade * key_share * 0.85

    def render_variant(blocked: Tensor, objects: Tensor) -> Tensor:
        key = (1 - blocked[:, layout.KEY, None]) * (1 - shade)
        sky = (1 - blur_binomial(blocked[:, layout.SKY, None])).clamp(min=0.004) ** occlusion_power
        irradiance = (1 - ambient_share - fill_share) * key + ambient_share * sky + 0.003
        irradiance = irradiance + fill_share * (1 - blocked[:, layout.FILL, None])
        irradiance = irradiance + bounce_strength * blocked[:, layout.BOUNCE : layout.REFLECTION]
        surface = albedo.lerp(smooth_albedo, flattening * key_share * (1 - key)).clamp(min=1e-3) ** 2.2
        color = surface * (1 + (irradiance - 1) * shadow_visibility)
        reflection = blocked[:, layout.REFLECTION :] * reflectivity
        color = color * (1 - reflection[:, 3:]) + reflection[:, :3] * exposure * reflection_gain
        return color * (1 - objects[:, 3:]) + objects[:, :3] * exposure * object_shade

    without_target = render_variant(transport[:, 1], variants[:, 1, layout.OBJECTS :])
    with_target = render_variant(
        transport[:, 1].lerp(transport[:, 0], effect_strength), variants[:, 0, layout.OBJECTS :]
    )
    with_target = with_target.lerp(without_target, alpha * transmission)
    mismatch = (random.sample_bernoulli(0.1) * random.sample_color(-0.25, 0.25, 0.12)).exp()
    pasted = without_target.lerp(with_target * mismatch / object_shade, alpha)
    direction = scene[:, layout.LIGHT_DIRECTION : layout.LIGHT_DIRECTION + 3]
    log_softness = scene[:, layout.SOFTNESS, None].log()
    light = torch.cat([direction, log_softness, key_share, gloss.sqrt(), scene[:, layout.PITCH, None]], 1)
    return LitScene(without_target, with_target, pasted, alpha, encode_light(light.flatten(1)))
