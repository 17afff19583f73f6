"""LaMa (Suvorov et al., 2022) as an inpainter, through spandrel. It needs neither ComfyUI nor diffusers."""

import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from ..imaging.stitching import CropPrediction
from ..models.pretrained.state_dict import read_state_dict
from ..models.pretrained.torch_archive import read_torch_archive
from ..models.serialization import add_prefix
from ..pipelines.types import CropRequest, EditOptions, InpainterKind
from ..samplers.backend import StepCallback
from .diffusers.backend import get_default_device

WINDOW_SIZE = 512
_MARKER_KEY = ".1.bn_l.running_mean"  # of the generator's first layer


def load_lama_network(path: Path) -> Any:
    """Return spandrel's descriptor, on the CPU. The file may be safetensors, a PyTorch checkpoint or TorchScript."""
    if not path.is_file():
        raise ValueError(f"There is no LaMa file at {path}.")
    state_dict = read_torch_archive(path) if zipfile.is_zipfile(path) else read_state_dict(path)
    prefixes = [key.removesuffix(_MARKER_KEY) for key in state_dict.tensors if key.endswith(f"model{_MARKER_KEY}")]
    if not prefixes:
        raise ValueError(f"{path} is not a LaMa model: it has no tensor named *model{_MARKER_KEY}. Use big-lama.")
    try:
        from spandrel.architectures.LaMa import LaMaArch  # imports all of spandrel's architectures
    except ImportError as error:
        raise ValueError("LaMa needs the spandrel package. Run: pip install spandrel") from error
    try:
        return LaMaArch().load(add_prefix("model.model", state_dict.filter_prefix(prefixes[0]).tensors)).eval()
    except (RuntimeError, KeyError) as error:
        reason = str(error).splitlines()[-1].strip()
        raise ValueError(f"{path} does not have the layers of big-lama: {reason:.200}") from error


@dataclass(frozen=True)
class LamaInpainter:
    """`load_to_device` puts the network on its device before each window, and returns that device."""

    network: Any
    load_to_device: Callable[[], torch.device]
    size: int = WINDOW_SIZE

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], device: torch.device | str | None = None) -> Self:
        network = load_lama_network(Path(path)).to(torch.device(device or get_default_device()))
        return cls(network, lambda: network.device)

    @property
    def kind(self) -> InpainterKind:
        return "mask"

    @torch.no_grad()
    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction:
        if request.task != "remove" or request.remove_mask is None:
            raise ValueError(f"LaMa can only fill a mask from its surroundings, got the task {request.task!r}.")
        device = self.load_to_device()
        image = request.image.movedim(-1, 0)[None].to(device)
        mask = (request.remove_mask > 0)[None, None].to(image)
        filled = self.network(image, mask)
        on_step(1, 1)
        return CropPrediction(filled[0].movedim(0, -1).cpu(), "pixel")
