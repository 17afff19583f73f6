"""Runs every case with every seed, and aggregates each metric."""

import logging
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ...pipelines.pipeline import EditPipeline
from .cases import EvaluationCase
from .edits import EditOutcome, evaluate_edit
from .metrics import Metric, MetricFunction, load_metrics, to_uint8
from .regions import RegionPSNR

logger = logging.getLogger(__name__)

MAX_GRID_CASES = 16

type MetricValues = dict[Metric, Tensor]


@dataclass(frozen=True, kw_only=True)
class Score:
    """One row of the results table. The field names are keys in results.json."""

    name: str
    backbone: str
    higher_is_better: bool
    input: float | None = None  # the score of the image before the model runs
    seeds: list[float] = field(default_factory=list)  # the result's score with each seed
    not_computed: str | None = None  # the reason

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.seeds) if self.seeds else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.seeds) if len(self.seeds) > 1 else None


@dataclass
class EvaluationResults:
    scores: list[Score] = field(default_factory=list)
    cases: list[dict[str, Any]] = field(default_factory=list)  # each case's size and metrics, averaged over the seeds
    skipped: list[str] = field(default_factory=list)
    grid_outcomes: dict[str, EditOutcome] = field(default_factory=dict)


def _measure_image(
    functions: dict[Metric, MetricFunction], image: Tensor, target: Tensor, device: torch.device
) -> MetricValues:
    """Images [H, W, 3] are rounded to 8 bits first, as in a saved file."""
    image, target = (to_uint8(values).movedim(-1, 0)[None].to(device) / 255 for values in (image, target))
    return {metric: function(image, target).squeeze().float().cpu() for metric, function in functions.items()}


def _aggregate_metric(
    metric: Metric, input_values: list[MetricValues], seed_values: list[list[MetricValues]], load_error: str | None
) -> Score:
    score = Score(name=metric.name, backbone=metric.backbone, higher_is_better=metric.higher_is_better)
    if load_error:
        return replace(score, not_computed=load_error)

    def reduce_cases(cases: list[MetricValues]) -> float:
        return metric.reduce_values(torch.stack([values[metric] for values in cases]))

    try:
        return replace(score, input=reduce_cases(input_values), seeds=[reduce_cases(cases) for cases in seed_values])
    except ValueError as error:
        return replace(score, not_computed=str(error))


def _aggregate_regions(seed_regions: list[RegionPSNR]) -> list[Score]:
    return [
        Score(
            name=f"PSNR, {name}",
            backbone="RGB, errors pooled over images",
            higher_is_better=True,
            input=seed_regions[0].get_input_psnr(name),
            seeds=[region_psnr.get_result_psnr(name) for region_psnr in seed_regions],
        )
        for name in seed_regions[0].get_gains()
    ]


def _summarize_case(name: str, outcome: EditOutcome, seed_values: list[MetricValues]) -> dict[str, Any]:
    height, width = outcome.target.shape[:2]
    summary: dict[str, Any] = {"name": name, "size": [width, height]}
    for metric, value in seed_values[0].items():
        if value.ndim == 0:  # FID has features, and no value per case
            summary[metric.name] = statistics.fmean(float(values[metric]) for values in seed_values)
    return summary


@torch.no_grad()
def evaluate_cases(
    job: str,
    cases: list[EvaluationCase],
    pipeline: EditPipeline,
    *,
    edit_options: dict[str, Any],
    seed_count: int,
    metrics: list[Metric],
    device: torch.device,
) -> EvaluationResults:
    """Seeds start at 0. A case with invalid files is skipped, and listed in the results."""
    functions, load_errors = load_metrics(metrics, device)
    results = EvaluationResults()
    seed_regions = [RegionPSNR() for _ in range(seed_count)]
    seed_values: list[list[MetricValues]] = [[] for _ in range(seed_count)]
    input_values = []
    for index, case in enumerate(tqdm(cases, job, unit="case", mininterval=2)):
        try:
            truth = case.load_truth()
        except ValueError as error:
            results.skipped.append(f"{case.name}: {error}")
            logger.warning("Skipped %s", results.skipped[-1])
            continue
        for seed in range(seed_count):
            outcome = evaluate_edit(job, truth, pipeline, seed_regions[seed], seed=seed, **edit_options)
            seed_values[seed].append(_measure_image(functions, outcome.result, outcome.target, device))
            is_in_grid = index * MAX_GRID_CASES % len(cases) < MAX_GRID_CASES  # evenly spaced, whatever their scores
            if seed == 0 and is_in_grid:
                results.grid_outcomes[case.name] = outcome
        input_values.append(_measure_image(functions, outcome.input_image, outcome.target, device))
        results.cases.append(_summarize_case(case.name, outcome, [values[-1] for values in seed_values]))
    if not results.cases:
        raise ValueError(f"none of the {len(cases)} cases can be read. The first error: {results.skipped[0]}")
    results.scores = _aggregate_regions(seed_regions)
    for metric in metrics:
        results.scores.append(_aggregate_metric(metric, input_values, seed_values, load_errors.get(metric)))
    return results
