"""Patches Progressive Attention Fusion into a MODEL."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import comfy.samplers
import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...models.genie.reference_encoder import EncodedReference
from ...models.genie.sites import ReferenceFeaturesComplete, list_fusion_sites
from ...samplers.reference_attention import FusionOptions, FusionPass
from .loader import get_model_attachment

PATCH_KEY = "crimedit_paf"
SCALE_MAP_HOOK = "crimedit_scale_map_hook"  # a transformer option: a function that receives ARSM's maps of each pass
NORMALIZED_FEATURES = "crimedit_normalized_features"

type TransformerOptions = dict[str, Any]
type SiteIndices = dict[tuple[str, int, int], int]  # by the host's name of the block


def _get_site_index(options: TransformerOptions, site_indices: SiteIndices) -> int | None:
    return site_indices.get((*options["block"], options["block_index"]))


def _extract_reference_features(
    unet: Any, reference: EncodedReference, x: Tensor, timestep: Tensor, site_indices: SiteIndices
) -> list[Tensor]:
    features: list[Tensor] = []

    def store_features(q: Tensor, k: Tensor, v: Tensor, options: TransformerOptions) -> tuple[Tensor, Tensor, Tensor]:
        if _get_site_index(options, site_indices) is not None:
            features.append(q)
        if len(features) == len(site_indices):
            raise ReferenceFeaturesComplete
        return q, k, v

    options = {"patches": {"attn1_patch": [store_features]}}
    timesteps = timestep.expand(len(reference.latent))
    with suppress(ReferenceFeaturesComplete):
        unet(reference.latent.to(x), timesteps, reference.context.to(x), transformer_options=options)
    return features


def _add_fusion_patches(
    options: TransformerOptions, unet: Any, fusion: FusionPass, site_indices: SiteIndices
) -> TransformerOptions:
    """The two patches are the outermost, so that other packs' patches may reshape the tokens between them."""

    def store_input(q: Tensor, k: Tensor, v: Tensor, options: TransformerOptions) -> tuple[Tensor, Tensor, Tensor]:
        options[NORMALIZED_FEATURES] = q
        return q, k, v

    def fuse_output(structural: Tensor, options: TransformerOptions) -> Tensor:
        site_index = _get_site_index(options, site_indices)
        if site_index is None:
            return structural
        path, index = options["block"]
        layers = unet.middle_block if path == "middle" else unet.output_blocks[index]
        attention = partial(layers[1].transformer_blocks[options["block_index"]].attn1, transformer_options=options)
        kernel = partial(optimized_attention, transformer_options=options)
        return fusion.fuse_reference(site_index, options[NORMALIZED_FEATURES], structural, attention, kernel)

    patches = dict(options.get("patches", {}))
    patches["attn1_patch"] = [store_input, *patches.get("attn1_patch", [])]
    patches["attn1_output_patch"] = [*patches.get("attn1_output_patch", []), fuse_output]
    return {**options, "patches": patches}


def _get_progress(options: TransformerOptions) -> float:
    """Return the fraction of the sampling steps that are complete."""
    schedule = options["sample_sigmas"]
    return int((schedule[1:-1] >= options["sigmas"][0]).sum()) / (len(schedule) - 1)


def apply_paf(
    model: Any, reference: EncodedReference, fusion_options: FusionOptions, start: float = 0, end: float = 1
) -> Any:
    """Return a clone that fuses `reference` into its positive cond, from fraction `start` to `end` of the steps."""
    attachment = get_model_attachment(model, "GENIE")
    networks = attachment.reference.model
    site_indices = {site.block: index for index, site in enumerate(list_fusion_sites(attachment.config.sd_unet))}

    def wrap_forward(forward: Any, x: Tensor, timesteps: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        *inputs, options = args
        cond_types = options["cond_or_uncond"]
        batch_size = len(x) // len(cond_types)
        rows = [row for row in range(len(x)) if cond_types[row // batch_size] == 0]
        if not (rows and fusion_options.strength and start <= _get_progress(options) < end):
            return forward(x, timesteps, *args, **kwargs)
        if reference.latent.shape[-2:] != x.shape[-2:]:
            raise ValueError(
                f"The reference was encoded for latents of {tuple(reference.latent.shape[-2:])}, and these are "
                f"{tuple(x.shape[-2:])}. Connect the image being repainted to the reference encoder's target."
            )
        features = _extract_reference_features(networks["unet"], reference, x, timesteps[:1], site_indices)
        fusion = FusionPass(
            blocks=networks["fusion"],
            reference_features=[site_features[:batch_size] for site_features in features],
            rows=rows,
            latent_size=(x.shape[2], x.shape[3]),
            patch=attachment.config.patch_size,
            options=fusion_options,
            scale_maps=[] if SCALE_MAP_HOOK in options else None,
        )
        patched_options = _add_fusion_patches(options, forward.class_obj, fusion, site_indices)
        output = forward(x, timesteps, *inputs, patched_options, **kwargs)
        if fusion.scale_maps:
            options[SCALE_MAP_HOOK](fusion.scale_maps)
        return output

    patched = model.clone()
    patched.remove_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, PATCH_KEY)
    patched.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, PATCH_KEY, wrap_forward)
    patched.set_additional_models(PATCH_KEY, [attachment.reference])
    return patched


def clone_with_output_hook(model: Any, option: str, hook: Callable[[Any], None]) -> Any:
    """Return a clone that calls `hook` with what the UNet reports under the transformer option `option`."""
    model = model.clone()
    model.model_options["transformer_options"][option] = hook
    return model


def compute_scale_maps(model: Any, positive: Any, latent: Tensor) -> list[Tensor]:
    """Return ARSM's maps from one more pass over a sampled latent, at the recipe's lowest noise level."""
    scale_maps: list[Tensor] = []
    guider = comfy.samplers.CFGGuider(clone_with_output_hook(model, SCALE_MAP_HOOK, scale_maps.extend))
    guider.set_conds(positive, positive)
    sigmas = torch.tensor([get_model_attachment(model, "GENIE").config.inference.sigmas[-2], 0])
    guider.sample(torch.zeros_like(latent), latent, comfy.samplers.sampler_object("euler"), sigmas, disable_pbar=True)
    if not scale_maps:
        raise ValueError("ARSM did not run. Connect the model from GENIE Apply PAF, with ARSM on and a start of 0.")
    return scale_maps
