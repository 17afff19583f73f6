"""An object's reflection in the floor: its own pixels, mirrored at its contact line."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from ..boxes import EMPTY_PATCH, Box, Patch
from ..filters import gaussian_blur, resize_bilinear, sample_grid, smoothstep
from ..premultiplied_alpha import premultiply_patch, unpremultiply_layer
from .contact import BaseShape
from .parameters import Lighting
from .proxy import ObjectProxy
from .silhouette import Silhouette

_STUDIO_FADE = 0.45
_SCENE_FADE = 2.5
"""A faint reflection ends at this many object heights below the floor. That of a mirror does not fade."""
_ROUGHNESS = 0.018
"""The standard deviation of a faint reflection's blur, one object size below the floor."""
_FAR_LINE_DEPTH = 0.25
"""From this far below the floor, the mirror line no longer follows single feet."""
_LINE_BLUR = 0.004
_CHORD_BLUR = 0.012
_MAX_MIDDLE_RISE = 0.15
"""In object heights. It keeps an overestimated depth from hiding most of a reflection under its object."""
_NOTCH_RANGE = (0.07, 0.11)
_MAX_CLEARANCE = 0.004
_WARP_RESOLUTION = 384


def render_reflection(proxy: ObjectProxy, patch: Patch, lighting: Lighting, frame: Box) -> Patch:
    """Return the reflection of the object `patch` within `frame`. It continues under the object."""
    silhouette = proxy.silhouette
    opacity = lighting.reflection * (1 - proxy.flatness)
    if not opacity:
        return EMPTY_PATCH
    fade = (_STUDIO_FADE if lighting.is_studio else _SCENE_FADE) / max(1 - lighting.reflection**2, 1e-3)
    fade_depth = fade * silhouette.height / proxy.camera.cosine
    top = silhouette.box.bottom - math.ceil((proxy.contact.rise + proxy.contact.aspect / 2) * silhouette.size)
    bottom = silhouette.box.bottom + math.ceil(min(fade, 1.2) * silhouette.box.height)
    box = silhouette.box.expand_by(math.ceil(3 * _ROUGHNESS * silhouette.size))._replace(top=top, bottom=bottom) & frame
    if box.is_empty:
        return EMPTY_PATCH

    warp_zoom = min(_WARP_RESOLUTION / silhouette.size, 1)
    warp = _compute_warp(proxy, patch.box, box, (math.ceil(box.height * warp_zoom), math.ceil(box.width * warp_zoom)))
    warp = resize_bilinear(warp, box.height, box.width)
    depth = warp[..., 4]
    source = premultiply_patch(patch)
    surface, outline = (sample_grid(source, warp[..., index : index + 2]) for index in (0, 2))
    # Above the mirror line the warp would sample the floor.
    visibility = smoothstep(depth, -0.015, -0.005)[..., None]
    layer = outline.addcmul_(outline[..., 3:] * surface - surface[..., 3:] * outline, visibility).mul_(visibility)
    layer = layer.contiguous()
    sigma = _ROUGHNESS * (1 - lighting.reflection) * silhouette.size
    for near, far in ((0.0, 0.3), (0.3, 1.0)):
        if float(depth.max()) > near:
            layer.lerp_(gaussian_blur(layer, sigma * far), smoothstep(depth, near, far)[..., None])
    mirrored = unpremultiply_layer(box, layer)
    remaining = (1 - depth / fade_depth).clamp_(0, 1)
    return Patch(box, mirrored.color, mirrored.alpha * opacity * remaining**1.5)


def _find_near_line(proxy: ObjectProxy) -> np.ndarray:
    """Return the v [w] of the mirror line at the floor. It follows a rear leg, but not the notches of a sole."""
    contact = replace(proxy.contact, is_grounded=proxy.contact.is_grounded | (proxy.clearance < _MAX_CLEARANCE))
    front = contact.compute_front_edge()
    setback = contact.v[contact.is_grounded] - front[contact.is_grounded]
    setback *= smoothstep(torch.from_numpy(setback), *_NOTCH_RANGE).numpy()
    return front + np.interp(contact.u, contact.u[contact.is_grounded], setback)


def _compute_half_chords(silhouette: Silhouette) -> Tensor:
    """Return, for each cell, half the chord through it of a circle whose diameter is its run of opaque cells."""
    is_inside = torch.from_numpy(silhouette.level > 0)
    index = torch.arange(is_inside.shape[1])
    left, right = (index - (index * ~cells).cummax(1).values for cells in (is_inside, is_inside.flip(1)))
    cell_width = silhouette.cell_size[1]
    return gaussian_blur((left * right.flip(1)).sqrt() * cell_width, _CHORD_BLUR / cell_width)


def _compute_warp(proxy: ObjectProxy, source: Box, box: Box, shape: tuple[int, int]) -> Tensor:
    """Return [h,w,5] over `box`: sampling grids into `source` for the color and the outline, and the depth.

    The surface that faces the camera is mirrored at the floor below it, and the outline at the floor below the
    object's middle. That is why the reflection of a can shows its label but not its lid.
    """
    silhouette = proxy.silhouette
    contact = proxy.contact
    # A cut-out stands upright wherever it is placed, so its reflection must not lean towards a vanishing point.
    camera = replace(proxy.camera, offset=0.0)
    rows = box.top + (torch.arange(shape[0])[:, None] + 0.5) * box.height / shape[0]
    u, v = silhouette.convert_to_units(rows, box.left + (torch.arange(shape[1]) + 0.5) * box.width / shape[1])
    # Vertical edges converge below the floor, so a pixel's column differs from that of its point of contact.
    origin = torch.zeros(1)
    contact_u = camera.unproject_column(u, camera.intersect_wall(v, origin).clamp(max=0), origin)

    def sample_line(line: np.ndarray, sigma: float = _LINE_BLUR) -> Tensor:
        smooth = gaussian_filter1d(line, sigma / silhouette.cell_size[1])
        return torch.from_numpy(np.interp(contact_u, contact.u, smooth)).float()

    def mirror_at(line: Tensor, target: Box) -> tuple[Tensor, Tensor]:
        z = camera.intersect_floor(line)
        y = camera.intersect_wall(v, z)
        point = camera.project_point(camera.unproject_column(u, y, z), -y, z)
        source_rows, source_columns = silhouette.convert_to_pixels(*point)
        grid_x = (source_columns - target.center[1]) * 2 / target.width
        return torch.stack([grid_x, (source_rows - target.center[0]) * 2 / target.height], 2), -y

    near_line = _find_near_line(proxy)
    near = sample_line(near_line)
    farness = smoothstep(near - v, 0, _FAR_LINE_DEPTH)
    if contact.base is BaseShape.ROUND:
        widest = proxy.cylinders.radius_x.argmax()
        middle = camera.project_point(origin, 0.0, proxy.cylinders.z[widest])[1]
        middle = middle.clamp(max=_MAX_MIDDLE_RISE * silhouette.height).expand_as(near)
        chords = sample_grid(_compute_half_chords(silhouette)[..., None], mirror_at(middle, silhouette.box)[0])
        # A line that came forward with the depth would fold the image.
        far = torch.maximum(middle - contact.aspect * chords[..., 0], sample_line(near_line, 8 * _LINE_BLUR))
        front = near.lerp(far, farness)
    else:
        far = sample_line(contact.compute_front_edge())
        # The further the line comes forward, the more depth it takes to do so, or the image would fold.
        front = near.lerp(far, ((near - v) / (_FAR_LINE_DEPTH + 4 * (near - far).abs())).clamp(0, 1))
        is_prism = contact.base is BaseShape.PRISM
        middle = front.lerp(sample_line(contact.compute_middle_line()), farness) if is_prism else front
    color_grid, depth = mirror_at(front, source)
    return torch.cat([color_grid, mirror_at(middle, source)[0], depth[..., None]], 2)
