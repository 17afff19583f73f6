"""Lighting controls, placement, layers and catalogs on the command line."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import input_directory, read_pixels, run_crimedit  # noqa: F401
from crimedit import EditPipeline
from crimedit.pipelines.catalog import complete_placement, parse_catalog, read_catalog
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from psd_tools import PSDImage

LAYER_NAMES = ["background", "reflection", "shadow", "object"]


@pytest.fixture(autouse=True)
def product_files(input_directory):  # noqa: F811
    Image.new("RGB", (320, 240), "white").save("white.png")
    product = Image.new("RGBA", (100, 140))
    ImageDraw.Draw(product).rectangle((30, 20, 69, 119), fill=(200, 30, 30, 255))
    product.save("product.png")


def get_product_box(path):
    """Return (left, top, right, bottom) of the product's exact color."""
    return Image.fromarray((read_pixels(path)[..., :3] == (200, 30, 30)).all(2)).getbbox()


def test_lighting_and_placement_options_equal_the_python_api(caplog):
    options = {"x": 160, "y": 180, "anchor": "foot", "fit": 0.5, "shadow_angle": 90, "shadow_length": 0.8}
    options |= {"shadow_softness": 0.1, "shadow_opacity": 0.6, "reflection": 0.3, "camera_elevation": 25}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    assert run_crimedit(f"insert white.png product.png -o out.png --flip {flags}") == 0
    expected = EditPipeline.from_pretrained().insert_object("white.png", "product.png", flip=True, **options)
    result = read_pixels("out.png")
    assert np.array_equal(result, np.asarray(expected.image))
    assert get_product_box("out.png") == pytest.approx((136, 60, 184, 180), abs=2)
    assert result[150:185, 200:240].min() < 200 < result[150:185, 80:120].min()
    assert "--shadow-angle 90" in caplog.text


@pytest.mark.parametrize("backdrop_alpha", [255, 0])
def test_layers_recombine_to_the_result(backdrop_alpha):
    Image.new("RGBA", (320, 240), (255, 255, 255, backdrop_alpha)).save("backdrop.png")
    command = "insert backdrop.png product.png --fit 0.5 --reflection 0.5 --shadow-angle 60 -o out.png --layers"
    assert run_crimedit(command, "layers") == 0
    assert run_crimedit(command, "layers.psd") == 0
    document = PSDImage.open("layers.psd")
    assert [layer.name for layer in document] == LAYER_NAMES
    from_png = Image.new("RGBA", (320, 240), "blue")
    expected = Image.alpha_composite(from_png, Image.open("out.png"))
    from_psd = from_png.copy()
    preview = Image.alpha_composite(from_png, document.topil().convert("RGBA"))
    for layer in document:
        from_png.alpha_composite(Image.open(f"layers/{layer.name}.png"))
        from_psd.alpha_composite(layer.composite().convert("RGBA"), layer.offset)
    for image in (from_png, from_psd, preview):
        assert np.abs(np.asarray(image).astype(int) - np.asarray(expected)).max() <= 3
    assert read_pixels("layers/shadow.png")[..., 3].max() > 50
    assert read_pixels("layers/reflection.png")[..., 3].max() > 50


def test_directory_of_cutouts_is_centered_and_fitted():
    Path("products").mkdir()
    shutil.copy("product.png", "products/small.png")
    Image.open("product.png").resize((500, 700), Image.Resampling.NEAREST).save("products/large.webp", lossless=True)
    assert run_crimedit("insert white.png products -o out --layers layers --layers-format psd") == 0
    for name in ("small", "large"):
        assert get_product_box(f"out/{name}.png") == pytest.approx((126, 36, 194, 204), abs=3)
        assert PSDImage.open(f"layers/{name}.psd").size == (320, 240)


def test_catalog_reports_bad_rows_by_number_and_writes_the_others(caplog):
    rows = [
        "cutout,output,x,y,fit,shadow_softness",
        "product.png,left,10,20,,",
        "missing.png,,,,,",
        "product.png,soft,,,,7",
        '"product.png,unclosed,,,,',
        "product.png,../outside,,,,",
        "product.png,left,,,,",
        "product.png,,,,25%,",
    ]
    Path("catalog.csv").write_text("\n".join(rows))
    assert run_crimedit("insert white.png catalog.csv -o out") == 1
    assert sorted(path.name for path in Path("out").iterdir()) == ["left.png", "product.png"]
    assert get_product_box("out/left.png") == (40, 40, 80, 140)
    assert get_product_box("out/product.png") == pytest.approx((148, 90, 172, 150), abs=2)
    errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    causes = ["missing.png", "shadow_softness", "quotation mark", "without a directory", "another result"]
    for number, (error, cause) in enumerate(zip(errors, causes, strict=True), start=3):
        assert error.startswith(f"catalog.csv, row {number}: ")
        assert cause in error


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("cutout,fit,shadow_angle,flip\ncafé.png,0.5,-30,yes\n", "utf-8"),
        ('"Cutout","Fit","Shadow angle (°)","Flip"\r\n"café.png","50%","−30°","TRUE"\r\n,,,\r\n', "utf-8-sig"),
        ("sep=;\r\nSpring range;;;\r\n;;;\r\ncutout;fit;shadow-angle;flip\r\ncafé.png;0,50;-30;x\r\n", "cp1252"),
        ('SKU\tflip\tcutout\tfit\tShadow_Angle\tNotes\r1\t1\t café.png \t.5\t-30.0\t"two\nlines"\r', "utf-16"),
    ],
)
def test_catalog_is_read_as_spreadsheets_save_it(text, encoding):
    Path("catalog.csv").write_bytes(text.encode(encoding))
    [row] = read_catalog(Path("catalog.csv")).rows
    assert row.cutout_name == "café.png"
    assert row.settings == {"fit": 0.5, "shadow_angle": -30, "flip": True}


@settings(max_examples=50, deadline=None, derandomize=True)
@given(hundredths=st.integers(-(10**8), 10**8), group=st.sampled_from(["", ",", " ", "'"]), is_comma=st.booleans())
def test_numbers_are_read_in_any_locale(hundredths, group, is_comma):
    text = f"{hundredths / 100:,.2f}".replace(",", group)
    if is_comma:
        text = text.translate(str.maketrans(",.", ".,"))
    [row] = parse_catalog(f"cutout;x\na.png;{text}").rows
    assert row.settings == {"x": hundredths / 100}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('cutout,x\na.png,"1,200"', "ambiguous"),
        ("cutout;x\na.png;1.200", "ambiguous"),
        ("cutout,fit\na.png,0,5", "3 cells"),
        ("cutout,fit\na.png,#N/A", "fit must be a number, got '#N/A'"),
        ("cutout,fit\n,0.5", "cutout is empty"),
    ],
)
def test_ambiguous_or_invalid_row_gets_an_error(text, cause):
    [row] = parse_catalog(text).rows
    assert row.number == 2
    assert cause in row.error


@pytest.mark.parametrize(
    ("text", "cause"),
    [("file,x\na.png,1", "'cutout' column"), ("cutout,shadow_angel\na.png,1", "'shadow_angle'"), ("cutout", "no rows")],
)
def test_invalid_header_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_catalog(text)


def test_complete_placement_fits_only_a_cutout_without_position_or_scale():
    assert complete_placement({"x": None}) == {"anchor": "center", "fit": 0.7}
    assert complete_placement({"scale": 2}) == {"anchor": "center", "scale": 2}
    assert complete_placement({"x": 1, "y": 2}) == {"x": 1, "y": 2}
