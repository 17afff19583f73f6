"""Whole-image metrics, each from its usual library and reported with its backbone. Images are [1, 3, H, W] in 0..1."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import patch_environment
from huggingface_hub import cached_assets_path
from PIL import Image
from torch import Tensor, nn
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

logger = logging.getLogger(__name__)

DEFAULT_CLIP_MODEL = "openai/clip-vit-base-patch32"
DEFAULT_DINO_MODEL = "facebook/dino-vitb16"
MAX_PSNR = 100.0  # dB for identical images, so that a mean stays finite
INCEPTION_FEATURE_COUNT = 2048

type MetricFunction = Callable[[Tensor, Tensor], Tensor]  # of an image and its target


def _compute_mean(values: Tensor) -> float:
    return float(values.mean())


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str
    backbone: str
    higher_is_better: bool
    load_function: Callable[[torch.device], MetricFunction]
    reduce_values: Callable[[Tensor], float] = _compute_mean  # takes the stacked values of all images


def to_uint8(image: Tensor) -> Tensor:
    return (image.clamp(0, 1) * 255).round().byte()


def _to_pil_image(image: Tensor) -> Image.Image:
    return Image.fromarray(to_uint8(image)[0].movedim(0, -1).cpu().numpy())


def _load_psnr(device: torch.device) -> MetricFunction:
    return lambda image, target: peak_signal_noise_ratio(image, target, data_range=1.0).clamp(max=MAX_PSNR)


def _load_ssim(device: torch.device) -> Any:
    return partial(structural_similarity_index_measure, data_range=1.0)


def _load_lpips(device: torch.device) -> MetricFunction:
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    # The linear layers are a file in torchmetrics' own package, in a format that `weights_only` loading rejects.
    with patch_environment(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1):
        return LearnedPerceptualImagePatchSimilarity("alex", normalize=True).to(device)


def _load_cosine_similarity(device: torch.device, *, model_name: str, is_clip: bool) -> MetricFunction:
    """100 × the cosine between CLIP's image embeddings or DINO's class tokens, after the model's own preprocessing."""
    import transformers

    model_class: Any = transformers.CLIPVisionModelWithProjection if is_clip else transformers.AutoModel
    model = model_class.from_pretrained(model_name).to(device).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(model_name)

    def compute_similarity(image: Tensor, target: Tensor) -> Tensor:
        inputs = processor(images=[_to_pil_image(image), _to_pil_image(target)], return_tensors="pt")
        output = model(**inputs.to(device))
        embeddings = output.image_embeds if is_clip else output.last_hidden_state[:, 0]
        return 100 * torch.cosine_similarity(embeddings[0], embeddings[1], dim=0)

    return compute_similarity


def _load_dreamsim(device: torch.device) -> MetricFunction:
    from dreamsim import dreamsim

    model, preprocess = dreamsim(device=str(device), cache_dir=str(cached_assets_path("crimedit", "dreamsim")))
    return lambda *images: model(*(preprocess(_to_pil_image(image)).to(device) for image in images))


def _load_inception(device: torch.device) -> MetricFunction:
    from torchmetrics.image.fid import FrechetInceptionDistance

    network = FrechetInceptionDistance(INCEPTION_FEATURE_COUNT).inception.to(device)
    return lambda image, target: network(to_uint8(torch.cat([image, target])))


class _PrecomputedFeatures(nn.Identity):
    """A feature extractor for torchmetrics that passes through features which are already extracted."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.num_features = feature_count


def compute_frechet_distance(features: Tensor) -> float:
    """`features` [images, 2, features] holds those of each result and of its target."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    if len(features) < 2:
        raise ValueError(f"FID needs at least 2 images, got {len(features)}")
    distance = FrechetInceptionDistance(_PrecomputedFeatures(features.shape[-1]))
    distance.update(features[:, 0], real=False)
    distance.update(features[:, 1], real=True)
    return float(distance.compute())


def get_metrics(clip_model: str | None = None, dino_model: str | None = None) -> dict[str, Metric]:
    """All metrics by lowercase name. The models are Hugging Face names or directories."""
    clip_model = clip_model or DEFAULT_CLIP_MODEL
    dino_model = dino_model or DEFAULT_DINO_MODEL
    load_clip = partial(_load_cosine_similarity, model_name=clip_model, is_clip=True)
    load_dino = partial(_load_cosine_similarity, model_name=dino_model, is_clip=False)
    metrics = (
        Metric(name="PSNR", backbone="RGB, mean over images", higher_is_better=True, load_function=_load_psnr),
        Metric(name="SSIM", backbone="11×11 Gaussian window", higher_is_better=True, load_function=_load_ssim),
        Metric(name="LPIPS", backbone="AlexNet, version 0.1", higher_is_better=False, load_function=_load_lpips),
        Metric(name="CLIP", backbone=clip_model, higher_is_better=True, load_function=load_clip),
        Metric(name="DINO", backbone=dino_model, higher_is_better=True, load_function=load_dino),
        Metric(name="DreamSim", backbone="ViT-B/16 ensemble", higher_is_better=False, load_function=_load_dreamsim),
        Metric(
            name="FID",
            backbone="InceptionV3 of torch-fidelity",
            higher_is_better=False,
            load_function=_load_inception,
            reduce_values=compute_frechet_distance,
        ),
    )
    return {metric.name.lower(): metric for metric in metrics}


def load_metrics(
    metrics: Iterable[Metric], device: torch.device
) -> tuple[dict[Metric, MetricFunction], dict[Metric, str]]:
    """The functions of the metrics that load, and an error message for each of the others. None is substituted."""
    functions = {}
    errors = {}
    for metric in metrics:
        try:
            functions[metric] = metric.load_function(device)
        except Exception as error:  # each of five libraries has its own exception types for a failed download
            first_line = str(error).strip().partition("\n")[0]
            errors[metric] = f"{type(error).__name__}: {first_line}"
            logger.warning("%s (%s) is not computed. %s", metric.name, metric.backbone, errors[metric])
    return functions, errors
