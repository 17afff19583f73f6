"""Random scene descriptions for the ray tracer. The first target stands at the origin; the camera looks along -z."""

from typing import NamedTuple

import numpy as np

from . import layout
from .shapes import Shape, sample_cutout_shape, sample_procedural_shape

# Sun, lamp or window, and overcast: probability, range of softness, and range of the key light's share.
_LIGHT_STYLES = ((0.4, (0.004, 0.035), (0.68, 0.985)), (0.44, (0.03, 0.5), (0.3, 0.92)), (0.16, (0.2, 0.8), (0, 0.5)))
_NEIGHBOR_COUNTS = (0, 0, 0, 1, 1, 2, 2, 3, 4, 7)
_PLACEMENT_ATTEMPTS = 30
_MAX_CUTOUT_PITCH = np.radians(48)  # a cut-out has no top view


class SceneDescription(NamedTuple):
    scene: np.ndarray  # [SCENE_WIDTH]
    instances: np.ndarray  # [MAX_INSTANCES, INSTANCE_WIDTH], targets first
    primitives: np.ndarray  # [MAX_INSTANCES, MAX_PRIMITIVES, PRIMITIVE_WIDTH]


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _sample_light(rng: np.random.Generator, softness: float) -> np.ndarray:
    azimuth = rng.uniform(0, 2 * np.pi)
    elevation = np.radians(rng.triangular(8, 42, 88))
    direction = np.array([np.cos(elevation) * np.sin(azimuth), np.sin(elevation), np.cos(elevation) * np.cos(azimuth)])
    distance = 200 if rng.uniform() < 0.75 else rng.uniform(4, 10)
    return np.append(direction * distance, softness * distance)


def _sample_camera(rng: np.random.Generator, scene: np.ndarray, target: Shape, object_ratio: float | None) -> float:
    """Write the camera into `scene`, and return the frame's half-width at the target."""
    pitch = scene[layout.PITCH]
    if object_ratio is None:
        object_ratio = _sample_log_uniform(rng, 0.14, 0.85) if rng.uniform() < 0.4 else rng.uniform(0.3, 0.62)
    half_angle = _sample_log_uniform(rng, 0.12, 0.6)
    distance = max(0.5 / object_ratio / half_angle, 1.5)
    half_width = distance * half_angle
    forward = np.array([0, -np.sin(pitch), -np.cos(pitch)])
    level_right = np.array([1.0, 0, 0])
    level_up = np.cross(level_right, forward)
    roll = rng.normal(0, 0.03)
    right = np.cos(roll) * level_right + np.sin(roll) * level_up
    up = np.cos(roll) * level_up - np.sin(roll) * level_right
    offset = rng.normal(0, 0.12 if rng.uniform() < 0.6 else 0.4, 2).clip(-0.85, 0.85) * half_width
    camera = np.array([0, target.half_extent[1], 0]) + right * offset[0] + up * offset[1] - forward * distance
    camera[1] = max(camera[1], 0.15)
    scene[: layout.KEY_LIGHT] = [*camera, *right * half_angle, *up * half_angle, *forward]
    return half_width


def _sample_wall(rng: np.random.Generator, scene: np.ndarray, target: Shape, half_width: float) -> None:
    """A near wall that takes shadows, or a distant backdrop that does not."""
    is_near = rng.uniform() < 0.36
    yaw = rng.uniform(-1.4, 1.4) if is_near and rng.uniform() < 0.4 else rng.uniform(-0.8, 0.8)
    gap = _sample_log_uniform(rng, 0.03, 2) if is_near else half_width * _sample_log_uniform(rng, 0.7, 14)
    scene[layout.WALL : layout.WALL + 3] = np.sin(yaw), np.cos(yaw), 1.1 * target.half_extent[::2].max() + gap
    scene[layout.WALL_SHADED] = is_near
    scene[layout.WALL_GLOSSY] = is_near and rng.uniform() < 0.2
    scene[layout.ROUGHNESS] = _sample_log_uniform(rng, 0.003, 0.05) if rng.uniform() < 0.5 else rng.uniform(0.04, 0.35)
    scene[layout.REFLECTION_FADE] = rng.uniform(0, 3) * (rng.uniform() < 0.5)


def _sample_lights(rng: np.random.Generator, scene: np.ndarray) -> None:
    style = rng.choice(len(_LIGHT_STYLES), p=[probability for probability, _, _ in _LIGHT_STYLES])
    _, softness_range, share_range = _LIGHT_STYLES[style]
    softness = _sample_log_uniform(rng, *softness_range)
    key_share = rng.uniform(*share_range)
    key = _sample_light(rng, softness)
    if scene[layout.WALL_SHADED]:
        normal = np.array([scene[layout.WALL], 0, scene[layout.WALL + 1]])
        if rng.uniform() < 0.8:  # light the wall, so that the shadow climbs it
            key[:3] -= 2 * min(key[:3] @ normal, 0) * normal
            key[1] *= rng.uniform(0.4, 1)
    has_fill = style == 1 and rng.uniform() < 0.55
    scene[layout.KEY_LIGHT : layout.KEY_LIGHT + 4] = key
    scene[layout.FILL_LIGHT : layout.FILL_LIGHT + 4] = _sample_light(rng, _sample_log_uniform(rng, 0.02, 0.5))
    # A pasted cut-out is often lit from another side than its new scene.
    target_light = key if rng.uniform() < 0.75 else _sample_light(rng, softness)
    scene[layout.TARGET_LIGHT : layout.TARGET_LIGHT + 4] = target_light
    scene[layout.KEY_SHARE] = key_share
    scene[layout.FILL_SHARE] = (1 - key_share) * rng.uniform(0.2, 0.7) * has_fill
    scene[layout.SOFTNESS] = softness
    scene[layout.LIGHT_DIRECTION : layout.LIGHT_DIRECTION + 3] = key[:3] / np.linalg.norm(key[:3])


def _sample_instance(
    rng: np.random.Generator, shape: Shape, position: np.ndarray, scale: float, texture_count: int
) -> np.ndarray:
    is_cutout = shape.rows[0, layout.PRIMITIVE_KIND] == layout.CUTOUT
    yaw = rng.normal(0, 0.2) if is_cutout else rng.uniform(0, 2 * np.pi)
    height = rng.choice(
        [0, rng.uniform(0.03, 0.5), -rng.uniform(0.1, 0.6) * shape.half_extent[1]], p=[0.94, 0.03, 0.03]
    )
    saturation = rng.uniform(0, 1.1, (3, 1))
    colors = np.exp(rng.uniform(-4, -0.1, (3, 1)) + rng.normal(0, 1, (3, 3)) * saturation).clip(0.004, 0.9)
    colors[rng.uniform(size=3) < 0.15] = rng.uniform(0.6, 0.95)
    instance = np.zeros(layout.INSTANCE_WIDTH, np.float32)
    instance[layout.PRIMITIVE_COUNT] = len(shape.rows)
    instance[layout.POSITION : layout.SCALE] = position[0], height * scale, position[2], np.cos(yaw), np.sin(yaw)
    instance[layout.SCALE] = scale
    instance[layout.BOUNDING_CENTER_Y] = scale * (height + shape.half_extent[1])
    instance[layout.BOUNDING_RADIUS] = scale * shape.radius
    instance[layout.TEXTURE_INDEX] = rng.integers(texture_count)
    instance[layout.TEXTURE_AMOUNT] = 1 if is_cutout else np.clip(rng.uniform(-0.3, 1.5), 0, 1)
    instance[layout.TEXTURE_SCALE] = _sample_log_uniform(rng, 0.1, 1)
    instance[layout.SPECULAR] = 0 if is_cutout else rng.uniform() ** 3
    instance[layout.COLORS :] = colors.ravel()
    return instance


def is_position_free(
    scene: np.ndarray, position: np.ndarray, footprint: float, occupied: list[tuple[np.ndarray, float]]
) -> bool:
    """Whether a disc of radius `footprint` on the floor clears the wall, the camera and the `occupied` discs."""
    wall_distance = position[::2] @ scene[layout.WALL : layout.WALL + 2] + scene[layout.WALL + 2]
    if wall_distance < footprint or position[2] > scene[layout.CAMERA + 2] * 0.4:
        return False
    return all(np.linalg.norm(position - center) > footprint + radius for center, radius in occupied)


def _overlaps_target(scene: np.ndarray, center: np.ndarray, target: Shape) -> bool:
    """An object that the target hides would teach the model to invent objects in holes."""
    to_center = center - scene[:3]
    to_target = np.array([0, target.half_extent[1], 0]) - scene[:3]
    return np.linalg.norm(np.cross(to_center, to_target)) / np.linalg.norm(to_center) < 0.33


def sample_scene(
    rng: np.random.Generator, texture_count: int, cutout_extents: np.ndarray, object_ratio: float | None = None
) -> SceneDescription:
    """With `object_ratio`, there is one target, and its longest side spans that share of the frame."""
    scene = np.zeros(layout.SCENE_WIDTH, np.float32)
    instances = np.zeros((layout.MAX_INSTANCES, layout.INSTANCE_WIDTH), np.float32)
    primitives = np.zeros((layout.MAX_INSTANCES, layout.MAX_PRIMITIVES, layout.PRIMITIVE_WIDTH), np.float32)
    pitch = np.radians(rng.triangular(2, 16, 58) if rng.uniform() < 0.88 else rng.uniform(45, 85))
    scene[layout.PITCH] = pitch
    cutout_rate = 0.45 if len(cutout_extents) and pitch < _MAX_CUTOUT_PITCH else 0

    def sample_shape() -> Shape:
        return sample_cutout_shape(rng, cutout_extents) if rng.uniform() < cutout_rate else sample_procedural_shape(rng)

    target = sample_shape()
    half_width = _sample_camera(rng, scene, target, object_ratio)
    _sample_wall(rng, scene, target, half_width)
    _sample_lights(rng, scene)
    target_count = rng.choice([1, 2, 3], p=[0.82, 0.13, 0.05]) if object_ratio is None else 1
    instance_count = target_count + rng.choice(_NEIGHBOR_COUNTS)
    occupied: list[tuple[np.ndarray, float]] = []
    shape = target
    position = np.zeros(3)
    scale = 1.0
    for _ in range(_PLACEMENT_ATTEMPTS):
        index = len(occupied)
        footprint = scale * shape.half_extent[::2].mean()
        center = position + np.array([0, scale * shape.half_extent[1], 0])
        is_hidden = _overlaps_target(scene, center, target) and rng.uniform() < 0.9
        if index == 0 or (is_position_free(scene, position, footprint, occupied) and not is_hidden):
            occupied.append((position, footprint))
            instances[index] = _sample_instance(rng, shape, position, scale, texture_count)
            instances[index, layout.IS_TARGET] = index < target_count
            primitives[index, : len(shape.rows)] = shape.rows
            if len(occupied) == instance_count:
                break
            shape = target if rng.uniform() < 0.15 else sample_shape()
        scale = _sample_log_uniform(rng, 0.45, 1.5) * (2.5 if rng.uniform() < 0.06 else 1)
        position = rng.normal(0, half_width, 3) * [0.6, 0, 0.7 / max(np.sin(pitch), 0.5)]
    return SceneDescription(scene, instances, primitives)
