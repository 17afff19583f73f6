"""Random products as triangle meshes, for the path-traced scenes of `product_scenes.py`. The floor is y = 0."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.spatial.transform import Rotation

SEGMENT_COUNT = 40
Point = Sequence[float]
Generator = np.random.Generator


@dataclass(frozen=True)
class Mesh:
    """`vertices` [N,3] and the vertex indices [M,3] of its triangles."""

    vertices: np.ndarray
    faces: np.ndarray

    def apply_transform(self, scale: Point = (1, 1, 1), offset: Point = (0, 0, 0)) -> "Mesh":
        return Mesh(self.vertices * scale + offset, self.faces)


def revolve_profile(radii: Point | np.ndarray, heights: Point | np.ndarray, segment_count: int = SEGMENT_COUNT) -> Mesh:
    """A closed solid of revolution about the y axis."""
    radius = np.array([0, *radii, 0])[:, None]
    height = np.array([heights[0], *heights, heights[-1]])[:, None]
    angle = (np.arange(segment_count) + 0.5) * 2 * math.pi / segment_count
    vertices = np.stack(np.broadcast_arrays(radius * np.cos(angle), height, radius * np.sin(angle)), axis=2)
    lower = np.arange((len(radius) - 1) * segment_count).reshape(-1, segment_count)
    following = np.roll(lower, -1, axis=1)
    triangles = [
        (lower, lower + segment_count, following),
        (following, lower + segment_count, following + segment_count),
    ]
    return Mesh(vertices.reshape(-1, 3), np.concatenate([np.stack(t, axis=2).reshape(-1, 3) for t in triangles]))


def revolve_spline(rng: Generator, radii: Point, heights: Point) -> Mesh:
    """A smooth solid of revolution whose control `radii` vary by 20%."""
    samples = np.linspace(heights[0], heights[-1], 24)
    return revolve_profile(PchipInterpolator(heights, radii * rng.uniform(0.8, 1.2, len(radii)))(samples), samples)


def make_box(size: Point, offset: Point = (0, 0, 0)) -> Mesh:
    """A box whose base is centred at `offset`."""
    return revolve_profile([0.5**0.5] * 2, [0, 1], segment_count=4).apply_transform(size, offset)


def make_ellipsoid(radii: Point, center: Point) -> Mesh:
    angle = np.linspace(0, math.pi, 20)
    return revolve_profile(np.sin(angle), -np.cos(angle)).apply_transform(radii, center)


def make_rod(start: Point | np.ndarray, end: Point | np.ndarray, radius: float) -> Mesh:
    axis = np.subtract(end, start)
    rod = revolve_profile([radius, radius], [0, float(np.linalg.norm(axis))], segment_count=20)
    return Mesh(Rotation.align_vectors(axis, [0, 1, 0])[0].apply(rod.vertices) + start, rod.faces)


def make_arc(center: Point, radius: float, thickness: float, start_degrees: float) -> list[Mesh]:
    """A half ring in the xy plane."""
    angle = np.radians(start_degrees + np.linspace(-10, 190, 13))
    points = np.stack([np.cos(angle), np.sin(angle), 0 * angle], axis=1) * radius + center
    return [make_rod(points[index], points[index + 1], thickness) for index in range(len(points) - 1)]


def make_legs(half_width: float, half_depth: float, height: float, radius: float) -> list[Mesh]:
    corners = [(x, z) for x in (-half_width, half_width) for z in (-half_depth, half_depth)]
    return [make_rod((x, 0, z), (x, height, z), radius) for x, z in corners]


def make_bottle(rng: Generator) -> list[Mesh]:
    radius = rng.uniform(0.12, 0.22)
    shoulder = rng.uniform(0.5, 0.7)
    heights = [0, 0.02, shoulder, shoulder + 0.15, 1]
    return [revolve_profile([radius - 0.02, radius, radius, 0.06, 0.055], heights)]


def make_can(rng: Generator) -> list[Mesh]:
    return [revolve_profile([rng.uniform(0.25, 0.7)] * 2, [0, 1])]


def make_vase(rng: Generator) -> list[Mesh]:
    return [revolve_spline(rng, [0.15, 0.32, 0.2, 0.1, 0.17], [0, 0.35, 0.65, 0.82, 1])]


def make_bowl(rng: Generator) -> list[Mesh]:
    return [revolve_spline(rng, [0.22, 0.42, 0.5], [0, 0.2, rng.uniform(0.4, 0.55)])]


def make_mug(rng: Generator) -> list[Mesh]:
    radius = rng.uniform(0.35, 0.48)
    body = revolve_profile([radius * rng.uniform(0.8, 1), radius], [0, 1])
    return [body, *make_arc((radius - 0.03, 0.55, 0), 0.28, 0.05, -90)]


def make_carton(rng: Generator) -> list[Mesh]:
    return [make_box((rng.uniform(0.5, 0.9), 1, rng.uniform(0.2, 0.6)))]


def make_flat_box(rng: Generator) -> list[Mesh]:
    return [make_box((1, rng.uniform(0.25, 0.55), rng.uniform(0.5, 0.9)))]


def make_chair(rng: Generator) -> list[Mesh]:
    half = rng.uniform(0.2, 0.26)
    seat = make_box((2 * half + 0.06, 0.05, 2 * half + 0.06), (0, 0.45, 0))
    backrest = make_box((2 * half + 0.06, rng.uniform(0.4, 0.55), 0.04), (0, 0.5, half))
    return [seat, backrest, *make_legs(half, half, 0.46, rng.uniform(0.02, 0.035))]


def make_lamp(rng: Generator) -> list[Mesh]:
    base = rng.uniform(0.14, 0.22)
    shade = rng.uniform(0.25, 0.35)
    return [revolve_profile([base, base, 0.025, 0.025, shade, 0.6 * shade], [0, 0.04, 0.06, 0.6, 0.6, 1])]


def make_toy_animal(rng: Generator) -> list[Mesh]:
    height = rng.uniform(0.35, 0.5)
    body = make_ellipsoid((0.42, 0.18, 0.17), (0, height, 0))
    head = make_ellipsoid((0.18, 0.13, 0.12), (0.47, height + 0.25, 0))
    neck = make_rod((0.25, height, 0), (0.45, height + 0.25, 0), 0.08)
    return [body, head, neck, *make_legs(0.26, 0.09, height, 0.05)]


def make_fruit(rng: Generator) -> list[Mesh]:
    return [make_ellipsoid((rng.uniform(0.5, 0.7), 0.5, 0.5), (0, 0.48, 0))]


def make_shoe(rng: Generator) -> list[Mesh]:
    sole = revolve_profile([1, 1], [0, 0.06]).apply_transform(scale=(0.5, 1, 0.18))
    upper = make_ellipsoid((0.48, 0.17, 0.17), (0, 0.07, 0))
    return [sole, upper, make_rod((-0.27, 0.05, 0), (-0.27, rng.uniform(0.35, 0.7), 0), 0.14)]


def make_handbag(rng: Generator) -> list[Mesh]:
    height = rng.uniform(0.5, 0.7)
    return [make_box((0.9, height, rng.uniform(0.2, 0.35))), *make_arc((0, height, 0), 0.28, 0.025, 0)]


def make_teapot(rng: Generator) -> list[Mesh]:
    body = revolve_spline(rng, [0.24, 0.38, 0.28, 0.04, 0.05], [0, 0.25, 0.5, 0.62, 0.7])
    return [body, make_rod((-0.3, 0.2, 0), (-0.62, 0.55, 0), 0.045), *make_arc((0.33, 0.33, 0), 0.17, 0.03, -90)]


def make_goblet(rng: Generator) -> list[Mesh]:
    return [revolve_spline(rng, [0.2, 0.03, 0.03, 0.2, 0.21], [0, 0.07, 0.42, 0.62, 1])]


def make_table(rng: Generator) -> list[Mesh]:
    half_depth = rng.uniform(0.2, 0.35)
    height = rng.uniform(0.5, 0.8)
    return [make_box((1, 0.06, 2 * half_depth + 0.1), (0, height, 0)), *make_legs(0.44, half_depth, height, 0.035)]


def make_plush_bear(rng: Generator) -> list[Mesh]:
    head = rng.uniform(0.18, 0.24)
    parts = [make_ellipsoid((0.27, 0.32, 0.24), (0, 0.28, 0)), make_ellipsoid((head, head, head), (0, 0.74, 0))]
    for side in (-1, 1):
        parts.append(make_ellipsoid((0.1, 0.1, 0.22), (0.2 * side, 0.09, -0.22)))
        parts.append(make_ellipsoid((0.08, 0.18, 0.08), (0.29 * side, 0.38, -0.06)))
        parts.append(make_ellipsoid((0.07, 0.07, 0.04), (0.16 * side, 0.72 + head, 0)))
    return parts


def make_toy_car(rng: Generator) -> list[Mesh]:
    wheels = [make_rod((x, 0.12, z), (x, 0.12, z + 0.08), 0.12) for x in (-0.3, 0.3) for z in (-0.25, 0.17)]
    cabin = make_box((rng.uniform(0.4, 0.6), 0.18, 0.38), (-0.08, 0.28, 0))
    return [make_box((1, 0.2, 0.44), (0, 0.08, 0)), cabin, *wheels]


ProductFactory = Callable[[Generator], list[Mesh]]
TUNING_FACTORIES: tuple[ProductFactory, ...] = (
    *(make_bottle, make_can, make_vase, make_bowl, make_mug, make_carton),
    *(make_flat_box, make_chair, make_lamp, make_toy_animal, make_fruit, make_shoe),
)
HELD_OUT_FACTORIES: tuple[ProductFactory, ...] = (
    *(make_handbag, make_teapot, make_goblet),
    *(make_table, make_plush_bear, make_toy_car),
)


def build_product(factory: ProductFactory, rng: Generator) -> Mesh:
    """One mesh with a longest side of 1, turned by a random angle about the vertical."""
    parts = factory(rng)
    offsets = np.cumsum([0, *(len(part.vertices) for part in parts[:-1])])
    vertices = np.concatenate([part.vertices for part in parts])
    vertices[:, 1] = vertices[:, 1].clip(min=0)
    vertices = Rotation.from_euler("y", rng.uniform(-70, 70), degrees=True).apply(vertices / np.ptp(vertices, 0).max())
    return Mesh(vertices, np.concatenate([part.faces + offset for part, offset in zip(parts, offsets, strict=True)]))
