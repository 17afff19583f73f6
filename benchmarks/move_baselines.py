"""The CrimEdit paper's two baselines for movement (section 6.2), which use the same weights as S-CTG."""

from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.imaging.stitching import CropPrediction
from crimedit.models.genie.sites import get_token_grid
from crimedit.pipelines.editors import CrimEditEditor
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.samplers.backend import SamplingInputs, SamplingOutput, StepCallback
from crimedit.samplers.guidance import Guidance
from torch import Tensor


class CrossAttentionMaskingBackend(DiffusersBackend):
    """One unguided branch, in which each pixel attends only to the task embedding of its nearer mask.

    It needs cross-attention layers, which the `pixel_unet` architecture does not have.
    """

    def sample_tasks(self, inputs: SamplingInputs, guidance: Guidance) -> SamplingOutput:
        size = (inputs.noise.shape[2], inputs.noise.shape[3])
        weights = replace(guidance, rule="nearer mask").get_weights(inputs.sigmas[0], size)
        # With flip averaging, every second call of the UNet is on the mirrored image.
        insertion_weights = deque([weights.insertion_weight])
        if getattr(self.config.unet, "flip_average", False):
            insertion_weights.appendleft(weights.insertion_weight.flip(3))
        insertion_context, _ = self.networks.get_task_embeddings(["insert"])

        def blend_by_region(layer: Any, layer_inputs: tuple[Tensor], removal_output: Tensor) -> Tensor:
            grid = get_token_grid(removal_output.shape[1], size, self.config.patch_size)
            weight = F.adaptive_avg_pool2d(insertion_weights[0], grid).flatten(2).mT.to(removal_output)
            return torch.lerp(removal_output, layer.forward(layer_inputs[0], insertion_context), weight)

        with ExitStack() as hooks:
            hooks.enter_context(self.networks.unet.register_forward_pre_hook(lambda *_: insertion_weights.rotate()))
            for name, layer in self.networks.unet.named_modules():
                if name.endswith("attn2"):
                    hooks.enter_context(layer.register_forward_hook(blend_by_region))
            return super().sample_tasks(inputs, Guidance(guidance.remove_mask, None))


class RemoveThenInsertEditor(CrimEditEditor):
    """Two passes over one window: remove both masks, paste the object back, and insert it.

    The passes share the steps of a single pass, as the paper's N_r + N_i = 50 does. Removal gets the odd step.
    """

    def predict(self, request: CropRequest, options: EditOptions, on_step: StepCallback) -> CropPrediction:
        if request.remove_mask is None or request.insert_mask is None:
            return super().predict(request, options, on_step)
        step_count = options.steps or len(self.config.inference.sigmas) - 1
        if step_count < 2:
            raise ValueError(f"two passes need at least 2 steps, got {step_count}")
        insertion_steps = step_count // 2

        both_masks = torch.maximum(request.remove_mask, request.insert_mask)
        removal = CropRequest(task="remove", image=request.image, remove_mask=both_masks)
        background = super().predict(removal, replace(options, steps=step_count - insertion_steps), on_step).image

        pasted = torch.lerp(background, request.image, request.insert_mask[..., None])
        insertion = CropRequest(task="insert", image=pasted, insert_mask=request.insert_mask)
        return super().predict(insertion, replace(options, steps=insertion_steps), on_step)
