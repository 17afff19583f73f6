"""The CrimEdit paper's guidance sweep and movement comparison, on generated scenes. See docs/experiments.md."""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from crimedit import EditPipeline
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.models.serialization import BUNDLED_WEIGHTS
from crimedit.samplers.guidance import DEFAULT_SWITCH
from crimedit.training.evaluation.cases import GroundTruth, generate_scene
from crimedit.training.evaluation.edits import evaluate_edit
from crimedit.training.evaluation.regions import EFFECT_THRESHOLD, RegionPSNR
from move_baselines import CrossAttentionMaskingBackend, RemoveThenInsertEditor

SCENE_SIZE = 256
DEFAULT_SCALES = (0.0, 0.5, 1.5)
RULES = ("time switch", "nearer mask", "larger change")
type Table = dict[str, dict[str, float]]


def run_guidance_sweep(
    backend: DiffusersBackend, scenes: list[GroundTruth], scales: list[float], steps: int | None
) -> Table:
    """The paper's Figure 7 and Table 4."""
    pipeline = EditPipeline.from_backend(backend)
    table = {}
    for scale in scales:
        region_psnr = RegionPSNR()
        shadow_areas = []
        for seed, scene in enumerate(scenes):
            evaluate_edit("remove", scene, pipeline, region_psnr, seed=seed, steps=steps, guidance=scale)
            insertion = evaluate_edit(
                "insert", scene, pipeline, region_psnr, seed=seed, steps=steps, effects=scale, new_effects="painted"
            )
            is_darker = (insertion.input_image - insertion.result).mean(2) > EFFECT_THRESHOLD
            shadow_areas.append(float((is_darker & (scene.mask == 0)).float().mean()))
        table[f"w = {scale:g}"] = {**region_psnr.get_gains(), "shadow area, %": 100 * fmean(shadow_areas)}
    return table


def compare_move_methods(backend: DiffusersBackend, scenes: list[GroundTruth], **options: Any) -> Table:
    """The paper's Table 5, with this project's other rules and its effect transfer. All get the same steps."""
    pipeline = EditPipeline.from_backend(backend)
    painted = {"new_effects": "painted"}
    methods = {f"S-CTG, {rule}": (pipeline, {**painted, "rule": rule}) for rule in RULES}
    if backend.config.architecture != "pixel_unet":  # which has no cross-attention
        masking_backend = CrossAttentionMaskingBackend(backend.networks)
        methods["Cross-attention masking"] = (EditPipeline.from_backend(masking_backend), painted)
    methods["Remove, then insert"] = (EditPipeline(RemoveThenInsertEditor(backend)), painted)
    methods["Remove, and carry the effects"] = (pipeline, {"new_effects": "carried"})

    table = {}
    for name, (method_pipeline, method_options) in methods.items():
        region_psnr = RegionPSNR()
        for seed, scene in enumerate(scenes):
            evaluate_edit("move", scene, method_pipeline, region_psnr, seed=seed, **method_options, **options)
        table[name] = region_psnr.get_gains()
    return table


def print_table(table: Table) -> None:
    columns = list(next(iter(table.values())))
    print("| |", " | ".join(columns), "|")
    for name, row in table.items():
        print("|", name, "|", " | ".join(f"{row[column]:.1f}" for column in columns), "|")


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["sweep", "movement"])
    parser.add_argument("--weights", type=Path, default=BUNDLED_WEIGHTS["CrimEdit"])
    parser.add_argument("--split", choices=["held-out", "tuning"], default="held-out")
    parser.add_argument("--count", type=int, default=100, help="number of scenes")
    parser.add_argument("--photos", type=Path, help="backgrounds and materials for the scenes")
    parser.add_argument("--steps", type=int, help="sampling steps (default: the weights')")
    parser.add_argument("--scales", type=float, nargs="+", default=DEFAULT_SCALES, help="sweep: values of w")
    parser.add_argument("--guidance", type=float, help="movement: w for both tasks (default: the weights')")
    parser.add_argument("--switch", type=int, default=DEFAULT_SWITCH, help="movement: the paper's t_s")
    arguments = parser.parse_args(argv)

    backend = DiffusersBackend.from_file(arguments.weights, "CrimEdit")
    scenes = [generate_scene(arguments.split, index, SCENE_SIZE, arguments.photos) for index in range(arguments.count)]
    if arguments.experiment == "sweep":
        print_table(run_guidance_sweep(backend, scenes, arguments.scales, arguments.steps))
    else:
        scales = {"guidance": arguments.guidance, "effects": arguments.guidance}
        print_table(compare_move_methods(backend, scenes, steps=arguments.steps, switch=arguments.switch, **scales))


if __name__ == "__main__":
    main()
