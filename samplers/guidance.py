"""Cross-task guidance (CrimEdit, Eq. 3 and 4) and its spatial form (Eq. 5 and 6)."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from ..imaging.color import apply_diverging_colormap
from ..models.config import Region, Rule
from ..models.noise_schedule import sigma_to_timestep
from .conditioning import downsample_mask

DEFAULT_SWITCH = 800
BOUNDARY_SOFTNESS = 0.02
"""The width of the transition between the two masks' regions, as a fraction of the image's longer side."""
TIE_BREAK_ENERGY = 0.02**2
"""A pixel whose squared changes are well below this stays with its nearer mask."""


def repeat_to_batch_size(values: Tensor, batch_size: int) -> Tensor:
    """Repeat or truncate the first dimension, as ComfyUI does with conditioning. A single row is left to broadcast."""
    if len(values) in (1, batch_size):
        return values
    return values[[index % len(values) for index in range(batch_size)]]


def combine_predictions(removal: Tensor | None, insertion: Tensor | None, matrix: Tensor) -> Tensor:
    """Eq. 5, (1 + W)·r − W·i. The weights sum to one, so it holds for noise and for denoised predictions alike.

    A branch may be None if `GuidanceWeights.required_branches` does not require it.
    """
    predictions = [prediction for prediction in (removal, insertion) if prediction is not None]
    first = predictions[0]
    return first + repeat_to_batch_size(matrix, len(first)) * (first - predictions[-1])


def assign_by_distance(remove_mask: Tensor, insert_mask: Tensor) -> Tensor:
    """The insertion weight [h, w]: 0 where `remove_mask` is nearer, 1 where `insert_mask` is, with a soft boundary."""
    if not (remove_mask.any() and insert_mask.any()):
        return torch.full_like(remove_mask, float(insert_mask.any()))
    remove_distance = torch.from_numpy(distance_transform_edt(remove_mask.numpy() == 0))
    insert_distance = torch.from_numpy(distance_transform_edt(insert_mask.numpy() == 0))
    return ((remove_distance - insert_distance) / (BOUNDARY_SOFTNESS * max(remove_mask.shape))).sigmoid().float()


@dataclass(frozen=True, kw_only=True)
class GuidanceWeights:
    """Eq. 6 at one step. Maps are [B, 1, h, w]."""

    insertion_weight: Tensor  # 0 where a pixel follows removal, 1 where it follows insertion
    guided_mask: Tensor  # 1 where guidance applies
    remove_scale: float
    insert_scale: float
    unassigned_mask: Tensor | None = None  # 1 where `assign_by_change` may overwrite `insertion_weight`

    @cached_property
    def matrix(self) -> Tensor:
        """W: w for removal, and −(1 + w) for insertion."""
        weight = self.insertion_weight
        return self.guided_mask * ((1 - weight) * self.remove_scale - weight * self.insert_scale) - weight

    @cached_property
    def required_branches(self) -> tuple[bool, bool]:
        """Whether the removal and the insertion prediction have any weight."""
        return bool((self.matrix != -1).any()), bool((self.matrix != 0).any())

    def assign_by_change(self, removal: Tensor | None, insertion: Tensor | None, concat_latent: Tensor | None) -> Self:
        """Apply the "larger change" rule, given the two denoised predictions and the UNet's conditioning channels.

        Only removal changes an old shadow, and only insertion adds a new one, whichever mask they are nearer to.
        """
        if self.unassigned_mask is None or removal is None or insertion is None or concat_latent is None:
            return self
        batch_size, channel_count = removal.shape[:2]
        image_latent = repeat_to_batch_size(concat_latent, batch_size)[:, 1 : 1 + channel_count].to(removal)
        insertion_weight = repeat_to_batch_size(self.insertion_weight, batch_size)
        unassigned_mask = repeat_to_batch_size(self.unassigned_mask, batch_size)

        def measure_change(prediction: Tensor) -> Tensor:
            # Masked pixels are excluded: their large change would claim the contact shadow beside them.
            energy = (prediction - image_latent).square().mean(1, keepdim=True) * unassigned_mask
            return F.avg_pool2d(energy, kernel_size=3, stride=1, padding=1)

        removed = measure_change(removal)
        added = measure_change(insertion)
        weight_by_change = (added + TIE_BREAK_ENERGY * insertion_weight) / (added + removed + TIE_BREAK_ENERGY)
        return type(self)(
            insertion_weight=torch.lerp(insertion_weight, weight_by_change, unassigned_mask),
            guided_mask=repeat_to_batch_size(self.guided_mask, batch_size),
            remove_scale=self.remove_scale,
            insert_scale=self.insert_scale,
        )


@dataclass(frozen=True)
class Guidance:
    """One mask gives CTG and both give S-CTG. Masks are binary, [B, 1, H, W]; scales are the paper's w ≥ 0."""

    remove_mask: Tensor | None
    insert_mask: Tensor | None
    remove_scale: float = 0.0
    insert_scale: float = 0.0
    rule: Rule = "nearer mask"  # assigns the pixels in neither mask to a task
    switch: int = DEFAULT_SWITCH  # the paper's t_s
    region: Region = "everywhere"
    guide_inserted_object: bool = True  # apply Eq. 4 to the inserted object's own pixels, as the paper does
    guided_until: int = 0  # guidance is disabled when timestep < guided_until
    _cache: dict[tuple[object, ...], GuidanceWeights] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.remove_mask is None and self.insert_mask is None:
            raise ValueError("Connect remove_mask, insert_mask or both.")
        if not (0 <= self.remove_scale < math.inf and 0 <= self.insert_scale < math.inf):
            raise ValueError(
                "Guidance scales must be finite and 0 or more, "
                f"got remove_scale={self.remove_scale} and insert_scale={self.insert_scale}."
            )

    @property
    def max_scale(self) -> float:
        """The larger scale among the tasks that have a mask."""
        remove_scale = 0.0 if self.remove_mask is None else self.remove_scale
        insert_scale = 0.0 if self.insert_mask is None else self.insert_scale
        return max(remove_scale, insert_scale)

    def get_weights(self, sigma: float, size: tuple[int, ...], device: torch.device | str = "cpu") -> GuidanceWeights:
        """The weights for latents of `size` (h, w) at the noise level `sigma`."""
        timestep = sigma_to_timestep(sigma)
        is_after_switch = self.rule == "time switch" and timestep <= self.switch
        is_guided = timestep >= self.guided_until
        key = (is_after_switch, is_guided, tuple(size), device)
        if key not in self._cache:
            self._cache[key] = self._compute_weights(is_after_switch, is_guided, size, device)
        return self._cache[key]

    def _compute_weights(
        self, is_after_switch: bool, is_guided: bool, size: tuple[int, ...], device: torch.device | str
    ) -> GuidanceWeights:
        def to_latent_grid(mask: Tensor | None) -> Tensor:
            return torch.zeros(1, 1, *size) if mask is None else downsample_mask(mask.cpu(), size)

        remove, insert = torch.broadcast_tensors(to_latent_grid(self.remove_mask), to_latent_grid(self.insert_mask))
        unmasked_weights = [
            self._assign_unmasked_pixels(remove[index, 0], insert[index, 0], is_after_switch)
            for index in range(len(remove))
        ]
        # Insertion wins where the masks overlap.
        insertion_weight = torch.maximum(torch.stack(unmasked_weights)[:, None] * (1 - remove), insert)

        masked = torch.maximum(remove, insert)
        guided_mask = {"everywhere": torch.ones_like(masked), "effects": 1 - masked, "object": masked}[self.region]
        if not is_guided:
            guided_mask = torch.zeros_like(masked)
        if not self.guide_inserted_object:
            guided_mask = guided_mask * (1 - insert)

        is_move = remove.amax((2, 3), keepdim=True) * insert.amax((2, 3), keepdim=True)
        unassigned_mask = None
        if self.rule == "larger change" and is_move.any():
            unassigned_mask = ((1 - masked) * is_move).to(device)
        return GuidanceWeights(
            insertion_weight=insertion_weight.to(device),
            guided_mask=guided_mask.to(device),
            remove_scale=self.remove_scale,
            insert_scale=self.insert_scale,
            unassigned_mask=unassigned_mask,
        )

    def _assign_unmasked_pixels(self, remove_mask: Tensor, insert_mask: Tensor, is_after_switch: bool) -> Tensor:
        """The insertion weight [h, w] of the pixels in neither mask."""
        if self.remove_mask is None or self.insert_mask is None:
            return torch.full_like(remove_mask, float(self.remove_mask is None))
        if self.rule == "time switch" and remove_mask.any() and insert_mask.any():
            return torch.full_like(remove_mask, float(is_after_switch))
        return assign_by_distance(remove_mask, insert_mask)


def render_guidance_matrix(matrix: Tensor) -> Tensor:
    """W [B, 1, h, w] as images [B, h, w, 3]: red for removal and blue for insertion, deeper with more guidance."""
    centered = (2 * matrix + 1).movedim(1, -1)
    return apply_diverging_colormap(centered / (centered.abs() + 1.5))
