"""What users connect to the edit nodes, and to Crop and Stitch, in this process."""

import comfy.model_management
import pytest
import torch
from comfy_extras.nodes_compositor import ImageCompositor
from comfy_extras.nodes_mask import composite
from crimedit import EditPipeline
from crimedit.backends.comfyui.loader import load_model
from crimedit.imaging.examples import load_example
from crimedit.models.serialization import save_weights
from crimedit.nodes.cropping import CrimEditCrop, CrimEditPlace, CrimEditStitch
from crimedit.nodes.editing import CrimEditEffectMask, CrimEditRemove, GenieReplace
from crimedit.nodes.loaders import CrimEditLoader, GenieLoader
from crimedit.nodes.placement import CrimEditInsert, CrimEditMove
from crimedit.nodes.sampling import CrimEditConditioning, CrimEditGuider
from tiny_models import PIXEL, make_random_weights, make_scene

RED = torch.tensor([0.9, 0.1, 0.1])
BACKGROUND, MASK, OTHER_MASK = (part[None] for part in make_scene(120, 160))  # MASK is rows 40:60, columns 20:40
IMAGE = torch.lerp(BACKGROUND, RED, MASK[..., None])
UNPAINTED_MASK = torch.zeros(1, 64, 64)
INSERTION = {"cutout": IMAGE, "cutout_mask": MASK, "x": 60, "y": 20}


@pytest.fixture(scope="module")
def models():
    with torch.inference_mode():
        return {
            "tiny": load_model(make_random_weights(PIXEL)),
            "bundled": CrimEditLoader.execute("bundled").args,
            "genie": GenieLoader.execute("bundled").args,
        }


@pytest.fixture
def run_node(models):
    def execute_node(node, weights="tiny", **inputs):
        model, vae = models["genie" if node is GenieReplace else weights]
        sampling = {} if node is CrimEditEffectMask else {"steps": 1}
        return node.execute(**{"model": model, "vae": vae, "image": IMAGE, **sampling, **inputs})

    return execute_node


def find_red_columns(image, row=50):
    return ((image[0, row, :, :3] - RED).abs().amax(1) < 0.02).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    "mask",
    [MASK[0], MASK[:, None], MASK.bool(), MASK.half(), MASK * 0.98, MASK + 0.03 * OTHER_MASK, MASK.clamp(min=18 / 255)],
    ids=["2d", "4d", "bool", "half", "faint", "ringing", "gray-background"],
)
def test_remove_gives_same_result_for_equivalent_masks(run_node, mask):
    assert torch.equal(run_node(CrimEditRemove, mask=mask)[0], run_node(CrimEditRemove, mask=MASK)[0])


def test_remove_rescales_mask_of_half_size(run_node):
    effect_mask = run_node(CrimEditRemove, mask=MASK[:, ::2, ::2])[1]
    assert (effect_mask[MASK > 0] == 1).all()


def test_remove_rejects_rotated_mask(run_node):
    with pytest.raises(ValueError, match=r"120×160.*160×120.*rotate"):
        run_node(CrimEditRemove, mask=MASK.mT)


def test_remove_rejects_inverted_mask_unless_mask_marks_says_so(run_node):
    with pytest.raises(ValueError, match="mask_marks"):
        run_node(CrimEditRemove, mask=1 - MASK)
    result = run_node(CrimEditRemove, mask=1 - MASK, mask_marks="background")[0]
    assert torch.equal(result, run_node(CrimEditRemove, mask=MASK)[0])


@pytest.mark.parametrize("size", [(333, 517), (7, 5)])
@pytest.mark.parametrize("region", [(slice(3), slice(3)), slice(3), slice(None)], ids=["corner", "strip", "all"])
def test_remove_edits_up_to_border_at_any_size(run_node, size, region):
    image = make_scene(*size)[0][None]
    mask = torch.zeros(1, *size)
    mask[0][region] = 1
    result, effect_mask = run_node(CrimEditRemove, image=image, mask=mask, mask_marks="object").args
    assert result.isfinite().all()
    assert (effect_mask[mask > 0] == 1).all()
    assert torch.equal(result[effect_mask == 0], image[effect_mask == 0])


def test_batch_items_are_independent_and_single_inputs_broadcast(run_node):
    output = run_node(CrimEditRemove, mask=torch.cat([OTHER_MASK, MASK * 0, MASK]))
    assert torch.equal(output[0][2:], run_node(CrimEditRemove, mask=MASK)[0])
    assert torch.equal(output[0][1:2], IMAGE)
    assert output.ui["text"][0].startswith("Item 2: No mask")
    assert len(run_node(CrimEditRemove, image=IMAGE.expand(4, -1, -1, -1), mask=MASK)[0]) == 4
    with pytest.raises(ValueError, match="image has 3, mask has 2"):
        run_node(CrimEditRemove, image=IMAGE.expand(3, -1, -1, -1), mask=MASK.expand(2, -1, -1))


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        (CrimEditRemove, {}),
        (CrimEditMove, {"dx": 10, "dy": 0}),
        (GenieReplace, {"reference": IMAGE}),
        (CrimEditEffectMask, {}),
    ],
)
def test_merge_masks_gives_one_result_for_all_objects(run_node, node, inputs):
    result = run_node(node, mask=torch.cat([MASK, OTHER_MASK]), merge_masks=True, **inputs)[0]
    assert torch.equal(result, run_node(node, mask=MASK + OTHER_MASK, **inputs)[0])


def test_merge_masks_joins_objects_of_background_masks(run_node):
    masks = torch.cat([MASK, OTHER_MASK])
    result = run_node(CrimEditRemove, mask=1 - masks, merge_masks=True, mask_marks="background")[0]
    assert torch.equal(result, run_node(CrimEditRemove, mask=MASK + OTHER_MASK)[0])


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        (CrimEditRemove, {"mask": MASK}),
        (CrimEditInsert, {**INSERTION, "y": 0}),
        (CrimEditMove, {"mask": MASK, "dx": 30, "dy": 0}),
        (GenieReplace, {"mask": MASK, "reference": IMAGE}),
    ],
)
def test_protected_pixels_never_change(run_node, node, inputs):
    protect = torch.zeros_like(MASK)
    protect[:, 50:] = 1
    result = run_node(node, protect=protect, **inputs)[0]
    assert torch.equal(result[:, 50:], IMAGE[:, 50:])
    assert not torch.equal(result, IMAGE)


def test_insert_accepts_alpha_or_mask_of_either_polarity(run_node):
    expected = run_node(CrimEditInsert, **INSERTION)[0]
    assert find_red_columns(expected, row=70) == list(range(80, 100))
    for wiring in ({"cutout": torch.cat([IMAGE, MASK[..., None]], 3), "cutout_mask": None}, {"cutout_mask": 1 - MASK}):
        assert torch.equal(run_node(CrimEditInsert, **INSERTION | wiring)[0], expected)


def test_insert_keeps_tightly_cropped_table_from_load_image(run_node):
    alpha = torch.zeros(1, 30, 40)
    alpha[:, :8] = 1
    alpha[:, :, :5] = 1
    alpha[:, :, -5:] = 1
    result = run_node(CrimEditInsert, cutout=alpha[..., None] * RED, cutout_mask=1 - alpha, x=100, y=70)[0]
    assert find_red_columns(result, row=90) == [*range(100, 105), *range(135, 140)]


@pytest.mark.parametrize("node", [CrimEditInsert, CrimEditPlace])
def test_transparent_cutout_without_its_mask_gives_notice(run_node, node):
    inputs = {"cutout": IMAGE * MASK[..., None], "x": 0, "y": 0}
    output = run_node(node, **inputs) if node is CrimEditInsert else node.execute(image=IMAGE, **inputs)
    assert "connect Load Image's MASK" in output.ui["text"][0]


def test_move_on_transparent_photo_moves_alpha(run_node):
    result = run_node(CrimEditMove, image=torch.cat([IMAGE, MASK[..., None]], 3), mask=MASK, dx=80, dy=0)[0]
    assert result[0, 42:58, 22:38, 3].max() < 0.01
    assert result[0, 40:60, 100:120, 3].min() == 1
    assert find_red_columns(result)[-20:] == list(range(100, 120))


def test_effects_darkens_shadow_and_keeps_object(run_node):
    weak, strong = (run_node(CrimEditInsert, "bundled", effects=scale, **INSERTION)[0] for scale in (0, 2.5))
    assert strong.mean() < weak.mean()
    assert torch.equal(strong[0, 60:80, 80:100], IMAGE[0, 40:60, 20:40])


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        (CrimEditInsert, {**INSERTION, "new_effects": "painted"}),
        (CrimEditInsert, {**INSERTION, "shadow_angle": 90, "reflection": 0.5}),
        (CrimEditInsert, {**INSERTION, "image": torch.zeros(1, 120, 160, 4)}),
        (CrimEditMove, {"mask": MASK, "dx": 70, "dy": 10}),
    ],
    ids=["painted", "insert-with-controls", "transparent-backdrop", "move"],
)
def test_layer_outputs_recombine_in_host_nodes(run_node, node, inputs, monkeypatch, tmp_path):
    monkeypatch.setattr("folder_paths.temp_directory", str(tmp_path))
    result, _, base, layer, opacity, (document,) = run_node(node, **inputs).args
    if result.shape[3] == 3:
        recombined = composite(base.movedim(-1, 1).clone(), layer.movedim(-1, 1), 0, 0, opacity, 1).movedim(1, -1)
        torch.testing.assert_close(recombined, result, atol=1e-5, rtol=0)
    names = [layer["name"] for layer in document["layers"]]
    assert (names[0], *names[-2:]) == ("background", "shadow", "object")
    flattened = ImageCompositor.PREPARE_CLASS_CLONE(None).execute(document)[0]
    visibility = result[..., 3:] if result.shape[3] == 4 else 1
    torch.testing.assert_close(flattened * visibility, result * visibility, atol=2 / 255, rtol=0)


def test_insert_directs_shadow_and_reports_controls(run_node):
    inputs = {**INSERTION, "image": torch.ones_like(IMAGE), "x": 0, "y": 0, "fit": 0.3, "anchor": "center"}
    for angle, is_darker_on_right in ((90, True), (270, False)):
        output = run_node(CrimEditInsert, **inputs, shadow_angle=angle, shadow_length=1, reflection=-1)
        columns = find_red_columns(output[0], row=60)
        assert (columns[0], columns[-1]) == pytest.approx((62, 97), abs=1)
        assert bool(output[0][:, :, 100:].mean() < output[0][:, :, :60].mean()) == is_darker_on_right
        (controls,) = output.ui["lighting"]
        assert controls["shadow_angle"] == angle
        assert 0 <= controls["reflection"] <= 1


def test_move_by_zero_a_little_and_out_of_frame(run_node):
    def move_by(dx, **inputs):
        return run_node(CrimEditMove, "bundled", mask=MASK, dx=dx, dy=0, **inputs)[0]

    assert torch.equal(move_by(0), IMAGE)
    assert find_red_columns(move_by(10)) == list(range(30, 50))
    assert find_red_columns(move_by(-30)) == list(range(10))
    assert torch.equal(move_by(-500), run_node(CrimEditRemove, "bundled", mask=MASK)[0])
    with pytest.raises(ValueError, match="pixels are missing"):
        move_by(10, image=IMAGE * (1 - MASK[..., None]))


def test_replace_changes_only_mask_and_rejects_empty_reference(run_node):
    reference = make_scene(30, 70)[0][None].half()
    result = run_node(GenieReplace, mask=MASK, reference=reference, reference_mask=UNPAINTED_MASK)[0]
    is_near_mask = torch.nn.functional.max_pool2d(MASK, 13, 1, 6) > 0
    assert torch.equal(result[~is_near_mask], IMAGE[~is_near_mask])
    assert find_red_columns(result) == []
    with pytest.raises(ValueError, match="fully masked"):
        run_node(GenieReplace, mask=MASK, reference=IMAGE, reference_mask=torch.ones_like(MASK))


@pytest.mark.parametrize("edit_name", ["remove", "insert", "move", "replace", "swap", "material", "effect_mask"])
def test_nodes_match_python_api(run_node, tmp_path, edit_name):
    image, mask = (tensor[::4, ::4] for tensor in load_example("fig"))
    cutout, cutout_mask = (tensor[::4, ::4] for tensor in load_example("pail"))
    node, method_name, inputs = {
        "remove": (CrimEditRemove, "remove_object", {"mask": mask, "guidance": 0.5, "steps": 2, "seed": 3}),
        "insert": (
            CrimEditInsert,
            "insert_object",
            {
                "cutout": cutout,
                "cutout_mask": cutout_mask,
                "x": 20,
                "y": 90,
                "flip": True,
                "harmonize": 0.5,
                "steps": 2,
            },
        ),
        "move": (
            CrimEditMove,
            "move_object",
            {"mask": mask, "dx": 30, "dy": -9, "scale": 0.8, "effects": 2, "steps": 1},
        ),
        "replace": (GenieReplace, "replace_region", {"mask": mask, "reference": cutout, "cfg": 2, "steps": 2}),
        "swap": (
            GenieReplace,
            "replace_region",
            {"mask": mask, "reference": cutout, "reference_mask": cutout_mask, "alignment": "object", "steps": 1},
        ),
        "material": (
            GenieReplace,
            "replace_region",
            {"mask": mask, "reference": cutout, "material_scale": 0.5, "steps": 1},
        ),
        "effect_mask": (CrimEditEffectMask, "detect_effects", {"mask": mask}),
    }[edit_name]
    save_weights(make_random_weights(PIXEL), tmp_path / "tiny.safetensors")
    pipeline = EditPipeline.from_pretrained(
        None if node is GenieReplace else tmp_path / "tiny.safetensors", device="cpu"
    )
    expected = getattr(pipeline, method_name)(image, **inputs)
    batches = {name: value[None] if torch.is_tensor(value) else value for name, value in inputs.items()}
    output = run_node(node, image=image[None], **batches)
    if node is CrimEditEffectMask:
        expected_outputs = (expected.effect_mask, expected.combined_mask)
    else:
        expected_outputs = (expected.image,)
        assert not torch.equal(expected.image, image)
    for actual, expected_output in zip(output.args, expected_outputs, strict=False):
        torch.testing.assert_close(actual[0], expected_output, atol=1 / 255, rtol=0)


def test_outputs_are_on_intermediate_device(run_node, models, monkeypatch):
    model, vae = models["tiny"]
    removal, insertion, _ = CrimEditConditioning.execute(model, vae, IMAGE, remove_mask=MASK).args
    windows, crops, *_ = CrimEditCrop.execute(IMAGE, mask=MASK, size=64).args
    # The meta device stands in for the GPU that --gpu-only selects. It holds no values, so no model can run.
    monkeypatch.setattr(comfy.model_management, "intermediate_device", lambda: torch.device("meta"))
    tensors = [
        *run_node(CrimEditRemove, mask=UNPAINTED_MASK).args,
        *run_node(CrimEditInsert, **INSERTION | {"image": torch.ones_like(IMAGE)}).args[:5],
        *CrimEditPlace.execute(IMAGE, x=5, y=5, mask=MASK).args,
        *CrimEditCrop.execute(IMAGE, mask=MASK, size=64)[1],
        *CrimEditStitch.execute([windows], crops).args,
        CrimEditGuider.execute(model, removal, insertion, remove_mask=MASK)[1],
    ]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


def crop_two_distant_blobs():
    image = make_scene(900, 1300)[0][None]
    mask = torch.zeros(1, 900, 1300)
    mask[0, 10:30, 10:30] = 1
    mask[0, -30:-10, -30:-10] = 1
    windows, crops, *_ = CrimEditCrop.execute(image, size=128, mask=mask).args
    return image, windows, crops


def test_stitch_of_unchanged_crops_returns_photo():
    image, windows, crops = crop_two_distant_blobs()
    assert [crop.shape for crop in crops] == [(1, 128, 128, 3)] * 2
    torch.testing.assert_close(CrimEditStitch.execute([windows], crops)[0], image, atol=2e-3, rtol=0)
    assert len(CrimEditStitch.execute([windows], [torch.cat(crops)])[0]) == 1
    with pytest.raises(ValueError, match=r"2 windows were cropped, but image has batches of \[1\]"):
        CrimEditStitch.execute([windows], crops[:1])


def test_stitch_gives_one_photo_per_variant_of_several_windows():
    _, windows, crops = crop_two_distant_blobs()
    variants = [crops, [crop.flip(3) for crop in crops], [1 - crop for crop in crops]]
    batches = [torch.cat(window_variants) for window_variants in zip(*variants, strict=True)]
    expected = torch.cat([CrimEditStitch.execute([windows], variant)[0] for variant in variants])
    assert torch.equal(CrimEditStitch.execute([windows], batches)[0], expected)


def test_place_copies_masked_object_exactly():
    pasted, mask = CrimEditPlace.execute(IMAGE, x=50, y=-7, mask=MASK).args
    assert torch.equal(mask, MASK.roll((-7, 50), (1, 2)))
    assert torch.equal(pasted, torch.where(mask[..., None] > 0, IMAGE.roll((-7, 50), (1, 2)), IMAGE))


def test_later_window_does_not_restore_earlier_shadow():
    floor = torch.full((1, 200, 400, 3), 0.7)

    def render_objects(*left_edges):
        image = floor.clone()
        for left in left_edges:
            image[0, 110:125, left : left + 65] *= 0.6
            image[0, 80:120, left : left + 30] = 0.1
        return image

    image = render_objects(150, 220)
    windows, *_ = CrimEditCrop.execute(image, size=128, mask=(image[..., 0] == 0.1).float()).args
    predictions = [
        window.cut(render_objects(220 if window.subject.left == 150 else 150)[0])[None]
        for window in windows.plans[0].windows
    ]
    assert len(predictions) == 2
    assert (CrimEditStitch.execute([windows], predictions)[0] - floor).abs().max() < 0.1  # the shadows' depth is 0.28
