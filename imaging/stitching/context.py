"""The data that passes between the stages of the stitch.

The change is estimated on a *grid* of n×n cells over the window: the prediction's pixels, or the image's if those are
coarser. It is applied to a *region* of the image at full resolution.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ..boxes import Box, copy_to_box
from ..filters import resample_image, resize_image
from ..masks import MASK_NOISE, denoise_mask
from ..windows import Window
from .types import Crop, CropPrediction

_MIN_SAMPLES_PER_CELL = 4


@dataclass(frozen=True)
class ImageRegion:
    """A `box` of `image` [H,W,C], with the `hole` to fill and the inserted object's `alpha`, both [h,w]."""

    image: Tensor
    box: Box
    hole: Tensor
    alpha: Tensor

    @classmethod
    def from_subject(cls, crop: Crop, margin: float) -> Self:
        """Return the window's subject with `margin` pixels around it. The hole is the removal mask itself."""
        subject = crop.window.subject
        box = subject.expand_by(math.ceil(margin)) & crop.window.visible
        return cls(
            image=crop.source_image,
            box=box,
            hole=copy_to_box(denoise_mask(crop.source_remove_mask[subject.slices]), subject, box),
            alpha=copy_to_box(denoise_mask(crop.source_insert_mask[subject.slices]), subject, box),
        )

    @property
    def pixels(self) -> Tensor:
        return self.image[self.box.slices][..., :3]

    def move_to_box(self, box: Box) -> "ImageRegion":
        """Return another box of the same image and masks."""
        hole = copy_to_box(self.hole, self.box, box)
        return ImageRegion(self.image, box, hole=hole, alpha=copy_to_box(self.alpha, self.box, box))


@dataclass(frozen=True)
class GridView:
    """A window on the grid.

    Attributes:
        image: [n,n,3], the model's input.
        background: [n,n,3], the same without the hole's pixels, so that a half-covered cell shows only the ground.
        hole, inserted: [n,n], the share of each cell that the hole and the inserted object cover.
        valid_mask: [n,n], 1 on decoded, unpadded cells.
    """

    window: Window
    image: Tensor
    background: Tensor
    hole: Tensor
    inserted: Tensor
    valid_mask: Tensor

    @classmethod
    def from_crop(cls, crop: Crop, prediction: CropPrediction, objects: ImageRegion) -> Self:
        window = crop.window
        size = get_grid_size(crop, prediction)
        image = resize_image(crop.image, size, size)
        hole = window.project_to_grid(objects.hole, objects.box, size)
        hole_pixels = window.project_to_grid(objects.pixels * objects.hole[..., None], objects.box, size)
        whole_prediction = Box.from_image(prediction.image)
        decoded_box = prediction.decoded_box or whole_prediction
        decoded = copy_to_box(image.new_ones(decoded_box.height, decoded_box.width), decoded_box, whole_prediction)
        return cls(
            window=window,
            image=image,
            background=((image - hole_pixels) / (1 - hole[..., None]).clamp(min=1e-3)).clamp(0, 1),
            hole=hole,
            inserted=window.project_to_grid(objects.alpha, objects.box, size),
            valid_mask=window.compute_visible_mask(size, image.device) * (resize_image(decoded, size, size) > 0.99),
        )

    @property
    def size(self) -> int:
        return len(self.image)

    @property
    def cell_size(self) -> float:
        """The width of a cell in image pixels."""
        return self.window.side / self.size

    @property
    def object_mask(self) -> Tensor:
        """The cells [n,n] that the hole or the inserted object touches."""
        return self.hole + self.inserted > 0

    def resize_to_grid(self, values: Tensor) -> Tensor:
        return resize_image(values, self.size, self.size)


def get_grid_size(crop: Crop, prediction: CropPrediction) -> int:
    return min(len(prediction.image), crop.window.size, crop.window.side)


@dataclass(frozen=True)
class EditEstimate:
    """What a prediction says about the image. All tensors but `fill` are on the grid.

    Attributes:
        background: [n,n,3], the image without either object, in its original illumination.
        log_gain: [n,n,3], the change of illumination of the background; zero outside `support` [n,n].
        removal_share: [n,n], the share of that change which is due to the removed object.
        fill: the content of the hole, at the prediction's size and in the image's tone.
        overflows: whether the effect reaches a window edge beyond which the image continues.
    """

    background: Tensor
    log_gain: Tensor
    support: Tensor
    removal_share: Tensor
    fill: Tensor
    overflows: bool


@dataclass(frozen=True)
class EditContext:
    """The input of the full-resolution stages.

    `objects` is the small region around the hole and the inserted object. `region` contains it and all the effects.
    `canvas` [H,W,3] is the working copy of `canvas_box`, which also holds the surroundings that texture comes from.
    """

    crop: Crop
    prediction: CropPrediction
    view: GridView
    estimate: EditEstimate
    objects: ImageRegion
    region: ImageRegion
    canvas_box: Box
    canvas: Tensor

    def get_canvas_pixels(self, box: Box) -> Tensor:
        """Return a view of `box` of the canvas."""
        return self.canvas[box.get_slices_in(self.canvas_box)]

    def upsample_to_objects(self, values: Tensor) -> Tensor:
        return self.crop.window.upsample_to_image(values, self.objects.box)

    def upsample_to_region(self, values: Tensor) -> Tensor:
        return self.crop.window.upsample_to_image(values, self.region.box)

    def get_object_pixels(self, pixels: Tensor) -> Tensor:
        """Return a view of the part of the region's `pixels` that `objects` covers."""
        return pixels[self.objects.box.get_slices_in(self.region.box)]

    def get_surroundings(self, margin: int) -> ImageRegion:
        """Return `objects` with `margin` more pixels on each side, as far as the canvas extends."""
        return self.objects.move_to_box(self.objects.box.expand_by(margin) & self.canvas_box)

    def find_source_mask(self, surroundings: ImageRegion) -> Tensor:
        """Return the pixels [h,w] from which texture may be copied. They exclude other windows' objects too."""
        is_unmasked = self.crop.source_remove_mask[surroundings.box.slices] <= MASK_NOISE
        return ((surroundings.hole == 0) & (surroundings.alpha == 0) & is_unmasked).float()


@dataclass(frozen=True)
class RegionSampler:
    """Resamples to and from one sample per `step` pixels of a `box` in the region, which bounds the cost of a pass."""

    context: EditContext
    box: Box
    step: int

    @classmethod
    def from_box(cls, context: EditContext, box: Box, max_sample_count: int) -> Self:
        """Choose the finest step that gives at most `max_sample_count` samples, but keep several in each cell."""
        affordable_step = math.sqrt(box.height * box.width / max_sample_count)
        return cls(context, box, step=math.ceil(min(affordable_step, context.view.cell_size / _MIN_SAMPLES_PER_CELL)))

    @property
    def shape(self) -> tuple[int, int]:
        return math.ceil(self.box.height / self.step), math.ceil(self.box.width / self.step)

    @property
    def samples_per_cell(self) -> float:
        return self.context.view.cell_size / self.step

    def upsample_from_grid(self, values: Tensor) -> Tensor:
        view = self.context.view
        square = view.window.square
        origin = (self.box.top - square.top) / view.cell_size, (self.box.left - square.left) / view.cell_size
        step = 1 / self.samples_per_cell
        return resample_image(values, origin, step=(step, step), shape=self.shape)

    def downsample_from_region(self, values: Tensor) -> Tensor:
        region_box = self.context.region.box
        origin = self.box.top - region_box.top, self.box.left - region_box.left
        return resample_image(values, origin, step=(self.step, self.step), shape=self.shape)

    def compute_ground_mask(self) -> Tensor:
        """Return the mask [h,w] of the samples that show neither the hole nor the inserted object."""
        region = self.context.region
        return (1 - self.downsample_from_region(region.hole)) * (self.downsample_from_region(region.alpha) == 0)

    def upsample_to_strip(self, values: Tensor, strip: Box) -> Tensor:
        """Resample `values` to full resolution in `strip`, one of the box's horizontal strips."""
        origin = (strip.top - self.box.top) / self.step, 0
        return resample_image(values, origin, step=(1 / self.step, 1 / self.step), shape=(strip.height, strip.width))


@dataclass(frozen=True)
class StitchStages:
    """One implementation of each stage. The last four change the region's pixels in place.

    `get_source_margin` gives the width of the surroundings that `fill_hole` reads, from the objects' box.
    """

    get_source_margin: Callable[[Box], int]
    select_objects: Callable[[Crop, float], ImageRegion]
    estimate_edit: Callable[[GridView, CropPrediction], EditEstimate]
    relight_background: Callable[[EditContext, Tensor], None]
    remove_outlines: Callable[[EditContext, Tensor], None]
    fill_hole: Callable[[EditContext, Tensor], None]
    composite_object: Callable[[EditContext, Tensor], None]
