"""Shadows and reflections cast from an object's silhouette, at the image's resolution and without a model."""

from .casting import CastEffects, cast_effects, estimate_camera_elevation
from .fitting import fit_lighting
from .parameters import Lighting

__all__ = ["CastEffects", "Lighting", "cast_effects", "estimate_camera_elevation", "fit_lighting"]
