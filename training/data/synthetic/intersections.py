"""Ray intersection in Numba, from one source for CUDA and the CPU. Vectors are tuples of float32."""

import math
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np
import torch

from .layout import (
    BOUNDING_CENTER_Y,
    BOUNDING_RADIUS,
    BOX,
    CUTOUT,
    IS_TARGET,
    MAX_INSTANCES,
    POSITION,
    PRIMITIVE_CENTER,
    PRIMITIVE_COUNT,
    PRIMITIVE_KIND,
    PRIMITIVE_PARAMETER,
    PRIMITIVE_RADIUS,
    SCALE,
    SPHERE,
    YAW_COSINE,
    YAW_SINE,
)

USE_CUDA = torch.cuda.is_available() and find_spec("numba_cuda") is not None
jit: Any
if USE_CUDA:
    np.row_stack = np.vstack  # type: ignore[attr-defined]  # numba-cuda imports this alias, which NumPy 2.5 removed
    from numba import cuda

    jit = cuda.jit(device=True, fastmath=True)
else:
    jit = numba.njit(fastmath=True, error_model="numpy")

type Scalar = Any
type Vector = Any
type Array = Any
type World = Any  # instances, primitives, textures [N, 3, S, S] and cut-outs [M, 4, S, S]
type Hit = Any  # distance, instance index (-1 for a miss), primitive index, and the normal in the primitive's space

f32: Any = np.float32
ZERO = f32(0)
HALF = f32(0.5)
ONE = f32(1)
TWO = f32(2)
EPSILON = f32(1e-9)
FAR = f32(1e9)


@jit
def dot(a: Vector, b: Vector) -> Scalar:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit
def add_scaled(a: Vector, b: Vector, scale: Scalar) -> Vector:
    return a[0] + b[0] * scale, a[1] + b[1] * scale, a[2] + b[2] * scale


@jit
def scale_vector(a: Vector, scale: Scalar) -> Vector:
    return a[0] * scale, a[1] * scale, a[2] * scale


@jit
def normalize_vector(a: Vector) -> Vector:
    return scale_vector(a, ONE / math.sqrt(dot(a, a) + EPSILON))


@jit
def load_vector(row: Array, column: int) -> Vector:
    return row[column], row[column + 1], row[column + 2]


@jit
def rotate_yaw(v: Vector, cosine: Scalar, sine: Scalar) -> Vector:
    return cosine * v[0] + sine * v[2], v[1], cosine * v[2] - sine * v[0]


@jit
def to_object_space(instance: Array, point: Vector) -> Vector:
    shifted = scale_vector(add_scaled(point, load_vector(instance, POSITION), -ONE), ONE / instance[SCALE])
    return rotate_yaw(shifted, instance[YAW_COSINE], instance[YAW_SINE])


@jit
def apply_inverse_matrix(primitive: Array, v: Vector) -> Vector:
    return dot(load_vector(primitive, 0), v), dot(load_vector(primitive, 3), v), dot(load_vector(primitive, 6), v)


@jit
def read_cutout(cutouts: Array, index: int, channel: int, x: Scalar, y: Scalar) -> Scalar:
    """The texel at `x` and `y` in [-1, 1], in [0, 1]. Channel 3 is the half-thickness."""
    size = cutouts.shape[2]
    column = min(max(int((HALF + HALF * x) * f32(size)), 0), size - 1)
    row = min(max(int((HALF - HALF * y) * f32(size)), 0), size - 1)
    return f32(cutouts[index, channel, row, column]) * f32(1 / 255)


@jit
def intersect_box(origin: Vector, direction: Vector) -> Any:
    """The entry and exit distances of the unit box, and the normal at the entry."""
    inverse = ONE / (direction[0] + EPSILON), ONE / (direction[1] + EPSILON), ONE / (direction[2] + EPSILON)
    x = -origin[0] * inverse[0] - abs(inverse[0])
    y = -origin[1] * inverse[1] - abs(inverse[1])
    z = -origin[2] * inverse[2] - abs(inverse[2])
    near = max(x, max(y, z))
    far = min(x + TWO * abs(inverse[0]), min(y + TWO * abs(inverse[1]), z + TWO * abs(inverse[2])))
    normal = (
        -direction[0] if near == x else ZERO,
        -direction[1] if near == y else ZERO,
        -direction[2] if near == z else ZERO,
    )
    return max(near, ZERO), far, normal


@jit
def intersect_cutout(cutouts: Array, index: int, origin: Vector, direction: Vector, near: Scalar, far: Scalar) -> Any:
    """March from `near` to `far` through the height field |z| < half-thickness(x, y)."""
    steps_per_unit = f32(4) * abs(direction[2]) + f32(16) * max(abs(direction[0]), abs(direction[1]))
    step_count = min(int((far - near) * steps_per_unit) + 2, 48)
    for step in range(step_count):
        distance = near + (far - near) * (f32(step) + HALF) / f32(step_count)
        x, y, z = add_scaled(origin, direction, distance)
        if abs(z) < read_cutout(cutouts, index, 3, x, y):
            delta = f32(0.08)
            slope_x = read_cutout(cutouts, index, 3, x - delta, y) - read_cutout(cutouts, index, 3, x + delta, y)
            slope_y = read_cutout(cutouts, index, 3, x, y - delta) - read_cutout(cutouts, index, 3, x, y + delta)
            return distance, (slope_x, slope_y, math.copysign(TWO * delta, z))
    return FAR, (ZERO, ONE, ZERO)


@jit
def intersect_quadric(origin: Vector, direction: Vector, is_sphere: bool, slope: Scalar) -> Any:
    """The unit sphere, or a capped frustum whose radius is 1 + slope * y."""
    radius = ONE + slope * origin[1]
    y_weight = ONE if is_sphere else ZERO
    a = direction[0] * direction[0] + direction[2] * direction[2]
    a += (y_weight - slope * slope) * direction[1] * direction[1]
    b = origin[0] * direction[0] + origin[2] * direction[2] + (y_weight * origin[1] - slope * radius) * direction[1]
    c = origin[0] * origin[0] + origin[2] * origin[2] + y_weight * origin[1] * origin[1] - radius * radius
    if c < ZERO and abs(origin[1]) < ONE:
        return ZERO, (ZERO, ONE, ZERO)
    if b * b > a * c:
        distance = (-b - math.sqrt(b * b - a * c)) / (a + EPSILON)
        x, y, z = add_scaled(origin, direction, distance)
        if distance > ZERO and abs(y) <= f32(1.0001):
            return distance, (x, y if is_sphere else -slope * (ONE + slope * y), z)
    if not is_sphere:
        cap = -ONE if direction[1] > ZERO else ONE
        distance = (cap - origin[1]) / (direction[1] + EPSILON)
        x, y, z = add_scaled(origin, direction, distance)
        if distance > ZERO and x * x + z * z <= (ONE + slope * cap) * (ONE + slope * cap):
            return distance, (ZERO, cap, ZERO)
    return FAR, (ZERO, ONE, ZERO)


@jit
def intersect_primitive(primitive: Array, cutouts: Array, origin: Vector, direction: Vector) -> Any:
    """The distance (0 from inside, at least FAR for a miss), and the unnormalized normal in the primitive's space."""
    relative = add_scaled(origin, load_vector(primitive, PRIMITIVE_CENTER), -ONE)
    along = -dot(relative, direction)
    radius = primitive[PRIMITIVE_RADIUS]
    if along < -radius or dot(relative, relative) - along * along > radius * radius:
        return FAR, (ZERO, ONE, ZERO)
    start = max(along - radius, ZERO)  # starting near the primitive keeps float32 precise
    local_origin = apply_inverse_matrix(primitive, add_scaled(relative, direction, start))
    local_direction = apply_inverse_matrix(primitive, direction)
    kind = int(primitive[PRIMITIVE_KIND])
    parameter = primitive[PRIMITIVE_PARAMETER]
    if kind != BOX and kind != CUTOUT:
        distance, normal = intersect_quadric(local_origin, local_direction, kind == SPHERE, parameter)
        return start + distance, normal
    distance, far, normal = intersect_box(local_origin, local_direction)
    if distance > far:
        return FAR, normal
    if kind == CUTOUT:
        distance, normal = intersect_cutout(cutouts, int(parameter), local_origin, local_direction, distance, far)
    return start + distance, normal


@jit
def trace_ray(world: World, origin: Vector, direction: Vector, include_targets: bool, any_hit: bool) -> Hit:
    """Instances are tried last to first, so with `any_hit` a target is returned only if nothing else blocks the ray."""
    instances, primitives, _, cutouts = world
    best_distance = FAR
    best_instance = -1
    best_primitive = 0
    best_normal = ZERO, ONE, ZERO
    for index in range(MAX_INSTANCES - 1, -1, -1):
        instance = instances[index]
        if instance[PRIMITIVE_COUNT] == ZERO or (instance[IS_TARGET] > ZERO and not include_targets):
            continue
        relative = add_scaled((instance[POSITION], instance[BOUNDING_CENTER_Y], instance[POSITION + 2]), origin, -ONE)
        along = dot(relative, direction)
        radius = instance[BOUNDING_RADIUS]
        if along < -radius or dot(relative, relative) - along * along > radius * radius:
            continue
        local_origin = to_object_space(instance, origin)
        local_direction = rotate_yaw(direction, instance[YAW_COSINE], instance[YAW_SINE])
        for part in range(int(instance[PRIMITIVE_COUNT])):
            distance, normal = intersect_primitive(primitives[index, part], cutouts, local_origin, local_direction)
            if distance < FAR and distance * instance[SCALE] < best_distance:
                best_distance = distance * instance[SCALE]
                best_instance = index
                best_primitive = part
                best_normal = normal
                if any_hit:
                    return best_distance, best_instance, best_primitive, best_normal
    return best_distance, best_instance, best_primitive, best_normal
