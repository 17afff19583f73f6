"""Brings synthesized texture to full resolution, by copying the frequencies that were too fine to be searched."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ..boxes import STRIP_PIXEL_COUNT, Box
from ..filters import resample_image, smoothstep
from .patch_matching import BORDER, STRIDE, PatchLattice, PatchReader


def upsample_detail(
    image: Tensor, coarse: Tensor, lattice: PatchLattice, offsets: Tensor, limit: Tensor, detail: Tensor, factor: int
) -> Iterator[tuple[Box, Tensor]]:
    """Yield overlapping boxes of `image` [H,W,3] and the detail [h,w,3] to add there.

    Args:
        coarse: `image` downsampled by `factor`, on which `lattice` and its `offsets` [N,2] were matched.
        limit, detail: over the lattice's box, the gain [h,w] of the copied frequencies and the coarse detail [h,w,3].
    """
    block_size = STRIDE * factor
    overlap = factor // 2
    span = block_size + 2 * overlap
    reader = PatchReader(coarse)
    # A patch that found no valid source may point beyond the image.
    last_position = offsets.new_tensor(image.shape[:2]) // factor - STRIDE - 1
    positions = (lattice.positions + offsets).minimum(last_position).clamp(min=1)
    ramp = smoothstep(torch.arange(span, device=image.device) + 0.5, 0, 2 * overlap)
    window = torch.outer(ramp * ramp.flip(0), ramp * ramp.flip(0))[..., None]
    block_indices = lattice.is_active.nonzero()
    row_count, column_count = lattice.is_active.shape
    rows_per_strip = max(STRIP_PIXEL_COUNT // (column_count * block_size**2), 1)
    step = 1 / factor, 1 / factor
    for first_row in range(0, row_count, rows_per_strip):
        strip = Box(first_row, 0, min(first_row + rows_per_strip, row_count), column_count).scale_by(block_size)
        padded = strip.expand_by(overlap)
        fine = image.new_zeros(padded.height, padded.width, 3)
        targets = fine.unfold(0, span, block_size).unfold(1, span, block_size).permute(0, 1, 3, 4, 2)
        in_strip = (block_indices[:, 0] >= first_row) & (block_indices[:, 0] < first_row + rows_per_strip)
        # Blocks of the same row and column parity do not overlap, so each group is added in one operation.
        for parity in product((0, 1), repeat=2):
            selection = in_strip & (block_indices % 2 == block_indices.new_tensor(parity)).all(1)
            if selection.any():
                rows, columns = block_indices[selection].unbind(1)
                blocks = _read_fine_blocks(image, reader, positions[selection], factor).mul_(window)
                group = targets[(parity[0] - first_row) % 2 :: 2, parity[1] :: 2]
                group[(rows - first_row) // 2, columns // 2] += blocks
        origin = first_row * STRIDE - overlap / factor, -overlap / factor
        fine *= resample_image(limit, origin, step, shape=(padded.height, padded.width)).clamp_(0, 1)[..., None]
        upsampled = resample_image(detail, (first_row * STRIDE, 0), step, shape=(strip.height, strip.width))
        fine[strip.get_slices_in(padded)] += upsampled
        yield padded.shift_by(factor * lattice.box.top, factor * lattice.box.left), fine


def _read_fine_blocks(image: Tensor, coarse: PatchReader, positions: Tensor, factor: int) -> Tensor:
    """Return the detail [N,b,b,3] that `image` has beyond `coarse`, at the coarse `positions` [N,2].

    Each block extends half a coarse pixel beyond its own area, to cross-fade with its neighbors.
    """
    margin = BORDER - 1
    overlap = factor // 2
    span = (STRIDE + 1) * factor
    patches = coarse.read_patches(positions)[:, margin:-margin, margin:-margin]
    smooth = F.interpolate(patches.permute(0, 3, 1, 2), scale_factor=factor, mode="bilinear").permute(0, 2, 3, 1)
    windows = image[overlap:, overlap:].unfold(0, span, factor).unfold(1, span, factor).permute(0, 1, 3, 4, 2)
    return windows[(positions - 1).unbind(1)].sub_(smooth[:, overlap:-overlap, overlap:-overlap])
