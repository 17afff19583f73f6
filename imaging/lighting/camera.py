"""The pinhole camera that relates an object's image to the floor.

The unit is the object's longer side in the image, and the origin is the middle of its bottom edge. In the image, u
points right and v up. In space, x points right, y up and z along the floor, away from the camera.
"""

import math
from dataclasses import dataclass

from torch import Tensor

_MIN_RAY_DESCENT = 0.02
"""Rays at or above the horizon meet the floor at 1 / this many times the camera's distance."""


@dataclass(frozen=True)
class FloorCamera:
    """Looks at the origin from `distance`, at `elevation` degrees above the floor. Its focal length is `distance`.

    The origin is `offset` to the right of the optical axis, towards which lines that run away from the camera converge.
    """

    elevation: float
    distance: float
    offset: float = 0.0

    @property
    def sine(self) -> float:
        return math.sin(math.radians(self.elevation))

    @property
    def cosine(self) -> float:
        return math.cos(math.radians(self.elevation))

    def get_scale(self, y: Tensor | float, z: Tensor) -> Tensor:
        """Return the length in space that spans one unit of the image at height `y` and depth `z`."""
        return 1 + (z * self.cosine - y * self.sine) / self.distance

    def project_point(self, x: Tensor, y: Tensor | float, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return (u, v). A point behind the camera lands far outside the image."""
        scale = self.get_scale(y, z).clamp(min=0.05)
        return (x + self.offset) / scale - self.offset, (z * self.sine + y * self.cosine) / scale

    def unproject_column(self, u: Tensor, y: Tensor | float, z: Tensor) -> Tensor:
        """Return the x of the point at height `y` and depth `z` that appears at `u`."""
        return (u + self.offset) * self.get_scale(y, z).clamp(min=0.05) - self.offset

    def intersect_floor(self, v: Tensor, y: Tensor | float = 0.0) -> Tensor:
        """Return the z at which the rays through `v` reach the height `y`."""
        descent = (self.sine - v * self.cosine / self.distance).clamp(min=_MIN_RAY_DESCENT * self.sine)
        return (v * (1 - y * self.sine / self.distance) - y * self.cosine) / descent

    def intersect_wall(self, v: Tensor, z: Tensor) -> Tensor:
        """Return the y at which the rays through `v` reach the depth `z`."""
        advance = (self.cosine + v * self.sine / self.distance).clamp(min=0.05)
        return (v * self.get_scale(0.0, z) - z * self.sine) / advance
