"""Procedural objects, built from affine-transformed spheres, boxes and cone frustums. The y axis points up."""

# ruff: noqa: RUF005 (adding a list to an array is vector addition)

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from .layout import BOX, CUTOUT, FRUSTUM, MAX_PRIMITIVES, PRIMITIVE_WIDTH, SPHERE

type Vector = Any  # three numbers, as a list or an array


class Primitive(NamedTuple):
    kind: int
    center: np.ndarray
    matrix: np.ndarray  # from the unit primitive to the object
    parameter: float  # a frustum's taper, or a cut-out's index
    color_slot: Any


class Shape(NamedTuple):
    """An object that stands on y = 0, and whose longest side is 1."""

    rows: np.ndarray  # [primitive count, PRIMITIVE_WIDTH]
    half_extent: np.ndarray  # [3]
    radius: float  # of the bounding sphere around (0, half_extent[1], 0)


class ShapeBuilder:
    """Collects the primitives of one object."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.uniform = rng.uniform
        self.primitives: list[Primitive] = []

    def add_primitive(
        self, kind: Any, center: Vector, radii: Vector, slot: Any = 0, taper: float = 0, tilt: float = 0
    ) -> None:
        rotation = Rotation.from_rotvec(self.rng.normal(0, tilt, 3)).as_matrix() if tilt else np.eye(3)
        matrix = rotation * np.asarray(radii)
        self.primitives.append(Primitive(kind, np.asarray(center, float), matrix, taper, slot))

    def add_limb(
        self, start: Vector, end: Vector, radius: float, slot: int = 0, kind: int = FRUSTUM, flat: float = 1
    ) -> None:
        axis = (np.asarray(end) - np.asarray(start)) / 2
        side = np.cross(axis, [0.3, 0.1, 1.0])
        side /= np.linalg.norm(side)
        third = np.cross(side, axis / np.linalg.norm(axis))
        matrix = np.stack([side * radius, axis * (1.25 if kind == SPHERE else 1), third * radius * flat], 1)
        self.primitives.append(Primitive(kind, np.asarray(start) + axis, matrix, 0.0, slot))


def build_person(builder: ShapeBuilder) -> None:
    bulk, stride, seated = builder.uniform(0.9, 1.6), builder.uniform(0, 0.22), builder.uniform() < 0.12
    hip = np.array([0, 0.12 if seated else 0.5, 0])
    neck = hip + [builder.uniform(-0.03, 0.03), 0.34, builder.uniform(-0.03, 0.1)]
    builder.add_limb(hip, neck, 0.1 * bulk, 0, SPHERE, 0.7)
    builder.add_limb(hip + [0, 0.02, 0], neck - [0, 0.04, 0], 0.08 * bulk, 0, FRUSTUM, 0.7)
    builder.add_primitive(SPHERE, neck + [0, 0.09, 0], np.array([0.055, 0.07, 0.06]) * builder.uniform(0.9, 1.5), 2)
    for side in (-1, 1):
        foot = np.array([side * builder.uniform(0.04, 0.12), 0.03, 0.4 if seated else side * stride])
        knee = (hip + foot) / 2 + [side * 0.02, 0.1 * seated, builder.uniform(0, 0.06)]
        builder.add_limb(hip + [side * 0.04, 0.03, 0], knee, 0.045 * bulk, 1)
        builder.add_limb(knee + [0, 0.02, 0], foot, 0.032 * bulk, 1)
        builder.add_primitive(SPHERE, foot + [0, 0, 0.03], [0.032, 0.03, 0.07], 2)
        shoulder = neck + [side * 0.1 * bulk, -0.04, 0]
        elbow = shoulder + [
            side * builder.uniform(0.01, 0.12),
            builder.uniform(-0.18, -0.08),
            builder.uniform(-0.08, 0.08),
        ]
        builder.add_limb(shoulder, elbow, 0.03 * bulk)
        builder.add_limb(elbow, elbow + builder.rng.normal([0, -0.1, 0.05], 0.06), 0.023 * bulk, 2)
    if builder.uniform() < 0.25:
        builder.add_primitive(FRUSTUM, hip - [0, 0.07, 0], [0.12 * bulk, builder.uniform(0.1, 0.25), 0.09], 1, -0.3)
    if builder.uniform() < 0.3:
        builder.add_primitive(
            builder.rng.integers(2), hip + builder.rng.normal([0, 0.1, -0.1], 0.08), builder.uniform(0.04, 0.12, 3), 2
        )


def build_animal(builder: ShapeBuilder) -> None:
    leg, girth, length = builder.uniform(0.03, 0.45), builder.uniform(0.12, 0.25), builder.uniform(0.15, 0.4)
    front, back = (
        np.array([0, leg + girth + builder.uniform(0, 0.2), length]),
        np.array([0, leg * builder.uniform(0.4, 1) + girth, -length]),
    )
    builder.add_limb(back, front, girth, 0, SPHERE)
    builder.add_primitive(SPHERE, front * [1, 1, 0.7], [girth * 0.85] * 3)
    builder.add_primitive(SPHERE, back * [1, 1, 0.7], [girth * 0.85] * 3)
    head, size = (
        front + [builder.uniform(-0.1, 0.1), builder.uniform(-0.1, 0.3), builder.uniform(0.05, 0.25)],
        builder.uniform(0.07, 0.17),
    )
    builder.add_limb(front, head, size * 0.7)
    builder.add_primitive(SPHERE, head, [size] * 3, 1)
    builder.add_limb(head, head + [0, -0.04, size * 1.5], size * 0.5, 2, SPHERE)
    thickness = builder.uniform(0.02, 0.07)
    for side in (-1, 1):
        builder.add_primitive(
            SPHERE, head + [side * size * 0.7, size * 0.9, 0], [0.03, builder.uniform(0.03, 0.09), 0.015], 1, tilt=0.4
        )
        for end in (front, back):
            top = end * [1, 1, 0.75] + [side * girth * 0.5, 0, 0]
            builder.add_limb(top, top * [1, 0, 1] + [0, 0.01, builder.uniform(-0.1, 0.1)], thickness, 1)
    builder.add_limb(back, back + [builder.uniform(-0.1, 0.1), builder.uniform(-0.12, 0.25), -0.25], 0.025, 1)


def build_furniture(builder: ShapeBuilder) -> None:
    width, depth, height = builder.uniform(0.2, 0.7), builder.uniform(0.2, 0.4), builder.uniform(0.15, 0.7)
    slab, leg = np.exp(builder.uniform(np.log(0.012), np.log(0.15))), builder.uniform(0.008, 0.035)
    builder.add_primitive(BOX if builder.uniform() < 0.7 else FRUSTUM, [0, height + slab, 0], [width, slab, depth])
    splay = builder.uniform(0.75, 1.05)
    for x in (-width, width):
        for z in (-depth, depth):
            builder.add_limb([x * 0.75, height, z * 0.75], [x * splay, 0, z * splay], leg, 1)
    if builder.uniform() < 0.6:
        back = builder.uniform(0.25, 0.6)
        if builder.uniform() < 0.5:
            builder.add_primitive(BOX, [0, height + back / 2, -depth], [width, back / 2, slab * 0.7])
        else:
            for x in np.linspace(-width, width, builder.rng.integers(2, 7)):
                builder.add_limb([x, height, -depth], [x, height + back, -depth - 0.05], leg, 1)
            builder.add_primitive(BOX, [0, height + back, -depth - 0.05], [width, builder.uniform(0.02, 0.1), leg])


def build_vessel(builder: ShapeBuilder) -> None:
    """Bottles, cups, jars, vases and lamps: a stack of frustums and spheres, with an optional handle."""
    bottom, radius = 0.0, builder.uniform(0.1, 0.45)
    widest = radius
    for index in range(builder.rng.integers(1, 6)):
        height = builder.uniform(0.3, 0.8) if index == 0 else builder.uniform(0.04, 0.35)
        next_radius = max(0.015, radius * (builder.uniform(0.85, 1.3) if index == 0 else builder.uniform(0.3, 1.15)))
        mean, slot = (radius + next_radius) / 2, builder.rng.integers(3) * (builder.uniform() < 0.5)
        builder.add_primitive(
            FRUSTUM, [0, bottom + height / 2, 0], [mean, height / 2, mean], slot, (next_radius - radius) / 2 / mean
        )
        if builder.uniform() < 0.3:
            builder.add_primitive(SPHERE, [0, bottom + height * 0.6, 0], [mean * 1.35, height * 0.6, mean * 1.35], slot)
        bottom, radius = bottom + height, next_radius
    if builder.uniform() < 0.3:
        angles = np.linspace(-1.9, 1.9, 7)
        points = np.stack([widest * 1.1 + 0.17 * np.cos(angles), bottom * (0.5 + 0.3 * np.sin(angles)), 0 * angles], 1)
        for start, end in pairwise(points):
            builder.add_limb(start, end, 0.03)


def build_box(builder: ShapeBuilder) -> None:
    bottom = 0.0
    for slot in range(builder.rng.choice([1, 1, 2, 3])):
        radii = np.exp(builder.uniform(np.log(0.05), np.log(0.5), 3))
        builder.add_primitive(BOX, [builder.uniform(-0.05, 0.05), bottom + radii[1], 0], radii, slot)
        bottom += 2 * radii[1]


def build_vehicle(builder: ShapeBuilder) -> None:
    wheel, body, width = builder.uniform(0.06, 0.1), builder.uniform(0.05, 0.13), builder.uniform(0.17, 0.24)
    builder.add_primitive(BOX, [0, wheel * 0.7 + body, 0], [width, body, 0.47])
    builder.add_primitive(SPHERE, [0, wheel * 0.9 + body, 0], [width * 1.15, body * 1.4, 0.56])
    builder.add_primitive(
        builder.rng.integers(2),
        [0, wheel + 2 * body, builder.uniform(-0.1, 0.05)],
        [width * 0.92, builder.uniform(0.06, 0.14), builder.uniform(0.2, 0.38)],
        1,
    )
    for x in (-width, width):
        for z in (-0.31, 0.31):
            builder.add_limb([x * 0.75, wheel, z], [x * 1.08, wheel, z], wheel, 2)


def build_bicycle(builder: ShapeBuilder) -> None:
    angles = np.linspace(0, 2 * np.pi, 11)
    for z in (-0.3, 0.3):
        points = np.stack([0 * angles, 0.2 + 0.2 * np.sin(angles), z + 0.2 * np.cos(angles)], 1)
        for start, end in pairwise(points):
            builder.add_limb(start, end, 0.016, 1)
    joints = np.array([[0, 0.2, -0.3], [0, 0.2, -0.03], [0, 0.55, -0.14], [0, 0.58, 0.2], [0, 0.2, 0.3]])
    for start, end in ((0, 1), (0, 2), (1, 2), (2, 3), (1, 3), (3, 4)):
        builder.add_limb(joints[start], joints[end], 0.015)
    builder.add_limb([-0.15, 0.6, 0.2], [0.15, 0.6, 0.2], 0.012, 2)


def build_plant(builder: ShapeBuilder) -> None:
    pot, stem = builder.uniform(0.05, 0.2), builder.uniform(0, 0.5)
    builder.add_primitive(FRUSTUM, [0, pot, 0], [pot * builder.uniform(0.4, 1.1), pot, pot], 1, 0.15)
    top = np.array([0, 2 * pot + stem, 0])
    builder.add_limb([0, pot, 0], top, 0.015, 2)
    spread, leaf = builder.uniform(0.1, 0.25), builder.uniform(0.02, 0.1)
    for _ in range(builder.rng.integers(6, 28)):
        tip = (
            top
            + np.abs(builder.rng.normal(0, spread)) * np.array([0, 1.3, 0])
            + builder.rng.normal(0, spread, 3) * [1, 0.2, 1]
        )
        builder.add_limb(top + (tip - top) * builder.uniform(0, 0.6), tip, leaf, 0, SPHERE, 0.3)


def build_blob(builder: ShapeBuilder) -> None:
    """Balls, fruit, bags, shoes, stones and plush toys."""
    radii = np.exp(builder.uniform(np.log(0.17), np.log(0.5), 3)) if builder.uniform() < 0.8 else np.full(3, 0.4)
    builder.add_primitive(SPHERE, [0, radii[1], 0], radii, tilt=0.15)
    for _ in range(builder.rng.choice([0, 1, 2, 4, 7, 12])):
        center = np.clip(builder.rng.normal(0, 0.7, 3), -1.3, 1.3) * radii + [0, radii[1] * 1.2, 0]
        size = radii.mean() * builder.uniform(0.2, 0.8, 3)
        center[1] = max(center[1], size.max() * 0.9)
        builder.add_primitive(
            builder.rng.choice([0, 0, 0, 1, 2]), center, size * 0.85, builder.rng.integers(3), tilt=0.6
        )


def build_pole(builder: ShapeBuilder) -> None:
    builder.add_limb([0, 0, 0], [builder.uniform(-0.03, 0.03), 1, 0], builder.uniform(0.012, 0.07))
    if builder.uniform() < 0.5:
        builder.add_primitive(FRUSTUM, [0, 0.03, 0], [0.12, 0.03, 0.12], 1, -0.3)
    builder.add_primitive(
        builder.rng.integers(3),
        [0, builder.uniform(0.8, 1), 0],
        [builder.uniform(0.05, 0.35), builder.uniform(0.04, 0.2), builder.uniform(0.02, 0.25)],
        2,
        -0.5,
    )


BUILDERS: dict[Callable[[ShapeBuilder], None], float] = {
    build_person: 0.12, build_animal: 0.1, build_furniture: 0.11, build_vessel: 0.2, build_box: 0.09,
    build_vehicle: 0.13, build_bicycle: 0.02, build_plant: 0.05, build_blob: 0.14, build_pole: 0.04,
}  # fmt: skip


def _compute_half_extent(primitive: Primitive) -> np.ndarray:
    matrix = primitive.matrix
    if primitive.kind == SPHERE:
        return np.linalg.norm(matrix, axis=1)
    if primitive.kind == FRUSTUM:
        return np.abs(matrix[:, 1]) + (1 + abs(primitive.parameter)) * np.linalg.norm(matrix[:, ::2], axis=1)
    return np.abs(matrix).sum(1)


def _compute_bounding_radius(primitive: Primitive) -> float:
    x, y, z = np.linalg.norm(primitive.matrix, axis=0)
    if primitive.kind == SPHERE:
        return max(x, y, z)
    if primitive.kind == FRUSTUM:
        return np.hypot(y, max(x, z) * (1 + abs(primitive.parameter)))
    return np.sqrt(x * x + y * y + z * z)


def _pack_shape(primitives: list[Primitive], sunk_share: float) -> Shape:
    """Normalize the size, and lower the object by `sunk_share` of its height so that it has a contact area."""
    centers = np.array([primitive.center for primitive in primitives])
    extents = np.array([_compute_half_extent(primitive) for primitive in primitives])
    low = (centers - extents).min(0)
    high = (centers + extents).max(0)
    size = (high - low).max()
    origin = (low + high) / 2
    origin[1] = low[1] + (high - low)[1] * sunk_share
    rows = np.zeros((len(primitives), PRIMITIVE_WIDTH), np.float32)
    for row, primitive in zip(rows, primitives, strict=True):
        inverse = np.linalg.inv(primitive.matrix / size).ravel()
        radius = _compute_bounding_radius(primitive) / size * 1.01
        row[:] = [*inverse, *(primitive.center - origin) / size, radius, primitive.kind, *primitive[3:]]
    half_extent = (high - low) / size / 2
    radius = (np.linalg.norm(rows[:, 9:12] - [0, half_extent[1], 0], axis=1) + rows[:, 12]).max()
    return Shape(rows, half_extent, min(radius, np.linalg.norm(half_extent) + 0.05))


def sample_procedural_shape(rng: np.random.Generator) -> Shape:
    builder = ShapeBuilder(rng)
    list(BUILDERS)[rng.choice(len(BUILDERS), p=list(BUILDERS.values()))](builder)
    primitives = builder.primitives[:MAX_PRIMITIVES]
    if rng.uniform() < 0.06:  # lying on its side
        rotation = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
        primitives = [p._replace(center=rotation @ p.center, matrix=rotation @ p.matrix) for p in primitives]
    return _pack_shape(primitives, sunk_share=rng.uniform(0, 0.04))


def sample_cutout_shape(rng: np.random.Generator, cutout_extents: np.ndarray) -> Shape:
    """A photographed cut-out, inflated along z. `cutout_extents` [N, 3] are the cut-outs' half extents."""
    index = rng.integers(len(cutout_extents))
    scale = [rng.choice([-1, 1]) * rng.uniform(0.85, 1.2), 1, rng.uniform(0.7, 1.4)]
    primitive = Primitive(CUTOUT, np.zeros(3), np.diag(cutout_extents[index] * scale), float(index), 0)
    return _pack_shape([primitive], sunk_share=rng.uniform(0.005, 0.05))
