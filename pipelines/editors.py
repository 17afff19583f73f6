"""The crop editors of CrimEdit and GENIE: one sampling pass on one window, on either backend."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ..imaging import Box
from ..imaging.stitching import CropPrediction, StitchMethod
from ..models.config import ModelConfig, Task
from ..models.effect_detector import Detection
from ..models.genie.reference_encoder import EncodedReference
from ..samplers.backend import Backend, SamplingInputs, StepCallback, prepare_reference
from ..samplers.conditioning import (
    combine_masks,
    dilate_mask,
    downsample_mask,
    has_effect_detector,
    prepare_conditioning,
    prepare_masks,
)
from ..samplers.guidance import Guidance
from ..samplers.reference_attention import FusionOptions
from ..samplers.schedules import generate_noise, get_schedule
from .types import CropDetector, CropRequest, EditOptions

STITCH_METHODS: dict[str, StitchMethod] = {"latent_unet": "latent", "patch_unet": "legacy", "pixel_unet": "pixel"}
_CHANGED_ALPHA = 0.1
_DECODE_MARGIN = 4  # latent cells, from which the stitch estimates the decoder's drift


def require_task(config: ModelConfig, task: Task) -> None:
    """Raise a ValueError that names suitable weights, unless those with `config` can do `task`."""
    if task in config.inference.scales:
        return
    from ..models.pretrained.registry import find_models_for_task

    bundled_kind = "GENIE" if task == "replace" else "CrimEdit"
    alternatives = "; ".join(f"{spec.name} ({spec.summary})" for spec in find_models_for_task(task))
    message = (
        f"These weights can {' and '.join(config.inference.scales)}, but not {task}. "
        f"The bundled {bundled_kind} weights can {task}. Also able: {alternatives}."
    )
    if task == "insert":
        message += " To move with weights that only remove, make them the remover, or set new_effects to carried."
    raise ValueError(message)


def create_guidance(
    config: ModelConfig, remove_mask: Tensor | None, insert_mask: Tensor | None, options: EditOptions
) -> Guidance:
    """The guidance for masks from `prepare_masks`. Raises ValueError if the model cannot do their tasks."""
    if remove_mask is not None:
        require_task(config, "remove")
    if insert_mask is not None:
        require_task(config, "insert")
    inference = config.inference
    guide_inserted_object = options.guide_inserted_object
    if guide_inserted_object is None:
        guide_inserted_object = inference.guide_inserted_object
    guidance = Guidance(
        remove_mask,
        insert_mask,
        remove_scale=options.get_scale(inference, "remove"),
        insert_scale=options.get_scale(inference, "insert"),
        rule=options.rule or inference.rule,
        switch=options.switch,
        region=options.region or inference.guidance_region,
        guide_inserted_object=guide_inserted_object,
        guided_until=inference.guided_until,
    )
    if guidance.max_scale and len(inference.scales) == 1:
        raise ValueError(
            f"Guidance needs a model that can both remove and insert, got a scale of {guidance.max_scale}. "
            "Set the scale to 0 or auto."
        )
    return guidance


def get_changed_cells(alpha: Tensor, mask: Tensor) -> Box:
    """The latent cells worth decoding, from the model's `alpha` and the `mask`, both [h,w].

    In a one-step edit, the decoder costs more than the UNet.
    """
    changed = Box.from_mask(alpha, _CHANGED_ALPHA) | Box.from_mask(mask)
    return changed.expand_by(_DECODE_MARGIN) & Box.from_image(alpha)


@dataclass(frozen=True)
class BackendDetector:
    """The `CropDetector` of a backend whose model has an effect detector."""

    backend: Backend

    @property
    def size(self) -> int:
        return self.backend.config.inference.size

    def __call__(self, image: Tensor, mask: Tensor) -> Detection:
        binary_mask = dilate_mask(mask[None, None], self.backend.config.inference.dilation)
        detection = self.backend.detect_effects(image.movedim(-1, 0)[None], binary_mask)
        return Detection(*(tensor.float().cpu() for tensor in detection))


class BackendEditor:
    """What the editors of this package's own weights share."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def config(self) -> ModelConfig:
        return self.backend.config

    @property
    def size(self) -> int:
        return self.config.inference.size

    @property
    def stitch_method(self) -> StitchMethod:
        return STITCH_METHODS[self.config.architecture]

    def _prepare_masks(self, request: CropRequest) -> tuple[Tensor | None, Tensor | None]:
        remove_mask = None if request.remove_mask is None else request.remove_mask[None, None]
        insert_mask = None if request.insert_mask is None else request.insert_mask[None, None]
        return prepare_masks(self.config, remove_mask, insert_mask)

    def _prepare_inputs(
        self,
        request: CropRequest,
        masks: tuple[Tensor | None, Tensor | None],
        options: EditOptions,
        on_step: StepCallback,
        detection: Detection | None = None,
    ) -> SamplingInputs:
        images = request.image.movedim(-1, 0)[None]
        conditioning = prepare_conditioning(
            self.backend, images, *masks, shape_control=options.shape_control, detection=detection
        )
        sigmas, sampler = get_schedule(self.config.inference, options.steps, options.fast)
        noise = generate_noise(conditioning.initial_latent.shape, options.seed)
        return SamplingInputs(conditioning, noise=noise, sigmas=sigmas, sampler=sampler, on_step=on_step)

    def _decode_image(self, latents: Tensor) -> Tensor:
        return self.backend.decode_latents(latents)[0].movedim(0, -1)


class CrimEditEditor(BackendEditor):
    """Removes, inserts, or does both in one pass."""

    @property
    def detector(self) -> CropDetector | None:
        return BackendDetector(self.backend) if has_effect_detector(self.config) else None

    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction:
        masks = self._prepare_masks(request)
        guidance = create_guidance(self.config, *masks, options)
        # The effect map shows existing effects only, so it cannot bound the change of an insertion.
        detection = None
        if self.detector is not None and request.remove_mask is not None and request.insert_mask is None:
            detection = request.detection or self.detector(request.image, request.remove_mask)
        output = self.backend.sample_tasks(self._prepare_inputs(request, masks, options, on_step, detection), guidance)

        object_mask = combine_masks(*masks)
        if output.alpha is not None:
            return self._decode_with_alpha(request.image, output.latents, output.alpha.cpu(), object_mask, options.fast)
        change_mask = None
        if detection is not None:
            change_mask = combine_masks(detection.effect_map, object_mask)[0, 0]
        elif self.config.inference.mask_fill_value is not None:
            change_mask = object_mask[0, 0]  # such a model repaints its mask, and any other change is drift
        return CropPrediction(self._decode_image(output.latents), self.stitch_method, change_mask=change_mask)

    def _decode_with_alpha(
        self, image: Tensor, latents: Tensor, alpha: Tensor, object_mask: Tensor, fast: bool
    ) -> CropPrediction:
        """Decode the output of a model that predicts what it changed. With `fast`, only that part is decoded."""
        change_mask = F.interpolate(alpha, image.shape[:2], mode="bilinear")[0, 0]
        if not fast:
            return CropPrediction(self._decode_image(latents), self.stitch_method, change_mask=change_mask)
        cells = get_changed_cells(alpha[0, 0], downsample_mask(object_mask, alpha.shape[2:])[0, 0])
        decoded_box = Box(*(edge * self.config.downscale for edge in cells))
        image = image.clone()
        image[decoded_box.slices] = self._decode_image(latents[(..., *cells.slices)])
        return CropPrediction(image, self.stitch_method, change_mask=change_mask, decoded_box=decoded_box)


class GenieEditor(BackendEditor):
    """Repaints `request.remove_mask` from `request.reference`."""

    # The windows of one edit share a reference, which is encoded once.
    _cached_reference: tuple[Tensor, bool, EncodedReference] | None = None

    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction:
        require_task(self.config, "replace")
        if request.reference is None:
            raise ValueError("reference is required: GENIE repaints the mask from a reference image.")
        output = self.backend.sample_reference(
            reference=self._encode_reference(request.reference, options.sam),
            inputs=self._prepare_inputs(request, self._prepare_masks(request), options, on_step),
            cfg=options.get_scale(self.config.inference, "replace"),
            options=FusionOptions(options.reference_strength, sam=options.sam, arsm=options.arsm, paf=options.paf),
        )
        return CropPrediction(self._decode_image(output.latents), self.stitch_method, reference=request.reference)

    def _encode_reference(self, reference: Tensor, sam: bool) -> EncodedReference:
        if self._cached_reference is not None:
            cached_image, cached_sam, encoded = self._cached_reference
            if cached_sam == sam and cached_image.equal(reference):
                return encoded
        encoded = prepare_reference(self.backend, [reference.movedim(-1, 0)[None]], (self.size, self.size), sam)
        self._cached_reference = (reference.clone(), sam, encoded)
        return encoded
