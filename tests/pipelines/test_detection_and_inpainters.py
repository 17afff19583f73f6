"""The effect detector's part in an edit, and edits with an inpainter."""

from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from crimedit import EditPipeline
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.backends.diffusers.networks import Networks
from crimedit.imaging.stitching import CropPrediction
from crimedit.models.effect_detector import Detection
from fake_editors import FLOOR, LETTERING, FakeEditor, is_floor, make_floor_scene
from tiny_models import PIXEL, make_random_weights

SHADOW = (slice(125, 140), slice(124, 149))
MARKER = torch.tensor([0.2, 0.7, 0.3])


@dataclass
class DarknessDetector:
    """Takes every unmasked pixel that is darker than the floor for an effect."""

    size: int = 128
    call_count: int = 0

    def __call__(self, image, mask):
        self.call_count += 1
        effect_map = ((image.amax(2) < FLOOR - 0.02) & (mask == 0)).float()[None, None]
        return Detection(effect_map, effect_map, torch.zeros(1, 2, self.size, self.size), torch.zeros(1, 7))


def make_detecting_editor():
    editor = FakeEditor(size=128)
    editor.detector = DarknessDetector()
    return editor


@dataclass
class MaskInpainter:
    """Paints `MARKER` into the mask."""

    kind: str = "mask"
    size: int = 96
    requests: list = field(default_factory=list)

    def predict(self, request, options, on_step):
        self.requests.append(request)
        return CropPrediction(torch.where(request.remove_mask[..., None] > 0, MARKER, request.image), "pixel")


def is_marker(pixels):
    return (pixels - MARKER).abs().mean() < 0.05


@pytest.mark.parametrize(("shadow_length", "detector_passes"), [(25, 1), (90, 2), (370, 3)])
def test_detector_sizes_the_window_and_the_model_runs_once(shadow_length, detector_passes):
    editor = make_detecting_editor()
    image = EditPipeline(editor).remove_object(*make_floor_scene(shadow_length)).image
    assert editor.detector.call_count == detector_passes
    assert len(editor.requests) == 1
    assert editor.requests[0].detection is not None
    assert is_floor(image[:, :215])


@pytest.mark.parametrize("editor", [make_detecting_editor(), FakeEditor()], ids=["detector", "no detector"])
def test_detect_effects_covers_the_shadow_and_excludes_the_object(editor):
    photo, mask = make_floor_scene()
    masks = EditPipeline(editor).detect_effects(photo, mask)
    assert masks.effect_mask[SHADOW].all()
    assert not masks.effect_mask[mask > 0].any()
    assert masks.effect_mask.sum() < 3 * 15 * 25
    assert masks.combined_mask.equal(torch.maximum(masks.effect_mask, mask))


def test_detect_effects_with_an_empty_mask_gives_a_notice():
    masks = EditPipeline(make_detecting_editor()).detect_effects(make_floor_scene()[0], torch.zeros(64, 64))
    assert not masks.combined_mask.any()
    assert masks.notices[0].startswith("No mask")


def test_pixel_model_runs_its_detector_once_per_window_and_is_conditioned_on_it():
    backend = DiffusersBackend(Networks.from_weights(make_random_weights(PIXEL)).eval())
    detections = []
    inputs = []
    backend.networks.detector.register_forward_hook(lambda module, arguments, output: detections.append(output))
    backend.networks.unet.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    photo, mask = make_floor_scene()
    # The window spans this whole photo, so it cannot widen.
    result = EditPipeline.from_backend(backend).remove_object(photo[80:160, 80:160], mask[80:160, 80:160], steps=1)
    assert len(detections) == len(inputs) == 1
    assert torch.allclose(inputs[0][:1, -2:], detections[0].conditioning)
    assert (result.image == photo[80:160, 80:160])[result.effect_mask == 0].all()


def test_mask_inpainter_repaints_the_hole_and_a_deep_shadow_on_a_cleared_window():
    inpainter = MaskInpainter()
    image = EditPipeline(make_detecting_editor()).remove_object(*make_floor_scene(), inpainter=inpainter).image
    assert is_marker(image[100:140, 100:124])
    assert is_marker(image[SHADOW])
    assert is_floor(image[:, 160:])
    assert [request.task for request in inpainter.requests] == ["remove"]
    assert is_floor(inpainter.requests[0].image)


def test_mask_inpainter_leaves_a_faint_shadow_to_be_lifted():
    photo, mask = make_floor_scene()
    photo[SHADOW] = FLOOR - 0.04
    image = EditPipeline(make_detecting_editor()).remove_object(photo, mask, inpainter=MaskInpainter()).image
    assert is_marker(image[100:140, 100:124])
    assert is_floor(image[:, 132:])


def test_move_with_an_inpainter_carries_the_shadow():
    pipeline = EditPipeline(make_detecting_editor())
    image = pipeline.move_object(*make_floor_scene(), dx=200, inpainter=MaskInpainter(), new_effects="carried").image
    assert is_marker(image[100:140, 100:124])
    assert image[100:140, 300:324].equal(LETTERING)
    assert float(image[132, 338, 0]) == pytest.approx(0.35, abs=0.03)


def test_replace_with_an_inpainter_needs_neither_genie_nor_a_reference():
    photo, mask = make_floor_scene()
    inpainter = MaskInpainter()
    image = EditPipeline().replace_region(photo, mask, inpainter=inpainter).image
    assert is_marker(image[100:140, 100:124])
    assert image[:, 127:].equal(photo[:, 127:])
    assert [request.task for request in inpainter.requests] == ["replace"]


@dataclass
class ShiftingInpainter:
    """Returns the 160 px `empty` scene, shifted and recolored, as an instruction model would."""

    empty: torch.Tensor
    kind: str = "instruction"
    size: int = 160

    def predict(self, request, options, on_step):
        shifted = F.pad(self.empty.movedim(2, 0), (4, -4, -3, 3), mode="replicate").movedim(0, 2)
        return CropPrediction(shifted * 0.92 + 0.02, "latent")


def test_instruction_inpainter_is_registered_and_changes_only_the_object_and_its_effects():
    coarse = torch.rand(1, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    empty = FLOOR + 0.3 * F.interpolate(coarse, (160, 160), mode="bicubic")[0].movedim(0, 2).clamp(0, 1)
    photo = empty.clone()
    mask = torch.zeros(160, 160)
    mask[55:105, 60:85] = 1
    photo[mask > 0] = MARKER
    photo[90:105, 85:115] *= 0.5
    editor = make_detecting_editor()
    image = EditPipeline(editor).remove_object(photo, mask, inpainter=ShiftingInpainter(empty)).image
    assert not editor.requests
    assert (image - empty).square().sum() < 0.05 * (photo - empty).square().sum()
    assert image[:40].equal(photo[:40])
