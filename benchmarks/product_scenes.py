"""Path-traces the ground truth for `product.py` with Mitsuba: python benchmarks/product_scenes.py DIRECTORY

Each scene has a product and a neighbour on a floor, under a round key light and a uniform sky. Scenes that exist in
DIRECTORY are skipped. Mitsuba needs LLVM 18 or later (set DRJIT_LIBLLVM_PATH if it loads an older one).
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import mitsuba as mi
import numpy as np
from PIL import Image
from product_shapes import HELD_OUT_FACTORIES, TUNING_FACTORIES, Generator, Mesh, ProductFactory, build_product
from scipy import ndimage

WIDTH = 384
HEIGHT = 288
SAMPLE_COUNT = 36
LIGHT_DISTANCE = 200.0
MAX_LIGHT_RADIUS = 40.0
"""The key light's angular radius, in degrees, at a `shadow_softness` of 1."""
PRODUCT_SPACING = 1.5
OBJECT_COUNT = 36
TEST_SEED = 10_000


def sample_lighting(rng: Generator, *, is_soft: bool, is_glossy: bool) -> dict[str, float]:
    """The true values of the six lighting controls."""
    return {
        "shadow_angle": rng.uniform(0, 360),
        "shadow_length": 1 / math.tan(math.radians(rng.uniform(30, 62))),
        "shadow_softness": rng.uniform(0.25, 0.6) if is_soft else rng.uniform(0.01, 0.05),
        "shadow_opacity": rng.uniform(0.55, 0.85),
        "reflection": rng.uniform(0.15, 0.4) if is_glossy else 0.0,
        "camera_elevation": rng.uniform(14, 42),
    }


def describe_emitters(lighting: dict[str, float]) -> dict[str, Any]:
    """A key light and a sky that give the floor an irradiance of pi. The camera looks along -z, with x to its right."""
    angle = math.radians(lighting["shadow_angle"])
    length = lighting["shadow_length"]
    direction = np.array([-length * math.sin(angle), 1, length * math.cos(angle)]) / math.hypot(1, length)
    sine = math.sin(math.radians(lighting["shadow_softness"] * MAX_LIGHT_RADIUS))
    sky = 1 - lighting["shadow_opacity"]
    key = sky + lighting["shadow_opacity"] / (sine**2 * direction[1])
    return {
        "sky": {"type": "constant", "radiance": {"type": "rgb", "value": sky}},
        "key": {
            "type": "sphere",
            "center": (direction * LIGHT_DISTANCE).tolist(),
            "radius": sine * LIGHT_DISTANCE,
            "bsdf": {"type": "diffuse", "reflectance": 0.0},
            "emitter": {"type": "area", "radiance": {"type": "rgb", "value": float(key)}},
        },
    }


def describe_material(rng: Generator, color: np.ndarray, contrast: float, size: int) -> dict[str, Any]:
    noise = ndimage.gaussian_filter(rng.normal(size=(size, size)), (0.7, rng.uniform(0.7, 6)), mode="wrap")
    texture = (color * np.exp(contrast * noise / noise.std())[..., None]).clip(0, 0.9).astype(np.float32)
    return {"type": "diffuse", "reflectance": {"type": "bitmap", "bitmap": mi.Bitmap(texture), "raw": True}}


def describe_floor(rng: Generator, reflection: float) -> dict[str, Any]:
    color = rng.uniform(0.25, 0.65) * np.array([1, rng.uniform(0.8, 1), rng.uniform(0.6, 1)])
    material = describe_material(rng, color, contrast=rng.uniform(0, 0.15), size=512)
    if reflection:
        mirror = {"type": "roughconductor", "alpha": rng.uniform(0.005, 0.04)}
        material = {"type": "blendbsdf", "weight": reflection, "diffuse": material, "mirror": mirror}
    return {"type": "rectangle", "to_world": mi.ScalarTransform4f().rotate([1, 0, 0], -90).scale(15), "bsdf": material}


def describe_product(mesh: Mesh, x: float, z: float, rng: Generator, path: Path) -> dict[str, Any]:
    vertices = mesh.vertices * (1, 1, -1) + (x, 0, z)
    lines = [f"v {a} {b} {c}" for a, b, c in vertices] + [f"f {a} {b} {c}" for a, b, c in mesh.faces + 1]
    path.write_text("\n".join(lines))
    color = {"type": "rgb", "value": rng.uniform(0.03, 0.75, 3).tolist()}
    material = {"type": "twosided", "material": {"type": "diffuse", "reflectance": color}}
    return {"type": "obj", "filename": str(path), "face_normals": True, "bsdf": material}


def describe_camera(rng: Generator, elevation: float) -> dict[str, Any]:
    distance = rng.uniform(3.8, 7.5)
    origin = [0, distance * math.sin(math.radians(elevation)), distance * math.cos(math.radians(elevation))]
    return {
        "type": "perspective",
        "fov": 2 * math.degrees(math.atan(2.1 / distance)),
        "to_world": mi.ScalarTransform4f().look_at(origin, [0, 0.15, 0], [0, 1, 0]),
        "film": {
            "type": "hdrfilm",
            "width": WIDTH,
            "height": HEIGHT,
            "pixel_format": "rgba",
            "rfilter": {"type": "box"},
        },
        "sampler": {"type": "multijitter"},
    }


def render_parts(parts: dict[str, Any], sample_count: int, max_depth: int) -> np.ndarray:
    scene = mi.load_dict({"type": "scene", "integrator": {"type": "path", "max_depth": max_depth}, **parts})
    return np.array(mi.render(scene, spp=sample_count)).clip(0, 1)


def render_scene(directory: Path, factory: ProductFactory, seed: int, *, is_soft: bool, is_glossy: bool) -> None:
    """Write photo.png, empty.png (without the product), mask.png, neighbor.png and lighting.json."""
    product = build_product(factory, np.random.default_rng(seed))
    rng = np.random.default_rng([seed, is_soft])
    lighting = sample_lighting(rng, is_soft=is_soft, is_glossy=is_glossy)
    neighbor = build_product(TUNING_FACTORIES[rng.integers(len(TUNING_FACTORIES))], rng)
    side = rng.choice([-1.0, 1.0])
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as mesh_directory:
        x = side * 0.4
        inserted = describe_product(product, x, 0, rng, Path(mesh_directory, "product.obj"))
        x -= side * PRODUCT_SPACING
        existing = describe_product(neighbor, x, rng.uniform(-0.9, -0.2), rng, Path(mesh_directory, "neighbor.obj"))
        camera = {"camera": describe_camera(rng, lighting["camera_elevation"])}
        floor = describe_floor(rng, lighting["reflection"])
        empty = {**camera, **describe_emitters(lighting), "floor": floor, "neighbor": existing}
        for name, parts in (("empty", empty), ("photo", {**empty, "product": inserted})):
            linear = render_parts(parts, SAMPLE_COUNT, max_depth=3)[..., :3]
            encoded = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
            Image.fromarray((encoded * 255).round().astype(np.uint8)).save(directory / f"{name}.png")
        for name, shape in (("mask", inserted), ("neighbor", existing)):
            alpha = render_parts({**camera, "shape": shape}, sample_count=16, max_depth=1)[..., 3]
            Image.fromarray((alpha * 255).round().astype(np.uint8)).save(directory / f"{name}.png")
    (directory / "lighting.json").write_text(json.dumps(lighting))


def render_splits(root: Path) -> None:
    """Render each tuning product once, and each test product under a hard and a soft light."""
    splits = (("tuning", TUNING_FACTORIES, 0), ("test", TUNING_FACTORIES + HELD_OUT_FACTORIES, TEST_SEED))
    for split, factories, first_seed in splits:
        for index in range(OBJECT_COUNT):
            repeat, kind = divmod(index, len(factories))
            for is_soft in (False, True) if split == "test" else ((kind + repeat) % 2 == 1,):
                name = f"{index:02}-{factories[kind].__name__.removeprefix('make_')}-{'soft' if is_soft else 'hard'}"
                directory = root / split / name
                if not (directory / "lighting.json").exists():
                    is_glossy = (repeat + is_soft if split == "test" else kind // 2 + repeat) % 2 == 1
                    render_scene(directory, factories[kind], first_seed + index, is_soft=is_soft, is_glossy=is_glossy)


if __name__ == "__main__":
    mi.set_variant("llvm_ad_rgb")
    render_splits(Path(sys.argv[1]))
