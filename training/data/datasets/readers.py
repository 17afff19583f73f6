"""Readers of the two kinds of pair that several layouts share."""

from ....samplers.reference_attention import crop_reference
from .files import FileMatches, read_aligned_images, read_images, read_object_mask, read_region_mask
from .items import Sample


def read_counterfactual_pair(
    image_files: FileMatches, mask_files: FileMatches, background_files: FileMatches
) -> Sample:
    image, background = read_aligned_images(image_files, background_files)
    return Sample(image=image, mask=read_object_mask(mask_files, image), paired_image=background)


def read_reference_pair(
    image_files: FileMatches,
    mask_files: FileMatches,
    reference_files: FileMatches,
    reference_mask_files: FileMatches | None,
) -> Sample:
    """The reference is cut out on white, exactly as for an edit."""
    image, reference = read_images(image_files, reference_files)
    reference_mask = read_region_mask(reference_mask_files, reference) if reference_mask_files else None
    cutout = crop_reference(reference, reference_mask, "object")
    return Sample(image=image[..., :3], mask=read_region_mask(mask_files, image), paired_image=cutout[0].movedim(0, -1))
