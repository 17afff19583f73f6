"""The light of a scene, as the effect detector estimates it and the pixel-space denoiser takes it."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

LIGHT_WIDTH = 7
# encoded = physical * scale + offset, about -1 to 1. The physical vector is the unit direction to the key light
# (x right, y up, z towards the camera), log(softness), key_share, sqrt(reflectivity) and camera_pitch in radians.
_SCALES = (1.5, 3.0, 1.5, 0.5, 3.0, 2.0, 2.0)
_OFFSETS = (0.0, -2.0, 0.0, 1.35, -1.7, -0.3, -1.0)


def encode_light(physical: Tensor) -> Tensor:
    """Map physical vectors [B, LIGHT_WIDTH] to the networks' range."""
    columns = zip(physical.unbind(1), _SCALES, _OFFSETS, strict=True)
    return torch.stack([column * scale + offset for column, scale, offset in columns], 1)


@dataclass(frozen=True)
class SceneLight:
    """The key light, the floor's gloss and the camera's pitch.

    Attributes:
        shadow_angle: where the shadow falls, in degrees: 0 away from the camera, 90 to the right.
        shadow_length: in object heights.
        softness: the tangent of the light's angular radius, from 0.004 (the sun) to 0.8.
        key_share: the key light's share of the floor's irradiance, 0 to 1.
        reflectivity: the opacity of a reflection in the floor, 0 to 1.
        camera_pitch: degrees below the horizon.
        confidence: of an estimate's `shadow_angle`, from 0 (no evidence) to 1.
    """

    shadow_angle: float
    shadow_length: float
    softness: float
    key_share: float
    reflectivity: float
    camera_pitch: float
    confidence: float = 1.0

    @classmethod
    def from_vector(cls, encoded: Tensor) -> Self:
        """Decode one estimate [LIGHT_WIDTH]. It is a mean, so uncertainty shortens its horizontal direction."""
        columns = zip(encoded.tolist(), _SCALES, _OFFSETS, strict=True)
        x, y, z, log_softness, key_share, gloss, pitch = ((value - offset) / scale for value, scale, offset in columns)
        y = min(max(y, 0.15), 0.999)
        horizontal = math.sqrt(1 - y * y)
        return cls(
            shadow_angle=math.degrees(math.atan2(-x, z)) % 360,
            shadow_length=horizontal / y,
            softness=math.exp(log_softness),
            key_share=min(max(key_share, 0.0), 1.0),
            reflectivity=min(max(gloss, 0.0), 1.0) ** 2,
            camera_pitch=min(max(math.degrees(pitch), 0.0), 90.0),
            confidence=min(math.hypot(x, z) / horizontal, 1.0),
        )

    def to_vector(self) -> Tensor:
        """The encoded vector [1, LIGHT_WIDTH]."""
        angle = math.radians(self.shadow_angle)
        y = 1 / math.hypot(1, self.shadow_length)
        direction = [-math.sin(angle) * self.shadow_length * y, y, math.cos(angle) * self.shadow_length * y]
        rest = [math.log(self.softness), self.key_share, math.sqrt(self.reflectivity), math.radians(self.camera_pitch)]
        return encode_light(torch.tensor([direction + rest]))


def append_light_token(context: Tensor, light: Tensor, is_known: Tensor | None = None) -> Tensor:
    """Append an encoded `light` [B, LIGHT_WIDTH] to the task embedding `context` [B, 1, C] as a second token.

    `is_known` [B, LIGHT_WIDTH] is 1 for the components to use, by default all. With none, the token has no effect.
    """
    is_known = torch.ones_like(light) if is_known is None else is_known
    token = F.pad(torch.cat([light * is_known, is_known], 1), (0, context.shape[2] - 2 * LIGHT_WIDTH))
    return torch.cat([context, token[:, None].to(context).expand(len(context), -1, -1)], 1)
