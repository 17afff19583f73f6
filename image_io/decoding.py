"""Reading image and mask files as a viewer shows them.

libvips decodes most formats, at any bit depth. Pillow decodes BMP and animated PNG and AVIF, and libheif decodes HEIC.
"""

import re
import struct
import threading
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvips
import torch
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    Image,
    ImageOps,
    ImageSequence,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
)
from PIL.ExifTags import IFD, Base, Interop
from torch import Tensor

from ..imaging.mask_images import extract_mask
from .codec_calls import CodecError, call_codec
from .color_profiles import SRGB_CHROMATICITIES, create_adobe_rgb_profile, create_profile
from .image_file import ImageFile, to_unit_range
from .metadata import Metadata, filter_exif, filter_iptc, filter_text, filter_xmp
from .tone_mapping import ToneCurve

MAX_MEGAPIXELS = 200
"""The limit for all frames of a file together."""

_PIXEL_LIMIT_LOCK = threading.Lock()
_MILLIMETERS_PER_INCH = 25.4
_PNG_COLOR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_HEIC_BRANDS = re.compile(rb"^....ftyp(?:....)*?(?:hei[cxms]|hev[cx])", re.DOTALL)
_AUXILIARY_IMAGE_NOTICE = (
    "The HDR gain map, depth map or other auxiliary image in {name} is not copied, because it would show the scene "
    "before the edit."
)


class UnsupportedImageError(Exception):
    """A valid file that cannot be edited. The message completes "Cannot read FILE: "."""


@dataclass
class _DecodedFile:
    frames: list[np.ndarray]
    metadata: Metadata
    has_auxiliary_image: bool = False
    notices: list[str] = field(default_factory=list)


def read_image(path: str | Path) -> ImageFile:
    """Read every frame of a file. Raises OSError if it cannot be opened, and ValueError if it cannot be decoded."""
    path = Path(path)
    try:
        decoded = call_codec(lambda: _decode_file(path))
    except CodecError as error:
        raise ValueError(f"Cannot read {path}: it is damaged or not a supported image format ({error}).") from error
    except UnsupportedImageError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    except OSError as error:
        raise OSError(f"Cannot read {path}: {error.strerror}.") from error
    if decoded.has_auxiliary_image:
        decoded.notices.append(_AUXILIARY_IMAGE_NOTICE.format(name=path.name))
    is_float = decoded.frames[0].dtype == np.float32
    return ImageFile(
        path=path,
        frames=tuple(decoded.frames),
        metadata=decoded.metadata,
        tone_curve=ToneCurve.from_frames(decoded.frames) if is_float else None,
        notices=tuple(decoded.notices),
    )


def read_mask_frames(path: str | Path, image: Tensor | None = None) -> list[Tensor]:
    """Read each frame of a mask file as float32 [H,W], where 1 is the object.

    `image` [H,W,C] is the photo that the mask belongs to. It identifies a mask editor's copy of that photo.
    """
    masks = []
    for values in read_image(path).frames:
        if values.dtype == np.uint16 and values.max() <= np.iinfo(np.uint8).max:
            values = values.astype(np.uint8)  # labels or 8-bit levels in a 16-bit file
        try:
            masks.append(extract_mask(torch.from_numpy(to_unit_range(values)), image))
        except ValueError as error:
            raise ValueError(f"Cannot use {path} as a mask: {error}") from error
    return masks


def read_mask(path: str | Path, image: Tensor | None = None) -> Tensor:
    """Read a mask file as `read_mask_frames` does, and return the union of its frames."""
    masks = read_mask_frames(path, image)
    return masks[0] if len(masks) == 1 else torch.stack(masks).amax(0)


def _decode_file(path: Path) -> _DecodedFile:
    # libvips gets a descriptor, because it parses brackets in a file name as options and caches by name.
    # Pillow's plugins are called directly, because Image.open applies a lower, process-wide pixel limit.
    with path.open("rb") as file:
        signature = file.read(64)
    if signature.startswith(b"BM"):
        return _decode_bmp(path)
    if signature[4:12] == b"ftypavis":
        with AvifImagePlugin.AvifImageFile(path) as animation:
            return _decode_animation(animation, Metadata(icc_profile=animation.info.get("icc_profile")))
    if _HEIC_BRANDS.match(signature):
        return _decode_heic(path)
    with path.open("rb") as file:
        source = pyvips.Source.new_from_descriptor(file.fileno())
        if signature.startswith(b"\xff\xd8"):
            return _decode_jpeg(path, source)
        header = pyvips.Image.new_from_source(source, "", fail_on="error", access="sequential")
        loader = header.get("vips-loader")
        if loader.startswith("png"):
            return _decode_png(path, header)
        if loader.startswith("tiff"):
            return _decode_tiff(path, source)
        decoded = _decode_pages(source, header)
    if loader.startswith("webp") and b"VP8L" not in path.read_bytes():
        decoded.metadata = replace(decoded.metadata, lossy_webp_size=path.stat().st_size)
    return decoded


def _check_size(width: int, height: int, frame_count: int = 1) -> None:
    if width * height * frame_count > MAX_MEGAPIXELS * 1e6:
        frames = f" with {frame_count} frames" if frame_count > 1 else ""
        raise UnsupportedImageError(
            f"it is {width}×{height}{frames}, over the limit of {MAX_MEGAPIXELS} megapixels. Crop it first."
        )


def _check_equal_sizes(sizes: list[tuple[int, int]]) -> None:
    if len(set(sizes)) > 1:
        listed = ", ".join(f"{width}×{height}" for width, height in dict.fromkeys(sizes))
        raise UnsupportedImageError(f"its pages differ in size ({listed}). Save them as separate files.")
    _check_size(*sizes[0], len(sizes))


def _get_field(image: pyvips.Image, name: str, default: Any = None) -> Any:
    return image.get(name) if image.get_typeof(name) else default


def _parse_exif(data: bytes | None) -> bytes:
    exif = Image.Exif()
    try:
        exif.load(data or b"")
        return filter_exif(exif)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return b""  # Viewers show a photo whose EXIF is malformed.


def _get_metadata(image: pyvips.Image) -> Metadata:
    """Collect the allow-listed metadata from the fields that libvips's loaders set."""
    text_fields = (name for name in image.get_fields() if name.startswith("png-comment-"))
    has_resolution = image.xres > 0 and image.yres > 0 and (image.xres, image.yres) != (1, 1)
    is_converted = image.interpretation in ("cmyk", "lab", "labs", "labq")
    return Metadata(
        icc_profile=None if is_converted else _get_field(image, "icc-profile-data"),
        exif=_parse_exif(_get_field(image, "exif-data")),
        xmp=filter_xmp(_get_field(image, "xmp-data", b"")),
        iptc=filter_iptc(_get_field(image, "iptc-data", b"")),
        text=filter_text({name.split("-", 3)[3]: image.get(name) for name in text_fields}),
        dpi=(image.xres * _MILLIMETERS_PER_INCH, image.yres * _MILLIMETERS_PER_INCH) if has_resolution else None,
        durations=tuple(_get_field(image, "delay", ())),
        loop_count=_get_field(image, "loop", 0),
    )


def _to_array(image: pyvips.Image) -> np.ndarray:
    """Decode to upright gray or RGB, with optional alpha, in uint8, uint16 or float32."""
    _check_size(image.width, image.height)
    if _get_field(image, "orientation", 1) > 1:
        image = image.copy_memory().autorot()  # A sequential loader cannot be rotated.
    is_8_bit = image.format == "uchar"
    if image.interpretation == "cmyk":
        image = image.icc_transform("srgb", embedded=True, depth=8 if is_8_bit else 16)
    elif image.interpretation in ("lab", "labs", "labq"):
        image = image.colourspace("srgb" if is_8_bit else "rgb16")
    values = np.asarray(image.numpy()).reshape(image.height, image.width, image.bands)[..., :4]
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    if values.dtype not in (np.uint8, np.uint16):
        # Pillow and NumPy programs store 8- and 16-bit levels in wider or signed integers.
        maximum = np.iinfo(np.uint16).max
        scale = maximum / np.iinfo(values.dtype).max if values.max() > maximum else 1
        values = (values.clip(0) * scale).astype(np.uint8 if values.max() <= np.iinfo(np.uint8).max else np.uint16)
    return values if values.flags.writeable else values.copy()


def _decode_pages(source: pyvips.Source, header: pyvips.Image) -> _DecodedFile:
    frame_count = _get_field(header, "n-pages", 1)
    _check_size(header.width, header.height, frame_count)
    if frame_count == 1:
        return _DecodedFile([_to_array(header)], _get_metadata(header))
    strip = pyvips.Image.new_from_source(source, "", fail_on="error", n=-1).copy_memory()
    frames = [
        _to_array(strip.crop(0, top, header.width, header.height)) for top in range(0, strip.height, header.height)
    ]
    return _DecodedFile(frames, _get_metadata(strip))


def _decode_jpeg(path: Path, source: pyvips.Source) -> _DecodedFile:
    # jpegload is named because the Ultra HDR loader would be chosen otherwise, and it reads no XMP or IPTC.
    image = pyvips.Image.jpegload_source(source, fail_on="error", access="sequential")
    decoded = _DecodedFile([_to_array(image)], _get_metadata(image))
    with _read_jpeg_header(path) as header:
        tables = [header.quantization[index] for index in sorted(header.quantization)]
        if _get_field(image, "orientation", 1) >= 5:  # transposed
            tables = [np.reshape(table, (8, 8)).T.flatten().tolist() for table in tables]
        options = {"qtables": tables, "subsampling": max(JpegImagePlugin.get_sampling(header), 0)}
        decoded.has_auxiliary_image = any(
            marker in header.info.get("xmp", b"") for marker in (b"hdrgm:", b"HasExtendedXMP", b"MotionPhoto")
        ) or ("mp" in header.info and not _has_only_previews(header))
        # libvips returns a segment of extended XMP, if there is one, in place of the main packet.
        xmp = filter_xmp(header.info.get("xmp", b""))
        text = filter_text({"Comment": header.info["comment"].decode("latin-1")} if "comment" in header.info else {})
        profile = decoded.metadata.icc_profile or (create_adobe_rgb_profile() if _is_adobe_rgb(header) else None)
    decoded.metadata = replace(decoded.metadata, jpeg_options=options, xmp=xmp, text=text, icc_profile=profile)
    return decoded


def _read_jpeg_header(path: Path) -> JpegImagePlugin.JpegImageFile:
    """Open a JPEG that has passed `_check_size`. This plugin applies Pillow's lower pixel limit to the header."""
    with _PIXEL_LIMIT_LOCK:
        pixel_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImagePlugin.JpegImageFile(path)
        finally:
            Image.MAX_IMAGE_PIXELS = pixel_limit


def _is_adobe_rgb(header: Image.Image) -> bool:
    """Cameras mark Adobe RGB with an EXIF tag, and embed no profile."""
    exif = header.getexif()
    has_tag = header.mode == "RGB" and IFD.Interop in exif.get_ifd(IFD.Exif)
    return has_tag and exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) == "R03"


def _has_only_previews(header: JpegImagePlugin.JpegImageFile) -> bool:
    """Return whether the further images of a multi-picture JPEG are all previews, which cameras add."""
    entries = (header._getmp() or {}).get(0xB002, [])
    return all("Thumbnail" in entry["Attribute"]["MPType"] for entry in entries[1:])


def _read_png_color_chunks(file: BinaryIO) -> dict[bytes, bytes]:
    file.seek(8)
    stream = PngImagePlugin.ChunkStream(file)
    chunks = {}
    while (chunk := stream.read())[0] != b"IDAT":
        name, position, length = chunk
        if name in _PNG_COLOR_CHUNKS:
            chunks[name] = file.read(length)
        file.seek(position + length + 4)
    return chunks


def _decode_png(path: Path, image: pyvips.Image) -> _DecodedFile:
    _check_size(image.width, image.height)
    metadata = _get_metadata(image)
    with path.open("rb") as file:
        chunks = _read_png_color_chunks(file)
    if metadata.icc_profile:  # which takes precedence over all but cICP
        chunks = {name: data for name, data in chunks.items() if name == b"cICP"}
    with PngImagePlugin.PngImageFile(path) as header:
        gamma = header.info.get("gamma")
        if b"gAMA" in chunks and b"sRGB" not in chunks and gamma:
            chromaticities = header.info.get("chromaticity", SRGB_CHROMATICITIES)
            profile = create_profile(chromaticities, 1 / gamma, is_grayscale=image.bands < 3)
            metadata = replace(metadata, icc_profile=profile)
        metadata = replace(metadata, png_color_chunks=chunks)
        if not header.is_animated:
            return _DecodedFile([_to_array(image)], metadata)
        return _decode_animation(header, metadata)


def _decode_animation(animation: Any, metadata: Metadata) -> _DecodedFile:
    _check_size(animation.width, animation.height, animation.n_frames)
    frames = []
    durations = []
    # A PNG can start with a still image for viewers that do not animate.
    for frame in islice(ImageSequence.Iterator(animation), int(animation.info.get("default_image", 0)), None):
        frames.append(_convert_pillow_image(frame))
        durations.append(round(frame.info.get("duration", 0)))
    return _DecodedFile(frames, replace(metadata, durations=tuple(durations), loop_count=animation.info.get("loop", 0)))


def _convert_pillow_image(image: Image.Image) -> np.ndarray:
    return np.array(ImageOps.exif_transpose(image).convert("RGBA" if image.has_transparency_data else "RGB"))


def _decode_bmp(path: Path) -> _DecodedFile:
    with BmpImagePlugin.BmpImageFile(path) as image:
        _check_size(*image.size)
        dpi = image.info.get("dpi", (0, 0))
        return _DecodedFile([_convert_pillow_image(image)], Metadata(dpi=dpi if min(dpi) > 0 else None))


def _list_tiff_pages(file: BinaryIO, page_count: int) -> list[int]:
    """Return the indices of the pages that are not marked as previews of another page."""
    header = file.read(16)
    directory = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == 43 else header[:8])  # 43: BigTIFF
    indices = []
    for index in range(page_count):
        file.seek(directory.next)
        directory.load(file)
        if not directory.get(Base.NewSubfileType, 0) & 1:
            indices.append(index)
    return indices


def _decode_tiff(path: Path, source: pyvips.Source) -> _DecodedFile:
    with path.open("rb") as file:
        indices = _list_tiff_pages(file, _get_field(pyvips.Image.tiffload_source(source), "n-pages", 1))
    if not indices:
        raise UnsupportedImageError("it has only a preview page, like a camera's raw file. Develop it first.")
    pages = [pyvips.Image.tiffload_source(source, page=index, fail_on="error") for index in indices]
    _check_equal_sizes([(page.width, page.height) for page in pages])
    frames = [_to_array(page) for page in pages]
    if len({(frame.shape, frame.dtype) for frame in frames}) > 1:
        raise UnsupportedImageError("its pages differ in channels or bit depth. Save them as separate files.")
    return _DecodedFile(frames, _get_metadata(pages[0]))


def _decode_heic(path: Path) -> _DecodedFile:
    import pillow_heif

    pages = list(pillow_heif.open_heif(path, convert_hdr_to_8bit=False))
    _check_equal_sizes([page.size for page in pages])
    info = pages[0].info
    profile = info.get("icc_profile")
    nclx = info.get("nclx_profile", {})
    if not profile and nclx.get("color_primaries", 1) > 2:  # 1 is sRGB, and 2 is unspecified
        names = (f"color_primary_{color}_{axis}" for color in ("white", "red", "green", "blue") for axis in "xy")
        profile = create_profile([nclx[name] for name in names], None)
    metadata = Metadata(icc_profile=profile, exif=_parse_exif(info.get("exif")), xmp=filter_xmp(info.get("xmp") or b""))
    # libheif pads rows, so the array can be wider than the image.
    frames = [np.atleast_3d(np.asarray(page))[:, : page.size[0]].copy() for page in pages]
    return _DecodedFile(frames, metadata, has_auxiliary_image=bool(info.get("aux") or info.get("depth_images")))
