"""Whole runs: their outputs, resuming, multiple processes, the time budget, and errors."""

import itertools
import json
import logging
import os
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import dataset_fixtures
import pytest
import tiny_models
import torch
import training_helpers
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.serialization import load_weights
from crimedit.training import loop, train_crimedit
from crimedit.training.losses import DenoisingLoss
from crimedit.training.presets import CRIMEDIT_PRESETS, GENIE_PRESETS
from crimedit.training.schedule import Schedule
from crimedit.training.trainer import Trainer
from safetensors.torch import load_file
from training_helpers import (
    SD15_GENIE,
    SDXL,
    assert_runs_match,
    load_checkpoint,
    make_argv,
    make_experiment,
    read_scalars,
    run_training,
    save_initial_weights,
)

SUBPROCESS_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
FIXTURE_PATH = Path(__file__).parents[1] / "fixtures" / "runs-by-0.5.0.tar.xz"
# Runs train_crimedit as on a machine that lacks the libraries which the base preset must not need.
MINIMAL_ENVIRONMENT_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["diffusers", "transformers", "peft", "pyvips", "kornia"]))
from crimedit.training.train_crimedit import main
main()
"""


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def interrupt_before_step(monkeypatch, step):
    run_step = Trainer.run_step

    def run_step_or_interrupt(trainer, *arguments):
        if trainer.step + 1 == step:
            raise KeyboardInterrupt
        return run_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "run_step", run_step_or_interrupt)


@pytest.mark.parametrize("script", ["crimedit", "genie"])
def test_run_writes_weights_logs_and_previews_and_can_be_fine_tuned(script, tmp_path, pixel_weights_path, caplog):
    init = pixel_weights_path if script == "crimedit" else None
    weights_path = run_training(script, tmp_path / "first", "--previews 3 --save-every 1", init=init)
    assert "step 2 (100%)" in caplog.text and "examples/s" in caplog.text
    assert list(read_scalars(tmp_path / "first", "loss")) == [1, 2]
    assert len(list((tmp_path / "first" / "previews").iterdir())) == 2

    first = load_weights(weights_path)
    tuned = load_weights(run_training(script, tmp_path / "tuned", "--steps 1 --seed 1", init=weights_path))
    assert Networks.from_weights(tuned).config.inference.size == 32
    assert 0 < max((first.tensors[key] - tensor).abs().max() for key, tensor in tuned.tensors.items()) < 0.01


def test_base_preset_exports_ema_and_keeps_backbone_frozen(tmp_path, pixel_weights_path):
    options = "--preset base --lr 1 --resume"
    float16 = load_weights(run_training("crimedit", tmp_path, f"{options} --storage float16", init=pixel_weights_path))
    checkpoint = load_checkpoint(tmp_path)
    name = "detector.encoder.conv1.weight"
    assert not torch.equal(checkpoint["ema"][name], checkpoint["weights"][name])
    assert_identical(float16.tensors[name], checkpoint["ema"][name].half())
    backbone = load_weights(pixel_weights_path).get_part("detector.backbone")
    assert_identical(float16.get_part("detector.backbone"), {key: value.half() for key, value in backbone.items()})
    assert list(read_scalars(tmp_path, "metrics/detector_loss")) == [1, 2]

    del float16  # releases the file, which the next run replaces
    int8_path = run_training("crimedit", tmp_path, options, init=pixel_weights_path)
    assert torch.int8 in {tensor.dtype for tensor in load_file(int8_path).values()}
    for key, tensor in load_weights(int8_path).tensors.items():
        expected = checkpoint["ema"].get(key, tensor).float()
        assert (tensor - expected).abs().max() <= expected.abs().max() / 127


def test_killed_base_run_resumes_bit_exactly_and_needs_no_diffusers(tmp_path, pixel_weights_path):
    options = "--preset base --steps 8 --save-every 2 --micro-batch 1"
    killed = tmp_path / "killed"
    command = [sys.executable, "-c", MINIMAL_ENVIRONMENT_SCRIPT, *make_argv(killed, options, init=pixel_weights_path)]
    with subprocess.Popen(command, env=os.environ | SUBPROCESS_ENVIRONMENT) as process:
        while not (killed / "checkpoint" / "state.pt").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert load_checkpoint(killed)["step"] < 8
    time.sleep(1)  # TensorBoard orders its files by the second in which each was created

    resumed_path = run_training("crimedit", killed, f"{options} --resume", init=pixel_weights_path)
    expected_path = run_training("crimedit", tmp_path / "whole", options, init=pixel_weights_path)
    assert resumed_path.read_bytes() == expected_path.read_bytes()
    for key in ("weights", "ema", "optimizer"):
        assert_identical(load_checkpoint(killed)[key], load_checkpoint(tmp_path / "whole")[key])
    assert list(read_scalars(killed, "loss")) == list(range(1, 9))
    assert not list(killed.rglob(".partial-*"))


def test_dataset_run_resumes_bit_exactly_with_another_worker_count(tmp_path, pixel_weights_path, monkeypatch):
    paths = {"init": pixel_weights_path, "data": dataset_fixtures.write_custom_pairs(tmp_path / "pairs")}
    options = "--steps 3 --save-every 1"
    expected_path = run_training("crimedit", tmp_path / "whole", options, **paths)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        interrupt_before_step(patch, 2)
        run_training("crimedit", tmp_path / "interrupted", options, **paths)
    resumed_path = run_training("crimedit", tmp_path / "interrupted", f"{options} --resume --workers 1", **paths)
    assert resumed_path.read_bytes() == expected_path.read_bytes()


def test_time_budget_counts_setup_and_earlier_commands_and_decays_the_rate(tmp_path, monkeypatch):
    """Set-up takes 10 simulated seconds, and so does each step."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def advance_clock_in(owner, name):
        function = getattr(owner, name)

        def run_slowly(*arguments):
            clock.seconds += 10
            return function(*arguments)

        monkeypatch.setattr(owner, name, run_slowly)

    advance_clock_in(Trainer, "__init__")
    advance_clock_in(Trainer, "run_step")
    schedule = Schedule(minutes=1, batch_size=1, micro_batch_size=1, learning_rate=6e-3, cooldown_fraction=1)
    config = replace(
        GENIE_PRESETS["mini"],
        schedule=schedule,
        output_directory=tmp_path,
        resume=True,
        image_size=32,
        preview_count=0,
        save_every_steps=None,
        save_every_minutes=0.3,
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_before_step(patch, 4)
        loop.train(config)
    assert load_checkpoint(tmp_path)["step"] == 2
    assert load_checkpoint(tmp_path)["elapsed_seconds"] == 30
    assert read_scalars(tmp_path, "rate") == pytest.approx({1: 5e-3, 2: 4e-3})

    assert loop.train(config) == tmp_path / "genie-mini.safetensors"
    assert load_checkpoint(tmp_path)["step"] == 4
    assert load_checkpoint(tmp_path)["elapsed_seconds"] == 60


@pytest.mark.parametrize("script", ["crimedit", "genie"])
def test_checkpoint_of_release_0_5_0_is_restored_whole_and_trains_on(script, tmp_path):
    """The CrimEdit run started from the bundled weights of its release, which no longer exist."""
    with tarfile.open(FIXTURE_PATH) as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / script
    init = "bundled" if script == "crimedit" else tmp_path / "genie-initial.safetensors"
    old_checkpoint = load_checkpoint(directory)
    old_snapshot = load_file(directory / "checkpoint" / "latest.safetensors")
    old_snapshot = {key: tensor.clone() for key, tensor in old_snapshot.items()}
    assert "format" not in old_checkpoint

    # With no step left to take, the run saves exactly what it restored.
    weights_path = run_training(script, directory, "--resume --steps 2", init=init)
    checkpoint = load_checkpoint(directory)
    assert_identical(checkpoint["weights"], old_checkpoint["weights"])
    assert_identical(checkpoint["optimizer"], old_checkpoint["optimiser"])
    assert_identical(load_file(weights_path), old_snapshot)

    trained = load_weights(run_training(script, directory, "--resume --steps 3", init=init))
    assert load_checkpoint(directory)["optimizer"]["unet.conv_out.bias"]["step"] == 3
    assert not torch.equal(trained.tensors["unet.conv_out.bias"], old_snapshot["unet.conv_out.bias"])


def test_legacy_lora_run_resumes_without_its_initial_file_or_merging_twice(tmp_path):
    init = save_initial_weights(tmp_path, tiny_models.PATCH)
    paths = {"init": init, "data": dataset_fixtures.write_custom_pairs(tmp_path / "pairs")}
    options = "--lora 2 --lr 5 --ema 0.5 --resume"
    name = "unet.conv_in.weight"
    expected = load_weights(run_training("crimedit", tmp_path / "run", options, **paths)).tensors[name].clone()
    assert (expected - load_weights(init).tensors[name]).abs().max() > 1e-3
    init.unlink()
    actual = load_weights(run_training("crimedit", tmp_path / "run", options, **paths)).tensors[name]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_match_one_under_ddp_and_fsdp(tmp_path):
    """Each run accumulates uneven micro-batches. The FSDP run resumes one process's checkpoint, and then its own."""
    batch = "--batch 6 --micro-batch 2"
    lora_paths = {"init": save_initial_weights(tmp_path, SDXL), "data": dataset_fixtures.write_rord(tmp_path / "rord")}
    fsdp_paths = {"init": save_initial_weights(tmp_path, SD15_GENIE), "data": "scenes"}
    cases = {
        "muon": ("genie", f"{batch} --ema 0.5", {}),
        "lora": ("crimedit", f"{batch} --preset lora --lora 2", lora_paths),
        "fsdp": ("genie", f"{batch} --preset paper --steps 3 --ema 0.5", fsdp_paths),
    }
    argvs = {name: make_argv(tmp_path / name, options, **paths) for name, (_, options, paths) in cases.items()}
    run_training("genie", tmp_path / "fsdp", f"{cases['fsdp'][1]} --steps 1", **fsdp_paths)
    runs = [
        ("genie", False, argvs["muon"]),
        ("crimedit", False, argvs["lora"]),
        ("genie", True, [*argvs["fsdp"], "--resume", "--steps", "2", "--previews", "1"]),
        ("genie", True, [*argvs["fsdp"], "--resume"]),
    ]
    environment = os.environ | SUBPROCESS_ENVIRONMENT
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, training_helpers.__file__, str(tmp_path), json.dumps(runs)]
    processes = [subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(timeout=1200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    for name, (script, options, paths) in cases.items():
        single_directory = tmp_path / f"{name}-single"
        run_training(script, single_directory, f"{options} --micro-batch 6", **paths)
        assert_runs_match(single_directory, tmp_path / name)
        for tag in ("loss", "gradient length"):
            assert read_scalars(tmp_path / name, tag) == pytest.approx(read_scalars(single_directory, tag), rel=1e-3)


def test_run_continues_only_on_request_and_with_the_same_settings(tmp_path):
    weights_path = run_training("genie", tmp_path, "--resume")
    expected_bytes = weights_path.read_bytes()
    refusals = {
        "": "Add --resume",
        "--resume --seed 1": "seed is 1, checkpoint has 0",
        "--resume --steps 1": "checkpoint is at step 2",
    }
    for options, message in refusals.items():
        with pytest.raises(SystemExit, match=message):
            run_training("genie", tmp_path, options)
    assert run_training("genie", tmp_path, "--resume").read_bytes() == expected_bytes

    checkpoint_path = tmp_path / "checkpoint" / "state.pt"
    checkpoint_path.write_bytes(b"truncated")
    with pytest.raises(SystemExit, match="is corrupt"):
        run_training("genie", tmp_path, "--resume")
    checkpoint_path.unlink()
    with pytest.raises(SystemExit, match="weights but no checkpoint"):
        run_training("genie", tmp_path, "--resume")
    assert weights_path.read_bytes() == expected_bytes


def test_missing_output_directory_is_created_and_an_impossible_one_fails_before_training(tmp_path, monkeypatch):
    assert run_training("genie", tmp_path / "new" / "nested", "--steps 1").is_file()
    (tmp_path / "file").touch()
    interrupt_before_step(monkeypatch, 1)
    with pytest.raises(SystemExit, match=r"cannot write to the output directory .*file"):
        run_training("genie", tmp_path / "file" / "run")


def corrupt_losses(monkeypatch, corruptions):
    forward = DenoisingLoss.forward
    monkeypatch.setattr(DenoisingLoss, "forward", lambda self, batch: next(corruptions)(forward(self, batch)))


def test_persistent_divergence_stops_the_run_and_leaves_a_usable_checkpoint(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loop, "MAX_CONSECUTIVE_SKIPS", 2)
    corrupt_losses(monkeypatch, itertools.chain([torch.clone], itertools.repeat(lambda loss: loss * torch.nan)))
    with caplog.at_level(logging.INFO), pytest.raises(SystemExit, match="the 2 steps up to step 3 had a non-finite"):
        run_training("genie", tmp_path, "--steps 5 --save-every 1")
    assert "1 non-finite steps skipped" in caplog.text
    assert all(tensor.isfinite().all() for tensor in load_checkpoint(tmp_path)["weights"].values())
    assert not list(tmp_path.glob("*.safetensors"))
    Networks.from_weights(load_weights(tmp_path / "checkpoint" / "latest.safetensors"))


def test_run_without_any_finite_step_exports_nothing(tmp_path, monkeypatch):
    corrupt_losses(monkeypatch, itertools.repeat(lambda loss: loss * torch.nan))
    with pytest.raises(SystemExit, match="all 2 steps had a non-finite"):
        run_training("genie", tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_bfloat16_run_trains_in_float32_and_exports_frozen_weights_unrounded(tmp_path):
    init = save_initial_weights(tmp_path, SD15_GENIE)
    options = "--preset lora --data scenes --steps 1 --batch 1 --precision bf16 --previews 1"
    initial = load_weights(init)
    trained = load_weights(run_training("genie", tmp_path / "run", options, init=init))
    assert {tensor.dtype for tensor in load_checkpoint(tmp_path / "run")["weights"].values()} == {torch.float32}
    assert torch.equal(trained.tensors["unet.conv_out.weight"], initial.tensors["unet.conv_out.weight"].half())
    assert_identical(trained.get_part("vae"), initial.get_part("vae"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--preset paper", "requires --data"),
        ("--preset paper --data scenes", "weights get sdxl-inpainting"),
        ("--lora 4", "requires --init"),
        ("--size 50", "multiple of 8, got 50"),
        ("--steps 0", "at least 1, got 0"),
        ("--lr nan", "at least 0, got nan"),
        ("--data pairs --photos photos", "cannot be combined"),
    ],
)
def test_invalid_options_are_explained(options, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_training("crimedit", tmp_path, options)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [("--lora 4", "not supported"), ("--no-light-augmentation", "requires a dataset"), ("--photos none", "directory")],
)
def test_options_that_the_pixel_model_would_ignore_are_refused(options, message, tmp_path, pixel_weights_path):
    with pytest.raises(SystemExit, match=message):
        run_training("crimedit", tmp_path, options, init=pixel_weights_path)


def test_minutes_replace_the_step_count_of_the_preset(tmp_path):
    config, _ = train_crimedit.parse_arguments(["--preset", "base", "--minutes", "9", "-o", "run"])
    assert config.schedule == replace(CRIMEDIT_PRESETS["base"].schedule, steps=None, minutes=9)
    assert make_experiment("crimedit", tmp_path, "--minutes 9").schedule.steps == 2
