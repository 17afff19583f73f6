"""Times full-size edits beside plain code for each published recipe, on random weights. See docs/speed.md."""

import argparse
import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import plain
import torch
from crimedit import EditPipeline
from crimedit.backends.diffusers.backend import DiffusersBackend, get_default_device
from crimedit.backends.diffusers.loader import load_networks
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.config import ModelConfig
from crimedit.models.pretrained.registry import PRETRAINED_MODELS
from crimedit.models.serialization import Weights, get_float32_prefixes
from crimedit.pipelines.editors import CrimEditEditor, GenieEditor
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.samplers.backend import ignore_step
from crimedit.training.presets import CRIMEDIT_PRESETS
from measuring import read_memory_bytes, reset_peak_memory
from torch import Tensor

CONFIGS = {
    "crimedit": CRIMEDIT_PRESETS["paper"].model,
    **{name: PRETRAINED_MODELS[name].config for name in ("osor", "genie", "mimicbrush")},
}
WARM_UP_STEPS = 2
METERED_NETWORKS = ("unet", "reference_unet", "vae.encoder", "vae.decoder")

type Job = Callable[..., object]  # takes an optional `steps` keyword


@dataclass(frozen=True)
class Measurement:
    name: str
    seconds: float
    unet_evaluations: int
    peak_bytes: int


def make_random_weights(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Weights:
    """Tile one block of random numbers on `device`: drawing billions of them on a CPU takes minutes."""
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in Networks(config).state_dict().items()}
    block = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(device)
    float32_prefixes = get_float32_prefixes(config)
    tensors = {}
    for key, shape in shapes.items():
        tensor_dtype = torch.float32 if key.startswith(float32_prefixes) else dtype
        if len(shape) < 2:
            tensors[key] = block.new_full(shape, 1 if key.endswith("weight") else 0.01, dtype=tensor_dtype)
            continue
        scaled = (block[: shape.numel()] / math.sqrt(3 * shape[1:].numel())).to(tensor_dtype)
        tensors[key] = torch.cat([scaled] * (shape.numel() // len(scaled)) + [scaled[: shape.numel() % len(scaled)]])
        tensors[key] = tensors[key].view(shape)
    return Weights(config, tensors)


def make_scene(size: int) -> tuple[Tensor, Tensor]:
    """Return an image that is one window, and a mask."""
    mask = torch.zeros(size, size)
    mask[round(0.35 * size) : round(0.66 * size), round(0.42 * size) : round(0.58 * size)] = 1
    return torch.rand(size, size, 3, generator=torch.Generator().manual_seed(0)) * 0.2 + 0.4, mask


def set_typical_alpha(layer: Any, inputs: Any, output: Tensor) -> None:
    """A random alpha marks the whole window. This one marks the object, and a shadow as long as it is tall."""
    side = output.shape[-1]
    alpha = output[:, 4].fill_(-9)
    alpha[:, round(0.35 * side) : round(0.68 * side), round(0.42 * side) : round(0.88 * side)].fill_(9)


class Meter:
    """Times jobs, and counts the batch rows that their UNets evaluate.

    With `repeats`, a network runs only that often in a job for each input shape. Later calls get its last output and
    are charged its last duration, so that a CPU can time 50 steps. All code between the networks runs in full.
    """

    def __init__(self, networks: Networks, repeats: int | None) -> None:
        self.repeats = repeats
        self.skipped_seconds = 0.0
        self.unet_evaluations = 0
        self.call_counts: Counter[object] = Counter()
        for path, network in networks.named_modules():
            if path in METERED_NETWORKS:
                network.forward = self._wrap_forward(network.forward, path)  # type: ignore[method-assign]
        if networks.config.sd_unet.out_channels > networks.config.latent_channels:
            networks.unet.conv_out.register_forward_hook(set_typical_alpha)

    def _wrap_forward(self, forward: Callable[..., Any], path: str) -> Callable[..., Any]:
        durations: dict[torch.Size, float] = {}
        outputs: dict[torch.Size, Any] = {}

        def run_forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            self.call_counts[path, x.shape] += 1
            if path.endswith("unet"):
                self.unet_evaluations += len(x)
            if not self.repeats:
                return forward(x, *args, **kwargs)
            if self.call_counts[path, x.shape] > self.repeats:
                self.skipped_seconds += durations[x.shape]
                return outputs.get(x.shape, SimpleNamespace(sample=x))  # a reference UNet stops without an output
            start_time = self._read_clock()
            try:
                outputs[x.shape] = forward(x, *args, **kwargs)
            finally:
                durations[x.shape] = self._read_clock() - start_time
            return outputs[x.shape]

        return run_forward

    def _read_clock(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() + self.skipped_seconds

    def _time_job(self, job: Job) -> float:
        self.call_counts.clear()
        self.unet_evaluations = 0
        start_time = self._read_clock()
        job()
        return self._read_clock() - start_time

    def measure_job(self, name: str, job: Job, rounds: int) -> Measurement:
        """Return the best of `rounds`, after a short run that allocates memory and selects kernels."""
        self._time_job(partial(job, steps=WARM_UP_STEPS))
        gc.collect()
        has_cuda = torch.cuda.is_available()
        (torch.cuda.reset_peak_memory_stats if has_cuda else reset_peak_memory)()
        seconds = min(self._time_job(job) for _ in range(rounds))
        peak_bytes = torch.cuda.max_memory_allocated() if has_cuda else read_memory_bytes("VmHWM")
        return Measurement(name, seconds, self.unet_evaluations, peak_bytes)


def create_plain_jobs(name: str, weights: Weights, with_pipeline: bool) -> tuple[Networks, dict[str, Job]]:
    networks = Networks.from_weights(weights)
    if networks.unet.dtype == torch.bfloat16:
        networks.vae.to(torch.bfloat16)
    if name == "osor":
        plain.add_osor_adapters(networks)
    image, mask = make_scene(weights.config.inference.size)
    inputs = (image.movedim(-1, 0)[None].contiguous(), mask[None, None])

    def run_recipe(recipe: Callable[..., Tensor], **options: int) -> Tensor:
        return recipe(networks, *(tensor.to(networks.unet.device) for tensor in inputs), **options).cpu()

    recipe = {"crimedit": plain.run_crimedit, "osor": plain.run_osor}.get(name, plain.run_genie)
    jobs: dict[str, Job] = {"plain": partial(run_recipe, recipe)}
    if with_pipeline and name == "crimedit":
        jobs["diffusers' pipeline"] = partial(run_recipe, plain.InpaintingPipeline())
    return networks, jobs


def create_pack_jobs(weights: Weights, dtype: torch.dtype) -> tuple[Networks, dict[str, Job]]:
    """A "pass" is the model alone, which is all that the plain code does. The others add windows and the stitch."""
    backend = DiffusersBackend(load_networks(weights, get_default_device(), dtype))
    inference = backend.config.inference
    image, mask = make_scene(inference.size)

    # Each call makes a new editor, so that the reference is encoded each time.
    def run_pass(**options: Any) -> object:
        editor = GenieEditor(backend) if backend.config.genie else CrimEditEditor(backend)
        task: Any = "replace" if backend.config.genie else "remove"
        request = CropRequest(task=task, image=image, remove_mask=mask, reference=image)
        return editor.predict(request, EditOptions(**options), ignore_step)

    def run_edit(method: str, *args: Tensor, **options: Any) -> object:
        return getattr(EditPipeline.from_backend(backend), method)(image, *args, **options)

    jobs: dict[str, Job] = {"pass": run_pass}
    if "remove" in inference.scales:
        jobs["remove"] = partial(run_edit, "remove_object", mask)
    if "insert" in inference.scales:
        jobs["insert"] = partial(run_edit, "insert_object", image, cutout_mask=mask, mask_marks="object")
        jobs["move"] = partial(run_edit, "move_object", mask, dx=-inference.size // 4)
    if "replace" in inference.scales:
        jobs["replace"] = partial(run_edit, "replace_region", mask, image)
    return backend.networks, jobs | {f"{name}, fast": partial(job, fast=True) for name, job in jobs.items()}


@torch.no_grad()
def measure_model(name: str, arguments: argparse.Namespace) -> Iterator[Measurement]:
    """Yield the plain code's measurements, then the pack's. Only one copy of the model is in memory at a time."""
    config = replace(CONFIGS[name], inference=replace(CONFIGS[name].inference, size=arguments.size))
    dtype = getattr(torch, arguments.precision)
    for create_jobs in (
        partial(create_plain_jobs, name, with_pipeline=arguments.pipeline),
        partial(create_pack_jobs, dtype=dtype),
    ):
        networks, jobs = create_jobs(make_random_weights(config, dtype, get_default_device()))
        meter = Meter(networks, arguments.repeats)
        yield from (meter.measure_job(job_name, job, arguments.rounds) for job_name, job in jobs.items())
        del networks, jobs, meter
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(CONFIGS))
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=1, help="report the best of this many runs")
    parser.add_argument("--repeats", type=int, help="for a CPU: run each network only this often, and count the rest")
    parser.add_argument("--precision", choices=["float32", "float16", "bfloat16"], default="float16")
    parser.add_argument("--pipeline", action="store_true", help="also time diffusers' SDXL inpainting pipeline")
    arguments = parser.parse_args()
    print("| Model | Run | Seconds | Times faster | UNet evaluations | Peak GB |", flush=True)
    for name in arguments.models:
        plain_seconds = None
        for row in measure_model(name, arguments):
            plain_seconds = plain_seconds or row.seconds
            timing = f"{row.seconds:.3g} | {plain_seconds / row.seconds:.2f}"
            print(
                f"| {name} | {row.name} | {timing} | {row.unet_evaluations} | {row.peak_bytes / 1e9:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
