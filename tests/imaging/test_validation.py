"""Images and batches in the layouts and types that callers pass."""

import pytest
import torch
from crimedit.imaging import normalize_image, split_batches


def test_normalize_image_gives_float_rgb():
    assert normalize_image(torch.full((4, 5), 255, dtype=torch.uint8)).equal(torch.ones(4, 5, 3))
    assert normalize_image(torch.full((4, 5, 3), 65535, dtype=torch.uint16)).equal(torch.ones(4, 5, 3))
    assert normalize_image(torch.tensor([[[[0.25, 0.5]]]]).half()).tolist() == [[[0.25, 0.25, 0.25, 0.5]]]


def test_normalize_image_refuses_channels_first():
    with pytest.raises(ValueError, match=r"channels.*\[3, 60, 80\]"):
        normalize_image(torch.zeros(3, 60, 80))


@pytest.mark.parametrize(("image_count", "mask_count", "item_count"), [(4, 1, 4), (1, 3, 3), (3, 3, 3)])
def test_split_batches_broadcasts_a_single_item(image_count, mask_count, item_count):
    levels = torch.arange(mask_count).float()[:, None, None, None].expand(-1, 1, 6, 8)
    items = split_batches({"image": torch.zeros(image_count, 6, 8, 3)}, {"mask": levels, "protect": None})
    assert [float(item["mask"][0, 0]) for item in items] == [index % mask_count for index in range(item_count)]
    assert all(item["image"].shape == (6, 8, 3) and "protect" not in item for item in items)


def test_split_batches_names_both_unequal_counts():
    with pytest.raises(ValueError, match="image has 3, mask has 2"):
        split_batches({"image": torch.zeros(3, 6, 8, 3)}, {"mask": torch.zeros(2, 6, 8)})
