import numpy as np
import pytest
import torch
from crimedit.training.data.synthetic import layout
from crimedit.training.data.synthetic.assets import load_assets
from crimedit.training.data.synthetic.pairs import render_pair
from crimedit.training.data.synthetic.pool import ScenePool
from crimedit.training.data.synthetic.raytracer import render_layers
from PIL import Image

CPU = torch.device("cpu")
SIZE = 64


def render_from_above(kind, light_position, cutouts):
    """A primitive of half-size 0.25 at height 0.5, seen from far above. The frame spans -2 to 2."""
    scene = torch.zeros(1, layout.SCENE_WIDTH)
    scene[0, : layout.KEY_LIGHT] = torch.tensor([0, 100, 0, 0.02, 0, 0, 0, 0, -0.02, 0, -1, 0])
    scene[0, layout.KEY_LIGHT : layout.KEY_LIGHT + 3] = torch.tensor(light_position) * 1000
    scene[0, layout.WALL : layout.WALL + 3] = torch.tensor([0, 1, 50])
    instances = torch.zeros(1, layout.MAX_INSTANCES, layout.INSTANCE_WIDTH)
    unit_columns = [layout.PRIMITIVE_COUNT, layout.YAW_COSINE, layout.SCALE, layout.BOUNDING_RADIUS, layout.IS_TARGET]
    instances[0, 0, unit_columns] = 1
    primitives = torch.zeros(1, layout.MAX_INSTANCES, layout.MAX_PRIMITIVES, layout.PRIMITIVE_WIDTH)
    primitives[0, 0, 0] = torch.tensor([*(torch.eye(3) * 4).flatten(), 0, 0.5, 0, 0.5, kind, 0, 0])
    return render_layers(scene, instances, primitives, torch.zeros(1, 3, 4, 4, dtype=torch.uint8), cutouts, SIZE)[0]


@pytest.mark.parametrize(
    ("kind", "expected_area"),
    [
        (layout.SPHERE, np.pi * 0.25**2 * 5**0.5),  # an ellipse, stretched by 1 / sin(elevation)
        (layout.BOX, 0.5 * (0.5 + 2 * 0.5)),
        (layout.CUTOUT, 0.5 * (0.5 + 2 * 0.5)),  # a cut-out of full thickness everywhere is a box
        (layout.FRUSTUM, np.pi * 0.25**2 + 0.5 * 2 * 0.5),
    ],
)
def test_shadow_has_the_analytic_area_and_position(kind, expected_area):
    layers = render_from_above(kind, [-2.0, 1, 0], torch.full((1, 4, 8, 8), 255, dtype=torch.uint8))
    shadow = layers[layout.KEY]
    x = (torch.arange(SIZE) + 0.5) * 4 / SIZE - 2
    assert float(shadow.mean()) * 4**2 == pytest.approx(expected_area, rel=0.06)
    assert float((shadow * x).sum() / shadow.sum()) == pytest.approx(1.0, abs=0.03)
    assert not layers[layout.VARIANT_LAYERS : layout.TARGET_ALPHA].any()


def test_pair_is_reproducible_and_the_mask_moves_by_the_shift():
    state = torch.get_rng_state()
    pair = render_pair(3, SIZE)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(pair.photo, render_pair(3, SIZE).photo)
    old_x, new_x = (float((mask * torch.arange(SIZE)).sum() / mask.sum()) for mask in (pair.mask, pair.moved_mask))
    assert new_x - old_x == pytest.approx(pair.shift[0], abs=1.5)
    change = (pair.photo - pair.empty).abs().amax(0, keepdim=True)[pair.mask == 0]
    assert change.max() > 0.05
    assert change.median() < 0.004


@pytest.fixture
def photo_directory(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "cutouts").mkdir()
    Image.fromarray(rng.integers(0, 255, (50, 70, 3), np.uint8)).save(tmp_path / "photo.JPG")
    (tmp_path / "credits.txt").write_text("not an image")
    cutout = Image.new("RGBA", (80, 80))
    cutout.paste((200, 30, 30, 255), (30, 0, 50, 80))
    cutout.save(tmp_path / "cutouts" / "bar.png")
    return tmp_path


def test_cutout_is_inflated_to_its_own_width(photo_directory):
    assets = load_assets(photo_directory, CPU)
    assert assets.photo_count == 1
    assert assets.cutout_extents[0] == pytest.approx([20, 80, 20], rel=0.1)


def test_directory_without_photographs_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no photographs in"):
        load_assets(tmp_path, CPU)


def test_batch_depends_only_on_seed_and_step(photo_directory):
    continuous = ScenePool(photo_directory, 32, 5, CPU, capacity=4)
    batches = [continuous.sample_batch(step, 12) for step in range(4)]
    resumed = ScenePool(photo_directory, 32, 5, CPU, capacity=4).sample_batch(3, 12)
    assert all(torch.equal(resumed[key], batches[3][key]) for key in resumed)
    assert not torch.equal(batches[2]["image"], batches[3]["image"])
    assert all(value.isfinite().all() for batch in batches for value in batch.values())
