"""The dataset readers, on small directory trees in the real layouts."""

import json
import logging
import random
from functools import partial

import dataset_fixtures as fixtures
import huggingface_hub.utils._cache_assets
import numpy as np
import pytest
import torch
from crimedit.imaging import Box
from crimedit.training import train_crimedit, train_genie
from crimedit.training.data.datasets.directories import select_held_out_scenes
from crimedit.training.data.datasets.items import Dataset, DatasetItem
from crimedit.training.data.datasets.layouts import open_dataset
from crimedit.training.data.pair_streams import ShuffledPairs
from training_helpers import load_checkpoint, make_argv, make_experiment, run_training

OBJECT_MASK = torch.from_numpy(fixtures.make_mask()) / 255
TRAINABLE_LAYOUTS = {
    "rord": ("crimedit", fixtures.write_rord),
    "rord-gt": ("crimedit", partial(fixtures.write_rord, variant="gt")),
    "rord-flat": ("crimedit", partial(fixtures.write_rord, variant="flat")),
    "custom": ("crimedit", fixtures.write_custom_pairs),
    "custom-references": ("genie", partial(fixtures.write_custom_pairs, directories=("photo", "mask", "reference"))),
    "anyinsertion": ("genie", fixtures.write_anyinsertion),
    "parquet": ("genie", fixtures.write_anyinsertion_parquet),
}


@pytest.fixture(autouse=True)
def temporary_assets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.utils._cache_assets, "HF_ASSETS_CACHE", tmp_path / "cache")


def read_only_sample(root):
    (item,) = open_dataset(root, "all").items
    return item.read_sample()


@pytest.mark.parametrize("layout", TRAINABLE_LAYOUTS)
def test_each_layout_gives_examples_with_the_object_under_the_mask(layout, tmp_path):
    script, write_dataset = TRAINABLE_LAYOUTS[layout]
    options = "--preset paper --dry-run --size 64"
    examples = make_experiment(script, tmp_path, options, data=write_dataset(tmp_path / "set")).build_examples()
    example = examples[0]
    image = example.get("image", example["truth"])
    is_red = image[0] - image[1] > 0.5
    assert is_red.sum() > 50 and example["mask"][0][is_red].all()
    paired_image = example.get("reference", example["truth"])
    assert (paired_image[0] - paired_image[1] > 0.5).any() == (script == "genie")
    assert not (tmp_path / "skipped.txt").exists()


@pytest.mark.parametrize("variant", ["G0001", "gt"])
def test_rord_masks_are_tightened_and_splits_share_no_scene(variant, tmp_path):
    fixtures.write_rord(tmp_path / "RORD", variant)
    train_items = open_dataset(tmp_path, "train").items
    assert [item.scene for item in train_items] == list("AABB")
    assert [item.scene for item in open_dataset(tmp_path, "held-out").items] == list("CC")
    sample = train_items[0].read_sample()
    assert torch.equal(sample.mask, OBJECT_MASK)
    assert (sample.paired_image - fixtures.FLOOR_VALUE / 255).abs().max() < 0.01


def test_rord_without_labels_warns_that_masks_stay_coarse(tmp_path, caplog):
    sample = open_dataset(fixtures.write_rord(tmp_path, "flat"), "held-out").items[0].read_sample()
    assert torch.equal(sample.mask, torch.from_numpy(fixtures.make_mask(margin=4)) / 255)
    assert "stay coarse" in caplog.text


def make_label_with_coordinate(value):
    label = fixtures.make_rord_label()
    label["Learning_Data_Info."]["Annotation"][0]["segmentation"][2] = value
    return label


@pytest.mark.parametrize(
    "label",
    [
        {"Raw_Data_Info.": 3},
        make_label_with_coordinate(float("nan")),
        make_label_with_coordinate(float("inf")),
        make_label_with_coordinate(None),
        fixtures.make_rord_label() | {"Raw_Data_Info.": {"Resolution": "0, 108"}},
    ],
)
def test_invalid_rord_label_is_reported_by_name(label, tmp_path):
    (fixtures.write_rord(tmp_path) / "train/label/A/A_F0001.json").write_text(json.dumps(label))
    with pytest.raises(ValueError, match=r"A_F0001\.json cannot be read"):
        open_dataset(tmp_path, "train").items[0].read_sample()


def test_parquet_matches_the_unpacked_layout_and_a_corrupt_shard_is_skipped(tmp_path, caplog):
    parquet_root = fixtures.write_anyinsertion_parquet(tmp_path / "parquet")
    unpacked_root = fixtures.write_anyinsertion(tmp_path / "unpacked")
    (parquet_root / "mask-prompt" / "shard-1.parquet").write_bytes(b"PAR1 truncated")
    for split, item_count in (("train", 2), ("held-out", 1), ("train", 2)):  # the last reads the cache
        items = open_dataset(parquet_root, split).items
        expected_items = open_dataset(unpacked_root, split).items
        assert len(items) == item_count
        assert [item.name for item in items] == [item.name for item in expected_items]
        assert torch.equal(items[0].read_sample().paired_image, expected_items[0].read_sample().paired_image)
    assert "shard-1.parquet" in caplog.text
    reference = items[0].read_sample().paired_image
    assert reference.shape == (20, 20, 3) and reference[0, 0].min() == 1, "cut out, on white"


def test_res_photos_are_upright_and_shifts_follow_the_masks(tmp_path):
    samples = {item.name: item.read_sample() for item in open_dataset(fixtures.write_res(tmp_path), "held-out").items}
    shifts = {name: sample.shift for name, sample in samples.items()}
    assert shifts == {"p1_1": (20, 0), "p1_2": (-20, 0), "p2_2": (-24, 0)}
    assert (samples["p1_1"].image - torch.from_numpy(fixtures.make_photo()) / 255).abs().mean() < 0.01
    assert (samples["p1_1"].mask - OBJECT_MASK).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("write_dataset", "message"),
    [
        (fixtures.write_removalbench, "evaluation only"),
        (fixtures.write_res, "evaluation only"),
        (fixtures.write_anyinsertion, "train_genie"),
        (lambda root: root, "must be the directory"),
        (lambda root: root.parent, "create the directories photo"),
    ],
)
def test_unsuitable_training_data_is_refused(write_dataset, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_training("crimedit", tmp_path / "run", data=write_dataset(tmp_path / "set"))


def make_dark_cutout():
    """The object's own colors, of which the left half are dark, on transparency."""
    colors = fixtures.make_photo()
    colors[:, : fixtures.OBJECT_LEFT + 8] = 20
    return np.dstack([colors, fixtures.make_mask()])


@pytest.mark.parametrize(
    ("file_name", "pixels"),
    [
        ("cup.png", make_dark_cutout()),
        ("cup_mask.png", fixtures.make_mask()),
        ("CUP.PNG", fixtures.make_mask()),
        ("cup.png", fixtures.make_mask() // 255),
        ("cup.png", np.dstack([fixtures.make_photo(), 255 - fixtures.make_mask()])),
    ],
    ids=["cutout", "suffix", "letter case", "labels 0 and 1", "mask editor"],
)
def test_mask_files_are_read_as_the_command_reads_them(file_name, pixels, tmp_path):
    fixtures.write_custom_pairs(tmp_path, ["cup"], directories=("photo", "empty"))
    fixtures.save_image(tmp_path / "mask" / file_name, pixels)
    assert torch.equal(read_only_sample(tmp_path).mask, OBJECT_MASK)


def test_inverted_mask_is_reported_by_name(tmp_path):
    fixtures.write_custom_pairs(tmp_path, ["cup"])
    fixtures.save_image(tmp_path / "mask" / "cup.png", 255 - fixtures.make_mask())
    with pytest.raises(ValueError, match=r"cup\.png.*inverted"):
        read_only_sample(tmp_path)


@pytest.mark.parametrize("directory", ["photo", "mask", "empty"])
def test_files_with_the_same_stem_are_both_reported(directory, tmp_path):
    fixtures.write_custom_pairs(tmp_path, ["twin"])
    fixtures.save_image(tmp_path / directory / "twin.jpg", fixtures.make_photo())
    with pytest.raises(ValueError, match=r"twin\.jpg and .*twin\.png have the same name"):
        read_only_sample(tmp_path)


def test_twenty_pairs_hold_out_a_scene_even_if_no_hash_selects_one(tmp_path):
    scenes = [f"scene{index}" for index in range(400)]
    held_out = select_held_out_scenes(scenes)
    assert 10 <= len(held_out) <= 30
    fixtures.write_custom_pairs(tmp_path, [scene for scene in scenes if scene not in held_out][:20])
    train_names, held_out_names = (
        {item.name for item in open_dataset(tmp_path, split).items} for split in ("train", "held-out")
    )
    assert len(train_names) == 19 and len(held_out_names) == 1 and not train_names & held_out_names


def test_adding_scenes_never_holds_out_a_former_training_scene():
    rng = random.Random(0)
    for _ in range(50):
        scenes = [f"{rng.getrandbits(32):x}" for _ in range(40)]
        trained = set()
        for count in range(2, len(scenes)):
            held_out = select_held_out_scenes(scenes[:count])
            assert held_out and not held_out & trained
            trained |= set(scenes[:count]) - held_out


def test_a_subdirectory_is_held_out_whole(tmp_path):
    fixtures.write_custom_pairs(tmp_path, ["a/1", "a/2", "b/1", "b/2"])
    splits = [[item.name for item in open_dataset(tmp_path, split).items] for split in ("train", "held-out")]
    assert sorted(splits) == [["a/1", "a/2"], ["b/1", "b/2"]]


def test_random_windows_contain_the_whole_object_unstretched(tmp_path):
    pairs = ShuffledPairs(open_dataset(fixtures.write_custom_pairs(tmp_path), "train"), size=64, seed=0)
    boxes = set()
    for pair in map(pairs, range(20)):
        box = Box.from_mask(pair.mask[0], 0.5)
        assert abs(box.height - box.width) <= 1 and box == box & Box(1, 1, 63, 63)
        assert pair.image[1][box.slices].mean() < 0.2 and pair.background[1][box.slices].mean() > 0.6
        boxes.add(box)
    assert len(boxes) > 10


def test_each_epoch_visits_every_item_once_in_a_new_order(tmp_path):
    sample = read_only_sample(fixtures.write_custom_pairs(tmp_path, ["a"]))
    visited = []

    def record_visit(name):
        visited.append(name)
        return sample

    items = [DatasetItem(name=name, scene=name, reader=record_visit, files=(name,)) for name in "abcdefgh"]
    pairs = ShuffledPairs(Dataset(layout="letters", kind="counterfactual", items=items), size=32, seed=0)
    for index in range(16):
        pairs(index)
    assert sorted(visited[:8]) == sorted(visited[8:]) == list("abcdefgh")
    assert visited[:8] != visited[8:]


def test_epochs_set_the_step_count(tmp_path):
    options = ["--preset", "mini", "--size", "32", "--previews", "0", "--batch", "2", "--epochs", "2.5"]
    train_genie.main(
        [*options, "-o", str(tmp_path / "run"), "--data", str(fixtures.write_anyinsertion(tmp_path / "set"))]
    )
    assert load_checkpoint(tmp_path / "run")["step"] == 3


def read_item_names(path):
    return {line.split(":")[0] for line in path.read_text().splitlines()}


def test_dry_run_lists_invalid_items_and_training_skips_them(tmp_path, pixel_weights_path, caplog):
    invalid_names = {"set/truncated", "set/missing", "set/blank", "set/small", "set/transposed"}
    data = fixtures.write_custom_pairs(tmp_path / "data", ["set/valid", *invalid_names])
    truncated_path = data / "photo" / "set" / "truncated.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:80])
    (data / "empty" / "set" / "missing.png").unlink()
    fixtures.save_image(data / "mask" / "set" / "blank.png", fixtures.make_mask() * 0)
    fixtures.save_image(data / "empty" / "set" / "small.png", fixtures.make_background()[::2, ::2])
    fixtures.save_image(data / "mask" / "set" / "transposed.png", fixtures.make_mask().T)
    output_directory = tmp_path / "run"
    with caplog.at_level(logging.INFO):
        train_crimedit.main(make_argv(output_directory, "--dry-run --workers 0", data=data))
    assert "6 items in 1 scenes" in caplog.text and "1 valid, 5 invalid" in caplog.text
    assert {path.name for path in output_directory.iterdir()} == {"bad-items.txt", "examples.jpg"}

    run_training("crimedit", output_directory, "--steps 1 --batch 18", data=data, init=pixel_weights_path)
    assert read_item_names(output_directory / "bad-items.txt") == invalid_names
    assert read_item_names(output_directory / "skipped.txt") == invalid_names


def test_dry_run_on_generated_scenes_writes_only_the_example_grid(tmp_path):
    train_crimedit.main(make_argv(tmp_path, "--dry-run"))
    assert [path.name for path in tmp_path.iterdir()] == ["examples.jpg"]
