"""Loads LaMa from ComfyUI's models/inpaint, under the host's memory management."""

from pathlib import Path

import comfy.model_management
import comfy.model_patcher
import folder_paths
import torch

from ..lama import LamaInpainter, load_lama_network
from .model_paths import INPAINT_DIRECTORY_NAME, list_model_files

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")


def list_lama_names() -> list[str]:
    """List every checkpoint in the directory, with likely LaMa files first. Loading checks the content."""
    return sorted(list_model_files(INPAINT_DIRECTORY_NAME, _SUFFIXES), key=lambda name: "lama" not in name.lower())


def load_lama(name: str) -> LamaInpainter:
    """Only listed names resolve, so that a workflow cannot point outside the model directories."""
    path = name in list_lama_names() and folder_paths.get_full_path(INPAINT_DIRECTORY_NAME, name)
    if not path:
        directories = ", ".join(folder_paths.get_folder_paths(INPAINT_DIRECTORY_NAME))
        raise ValueError(f"The LaMa file {name!r} was not found in {directories}. Put big-lama.pt there.")
    network = load_lama_network(Path(path))
    # Not CoreModelPatcher: dynamic VRAM cannot load plain torch layers on demand.
    patcher = comfy.model_patcher.ModelPatcher(
        network.model,
        load_device=comfy.model_management.get_torch_device(),
        offload_device=comfy.model_management.unet_offload_device(),
    )

    def load_to_device() -> torch.device:
        comfy.model_management.throw_exception_if_processing_interrupted()
        comfy.model_management.load_models_gpu([patcher], force_full_load=True)
        return patcher.load_device

    return LamaInpainter(network, load_to_device)
