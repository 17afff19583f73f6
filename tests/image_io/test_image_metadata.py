"""Descriptions and camera data are copied to the output, and embedded images are not."""

import base64
import io
import struct

import numpy as np
import pillow_heif
import pytest
import pyvips
import skimage.data
from crimedit.image_io import read_image, write_image
from PIL import Image, ImageCms, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

PHOTO = Image.fromarray(skimage.data.coffee()[:64, :96])
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SUFFIXES = [".jpg", ".png", ".webp", ".tif"]


def encode_thumbnail():
    buffer = io.BytesIO()
    PHOTO.resize((48, 32)).save(buffer, "JPEG")
    return buffer.getvalue()


THUMBNAIL = encode_thumbnail()
THUMBNAIL_BASE64 = base64.b64encode(THUMBNAIL).decode()


def copy_image(input_path, output_path):
    image = read_image(input_path)
    write_image(output_path, image.pixels, source=image)
    return output_path


def build_xmp(properties):
    return f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:img="http://ns.adobe.com/xap/1.0/g/img/" xmlns:depth="http://ns.google.com/photos/1.0/depthmap/"
 xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmp:Rating="4" tiff:Orientation="6" depth:Format="RangeLinear">
<dc:rights><rdf:Alt><rdf:li xml:lang="x-default">© Zoë</rdf:li></rdf:Alt></dc:rights>{properties}
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>""".encode()


def build_segment(marker, payload):
    return struct.pack(">HH", marker, len(payload) + 2) + payload


def build_photoshop_resource(resource_id, data):
    return struct.pack(">4sHHI", b"8BIM", resource_id, 0, len(data)) + data + b"\0" * (len(data) % 2)


def build_iptc_dataset(dataset, data):
    return struct.pack(">BBBH", 0x1C, 2, dataset, len(data)) + data


def assert_no_thumbnail(path):
    data = path.read_bytes()
    assert THUMBNAIL[-200:] not in data
    assert THUMBNAIL_BASE64[760:810].encode() not in data


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_phone_photo_is_rotated_once_and_keeps_profile_and_exif(tmp_path, suffix):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    exif[Base.Make] = "Phone"
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2020:01:02 03:04:05", Base.FNumber: 1.8, Base.MakerNote: THUMBNAIL}
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N"}
    image = Image.new("RGB", (32, 16))
    image.paste("white", (0, 0, 8, 8))
    image.save(tmp_path / "in.jpg", exif=exif, icc_profile=PROFILE)
    output = Image.open(copy_image(tmp_path / "in.jpg", tmp_path / f"out{suffix}"))
    assert output.size == (16, 32)
    assert output.getpixel((12, 3))[0] > 240
    assert output.info["icc_profile"] == PROFILE
    result = output.getexif()
    assert result.get(Base.Orientation, 1) == 1
    assert result[Base.Make] == "Phone"
    assert result.get_ifd(IFD.Exif) == {Base.DateTimeOriginal: "2020:01:02 03:04:05", Base.FNumber: pytest.approx(1.8)}
    assert result.get_ifd(IFD.GPSInfo)[GPS.GPSLatitudeRef] == "N"
    assert_no_thumbnail(tmp_path / f"out{suffix}")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_xmp_keeps_rights_and_drops_embedded_images(tmp_path, suffix):
    wrapped = base64.encodebytes(THUMBNAIL).decode().replace("\n", "&#xA;")
    properties = f"""<xmp:Thumbnails><rdf:Alt><rdf:li img:image="{THUMBNAIL_BASE64}"/></rdf:Alt></xmp:Thumbnails>
        <depth:Data>{THUMBNAIL_BASE64}</depth:Data><dc:source>{wrapped}</dc:source><!--{THUMBNAIL_BASE64}-->"""
    extended = b"http://ns.adobe.com/xmp/extension/\0" + bytes(40) + THUMBNAIL_BASE64.encode()
    PHOTO.save(tmp_path / "in.jpg", xmp=build_xmp(properties), extra=build_segment(0xFFE1, extended))
    output_path = copy_image(tmp_path / "in.jpg", tmp_path / f"out{suffix}")
    xmp = Image.open(output_path).info["xmp"].decode()
    assert "© Zoë" in xmp
    assert 'xmp:Rating="4"' in xmp
    assert not any(name in xmp for name in ("Orientation", "RangeLinear", "Thumbnails"))
    assert_no_thumbnail(output_path)


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_iptc_keeps_the_caption_and_drops_previews(tmp_path, suffix):
    iptc = build_iptc_dataset(120, b"A caption") + build_iptc_dataset(202, THUMBNAIL)
    resources = build_photoshop_resource(0x040C, bytes(28) + THUMBNAIL) + build_photoshop_resource(0x0404, iptc)
    PHOTO.save(tmp_path / "in.jpg", extra=build_segment(0xFFED, b"Photoshop 3.0\0" + resources))
    output_path = copy_image(tmp_path / "in.jpg", tmp_path / f"out{suffix}")
    assert b"\x1c\x02\x78\x00\x09A caption" in output_path.read_bytes()
    if suffix == ".jpg":
        assert IptcImagePlugin.getiptcinfo(Image.open(output_path)) == {(2, 120): b"A caption"}
    assert_no_thumbnail(output_path)


@pytest.mark.parametrize("bit_depth", [8, 16])
def test_png_keeps_known_text_and_resolution(tmp_path, bit_depth):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Author", "Zoë 猫")
    chunks.add_text("workflow", f'{{"image": "{THUMBNAIL_BASE64}"}}')
    chunks.add_text("Raw profile type 8bim", THUMBNAIL.hex())
    image = PHOTO if bit_depth == 8 else Image.fromarray(np.full((8, 8), 1000, np.uint16))
    image.save(tmp_path / "in.png", pnginfo=chunks, dpi=(300, 300))
    output = Image.open(copy_image(tmp_path / "in.png", tmp_path / "out.png"))
    assert output.text == {"Author": "Zoë 猫"}
    assert output.info["dpi"] == pytest.approx((300, 300), abs=0.1)
    assert np.array_equal(np.asarray(output), np.asarray(image))


def test_ultra_hdr_gain_map_is_dropped_with_a_notice(tmp_path):
    linear = pyvips.Image.new_from_array(np.asarray(PHOTO), interpretation="srgb").colourspace("scrgb") * 4
    linear.uhdrsave(str(tmp_path / "in.jpg"))
    assert "gain map" in read_image(tmp_path / "in.jpg").notices[0]
    output_path = copy_image(tmp_path / "in.jpg", tmp_path / "out.jpg")
    assert output_path.read_bytes().count(b"\xff\xd8\xff") == 1
    assert b"hdrgm" not in output_path.read_bytes()
    assert read_image(output_path).notices == ()


def test_second_image_of_a_jpeg_is_dropped_with_a_notice(tmp_path):
    PHOTO.save(tmp_path / "in.jpg", "MPO", save_all=True, append_images=[PHOTO.convert("L")])
    assert "auxiliary image" in read_image(tmp_path / "in.jpg").notices[0]
    assert copy_image(tmp_path / "in.jpg", tmp_path / "out.jpg").read_bytes().count(b"\xff\xd8\xff") == 1


def test_camera_adobe_rgb_tag_becomes_a_profile_and_the_comment_is_kept(tmp_path):
    exif = Image.Exif()
    exif[IFD.Exif] = {Base.ColorSpace: 65535, IFD.Interop: {1: "R03"}}
    PHOTO.save(tmp_path / "in.jpg", exif=exif, comment="Zoë")
    info = Image.open(copy_image(tmp_path / "in.jpg", tmp_path / "out.jpg")).info
    assert "Adobe RGB" in ImageCms.getProfileDescription(io.BytesIO(info["icc_profile"]))
    assert info["comment"].decode() == "Zoë"


def test_thumbnail_in_a_jpeg_comment_is_dropped(tmp_path):
    PHOTO.save(tmp_path / "in.jpg", comment=THUMBNAIL)
    assert_no_thumbnail(copy_image(tmp_path / "in.jpg", tmp_path / "out.jpg"))


def test_heic_keeps_exif(tmp_path):
    exif = Image.Exif()
    exif[Base.Make] = "Phone"
    pillow_heif.from_pillow(PHOTO).save(tmp_path / "in.heic", exif=exif.tobytes(), thumbnails=[32])
    assert Image.open(copy_image(tmp_path / "in.heic", tmp_path / "out.jpg")).getexif()[Base.Make] == "Phone"


def test_malformed_metadata_does_not_prevent_the_edit(tmp_path):
    PHOTO.save(tmp_path / "in.jpg", exif=b"Exif\0\0garbage", xmp=b"<unclosed")
    assert Image.open(copy_image(tmp_path / "in.jpg", tmp_path / "out.jpg")).size == PHOTO.size
