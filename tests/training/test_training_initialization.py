"""Which parameters train, how new modules are initialized, the paper preset's inference settings, and export."""

from dataclasses import replace

import pytest
import tiny_models
import torch
import transformers
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.config import DepthConfig, VitConfig
from crimedit.models.noise_schedule import SIGMAS
from crimedit.models.serialization import Weights, load_weights
from crimedit.pipelines.editors import GenieEditor, create_guidance
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.training import initialization
from crimedit.training.export import export_weights
from crimedit.training.initialization import cast_parameters
from tiny_models import make_scene
from torch.utils.data import default_collate
from training_helpers import SD15_GENIE, SDXL, load_checkpoint, make_experiment, run_training, save_initial_weights

PAPER_OPTIONS = "--data scenes --preset paper"
MIMICBRUSH = replace(
    SD15_GENIE,
    unet=replace(SD15_GENIE.unet, in_channels=13),
    inference=replace(SD15_GENIE.inference, mask_fill_value=0.0, mask_downsample_mode="corner"),
    genie=replace(SD15_GENIE.genie, sam=False, arsm=False, paf=False),
    vae=tiny_models.VAE_CONFIG,
    depth=DepthConfig(
        encoder=VitConfig(size=28, patch=14, width=32, layers=4, heads=2, hidden=64),
        widths=(8, 8, 8, 8),
        features=8,
        grid=4,
    ),
)


def test_weights_from_the_paper_preset_sample_with_eq_6_and_eq_4(tmp_path):
    weights_path = run_training("crimedit", tmp_path / "run", PAPER_OPTIONS, init=save_initial_weights(tmp_path, SDXL))
    remove_mask, insert_mask = torch.zeros(2, 1, 1, 1, 3)
    remove_mask[..., 0] = 1
    insert_mask[..., 2] = 1
    guidance = create_guidance(load_weights(weights_path).config, remove_mask, insert_mask, EditOptions())
    # W is w = 1.5 for removal and −(1 + w) for insertion. The unmasked middle pixel switches task with time.
    assert guidance.get_weights(float(SIGMAS[901]), (1, 3)).matrix.flatten().tolist() == [1.5, 1.5, -2.5]
    assert guidance.get_weights(float(SIGMAS[101]), (1, 3)).matrix.flatten().tolist() == [1.5, -2.5, -2.5]


@pytest.mark.parametrize("config", [tiny_models.PIXEL, tiny_models.PATCH], ids=["pixel", "legacy"])
def test_pixel_space_initial_weights_keep_their_architecture_and_inference_settings(config, tmp_path):
    model = make_experiment("crimedit", tmp_path, init=save_initial_weights(tmp_path, config)).model_config
    assert model.unet == config.unet
    assert model.inference == replace(config.inference, size=32, origin=model.inference.origin)


def test_run_from_scratch_loads_a_frozen_pretrained_backbone(tmp_path, monkeypatch):
    dinov2_config = transformers.Dinov2Config(
        hidden_size=64, num_hidden_layers=3, num_attention_heads=1, image_size=518
    )
    dinov2 = transformers.Dinov2Model(dinov2_config)
    dinov2.save_pretrained(tmp_path)
    monkeypatch.setattr(initialization, "hf_hub_download", lambda repository, name: tmp_path / name)
    backbone = initialization.create_random_networks(tiny_models.PIXEL).detector.backbone
    assert torch.equal(backbone.patch_embedding.weight, dinov2.embeddings.patch_embeddings.projection.weight)
    assert not any(parameter.requires_grad for parameter in backbone.parameters())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"unet"}),
        ("--train target reference", {"unet", "reference_unet"}),
        ("--train adapter", {"reference_encoder.projection"}),
    ],
)
def test_train_option_selects_the_networks_of_table_3(options, expected, tmp_path):
    init = save_initial_weights(tmp_path, SD15_GENIE)
    initial = load_weights(init).tensors
    trained = load_weights(run_training("genie", tmp_path / "run", f"{PAPER_OPTIONS} --lr 1e-2 {options}", init=init))
    changed_keys = [key for key, tensor in trained.tensors.items() if not torch.equal(tensor, initial[key].to(tensor))]
    changed_parts = {
        ".".join(key.split(".")[: 2 if key.startswith("reference_encoder") else 1]) for key in changed_keys
    }
    assert changed_parts == expected | {"fusion", "reference_encoder.sam"}


@pytest.mark.parametrize("shape_control", [False, True])
def test_new_genie_modules_initially_reproduce_mimicbrush(shape_control, tmp_path):
    init = save_initial_weights(tmp_path, MIMICBRUSH)
    networks, _ = make_experiment("genie", tmp_path, f"{PAPER_OPTIONS} --size 64", init=init).build_networks()
    assert networks.config.genie == SD15_GENIE.genie
    baseline = Networks.from_weights(load_weights(init))
    inference = replace(networks.config.inference, mask_fill_value=0.0, mask_downsample_mode="corner")
    baseline.config = replace(baseline.config, inference=inference)

    image, mask, _ = make_scene()
    request = CropRequest(task="replace", image=image, remove_mask=mask, reference=make_scene(seed=1)[0])
    options = EditOptions(steps=2, shape_control=shape_control)
    actual, expected = (
        GenieEditor(DiffusersBackend(model)).predict(request, options, lambda done, total: None).image
        for model in (networks, baseline)
    )
    assert expected.std() > 0.02
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_model_with_depth_channels_trains_all_new_modules(tmp_path):
    init = save_initial_weights(tmp_path, MIMICBRUSH)
    options = f"{PAPER_OPTIONS} --shape-control --dropout 0"
    trained = load_weights(run_training("genie", tmp_path / "run", options, init=init))
    torch.testing.assert_close(trained.get_part("depth"), load_weights(init).get_part("depth"), rtol=0, atol=0)
    moments = load_checkpoint(tmp_path / "run")["optimizer"]
    for module in (".sam.localization", ".arsm.spatial_convs.0", ".appearance.", ".mix"):
        assert any(state["exp_avg"].any() for name, state in moments.items() if module in name), module
    assert trained.config.inference.shape_control


@pytest.mark.parametrize(("modules", "has_sam", "has_fusion"), [("sam", False, True), ("arsm paf", True, False)])
def test_without_option_omits_the_modules_of_table_2(modules, has_sam, has_fusion, tmp_path):
    init = save_initial_weights(tmp_path, SD15_GENIE)
    _, weights = make_experiment("genie", tmp_path, f"{PAPER_OPTIONS} --without {modules}", init=init).build_networks()
    assert bool(weights.get_part("reference_encoder.sam")) == has_sam
    assert bool(weights.get_part("fusion")) == has_fusion


def test_gradient_checkpointing_changes_no_gradient(tmp_path):
    init = save_initial_weights(tmp_path, SD15_GENIE)
    gradients = []
    for flag, is_enabled in (("--gradient-checkpointing", True), ("--no-gradient-checkpointing", False)):
        experiment = make_experiment("genie", tmp_path, f"{PAPER_OPTIONS} --train target reference {flag}", init=init)
        networks = cast_parameters(experiment.build_networks()[0])
        assert networks.unet.is_gradient_checkpointing == is_enabled
        experiment.build_loss(networks)(default_collate([experiment.build_examples()[0]])).backward()
        gradients.append([parameter.grad for parameter in networks.parameters() if parameter.requires_grad])
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_merged_lora_predicts_like_its_adapters(tmp_path):
    init = save_initial_weights(tmp_path, SDXL)
    networks, initial = make_experiment("crimedit", tmp_path, "--data scenes --preset lora", init=init).build_networks()
    trained = {name: value.data for name, value in cast_parameters(networks).named_parameters() if value.requires_grad}
    assert all(".lora_" in name for name in trained)
    for tensor in trained.values():
        tensor.normal_(0, 0.04)
    x = torch.randn(1, 9, 8, 8)
    adapted, merged, unchanged = (
        model.run_denoiser(x, torch.tensor([500]), *model.get_task_embeddings(["insert"])).prediction
        for model in (networks, Networks.from_weights(export_weights(initial, trained)), Networks.from_weights(initial))
    )
    assert (adapted - merged).abs().max() < 0.02 * (adapted - unchanged).abs().max()


def test_export_keeps_float32_where_float16_would_overflow():
    tensors = {"unet.small": torch.ones(2), "unet.large": torch.tensor([1, -1e5]), "vae.small": torch.ones(2)}
    exported = export_weights(Weights(SDXL, tensors), {}).tensors
    assert [tensor.dtype for tensor in exported.values()] == [torch.float16, torch.float32, torch.float32]
    with pytest.raises(ValueError, match=r"unet\.small is not finite"):
        export_weights(Weights(SDXL, tensors), {"unet.small": torch.tensor([0, torch.nan])})


def test_incompatible_initial_weights_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="works on latents, and this preset on pixels"):
        run_training("crimedit", tmp_path / "run", init=save_initial_weights(tmp_path, SDXL))
    removal_only = replace(SDXL, inference=replace(SDXL.inference, scales={"remove": 0.0}))
    with pytest.raises(SystemExit, match="can only remove"):
        run_training("crimedit", tmp_path / "run", PAPER_OPTIONS, init=save_initial_weights(tmp_path, removal_only))
    assert not (tmp_path / "run").exists()
