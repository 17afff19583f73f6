"""Image and mask files. Import this package lazily from code that runs in ComfyUI, which does not ship pyvips."""

from .color_profiles import convert_profile
from .decoding import MAX_MEGAPIXELS, read_image, read_mask, read_mask_frames
from .directories import IMAGE_SUFFIXES, index_by_stem, list_images
from .encoding import OUTPUT_FORMATS, check_frame_count, check_output_path, write_image
from .image_file import ImageFile

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_MEGAPIXELS",
    "OUTPUT_FORMATS",
    "ImageFile",
    "check_frame_count",
    "check_output_path",
    "convert_profile",
    "index_by_stem",
    "list_images",
    "read_image",
    "read_mask",
    "read_mask_frames",
    "write_image",
]
