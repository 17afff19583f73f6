"""Writes an evaluation as JSON, a Markdown table and an image grid."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...imaging.image_grid import make_image_grid
from ...models.atomic import write_atomically
from ..previews import write_jpeg
from .scoring import EvaluationResults, Score

JSON_NAME = "results.json"
TABLE_NAME = "results.md"
GRID_NAME = "sheet.jpg"
CELL_WIDTH = 320
UNIT_RANGE_METRICS = ("SSIM", "LPIPS", "DreamSim")  # shown with more decimals


def _format_row(score: Score) -> str:
    name = f"{score.name} {'↑' if score.higher_is_better else '↓'}"
    if score.not_computed:
        return f"| {name} | {score.backbone} | | not computed |"
    decimals = 4 if score.name in UNIT_RANGE_METRICS else 2
    deviation = "" if score.deviation is None else f" ± {score.deviation:.{decimals}f}"
    return f"| {name} | {score.backbone} | {score.input:.{decimals}f} | {score.mean:.{decimals}f}{deviation} |"


def format_table(results: EvaluationResults, settings: dict[str, Any]) -> str:
    """A title line, the scores as a Markdown table, and the reason for each metric that was not computed."""
    sides = sorted(min(case["size"]) for case in results.cases)
    size = str(sides[0]) if sides[0] == sides[-1] else f"{sides[0]} to {sides[-1]}"
    title = (
        f"{settings['job']} with {Path(settings['weights']).name} on {settings['data']}: {len(results.cases)} cases "
        f"({len(results.skipped)} skipped), {settings['seeds']} seed(s), shorter side {size} px."
    )
    lines = [title, "", "| Metric | Backbone | Input | Result |", "|---|---|---|---|"]
    lines += map(_format_row, results.scores)
    if missing_scores := [score for score in results.scores if score.not_computed]:
        lines += ["", *(f"- {score.name} is not computed. {score.not_computed}" for score in missing_scores)]
    return "\n".join(lines) + "\n"


def write_report(output_directory: Path, results: EvaluationResults, settings: dict[str, Any]) -> None:
    scores = {
        score.name: {**asdict(score), "mean": score.mean, "deviation": score.deviation} for score in results.scores
    }
    record = {**settings, "metrics": scores, "skipped": results.skipped, "cases": results.cases}
    texts = {JSON_NAME: json.dumps(record, indent=2) + "\n", TABLE_NAME: format_table(results, settings)}
    for name, text in texts.items():
        with write_atomically(output_directory / name) as temporary_path:
            temporary_path.write_text(text, "utf-8", "replace")

    rows = []
    for name, outcome in results.grid_outcomes.items():
        row = [(name, outcome.input_image), ("result", outcome.result), ("truth", outcome.target)]
        if outcome.reference is not None:
            row.insert(1, ("reference", outcome.reference))
        rows.append(row)
    if rows:
        write_jpeg(output_directory / GRID_NAME, make_image_grid(rows, CELL_WIDTH))
