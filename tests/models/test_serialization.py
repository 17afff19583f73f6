"""Weight files: round trips, int8 storage, and errors that name the file and the cause."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.serialization import (
    BUNDLED_WEIGHTS,
    Weights,
    config_from_dict,
    config_to_dict,
    load_weights,
    read_model_config,
    save_weights,
)
from safetensors.torch import load_file, save_file
from tiny_models import PATCH, PIXEL, SD15_GENIE, SDXL, make_random_weights

CONFIGS = {"sdxl": SDXL, "genie": SD15_GENIE, "pixel": PIXEL, "patch": PATCH}


def get_metadata(config):
    return json.loads(json.dumps(config_to_dict(config)))


def write_metadata(path, metadata, tensors=None):
    save_file(tensors or {"unet.weight": torch.zeros(1)}, path, {"crimedit": json.dumps(metadata)})
    return path


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_round_trip_under_any_file_name(tmp_path, config):
    weights = make_random_weights(config)
    save_weights(weights, tmp_path / "anything.bin")
    loaded = load_weights(tmp_path / "anything.bin")
    assert loaded.config == config
    torch.testing.assert_close(loaded.tensors, weights.tensors, atol=0, rtol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["anything.bin"]


def test_metadata_uses_documented_keys():
    metadata = get_metadata(PATCH)
    assert list(metadata) == ["format", "architecture", "unet", "recipe", "vae", "genie", "depth"]
    assert (metadata["format"], metadata["architecture"]) == (5, "patch_unet")
    assert {"hole", "guided", "cell_mask", "guide_inserted_object"} < metadata["recipe"].keys()
    assert {"patch", "geometry", "light", "skip", "mirrored", "retouched"} < metadata["unet"].keys()


def test_quantization_error_is_half_a_step_of_each_row(tmp_path):
    tensors = make_random_weights(PIXEL).tensors
    key = "detector.transformer.blocks.0.expand.weight"
    tensors[key] = tensors[key] * torch.logspace(-3, 1, len(tensors[key]))[:, None]
    tensors[key][5] = 0
    save_weights(Weights(PIXEL, tensors), tmp_path / "int8", quantize=True)
    stored = load_file(tmp_path / "int8")
    assert stored[key].dtype == torch.int8
    assert stored["detector.backbone.position_embedding"].dtype == torch.float32
    loaded = load_weights(tmp_path / "int8").tensors
    assert loaded.keys() == tensors.keys()
    assert ((loaded[key] - tensors[key]).abs().amax(1) <= tensors[key].abs().amax(1) / 253).all()
    assert torch.equal(loaded["unet.input_conv.weight"], tensors["unet.input_conv.weight"])


def test_int8_tensor_without_scales_is_refused(tmp_path):
    tensors = {"unet.weight": torch.zeros(2, 2, dtype=torch.int8)}
    with pytest.raises(ValueError, match=r"odd has invalid tensors: unet\.weight is torch\.int8"):
        load_weights(write_metadata(tmp_path / "odd", get_metadata(PIXEL), tensors))


def test_bundled_files_are_complete_and_within_size_limit():
    assert sum(path.stat().st_size for path in BUNDLED_WEIGHTS.values()) <= 48 * 2**20
    for kind, path in BUNDLED_WEIGHTS.items():
        assert Networks.from_weights(load_weights(path, kind)).config.kind == kind


def test_unusable_files_are_refused_by_name(tmp_path):
    metadata = get_metadata(SDXL)
    content = write_metadata(tmp_path / "incomplete", metadata).read_bytes()
    (tmp_path / "truncated").write_bytes(content[:-1])
    (tmp_path / "empty").touch()
    (tmp_path / "page").write_text("<!DOCTYPE html><title>Sign in</title>")
    (tmp_path / "list").write_bytes((2).to_bytes(8, "little") + b"[]")
    (tmp_path / "directory").mkdir()
    save_file({"weight": torch.zeros(1)}, tmp_path / "foreign")
    write_metadata(tmp_path / "genie", get_metadata(SD15_GENIE))
    write_metadata(tmp_path / "newer", metadata | {"format": 99})
    write_metadata(tmp_path / "architecture", metadata | {"architecture": "dit"})
    write_metadata(tmp_path / "null", None)
    expected_messages = {
        "missing": "no weight file",
        "directory": "no weight file",
        "truncated": "not a whole safetensors",
        "empty": "not a whole safetensors",
        "page": "not a whole safetensors",
        "list": "not a whole safetensors",
        "foreign": "no recipe",
        "genie": "holds GENIE weights",
        "newer": "format 99.*Update the pack",
        "architecture": "'dit'.*Update the pack",
        "null": "must be an object",
        "incomplete": r"missing keys \(2\): tasks, vae",
    }
    for name, message in expected_messages.items():
        with pytest.raises(ValueError, match=message) as error:
            load_weights(tmp_path / name, "CrimEdit")
        assert str(tmp_path / name) in str(error.value)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        (None, "unet", None, "unet must be an object, got None"),
        (None, "recipe", None, "recipe must be an object, got None"),
        (None, "vae", [], r"vae must be an object, got \[\]"),
        ("unet", "widths", [], "widths must have 1 to 8 entries"),
        ("unet", "layers", 10**9, r"layers must be in \[1, 64\]"),
        ("recipe", "size", "64", "recipe.size must be of type int, got '64'"),
        ("recipe", "size", 60, "size must be a multiple of 8"),
        ("recipe", "sigmas", [1.0, 2.0], "decreasing"),
        ("recipe", "noise_scale", float("nan"), "finite"),
        ("recipe", "scales", {"paint": 1}, "recipe.scales must be one of"),
        ("recipe", "colour", 1, "unknown key 'colour'"),
    ],
)
def test_invalid_metadata_names_file_and_key(tmp_path, version, section, key, value, message):
    metadata = get_metadata(SDXL) | {"format": version}
    (metadata[section] if section else metadata)[key] = value
    with pytest.raises(ValueError, match=f"odd has invalid metadata: .*{message}"):
        read_model_config(write_metadata(tmp_path / "odd", metadata))


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_mutated_metadata_gives_a_config_or_a_value_error(config):
    rng = random.Random(0)
    values = [None, True, 0, -1, 1.5, 10**30, "", "64", [], [None], [[1]], {}, {"size": []}]
    original = get_metadata(config)
    refused_count = 0
    for _ in range(300):
        metadata = copy.deepcopy(original) | {"format": rng.choice([4, 5])}
        section = metadata
        key = rng.choice(list(section))
        while isinstance(section[key], dict) and rng.random() < 0.85:
            section = section[key]
            key = rng.choice(list(section))
        section[key] = rng.choice(values)
        try:
            decoded = config_from_dict(metadata)
        except ValueError:
            refused_count += 1
        else:
            assert config_from_dict(get_metadata(decoded)) == decoded
    assert 200 < refused_count < 300


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_reading_config_does_not_map_the_file(tmp_path):
    data_size = 5 * 2**30
    entry = {"dtype": "U8", "shape": [data_size], "data_offsets": [0, data_size]}
    header = json.dumps({"__metadata__": {"crimedit": json.dumps(get_metadata(SDXL))}, "unet.weight": entry}).encode()
    with (tmp_path / "sparse").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + data_size)
    import resource

    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30, original_limits[1]))
    try:
        config = read_model_config(tmp_path / "sparse")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)
    assert config == SDXL


def test_pixel_unet_runs_without_slow_imports(tmp_path):
    save_weights(make_random_weights(PIXEL), tmp_path / "pixel", quantize=True)
    script = """
import pathlib, sys, torch
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.pipelines.editors import CrimEditEditor
from crimedit.pipelines.types import CropRequest, EditOptions
backend = DiffusersBackend.from_file(pathlib.Path("pixel"), device=torch.device("cpu"))
request = CropRequest(task="remove", image=torch.rand(64, 64, 3), remove_mask=torch.eye(64))
CrimEditEditor(backend).predict(request, EditOptions(), lambda *_: None)
print(sorted({"diffusers", "transformers", "huggingface_hub", "torch._dynamo", "sympy"} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[]"
