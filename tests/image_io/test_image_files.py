"""Pixels, formats and errors. Pillow makes and checks most files, so that libvips does not check itself."""

import os
import signal
import struct
import threading
import zlib

import numpy as np
import pillow_heif
import pytest
import pyvips
import skimage.data
import tifffile
import torch
from crimedit.image_io import convert_profile, index_by_stem, read_image, read_mask, write_image
from hypothesis import given, settings
from hypothesis import strategies as st
from imagecodecs import cms_profile
from PIL import Image, ImageCms, ImageSequence, PngImagePlugin

RGBA = np.random.default_rng(0).integers(0, 256, (24, 32, 4), dtype=np.uint8)
RGBA[0, :, 3] = 0
RGB = RGBA[..., :3].copy()
PHOTO = skimage.data.coffee()[:200, :301]


def to_levels(pixels):
    return (pixels * 255).round().byte().numpy()


def copy_image(input_path, output_path, **options):
    image = read_image(input_path)
    write_image(output_path, [image.get_frame(index) for index in range(image.frame_count)], source=image, **options)
    return output_path


def assert_one_line_error(error_type, pattern, action):
    with pytest.raises(error_type, match=pattern) as error:
        action()
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("values", [RGB, RGBA])
def test_lossless_formats_round_trip_exactly(tmp_path, suffix, values):
    Image.fromarray(values).save(tmp_path / "in.png")
    output = copy_image(tmp_path / "in.png", tmp_path / f"out{suffix}")
    assert np.array_equal(np.asarray(Image.open(output)), values)
    assert np.array_equal(to_levels(read_image(output).pixels), values)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(("bands", "space"), [(1, "grey16"), (2, "grey16"), (3, "rgb16"), (4, "rgb16")])
def test_sixteen_bit_files_round_trip_exactly(tmp_path, suffix, bands, space):
    values = np.random.default_rng(0).integers(0, 65536, (9, 11, bands), dtype=np.uint16)
    pyvips.Image.new_from_array(values, interpretation=space).write_to_file(str(tmp_path / f"in{suffix}"))
    output = copy_image(tmp_path / f"in{suffix}", tmp_path / f"out{suffix}")
    assert np.array_equal(pyvips.Image.new_from_file(str(output)).numpy().reshape(values.shape), values)
    assert Image.open(copy_image(output, tmp_path / "out.jpg")).size == (11, 9)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P"])
def test_gray_and_palette_files_are_read_as_displayed(tmp_path, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "in.png")
    expected = np.asarray(image.convert("RGBA" if mode == "LA" else "RGB"))
    assert np.array_equal(to_levels(read_image(tmp_path / "in.png").pixels), expected)
    output = Image.open(copy_image(tmp_path / "in.png", tmp_path / "out.png"))
    assert output.mode == {"1": "L", "P": "RGB"}.get(mode, mode)


def test_color_added_to_a_gray_photo_is_kept(tmp_path):
    Image.fromarray(RGB).convert("L").save(tmp_path / "in.png")
    write_image(tmp_path / "out.png", torch.from_numpy(RGB) / 255, source=read_image(tmp_path / "in.png"))
    assert np.array_equal(np.asarray(Image.open(tmp_path / "out.png")), RGB)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_cmyk_is_converted_to_rgb(tmp_path, suffix):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "in.jpg")
    red, green, blue = Image.open(copy_image(tmp_path / "in.jpg", tmp_path / f"out{suffix}")).getpixel((4, 4))
    assert red > 200 > 80 > max(green, blue)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1"])
def test_bmp_is_read(tmp_path, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "in.bmp")
    assert np.array_equal(to_levels(read_image(tmp_path / "in.bmp").pixels), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_read_upright_with_its_profile(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    profile = bytes(cms_profile("displayp3"))
    heif = pillow_heif.from_pillow(Image.fromarray(PHOTO))
    heif.save(tmp_path / "in.heic", quality=90, exif=exif.tobytes(), icc_profile=profile)
    image = read_image(tmp_path / "in.heic")
    expected = PHOTO if orientation == 1 else np.rot90(PHOTO, -1)
    assert np.abs(to_levels(image.pixels).astype(int) - expected).mean() < 4
    assert image.icc_profile == profile


def test_ten_bit_heic_is_read_in_sixteen_bits(tmp_path):
    values = PHOTO.astype(np.uint16) * 257
    pillow_heif.from_bytes("RGB;16", (301, 200), values.tobytes()).save(tmp_path / "in.heic", quality=90)
    image = read_image(tmp_path / "in.heic")
    assert image.frames[0].dtype == np.uint16
    assert np.abs(image.pixels.numpy() * 255 - PHOTO).mean() < 4


def save_frames(path, **options):
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    frames = [Image.new("RGB", (12, 8), color) for color in colors]
    frames[0].save(path, save_all=True, append_images=frames[1:], lossless=True, **options)
    return colors


@pytest.mark.parametrize("input_suffix", [".png", ".webp", ".gif", ".tif", ".avif"])
@pytest.mark.parametrize("output_suffix", [".png", ".webp", ".gif", ".tif"])
def test_every_frame_is_kept(tmp_path, input_suffix, output_suffix):
    colors = save_frames(tmp_path / f"in{input_suffix}", duration=[50, 120, 300], loop=2)
    output = Image.open(copy_image(tmp_path / f"in{input_suffix}", tmp_path / f"out{output_suffix}"))
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(output)]
    assert np.abs(np.subtract([frame.getpixel((3, 3)) for frame in frames], colors)).max() <= 2
    if ".tif" not in (input_suffix, output_suffix):
        assert [frame.info["duration"] for frame in frames] == [50, 120, 300]
    if input_suffix == output_suffix != ".tif":
        assert output.info["loop"] == 2


def test_still_image_before_a_png_animation_is_not_a_frame(tmp_path):
    colors = save_frames(tmp_path / "in.png", default_image=True, duration=50)
    assert [tuple(frame[0, 0]) for frame in read_image(tmp_path / "in.png").frames] == colors[1:]


def test_frames_are_never_dropped(tmp_path):
    save_frames(tmp_path / "in.gif")
    assert_one_line_error(
        ValueError, "in.gif has 3 frames.*JPEG", lambda: copy_image(tmp_path / "in.gif", tmp_path / "o.jpg")
    )
    image = read_image(tmp_path / "in.gif")
    assert_one_line_error(
        ValueError, "3 frames, got 1", lambda: write_image(tmp_path / "o.gif", image.pixels, source=image)
    )


def test_tiff_preview_page_is_dropped_and_unequal_pages_are_refused(tmp_path):
    for name, subfile_type in (("preview.tif", 1), ("pages.tif", 0)):
        with tifffile.TiffWriter(tmp_path / name) as writer:
            writer.write(RGB)
            writer.write(RGB[::2, ::2], subfiletype=subfile_type)
    assert Image.open(copy_image(tmp_path / "preview.tif", tmp_path / "out.tif")).n_frames == 1
    assert_one_line_error(ValueError, "pages.tif.*32×24, 16×12", lambda: read_image(tmp_path / "pages.tif"))


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(peak=st.floats(0.1, 1000), seed=st.integers(0, 100))
def test_float_tiff_keeps_unedited_pixels_and_maps_edited_ones_back(tmp_path_factory, channel_count, peak, seed):
    directory = tmp_path_factory.mktemp("float")
    values = np.random.default_rng(seed).random((16, 20, channel_count), dtype=np.float32)
    values[..., :3] = values[..., :3] ** 4 * peak
    values[0, :3, 0] = (-0.5, np.nan, np.inf)
    tifffile.imwrite(directory / "in.tif", values.squeeze(), photometric="rgb" if channel_count > 1 else "minisblack")
    image = read_image(directory / "in.tif")
    pixels = image.pixels
    assert 0 <= pixels.min() <= pixels.max() <= 1
    pixels[8:] = pixels[8:].flip(1)
    write_image(directory / "out.tif", pixels, source=image)
    result = tifffile.imread(directory / "out.tif").reshape(values.shape)
    assert np.array_equal(result[:8], values[:8], equal_nan=True)
    assert np.allclose(result[8:], values[8:, ::-1], rtol=1e-3, atol=1e-6)


def test_float_to_eight_bits_gives_a_notice(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", np.full((4, 4, 3), 0.216, np.float32), photometric="rgb")
    image = read_image(tmp_path / "in.tif")
    assert "tone-mapped" in write_image(tmp_path / "out.jpg", image.pixels, source=image)[0]
    assert Image.open(tmp_path / "out.jpg").getpixel((0, 0)) == (128, 128, 128)


def save_linear_png(path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100000))
    Image.new("RGB", (8, 8), (55, 55, 55)).save(path, pnginfo=chunks)


def test_png_gamma_is_kept_in_png(tmp_path):
    save_linear_png(tmp_path / "in.png")
    output = Image.open(copy_image(tmp_path / "in.png", tmp_path / "out.png"))
    assert output.info["gamma"] == 1
    assert output.getpixel((0, 0)) == (55, 55, 55)


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".tif"])
def test_png_gamma_becomes_a_profile_in_other_formats(tmp_path, suffix):
    save_linear_png(tmp_path / "in.png")
    output = Image.open(copy_image(tmp_path / "in.png", tmp_path / f"out{suffix}"))
    (tmp_path / "out.icc").write_bytes(output.info["icc_profile"])
    displayed = ImageCms.profileToProfile(output, str(tmp_path / "out.icc"), ImageCms.createProfile("sRGB"))
    assert displayed.getpixel((0, 0)) == pytest.approx((128, 128, 128), abs=1)


def test_convert_profile_matches_the_known_display_p3_value():
    profile = bytes(cms_profile("displayp3"))
    red = torch.tensor([[[255, 0, 0, 51]]], dtype=torch.uint8)
    converted = convert_profile(red, None, profile)
    assert converted.flatten().tolist() == pytest.approx([0.9175, 0.2003, 0.1386, 0.2], abs=0.003)
    assert torch.allclose(convert_profile(converted, profile, None), red / 255, atol=0.005)
    assert_one_line_error(ValueError, "ICC", lambda: convert_profile(red, b"damaged", None))


@pytest.mark.parametrize(
    ("suffix", "quality"), [(".jpg", 50), (".jpg", 75), (".jpg", 98), (".webp", 80), (".webp", 92)]
)
def test_lossy_output_has_about_the_size_of_its_input(tmp_path, suffix, quality):
    input_path = tmp_path / f"in{suffix}"
    Image.fromarray(PHOTO).save(input_path, quality=quality)
    output_path = copy_image(input_path, tmp_path / f"out{suffix}")
    assert 0.85 < output_path.stat().st_size / input_path.stat().st_size < 1.5
    assert np.abs(np.asarray(Image.open(output_path)).astype(int) - np.asarray(Image.open(input_path))).mean() < 2
    assert (
        copy_image(input_path, tmp_path / f"low{suffix}", quality=20).stat().st_size < input_path.stat().st_size * 0.7
    )


def test_transparency_in_jpeg_is_white_with_a_notice(tmp_path):
    assert "transparency" in write_image(tmp_path / "out.jpg", torch.zeros(8, 8, 4))[0]
    assert Image.open(tmp_path / "out.jpg").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("name", ["a [1].png", "a.png[Q=1].png", "фото 猫 %d.PNG", "-o.png", "x" * 250 + ".png"])
def test_any_file_name_works_and_is_not_cached(tmp_path, name):
    for level in (0.0, 1.0):
        write_image(tmp_path / name, torch.full((4, 4, 3), level))
        assert (read_image(tmp_path / name).pixels == level).all()
    assert [path.name for path in tmp_path.iterdir()] == [name]


OBJECT = np.zeros(PHOTO.shape[:2], bool)
OBJECT[60:150, 100:180] = True


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        (255, 0),
        ((255, 255, 255), (0, 0, 0)),
        ((255, 255, 255, 255), (0, 0, 0, 255)),
        ((255, 255, 255, 255), (255, 255, 255, 0)),
        ((0, 0, 0, 255), (0, 0, 0, 0)),
        ((200, 30, 30, 255), (255, 255, 255, 0)),
        ((0, 0, 0, 0), (0, 0, 0, 255)),
    ],
)
def test_read_mask_finds_the_object_in_flat_colors(tmp_path, inside, outside):
    values = np.where(OBJECT[..., None], inside, outside).astype(np.uint8).squeeze()
    Image.fromarray(values).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png").numpy(), OBJECT)


@pytest.mark.parametrize("is_opaque", [OBJECT, ~OBJECT], ids=["cutout", "mask editor"])
def test_read_mask_finds_the_object_in_a_copy_of_the_photo(tmp_path, is_opaque):
    Image.fromarray(np.dstack([PHOTO, is_opaque * np.uint8(255)])).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", torch.from_numpy(PHOTO) / 255).numpy(), OBJECT)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_read_mask_takes_eight_bit_levels_in_a_wider_type(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "mask.tif", OBJECT.astype(dtype) * 255)
    assert np.array_equal(read_mask(tmp_path / "mask.tif").numpy(), OBJECT)


def test_index_by_stem_ignores_case_and_role_suffix(tmp_path):
    for name in ("Cup_Mask.PNG", "twin.jpg", "twin.heic", "notes.txt", "._twin.jpg"):
        (tmp_path / name).touch()
    names = {stem: [path.name for path in paths] for stem, paths in index_by_stem(tmp_path).items()}
    assert names == {"cup": ["Cup_Mask.PNG"], "cup_mask": ["Cup_Mask.PNG"], "twin": ["twin.heic", "twin.jpg"]}


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".bmp", ".heic"])
@pytest.mark.parametrize("kept_share", [0, 0.7])
def test_truncated_file_is_refused(tmp_path, suffix, kept_share):
    path = tmp_path / f"cut{suffix}"
    image = Image.fromarray(np.tile(RGB, (4, 4, 1)))
    (pillow_heif.from_pillow(image) if suffix == ".heic" else image).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_share)])
    assert_one_line_error(ValueError, "cut.*damaged", lambda: read_image(path))


def test_missing_file_is_named(tmp_path):
    assert_one_line_error(OSError, r"^Cannot read \S+gone.png: No such file", lambda: read_image(tmp_path / "gone.png"))


def test_oversized_photo_is_refused_from_its_header(tmp_path):
    path = tmp_path / "huge.png"
    Image.fromarray(RGB).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 20000, 15000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    assert_one_line_error(ValueError, "20000×15000.*200 megapixels", lambda: read_image(path))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".webp"])
def test_lower_pixel_limit_of_pillow_does_not_apply(tmp_path, monkeypatch, suffix):
    Image.fromarray(RGB).save(tmp_path / f"in{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    source = read_image(tmp_path / f"in{suffix}")
    write_image(tmp_path / f"out{suffix}", source.pixels, source=source)
    assert read_image(tmp_path / f"out{suffix}").pixels.shape == RGB.shape
    assert Image.MAX_IMAGE_PIXELS == 10


def test_invalid_output_path_is_refused(tmp_path):
    (tmp_path / "locked.png").touch(0o444)
    pixels = torch.zeros(2, 2)
    assert_one_line_error(OSError, "does not exist", lambda: write_image(tmp_path / "no" / "out.png", pixels))
    assert_one_line_error(OSError, "read-only", lambda: write_image(tmp_path / "locked.png", pixels))
    assert_one_line_error(ValueError, r"\.png", lambda: write_image(tmp_path / "out.doc", pixels))


def test_failed_write_leaves_only_the_old_file(tmp_path):
    path = tmp_path / "out.webp"
    path.write_bytes(b"old")
    assert_one_line_error(OSError, "out.webp", lambda: write_image(path, torch.zeros(1, 17000, 3)))  # too wide for WebP
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_interrupt_inside_a_libvips_callback_stops_the_write(tmp_path, monkeypatch, request):
    # A shell starts background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    has_interrupted = threading.Event()

    def interrupt_once(*arguments):
        if not has_interrupted.is_set():
            has_interrupted.set()
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(pyvips.logger, "log", interrupt_once)  # called from C, through cffi
    with pytest.raises(KeyboardInterrupt):
        write_image(tmp_path / "out.tif", torch.rand(600, 600, 3))
    assert not list(tmp_path.iterdir())
