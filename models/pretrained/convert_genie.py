"""Converters for the models that repaint from a reference."""

import logging

import torch
from torch import nn

from ..config import ModelConfig
from ..genie.attention_fusion import build_fusion_blocks
from ..genie.sites import list_fusion_sites
from ..genie.spatial_alignment import SpatialAlignment
from ..serialization import Tensors, add_prefix
from .convert_components import convert_depth, convert_image_encoder, convert_reference_unet, convert_unet, convert_vae
from .spec import Conversion
from .state_dict import StateDict, get_shapes

logger = logging.getLogger(__name__)

RELEASED_MIX = (0.2, 0.5, 0.3)  # GENIE's code fixes the structural, synergistic and appearance weights


def _split_networks(state_dict: StateDict, *names: str) -> list[StateDict]:
    """Return the named networks of a file that holds several. Others are skipped, as in their authors' loaders."""
    if skipped := sorted({key.split(".")[0] for key in state_dict.tensors} - set(names)):
        logger.warning("%s also holds %s, which its authors' code does not load.", state_dict.name, ", ".join(skipped))
    return [state_dict.filter_prefix(name) for name in names]


def _convert_reference_networks(
    conversion: Conversion, unet: StateDict, encoder: StateDict, projection: StateDict
) -> Tensors:
    config = conversion.spec.config
    assert config.genie
    context_dim = config.unet.context_dim
    shapes = {"weight": (context_dim, config.genie.image_encoder.width), "bias": (context_dim,)}
    linear = projection.rename_keys({r"^projector\.": ""}).validate_shapes(shapes)
    tensors = convert_reference_unet(conversion, unet) | convert_image_encoder(encoder, config.genie.image_encoder)
    return tensors | add_prefix("reference_encoder.projection", linear)


def convert_mimicbrush(conversion: Conversion) -> Tensors:
    """Its checkpoint overwrites both base UNets and the image encoder, so none of those is downloaded."""
    config = conversion.spec.config
    assert config.depth
    unet, reference, encoder, projection, guider = _split_networks(
        conversion.files["checkpoint"], "unet", "referencenet", "image_encoder", "image_proj", "depth_guider"
    )
    tensors = convert_unet(conversion, unet) | _convert_reference_networks(conversion, reference, encoder, projection)
    return tensors | convert_vae(conversion) | convert_depth(conversion.files["depth"], guider, config.depth)


def _split_fusion_blocks(unet: StateDict, config: ModelConfig) -> tuple[StateDict, Tensors]:
    """Separate GENIE's UNet from the modules that its code attaches. One of those, `ref_cross_attn`, is unused."""
    rules = {}
    for index, site in enumerate(list_fusion_sites(config.sd_unet)):
        rules[rf"^{site.path}\.scale_predictor_ref"] = f"fusion.{index}.arsm"
        rules[rf"^{site.path}\.new_cross_attn"] = f"fusion.{index}.appearance"
    unet = unet.drop_keys(r"\.ref_cross_attn\.").rename_keys(rules)
    with torch.device("meta"):
        shapes = get_shapes(build_fusion_blocks(config))
    fixed = {key: torch.tensor(RELEASED_MIX) for key in shapes if key.endswith(".mix")}
    learned = unet.filter_prefix("fusion").validate_shapes({key: shapes[key] for key in shapes if key not in fixed})
    return unet.drop_keys(r"^fusion\."), add_prefix("fusion", learned | fixed)


def convert_genie(conversion: Conversion) -> Tensors:
    """Its checkpoint has no reference UNet or image encoder: those are the stock ones."""
    config = conversion.spec.config
    files = conversion.files
    assert config.depth
    checkpoint = files["checkpoint"].filter_prefix("module").rename_keys({r"^image_proj_model\.": "proj."})
    unet, projection, guider, sam = _split_networks(checkpoint, "unet", "proj", "depth_guider", "stn")
    unet, tensors = _split_fusion_blocks(unet, config)
    with torch.device("meta"):
        sam_shapes = get_shapes(SpatialAlignment(config.latent_channels))
    tensors |= convert_unet(conversion, unet) | add_prefix("reference_encoder.sam", sam.validate_shapes(sam_shapes))
    tensors |= _convert_reference_networks(conversion, files["reference_unet"], files["image_encoder"], projection)
    return tensors | convert_vae(conversion) | convert_depth(files["depth"], guider, config.depth)


def convert_stock_sd15(conversion: Conversion) -> Tensors:
    """Stock networks, joined by an untrained projection with a fixed seed."""
    config = conversion.spec.config
    files = conversion.files
    assert config.genie
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        linear = nn.Linear(config.genie.image_encoder.width, config.unet.context_dim)
    projection = StateDict("the projection", linear.state_dict())
    tensors = convert_unet(conversion, files["unet"]) | convert_vae(conversion)
    return tensors | _convert_reference_networks(
        conversion, files["reference_unet"], files["image_encoder"], projection
    )
