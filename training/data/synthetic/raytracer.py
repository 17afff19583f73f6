"""Renders a scene's light transport with and without its targets, as layers that `compositing` textures later.

Both variants use the same rays, so their difference has no noise outside the targets' effects.
"""

import math
from typing import Any

import numba
import torch
from torch import Tensor

from . import layout
from .intersections import (
    EPSILON,
    FAR,
    HALF,
    ONE,
    TWO,
    USE_CUDA,
    ZERO,
    Array,
    Hit,
    Scalar,
    Vector,
    World,
    add_scaled,
    apply_inverse_matrix,
    dot,
    f32,
    jit,
    load_vector,
    normalize_vector,
    read_cutout,
    rotate_yaw,
    scale_vector,
    to_object_space,
    trace_ray,
)

GOLDEN_ANGLE = f32(2.39996323)
PIXEL_SAMPLES = 4
SOFT_KEY_RAYS = 32
HARD_KEY_RAYS = 8
FILL_RAYS = 12
SKY_RAYS = 40
REFLECTION_RAYS = 8
OBJECT_SHADOW_RAYS = 3
_CUDA_BLOCK = (8, 16, 1)


@jit
def sample_disc(axis: Vector, radius: Scalar, height: Scalar, index: int, count: int, phase: Scalar) -> Vector:
    """Point `index` of a Fibonacci disc around the unit vector `axis`. A negative `height` lifts it to a hemisphere."""
    x, y, z = axis
    u = normalize_vector((y - f32(0.3) * z, f32(0.1) * z - x, f32(0.3) * x - f32(0.1) * y))
    v = y * u[2] - z * u[1], z * u[0] - x * u[2], x * u[1] - y * u[0]
    area = (f32(index) + HALF) / f32(count)
    distance = radius * math.sqrt(area)
    angle = f32(index) * GOLDEN_ANGLE + phase
    point = scale_vector(axis, math.sqrt(ONE - area) if height < ZERO else height)
    return normalize_vector(add_scaled(add_scaled(point, u, distance * math.cos(angle)), v, distance * math.sin(angle)))


@jit
def sample_light_direction(scene: Array, column: int, point: Vector, index: int, count: int, phase: Scalar) -> Vector:
    offset = add_scaled(load_vector(scene, column), point, -ONE)
    return sample_disc(normalize_vector(offset), scene[column + 3], math.sqrt(dot(offset, offset)), index, count, phase)


@jit
def get_albedo(world: World, hit: Hit, point: Vector) -> Vector:
    """Linear RGB, with a gamma of 2 for the stored textures."""
    instances, primitives, textures, cutouts = world
    instance = instances[hit[1]]
    primitive = primitives[hit[1], hit[2]]
    local = to_object_space(instance, point)
    if int(primitive[layout.PRIMITIVE_KIND]) == layout.CUTOUT:
        relative = add_scaled(local, load_vector(primitive, layout.PRIMITIVE_CENTER), -ONE)
        x, y, _ = apply_inverse_matrix(primitive, relative)
        index = int(primitive[layout.PRIMITIVE_PARAMETER])
        red = read_cutout(cutouts, index, 0, x, y)
        green = read_cutout(cutouts, index, 1, x, y)
        blue = read_cutout(cutouts, index, 2, x, y)
        return red * red, green * green, blue * blue
    size = textures.shape[2]
    scale = instance[layout.TEXTURE_SCALE]
    u = int(abs((HALF + (local[0] + f32(0.6) * local[2]) * scale) * f32(size))) % size
    v = int(abs((f32(0.95) - (local[1] + f32(0.3) * local[2]) * scale) * f32(size))) % size
    index = int(instance[layout.TEXTURE_INDEX])
    red, green, blue = f32(textures[index, 0, v, u]), f32(textures[index, 1, v, u]), f32(textures[index, 2, v, u])
    color = load_vector(instance, layout.COLORS + 3 * int(primitive[layout.PRIMITIVE_COLOR_SLOT]))
    amount = instance[layout.TEXTURE_AMOUNT]
    return add_scaled(scale_vector(color, ONE - amount), (red * red, green * green, blue * blue), amount / f32(255**2))


@jit
def shade_object(
    world: World, scene: Array, point: Vector, direction: Vector, hit: Hit, include_targets: bool, sampling: Any
) -> Vector:
    """Linear RGB at `point`, in units where the open ground's irradiance is 1.

    `sampling` is the index of the pixel sample, its phase, and the number of shadow rays.
    """
    sample_index, phase, ray_count = sampling
    instance = world[0][hit[1]]
    primitive = world[1][hit[1], hit[2]]
    normal = add_scaled(scale_vector(load_vector(primitive, 0), hit[3][0]), load_vector(primitive, 3), hit[3][1])
    normal = add_scaled(normal, load_vector(primitive, 6), hit[3][2])
    normal = normalize_vector(rotate_yaw(normal, instance[layout.YAW_COSINE], -instance[layout.YAW_SINE]))
    column = layout.TARGET_LIGHT if instance[layout.IS_TARGET] > ZERO else layout.KEY_LIGHT
    light = normalize_vector(load_vector(scene, column))
    albedo = get_albedo(world, hit, point)
    key = scene[layout.KEY_SHARE] / max(light[1], f32(0.6))
    if int(primitive[layout.PRIMITIVE_KIND]) == layout.CUTOUT:  # a photograph is already shaded
        return scale_vector(albedo, f32(0.85) + HALF * key * (max(dot(normal, light), ZERO) - HALF))

    point = add_scaled(point, normal, f32(0.002))
    key_visibility = ONE
    sky_visibility = ONE
    for ray_index in range(ray_count):
        index = ray_index * PIXEL_SAMPLES + sample_index
        count = ray_count * PIXEL_SAMPLES
        to_light = sample_light_direction(scene, column, point, index, count, phase)
        if trace_ray(world, point, to_light, include_targets, True)[1] >= 0:
            key_visibility -= ONE / f32(ray_count)
        if trace_ray(world, point, sample_disc(normal, ONE, -ONE, index, count, phase), include_targets, True)[1] >= 0:
            sky_visibility -= f32(0.6) / f32(ray_count)
    key *= key_visibility
    ambient = sky_visibility * (f32(1.2) - scene[layout.KEY_SHARE]) * (f32(0.7) + f32(0.25) * normal[1])
    ambient *= min(ONE, f32(0.6) + f32(3) * max(point[1], ZERO))
    half_vector = normalize_vector(add_scaled(light, direction, -ONE))
    specular = instance[layout.SPECULAR] * key * max(dot(normal, half_vector), ZERO) ** f32(60)
    return add_scaled((specular, specular, specular), albedo, key * max(dot(normal, light), ZERO) + ambient)


@jit
def add_color(pixel: Array, layer: int, color: Vector, weight: Scalar) -> None:
    pixel[layer] += color[0] * weight
    pixel[layer + 1] += color[1] * weight
    pixel[layer + 2] += color[2] * weight


@jit
def render_objects(
    world: World, scene: Array, origin: Vector, direction: Vector, pixel: Array, layer: int, sampling: Any
) -> None:
    """Add what one ray sees above the floor to the RGBA `layer` of both variants."""
    floor_distance = origin[1] / max(-direction[1], EPSILON) if layer == layout.OBJECTS else FAR
    hit = trace_ray(world, origin, direction, True, False)
    for variant in range(2):
        if hit[1] < 0 or hit[0] > floor_distance:
            break
        weight = ONE / f32(PIXEL_SAMPLES)
        if layer == layout.REFLECTION:
            weight = math.exp(-scene[layout.REFLECTION_FADE] * hit[0] * abs(direction[1])) / f32(REFLECTION_RAYS)
        point = add_scaled(origin, direction, hit[0])
        color = shade_object(world, scene, point, direction, hit, variant == 0, sampling)
        add_color(pixel, variant * layout.VARIANT_LAYERS + layer, color, weight)
        pixel[variant * layout.VARIANT_LAYERS + layer + 3] += weight
        if variant == 0 and world[0][hit[1], layout.IS_TARGET] > ZERO:
            if layer == layout.OBJECTS:
                pixel[layout.TARGET_ALPHA] += weight
            hit = trace_ray(world, origin, direction, False, False)


@jit
def render_occlusion(world: World, scene: Array, point: Vector, normal: Vector, pixel: Array, phase: Scalar) -> None:
    """Write the blocked share of each light at a `point` of the floor or wall, and the light that blockers bounce."""
    for layer in range(3):
        count = SKY_RAYS
        if layer == layout.KEY:
            count = SOFT_KEY_RAYS if scene[layout.SOFTNESS] > f32(0.015) else HARD_KEY_RAYS
        elif layer == layout.FILL:
            count = FILL_RAYS if scene[layout.FILL_SHARE] > ZERO else 0
        for index in range(count):
            if layer == layout.SKY:
                ray = sample_disc(normal, ONE, -ONE, index, count, phase)
            else:
                ray = sample_light_direction(scene, layout.KEY_LIGHT + 4 * layer, point, index, count, phase)
            blocker_index = trace_ray(world, point, ray, True, True)[1] if dot(ray, normal) > ZERO else -1
            if blocker_index < 0:
                continue
            blocker = world[0][blocker_index]
            for variant in range(1 if blocker[layout.IS_TARGET] > ZERO else 2):
                pixel[variant * layout.VARIANT_LAYERS + layer] += ONE / f32(count)
                if layer == layout.SKY:
                    weight = (ONE - blocker[layout.TEXTURE_AMOUNT]) / f32(count)
                    color = load_vector(blocker, layout.COLORS)
                    add_color(pixel, variant * layout.VARIANT_LAYERS + layout.BOUNCE, color, weight)


@jit
def get_camera_ray(scene: Array, x: Scalar, y: Scalar, size: int) -> Vector:
    ray = add_scaled(load_vector(scene, layout.FORWARD), load_vector(scene, layout.RIGHT), TWO * x / f32(size) - ONE)
    return normalize_vector(add_scaled(ray, load_vector(scene, layout.UP), ONE - TWO * y / f32(size)))


@jit
def render_pixel(world: World, scene: Array, layers: Array, y: int, x: int) -> None:
    """Add one pixel to `layers` [LAYER_COUNT, H, W], which starts at zero."""
    size = layers.shape[1]
    pixel = layers[:, y, x]
    camera = load_vector(scene, layout.CAMERA)
    dither = f32(0.7548777) * f32(x) + f32(0.5698403) * f32(y)
    phase = (dither - f32(int(dither))) * f32(2 * math.pi)
    for index in range(PIXEL_SAMPLES):  # a rotated grid
        sample_x = f32(x) + f32(0.125) + f32(0.25) * f32(index)
        sample_y = f32(y) + f32(0.125) + f32(0.25) * f32((0x2031 >> (4 * index)) & 3)
        ray = get_camera_ray(scene, sample_x, sample_y, size)
        render_objects(world, scene, camera, ray, pixel, layout.OBJECTS, (index, phase, OBJECT_SHADOW_RAYS))

    direction = get_camera_ray(scene, f32(x) + HALF, f32(y) + HALF, size)
    wall_normal = scene[layout.WALL], ZERO, scene[layout.WALL + 1]
    floor_distance = camera[1] / max(-direction[1], EPSILON)
    wall_distance = (dot(camera, wall_normal) + scene[layout.WALL + 2]) / max(-dot(direction, wall_normal), EPSILON)
    on_floor = floor_distance < wall_distance
    distance = min(floor_distance, wall_distance)
    if distance > f32(500) or not (on_floor or scene[layout.WALL_SHADED] > ZERO):
        return
    normal = (ZERO, ONE, ZERO) if on_floor else wall_normal
    point = add_scaled(add_scaled(camera, direction, distance), normal, f32(0.001))
    render_occlusion(world, scene, point, normal, pixel, phase)
    if on_floor or scene[layout.WALL_GLOSSY] > ZERO:
        mirrored = add_scaled(direction, normal, -TWO * dot(direction, normal))
        for index in range(REFLECTION_RAYS):
            ray = sample_disc(mirrored, scene[layout.ROUGHNESS], ONE, index, REFLECTION_RAYS, phase)
            ray_x = mirrored[0] + f32(0.4) * (ray[0] - mirrored[0])  # rough reflections stretch vertically
            ray = normalize_vector((ray_x, abs(ray[1]) if on_floor else ray[1], ray[2]))
            render_objects(world, scene, point, ray, pixel, layout.REFLECTION, (index, phase, 0))


if USE_CUDA:
    from numba import cuda

    @cuda.jit(fastmath=True)
    def _render_on_cuda(
        scenes: Array, instances: Array, primitives: Array, textures: Array, cutouts: Array, layers: Array
    ) -> None:
        x, y, index = cuda.grid(3)  # type: ignore[call-arg, var-annotated]
        if x < layers.shape[3] and y < layers.shape[2]:
            render_pixel((instances[index], primitives[index], textures, cutouts), scenes[index], layers[index], y, x)


@numba.njit(cache=True, nogil=True)
def _render_on_cpu(
    scenes: Array, instances: Array, primitives: Array, textures: Array, cutouts: Array, layers: Array
) -> None:
    for index in range(layers.shape[0]):
        for y in range(layers.shape[2]):
            for x in range(layers.shape[3]):
                world = instances[index], primitives[index], textures, cutouts
                render_pixel(world, scenes[index], layers[index], y, x)


def render_layers(
    scenes: Tensor, instances: Tensor, primitives: Tensor, textures: Tensor, cutouts: Tensor, size: int
) -> Tensor:
    """Layers [B, LAYER_COUNT, size, size] on the device of `scenes`, for a batch of `SceneDescription` fields."""
    device = torch.device("cpu")
    if USE_CUDA:
        device = scenes.device if scenes.is_cuda else torch.device("cuda")
    layers = torch.zeros(len(scenes), layout.LAYER_COUNT, size, size, device=device)
    tensors = [tensor.to(device) for tensor in (scenes, instances, primitives, textures, cutouts, layers)]
    if USE_CUDA:
        grid = (math.ceil(size / _CUDA_BLOCK[0]), math.ceil(size / _CUDA_BLOCK[1]), len(scenes))
        stream = cuda.external_stream(torch.cuda.current_stream(layers.device).cuda_stream)
        _render_on_cuda[grid, _CUDA_BLOCK, stream](*(cuda.as_cuda_array(tensor, sync=False) for tensor in tensors))
    else:
        _render_on_cpu(*(tensor.numpy() for tensor in tensors))
    return layers.to(scenes.device)
