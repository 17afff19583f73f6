"""Writing image files atomically, with the source's bit depth, profile and allow-listed metadata.

Pillow encodes 8-bit formats, because it takes JPEG quantization tables and PNG chunks. libvips encodes TIFF and
16-bit PNG.
"""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyvips
from PIL import Image, PngImagePlugin
from torch import Tensor

from ..models.atomic import write_atomically
from .codec_calls import CodecError, call_codec
from .image_file import ImageFile, to_unit_range
from .metadata import Metadata, build_iptc_segment

type Pixels = Tensor | np.ndarray

DEFAULT_QUALITY = 95
_WEBP_QUALITIES = (80, 90, 95)
"""Tried in turn for a lossy source, until the output reaches _MIN_SIZE_RATIO of the source's size."""
_MIN_SIZE_RATIO = 0.9
_PNG_COMPRESSION_LEVEL = 4
_PNG_HEADER_BYTES = 33
"""The signature and the IHDR chunk."""
_DEFAULT_FRAME_DURATION = 100
_MAX_JPEG_SEGMENT_BYTES = 65000
_QUANTIZATION_ROW_COUNT = 256


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """What a format can store. `encode` takes frames [H,W,1 to 4], metadata and an optional quality."""

    name: str
    encode: Callable[[list[np.ndarray], Metadata, int | None], bytes]
    dtypes: tuple[type, ...] = (np.uint8,)
    has_frames: bool = True
    has_alpha: bool = True
    has_grayscale: bool = False
    has_profile: bool = True


def _save_with_pillow(frames: list[np.ndarray], metadata: Metadata, format_name: str, **options: Any) -> bytes:
    images = [Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame) for frame in frames]
    fields = {"icc_profile": metadata.icc_profile, "exif": metadata.exif, "xmp": metadata.xmp, "dpi": metadata.dpi}
    options |= {name: value for name, value in fields.items() if value}
    if len(frames) > 1:
        options |= {
            "save_all": True,
            "append_images": images[1:],
            "duration": list(metadata.durations or [_DEFAULT_FRAME_DURATION] * len(frames)),
        }
        options.setdefault("loop", metadata.loop_count)
    buffer = io.BytesIO()
    images[0].save(buffer, format_name, **options)
    return buffer.getvalue()


def _to_vips_image(frames: list[np.ndarray], metadata: Metadata) -> pyvips.Image:
    is_grayscale = frames[0].shape[2] < 3
    interpretation = {
        "uint8": "b-w" if is_grayscale else "srgb",
        "uint16": "grey16" if is_grayscale else "rgb16",
        "float32": "b-w" if is_grayscale else "scrgb",
    }[frames[0].dtype.name]
    strip = frames[0] if len(frames) == 1 else np.concatenate(frames)
    x_resolution, y_resolution = (dpi / 25.4 for dpi in metadata.dpi or (72, 72))
    return pyvips.Image.new_from_array(strip).copy(interpretation=interpretation, xres=x_resolution, yres=y_resolution)


def _encode_tiff(frames: list[np.ndarray], metadata: Metadata, quality: int | None) -> bytes:
    image = _to_vips_image(frames, metadata)
    fields = {"icc-profile-data": metadata.icc_profile, "xmp-data": metadata.xmp, "iptc-data": metadata.iptc}
    for name, data in fields.items():
        if data:
            image.set_type(pyvips.GValue.blob_type, name, data)
    return image.tiffsave_buffer(compression="deflate", page_height=len(frames[0]), resunit="inch")


def _encode_png(frames: list[np.ndarray], metadata: Metadata, quality: int | None) -> bytes:
    chunks = PngImagePlugin.PngInfo()
    for name, data in metadata.png_color_chunks.items():
        chunks.add(name, data)
    for keyword, text in metadata.text.items():
        chunks.add_text(keyword, text)
    if metadata.xmp:
        chunks.add_itxt("XML:com.adobe.xmp", metadata.xmp.decode())
    if metadata.png_color_chunks.keys() - {b"cICP"}:
        metadata = replace(metadata, icc_profile=None)  # It was built from these chunks.
    if frames[0].dtype == np.uint8:
        return _save_with_pillow(frames, metadata, "PNG", pnginfo=chunks, compress_level=_PNG_COMPRESSION_LEVEL)
    # Pillow cannot write 16-bit color, and libvips cannot write these chunks, so they are copied from a 1×1 file.
    stub = _save_with_pillow([np.zeros((1, 1, 1), np.uint8)], replace(metadata, dpi=None), "PNG", pnginfo=chunks)
    encoded = _to_vips_image(frames, metadata).pngsave_buffer(keep="none", compression=_PNG_COMPRESSION_LEVEL)
    return (
        encoded[:_PNG_HEADER_BYTES] + stub[_PNG_HEADER_BYTES : stub.rindex(b"IDAT") - 4] + encoded[_PNG_HEADER_BYTES:]
    )


def _encode_jpeg(frames: list[np.ndarray], metadata: Metadata, quality: int | None) -> bytes:
    options: dict[str, Any] = {"quality": quality or DEFAULT_QUALITY, "subsampling": 0}
    if metadata.jpeg_options and quality is None:
        # The source's own tables keep its size, and requantize unedited blocks almost losslessly.
        options = dict(metadata.jpeg_options)
    if 0 < len(comment := metadata.text.get("Comment", "").encode("latin-1", "replace")) <= _MAX_JPEG_SEGMENT_BYTES:
        options["comment"] = comment
    if 0 < len(metadata.iptc) <= _MAX_JPEG_SEGMENT_BYTES:
        options["extra"] = build_iptc_segment(metadata.iptc)
    if len(metadata.xmp) > _MAX_JPEG_SEGMENT_BYTES:
        metadata = replace(metadata, xmp=b"")
    return _save_with_pillow(frames, metadata, "JPEG", **options)


def _encode_webp(frames: list[np.ndarray], metadata: Metadata, quality: int | None) -> bytes:
    if quality is not None:
        return _save_with_pillow(frames, metadata, "WEBP", quality=quality)
    if metadata.lossy_webp_size is None:
        return _save_with_pillow(frames, metadata, "WEBP", lossless=True, exact=True)
    for quality in _WEBP_QUALITIES:
        encoded = _save_with_pillow(frames, metadata, "WEBP", quality=quality)
        if len(encoded) >= _MIN_SIZE_RATIO * metadata.lossy_webp_size:
            break
    return encoded


def _encode_gif(frames: list[np.ndarray], metadata: Metadata, quality: int | None) -> bytes:
    image = _to_vips_image(frames, metadata)
    image.set_type(pyvips.GValue.gint_type, "loop", metadata.loop_count)
    durations = list(metadata.durations or [_DEFAULT_FRAME_DURATION] * len(frames))
    image.set_type(pyvips.GValue.array_int_type, "delay", durations)
    return image.gifsave_buffer(page_height=len(frames[0]), dither=0, keep_duplicate_frames=True)


def _encode_bmp(frames: list[np.ndarray], metadata: Metadata, quality: int | None) -> bytes:
    return _save_with_pillow(frames, metadata, "BMP")


_PNG = OutputFormat(name="PNG", encode=_encode_png, dtypes=(np.uint8, np.uint16), has_grayscale=True)
_JPEG = OutputFormat(name="JPEG", encode=_encode_jpeg, has_frames=False, has_alpha=False, has_grayscale=True)
_TIFF = OutputFormat(name="TIFF", encode=_encode_tiff, dtypes=(np.uint8, np.uint16, np.float32), has_grayscale=True)
OUTPUT_FORMATS = {
    **dict.fromkeys((".png", ".apng"), _PNG),
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG),
    **dict.fromkeys((".tif", ".tiff"), _TIFF),
    ".webp": OutputFormat(name="WebP", encode=_encode_webp),
    ".gif": OutputFormat(name="GIF", encode=_encode_gif, has_profile=False),
    ".bmp": OutputFormat(name="BMP", encode=_encode_bmp, has_frames=False, has_alpha=False, has_profile=False),
}
"""By lowercase suffix."""


def check_output_location(path: Path) -> None:
    """Raise OSError if no file can be created at `path`, or if it is a read-only file."""
    if path.is_dir():
        raise OSError(f"Cannot write {path}: it is a directory.")
    if not path.parent.is_dir():
        raise OSError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise OSError(f"Cannot write {path}: the directory {path.parent} is read-only.")
    # The mode is tested, because replacing a file needs no permission on the file itself.
    if path.exists() and not path.stat().st_mode & 0o222:
        raise OSError(f"Cannot write {path}: the file is read-only.")


def check_output_path(path: str | Path) -> None:
    """Raise what `write_image` would raise about the suffix or the location, before any slow work."""
    path = Path(path)
    if path.suffix.lower() not in OUTPUT_FORMATS:
        raise ValueError(f"Cannot write {path}: its suffix must be one of {', '.join(OUTPUT_FORMATS)}.")
    check_output_location(path)


def check_frame_count(path: str | Path, source: ImageFile) -> None:
    """Raise ValueError if the format of `path` cannot store every frame of `source`."""
    output_format = OUTPUT_FORMATS[Path(path).suffix.lower()]
    if source.frame_count > 1 and not output_format.has_frames:
        raise ValueError(
            f"{source.path} has {source.frame_count} frames, and {output_format.name} stores one. "
            "Write .png, .webp, .tif or .gif."
        )


def write_bytes(path: Path, data: bytes) -> None:
    """Write a file completely or not at all."""
    try:
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(data)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error


def write_image(
    path: str | Path,
    pixels: Pixels | Sequence[Pixels],
    *,
    source: ImageFile | None = None,
    quality: int | None = None,
) -> list[str]:
    """Write one frame or a list of frames in the format that the suffix names, and return notices for the user.

    Args:
        pixels: [H,W] or [H,W,1 to 4]; float in 0..1, uint8 or uint16.
        source: the file that was edited. Its bit depth, profile, metadata and compression are kept where possible.
        quality: 1 to 100, for JPEG and WebP.
    """
    path = Path(path)
    check_output_path(path)
    if quality is not None and not 1 <= quality <= 100:
        raise ValueError(f"quality must be in [1, 100], got {quality}.")
    frames = [to_array(frame) for frame in (pixels if isinstance(pixels, Sequence) else [pixels])]
    if source is None:
        template = np.zeros((1, 1, 3), np.uint16 if frames[0].dtype == np.uint16 else np.uint8)
        source = ImageFile(path=path, frames=(template,) * len(frames))
    if len(frames) != source.frame_count:
        raise ValueError(f"Cannot write {path}: {source.path} has {source.frame_count} frames, got {len(frames)}.")
    check_frame_count(path, source)
    output_format = OUTPUT_FORMATS[path.suffix.lower()]
    frames, metadata, notices = _fit_to_format(frames, source, output_format)
    try:
        encoded = call_codec(lambda: output_format.encode(frames, metadata, quality))
    except CodecError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    write_bytes(path, encoded)
    return notices


def to_array(pixels: Pixels) -> np.ndarray:
    """Return `pixels` as an array [H,W,C], sharing memory where possible."""
    if isinstance(pixels, Tensor):
        pixels = pixels.detach().cpu()
        pixels = (pixels.float() if pixels.is_floating_point() else pixels).numpy()
    return np.atleast_3d(pixels)


def quantize_pixels(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Round to an unsigned integer type, in strips, so that a large image needs no second float copy."""
    if values.dtype == dtype:
        return values
    result = np.empty(values.shape, dtype)
    for top in range(0, len(values), _QUANTIZATION_ROW_COUNT):
        rows = slice(top, top + _QUANTIZATION_ROW_COUNT)
        result[rows] = np.rint(to_unit_range(values[rows]).clip(0, 1) * np.iinfo(dtype).max)
    return result


def _is_gray(values: np.ndarray) -> bool:
    return np.array_equal(values[..., :2], values[..., 1:3], equal_nan=True)


def _flatten_on_white(values: np.ndarray) -> np.ndarray:
    pixels = to_unit_range(values)
    return 1 + (pixels[..., :-1] - 1) * pixels[..., -1:]


def _fit_to_format(
    frames: list[np.ndarray], source: ImageFile, output_format: OutputFormat
) -> tuple[list[np.ndarray], Metadata, list[str]]:
    """Convert the frames to channels and a data type that the format stores, as close to the source's as possible."""
    metadata = source.metadata
    notices = []
    dtype = source.frames[0].dtype
    if output_format is _PNG and len(frames) > 1:
        output_format = replace(output_format, dtypes=(np.uint8,))
    if dtype not in output_format.dtypes:
        dtype = np.dtype(output_format.dtypes[-1])
    if source.tone_curve and dtype != np.float32:
        metadata = replace(metadata, icc_profile=None)  # It describes the linear values.
        notices.append(
            f"{output_format.name} cannot store float values, so they are tone-mapped. Write .tif to keep them."
        )

    if frames[0].shape[2] in (2, 4) and not output_format.has_alpha:
        if any(to_unit_range(frame[..., -1]).min() < 1 for frame in frames):
            notices.append(f"{output_format.name} cannot store transparency, so transparent areas are white.")
        frames = [_flatten_on_white(frame) for frame in frames]
    if source.tone_curve and dtype == np.float32:
        pairs = zip(frames, source.frames, strict=True)
        frames = [source.tone_curve.restore_range(to_unit_range(frame), original) for frame, original in pairs]
    else:
        frames = [quantize_pixels(frame, dtype) for frame in frames]

    is_grayscale = frames[0].shape[2] < 3
    if source.is_grayscale and not is_grayscale and all(map(_is_gray, frames)):
        frames = [frame[..., 2:] for frame in frames]
        is_grayscale = True
    if source.is_grayscale != (is_grayscale and output_format.has_grayscale):
        metadata = replace(metadata, icc_profile=None)  # A gray profile is invalid for RGB, and the reverse.
    if metadata.icc_profile and not output_format.has_profile:
        notices.append(f"{output_format.name} cannot store the color profile, so colors may look different.")
    return frames, metadata, notices
