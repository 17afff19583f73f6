"""`crimedit select`: a mask from clicks or a box."""

import logging
from argparse import Namespace

from ..backends.diffusers.backend import get_default_device
from ..image_io import check_output_path, read_image, write_image
from ..models.pretrained.install import get_weights_directory
from ..pipelines.selection import SelectionPrompt, load_selector
from .file_pairing import get_file_identity

logger = logging.getLogger(__name__)


def run_command(arguments: Namespace) -> int:
    prompt = SelectionPrompt(points=tuple(arguments.point), exclude=tuple(arguments.exclude), box=arguments.box)
    if prompt.is_empty:
        raise ValueError("Give --point X,Y on the object, or --box X0,Y0,X1,Y1 around it.")
    if get_file_identity(arguments.out) == get_file_identity(arguments.photo):
        raise ValueError(f"Writing {arguments.out} would overwrite an input. Choose another output.")
    check_output_path(arguments.out)
    photo = read_image(arguments.photo)
    prompt.validate_bounds(*photo.size)
    if photo.frame_count > 1:
        logger.warning("%s has %d frames. The selection is made in the first.", arguments.photo, photo.frame_count)
    selector = load_selector([get_weights_directory()], device=get_default_device(), download=arguments.download)
    mask = selector.select_object(photo.get_compact_frame(0), prompt)
    if not mask.any():
        raise ValueError("No object was found there. Add another --point, or give a --box.")
    write_image(arguments.out, mask)
    return 0
