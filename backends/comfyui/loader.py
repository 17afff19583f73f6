"""Loads a weight file as ComfyUI's MODEL and VAE."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import torch
from comfy.diffusers_convert import convert_vae_state_dict
from comfy.ldm.models.autoencoder import AutoencoderKL
from torch import nn

from ...models.architectures import get_architecture
from ...models.config import ModelConfig, UNetConfig, VaeConfig
from ...models.effect_detector import EffectDetector
from ...models.genie.attention_fusion import build_fusion_blocks
from ...models.genie.depth_anything import DepthChannels
from ...models.genie.reference_encoder import ReferenceEncoder
from ...models.genie.sites import find_unreachable_keys, get_reference_unet_config, remove_layers
from ...models.pixel_config import PixelUNetConfig
from ...models.pretrained.state_dict import Shapes, StateDict, get_shapes
from ...models.serialization import Tensors, Weights, add_prefix, load_weights
from ...models.task_embeddings import build_task_embeddings
from .unet import HostModel, HostModelConfig, HostSdxlModel, HostUNet, get_unet_arguments

ATTACHMENT_KEY = "crimedit"

# Returns an uninitialized network and its tensors under that network's keys.
type NetworkBuilder = Callable[[Weights], tuple[nn.Module, Tensors]]


@dataclass(frozen=True, kw_only=True)
class ModelAttachment:
    """What stays with the MODEL through LoRA loaders and other patches. The networks are model patchers."""

    config: ModelConfig
    tasks: Any = None  # CrimEdit's embeddings
    detector: Any = None  # a pixel_unet's EffectDetector
    encoder: Any = None  # GENIE's ReferenceEncoder
    reference: Any = None  # GENIE's reference UNet and fusion blocks
    depth: Any = None  # a 13-channel model's DepthChannels


def has_model_attachment(model: Any) -> bool:
    return model.get_attachment(ATTACHMENT_KEY) is not None


def get_model_attachment(model: Any, kind: str | None = None) -> ModelAttachment:
    attachment = model.get_attachment(ATTACHMENT_KEY)
    if attachment is None or (kind and attachment.config.kind != kind):
        loader = f"the {kind} loader" if kind else "a loader of this pack"
        if attachment:
            found = f"holds {attachment.config.kind} weights"
        else:
            found = "comes from another loader. To edit with that model, connect it through CrimEdit Inpainter"
        raise ValueError(f"This node needs the model from {loader}, and the one connected {found}.")
    return attachment


def _get_host_keys(config: UNetConfig) -> dict[str, str]:
    """Map diffusers' keys to the host's."""
    return comfy.utils.unet_to_diffusers(get_unet_arguments(config))


def _rename_unet_keys(tensors: Tensors, config: UNetConfig) -> Tensors:
    host_keys = _get_host_keys(config)
    return {host_keys.get(key, key): tensor for key, tensor in tensors.items()}


def get_vae_arguments(config: VaeConfig, latent_channels: int = 4) -> dict[str, Any]:
    layout = {
        "double_z": True,
        "z_channels": latent_channels,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": config.widths[0],
        "ch_mult": [width // config.widths[0] for width in config.widths],
        "num_res_blocks": config.layers,
        "attn_resolutions": [],
    }
    return {"ddconfig": layout, "embed_dim": latent_channels}


class _EagerOperations(comfy.ops.disable_weight_init):
    """Under dynamic VRAM, the host's Linear has no weight, and so no shape, until one is loaded."""

    Linear = nn.Linear


class ComfyUIValidator:
    """The `NetworkValidator` for conversions inside ComfyUI, which does not ship diffusers."""

    def get_unet_shapes(self, config: UNetConfig) -> Shapes:
        with torch.device("meta"):
            shapes = get_shapes(HostUNet(config, **get_unet_arguments(config), operations=_EagerOperations))
        # The host maps both of diffusers' names for the added embedding to one layer.
        keys = {key: host_key for key, host_key in _get_host_keys(config).items() if "class_embedding" not in key}
        return {key: shapes[host_key] for key, host_key in keys.items() if host_key in shapes}

    def validate_vae(self, state_dict: StateDict, config: VaeConfig) -> None:
        with torch.device("meta"):
            shapes = get_shapes(AutoencoderKL(**get_vae_arguments(config)))
        StateDict(state_dict.name, convert_vae_state_dict(state_dict.tensors)).validate_shapes(shapes)


def _read_tensors(path: Path) -> Tensors:
    """The host's reader honors --disable-mmap, and lets dynamic VRAM read tensors from the file."""
    return comfy.utils.load_torch_file(str(path))


def _reload_patcher(build_network: NetworkBuilder, source: Path | Weights, disable_dynamic: bool = False) -> Any:
    weights = source if isinstance(source, Weights) else load_weights(source, read_tensors=_read_tensors)
    return _create_patcher(build_network, weights, disable_dynamic)


def _create_patcher(build_network: NetworkBuilder, weights: Weights, disable_dynamic: bool = False) -> Any:
    """Load a network and put it under the host's memory management."""
    network, tensors = build_network(weights)
    comfy.model_management.archive_model_dtypes(network.eval().requires_grad_(False))
    # Looked up at each call, because the host replaces CoreModelPatcher after start-up.
    patcher_type = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = patcher_type(
        network,
        load_device=comfy.model_management.get_torch_device(),
        offload_device=comfy.model_management.unet_offload_device(),
    )
    network.to(patcher.offload_device)
    weights.load_into_module(getattr(network, "diffusion_model", network), tensors, assign=patcher.is_dynamic())
    # TorchCompileModel, hooks and multi-GPU clones load an independent copy through this.
    patcher.cached_patcher_init = (_reload_patcher, (build_network, weights.path or weights))
    return patcher


def _create_host_config(weights: Weights) -> HostModelConfig:
    tensors = weights.get_part("unet")
    return HostModelConfig(weights.config, comfy.utils.calculate_parameters(tensors), comfy.utils.weight_dtype(tensors))


def _get_compute_dtype(weights: Weights) -> torch.dtype:
    host_config = _create_host_config(weights)
    return host_config.manual_cast_dtype or host_config.unet_config["dtype"]


def _build_model(weights: Weights) -> tuple[nn.Module, Tensors]:
    config = weights.config
    tensors = weights.get_part("unet")
    if isinstance(config.unet, UNetConfig):
        tensors = _rename_unet_keys(tensors, config.unet)
    for name in get_architecture(config).denoiser_type.get_part_names(config.unet):
        tensors |= add_prefix(f"denoiser.{name}", weights.get_part(name))
    model_type = HostSdxlModel if config.pooled_dim else HostModel
    return model_type(_create_host_config(weights), config), tensors


def _build_detector(weights: Weights) -> tuple[nn.Module, Tensors]:
    assert isinstance(weights.config.unet, PixelUNetConfig)
    return EffectDetector(weights.config.unet, comfy.ops.manual_cast), weights.get_part("detector")


def _build_depth_channels(weights: Weights) -> tuple[nn.Module, Tensors]:
    assert weights.config.depth
    return DepthChannels(weights.config.depth, comfy.ops.manual_cast), weights.get_part("depth")


def _build_reference_encoder(weights: Weights) -> tuple[nn.Module, Tensors]:
    encoder = ReferenceEncoder(weights.config, comfy.ops.manual_cast)
    return encoder.to(_get_compute_dtype(weights)), weights.get_part("reference_encoder")


def _build_reference_networks(weights: Weights) -> tuple[nn.Module, Tensors]:
    config = get_reference_unet_config(weights.config)
    dtype = _get_compute_dtype(weights)
    unet = HostUNet(config, **get_unet_arguments(config), dtype=dtype, operations=comfy.ops.manual_cast)
    host_keys = _get_host_keys(config)
    remove_layers(unet, [host_keys[key] for key in find_unreachable_keys(host_keys, config)])
    networks = nn.ModuleDict({"unet": unet, "fusion": build_fusion_blocks(weights.config, comfy.ops.manual_cast)})
    tensors = add_prefix("unet", _rename_unet_keys(weights.get_part("reference_unet"), config))
    return networks.to(dtype), tensors | add_prefix("fusion", weights.get_part("fusion"))


def _load_vae(weights: Weights) -> Any:
    config = weights.config.vae
    if not config:
        return comfy.sd.VAE({"pixel_space_vae": torch.tensor(1.0)}, dtype=torch.float32)
    tensors = convert_vae_state_dict(weights.get_part("vae"))
    vae = comfy.sd.VAE(dict(tensors), config={"params": get_vae_arguments(config)})
    weights.validate_keys(vae.first_stage_model.state_dict(), tensors)  # the host only warns
    return vae


def load_model(weights: Weights) -> tuple[Any, Any]:
    """Return the MODEL and the VAE."""
    config = weights.config
    model = _create_patcher(_build_model, weights)
    tasks = None
    if not config.genie:
        tasks = build_task_embeddings(config)
        weights.load_into_module(tasks, weights.get_part("tasks"), assign=False)
    attachment = ModelAttachment(
        config=config,
        tasks=tasks,
        detector=_create_patcher(_build_detector, weights) if get_architecture(config).has_detector else None,
        encoder=_create_patcher(_build_reference_encoder, weights) if config.genie else None,
        reference=_create_patcher(_build_reference_networks, weights) if config.genie else None,
        depth=_create_patcher(_build_depth_channels, weights) if config.depth else None,
    )
    model.set_attachments(ATTACHMENT_KEY, attachment)
    return model, _load_vae(weights)


def load_model_file(path: Path, kind: str | None = None) -> tuple[Any, Any]:
    """Return the MODEL and the VAE of a `.safetensors` weight file, which must be of `kind` if that is given."""
    return load_model(load_weights(path, kind, read_tensors=_read_tensors))
