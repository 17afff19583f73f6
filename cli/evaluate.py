"""`crimedit eval`."""

from argparse import Namespace

from ..training.evaluation.runner import run_evaluation

MIN_SIZE = 32


def run_command(arguments: Namespace) -> int:
    if arguments.size and arguments.size < MIN_SIZE:
        raise ValueError(f"--size must be 0 or at least {MIN_SIZE}, got {arguments.size}.")
    table = run_evaluation(
        arguments.job,
        arguments.out,
        data_directory=arguments.data,
        split=arguments.split,
        weights=arguments.weights,
        seed_count=arguments.seeds,
        limit=arguments.limit,
        size=arguments.size,
        guidance=arguments.guidance,
        steps=arguments.steps,
        rule=arguments.rule,
        metric_names=arguments.metrics,
        clip=arguments.clip,
        dino=arguments.dino,
        overwrite=arguments.overwrite,
    )
    print(table)
    return 0
