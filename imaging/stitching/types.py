"""The inputs and outputs of the stitch."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from torch import Tensor

from ..boxes import EMPTY_BOX, EMPTY_PATCH, Box, Patch
from ..masks import denoise_mask
from ..windows import Window

StitchMethod = Literal["pixel", "latent", "legacy"]
"""The kind of model behind a prediction.

- `pixel`: it leaves the pixels that it does not edit almost exactly as they are.
- `latent`: its autoencoder adds noise and color drift everywhere.
- `legacy`: the 48 and 64 px networks of weight formats 1 to 4, which need further corrections.
"""


@dataclass(frozen=True)
class Crop:
    """One window of an image, as a model receives it.

    Attributes:
        image: [size,size,3].
        remove_mask, insert_mask: [size,size], the share of each pixel that the window's subject covers.
        source_image: [H,W,C], the image itself and not a copy.
        source_remove_mask, source_insert_mask: [H,W], including the parts that belong to other windows.
    """

    window: Window
    image: Tensor
    remove_mask: Tensor
    insert_mask: Tensor
    source_image: Tensor
    source_remove_mask: Tensor
    source_insert_mask: Tensor

    @classmethod
    def from_image(
        cls, image: Tensor, window: Window, remove_mask: Tensor | None = None, insert_mask: Tensor | None = None
    ) -> Self:
        """Crop a normalized `image` [H,W,C] and its masks [H,W]. An omitted mask is empty."""
        empty_mask = image.new_zeros(()).expand(image.shape[:2])
        remove_mask = empty_mask if remove_mask is None else remove_mask
        insert_mask = empty_mask if insert_mask is None else insert_mask

        def crop_mask(mask: Tensor) -> Tensor:
            if mask is empty_mask:
                return image.new_zeros(window.size, window.size)
            return window.project_to_grid(denoise_mask(mask[window.subject.slices]), window.subject, window.size)

        return cls(
            window=window,
            image=window.crop_image(image),
            remove_mask=crop_mask(remove_mask),
            insert_mask=crop_mask(insert_mask),
            source_image=image,
            source_remove_mask=remove_mask,
            source_insert_mask=insert_mask,
        )

    @property
    def has_removal(self) -> bool:
        return bool(self.remove_mask.any())

    @property
    def has_insertion(self) -> bool:
        return bool(self.insert_mask.any())


@dataclass(frozen=True)
class CropPrediction:
    """A model's output for a `Crop`.

    Attributes:
        image: [n,n,3], at any size.
        change_mask: [m,m], the model's probability that a pixel belongs to the object or its effects.
        decoded_box: the part of `image` that the model produced, if the rest is a copy of its input.
        reference: [h,w,3], the image from which a `legacy` model repainted the mask.
        needs_registration: whether the model may have shifted, zoomed or recolored the whole crop.
    """

    image: Tensor
    method: StitchMethod
    change_mask: Tensor | None = None
    decoded_box: Box | None = None
    reference: Tensor | None = None
    needs_registration: bool = False

    def __post_init__(self) -> None:
        if self.method not in get_args(StitchMethod):
            raise ValueError(f"method must be one of {get_args(StitchMethod)}, got {self.method!r}")
        height, width = self.image.shape[:2]
        if height != width:
            raise ValueError(
                f"The edited image must be square, got {width}×{height}. "
                "Pass the model's output for this window, not the whole photo."
            )
        if not self.image.isfinite().all():
            raise ValueError(
                "The model's output contains NaN or infinity. Run the model and its VAE in float32 or bfloat16."
            )


@dataclass(frozen=True)
class EditPatch:
    """One window's edit, not yet applied.

    Attributes:
        removal_share: [h,w], the share of the patch's change that is due to the removed object.
        hole: [h,w], where the prediction replaces the image's pixels.
        overflow: the bounds of an effect that reaches a window edge beyond which the image continues; else empty.
    """

    patch: Patch
    removal_share: Tensor
    hole: Tensor
    overflow: Box = EMPTY_BOX

    def protect_region(self, protect_mask: Tensor) -> Self:
        """Return this edit without any change where `protect_mask` [H,W] is 1."""
        return replace(self, patch=self.patch.protect_region(protect_mask))


EMPTY_EDIT = EditPatch(EMPTY_PATCH, removal_share=EMPTY_PATCH.alpha, hole=EMPTY_PATCH.alpha)


@dataclass(frozen=True)
class Stitched:
    """The edited `image` [H,W,C]. It equals the original bit for bit where `effect_mask` [H,W] is 0."""

    image: Tensor
    effect_mask: Tensor
