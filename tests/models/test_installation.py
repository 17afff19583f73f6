"""`crimedit weights`, on narrow upstream files in directories and on a loopback hub."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import torch
from crimedit.backends.diffusers.stable_diffusion import DiffusersValidator
from crimedit.cli.main import main
from crimedit.models.pretrained.install import InstallPlan
from crimedit.models.pretrained.registry import PRETRAINED_MODELS
from crimedit.models.serialization import load_weights
from hub_server import serve_hub
from PIL import Image
from upstream_checkpoints import (
    NARROW_SPECS,
    get_converted_weights,
    make_state_dicts,
    save_upstream_file,
    write_upstream_files,
)
from upstream_values import make_images


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """A directory with every model's files, and their paths by model and role."""
    root = tmp_path_factory.mktemp("upstream")
    return root, {name: write_upstream_files(name, root) for name in PRETRAINED_MODELS}


@pytest.fixture(autouse=True)
def hub(upstream, monkeypatch):
    with serve_hub(upstream[0], monkeypatch) as state:
        yield state


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    for name, spec in NARROW_SPECS.items():
        monkeypatch.setitem(PRETRAINED_MODELS, name, spec)
    monkeypatch.setenv("CRIMEDIT_WEIGHTS", str(tmp_path / "weights"))
    return tmp_path / "weights"


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def list_files(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")


@pytest.mark.parametrize("name", PRETRAINED_MODELS)
def test_convert_finds_a_model_among_the_others(name, upstream, directory, hub):
    assert run_command("weights", "convert", upstream[0], "--family", name, "--float32") == 0
    weights = load_weights(directory / f"{name}.safetensors")
    assert weights.config == NARROW_SPECS[name].config
    assert all(torch.equal(tensor, get_converted_weights(name).tensors[key]) for key, tensor in weights.tensors.items())
    assert not hub.downloads


def test_get_then_list_then_edit(directory, hub, tmp_path, capsys, caplog):
    photo, _, mask = make_images(64)
    Image.fromarray(photo).save(tmp_path / "photo.png")
    Image.fromarray(mask).save(tmp_path / "mask.png")
    edit = ("remove", tmp_path / "photo.png", tmp_path / "mask.png", "-o", tmp_path / "out.png")
    assert run_command(*edit, "--weights", "osor") == 1
    assert "crimedit weights get osor" in capsys.readouterr().err
    assert not hub.downloads

    assert run_command("weights", "get", "osor") == run_command("weights", "get", "osor") == 0
    assert "10.1 GB" in caplog.text and "RAIL++-M" in caplog.text
    assert len(hub.downloads) == 5
    assert list_files(directory) == ["osor.safetensors"]
    assert load_weights(directory / "osor.safetensors").tensors["unet.conv_in.weight"].dtype == torch.float16
    assert run_command("weights", "list") == 0
    listing = capsys.readouterr().out
    assert "osor (installed)" in listing and "rorem (6.9 GB" in listing

    caplog.clear()
    assert run_command(*edit, "--weights", "osor") == 0
    assert "bundled" not in caplog.text
    assert run_command(*edit) == 0
    assert caplog.text.count("crimedit weights get osor") == 1


def test_genie_needs_the_users_file_and_downloads_the_rest_only_when_asked(upstream, hub, directory, capsys):
    checkpoint = upstream[1]["genie"]["checkpoint"]
    assert run_command("weights", "get", "genie") == 1
    assert "drive.google.com" in capsys.readouterr().err
    assert run_command("weights", "convert", checkpoint) == 1
    assert f"crimedit weights get genie --from {checkpoint}" in capsys.readouterr().err
    assert not hub.downloads
    assert run_command("weights", "get", "genie", "--from", checkpoint) == 0
    assert list_files(directory) == ["genie.safetensors"]


def test_concurrent_installs_both_succeed_with_one_download(directory, hub):
    plan = InstallPlan.create(NARROW_SPECS["sd15-start"])
    with ThreadPoolExecutor(2) as executor:
        paths = list(executor.map(plan.execute, [directory] * 2, [DiffusersValidator()] * 2))
    assert paths == [directory / "sd15-start.safetensors"] * 2
    assert len(hub.downloads) == len(plan.missing)
    assert list_files(directory) == ["sd15-start.safetensors"]


def test_only_a_rejected_download_is_fetched_again(directory, hub, capsys):
    hub.overrides["sdxlinpainting_phase2.pth"] = b"<!DOCTYPE html><title>Sign in</title>"
    assert run_command("weights", "get", "osor") == 1
    assert "web page" in capsys.readouterr().err
    assert len(list_files(directory)) == 4
    hub.overrides.clear()
    assert run_command("weights", "get", "osor") == 0
    assert len(hub.downloads) == 6


def test_downloads_survive_an_invalid_local_checkpoint(upstream, tmp_path, hub, capsys):
    tensors = make_state_dicts("genie")["checkpoint"].tensors
    del tensors["module.stn.fc_loc.2.bias"]
    save_upstream_file(tensors, tmp_path / "incomplete.pt")
    assert run_command("weights", "get", "genie", "--from", tmp_path / "incomplete.pt") == 1
    assert "incomplete.pt" in capsys.readouterr().err
    assert run_command("weights", "get", "genie", "--from", upstream[1]["genie"]["checkpoint"]) == 0
    assert len(hub.downloads) == 4


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda files, path: path.write_bytes(files["osor"]["lora"].read_bytes()[:-999]), "truncated"),
        (lambda files, path: path.write_bytes(files["osor"]["unet"].read_bytes()[:-999]), "truncated"),
        (lambda files, path: path.write_text("\n<html>Google Drive can't scan this file</html>"), "web page"),
        (lambda files, path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda files, path: path.touch(), "neither"),
        (lambda files, path: torch.save({"module": Fraction(1, 3)}, path), "more than tensors"),
        (lambda files, path: torch.save({"weight": torch.ones(1)}, path), "not a checkpoint of genie. Check"),
        (lambda files, path: path.write_bytes(files["osor"]["lora"].read_bytes()), "looks like one of osor"),
        (lambda files, path: None, "no file or directory"),
    ],
)
def test_a_bad_file_is_refused_before_any_download(write_file, message, upstream, tmp_path, directory, hub, capsys):
    write_file(upstream[1], tmp_path / "file")
    assert run_command("weights", "get", "genie", "--from", tmp_path / "file") == 1
    assert message in capsys.readouterr().err
    assert not directory.exists() and not hub.downloads


def test_ambiguous_checkpoint_is_not_guessed(upstream, capsys):
    root, files = upstream
    assert run_command("weights", "convert", files["rorem"]["unet"]) == 1
    assert "rorem or sdxl-inpainting" in capsys.readouterr().err
    assert InstallPlan.create(NARROW_SPECS["rorem"], [root / "stable-diffusion-xl-1.0-inpainting-0.1"]).found == {}
    assert run_command("weights", "convert", root / "RORem") == 0


def test_an_unknown_name_lists_the_names(capsys):
    assert run_command("weights", "get", "crimedit") == 1
    assert "osor, rorem" in capsys.readouterr().err
