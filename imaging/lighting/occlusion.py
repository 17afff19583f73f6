"""Shadow mapping: which points of the floor a proxy hides from each sample of a light.

The whole proxy is above the floor, so its shadow is its silhouette as the light sees it, and no depth test is needed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .proxy import Cylinders, ObjectProxy, enumerate_ranges

_MAP_MARGIN = 2
_MAX_SPANS_PER_BATCH = 1 << 20


def compute_occlusion(proxy: ObjectProxy, offsets: Tensor, rows: Tensor, columns: Tensor, resolution: int) -> Tensor:
    """Return the occlusion [K,h,w], 0 to 1, of the floor at the image coordinates `rows` [h] and `columns` [w].

    `offsets` [K,2] are the lights' shadow offsets per unit of height, and `resolution` is the side of a shadow map.
    """
    u, v = proxy.silhouette.convert_to_units(rows, columns)
    z = proxy.camera.intersect_floor(v)[:, None]
    x = proxy.camera.unproject_column(u, 0.0, z)
    points = torch.stack([x, z.expand_as(x), torch.ones_like(x)], 2).flatten(0, 1)
    cylinders = proxy.cylinders.simplify_to(cell_size=2 / resolution, max_count=4 * resolution)
    batch_size = max(_MAX_SPANS_PER_BATCH // (len(cylinders.x) * resolution), 1)
    occlusion = torch.empty(len(offsets), *x.shape)
    for batch, output in zip(offsets.split(batch_size), occlusion.split(batch_size), strict=True):
        shadow_maps, transforms = _render_shadow_maps(cylinders, batch, resolution)
        grid = (transforms @ points.T).mT.unflatten(1, x.shape)
        output.copy_(F.grid_sample(shadow_maps[:, None], grid, align_corners=False)[:, 0])
    return occlusion


def _render_shadow_maps(cylinders: Cylinders, offsets: Tensor, resolution: int) -> tuple[Tensor, Tensor]:
    """Return binary shadow maps [K,n,n], and the transforms [K,2,3] from (x, z, 1) to their sampling grids.

    A map's rows run along the shadow. In a row, each cylinder covers one span: a chord of its ellipse, extended by
    the shadow of its height.
    """
    length = offsets.norm(dim=1, keepdim=True)
    angle = torch.atan2(offsets[:, :1], offsets[:, 1:])
    sine = angle.sin()
    cosine = angle.cos()
    across = cylinders.x * cosine - cylinders.z * sine
    along = cylinders.x * sine + cylinders.z * cosine
    half_width = torch.hypot(cylinders.radius_x * cosine, cylinders.radius_z * sine).clamp(min=1e-5)
    half_length = torch.hypot(cylinders.radius_x * sine, cylinders.radius_z * cosine)
    half_chord = cylinders.radius_x * cylinders.radius_z / half_width
    shear = (cylinders.radius_x**2 - cylinders.radius_z**2) * sine * cosine / half_width
    near = along + cylinders.bottom * length
    far = along + cylinders.top * length
    row_scale, row_shift = _fit_range(across - half_width, across + half_width, resolution)
    column_scale, column_shift = _fit_range(near - half_length, far + half_length, resolution)

    center_row = across * row_scale + row_shift
    half_rows = half_width * row_scale
    first_row = (center_row - half_rows - 0.5).ceil()
    row_counts = ((center_row + half_rows - 0.5).floor() - first_row + 1).long()
    index, row_offset = enumerate_ranges(row_counts.flatten())

    def expand_to_spans(values: Tensor) -> Tensor:
        return values.flatten().index_select(0, index)

    position = expand_to_spans(first_row + 0.5 - center_row).add_(row_offset).div_(expand_to_spans(half_rows))
    middle = expand_to_spans(shear * column_scale).mul_(position)
    reach = expand_to_spans(half_chord * column_scale).mul_((1 - position.square_()).clamp_(min=0).sqrt_())
    starts = expand_to_spans(near * column_scale + column_shift + 0.5).add_(middle).sub_(reach).long()
    ends = expand_to_spans(far * column_scale + column_shift + 0.5).add_(middle).add_(reach).long()
    first_line = first_row.long() + torch.arange(len(offsets))[:, None] * resolution
    line_start = expand_to_spans(first_line).add_(row_offset).mul_(resolution)
    cell_count = len(offsets) * resolution**2
    changes = (starts + line_start).bincount(minlength=cell_count) - (ends + line_start).bincount(minlength=cell_count)
    shadow_maps = (changes.view(-1, resolution, resolution).cumsum(2) > 0).float()

    to_column = torch.cat([sine * column_scale, cosine * column_scale, column_shift - resolution / 2], 1)
    to_row = torch.cat([cosine * row_scale, -sine * row_scale, row_shift - resolution / 2], 1)
    return shadow_maps, torch.stack([to_column, to_row], 1) * (2 / resolution)


def _fit_range(lower: Tensor, upper: Tensor, resolution: int) -> tuple[Tensor, Tensor]:
    """Return the scale and shift [K,1] that map the intervals from `lower` to `upper` [K,N] into a shadow map."""
    minimum = lower.amin(1, keepdim=True)
    scale = (resolution - 2 * _MAP_MARGIN) / (upper.amax(1, keepdim=True) - minimum).clamp(min=1e-4)
    return scale, _MAP_MARGIN - minimum * scale
