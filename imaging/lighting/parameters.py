"""The values that decide what shadow and reflection an object gets."""

import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

MAX_LIGHT_RADIUS = 40.0
"""The key light's angular radius, in degrees, at a `shadow_softness` of 1."""
MAX_SHADOW_LENGTH = 8.0
_MIN_LIGHT_HEIGHT = 0.06
"""Samples of a large light are kept at this sine of elevation or more, which bounds their shadows."""
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@dataclass(frozen=True, kw_only=True)
class Lighting:
    """A round key light, a uniform ambient light, the floor and the camera. The defaults are the studio look.

    Attributes:
        shadow_angle: where the shadow falls on the floor, in degrees: 0 away from the camera, 90 to the right.
        shadow_length: in object heights; the cotangent of the light's elevation.
        shadow_softness: the light's angular radius, as a share of `MAX_LIGHT_RADIUS`.
        shadow_opacity: the key light's share of the floor's light. At 0 only the ambient and contact shadows remain.
        reflection: the reflection's opacity at the contact line.
        camera_elevation: degrees above the floor, seen from the object's foot.
        shadow_tint: per color channel, the exponent of the share of light that remains in the shadow.
        is_studio: the backdrop is blank, so faint shadow is cut off and reflections fade early.
    """

    shadow_angle: float = 85.0
    shadow_length: float = 0.35
    shadow_softness: float = 0.55
    shadow_opacity: float = 0.45
    reflection: float = 0.0
    camera_elevation: float = 20.0
    shadow_tint: tuple[float, float, float] = (1.0, 1.0, 1.0)
    is_studio: bool = False

    @property
    def light_radius(self) -> float:
        """The key light's angular radius, in degrees."""
        return self.shadow_softness * MAX_LIGHT_RADIUS

    def get_control_values(self) -> dict[str, float]:
        """Return the six values that a user can set, by name."""
        return {name: value for name, value in asdict(self).items() if name not in ("shadow_tint", "is_studio")}


def sample_light(angle: float, length: float, radius: float, sample_count: int) -> tuple[Tensor, Tensor]:
    """Sample a round light of angular `radius` (degrees), whose center casts a shadow of that `angle` and `length`.

    Returns each sample's shadow offset (x, z) per unit of height [K,2], and its share of the floor's light [K].
    A `length` of 0 and a `radius` of 90 sample the sky.
    """
    index = torch.arange(sample_count)
    sine = ((index + 0.5) / sample_count).sqrt() * math.sin(math.radians(radius)) * (sample_count > 1)
    cosine = (1 - sine**2).sqrt()
    across = sine * (index * _GOLDEN_ANGLE).cos()
    tilted = sine * (index * _GOLDEN_ANGLE).sin()
    along = (cosine * length + tilted) / math.hypot(1, length)
    height = ((cosine - tilted * length) / math.hypot(1, length)).clamp(min=_MIN_LIGHT_HEIGHT)
    x = along * math.sin(math.radians(angle)) + across * math.cos(math.radians(angle))
    z = along * math.cos(math.radians(angle)) - across * math.sin(math.radians(angle))
    # The samples are uniform on the light's disk, so their density on the sphere is proportional to `cosine`.
    weights = height / cosine
    return torch.stack([x, z], 1) / height[:, None], weights / weights.sum()
