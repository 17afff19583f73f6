"""Writing the layers of an insertion or a move as PNG files or as one Photoshop document."""

import io
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
from PIL import Image

from .encoding import Pixels, quantize_pixels, to_array, write_bytes, write_image
from .image_file import ImageFile

LAYER_NAMES = ("background", "reflection", "shadow", "object")
MAX_PSD_SIDE = 30000


def _is_psd(path: Path) -> bool:
    return path.suffix.lower() == ".psd"


def list_layer_paths(path: Path) -> list[Path]:
    """Return the files that `write_layers` writes for `path`."""
    return [path] if _is_psd(path) else [path / f"{name}.png" for name in LAYER_NAMES]


def write_layers(path: str | Path, layers: Mapping[str, Pixels], *, source: ImageFile | None = None) -> None:
    """Write RGBA layers [H,W,4], bottom first: to `path` if it ends with .psd, else as PNG files in that directory."""
    path = Path(path)
    if _is_psd(path):
        write_bytes(path, _encode_psd(layers, source.icc_profile if source else None))
        return
    path.mkdir(exist_ok=True)
    for name, pixels in layers.items():
        write_image(path / f"{name}.png", pixels, source=source and replace(source, frames=source.frames[:1]))


def _encode_psd(layers: Mapping[str, Pixels], icc_profile: bytes | None) -> bytes:
    from psd_tools import PSDImage
    from psd_tools.constants import Resource
    from psd_tools.psd.image_resources import ImageResource

    images = {name: Image.fromarray(quantize_pixels(to_array(pixels), np.uint8)) for name, pixels in layers.items()}
    size = next(iter(images.values())).size
    if max(size) > MAX_PSD_SIDE:
        raise ValueError(f"A PSD file is at most {MAX_PSD_SIDE} pixels on a side, got {size[0]}×{size[1]}.")
    document = PSDImage.frompil(reduce(Image.alpha_composite, images.values()))
    for name, image in images.items():
        left, top, right, bottom = image.getbbox() or (0, 0, 1, 1)
        document.create_pixel_layer(image.crop((left, top, right, bottom)), name=name, top=top, left=left)
    if icc_profile:
        document.image_resources[Resource.ICC_PROFILE] = ImageResource(key=Resource.ICC_PROFILE, data=icc_profile)
    buffer = io.BytesIO()
    document.low_level.write(buffer)  # `save` would render the merged image again, in many float copies.
    return buffer.getvalue()
