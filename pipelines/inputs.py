"""Converts PIL images, arrays, tensors and paths to float tensors, and results back to the caller's type."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..imaging import extract_mask, merge_masks, normalize_image

if TYPE_CHECKING:
    from ..image_io import ImageFile

type ImageInput = Image.Image | np.ndarray | Tensor | str | os.PathLike[str]
type MaskInput = ImageInput | Sequence[ImageInput]

_ROWS_PER_CHUNK = 256
_MAX_FLOAT_MEAN = 2.0


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """How the caller passed an image."""

    container: Literal["pil", "array", "tensor"]
    dtype: torch.dtype = torch.uint8
    device: torch.device | None = None
    has_batch_axis: bool = False
    icc_profile: bytes | None = None
    file: "ImageFile | None" = None

    def convert_image(self, pixels: Tensor) -> Any:
        """Convert float `pixels` [H,W,C]."""
        return self._wrap_values(_quantize(pixels, self._output_dtype, round_up=False))

    def convert_mask(self, mask: Tensor) -> Any:
        """Convert a float `mask` [H,W]. Integers are rounded up, so that 0 always means untouched."""
        return self._wrap_values(_quantize(mask, self._output_dtype, round_up=True))

    def write_image(self, path: str | os.PathLike[str], pixels: Tensor, **write_options: Any) -> list[str]:
        from ..image_io import ImageFile, write_image
        from ..image_io.metadata import Metadata

        source = self.file
        if source is None:
            frame = np.zeros((1, 1, pixels.shape[2]), np.uint16 if self.dtype == torch.uint16 else np.uint8)
            source = ImageFile(path=Path(path), frames=(frame,), metadata=Metadata(icc_profile=self.icc_profile))
        return write_image(Path(path), pixels, source=source, **write_options)

    @property
    def _output_dtype(self) -> torch.dtype:
        return torch.uint8 if self.container == "pil" else self.dtype

    def _wrap_values(self, values: Tensor) -> Any:
        if self.container == "pil":
            image = Image.fromarray(values.numpy())
            if self.icc_profile and values.ndim == 3:
                image.info["icc_profile"] = self.icc_profile
            return image
        if self.has_batch_axis:
            values = values[None]
        return values.numpy() if self.container == "array" else values.to(self.device)


@dataclass(frozen=True)
class LoadedImage:
    """`pixels` are float32 [H,W,3 or 4]. With `is_shared`, they are the caller's memory and must not be changed."""

    pixels: Tensor
    image_format: ImageFormat
    is_shared: bool = False
    notices: tuple[str, ...] = ()


def load_image(image: ImageInput, name: str = "image") -> LoadedImage:
    """Read or convert the argument `name`."""
    if isinstance(image, str | os.PathLike):
        return _read_image_file(Path(image), name)
    if isinstance(image, Image.Image):
        values = _convert_pil_image(image)
        icc_profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
        image_format = ImageFormat(container="pil", dtype=values.dtype, icc_profile=icc_profile)
    else:
        values = _to_tensor(image, name)
        image_format = ImageFormat(
            container="tensor" if isinstance(image, Tensor) else "array",
            dtype=values.dtype,
            device=values.device,
            has_batch_axis=values.ndim == 4,
        )
    if not (values.is_floating_point() or values.dtype in (torch.uint8, torch.uint16)):
        raise ValueError(f"{name} must be uint8, uint16 or floating point, got {values.dtype}.")
    pixels = normalize_image(values)
    if values.is_floating_point():
        mean = pixels.mean()
        if not mean.isfinite():
            raise ValueError(f"{name} contains NaN or infinity.")
        if mean > _MAX_FLOAT_MEAN:
            raise ValueError(f"A floating-point {name} must be in [0, 1], got a mean of {mean:.1f}. Divide it by 255.")
    is_shared = pixels.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
    return LoadedImage(pixels, image_format, is_shared=is_shared)


def load_source_image(image: ImageInput, name: str, photo: LoadedImage) -> LoadedImage:
    """Load a cut-out or a reference in the color profile of `photo`. Arrays and tensors are taken to have it."""
    source = load_image(image, name)
    source_profile = source.image_format.icc_profile
    target_profile = photo.image_format.icc_profile
    if source.image_format.container != "pil" or source_profile == target_profile:
        return source
    from ..image_io import convert_profile

    return replace(source, pixels=convert_profile(source.pixels, source_profile, target_profile), is_shared=False)


def load_mask(mask: MaskInput, image: Tensor, name: str = "mask") -> Tensor:
    """Read or convert a mask of `image` [H,W,C], or merge several. Its levels and size are not normalized."""
    if isinstance(mask, str | os.PathLike):
        from ..image_io import read_mask

        return read_mask(Path(mask), image)
    if isinstance(mask, Sequence):
        return merge_masks([load_mask(item, image, name) for item in mask])
    values = _convert_pil_image(mask) if isinstance(mask, Image.Image) else _to_tensor(mask, name)
    has_channels = values.ndim == 3 and len(values) > 1 and 2 <= values.shape[2] <= 4
    if not has_channels:
        return values
    try:
        return extract_mask(normalize_image(values), image)
    except ValueError as error:
        raise ValueError(f"Cannot use the argument {name}: {error}") from error


def _read_image_file(path: Path, name: str) -> LoadedImage:
    from ..image_io import read_image

    file = read_image(path)
    if file.frame_count > 1:
        raise ValueError(
            f"{name} must be one image, but {path} has {file.frame_count} frames. "
            "Pass each frame, or use the command line, which edits them all."
        )
    image_format = ImageFormat(container="pil", icc_profile=file.icc_profile, file=file)
    return LoadedImage(file.pixels, image_format, notices=file.notices)


def _convert_pil_image(image: Image.Image) -> Tensor:
    """The values of `image`, upright as a viewer shows it."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        return torch.from_numpy(np.asarray(image).astype(np.uint16))
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "F", "RGB"):
        image = image.convert("RGB")
    return torch.from_numpy(np.array(image))


def _to_tensor(values: object, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if not isinstance(values, np.ndarray):
        raise TypeError(f"{name} must be a PIL image, an array, a tensor or a path, got {type(values).__name__}.")
    return torch.from_numpy(np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"]))


def _quantize(values: Tensor, dtype: torch.dtype, *, round_up: bool) -> Tensor:
    """Convert floats in 0..1 to `dtype`, a few rows at a time so that no float copy of a large photo is made."""
    if dtype.is_floating_point:
        return values.to(dtype)
    output = torch.empty(values.shape, dtype=dtype)
    for source, target in zip(values.split(_ROWS_PER_CHUNK), output.split(_ROWS_PER_CHUNK), strict=True):
        scaled = source.clamp(0, 1).mul_(torch.iinfo(dtype).max)
        target.copy_(scaled.ceil_() if round_up else scaled.round_())
    return output
