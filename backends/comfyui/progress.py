"""The host's progress bar, latent previews and cancellation."""

from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.utils
import latent_preview
from torch import Tensor

from ...samplers.backend import StepCallback


def create_sampler_callback(
    model: Any, step_count: int, on_step: StepCallback, item_index: int = 0, item_count: int = 1
) -> Callable[[int, Tensor, Tensor, int], None]:
    """Return the callback for the host's sampler, for item `item_index` of a batch of `item_count`."""
    previewer = latent_preview.get_previewer(model.load_device, model.model.latent_format)
    bar = comfy.utils.ProgressBar(item_count * step_count)

    def report_step(step: int, denoised: Tensor, x: Tensor, total_steps: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        preview = previewer and previewer.decode_latent_to_preview_image("JPEG", denoised)
        bar.update_absolute(item_index * step_count + step + 1, preview=preview)
        on_step(step + 1, step_count)

    return report_step
