"""The metadata that is copied to an edited file.

Everything passes by an allow-list, because thumbnails, maker notes, gain maps, depth maps and embedded originals
would still show a removed object.
"""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from PIL import Image
from PIL.ExifTags import IFD, Base


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """Allow-listed metadata, and the source's compression settings.

    Attributes:
        iptc: IIM datasets, without Photoshop's container.
        text: PNG text chunks by keyword.
        png_color_chunks: gAMA, cHRM, sRGB and cICP by name. Where there is no iCCP, `icc_profile` is built from them.
        durations: of each frame of an animation, in milliseconds.
        jpeg_options: the source's `qtables` and `subsampling`, as Pillow takes them.
        lossy_webp_size: the size in bytes of a source that is a lossy WebP file.
    """

    icc_profile: bytes | None = None
    exif: bytes = b""
    xmp: bytes = b""
    iptc: bytes = b""
    text: Mapping[str, str] = field(default_factory=dict)
    png_color_chunks: Mapping[bytes, bytes] = field(default_factory=dict)
    dpi: tuple[float, float] | None = None
    durations: tuple[int, ...] = ()
    loop_count: int = 0
    jpeg_options: Mapping[str, Any] = field(default_factory=dict)
    lossy_webp_size: int | None = None


_MAX_BINARY_BYTES = 64
"""Enough for versions and sensor patterns, and too little for an image."""
_MIN_ENCODED_LENGTH = 256

_PRIMARY_TAGS = {
    Base.ImageDescription,
    Base.Make,
    Base.Model,
    Base.XResolution,
    Base.YResolution,
    Base.ResolutionUnit,
    Base.Software,
    Base.DateTime,
    Base.Artist,
    Base.HostComputer,
    Base.Copyright,
    Base.Rating,
    Base.RatingPercent,
}
_WINDOWS_TEXT_TAGS = {Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject}
_CAMERA_TAGS = {tag for tag in Base if Base.ExposureTime <= tag <= Base.Gamma} - {
    Base.MakerNote,
    Base.ImageResources,
    Base.InterColorProfile,
    Base.IPTCNAA,
    Base.ExifImageWidth,
    Base.ExifImageHeight,
    Base.SubjectLocation,
    Base.ExifOffset,
    Base.GPSInfo,
    Base.ExifInteroperabilityOffset,
}
_TEXT_TAGS = _WINDOWS_TEXT_TAGS | {Base.UserComment}

_XMP_NAMESPACES = (
    "http://www.w3.org/",
    "http://purl.org/dc/",
    "http://iptc.org/std/",
    "http://cipa.jp/exif/",
    "http://ns.useplus.org/",
    "http://creativecommons.org/ns",
    "http://ns.adobe.com/exif/",
    "http://ns.adobe.com/tiff/",
    "http://ns.adobe.com/photoshop/",
    "http://ns.adobe.com/lightroom/",
    "http://ns.adobe.com/xap/1.0/rights/",
    "http://ns.microsoft.com/photo/1.0",
    "http://ns.google.com/photos/1.0/panorama/",
)
_XMP_EXACT_NAMESPACES = {"adobe:ns:meta/", "http://ns.adobe.com/xap/1.0/"}
_XMP_EXCLUDED_NAMES = {"Thumbnails", "Orientation", "MakerNote", "DocumentAncestors", "ImageRegion"}

_IPTC_RESOURCE_ID = 0x0404
_IPTC_CHARACTER_SET = (1, 90)
_IPTC_FIRST_PREVIEW_DATASET = 200

_PNG_KEYWORDS = {
    *("title", "author", "description", "copyright", "creation time", "software"),
    *("disclaimer", "warning", "source", "comment"),
    *("parameters", "prompt", "workflow"),  # written by image generators
}
_BINARY_DATA = re.compile(r"(?:[\x01-\x08\x0e-\x1a][^\x01-\x08\x0e-\x1a]*){8}")  # eight control characters


def contains_encoded_data(text: str) -> bool:
    """Return whether `text` has a run of base64 or hexadecimal digits that is long enough for an image."""
    runs = re.findall(r"(?:[A-Za-z0-9+/]{32,}(?:\s|\\[rn])*)+", text)
    return any(len(run) >= _MIN_ENCODED_LENGTH for run in runs)


def _is_plain_text(data: bytes) -> bool:
    """Return whether `data` is text, in UTF-16 or in bytes, with no encoded data."""
    text = data.replace(b"\0", b"").decode("latin-1")
    has_image_signature = re.search(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|II\*\0|MM\0\*", data)
    return not has_image_signature and not contains_encoded_data(text)


def _filter_tags(tags: Mapping[int, Any], allowed: set[Any] | None = None) -> dict[int, Any]:
    def is_safe(tag: int, value: Any) -> bool:
        if isinstance(value, str):
            return not contains_encoded_data(value)
        if isinstance(value, bytes) and tag in _TEXT_TAGS:
            return _is_plain_text(value)
        return not isinstance(value, bytes | tuple) or len(value) <= _MAX_BINARY_BYTES

    return {tag: value for tag, value in tags.items() if (allowed is None or tag in allowed) and is_safe(tag, value)}


def filter_exif(source: Image.Exif) -> bytes:
    """Serialize the descriptive, camera and GPS tags. The orientation is omitted, as frames are upright."""
    result = Image.Exif()
    result.update(_filter_tags(source, _PRIMARY_TAGS | _WINDOWS_TEXT_TAGS))
    for directory, allowed in ((IFD.Exif, _CAMERA_TAGS), (IFD.GPSInfo, None)):
        if tags := _filter_tags(source.get_ifd(directory), allowed):
            result[directory] = tags
    return result.tobytes() if len(result) else b""


def _is_allowed_xmp_node(node: Any) -> bool:
    namespace = node.namespaceURI
    is_listed = namespace is None or namespace in _XMP_EXACT_NAMESPACES or namespace.startswith(_XMP_NAMESPACES)
    return is_listed and node.localName not in _XMP_EXCLUDED_NAMES


def _filter_xmp_element(element: Any) -> None:
    for attribute in list(element.attributes.values()):
        if not _is_allowed_xmp_node(attribute) or contains_encoded_data(attribute.value):
            element.removeAttributeNode(attribute)
    for child in list(element.childNodes):
        if child.nodeType == child.ELEMENT_NODE and _is_allowed_xmp_node(child):
            _filter_xmp_element(child)
        elif child.nodeType != child.TEXT_NODE or contains_encoded_data(child.data):
            element.removeChild(child)


def filter_xmp(packet: bytes) -> bytes:
    """Keep the descriptive, rights and camera properties of an XMP packet. A malformed packet is dropped."""
    try:
        root = minidom.parseString(packet.strip(b"\0 \r\n")).documentElement
    except ExpatError:
        return b""
    assert root is not None
    _filter_xmp_element(root)
    return root.toxml().encode()


def filter_iptc(data: bytes) -> bytes:
    """Keep the text datasets of IPTC data, which may be inside a Photoshop resource block."""
    if not data.startswith(b"\x1c"):
        # After the resource's ID come its name and its length, and then the first dataset's marker.
        resource = re.search(rb"8BIM\x04\x04.{6,260}?(?=\x1c[\x01\x02])", data, re.DOTALL)
        data = data[resource.end() :] if resource else b""
    result = b""
    while len(data) >= 5 and data[0] == 0x1C:
        record, dataset, length = struct.unpack_from(">BBH", data, 1)
        entry = data[: 5 + length]
        is_description = record == 2 and dataset < _IPTC_FIRST_PREVIEW_DATASET
        if (is_description or (record, dataset) == _IPTC_CHARACTER_SET) and _is_plain_text(entry[5:]):
            result += entry
        data = data[len(entry) :]
    return result


def build_iptc_segment(iptc: bytes) -> bytes:
    """Wrap IIM datasets in a JPEG APP13 segment."""
    resource = struct.pack(">4sHHI", b"8BIM", _IPTC_RESOURCE_ID, 0, len(iptc)) + iptc + b"\0" * (len(iptc) % 2)
    payload = b"Photoshop 3.0\0" + resource
    return struct.pack(">HH", 0xFFED, len(payload) + 2) + payload


def filter_text(chunks: Mapping[str, str]) -> dict[str, str]:
    """Keep the PNG text chunks and JPEG comments that have a known keyword and no embedded or encoded data."""
    return {
        key: text
        for key, text in chunks.items()
        if key.lower() in _PNG_KEYWORDS and not contains_encoded_data(text) and not _BINARY_DATA.search(text)
    }
