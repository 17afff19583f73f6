"""The empty background's albedo: a whole photograph, or a textured floor and wall in perspective."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import layout
from .image_ops import BatchRandom, blur_binomial, blur_coarsely, get_screen_grid, sample_image

_MAX_DISTANCE = 300


class BackgroundImages(NamedTuple):
    """uint8 [B, 3, S, S] each."""

    photo: Tensor
    floor: Tensor
    second_floor: Tensor
    wall: Tensor


class _Plane(NamedTuple):
    coordinates: Tensor  # [B, 2, H, W], in units of the frame's half-width at the target
    footprint: Tensor  # [B, 1, H, W]: a pixel's size in those units


def _rotate_coordinates(coordinates: Tensor, angle: Tensor) -> Tensor:
    x, y = coordinates.split(1, 1)
    return torch.cat([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], 1)


def _sample_crop_grid(random: BatchRandom, screen: Tensor) -> Tensor:
    """A random crop, mirror, stretch, keystone and rotation. A few thousand photographs would be memorized without."""
    zoom = random.sample_uniform(0.3, 1) * random.sample_uniform(0.8, 1, 2)
    angle = random.sample_uniform(-0.08, 0.08) + random.sample_bernoulli(0.22) * random.sample_uniform(0, 2 * math.pi)
    keystone = 1 + (screen * random.sample_uniform(-0.15, 0.15, 2)).sum(1, keepdim=True)
    mirrored = torch.cat([screen[:, :1] * (2 * random.sample_bernoulli(0.5) - 1), screen[:, 1:].expand_as(keystone)], 1)
    offset = (1 - zoom) * random.sample_uniform(-1, 1.4, 2).clamp(max=1)
    return _rotate_coordinates(mirrored / keystone, angle) * zoom + offset


def _shift_hue(random: BatchRandom, image: Tensor) -> Tensor:
    gray = image.mean(1, keepdim=True)
    chroma = (image - gray) * random.sample_uniform(0.4, 1.3)
    chroma = chroma.lerp(chroma.roll(1, 1), random.sample_bernoulli(0.25) * random.sample_uniform())
    return gray + chroma.lerp(chroma.flip(1), random.sample_bernoulli(0.12))


def _sample_material(random: BatchRandom, material: Tensor, plane: _Plane) -> Tensor:
    """Tile `material` over `plane`, with three mip levels."""
    frequency = random.sample_uniform(-1.2, 0.7).exp()
    uv = plane.coordinates * frequency + random.sample_uniform(-1, 1, 2)
    level = (plane.footprint * frequency * material.shape[-1] / 2).log2() / 2 - 0.15
    quarter = F.avg_pool2d(material, 4)
    color = sample_image(material, uv, "bilinear").lerp(sample_image(quarter, uv, "bilinear"), level.clamp(0, 1))
    return color.lerp(sample_image(F.avg_pool2d(quarter, 4), uv, "bilinear"), (level - 1).clamp(0, 1))


def _compute_coverage(inside_distance: Tensor, footprint: Tensor) -> Tensor:
    """The antialiased coverage of a shape, from the signed distance to its edge."""
    return (inside_distance / footprint + 0.5).clamp(0, 1)


def _add_tiles(random: BatchRandom, color: Tensor, plane: _Plane, probability: float) -> Tensor:
    """Tiles, planks or bricks, each with its own tone."""
    has_cross_joints = random.sample_bernoulli(0.7)
    pitch = random.sample_uniform(1, 7, 2) * torch.cat([has_cross_joints, torch.ones_like(has_cross_joints)], 1)
    cell = plane.coordinates * pitch + 0.5
    footprint = plane.footprint * pitch + 1e-4
    half_width = random.sample_uniform() ** 2 * 0.05 + 0.004
    joints = _compute_coverage(half_width - 0.5 + (cell - cell.floor() - 0.5).abs(), footprint)
    joints = (joints * (0.1 / footprint).clamp(max=1)).amax(1, keepdim=True)
    tone = ((cell.floor() * random.sample_uniform(5, 50, 2)).sum(1, keepdim=True).sin() * 43.7).sin()
    tone = tone * random.sample_uniform() ** 2 * 0.5 * (0.3 / footprint.amax(1, keepdim=True)).clamp(max=1)
    is_tiled = random.sample_bernoulli(probability)
    joint_color = random.sample_uniform() ** 2
    return (color * (1 + is_tiled * tone)).lerp(joint_color, is_tiled * joints * random.sample_uniform(0.3, 1))


def _sample_rectangle(random: BatchRandom, plane: _Plane, center: Tensor, half_size: Tensor) -> Tensor:
    """The coverage of an axis-aligned rectangle, which is sometimes repeated along x."""
    offset = plane.coordinates - center
    period = half_size[:, :1] * random.sample_uniform(2.5, 8) + 1e3 * random.sample_bernoulli(0.65)
    repeated_x = offset[:, :1] - (offset[:, :1] / period).round() * period
    inside = (half_size - torch.cat([repeated_x, offset[:, 1:]], 1).abs()).amin(1, keepdim=True)
    return _compute_coverage(inside, plane.footprint) * (4 * half_size.amin(1, keepdim=True) / plane.footprint).clamp(
        max=1
    )


def _paint_floor(random: BatchRandom, images: list[Tensor], plane: _Plane, plain: Tensor, is_plain: Tensor) -> Tensor:
    """Markings, mats, stains and borders are dark or bright like effects, but must stay."""
    material, second_material = images
    color = _sample_material(random, material, plane).lerp(
        plain, is_plain * random.sample_uniform(0.7, 1.15).clamp(max=1)
    )
    color = _add_tiles(random, color, plane, 0.3)
    streaks = (plane.coordinates[:, 1:] * random.sample_uniform(1, 14, 3) + random.sample_uniform(0, 6, 3)).sin()
    streak_depth = random.sample_bernoulli(0.2) * random.sample_uniform(0, 0.25) / (1 + 20 * plane.footprint)
    color = color * (1 + streaks.mean(1, keepdim=True) * streak_depth)
    second_color = _sample_material(random, second_material, plane)
    border_distance = plane.coordinates[:, 1:] - random.sample_uniform(-0.3, 1.3)
    color = color.lerp(
        second_color, random.sample_bernoulli(0.22) * _compute_coverage(border_distance, plane.footprint)
    )
    for _ in range(2):  # painted lines
        length = random.sample_uniform(-2.5, 4).exp()
        half_size = torch.cat([length, random.sample_uniform(-5, -2).exp()], 1)
        line = _sample_rectangle(random, plane, random.sample_uniform(-0.9, 0.9, 2), half_size)
        color = color.lerp(random.sample_color(0.05, 1.4, 0.4).clamp(0, 1), line * random.sample_bernoulli(0.2))
    mat = _sample_rectangle(random, plane, random.sample_uniform(-1, 1, 2), random.sample_uniform(-2.7, -0.3, 2).exp())
    color = color.lerp(second_color * random.sample_uniform(0.2, 1.1), mat * random.sample_bernoulli(0.15))
    stain_field = random.sample_field(12, 7) + 0.4 * random.sample_field(48, 30) - random.sample_uniform(0.6, 2)
    stain = (stain_field * random.sample_uniform(0.5, 3).exp()).sigmoid()
    return color * (1 - stain * random.sample_bernoulli(0.15) * random.sample_uniform(-0.2, 0.45))


def _paint_wall(random: BatchRandom, material: Tensor, plane: _Plane, plain: Tensor, is_plain: Tensor) -> Tensor:
    """A painted or clad wall with doors, panels and a skirting board."""
    paint = (plain * random.sample_uniform(0.8, 1.15)).lerp(
        random.sample_color(0.4, 1, 0.25), torch.maximum(1 - is_plain, random.sample_bernoulli(0.5))
    )
    cladding = _sample_material(random, material, plane)
    color = _add_tiles(random, cladding.lerp(paint, random.sample_bernoulli(0.6)), plane, 0.12)
    is_furnished = random.sample_bernoulli(0.6)
    for _ in range(4):
        center = torch.cat([random.sample_uniform(-1.3, 1.3), random.sample_uniform(-0.6, 1.2).clamp(min=0)], 1)
        half_size = torch.cat([random.sample_uniform(-3.5, 0).exp(), random.sample_uniform(-2.5, 1).exp()], 1)
        panel_color = (random.sample_color(0.02, 1, 0.3)).lerp(cladding, random.sample_uniform(-1, 1).clamp(min=0))
        color = color.lerp(panel_color, _sample_rectangle(random, plane, center, half_size) * is_furnished * 0.97)
    skirting = _compute_coverage(random.sample_uniform(-4, -1.2).exp() - plane.coordinates[:, 1:], plane.footprint)
    color = color.lerp(random.sample_color(0.05, 1, 0.2), skirting * random.sample_bernoulli(0.35))
    corner_shade = (-plane.coordinates[:, 1:].clamp(min=0) * random.sample_uniform(2, 20)).exp()
    return color * (1 - corner_shade * random.sample_uniform(-0.2, 0.3).clamp(min=0))


def _project_planes(scene: Tensor, screen: Tensor) -> tuple[_Plane, _Plane, Tensor]:
    """The floor, the wall, and the floor's coverage [B, 1, H, W]."""
    camera, right, up, forward = scene[:, : layout.KEY_LIGHT].split(3, 1)
    ray = forward + right * screen[:, :1] - up * screen[:, 1:]
    normal_x, normal_z, wall_offset = scene[:, layout.WALL : layout.WALL + 3].split(1, 1)
    floor_distance = (camera[:, 1:2] / (-ray[:, 1:2]).clamp(min=1e-4)).clamp(max=_MAX_DISTANCE)
    camera_to_wall = (camera[:, :1] * normal_x + camera[:, 2:] * normal_z + wall_offset).clamp(min=0.05)
    wall_distance = camera_to_wall / (-ray[:, :1] * normal_x - ray[:, 2:] * normal_z).clamp(min=1e-4)
    wall_distance = wall_distance.clamp(max=_MAX_DISTANCE)
    camera_distance = camera.square().sum(1, keepdim=True).sqrt()
    half_width = camera_distance * right.square().sum(1, keepdim=True).sqrt()
    pixel_angle = 2 / screen.shape[-1] / camera_distance
    on_floor = camera + ray * floor_distance
    on_wall = camera + ray * wall_distance
    floor_footprint = floor_distance * pixel_angle * (floor_distance / camera[:, 1:2]).sqrt()
    wall_footprint = wall_distance * pixel_angle * (wall_distance / camera_to_wall).sqrt()
    wall_coordinates = torch.cat([on_wall[:, :1] * normal_z - on_wall[:, 2:] * normal_x, on_wall[:, 1:2]], 1)
    floor = _Plane(on_floor[:, ::2] / half_width, floor_footprint)
    wall = _Plane(wall_coordinates / half_width, wall_footprint)
    return floor, wall, blur_binomial((floor_distance < wall_distance).float())


def compose_albedo(layers: Tensor, scene: Tensor, images: BackgroundImages, photo_rate: Tensor) -> Tensor:
    """sRGB albedo [B, 3, H, W] at the size of `layers`. A whole photograph is used with probability `photo_rate`."""
    random = BatchRandom(layers)
    scene = scene[..., None, None]
    photo, floor_material, second_material, wall_material = (image.float() / 255 for image in images)
    screen = get_screen_grid(random.size, layers.device)
    floor_plane, wall_plane, floor_coverage = _project_planes(scene, screen)
    # Floors are often laid parallel to the wall, and roads run away from the camera.
    wall_yaw = torch.atan2(scene[:, layout.WALL, None], scene[:, layout.WALL + 1, None])
    yaw = wall_yaw + (random.sample_uniform(0, 4)).floor() * math.pi / 2
    yaw = yaw + random.sample_bernoulli(0.45) * random.sample_uniform(0, math.pi / 2)
    floor_plane = _Plane(_rotate_coordinates(floor_plane.coordinates, yaw), floor_plane.footprint)

    plain = random.sample_color(0.15, 1.05, 0.3).clamp(0.03, 1)
    is_plain = random.sample_bernoulli(0.33)
    floor = _paint_floor(random, [floor_material, second_material], floor_plane, plain, is_plain)
    wall = _paint_wall(random, wall_material, wall_plane, plain, is_plain)
    photograph = sample_image(photo, _sample_crop_grid(random, screen), "bicubic")
    backdrop = photograph.lerp(blur_coarsely(photograph, 4), random.sample_bernoulli(0.25))
    wall = wall.lerp(backdrop, random.sample_bernoulli(0.7 - 0.45 * scene[:, layout.WALL_SHADED, None]))
    staged = wall.lerp(floor, floor_coverage)
    staged = staged.lerp(plain, is_plain * random.sample_bernoulli(0.12))  # a seamless studio backdrop
    staged = staged * (random.sample_field(3) * random.sample_uniform(0, 0.12)).exp()
    staged = staged * (random.sample_field(9, 6) * random.sample_uniform() ** 2 * 0.07).exp()
    photo_share = torch.maximum(random.sample_bernoulli(photo_rate), random.sample_bernoulli(0.08) * floor_coverage)
    albedo = _shift_hue(random, staged.lerp(photograph, photo_share))
    defocus = (screen[:, 1:] - random.sample_uniform(0, 0.6)).abs() * random.sample_uniform(0.8, 3) - 0.3
    albedo = albedo.lerp(blur_coarsely(albedo, 2), defocus.clamp(0, 1) * random.sample_bernoulli(0.15))
    # Cameras expose for a middle gray.
    albedo = albedo * (0.52 / (albedo.mean((1, 2, 3), keepdim=True) + 0.02)).clamp(1, 3) ** random.sample_uniform(
        0.2, 1
    )
    return (albedo * random.sample_color(-0.3, 0.2, 0.15).exp()).clamp(0.004, 1.15)
