"""Short training runs. As a script, this is one of two processes that execute the runs given as JSON."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import tiny_models
import torch
from crimedit.models.serialization import save_weights
from crimedit.training import train_crimedit, train_genie
from crimedit.training.experiment import Experiment
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCRIPTS = {"crimedit": train_crimedit, "genie": train_genie}
DEFAULT_OPTIONS = "--preset mini --size 32 --steps 2 --batch 2 --previews 0"
# Shallower than tiny_models', and with larger latents: normalizing a 1×1 grid makes the gradients chaotic.
VAE_CONFIG = replace(tiny_models.VAE_CONFIG, widths=(32, 32, 32))
SDXL = replace(
    tiny_models.SDXL, unet=replace(tiny_models.SDXL.unet, widths=(32, 32), depths=(0, 1), layers=1), vae=VAE_CONFIG
)
SD15_GENIE = replace(
    tiny_models.SD15_GENIE,
    unet=replace(tiny_models.SD15_GENIE.unet, widths=(32,), depths=(1,), layers=1),
    vae=VAE_CONFIG,
)


def make_argv(output_directory, options="", init=None, data=None):
    """`options` override `DEFAULT_OPTIONS`."""
    argv = [*DEFAULT_OPTIONS.split(), *options.split()]
    for flag, path in {"--out": output_directory, "--init": init, "--data": data}.items():
        if path:
            argv += [flag, str(path)]
    return argv


def run_training(script, output_directory, options="", **paths):
    """Return the run's weight file, which must be the only one in its directory."""
    SCRIPTS[script].main(make_argv(output_directory, options, **paths))
    (weights_path,) = output_directory.rglob("*.safetensors")
    assert weights_path.parent == output_directory
    return weights_path


def make_experiment(script, output_directory, options="", **paths):
    config, _ = SCRIPTS[script].parse_arguments(make_argv(output_directory, options, **paths))
    return Experiment(config)


def load_checkpoint(output_directory):
    return torch.load(output_directory / "checkpoint" / "state.pt", weights_only=True)


def read_scalars(output_directory, tag):
    """TensorBoard's values by step."""
    return {event.step: event.value for event in EventAccumulator(str(output_directory / "logs")).Reload().Scalars(tag)}


def save_initial_weights(directory, config):
    path = directory / f"initial-{config.kind}-{config.architecture}.safetensors"
    save_weights(tiny_models.make_random_weights(config), path)
    return path


def _concatenate(tensors):
    return torch.cat([torch.zeros(0), *(tensor.flatten() for tensor in tensors)])


def assert_runs_match(first_directory, second_directory):
    """Up to rounding. The moments reveal a wrongly scaled gradient, which Adam's updates would hide."""
    checkpoints = [load_checkpoint(first_directory), load_checkpoint(second_directory)]
    assert checkpoints[0]["step"] == checkpoints[1]["step"]
    for key in ("exp_avg", "momentum"):
        first, second = (
            _concatenate(state[key] for state in checkpoint["optimizer"].values() if key in state)
            for checkpoint in checkpoints
        )
        assert (first - second).norm() <= 1e-3 * first.norm()
    for key in ("weights", "ema"):
        first, second = (_concatenate(checkpoint[key].values()) for checkpoint in checkpoints)
        assert (first - second).abs().sum() <= 1e-3 * checkpoints[0]["settings"]["lr"] * len(first)


def run_distributed_worker(rendezvous_directory, runs):
    for index, (script, is_sharded, argv) in enumerate(runs):
        os.environ["ACCELERATE_USE_FSDP"] = str(is_sharded)
        rendezvous_uri = (rendezvous_directory / f"rendezvous-{index}").as_uri()  # a file, so it needs no port
        torch.distributed.init_process_group("gloo", rendezvous_uri, rank=int(os.environ["RANK"]), world_size=2)
        SCRIPTS[script].main(argv)


if __name__ == "__main__":
    run_distributed_worker(Path(sys.argv[1]), json.loads(sys.argv[2]))
