"""`crimedit eval`: from options to a written report."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...backends.diffusers.backend import DiffusersBackend, get_default_device
from ...models.config import Kind, Rule, Task
from ...models.pretrained.install import find_weights
from ...pipelines.pipeline import EditPipeline
from ...pipelines.types import EditOptions
from ..data.datasets.items import Split
from .cases import list_dataset_cases, list_generated_cases
from .metrics import get_metrics
from .report import GRID_NAME, JSON_NAME, TABLE_NAME, format_table, write_report
from .scoring import evaluate_cases

logger = logging.getLogger(__name__)

DEFAULT_SCENE_COUNT = 100
DEFAULT_DATASET_SIZE = 512  # shorter side, in pixels
JOB_TASKS: dict[str, tuple[Task, ...]] = {
    "remove": ("remove",),
    "insert": ("insert",),
    "move": ("remove", "insert"),
    "replace": ("replace",),
}


def run_evaluation(
    job: str,
    output_directory: Path,
    *,
    data_directory: Path | None = None,
    split: Split = "held-out",
    weights: str | None = None,
    seed_count: int = 3,
    limit: int | None = None,
    size: int | None = None,
    guidance: float | None = None,
    steps: int | None = None,
    rule: Rule | None = None,
    metric_names: Collection[str] | None = None,
    clip: str | None = None,
    dino: str | None = None,
    overwrite: bool = False,
) -> str:
    """Score `job`, write the report to `output_directory`, and return its table. docs/evaluation.md has the options."""
    if (output_directory / JSON_NAME).exists() and not overwrite:
        raise ValueError(f"{output_directory} already contains results. Add --overwrite, or choose another directory.")
    if rule and job != "move":
        raise ValueError(f"--rule applies to move only, got the job {job}")
    if data_directory:  # listed before the weights load, so that a wrong directory fails at once
        dataset_size = DEFAULT_DATASET_SIZE if size is None else size
        data_name, cases = list_dataset_cases(job, data_directory, split, limit, dataset_size)

    kind: Kind = "GENIE" if job == "replace" else "CrimEdit"
    weights_path = find_weights(weights, kind)
    backend = DiffusersBackend.from_file(weights_path, kind)
    inference = backend.config.inference
    pipeline = EditPipeline.from_backend(backend)
    for task in JOB_TASKS[job]:
        pipeline.require_task(task)
    if not data_directory:
        data_name = "generated scenes"
        cases = list_generated_cases(job, limit or DEFAULT_SCENE_COUNT, size or inference.size)
    output_directory.mkdir(parents=True, exist_ok=True)

    edit_options: dict[str, Any] = {"steps": steps, "guidance": guidance, "effects": guidance, "cfg": guidance}
    settings: dict[str, Any] = {
        "job": job,
        "weights": str(weights_path),
        "origin": inference.origin,
        "data": data_name,
        "folder": data_directory and str(data_directory),
        "split": split,
        "seeds": seed_count,
        "steps": steps or len(inference.sigmas) - 1,
        "guidance": {task: EditOptions(**edit_options).get_scale(inference, task) for task in JOB_TASKS[job]},
        "working size": inference.size,
    }
    if job == "insert":
        edit_options["new_effects"] = "painted"  # the model's own effects, and not ones cast from the object's outline
    if job == "move":
        # A rule belongs to S-CTG, which runs only when the model paints the new effects.
        edit_options |= {"rule": rule or inference.rule, "new_effects": "painted" if rule else inference.new_effects}
        settings |= {"rule": edit_options["rule"], "new effects": edit_options["new_effects"]}

    metrics = [metric for name, metric in get_metrics(clip, dino).items() if not metric_names or name in metric_names]
    results = evaluate_cases(
        job,
        cases,
        pipeline,
        edit_options=edit_options,
        seed_count=seed_count,
        metrics=metrics,
        device=get_default_device(),
    )
    write_report(output_directory, results, settings)
    logger.info("Wrote %s, %s and %s in %s.", JSON_NAME, TABLE_NAME, GRID_NAME, output_directory)
    return format_table(results, settings)
