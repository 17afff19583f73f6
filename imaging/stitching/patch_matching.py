"""Matches a lattice of overlapping square patches to source positions in the same image.

Patch (i, j) is centered on the block of `STRIDE`×`STRIDE` pixels at (`STRIDE` i, `STRIDE` j). A *position* is the
(row, column) of such a block's top left pixel, and an *offset* leads from a patch's own position to its source's.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..boxes import Box
from ..filters import dilate_square

STRIDE = 4
PATCH_SIZE = 2 * STRIDE
BORDER = (PATCH_SIZE - STRIDE) // 2
VERTICAL_DISTANCE_WEIGHT = 2.5
"""Perspective and depth of field change a texture far more along a column than along a row."""
_MAX_SOURCE_COUNT = 8000
_COLOR_MEAN_WEIGHT = 0.4
"""Only detail is copied, so a patch's mean color matters less than its pattern: it tells one material from another."""
# The penalties are added to the logarithm of a patch's cost.
_DISTANCE_PENALTY = 0.4
_REUSE_PENALTY = 1.0
_SHARED_OFFSET_BONUS = 0.3
_COHERENCE_WEIGHT = 3.0
_COHERENCE_SIGMA = 1.3 * STRIDE
_MAX_NEIGHBOR_COST = 1.2
_MAX_COST_RATIO = 0.85
_NEIGHBOR_STEPS = ((-1, 0), (1, 0), (0, -1), (0, 1))


class PatchReader:
    """Reads the patches of `values` [h,w,C], whose border is replicated."""

    def __init__(self, values: Tensor) -> None:
        padded = F.pad(values.permute(2, 0, 1)[None], (BORDER,) * 4, mode="replicate")[0].permute(1, 2, 0)
        self.width = padded.shape[1]
        self.channel_count = values.shape[2]
        self.rows = padded.flatten().unfold(0, PATCH_SIZE * self.channel_count, self.channel_count)

    def read_patches(self, positions: Tensor) -> Tensor:
        """Return the patches [N,PATCH_SIZE,PATCH_SIZE,C] at `positions` [N,2]."""
        row_starts = torch.arange(PATCH_SIZE, device=positions.device) * self.width
        indices = (positions[:, 0] * self.width + positions[:, 1])[:, None] + row_starts
        return self.rows.index_select(0, indices.flatten()).view(-1, PATCH_SIZE, PATCH_SIZE, self.channel_count)

    def read_descriptors(self, positions: Tensor) -> Tensor:
        """Return the patches at `positions` as vectors [N,D], with a reduced mean in the first three channels."""
        patches = self.read_patches(positions).flatten(1, 2)
        reduction = patches.new_zeros(self.channel_count)
        reduction[:3] = 1 - _COLOR_MEAN_WEIGHT
        means = patches.new_full((1, PATCH_SIZE**2), PATCH_SIZE**-2) @ patches
        return patches.sub_(means * reduction).flatten(1)


def find_valid_positions(is_blocked: Tensor) -> Tensor:
    """Return the positions [h,w] whose patches lie inside the image and avoid the boolean `is_blocked` [h,w]."""
    padded = F.pad(is_blocked, (PATCH_SIZE,) * 4, value=True)
    # A square of odd side covers the patch and one more row and column.
    start = PATCH_SIZE + STRIDE - BORDER
    return ~dilate_square(padded, STRIDE)[start : start + is_blocked.shape[0], start : start + is_blocked.shape[1]]


@dataclass(frozen=True)
class PatchLattice:
    """The patches that cover a hole: `is_active` [I,J] over `box`, and the `positions` [N,2] of the active ones."""

    box: Box
    is_active: Tensor
    positions: Tensor

    @classmethod
    def from_hole(cls, hole: Tensor, box: Box) -> Self:
        """Cover `hole` [h,w], which lies inside `box`. The edges of `box` are multiples of `STRIDE`."""
        is_active = F.max_pool2d(dilate_square(hole[box.slices], BORDER)[None], STRIDE)[0] > 0
        return cls(box, is_active, is_active.nonzero() * STRIDE + torch.tensor(box[:2], device=hole.device))

    def scatter_values(self, values: Tensor) -> Tensor:
        """Arrange the active patches' `values` [N,...] as [I,J,...], with zeros for the other patches."""
        output = values.new_zeros(*self.is_active.shape, *values.shape[1:])
        output[self.is_active] = values
        return output

    def inherit_offsets(self, coarser: "PatchLattice", offsets: Tensor) -> Tensor:
        """Return this lattice's offsets [N,2] from the `offsets` of the lattice at half its resolution."""
        rows, columns = (self.is_active.nonzero() // 2).unbind(1)
        return 2 * coarser.scatter_values(offsets)[rows, columns]

    def blend_patches(self, patches: Tensor) -> Tensor:
        """Cross-fade `patches` [N,PATCH_SIZE,PATCH_SIZE,C] into an image [h,w,C] that covers `box`."""
        # A steep window keeps the overlap narrow: an average of two textures has less contrast than either.
        window = ((torch.arange(PATCH_SIZE, device=patches.device) + 0.5) * math.pi / PATCH_SIZE).sin() ** 4
        window = window / (window + window.roll(STRIDE))
        weighted = self.scatter_values(patches * (window[:, None] * window)[..., None])
        row_count, column_count = self.is_active.shape
        blocks = patches.new_zeros(row_count + 1, column_count + 1, STRIDE, STRIDE, patches.shape[3])
        for row, rows in enumerate(weighted.split(STRIDE, 2)):
            for column, quadrant in enumerate(rows.split(STRIDE, 3)):
                blocks[row : row + row_count, column : column + column_count] += quadrant
        return blocks.transpose(1, 2).flatten(0, 1).flatten(1, 2)[BORDER:-BORDER, BORDER:-BORDER]


@dataclass(frozen=True)
class PatchMatcher:
    """Finds sources for a lattice. The cost of a source descriptor s is |`targets` - `gains` s|², both [N,D].

    A gain below 1 states that the target has lost that feature. Without it, a smooth target would match smooth sources.
    Differences in cost below `cost_floor` [N] are insignificant.
    """

    lattice: PatchLattice
    source: PatchReader
    is_valid: Tensor
    targets: Tensor
    gains: Tensor
    cost_floor: Tensor

    def search_all_sources(self) -> Tensor:
        """Return each patch's best offset [N,2] to a regular sample of the `is_valid` [h,w] positions.

        The cost of an offset is averaged over neighboring patches, so that texture is copied in large pieces. Distant
        sources cost more.
        """
        positions = self.lattice.positions
        sources, step = self._sample_sources()
        descriptors = self.source.read_descriptors(sources)
        target_norms = self.targets.square().sum(1, keepdim=True)
        cost = torch.addmm(target_norms, self.gains * self.targets, descriptors.T, alpha=-2)
        cost.addmm_(self.gains.square(), descriptors.square_().T).clamp_(min=0).add_(self.cost_floor[:, None]).log_()
        axis_weights = cost.new_tensor([VERTICAL_DISTANCE_WEIGHT, 1]) * _DISTANCE_PENALTY / self.lattice.box.longer_side
        cost += torch.cdist(positions * axis_weights, sources * axis_weights)
        cost -= cost.amin(1, keepdim=True)

        # The cost volume has one column for each offset.
        column_count = math.ceil((self.is_valid.shape[1] + self.lattice.box.width) / step)
        source_indices = sources[:, 0] // step * column_count + sources[:, 1] // step
        patch_indices = positions[:, 0] // step * column_count + positions[:, 1] // step
        indices = source_indices + (patch_indices.max() - patch_indices[:, None])
        volume = cost.new_full((len(positions), int(indices.max()) + 1), _MAX_NEIGHBOR_COST)
        volume.scatter_(1, indices, cost.clamp(max=_MAX_NEIGHBOR_COST))
        neighbors = (torch.cdist(positions.float(), positions.float()).square_() / (-2 * _COHERENCE_SIGMA**2)).softmax(
            1
        )
        cost.add_((neighbors @ volume).gather(1, indices), alpha=_COHERENCE_WEIGHT)
        chosen = _assign_sources(cost.cpu().numpy(), positions.cpu().numpy(), sources.cpu().numpy())
        return sources[torch.from_numpy(chosen).to(sources.device)] - positions

    def refine_offsets(self, offsets: Tensor, *alternatives: Tensor) -> Tensor:
        """Replace each of `offsets` [N,2] by an alternative, a neighbor's or a one-pixel shift that costs less."""
        best_cost = self._compute_cost(offsets)

        def try_candidates(candidates: Tensor) -> Tensor:
            cost = self._compute_cost(candidates)
            is_better = cost < _MAX_COST_RATIO * best_cost
            best_cost[:] = torch.where(is_better, cost, best_cost)
            return torch.where(is_better[:, None], candidates, offsets)

        for candidates in alternatives:
            offsets = try_candidates(candidates)
        for step in _NEIGHBOR_STEPS:
            offsets = try_candidates(self.lattice.scatter_values(offsets).roll(step, (0, 1))[self.lattice.is_active])
        for step in _NEIGHBOR_STEPS:
            offsets = try_candidates(offsets + offsets.new_tensor(step))
        return offsets

    def _sample_sources(self) -> tuple[Tensor, int]:
        """Return the valid positions [S,2] on the finest affordable grid whose step divides `STRIDE`, and that step."""
        step = 1
        sources = self.is_valid.nonzero()
        while step < STRIDE and len(sources) > _MAX_SOURCE_COUNT:
            step *= 2
            sources = self.is_valid[::step, ::step].nonzero() * step
        return sources, step

    def _compute_cost(self, offsets: Tensor) -> Tensor:
        positions = (
            (self.lattice.positions + offsets).clamp(min=0).minimum(offsets.new_tensor(self.is_valid.shape) - STRIDE)
        )
        differences = torch.addcmul(self.targets, self.gains, self.source.read_descriptors(positions), value=-1)
        return (
            differences.square_()
            .sum(1)
            .add_(self.cost_floor)
            .masked_fill_(~self.is_valid[positions.unbind(1)], torch.inf)
        )


def _assign_sources(cost: np.ndarray, positions: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return each patch's index [N] into `sources` [S,2], chosen greedily by `cost` [N,S], most selective patch first.

    A source that is already in use costs more, since a repeated patch is conspicuous. A neighbor's offset costs less.
    """
    source_indices = {(row, column): index for index, (row, column) in enumerate(sources.tolist())}
    rows, columns = sources.T.astype(np.float32)
    reuse_cost = np.zeros(len(sources), np.float32)
    chosen = np.zeros(len(positions), np.int64)
    assigned_sources: dict[tuple[int, int], list[int]] = {}
    for index in np.argsort(cost.min(1) - cost.mean(1), kind="stable"):
        row, column = positions[index].tolist()
        total_cost = cost[index] + reuse_cost
        for dy, dx in _NEIGHBOR_STEPS:
            if neighbor := assigned_sources.get((row - dy * STRIDE, column - dx * STRIDE)):
                continuation = source_indices.get((neighbor[0] + dy * STRIDE, neighbor[1] + dx * STRIDE))
                if continuation is not None:
                    total_cost[continuation] -= _SHARED_OFFSET_BONUS
        best = chosen[index] = total_cost.argmin()
        assigned_sources[row, column] = sources[best].tolist()
        distance = np.maximum(np.abs(rows - rows[best]), np.abs(columns - columns[best]))
        reuse_cost += _REUSE_PENALTY * np.maximum(1 - distance / STRIDE, 0)
    return chosen
