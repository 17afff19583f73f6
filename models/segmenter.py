"""SAM 2.1 through transformers, for click-to-select. It is unrelated to GENIE's Spatial Alignment Module."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from .atomic import write_atomically
from .pretrained.spec import Source

SEGMENTER_NAME = "sam2.1-hiera-tiny"
SEGMENTER_SUMMARY = f"SAM 2.1 (facebook/{SEGMENTER_NAME}) is a 0.16 GB download from Hugging Face. Licence: Apache-2.0."
MIN_TRANSFORMERS_VERSION = "4.56"
INPUT_SIZE = 1024

_SOURCES = tuple(
    Source(repository=f"facebook/{SEGMENTER_NAME}", path=name) for name in ("config.json", "model.safetensors")
)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def find_segmenter(weights_directories: Iterable[Path]) -> Path | None:
    """Return the directory with the model's files: under `weights_directories`, or in the Hugging Face cache."""
    from .pretrained.download import find_cached_file  # The Hub client is slow to import.

    candidates = [directory / SEGMENTER_NAME for directory in weights_directories]
    if cached_path := find_cached_file(_SOURCES[-1]):
        candidates.append(cached_path.parent)
    return next((path for path in candidates if all((path / source.path).is_file() for source in _SOURCES)), None)


def download_segmenter(weights_directory: Path, progress: Callable[[int, int], None] | None = None) -> Path:
    """Download the model into a subdirectory of `weights_directory`, and return that subdirectory."""
    from .pretrained.download import download_file

    directory = weights_directory / SEGMENTER_NAME
    download_directory = weights_directory / f".{SEGMENTER_NAME}.downloads"
    downloaded_paths = [download_file(source, download_directory, progress) for source in _SOURCES]
    directory.mkdir(exist_ok=True)
    for source, downloaded_path in zip(_SOURCES, downloaded_paths, strict=True):
        with write_atomically(directory / source.path) as partial_path:
            shutil.copyfile(downloaded_path, partial_path)
    shutil.rmtree(download_directory, ignore_errors=True)
    return directory


def import_model_classes() -> tuple[Any, Any]:
    """Return transformers' Sam2Config and Sam2Model. Raises ValueError with the remedy if they are unavailable."""
    try:
        from transformers import Sam2Config, Sam2Model
    except ImportError as error:
        raise ValueError(
            f"Selection needs transformers {MIN_TRANSFORMERS_VERSION} or later ({error}). "
            "Run: pip install --upgrade transformers"
        ) from error
    return Sam2Config, Sam2Model


@dataclass(frozen=True)
class MaskCandidates:
    """`logits` [N,256,256] span the whole image, whatever its aspect ratio. `scores` [N] are predicted IoUs."""

    logits: Tensor
    scores: Tensor


class Segmenter:
    """A transformers Sam2Model, with tensors in and out."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval()

    @classmethod
    def from_directory(cls, path: Path, device: str | torch.device = "cpu") -> Self:
        config_class, model_class = import_model_classes()
        try:
            # The published config describes the video model, of which the image model is a subset.
            fields = json.loads((path / "config.json").read_text(encoding="utf-8"))
            names = ("vision_config", "prompt_encoder_config", "mask_decoder_config")
            config = config_class(**{name: fields[name] for name in names})
            model, report = model_class.from_pretrained(
                path, config=config, local_files_only=True, use_safetensors=True, output_loading_info=True
            )
            if report["missing_keys"]:
                raise ValueError(f"{len(report['missing_keys'])} tensors are missing")
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise ValueError(f"Cannot load SAM 2.1 from {path} ({error}). Delete it and download it again.") from error
        return cls(model.to(device))

    @torch.no_grad()
    def encode_image(self, image: Tensor) -> list[Tensor]:
        """Return the embedding of `image` [H,W,3] in 0..1, which is stretched to a square as in training."""
        pixels = F.interpolate(image.permute(2, 0, 1)[None], (INPUT_SIZE, INPUT_SIZE), mode="bilinear", antialias=True)
        mean, std = (torch.tensor(values)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        return self.model.get_image_embeddings(((pixels - mean) / std).contiguous().to(self.model.device))

    @torch.no_grad()
    def predict_masks(
        self,
        embedding: list[Tensor],
        *,
        points: Sequence[Sequence[float]],
        labels: Sequence[int],
        box: Sequence[float] | None = None,
        multimask: bool = True,
    ) -> MaskCandidates:
        """Predict three candidates, or one without `multimask`.

        Args:
            points: (x, y) as shares of the image's width and height.
            labels: for each point, 1 on the object and 0 off it.
            box: (x0, y0, x1, y1), likewise as shares.
        """
        device = self.model.device
        prompts = {}
        if points:
            prompts["input_points"] = torch.tensor([[points]], device=device) * INPUT_SIZE
            prompts["input_labels"] = torch.tensor([[labels]], device=device)
        if box:
            prompts["input_boxes"] = torch.tensor([[box]], device=device) * INPUT_SIZE
        output = self.model(image_embeddings=embedding, multimask_output=multimask, **prompts)
        return MaskCandidates(
            logits=output.pred_masks[0, 0].float().cpu(), scores=output.iou_scores[0, 0].float().cpu()
        )
