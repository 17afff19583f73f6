"""replace_region with each alignment, on drawn scenes whose geometry and shading are known."""

import numpy as np
import pytest
import torch
from crimedit import EditPipeline
from crimedit.imaging import Box, Cutout
from crimedit.imaging.color import apply_log_gain, to_log
from crimedit.imaging.examples import load_example
from crimedit.imaging.filters import dilate_square, gaussian_blur
from crimedit.imaging.replacement.materials import make_tileable
from crimedit.imaging.replacement.references import classify_reference, cut_from_backdrop
from crimedit.imaging.replacement.surfaces import Surface
from fake_editors import FakeEditor, is_floor, make_floor_scene
from PIL import Image, ImageDraw

SIDE = 256
ROWS, COLUMNS = torch.meshgrid(torch.arange(SIDE) + 0.5, torch.arange(SIDE) + 0.5, indexing="ij")
WORN_SHIRT = [(104, 40), (128, 62), (152, 40), (190, 54), (208, 118), (182, 126), (176, 106), (180, 226), (82, 222)]
WORN_SHIRT += [(82, 106), (76, 126), (50, 118), (68, 54)]
FLAT_SHIRT = [(104, 20), (152, 20), (196, 34), (246, 78), (222, 108), (190, 84), (190, 236), (66, 236), (66, 84)]
FLAT_SHIRT += [(34, 108), (10, 78), (60, 34)]
TRAPEZOID = [(30, 30), (220, 80), (220, 176), (30, 226)]
FOLDS = -0.2 * (1 + (COLUMNS / 7 + 2 * (ROWS / 40).sin()).sin()) * (ROWS / SIDE) - 0.3 * COLUMNS / SIDE
GRAY = torch.full((32, 32, 3), 0.6)
RED, GREEN, BLUE = 0.1 + 0.8 * torch.eye(3)
SURFACE_ALIGNMENTS = ["garment", "label", "material"]


def draw_polygon(points):
    canvas = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(canvas).polygon(points, 255)
    return torch.from_numpy(np.array(canvas)) / 255


def draw_text(text, font_size):
    canvas = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(canvas).text((130, 140), text, 255, font_size=font_size, anchor="mm", stroke_width=1)
    return torch.from_numpy(np.array(canvas)) / 255


def make_shirt_scene(color=(0.75, 0.6, 0.3), ink=None, log_gain=FOLDS):
    mask = draw_polygon(WORN_SHIRT)
    fabric = torch.tensor(color).expand(SIDE, SIDE, 3)
    if ink is not None:
        fabric = fabric.lerp(torch.tensor(ink).expand_as(fabric), draw_text("AX", 48)[..., None])
    return torch.ones(SIDE, SIDE, 3).lerp(apply_log_gain(fabric, log_gain[..., None]), mask[..., None]), mask


def make_flat_shirt():
    """A gray shirt with a red left cuff, a blue right cuff and a green hem, as RGBA."""
    color = torch.full((SIDE, SIDE, 3), 0.5)
    color[COLUMNS - 0.8 * ROWS < -30] = RED
    color[SIDE - COLUMNS - 0.8 * ROWS < -30] = BLUE
    color[(COLUMNS > 60) & (COLUMNS < 196)] = 0.5
    color[ROWS > 216] = GREEN
    return torch.cat([color, draw_polygon(FLAT_SHIRT)[..., None]], 2)


def make_coordinate_ramp():
    """An image whose red and green are its own x and y, so that a result shows where each pixel came from."""
    return torch.stack([COLUMNS / SIDE, ROWS / SIDE, torch.full_like(ROWS, 0.5)], 2)


def make_stripes(period=16):
    return (0.2 + 0.6 * (ROWS // (period / 2) % 2))[..., None].repeat(1, 1, 3)


def load_rgba_example(name):
    image, mask = load_example(name)
    return torch.cat([image, mask[..., None]], 2)


def replace_surface(photo, mask, reference, alignment, **options):
    return EditPipeline(FakeEditor()).replace_region(photo, mask, reference, alignment=alignment, **options).image


def erode_mask(mask, radius=4):
    return ~dilate_square(mask < 0.5, radius)


def compute_correlation(first, second):
    return float(torch.stack([first, second]).corrcoef()[0, 1])


def count_crossings(values):
    return int((values > 0.5).diff().sum())


@pytest.fixture(scope="module")
def bundled_pipeline():
    return EditPipeline.from_pretrained(device="cpu")


@pytest.mark.parametrize("color", [(0.9, 0.9, 0.9), (0.75, 0.6, 0.3), (0.15, 0.15, 0.3)])
def test_folds_carry_over_and_the_old_color_does_not(color):
    photo, mask = make_shirt_scene(color)
    is_inside = erode_mask(mask)
    result = replace_surface(photo, mask, GRAY, "material")[is_inside]
    assert compute_correlation(to_log(result[:, 1]), FOLDS[is_inside]) > 0.95
    assert (result.amax(1) - result.amin(1)).max() < 0.02


@pytest.mark.parametrize("ink", [(0.05, 0.05, 0.05), (1.0, 1.0, 1.0), (0.3, 0.6, 0.75), (0.62, 0.5, 0.25)])
def test_old_logo_leaves_no_trace(ink):
    log_gain = -0.3 * COLUMNS / SIDE
    expected = replace_surface(*make_shirt_scene(log_gain=log_gain), GRAY, "material")
    result = replace_surface(*make_shirt_scene(ink=ink, log_gain=log_gain), GRAY, "material")
    assert (result - expected).abs().max() < 4 / 255


def test_without_keep_shading_the_reference_is_drawn_as_it_is():
    photo, mask = make_shirt_scene()
    result = replace_surface(photo, mask, GRAY, "material", keep_shading=False)
    assert (result[erode_mask(mask)] - 0.6).abs().max() < 1 / 255


def test_soft_highlight_shows_on_a_dark_reference():
    photo, mask = make_shirt_scene((0.4, 0.4, 0.4), log_gain=0.6 * (-(((COLUMNS - 110) / 10) ** 2)).exp())
    result = replace_surface(photo, mask, GRAY / 10, "material")
    assert result[150, 110, 0] > result[150, 160, 0] + 0.15


def test_pattern_bends_with_the_folds():
    def find_source_rows(log_gain):
        result = replace_surface(*make_shirt_scene(log_gain=log_gain), make_coordinate_ramp() * 0.8, "label")
        # Shading cancels in the ratio of the ramp's green to its constant blue.
        return (to_log(result[..., 1]) - to_log(result[..., 2]))[150:200, 100:160]

    flat_rows = find_source_rows(torch.zeros_like(FOLDS))
    shift = (find_source_rows(FOLDS) - flat_rows) / flat_rows.diff(dim=0).mean()
    relief = (FOLDS - gaussian_blur(FOLDS, 8))[150:200, 100:160]
    assert shift.std() > 0.4
    assert compute_correlation(shift.flatten(), relief.flatten()) > 0.8


def test_old_color_is_not_taken_for_the_color_of_the_light():
    photo, mask = make_shirt_scene((0.85, 0.75, 0.98))
    photo[mask == 0] = 0.3
    result = replace_surface(photo, mask, GRAY, "material")[erode_mask(mask)]
    assert (result.amax(1) - result.amin(1)).max() < 0.01


def test_garment_parts_land_on_the_matching_parts():
    result = replace_surface(*make_shirt_scene(), make_flat_shirt(), "garment", keep_shading=False)
    for (row, column), expected in {(116, 64): RED, (116, 194): BLUE, (217, 130): GREEN, (140, 130): 0.5}.items():
        assert (result[row, column] - expected).abs().max() < 0.1


@pytest.mark.parametrize("alignment", ["garment", "label"])
@pytest.mark.parametrize("seed", range(4))
def test_reference_is_never_mirrored(alignment, seed):
    jitter = np.random.default_rng(seed).uniform(-12, 12, (len(WORN_SHIRT), 2))
    mask = draw_polygon([tuple(point) for point in WORN_SHIRT + jitter])
    photo = apply_log_gain(torch.full((SIDE, SIDE, 3), 0.95), 2 * FOLDS[..., None])
    reference = make_coordinate_ramp()
    if alignment == "garment":
        reference = torch.cat([reference, make_flat_shirt()[..., 3:]], 2)
    result = replace_surface(photo, mask, reference, alignment, keep_shading=False)
    along_y, along_x = torch.gradient(result, dim=(0, 1))
    determinant = along_x[..., 0] * along_y[..., 1] - along_x[..., 1] * along_y[..., 0]
    assert (determinant[100:200, 105:155] > 0).all()


def test_label_follows_the_perspective_of_a_quadrilateral():
    result = replace_surface(
        torch.ones(SIDE, SIDE, 3), draw_polygon(TRAPEZOID), make_coordinate_ramp(), "label", keep_shading=False
    )
    # The picture's center lies where the diagonals cross, which is right of the outline's middle at column 125.
    assert (result[128, 157, :2] - 0.5).abs().max() < 0.02


def test_transparent_logo_replaces_the_old_one_and_keeps_the_fabric():
    photo, _ = make_shirt_scene(ink=(0.05, 0.05, 0.05), log_gain=-0.3 * COLUMNS / SIDE)
    blank, _ = make_shirt_scene(log_gain=-0.3 * COLUMNS / SIDE)
    logo = torch.cat([BLUE.expand(SIDE, SIDE, 3), draw_text("- -", 60)[..., None]], 2)
    mask = draw_polygon([(88, 90), (172, 90), (172, 190), (88, 190)])
    result = replace_surface(photo, mask, logo, "label")
    is_logo = result[..., 2] > result[..., 0] + 0.01
    assert is_logo.sum() > 100
    assert (result - blank)[~dilate_square(is_logo, 3)].abs().max() < 0.03


def test_material_scale_sets_the_tile_count():
    mask = draw_polygon([(28, 28), (227, 28), (227, 227), (28, 227)])
    for scale, expected_count in ((1.0, 4), (0.25, 16)):
        options = {"material_scale": scale, "keep_shading": False}
        result = replace_surface(torch.ones(SIDE, SIDE, 3), mask, make_stripes(128), "auto", **options)
        assert count_crossings(result[31:225, 128, 0]) == pytest.approx(expected_count, abs=1)


def test_floor_is_tiled_in_perspective_and_keeps_a_hard_shadow():
    photo = torch.full((SIDE, SIDE, 3), 0.9)
    photo[200:240, 20:70] = torch.tensor([0.2, 0.25, 0.4])
    result = replace_surface(photo, (ROWS > 128).float(), make_stripes(128), "material", material_scale=0.4)
    assert count_crossings(result[136:176, 128, 0]) > 2 * count_crossings(result[216:, 128, 0]) > 0
    assert result[206:234, 26:64].mean() < 0.5 * result[206:234, 150:188].mean()


def test_tile_keeps_the_spacing_of_a_cropped_pattern():
    swatch = make_stripes(30)[:200]
    column = make_tileable(swatch)[:, 0, 0].repeat(2)
    assert set((column > 0.5).diff().nonzero()[:, 0].diff().tolist()) == {15}
    seamless = make_stripes(32)
    assert make_tileable(seamless).equal(seamless)


@pytest.mark.parametrize("alignment", SURFACE_ALIGNMENTS)
def test_surface_changes_only_the_mask_and_its_feather(alignment):
    photo, mask = make_shirt_scene()
    protect = (ROWS > 200).float()
    result = EditPipeline(FakeEditor()).replace_region(photo, mask, GRAY / 3, alignment=alignment, protect=protect)
    is_changed = (result.image != photo).any(2)
    assert not (is_changed & ((dilate_square(mask, 2) == 0) | (protect > 0) | (result.effect_mask == 0))).any()
    assert is_changed[(mask > 0) & (protect == 0)].all()


def test_tight_mask_leaves_no_fringe_of_the_old_color():
    photo, mask = make_shirt_scene((0.9, 0.05, 0.05), log_gain=torch.zeros_like(FOLDS))
    result = replace_surface(photo, erode_mask(mask, 1).float(), GRAY, "material")
    assert ((result[..., 0] - result[..., 1]) > 0.1).sum() < 20


def test_separate_regions_each_get_the_whole_label():
    mask = torch.zeros(SIDE, SIDE)
    mask[20:80, 20:80] = 1
    mask[150:230, 150:230] = 1
    result = replace_surface(torch.ones(SIDE, SIDE, 3), mask, make_coordinate_ramp(), "label", keep_shading=False)
    assert (result[[50, 190], [50, 190], :2] - 0.5).abs().max() < 0.03


def test_object_of_another_shape_keeps_its_proportions_and_gets_its_own_effects():
    photo, mask = make_floor_scene(shadow_length=25)
    triangle = torch.cat([BLUE.expand(SIDE, SIDE, 3), draw_polygon([(0, 200), (240, 200), (40, 80)])[..., None]], 2)
    editor = FakeEditor()
    result = EditPipeline(editor).replace_region(photo, mask, triangle, alignment="object")
    is_new = result.layers["object"][..., 3] > 0.5
    box = Box.from_mask(is_new.float())
    assert editor.tasks[0] == "remove"
    assert box.width / box.height == pytest.approx(2, abs=0.2)
    assert box.bottom == pytest.approx(140, abs=1)
    assert is_new[box.top].nonzero().max() < box.center[1]
    assert is_floor(result.layers["background"][..., :3])
    assert result.layers["shadow"][..., 3].max() > 0.1


def test_object_with_the_same_outline_keeps_the_real_shadow():
    photo, mask = make_floor_scene(shadow_length=25)
    result = EditPipeline(FakeEditor()).replace_region(photo, mask, BLUE.expand(80, 48, 3), alignment="object").image
    assert (result[128:137, 132:146] - 0.35).abs().max() < 0.02
    assert (result[..., 0] - result[..., 2]).max() < 0.05


def test_each_of_several_objects_is_swapped_and_keeps_its_shadow():
    photo, mask = make_floor_scene(shadow_length=25)
    reference = BLUE.expand(80, 48, 3)
    pipeline = EditPipeline(FakeEditor())
    result = pipeline.replace_region(photo.repeat(2, 1, 1), mask.repeat(2, 1), reference, alignment="object").image
    for half in result.chunk(2):
        assert (half[128:137, 132:146] - 0.35).abs().max() < 0.02
        assert (half[..., 0] - half[..., 2]).max() < 0.05


def test_keep_shading_applies_on_top_of_a_model():
    photo, mask = make_shirt_scene()
    is_inside = erode_mask(mask)
    assert replace_surface(photo, mask, GRAY, "auto")[is_inside].std() < 0.02
    result = replace_surface(photo, mask, GRAY, "auto", keep_shading=True)
    assert compute_correlation(to_log(result[..., 1])[is_inside], FOLDS[is_inside]) > 0.9


def test_keep_shading_applies_to_an_object():
    photo, mask = make_shirt_scene()
    reference = torch.cat([torch.full_like(photo, 0.6), mask[..., None]], 2)
    is_inside = erode_mask(mask, 6)
    result = replace_surface(photo, mask, reference, "object", keep_shading=True)
    assert compute_correlation(to_log(result[..., 1])[is_inside], FOLDS[is_inside]) > 0.9


def flatten_on_white(rgba):
    return 1 + (rgba[..., :3] - 1) * rgba[..., 3:]


@pytest.mark.parametrize(
    ("create_reference", "expected"),
    [
        (make_flat_shirt, "garment"),
        (lambda: flatten_on_white(make_flat_shirt()), "garment"),
        (make_stripes, "material"),
        (lambda: GRAY, "material"),
        (lambda: load_example("kingfisher")[0], "label"),
        (lambda: load_rgba_example("kingfisher"), "label"),
        (lambda: (1 - draw_text("SALE", 60))[..., None].repeat(1, 1, 3), "label"),
        (lambda: torch.cat([RED.expand(SIDE, SIDE, 3), draw_text("R", 160)[..., None]], 2), "label"),
        (lambda: load_rgba_example("teacup"), "object"),
        (lambda: flatten_on_white(load_rgba_example("bottle")), "object"),
    ],
)
def test_reference_is_classified(create_reference, expected):
    pixels = create_reference()
    reference = Cutout(pixels[..., :3], pixels[..., 3] if pixels.shape[2] == 4 else torch.ones(pixels.shape[:2]))
    surface = Surface.from_image(*make_shirt_scene())
    assert classify_reference(reference, cut_from_backdrop(reference), surface) == expected


def test_bundled_genie_runs_only_if_one_of_its_options_is_set(bundled_pipeline):
    photo, mask = make_shirt_scene()

    def run_edit(**options):
        return bundled_pipeline.replace_region(photo, mask, make_stripes(), **options).image

    assert run_edit().equal(run_edit(alignment="material"))
    assert run_edit(steps=2).equal(run_edit(alignment="model", steps=2))


def test_object_needs_weights_that_remove(bundled_pipeline):
    photo, mask = make_shirt_scene()
    pipeline = EditPipeline(bundled_pipeline.require_task("replace"))
    with pytest.raises(ValueError, match="needs CrimEdit weights"):
        pipeline.replace_region(photo, mask, GRAY, alignment="object")


@pytest.mark.parametrize("alignment", [*SURFACE_ALIGNMENTS, "object"])
@pytest.mark.parametrize("seed", range(12))
def test_any_mask_and_reference_give_a_valid_image(alignment, seed):
    generator = np.random.default_rng(seed)
    height, width, reference_height, reference_width = generator.choice([1, 2, 5, 40, 90], 4).tolist()
    photo = torch.from_numpy(generator.random((height + 8, width + 8, 3 + seed % 2), np.float32))
    mask = torch.zeros(photo.shape[:2])
    mask[seed % 3 * 4 :][:height, seed % 2 * 4 :][:, :width] = 1
    if seed % 4 == 3:
        mask = torch.eye(*mask.shape)
    reference = torch.from_numpy(generator.random((reference_height, reference_width, 3 + seed // 6), np.float32))
    result = replace_surface(photo, mask, reference, alignment)
    assert result.shape == photo.shape
    assert 0 <= result.min() <= result.max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alignment": "rigid"}, "alignment must be one of"),
        ({"keep_shading": "off"}, "keep_shading must be"),
        ({"material_scale": 0}, "material_scale must be in"),
        ({"material_scale": float("nan")}, "material_scale must be in"),
        ({"material_scale": 1, "alignment": "object"}, "material_scale needs"),
        ({"alignment": "label", "reference": None}, "reference is required"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        EditPipeline(FakeEditor()).replace_region(*make_shirt_scene(), **{"reference": GRAY, **options})
