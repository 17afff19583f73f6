"""The quality cost of `fast` and of one step, with the bundled weights on the papers' 50-step schedule.

See docs/speed.md.
"""

import argparse
from dataclasses import replace

import torch
from crimedit import EditPipeline
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.imaging.filters import gaussian_blur
from crimedit.models.serialization import BUNDLED_WEIGHTS
from crimedit.training.evaluation.cases import generate_reference_scene, generate_scene
from crimedit.training.evaluation.edits import EditOutcome, evaluate_edit
from crimedit.training.evaluation.regions import RegionPSNR, find_effect_region
from crimedit.training.presets import CRIMEDIT_PRESETS
from torch import Tensor

JOBS = ("remove", "insert", "move", "replace")
BASELINE_NAME = "50 steps"
RUN_OPTIONS: dict[str, dict[str, int]] = {BASELINE_NAME: {}, "fast": {"fast": True}, "1 step": {"steps": 1}}
JOB_OPTIONS = {"insert": {"new_effects": "painted"}}  # cast effects would not score the model


def compute_detail_energy(image: Tensor, region: Tensor) -> float:
    """The energy of the image's finest frequency band within `region`."""
    return float((image - gaussian_blur(image, 1))[region].square().sum())


def load_fifty_step_backend(job: str) -> DiffusersBackend:
    backend = DiffusersBackend.from_file(BUNDLED_WEIGHTS["GENIE" if job == "replace" else "CrimEdit"])
    paper = CRIMEDIT_PRESETS["paper"].model.inference
    inference = replace(backend.config.inference, sigmas=paper.sigmas, noise_scale=paper.noise_scale)
    backend.networks.config = replace(backend.config, inference=inference)
    return backend


def format_scores(outcomes: list[EditOutcome], baselines: list[EditOutcome]) -> str:
    """PSNR to the truth, fine detail relative to the truth's, and PSNR to the baseline, over the edited region."""
    region_psnr = RegionPSNR()
    result_detail = 0.0
    true_detail = 0.0
    for outcome, baseline in zip(outcomes, baselines, strict=True):
        region = find_effect_region(outcome.input_image, outcome.target)
        region_psnr.add_errors("truth", region, outcome.input_image, outcome.result, outcome.target)
        region_psnr.add_errors("baseline", region, outcome.input_image, outcome.result, baseline.result)
        result_detail += compute_detail_energy(outcome.result, region)
        true_detail += compute_detail_energy(outcome.target, region)
    baseline_psnr = "" if outcomes is baselines else f"{region_psnr.get_result_psnr('baseline'):.1f}"
    return f"{region_psnr.get_result_psnr('truth'):.2f} | {100 * result_detail / true_detail:.0f} | {baseline_psnr}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30, help="number of held-out scenes")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    arguments = parser.parse_args()

    print("| Job | Run | PSNR, dB | Fine detail, % of the truth's | PSNR to 50 steps, dB |")
    for job in arguments.jobs:
        backend = load_fifty_step_backend(job)
        pipeline = EditPipeline.from_backend(backend)
        generate = generate_reference_scene if job == "replace" else generate_scene
        scenes = [generate("held-out", index, backend.config.inference.size) for index in range(arguments.count)]
        runs = {
            name: [
                evaluate_edit(job, scene, pipeline, RegionPSNR(), seed=seed, **options, **JOB_OPTIONS.get(job, {}))
                for seed, scene in enumerate(scenes)
            ]
            for name, options in RUN_OPTIONS.items()
        }
        for name, outcomes in runs.items():
            print(f"| {job} | {name} | {format_scores(outcomes, runs[BASELINE_NAME])} |")


if __name__ == "__main__":
    main()
