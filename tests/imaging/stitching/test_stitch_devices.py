"""The stitch makes no assumption about its tensors' device."""

import pytest
import torch
from crimedit.imaging.stitching import (
    Crop,
    CropPrediction,
    apply_effects,
    compute_edit_patch,
    compute_repaint_patch,
    extract_effects,
    fill_thin_mask,
    split_thin_mask,
    texture_synthesis,
)
from stitch_scenes import GRAVEL, MASK, OBJECT, add_object, blank_hole, compute_rms, draw_plank_gap, plan_window
from torch.utils._python_dispatch import TorchDispatchMode

MISSING_ON_MPS = {"cummax", "_cummax_helper", "_adaptive_avg_pool2d"}
FLOOR = draw_plank_gap(0.1)[0]


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


def create_inputs(device):
    window = plan_window()
    inserted = torch.zeros_like(MASK)
    inserted[145:165, 205:245] = 1
    specks = MASK.clone()
    specks[20::60, 20::60] = 1
    tensors = add_object(FLOOR), MASK, inserted, specks, blank_hole(window.cut(FLOOR)), GRAVEL[OBJECT]
    return window, *(tensor.to(device) for tensor in tensors)


def run_all_stages(method, window, image, mask, inserted, specks, predicted, reference):
    """Return the colors of a removal, its carried effects, a move, a repainting and a thin fill."""
    hint = predicted[..., 0]
    prediction = CropPrediction(predicted, method, change_mask=hint, needs_registration=method == "latent")
    crop = Crop.from_image(image, window, mask)
    removal = compute_edit_patch(crop, prediction)
    object_mask, thin_mask = split_thin_mask(specks)
    patches = [
        removal.patch,
        apply_effects(extract_effects(crop, removal), image, window.subject, offset=(5, 20)),
        compute_edit_patch(Crop.from_image(image, window, mask, inserted), prediction).patch,
        compute_repaint_patch(crop, CropPrediction(predicted, method, reference=reference)).patch,
        *fill_thin_mask(image, thin_mask, object_mask),
    ]
    return [patch.color for patch in patches]


@pytest.mark.parametrize("method", ["pixel", "latent", "legacy"])
def test_no_tensor_is_created_on_the_default_device(method, monkeypatch):
    monkeypatch.setattr(texture_synthesis, "_MAX_SEARCH_PIXELS", 20_000)  # so that the finest level is copied
    inputs = create_inputs("cpu")
    with OperationRecorder() as recorder:
        expected = run_all_stages(method, *inputs)
    with torch.device("meta"):
        colors = run_all_stages(method, *inputs)
    assert all(color.equal(expected_color) for color, expected_color in zip(colors, expected, strict=True))
    assert not recorder.names & MISSING_ON_MPS


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["pixel", "latent", "legacy"])
def test_gpu_result_matches_the_cpu(method):
    device = torch.accelerator.current_accelerator()
    expected = run_all_stages(method, *create_inputs("cpu"))
    for color, expected_color in zip(run_all_stages(method, *create_inputs(device)), expected, strict=True):
        assert color.device.type == device.type
        assert compute_rms(color.cpu() - expected_color) < 0.02
