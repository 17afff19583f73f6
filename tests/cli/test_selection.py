"""Click-to-select: the rules on hand-made logits, and the command on the real SAM 2.1."""

import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from command_line import read_pixels, run_crimedit
from crimedit.imaging.edge_refinement import refine_mask_edges
from crimedit.imaging.filters import resize_bilinear
from crimedit.models.pretrained import download
from crimedit.models.segmenter import SEGMENTER_NAME, MaskCandidates, Segmenter, find_segmenter
from crimedit.pipelines.selection import ObjectSelector, SelectionPrompt, choose_candidate, load_selector
from PIL import Image

PART = (slice(100, 120), slice(100, 140))
WHOLE = (slice(60, 180), slice(100, 140))
NEIGHBOR = (slice(60, 180), slice(180, 220))
GROUP = (slice(60, 180), slice(100, 220))
IMAGE = torch.full((256, 256, 3), 0.5)


def make_logits(region, value=8.0):
    logits = torch.full((256, 256), -8.0)
    logits[region] = value
    return logits


class FakeSegmenter:
    """Predicts a top-scoring part, the whole object and an unstable group; or the neighbor, if clicked alone."""

    def __init__(self):
        self.encode_count = 0

    def encode_image(self, image):
        self.encode_count += 1
        return []

    def predict_masks(self, embedding, *, points, labels, box=None, multimask=True):
        if points and points[0][0] > 0.65:
            return MaskCandidates(make_logits(NEIGHBOR)[None], torch.ones(1))
        logits = [make_logits(PART), make_logits(WHOLE), make_logits(GROUP, 0.5)]
        logits[2][:, 160:] = -8
        return MaskCandidates(torch.stack(logits), torch.tensor([0.95, 0.6, 0.3]))


def compute_iou(first, second):
    return float((first & second).sum() / (first | second).sum())


@pytest.mark.parametrize(
    ("prompt", "regions"),
    [
        (SelectionPrompt(points=((120, 110),)), [WHOLE]),
        (SelectionPrompt(points=((120, 110),), exclude=((120, 170),)), [PART]),
        (SelectionPrompt(points=((120, 110), (200, 110))), [WHOLE, NEIGHBOR]),
    ],
)
def test_clicks_select_the_whole_object_a_part_or_two_objects(prompt, regions):
    expected = torch.stack([make_logits(region) > 0 for region in regions]).any(0)
    assert compute_iou(ObjectSelector(FakeSegmenter()).select_object(IMAGE, prompt) > 0.5, expected) > 0.98


@pytest.mark.parametrize(("box_region", "expected_region"), [(WHOLE, WHOLE), (PART, PART)])
def test_uncertain_candidate_is_taken_only_if_its_box_gives_it_again(box_region, expected_region):
    uncertain = make_logits(WHOLE)
    uncertain[60:110, 100:140] = 0.5
    candidates = MaskCandidates(torch.stack([make_logits(PART), uncertain]), torch.tensor([0.9, 0.1]))
    boxes = []

    def predict_from_box(box):
        boxes.append([value * 256 for value in box])
        return make_logits(box_region)

    assert torch.equal(choose_candidate(candidates, [(0.45, 0.45)], [], predict_from_box), make_logits(expected_region))
    assert boxes == [[100, 60, 140, 180]]


@pytest.mark.parametrize("box_includes_part", [True, False], ids=["detail of an object", "object on a surface"])
def test_patchy_candidate_is_completed_by_its_box_unless_that_leaves_the_part_out(box_includes_part):
    patchy = make_logits(WHOLE, 0.5)
    patchy[60:80, 100:140] = 8
    patchy[130:170, 110:140] = -0.5
    repeated = make_logits(WHOLE)
    if not box_includes_part:
        repeated[100:110, 100:140] = -8
    candidates = MaskCandidates(torch.stack([make_logits(PART), patchy]), torch.tensor([0.9, 0.02]))
    chosen = choose_candidate(candidates, [(0.45, 0.45)], [], lambda box: repeated)
    assert torch.equal(chosen, make_logits(WHOLE if box_includes_part else PART))


@pytest.mark.parametrize("addition", [(slice(160, 180), slice(140, 250)), NEIGHBOR], ids=["shadow", "neighbor"])
def test_stable_candidate_with_a_shadow_or_a_neighbor_is_not_taken(addition):
    logits = torch.stack([make_logits(WHOLE), torch.maximum(make_logits(WHOLE), make_logits(addition))])
    chosen = choose_candidate(MaskCandidates(logits, torch.tensor([0.9, 0.5])), [(0.45, 0.45)], [], None)
    assert torch.equal(chosen, logits[0])


def test_image_is_encoded_once_and_an_empty_prompt_encodes_nothing():
    segmenter = FakeSegmenter()
    selector = ObjectSelector(segmenter)
    assert not selector.select_object(IMAGE, SelectionPrompt(exclude=((1, 1),))).any()
    assert segmenter.encode_count == 0
    for image in (IMAGE, IMAGE.clone(), IMAGE / 2, IMAGE):
        selector.select_object(image, SelectionPrompt(points=((120, 110),)))
    assert segmenter.encode_count == 2


@pytest.mark.parametrize("seed", range(3))
def test_refinement_finds_the_edge_between_coarse_cells(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, columns = torch.meshgrid(torch.arange(900.0), torch.arange(1200.0), indexing="ij")
    radius = 250 + 4 * torch.sin(40 * torch.atan2(rows - 450, columns - 600) + seed)  # finer than the coarse grid
    alpha = (radius - torch.hypot(rows - 450, columns - 600) + 0.5).clamp(0, 1)
    image = torch.lerp(torch.tensor([0.8, 0.7, 0.6]), torch.tensor([0.1, 0.2, 0.5]), alpha[..., None])
    image += 0.01 * torch.randn(image.shape, generator=generator)
    logits = (resize_bilinear(alpha, 64, 64) - 0.5) * 10
    coarse_error = ((resize_bilinear(logits, 900, 1200) > 0).float() - alpha).abs().sum()
    refined = refine_mask_edges(logits, image)
    assert (refined - alpha).abs().sum() < coarse_error / 5
    assert ((refined > 0.1) & (refined < 0.9)).sum() > 500


def test_missing_weights_and_old_transformers_name_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "find_cached_file", lambda source: None)
    with pytest.raises(ValueError, match=r"0\.16 GB.*Apache-2\.0.*--download"):
        load_selector([tmp_path])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match="pip install --upgrade transformers"):
        load_selector([tmp_path], download=True)
    assert not list(tmp_path.iterdir())


def test_damaged_weights_are_named(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"Cannot load SAM 2\.1 from .*download it again"):
        Segmenter.from_directory(tmp_path)


@pytest.fixture
def photo_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CRIMEDIT_WEIGHTS", str(tmp_path / "weights"))
    Image.fromarray(skimage.data.coins()).save("coins.png")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--exclude 1,1 -o mask.png", "--point"),
        ("--point 400,10 -o mask.png", "(400, 10) is outside the 384×303 image"),
        ("--box 500,0,600,50 -o mask.png", "covers no area"),
        ("--point 1,1 -o coins.png", "overwrite an input"),
    ],
)
def test_select_command_refuses_a_bad_prompt(photo_directory, capsys, options, cause):
    assert run_crimedit(f"select coins.png {options}") == 1
    assert cause in capsys.readouterr().err


def test_select_command_downloads_and_selects_one_coin(photo_directory, monkeypatch, capsys):
    monkeypatch.setattr(download, "find_cached_file", lambda source: None)
    status = run_crimedit("select coins.png --point 347,186 -o mask.png --download")
    if status and "Could not download" in capsys.readouterr().err:
        pytest.skip("Hugging Face is not reachable")
    assert status == 0
    assert find_segmenter([Path("weights")]) == Path("weights", SEGMENTER_NAME)
    rows, columns = np.ogrid[:303, :384]
    assert compute_iou(read_pixels("mask.png") > 127, np.hypot(rows - 186, columns - 347) < 31.5) > 0.9
