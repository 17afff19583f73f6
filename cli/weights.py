"""`crimedit weights list`, `get` and `convert`."""

import logging
import shlex
from argparse import Namespace
from pathlib import Path

import torch

from ..models.pretrained.install import InstallPlan, get_installed_path, get_weights_directory, is_installed
from ..models.pretrained.local_files import identify_model
from ..models.pretrained.registry import PRETRAINED_MODELS
from ..models.pretrained.spec import PretrainedModelSpec
from ..models.segmenter import SEGMENTER_NAME, SEGMENTER_SUMMARY, download_segmenter, find_segmenter

logger = logging.getLogger(__name__)


def _get_spec(name: str) -> PretrainedModelSpec:
    if name not in PRETRAINED_MODELS:
        raise ValueError(
            f"There are no weights to convert called {name!r}. Choose from {', '.join(PRETRAINED_MODELS)}."
        )
    return PRETRAINED_MODELS[name]


def _format_listing(directory: Path) -> str:
    lines = []
    for spec in PRETRAINED_MODELS.values():
        is_on_hub = all(source.repository for source in spec.sources.values())
        download = f"{spec.gigabytes:.1f} GB to download{'' if is_on_hub else ' and a file that you download'}"
        lines += [
            f"{spec.name} ({'installed' if is_installed(directory, spec) else download})",
            f"    {spec.summary}",
            f"    licence: {spec.config.inference.licence}",
        ]
    lines += [
        f"{SEGMENTER_NAME} ({'installed' if find_segmenter([directory]) else 'not installed'})",
        f"    For `crimedit select`. {SEGMENTER_SUMMARY}",
    ]
    return "\n".join([*lines, "", f"Directory: {directory}"])


def run_command(arguments: Namespace) -> int:
    directory = arguments.directory or get_weights_directory()
    if arguments.action == "list":
        print(_format_listing(directory))
        return 0
    if arguments.family == SEGMENTER_NAME and not arguments.paths:
        logger.info("%s", SEGMENTER_SUMMARY)
        logger.info("It is installed in %s", find_segmenter([directory]) or download_segmenter(directory))
        return 0
    spec = _get_spec(arguments.family) if arguments.family else identify_model(arguments.paths)
    if not arguments.paths and is_installed(directory, spec):
        logger.info("%s is installed already: %s", spec.name, get_installed_path(directory, spec))
        return 0
    plan = InstallPlan.create(spec, arguments.paths)
    if arguments.action == "convert" and plan.missing:
        missing_names = ", ".join(source.path for source in plan.missing.values())
        command = shlex.join(["crimedit", "weights", "get", spec.name, "--from", *map(str, arguments.paths)])
        raise ValueError(f"Not found: {missing_names}. {plan.format_summary()} To download and convert, run: {command}")
    from ..backends.diffusers.stable_diffusion import DiffusersValidator  # imports diffusers, which is slow

    path = plan.execute(directory, DiffusersValidator(), dtype=torch.float32 if arguments.float32 else torch.float16)
    logger.info("Wrote %s. Use it with --weights %s", path, path if arguments.directory else spec.name)
    return 0
