"""Cross-task guidance as a ComfyUI GUIDER, for any MODEL, and the SAMPLER of a weight file's recipe."""

from typing import Any

import comfy.model_sampling
import comfy.samplers
import torch.nn.functional as F
from torch import Tensor

from ...models.config import InferenceConfig
from ...models.noise_schedule import SIGMAS
from ...samplers.guidance import Guidance, combine_predictions
from ...samplers.solvers import rescale_to_unit_variance


def _flatten_frames(latent: Tensor) -> Tensor:
    """Fold the frame axis of a [B, C, T, h, w] latent into its channels, so that [B, 1, h, w] maps broadcast."""
    return latent.flatten(1, -3)


class CrossTaskGuider(comfy.samplers.CFGGuider):
    def __init__(self, model: Any, removal: Any, insertion: Any, guidance: Guidance) -> None:
        super().__init__(model)
        self.guidance = guidance
        # Other packs read the first cond as the positive one, so an insertion reverses the order.
        self.order = 1 if guidance.remove_mask is not None else -1
        self.set_conds(*(removal, insertion)[:: self.order])
        self.set_cfg(1 + guidance.max_scale)

    def _to_schedule_sigma(self, sigma: float) -> float:
        """`Guidance` works on Stable Diffusion's 1,000 timesteps. A flow model's sigma is its time in 0..1."""
        if isinstance(self.inner_model.model_sampling, comfy.model_sampling.CONST):
            return float(SIGMAS[min(round(sigma * len(SIGMAS)), len(SIGMAS) - 1)])
        return sigma

    def _get_concat_latent(self, x: Tensor) -> Tensor | None:
        """Return one mask channel and the conditioning image's latent, which the "larger change" rule needs."""
        cond = self.conds["positive"][0]
        if "noise_concat" in cond:
            return cond["noise_concat"]
        latent = cond.get("concat_latent_image", next(iter(cond.get("reference_latents", [])), None))
        if latent is None or latent.shape[1:] != x.shape[1:]:
            return None
        return F.pad(_flatten_frames(self.inner_model.process_latent_in(latent)), (0, 0, 0, 0, 1, 0))

    def predict_noise(self, x: Tensor, timestep: Tensor, model_options: Any = None, seed: int | None = None) -> Tensor:
        """Return the denoised latent; the name is the host's."""
        options = model_options or {}
        model = self.inner_model
        weights = self.guidance.get_weights(self._to_schedule_sigma(float(timestep[0])), x.shape[-2:], x.device)
        positive = self.conds["positive"]
        is_required = weights.required_branches[:: self.order]
        conds = [positive if is_required[0] else None, self.conds["negative"] if is_required[1] else None]
        outputs = comfy.samplers.calc_cond_batch(model, conds, x, timestep, options)
        predictions = [None if cond is None else _flatten_frames(out) for cond, out in zip(conds, outputs, strict=True)]
        removal, insertion = predictions[:: self.order]
        if weights.unassigned_mask is not None:
            weights = weights.assign_by_change(removal, insertion, self._get_concat_latent(x))

        # The host's hooks take one scale. They get each pixel's own task as the positive prediction, and as the
        # negative the one with which that scale gives Eq. 5. For plain CTG those are the two branches themselves.
        unguided = combine_predictions(removal, insertion, -weights.insertion_weight).reshape(x.shape)
        guided = combine_predictions(removal, insertion, weights.matrix).reshape(x.shape)
        outputs = [unguided, unguided + (unguided - guided) / (self.guidance.max_scale or 1)]
        for hook in options.get("sampler_pre_cfg_function", []):
            arguments = {"input": x, "sigma": timestep, "timestep": timestep, "model": model, "model_options": options}
            outputs = hook({"conds": conds, "conds_out": outputs, "cond_scale": self.cfg, **arguments})
        return comfy.samplers.cfg_function(model, *outputs, self.cfg, x, timestep, options, positive, conds[1])


class RecipeSampler(comfy.samplers.KSAMPLER):
    """The host's solver, with the initial noise and the final rescaling of a weight file's recipe."""

    def __init__(self, inference: InferenceConfig, sampler: str) -> None:
        super().__init__(comfy.samplers.sampler_object(sampler).sampler_function)
        self.inference = inference

    def max_denoise(self, model_wrap: Any, sigmas: Tensor) -> bool:
        return False

    def sample(
        self, model_wrap: Any, sigmas: Tensor, extra_args: Any, callback: Any, noise: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        noise = noise * (self.inference.noise_scale / self.inference.sigmas[0])
        samples = super().sample(model_wrap, sigmas, extra_args, callback, noise, *args, **kwargs)
        # The first part of a split schedule is not rescaled: another sampler continues from it.
        return rescale_to_unit_variance(samples, min(float(sigmas[-1]), self.inference.sigmas[-1]))
