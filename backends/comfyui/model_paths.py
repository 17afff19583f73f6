"""Weight files in ComfyUI's model directories."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import comfy.model_management
import comfy.utils
import folder_paths

from ...models.pretrained.install import (
    MODEL_DIRECTORY_NAME,
    InstallPlan,
    get_installed_path,
    get_weights_directory,
    is_installed,
)
from ...models.pretrained.registry import PRETRAINED_MODELS
from ...models.pretrained.spec import PretrainedModelSpec
from ...models.serialization import BUNDLED_WEIGHTS, DOWNLOAD_HINT, read_model_config
from .loader import ComfyUIValidator

BUNDLED_NAME = "bundled"
INPAINT_DIRECTORY_NAME = "inpaint"  # where other packs keep LaMa


class DownloadRequiredError(ValueError):
    """Upstream files are missing, and the user has not allowed a download."""


def register_model_directories() -> None:
    for name in (MODEL_DIRECTORY_NAME, INPAINT_DIRECTORY_NAME):
        folder_paths.add_model_folder_path(name, str(Path(folder_paths.models_dir) / name))
    folder_paths.add_model_folder_path(MODEL_DIRECTORY_NAME, str(get_weights_directory()))  # the command line's


def list_model_files(directory_name: str, suffixes: tuple[str, ...] = (".safetensors",)) -> list[str]:
    """Never raises: an exception in a node's schema removes that node and all later ones."""
    with suppress(OSError):
        return [name for name in folder_paths.get_filename_list(directory_name) if name.lower().endswith(suffixes)]
    return []


def resolve_weights_path(name: str, kind: str) -> Path:
    """Only listed names resolve, so that a workflow cannot point outside the model directories."""
    if name == BUNDLED_NAME:
        return BUNDLED_WEIGHTS[kind]
    path = name in list_model_files(MODEL_DIRECTORY_NAME) and folder_paths.get_full_path(MODEL_DIRECTORY_NAME, name)
    if not path:
        directories = ", ".join(folder_paths.get_folder_paths(MODEL_DIRECTORY_NAME))
        family = name.removesuffix(".safetensors")
        hint = DOWNLOAD_HINT
        if family in PRETRAINED_MODELS:
            hint = f"Get {family} with the Get Weights node, or with `crimedit weights get {family}`."
        raise ValueError(f"The {kind} weight file {name!r} was not found in {directories}. {hint}")
    return Path(path)


def list_weights_names(kind: str) -> list[str]:
    """An invalid file is listed too, so that loading it reports the cause."""

    def is_listed(name: str) -> bool:
        with suppress(ValueError, OSError):
            return read_model_config(resolve_weights_path(name, kind)).kind == kind
        return True

    return [BUNDLED_NAME, *filter(is_listed, list_model_files(MODEL_DIRECTORY_NAME))]


def create_progress_callback() -> Callable[[int, int], None]:
    """Return a callback that updates the node's progress bar, and raises when the user cancels."""
    bar = comfy.utils.ProgressBar(1)

    def report_progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return report_progress


def install_weights(spec: PretrainedModelSpec, download: bool, local_path: str) -> Path:
    """Return the model's weight file, which is created in the first model directory if none has it."""
    directories = [Path(directory) for directory in folder_paths.get_folder_paths(MODEL_DIRECTORY_NAME)]
    for directory in directories:
        if is_installed(directory, spec):
            return get_installed_path(directory, spec)
    relative_path = Path(local_path)
    if relative_path.anchor or ".." in relative_path.parts:
        raise ValueError(f"Put the file in {folder_paths.models_dir}, and give local_path from there.")
    plan = InstallPlan.create(spec, [folder_paths.models_dir / relative_path] if local_path else [])
    if plan.missing and not download:
        raise DownloadRequiredError(f"{plan.format_summary()} Turn download on to fetch it.")
    return plan.execute(directories[0], ComfyUIValidator(), progress=create_progress_callback())
